"""Brings one kernel's row, and its files in the bucket, up to date with its holder."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from warmcell._util.units import MIB
from warmcell.bundle import layout, unread
from warmcell.bundle.records import Record
from warmcell.cluster import placements, threads
from warmcell.cluster.bundles import Bundles, needs_of
from warmcell.cluster.packs import Listing
from warmcell.cluster.placements import Claim, Columns, Contents, Placements, Row
from warmcell.cluster.postgres import ask
from warmcell.errors import Unavailable, on_host
from warmcell.kernel.lifecycle import State
from warmcell.machine.base import Backend
from warmcell.manager import view
from warmcell.manager.admission import Reservation
from warmcell.manager.managed import ManagedKernel
from warmcell.models import KernelModel
from warmcell.storage.schema import Run

First = Callable[[Run], None]


def platform_of(backend: Backend) -> str:
    """What a host must have to resume this backend's snapshots. It can fetch all the rest."""
    return "/".join([*backend.describe().values(), backend.compatibility["processor"]])


class Copy(NamedTuple):
    """A running kernel's disk at one time. With no folder, it was as it had been uploaded."""

    folder: Path | None
    time: float


@dataclasses.dataclass
class Shared:
    """What all of a worker's publishers use."""

    placements: Placements
    bundles: Bundles
    due: Callable[[KernelModel], float]  # when something other than its policy needs a look at a kernel


class Unconfirmed(Unavailable):
    """All was uploaded, and the database did not say whether it has recorded that."""


class _Upload(NamedTuple):
    """What the bucket has of a kernel."""

    name: str | None  # of its listing
    record: Record  # as it was then
    files_from: float
    has_unread: bool = False
    listing: Listing | None = None  # it is read when it is first needed


class Publisher:
    def __init__(self, managed: ManagedKernel, shared: Shared) -> None:
        self.claim: Claim | None = None  # until it has a row
        self.is_listed = False  # until it has been made
        self.has_new_files = False  # which its last upload may lack
        self.vm: Reservation | None = None  # that its owner's quota has been checked for
        self._managed = managed
        self._shared = shared
        self._lock = asyncio.Lock()
        self._platform = ""
        nothing = msgspec.structs.replace(managed.record, snapshot=None, checkpoints={})
        self._uploaded = _Upload(None, nothing, time.time())
        self._written: tuple[Record, frozenset[str]] | None = None  # with its needs. None unless that is sure

    def go_on_from(self, row: Row, record: Record, claim: Claim) -> None:
        """`record` is the row's."""
        self.claim, self.is_listed, self._platform = claim, True, row.platform
        self._uploaded = _Upload(row.listing, record, row.files_from, self._has_unread())
        self._written = record, needs_of(record)

    async def publish(
        self,
        *,
        copy: Copy | None = None,
        first: First | None = None,
        vm: Reservation | None = None,
        let_go: bool = False,
    ) -> None:
        """Upload first, and then commit. If this fails, the row is as it was, or else as it should be.

        `first` is done in the same transaction, and may refuse it. If it does not, `vm` is reserved.
        """
        kernel = self._managed.kernel
        async with self._lock:
            while True:
                record = self._stored_record()
                mapped = [] if record.asleep_since else list(kernel.bases)  # its next snapshot will need them
                needs = needs_of(record, mapped)
                with on_host("upload the kernel"):
                    if not self._written or not needs <= self._written[1]:
                        await threads.send(self._shared.bundles.push_needs, record, kernel.folder, mapped)
                    upload = await self._upload(record, copy)
                now = self._stored_record()
                if (now.snapshot, now.asleep_since) == (record.snapshot, record.asleep_since):
                    break  # or else its disks may have changed while they were read
            await self._commit(record, needs, upload, vm or self.vm, first, let_go=let_go)
            self.vm = vm or self.vm

    def _stored_record(self) -> Record:
        """A copy. Its key has a column of its own, and its snapshot is spent once the guest may run."""
        record = msgspec.json.decode(msgspec.json.encode(self._managed.record), type=Record)
        is_there = record.snapshot and layout.has_snapshot(record.snapshot, self._managed.kernel.folder)
        record.key, record.snapshot = None, record.snapshot if is_there and record.asleep_since else None
        return record

    def _has_unread(self) -> bool:
        return (self._managed.kernel.folder / unread.NAME).exists()

    async def _upload(self, record: Record, copy: Copy | None) -> _Upload:
        kernel, bundles, last = self._managed.kernel, self._shared.bundles, self._uploaded
        disk_in, files_from = None, last.files_from
        if record.asleep_since and (
            self.has_new_files or record.snapshot not in (None, last.record.snapshot)
        ):
            disk_in, files_from = kernel.folder, record.asleep_since
        elif copy and not record.asleep_since and copy.time > files_from:
            disk_in, files_from = copy
        is_different = (
            disk_in or last.has_unread or self._has_unread() or record.checkpoints != last.record.checkpoints
        )
        if self._written and not is_different:
            return last._replace(files_from=files_from)
        listing = last.listing or await threads.send(bundles.read_listing, kernel.key, last.name)
        listing = await threads.send(bundles.upload, record, kernel.key, kernel.folder, listing, disk_in)
        return _Upload(
            listing.name or None, record, files_from, unread.NAME.encode() in listing.nodes, listing
        )

    async def _commit(
        self,
        record: Record,
        needs: frozenset[str],
        upload: _Upload,
        vm: Reservation | None,
        first: First | None,
        *,
        let_go: bool,
    ) -> None:
        """Write what has changed; or everything, after a write that failed and may have landed even so."""
        assert self.claim is not None
        old, old_needs = self._written or (None, None)
        contents = Contents(
            self._columns(record, upload, vm),
            None if record == old else record,
            None if old and record.labels == old.labels else record.labels,
            None if needs == old_needs else needs,
            None if old and upload.name == self._uploaded.name else upload.listing,
        )
        self.claim, self._written = self.claim._replace(revision=self.claim.revision + 1), None
        try:
            await ask(
                functools.partial(self._shared.placements.write, self.claim, contents, first, let_go=let_go)
            )
        except Unavailable as error:
            raise Unconfirmed(str(error), error.limit) if error.limit == "database" else error from None
        self._written, self._uploaded, self.has_new_files = (record, needs), upload, not record.asleep_since

    def _columns(self, record: Record, upload: _Upload, vm: Reservation | None) -> Columns:
        managed, template = self._managed, self._managed.kernel.template
        is_substitute = template.id != record.template  # since this host cannot resume it
        if not (is_substitute and self._platform):
            self._platform = platform_of(template.backend)
        model, is_asleep = view.kernel_model(managed), record.asleep_since is not None
        if is_asleep and managed.kernel.state is not State.DEAD:  # the step that it is in is about to end so
            placements.show_asleep(model)
            model.warmcell.suspended_bytes = record.snapshot.size if record.snapshot else 0
            model.warmcell.memory_lost |= not record.snapshot
        elif model.warmcell.state == "suspended":
            model.warmcell.state, model.warmcell.suspended_bytes = "running", 0
        vm = vm if vm and not is_asleep else Reservation(record.owner)
        return Columns(
            alias=record.alias,
            platform=self._platform,
            model=msgspec.json.encode(model).decode() if self.is_listed else None,
            listing=upload.name,
            files_from=upload.files_from,
            expires=managed.expiry if is_asleep else None,
            due=min(managed.expiry, self._shared.due(model)) if is_asleep and not record.interrupted else 0,
            stored_mib=managed.stored_bytes / MIB,
            vm_memory_mib=vm.memory_mib,
            vm_stored_mib=max(vm.stored_mib - managed.resting_bytes / MIB, 0),
        )
