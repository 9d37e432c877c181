"""A preview's link. Its secret is its host name's first label, so each has an origin of its own.

The label is base32 of the kernel's id, the port and the expiry, and then their HMAC. Nothing is stored.
"""

import base64
import binascii
import functools
import hmac
import struct
import urllib.parse
import uuid
from typing import NamedTuple

from tornado.httputil import HTTPServerRequest

from warmcell.errors import Forbidden, InvalidInput
from warmcell.server import origins
from warmcell.settings import Settings
from warmcell.storage import hostkey

_GRANT = struct.Struct("!16sHI")
_MAC_SIZE = 16
_LABEL_SIZE = 61  # of those 38 bytes. DNS allows 63


class Grant(NamedTuple):
    kernel: str
    port: int
    expires: int


class Links:
    def __init__(self, settings: Settings) -> None:
        self._origin = settings.preview_origin
        self._home = settings.home
        # Browsers take every name beneath `localhost` to be this machine, and ask no DNS.
        self._domain = (urllib.parse.urlsplit(self._origin or "").hostname or "*.localhost").removeprefix("*")

    def make(self, request: HTTPServerRequest, kernel: str, port: int, expires: int) -> str:
        """`request` shows how its caller reaches this gateway."""
        grant = _GRANT.pack(uuid.UUID(kernel).bytes, port, expires)
        return (self._origin or _on_loopback(request)).replace("*", self._labels(grant)[0]) + "/"

    def label_in(self, request: HTTPServerRequest) -> str | None:
        """If a request is for a preview, valid or not, and so must reach no route."""
        label, dot, domain = request.host_name.removesuffix(".").partition(".")
        return label if dot + domain == self._domain and len(label) == _LABEL_SIZE else None

    def read(self, label: str) -> Grant:
        try:
            grant = base64.b32decode(f"{label}===", casefold=True)[: _GRANT.size]
        except (binascii.Error, ValueError):
            grant = b""
        if not any(hmac.compare_digest(label.encode(), one.encode()) for one in self._labels(grant)):
            raise Forbidden("this is not a link that this gateway has made; check that it was copied whole")
        kernel, port, expires = _GRANT.unpack(grant)
        return Grant(str(uuid.UUID(bytes=kernel)), port, expires)

    @functools.cached_property
    def _keys(self) -> list[bytes]:
        return hostkey.derive_all(self._home, b"preview link 1")

    def _labels(self, grant: bytes) -> list[str]:
        """With each host key."""
        macs = (hmac.digest(key, grant, "sha256")[:_MAC_SIZE] for key in self._keys)
        return [base64.b32encode(grant + mac).decode().rstrip("=").lower() for mac in macs]


def _on_loopback(request: HTTPServerRequest) -> str:
    if request.protocol != "http" or not origins.is_loopback(request.host_name.strip("[]")):
        raise InvalidInput(
            "previews need host names of their own, unless the gateway is reached by plain HTTP on loopback; "
            "its operator can set `preview_origin`, like https://*.previews.example.com"
        )
    return f"http://*.localhost{request.host.lower().removeprefix(request.host_name)}"
