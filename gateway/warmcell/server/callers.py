"""Who a secret belongs to, by the gateway's own tokens or by JupyterHub's word."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from warmcell.errors import Unavailable
from warmcell.server.tokens import PREFIXES, Token, Tokens

if TYPE_CHECKING:
    from warmcell.server.hub import Hub


class Callers:
    """Tokens, for the event loop. It never waits there for another machine."""

    def __init__(self, tokens: Tokens, hub: "Hub | None") -> None:
        self._tokens = tokens
        self._hub = hub
        self._ask = tokens.database.ask

    async def identify(self, secret: str) -> Token | None:
        found = await self.identify_own(secret)
        if found or not self._hub or not secret or secret.startswith(PREFIXES):
            return found
        return await self._hub.identify(secret)

    async def identify_own(self, secret: str) -> Token | None:
        return self._tokens.admin_for(secret) or await self._ask(self._tokens.identify, secret)

    async def find(self, id: str) -> Token | None:
        return await self._ask(self._tokens.find, id)

    async def mint(self, parent: Token, kernel_id: str, expires_in: float) -> tuple[str, Token]:
        return await asyncio.to_thread(self._tokens.mint, parent, kernel_id, expires_in)

    def has_plainly_ended(self, token: Token) -> bool:
        """As far as this host knows by itself."""
        if self._tokens.database.is_remote or token.is_hubs:
            return token.has_expired
        return not self._tokens.holds(token)

    async def ended(self, tokens: set[Token]) -> set[Token]:
        """Which of them are no longer good. One that cannot be asked about is taken to be good still."""
        own = {token for token in tokens if not token.is_hubs}
        ended = {token for token in tokens if token.has_expired}
        with contextlib.suppress(Unavailable):
            ended |= await self._ask(self._tokens.ended, own) if own else set()
        for token in tokens - own:
            with contextlib.suppress(Unavailable):
                ended |= set() if self._hub and await self._hub.holds(token) else {token}
        return ended
