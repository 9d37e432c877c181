"""A sandbox's access token, and the URLs that the SDK signs with it.

A token is the sandbox's id, the id of an API key, and their HMAC. It reaches that sandbox alone, in the name
of the key's owner, for as long as the key is good. Nothing is stored.
"""

import asyncio
import base64
import functools
import hashlib
import hmac
import itertools
import math
import time
from collections.abc import Awaitable, Callable

import msgspec

from warmcell._util import aio
from warmcell.server.e2b.lease import Sandbox
from warmcell.server.gateway import Gateway
from warmcell.server.tokens import Token
from warmcell.storage import hostkey

_READING_INTERVAL = 1.0


class AccessTokens:
    def __init__(self, gateway: Gateway, everyones: Callable[[], Awaitable[list[Sandbox]]]) -> None:
        self._everyones = everyones
        self._gateway = gateway
        self._issued: dict[str, set[str]] = {}  # by sandbox. A signed URL does not say whose it is
        self._of_cluster: list[str] = []  # other workers may have issued these
        self._reading, self._read_at = asyncio.Lock(), -math.inf
        self._next_reading: asyncio.Task[None] | None = None

    def issue(self, sandbox: str, key: str) -> str:
        token = self._token(sandbox, key)
        self._issued.setdefault(sandbox, set()).add(token)
        return token

    def forget(self, sandbox: str) -> None:
        self._issued.pop(sandbox, None)

    async def identify(self, token: str) -> Token | None:
        sandbox, _, key = token.rpartition(".")[0].partition(".")
        if not hmac.compare_digest(token.encode(), self._token(sandbox, key).encode()):
            return None
        found = await self._gateway.callers.find(key)
        return found and msgspec.structs.replace(found, kernel=sandbox, admin=False)

    async def signer(self, signature: str, path: str, use: str, user: str, expires: int | None) -> str | None:
        """The token that has made the signature, for that `use` of that path: read or write."""

        def has_signed(token: str) -> bool:
            digest = start.copy()
            digest.update(f"{token}{end}".encode())
            return hmac.compare_digest(
                signature.encode(), b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")
            )

        start, end = (
            hashlib.sha256(f"{path}:{use}:{user}:".encode()),
            "" if expires is None else f":{expires}",
        )
        found = next(filter(has_signed, itertools.chain(*self._issued.values(), self._of_cluster)), None)
        if found or not self._gateway.worker:
            return found
        self._next_reading = self._next_reading or aio.spawn(self._read_cluster(), logged=False)
        await asyncio.shield(self._next_reading)
        return next(filter(has_signed, self._of_cluster), None)

    async def _read_cluster(self) -> None:
        """Anyone can make us do this, so it is done for many at once, and seldom."""
        async with self._reading:
            await asyncio.sleep(self._read_at + _READING_INTERVAL - time.monotonic())
            self._next_reading = None
            try:
                self._of_cluster = [self._token(one.id, one.lease.key) for one in await self._everyones()]
            finally:
                self._read_at = time.monotonic()

    @functools.cached_property
    def _key(self) -> bytes:
        return hostkey.derive(self._gateway.settings.home, b"e2b access token 1")

    def _token(self, sandbox: str, key: str) -> str:
        grant = f"{sandbox}.{key}"
        return f"{grant}.{hmac.digest(self._key, grant.encode(), 'sha256').hex()}"
