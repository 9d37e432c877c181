"""envd's /files: downloads and uploads, also by a signed URL."""

import contextlib
import posixpath
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from tornado.httputil import HTTPServerRequest

from warmcell.errors import InvalidInput, Unauthorized, Unsupported
from warmcell.server.e2b import paths, uploads
from warmcell.server.e2b.base import InSandbox
from warmcell.server.files import FileRoute, path_in_query
from warmcell.server.gateway import Gateway
from warmcell.server.operations import Access, operation
from warmcell.server.streaming import BYTES
from warmcell.server.tokens import Token
from warmcell.workspace import Entry


class Signed(msgspec.Struct):
    signature: str = ""
    signature_expiration: int | None = None


class Files(InSandbox, FileRoute):
    @classmethod
    async def kernel_in(
        cls, request: HTTPServerRequest, names: dict[str, str], gateway: Gateway, **more: Any
    ) -> str | None:
        query = {
            name: values[-1].decode(errors="replace") for name, values in request.query_arguments.items()
        }
        if not (signature := query.get("signature")):
            return await super().kernel_in(request, names, gateway)
        with contextlib.suppress(ValueError):
            expires = int(query["signature_expiration"]) if "signature_expiration" in query else None
            path, user = query.get("path", ""), query.get("username", "")
            signer = await more["sandboxes"].tokens.signer(signature, path, _use(request), user, expires)
            return str(signer).partition(".")[0] if signer else None
        return None

    @operation("Read a file", Access.KERNEL, BYTES, action="read file")
    async def get(self) -> None:
        await self.send_file()

    @operation("Write files, each whole or not at all", Access.KERNEL, action="write file", takes=BYTES)
    async def post(self) -> None:
        await self.consumed()
        self.reply(
            [{"name": posixpath.basename(path), "type": "file", "path": path} for path in self._written]
        )

    async def identify(self) -> Token:
        signed = self.query(Signed)
        if not signed.signature:
            return await super().identify()
        tokens, expires = self.sandboxes.tokens, signed.signature_expiration
        signer = await tokens.signer(
            signed.signature, self._path(), _use(self.request), self.named_user(), expires
        )
        caller = signer and await tokens.identify(signer)
        if not caller:
            raise Unauthorized("the signature is wrong, or its sandbox has gone")
        if expires is not None and expires < time.time():
            raise Unauthorized("signature is already expired")  # E2B's words, which clients compare
        return caller

    def named_path(self) -> str:
        return paths.in_guest(path_in_query(self))

    def send_folder(self, entries: list[Entry]) -> None:
        raise InvalidInput(f"{self.named_path()!r} is a directory")

    async def consume(self, chunks: AsyncIterator[bytes]) -> None:
        self._written: list[str] = []
        headers, path = self.request.headers, self._path()
        if any(name.lower().startswith("x-metadata-") for name in headers):
            raise Unsupported("warmcell keeps no `metadata` with a file; leave it out")
        is_form = headers.get("Content-Type", "").lower().startswith("multipart/")
        encoding = headers.get("Content-Encoding", "identity")
        if encoding != "identity" and (is_form or encoding != "gzip"):
            raise Unsupported("an upload may be compressed only with gzip, and only if it is not a form")
        if not is_form:
            await self._write(
                path_in_query(self), uploads.gunzipped(chunks) if encoding == "gzip" else chunks
            )
            return
        async for name, data in uploads.files_in_form(chunks, headers["Content-Type"]):
            if path and self._written:
                raise InvalidInput("an upload that names a `path` may have only one file")
            await self._write(path or name, data)

    async def _write(self, path: str, chunks: AsyncIterator[bytes]) -> None:
        self.details |= {"path": paths.absolute(path)[:200], "files": len(self._written) + 1}
        await self.kernel.write_file(paths.in_guest(path), chunks)
        self._written.append(paths.absolute(path))

    def _path(self) -> str:
        return path_in_query(self) if "path" in self.request.query_arguments else ""


def _use(request: HTTPServerRequest) -> str:
    return "read" if request.method == "GET" else "write"
