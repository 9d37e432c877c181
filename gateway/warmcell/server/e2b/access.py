"""A sandbox's access token, and the URLs that the SDK signs with it.

A token is the sandbox's id, the id of an API key, and their HMAC. It reaches that sandbox alone, in the name
of the key's owner, for as long as the key is good. Nothing is stored.
"""

import base64
import functools
import hashlib
import hmac

import msgspec

from warmcell.server.gateway import Gateway
from warmcell.server.tokens import Token
from warmcell.storage import hostkey


class AccessTokens:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._issued: dict[str, set[str]] = {}  # by sandbox. A signed URL does not say whose it is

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

    async def signer(
        self, signature: str, path: str, use: str, user: str, expires: int | None
    ) -> Token | None:
        """Whose token has made the signature, for that `use` of that path: read or write."""
        start, end = (
            hashlib.sha256(f"{path}:{use}:{user}:".encode()),
            "" if expires is None else f":{expires}",
        )
        for tokens in self._issued.values():
            for token in tokens:
                digest = start.copy()
                digest.update(f"{token}{end}".encode())
                expected = b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")
                if hmac.compare_digest(signature.encode(), expected):
                    return await self.identify(token)
        return None

    @functools.cached_property
    def _key(self) -> bytes:
        return hostkey.derive(self._gateway.settings.home, b"e2b access token 1")

    def _token(self, sandbox: str, key: str) -> str:
        grant = f"{sandbox}.{key}"
        return f"{grant}.{hmac.digest(self._key, grant.encode(), 'sha256').hex()}"
