"""The bodies of uploads, unpacked as they come and never held whole."""

import zlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from warmcell._util.units import MIB
from warmcell.errors import InvalidInput, TooLarge

MAX_FILES = 10_000

_MAX_HEADER = 16 * 1024
_GZIP = 16 + zlib.MAX_WBITS

Upload = tuple[str, AsyncIterator[bytes]]  # a file's name, and its bytes


async def gunzipped(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP)
    try:
        async for data in chunks:
            while data:
                if inflater.eof:  # another member follows
                    inflater = zlib.decompressobj(_GZIP)
                yield inflater.decompress(data, MIB)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise InvalidInput(f"the upload is not gzip: {error}") from None
    if not inflater.eof:
        raise InvalidInput("the upload's gzip is cut short")


async def files_in_form(chunks: AsyncIterable[bytes], content_type: str) -> AsyncIterator[Upload]:
    """Each file of a multipart form. One's bytes must be read before the next is asked for."""

    async def data() -> AsyncIterator[bytes]:
        while isinstance(piece := await anext(pieces), bytes):
            yield piece

    pieces, count = _pieces(chunks, parse_options_header(content_type)[1].get(b"boundary", b"")), 0
    async for piece in pieces:
        if not isinstance(piece, bytes) and (count := count + 1) > MAX_FILES:
            raise TooLarge(f"a form may have {MAX_FILES} parts", "body")
        if isinstance(piece, str):
            yield piece, data()


async def _pieces(chunks: AsyncIterable[bytes], boundary: bytes) -> AsyncIterator[str | bytes | None]:
    """For each part: its file's name if it has one, its bytes, and then None."""
    form = _Form()
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": form.add_to_name,
                "on_header_value": form.add_to_value,
                "on_header_end": form.end_header,
                "on_headers_finished": form.begin_data,
                "on_part_data": lambda data, start, end: form.pieces.append(bytes(data[start:end])),
                "on_part_end": lambda: form.pieces.append(None),
                "on_end": form.end,
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            while form.pieces:
                yield form.pieces.popleft()
    except (FormParserError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the upload's form is malformed: {error}") from None
    if not form.has_ended:
        raise InvalidInput("the upload's form is cut short")


class _Form:
    def __init__(self) -> None:
        self.pieces: deque[str | bytes | None] = deque()
        self.has_ended = False
        self._name, self._value = bytearray(), bytearray()  # of a header
        self._filename: bytes | None = None

    def add_to_name(self, data: bytes, start: int, end: int) -> None:
        _extend(self._name, data[start:end])

    def add_to_value(self, data: bytes, start: int, end: int) -> None:
        _extend(self._value, data[start:end])

    def end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._filename = parse_options_header(bytes(self._value))[1].get(b"filename")
        self._name, self._value = bytearray(), bytearray()

    def begin_data(self) -> None:
        if self._filename is not None:
            self.pieces.append(self._filename.decode())
        self._filename = None

    def end(self) -> None:
        self.has_ended = True


def _extend(header: bytearray, data: bytes) -> None:
    header += data
    if len(header) > _MAX_HEADER:
        raise TooLarge(f"a part's header may hold {_MAX_HEADER // 1024} KiB", "body")
