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

_READING_SHARE = 0.1


class AccessTokens:
    def __init__(self, gateway: Gateway, everyones: Callable[[], Awaitable[list[Sandbox]]]) -> None:
        self._everyones = everyones
        self._gateway = gateway
        self._issued: dict[str, set[str]] = {}  # by sandbox. A signed URL does not say whose it is
        self._of_cluster: list[str] = []  # other workers may have issued these
        self._reading, self._may_read_at = asyncio.Lock(), -math.inf
        self._next_reading: asyncio.Task[None] | None = None

    def issue(self, sandbox: str, key: str) -> str:
        token = self._tokens(sandbox, key)[0]
        self._issued.setdefault(sandbox, set()).add(token)
        return token

    def forget(self, sandbox: str) -> None:
        self._issued.pop(sandbox, None)

    async def identify(self, token: str) -> Token | None:
        sandbox, _, key = token.rpartition(".")[0].partition(".")
        if not any(hmac.compare_digest(token.encode(), one.encode()) for one in self._tokens(sandbox, key)):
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
        """Anyone can make us do this, so it is done for many at once, and for a small share of our time."""
        async with self._reading:
            await asyncio.sleep(self._may_read_at - time.monotonic())
            self._next_reading, began = None, time.monotonic()
            try:
                found = await self._everyones()
                self._of_cluster = [token for one in found for token in self._tokens(one.id, one.lease.key)]
            finally:
                self._may_read_at = began + max(1.0, (time.monotonic() - began) / _READING_SHARE)

    @functools.cached_property
    def _keys(self) -> list[bytes]:
        return hostkey.derive_all(self._gateway.settings.home, b"e2b access token 1")

    def _tokens(self, sandbox: str, key: str) -> list[str]:
        """With each host key."""
        grant = f"{sandbox}.{key}"
        return [f"{grant}.{hmac.digest(one, grant.encode(), 'sha256').hex()}" for one in self._keys]
