"""JupyterHub's tokens. The Hub is asked whose each one is, and its answer is believed for a short while."""

import asyncio
import collections
import contextlib
import hashlib
import logging
import re
import secrets
import ssl
import time
from typing import Annotated, NamedTuple

import httpx
import msgspec

from warmcell._util import aio
from warmcell.errors import Forbidden, Unavailable
from warmcell.server.tokens import ADMIN, Token

log = logging.getLogger(__name__)

GOOD_FOR = 25.0  # so that a deleted token's connections, too, are closed within 30 s
REFUSED_FOR = 5.0
RETRY_DELAY = 2.0
TIMEOUT = 10.0
MAX_REMEMBERED = 10_000  # of good tokens, and again of refusals
MAX_AT_ONCE = 4  # questions about known tokens, and again about new ones
MAX_WRONG, WRONG_PER_SECOND = 100, 10  # new tokens that the Hub is asked about in vain

_SECRET = re.compile(r"[!-~]{1,4096}")
_ESCAPE = "hub:"


class _Identity(msgspec.Struct):
    """The Hub's answer."""

    kind: str
    name: Annotated[str, msgspec.Meta(min_length=1)]
    scopes: list[str]
    token_id: str | None = None  # from JupyterHub 5


class _Good(NamedTuple):
    token: Token
    secret: str  # to ask again with
    until: float


class _Refusal(NamedTuple):
    kind: type[Forbidden | Unavailable] | None  # None if the Hub does not know the token
    message: str
    until: float


class Hub:
    def __init__(self, url: str, service: str) -> None:
        self._url = f"{url.rstrip('/')}/user"
        self._scope = f"access:services!service={service}"
        # Unlike a client, it follows no redirect, and keeps no cookie of one caller's for the next.
        is_secure = url.startswith("https")
        tls = ssl.create_default_context() if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._transport = httpx.AsyncHTTPTransport(verify=tls)
        self._salt = secrets.token_bytes(16)
        # Known tokens and new ones share no room and no queue, so wrong ones cannot crowd the known out.
        self._good: collections.OrderedDict[str, _Good] = collections.OrderedDict()
        self._refused: collections.OrderedDict[str, _Refusal] = collections.OrderedDict()
        self._known_turns, self._new_turns = asyncio.Semaphore(MAX_AT_ONCE), asyncio.Semaphore(MAX_AT_ONCE)
        self._allowance = _Allowance()
        self._asking: dict[str, asyncio.Task[Token | _Refusal]] = {}

    async def close(self) -> None:
        for task in self._asking.values():
            task.cancel()
        await asyncio.gather(*self._asking.values(), return_exceptions=True)
        await self._transport.aclose()

    async def identify(self, secret: str) -> Token | None:
        """None if the Hub does not know it. Raises Forbidden if it is not for us, or Unavailable."""
        if not _SECRET.fullmatch(secret):
            return None
        key = hashlib.blake2b(secret.encode(), key=self._salt, digest_size=12).hexdigest()
        answer = self._recall(key) or await asyncio.shield(self._question(key, secret))
        if isinstance(answer, Token):
            return answer
        if answer.kind:
            raise answer.kind(answer.message)
        return None

    async def holds(self, token: Token) -> bool:
        """The Hub's last word on a token from `identify`. If that is old, a later call has a newer one."""
        key = token.id.rpartition("-")[2]
        good = self._good.get(key)
        if good and not self._recall(key):
            self._question(key, good.secret)  # not awaited, or a slow Hub would delay every revocation
        return good is not None and good.token == token

    def _recall(self, key: str) -> Token | _Refusal | None:
        now = time.monotonic()
        if good := self._good.get(key):
            self._good.move_to_end(key)
            if now < good.until:
                return good.token
        refusal = self._refused.get(key)
        return refusal if refusal and now < refusal.until else None

    def _question(self, key: str, secret: str) -> asyncio.Task[Token | _Refusal]:
        """The one that is under way, or else a new one."""
        if key not in self._asking:
            is_new = key not in self._good
            if is_new:
                self._allowance.take()
            self._asking[key] = aio.spawn(self._learn(key, secret, is_new=is_new))
        return self._asking[key]

    async def _learn(self, key: str, secret: str, *, is_new: bool) -> Token | _Refusal:
        began = time.monotonic()
        try:
            identity = await self._ask(secret, self._new_turns if is_new else self._known_turns)
            token = self._token_of(identity, key) if identity else None
        except Unavailable as error:
            log.warning("%s", error, extra={"fields": {"url": self._url}})
            return self._refuse(key, Unavailable, str(error))
        except Forbidden as error:
            return self._refuse(key, Forbidden, str(error))
        finally:
            del self._asking[key]
        if not token:
            return self._refuse(key)
        if is_new:
            self._allowance.give_back()
        self._good[key] = _Good(token, secret, began + GOOD_FOR)
        if len(self._good) > MAX_REMEMBERED:
            self._good.popitem(last=False)  # never one in use: `holds` looks at those each second
        return token

    def _refuse(
        self, key: str, kind: type[Forbidden | Unavailable] | None = None, message: str = ""
    ) -> _Refusal:
        if kind is not Unavailable:
            self._good.pop(key, None)
        lifetime = RETRY_DELAY if kind is Unavailable else REFUSED_FOR
        self._refused[key] = refusal = _Refusal(kind, message, time.monotonic() + lifetime)
        if len(self._refused) > MAX_REMEMBERED:
            self._refused.popitem(last=False)
        return refusal

    async def _ask(self, secret: str, turns: asyncio.Semaphore) -> _Identity | None:
        request = httpx.Request("GET", self._url, headers={"Authorization": f"token {secret}"})
        try:
            async with asyncio.timeout(TIMEOUT), turns:
                answer = await self._transport.handle_async_request(request)
                async with contextlib.aclosing(answer):
                    body = await answer.aread()
            if answer.status_code in (401, 403):
                return None
            if answer.status_code == 200:
                return msgspec.json.decode(body, type=_Identity)
            cause = f"it answered {answer.status_code}"
        except TimeoutError:
            cause = f"no answer in {TIMEOUT:g} s"
        except httpx.ConnectError as error:
            cause = f"cannot connect: {error}"
        except httpx.HTTPError as error:
            cause = type(error).__name__  # its text may quote what was sent
        except (msgspec.DecodeError, UnicodeDecodeError):
            cause = "its answer is not a user's model"
        raise Unavailable(
            f"JupyterHub cannot be asked about the token ({cause}); try again, or check `hub_url`", "hub"
        )

    def _token_of(self, identity: _Identity, key: str) -> Token:
        if identity.kind != "user":
            raise Forbidden(f"this is a JupyterHub service's token; use a user's that has {self._scope}")
        if {"access:services", self._scope}.isdisjoint(identity.scopes):
            raise Forbidden(
                f"this JupyterHub token lacks the scope {self._scope}; grant it to the user and to the token"
            )
        name = identity.name
        owner = _ESCAPE + name if name == ADMIN or name.startswith(_ESCAPE) else name
        # The Hub's id is for the audit log. It is not enough, as a new token may get a deleted one's.
        return Token("-".join(filter(None, ["hub", identity.token_id, key])), owner)


class _Allowance:
    """Each question about a new token takes one from it, which is given back if the token is good."""

    def __init__(self) -> None:
        self._left, self._counted = float(MAX_WRONG), time.monotonic()

    def take(self) -> None:
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted) * WRONG_PER_SECOND, MAX_WRONG)
        self._counted = now
        if self._left < 1:
            raise Unavailable("too many unknown tokens have come to ask JupyterHub; try again", "hub_tokens")
        self._left -= 1

    def give_back(self) -> None:
        self._left += 1
