"""Where the gateway listens, and its TLS."""

import socket
import ssl

from tornado import netutil

from warmcell.errors import HostError, InvalidInput
from warmcell.settings import Settings


def listen(settings: Settings) -> list[socket.socket]:
    try:
        return netutil.bind_sockets(settings.port, settings.ip)
    except OSError as error:
        where = f"{settings.ip} port {settings.port}"
        raise HostError(
            f"cannot listen on {where}: {error.strerror}; choose another --ip or --port"
        ) from error


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise InvalidInput("`tls_key` is set, so set `tls_cert` too")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # Python's threaded WebSocket client can lose its request if a session ticket arrives while it is sent.
    context.num_tickets = 0
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise InvalidInput(
            f"cannot load {settings.tls_cert} ({error}); `tls_cert` and `tls_key` must name a certificate "
            "and its unencrypted key, in PEM"
        ) from error
    return context
