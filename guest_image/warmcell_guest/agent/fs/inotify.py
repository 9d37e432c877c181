"""Collects inotify's events as the names that have been touched in each watched folder."""

import contextlib
import dataclasses
import errno
import os
import threading

from warmcell_guest.common import inotify_abi as abi

MAX_NAMES = 250_000  # collected and not yet taken. More than that counts as an overflow

_WANTED = abi.MODIFY | abi.ATTRIB | abi.CLOSE_WRITE | abi.MOVED_FROM | abi.MOVED_TO | abi.CREATE | abi.DELETE
_MAX_READS = 1024  # in a row, or a busy writer could keep us reading for ever


@dataclasses.dataclass
class Events:
    """All that has happened since the last `take`, in no order."""

    names: dict[int, dict[bytes, int]] = dataclasses.field(default_factory=dict)  # masks, by watch and name
    relinked: set[int] = dataclasses.field(default_factory=set)  # watches whose own attributes have changed
    ended: set[int] = dataclasses.field(default_factory=set)  # watches whose inodes have gone
    overflowed: bool = False  # some events are missing
    size: int = 0  # the number of names


class Inotify:
    """An inotify instance. `collect` may be called from any thread."""

    def __init__(self) -> None:
        self._descriptor = abi.init()
        self._events = Events()
        self._closed = False
        self._lock = threading.Lock()

    def watch(self, folder: int) -> int | None:
        """Watch an open folder. Returns the watch's number, or None if there are no watches left."""
        return self._add_watch(f"/proc/self/fd/{folder}", _WANTED)

    def watch_links(self, folder: int, name: str) -> int | None:
        """Watch a file's own attributes, which include its number of links."""
        return self._add_watch(f"/proc/self/fd/{folder}/{name}", abi.ATTRIB | abi.DONT_FOLLOW | abi.MASK_ADD)

    def unwatch(self, watch: int) -> None:
        with contextlib.suppress(OSError):  # it has ended with its inode
            abi.remove_watch(self._descriptor, watch)

    def collect(self) -> bool:
        """Empty the system's queue, and say whether there is anything to `take`."""
        with self._lock:
            self._read()
            return bool(self._events.size or self._events.relinked or self._events.overflowed)

    def take(self) -> Events:
        with self._lock:
            self._read()
            events, self._events = self._events, Events()
        return events

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self._descriptor)

    def _add_watch(self, path: str, mask: int) -> int | None:
        try:
            return abi.add_watch(self._descriptor, path, mask)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.ENOENT):
                return None
            raise

    def _read(self) -> None:
        if self._closed:
            return
        for _ in range(_MAX_READS):
            try:
                data = os.read(self._descriptor, abi.READ_SIZE)
            except BlockingIOError:
                return
            self._parse(data)
        self._events.overflowed = True

    def _parse(self, data: bytes) -> None:
        events = self._events
        for watch, mask, _, name in abi.events(data):
            if mask & abi.IGNORED:
                events.ended.add(watch)
            elif mask & abi.OVERFLOW or events.size >= MAX_NAMES:
                events.overflowed = True
            elif name:
                masks = events.names.setdefault(watch, {})
                events.size += name not in masks
                masks[name] = masks.get(name, 0) | mask
            elif mask & abi.ATTRIB:
                events.relinked.add(watch)
