"""A gateway's HTTP API, from the outside. It needs nothing of Linux."""

import contextlib
import http
import ssl
import urllib.parse
from collections.abc import AsyncIterable, AsyncIterator
from typing import Self, TypeVar

import httpx
import msgspec

from warmcell import errors, models
from warmcell._util import aio, text
from warmcell.protocol.message import decode
from warmcell.workspace import Entry, Sink, relative

T = TypeVar("T")

_CONNECT_TIMEOUT = 10.0


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        if not token:
            raise errors.Unauthorized(
                f"the gateway at {url} needs a token; give `token`, or set WARMCELL_TOKEN"
            )
        self.url = url.rstrip("/")
        # Reading the system's certificates takes longer than a cell, so only when they are needed.
        is_secure = url.startswith("https")
        self._tls = ssl.create_default_context() if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"token {token}"},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT),  # a cell may be silent for hours
            verify=self._tls,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def get(self, shape: type[T], *path: str) -> T:
        return await self._ask("GET", shape, path, None)

    async def post(self, shape: type[T], *path: str, body: object = None) -> T:
        return await self._ask("POST", shape, path, body)

    async def send(self, method: str, *path: str, content: bytes | AsyncIterable[bytes] = b"") -> None:
        async with self.stream(method, *path, content=content) as response:
            await response.aread()  # so that the connection can be used again

    async def fetch(self, kernel_id: str, path: str, write: Sink | None) -> list[Entry] | None:
        """A folder's entries; or for a file None, with its bytes given to `write`."""
        async with self.stream("GET", *file_route(kernel_id, path)) as answer:
            if answer.headers.get("Content-Type") == "application/json":
                return decode(await answer.aread(), list[Entry], "the gateway's answer")
            if write:
                async for data in answer.aiter_bytes():
                    await aio.resolved(write(data))
        return None

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, *path: str, content: bytes | AsyncIterable[bytes] = b"", accept: str = "*/*"
    ) -> AsyncIterator[httpx.Response]:
        """`path` is the parts after /api/kernels. A refusal is raised as the error that the gateway met."""
        try:
            async with self._http.stream(
                method, self._url_of(path), content=content, headers={"Accept": accept}
            ) as response:
                if not response.is_success:
                    raise self._refusal(response.status_code, await response.aread())
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise self._unreachable(error) from error

    def post_now(self, *path: str, timeout: float) -> None:
        """A blocking POST, for a process that is exiting: its loop can no longer look a host's name up."""
        with httpx.Client(headers=self._http.headers, verify=self._tls, timeout=timeout) as http:
            try:
                response = http.post(self._url_of(path))
            except httpx.TransportError as error:
                raise self._unreachable(error) from error
        if not response.is_success:
            raise self._refusal(response.status_code, response.content)

    def _url_of(self, path: tuple[str, ...]) -> str:
        # Dots are quoted too: a part that is ".." must not be read as a step up.
        parts = (urllib.parse.quote(part, safe="", errors="replace").replace(".", "%2E") for part in path)
        return "/".join([self.url, "api/kernels", *parts])

    def _unreachable(self, error: Exception) -> errors.Unavailable:
        cause = str(error) or type(error).__name__
        return errors.Unavailable(f"cannot talk to the gateway at {self.url}: {cause}; check `url`")

    async def _ask(self, method: str, shape: type[T], path: tuple[str, ...], body: object) -> T:
        async with self.stream(method, *path, content=b"" if body is None else encode(body)) as response:
            return decode(await response.aread(), shape, f"the answer from {self.url}")

    def _refusal(self, status: int, body: bytes) -> errors.WarmcellError:
        try:
            return errors.for_status(status, text.escaped(decode(body, models.Problem, "").message))
        except errors.InvalidInput:
            kind = errors.Unavailable if status > http.HTTPStatus.NOT_IMPLEMENTED else errors.WarmcellError
            return kind(f"{self.url} answered {status}, and not as a gateway does; check `url`")


def file_route(kernel_id: str, path: str) -> tuple[str, ...]:
    return kernel_id, "files", *relative(path, root=True).split("/")


def encode(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeEncodeError) as error:
        raise errors.InvalidInput(f"only Unicode text can be sent: {error}") from None
