"""Keeps other sites' pages from using the gateway through a visitor's browser."""

import ipaddress
import socket

from tornado.httputil import HTTPServerRequest

from warmcell.errors import Forbidden
from warmcell.settings import Settings


def check_host(request: HTTPServerRequest, settings: Settings) -> None:
    """A name that we do not know may be one that an attacker has pointed at us. An address cannot be."""
    name = request.host_name.strip("[]").rstrip(".")
    known = {"localhost", socket.gethostname().lower(), settings.ip.lower(), *settings.allowed_hosts}
    if name not in known and _address(name) is None:
        raise Forbidden(f"this gateway does not answer to the name {name[:100]!r}; add it to `allowed_hosts`")


def foreign_origin(request: HTTPServerRequest, settings: Settings) -> str | None:
    """The page that sent the request, if it is another site's and is allowed."""
    origin = request.headers.get("Origin")
    if origin is None or origin.lower().partition("://")[2] == request.host.lower():
        return None
    if origin.lower() not in settings.allowed_origins:
        raise Forbidden(f"pages from {origin[:100]!r} may not call this gateway; add it to `allowed_origins`")
    return origin


def is_loopback(ip: str) -> bool:
    return ip == "localhost" or bool((address := _address(ip)) and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
