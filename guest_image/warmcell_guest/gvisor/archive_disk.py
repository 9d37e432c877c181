"""Writes an Archive's disk, so that it is whole whenever its writer is killed.

Nothing is written over what block 0 leads to, and block 0 goes last.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable

from warmcell_guest.agent import linux
from warmcell_guest.gvisor.archive_format import BLOCK, Name, Pointer, encode_header, encode_segment
from warmcell_guest.gvisor.space import Space, Span
from warmcell_guest.shared.wire import KIB, MIB

_SEGMENT_ITEMS = 5000  # records, and as many names
_LEAST_TO_COMPACT = 64 * KIB  # of segments that have been added to an index


class Disk:
    """Chunks, and an index that grows by a segment at each commit until it is replaced."""

    def __init__(
        self, descriptor: int, segments: list[Pointer], chunks: Iterable[Span], live_bytes: int
    ) -> None:
        """`live_bytes` is about how much of the segments is not overridden."""
        self._descriptor = descriptor
        self._segments = segments
        self._space = Space(BLOCK, itertools.chain(_spans(segments), chunks))
        self._retired: list[Span] = []  # free once the next commit is on the disk
        self._base_bytes = live_bytes  # the index's size when it was last replaced
        self._added_bytes = sum(segment.length for segment in segments) - live_bytes  # since then
        self._freed_bytes = 0  # of chunks, since then

    @property
    def needs_compacting(self) -> bool:
        """Whether enough has changed to pay for a new index.

        The old one may be mostly overridden, or be what keeps the file from shrinking.
        """
        has_doubled = self._added_bytes > max(self._base_bytes, _LEAST_TO_COMPACT)
        return has_doubled or self._freed_bytes > MIB + 16 * self._base_bytes

    def holds(self, span: Span, data: bytes) -> bool:
        offset, length = span
        return length == len(data) and os.pread(self._descriptor, length, offset) == data

    def write(self, data: bytes, *, lowest: bool = False) -> Span:
        span = self._space.take(len(data), lowest=lowest), len(data)
        try:
            linux.write_all(self._descriptor, data, span[0])
        except OSError:
            self.discard([span])
            raise
        return span

    def discard(self, spans: Iterable[Span]) -> None:
        """Free at once what no index has ever named."""
        self._space.release(spans)
        self._trim()

    def retire(self, spans: Iterable[Span]) -> None:
        """Free what the index still names, after the next commit."""
        self._retired += spans

    def reserve(self, length: int) -> None:
        """Take that much more of the host's disk until the next commit, if its file system can."""
        try:
            os.posix_fallocate(self._descriptor, self._space.end, length)
        except OSError as error:
            self._trim()
            if error.errno != errno.EOPNOTSUPP:
                raise

    def commit(self, records: Iterable[str], names: Iterable[Name], *, replace: bool = False) -> None:
        """Add these to the index, or make them the whole of it. If this fails it may be tried again."""
        previous = None if replace else self._segments[-1]
        written = self._write_segments(previous, records, names)
        try:
            linux.write_all(self._descriptor, encode_header(written[-1]), 0)
            os.fdatasync(self._descriptor)
        except OSError:
            self.retire(_spans(written))  # block 0 may lead to them
            raise
        size = sum(length for _, length in _spans(written))
        self._freed_bytes += sum(length for _, length in self._retired)
        self._added_bytes += size
        if replace:
            self.retire(_spans(self._segments))
            self._segments = []
            self._base_bytes, self._added_bytes, self._freed_bytes = size, 0, 0
        self._segments += written
        retired, self._retired = self._retired, []
        self.discard(retired)

    def _write_segments(
        self, previous: Pointer | None, records: Iterable[str], names: Iterable[Name]
    ) -> list[Pointer]:
        written: list[Pointer] = []
        lowest, records, names = previous is None, iter(records), iter(names)
        try:
            while True:
                some_records = list(itertools.islice(records, _SEGMENT_ITEMS))
                some_names = list(itertools.islice(names, _SEGMENT_ITEMS))
                if written and not (some_records or some_names):
                    break
                segment = encode_segment(previous, some_records, some_names)
                previous = Pointer.to(segment, self.write(segment, lowest=lowest)[0])
                written.append(previous)
            os.fdatasync(self._descriptor)
        except OSError:
            self.discard(_spans(written))
            raise
        return written

    def _trim(self) -> None:
        with contextlib.suppress(OSError):  # the file is only longer than it need be
            if os.fstat(self._descriptor).st_size > self._space.end:
                os.ftruncate(self._descriptor, self._space.end)


def _spans(segments: list[Pointer]) -> list[Span]:
    return [(segment.offset, segment.length) for segment in segments]
