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
from warmcell.cluster import placements
from warmcell.cluster.bundles import Bundles, needs_of
from warmcell.cluster.packs import Listing
from warmcell.cluster.placements import Claim, Columns, Contents, Placements, Row
from warmcell.cluster.postgres import ask
from warmcell.errors import on_host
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


class Publisher:
    def __init__(self, managed: ManagedKernel, shared: Shared) -> None:
        self.claim: Claim | None = None  # until it has a row
        self.is_listed = False  # until it has been made
        self.has_new_files = False  # which its last upload may lack
        self.vm: Reservation | None = None  # that its owner's quota has been checked for
        self.files_from = time.time()  # when its files were as the bucket has them
        self._managed = managed
        self._shared = shared
        self._lock = asyncio.Lock()
        self._platform = ""
        self._listing_name: str | None = None
        self._listing: Listing | None = None  # it is read when it is first needed
        self._uploaded = msgspec.structs.replace(managed.record, checkpoints={})  # as it was for that listing
        self._had_unread = False  # in that listing
        self._written: Record | None = None  # None unless the database surely has just this

    def go_on_from(self, row: Row, record: Record, claim: Claim) -> None:
        """`record` is the row's."""
        self.claim, self.is_listed, self.files_from = claim, True, row.files_from
        self._platform, self._listing_name = row.platform, row.listing
        self._uploaded = self._written = record
        self._had_unread = self._has_unread()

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
        async with self._lock:
            while True:
                record = self._stored_record()
                with on_host("upload the kernel"):
                    listing, files_from = await self._upload(record, copy)
                now = self._stored_record()
                if (now.snapshot, now.asleep_since) == (record.snapshot, record.asleep_since):
                    break  # or else its disks may have changed while they were read
            await self._commit(
                record,
                listing,
                self._columns(record, listing, files_from, vm or self.vm),
                first,
                let_go=let_go,
            )
            self.vm = vm or self.vm

    def _stored_record(self) -> Record:
        """A copy. Its key has a column of its own, and its snapshot is spent once the guest may run."""
        managed = self._managed
        record = msgspec.json.decode(msgspec.json.encode(managed.record), type=Record)
        record.key = None
        if not (
            record.asleep_since
            and record.snapshot
            and layout.has_snapshot(record.snapshot, managed.kernel.folder)
        ):
            record.snapshot = None
        return record

    async def _upload(self, record: Record, copy: Copy | None) -> tuple[Listing | None, float]:
        """The new listing, if there is one, and the time of its files."""
        kernel, bundles, written = self._managed.kernel, self._shared.bundles, self._written
        disk_in, files_from = None, self.files_from
        if record.asleep_since and (
            self.has_new_files or record.snapshot not in (None, self._uploaded.snapshot)
        ):
            disk_in, files_from = kernel.folder, record.asleep_since
        elif copy and not record.asleep_since and copy.time > files_from:
            disk_in, files_from = copy
        if not written or not needs_of(record) <= needs_of(written):
            await asyncio.to_thread(bundles.push_needs, record, kernel.folder)
        if (
            disk_in
            or self._has_unread()
            or self._had_unread
            or record.checkpoints != self._uploaded.checkpoints
        ):
            earlier = await self._earlier()
            return await asyncio.to_thread(
                bundles.upload, record, kernel.key, kernel.folder, earlier, disk_in
            ), files_from
        # A write that failed may have landed even so, and have let the batches of our listing go.
        return (None if written else await self._earlier()), files_from

    def _has_unread(self) -> bool:
        return (self._managed.kernel.folder / unread.NAME).exists()

    async def _earlier(self) -> Listing:
        if not self._listing:
            key = self._managed.kernel.key
            self._listing = await asyncio.to_thread(
                self._shared.bundles.read_listing, key, self._listing_name
            )
        return self._listing

    async def _commit(
        self, record: Record, listing: Listing | None, columns: Columns, first: First | None, *, let_go: bool
    ) -> None:
        assert self.claim is not None
        written = self._written
        contents = Contents(
            columns,
            record if record != written else None,
            None if written and record.labels == written.labels else record.labels,
            None if written and needs_of(record) == needs_of(written) else needs_of(record),
            listing,
        )
        self.claim, self._written = self.claim._replace(revision=self.claim.revision + 1), None
        await ask(
            functools.partial(self._shared.placements.write, self.claim, contents, first, let_go=let_go)
        )
        self._written, self._listing_name, self.files_from = record, columns.listing, columns.files_from
        if listing:
            self._listing, self._uploaded, self._had_unread = (
                listing,
                record,
                unread.NAME.encode() in listing.nodes,
            )
        self.has_new_files = not record.asleep_since

    def _columns(
        self, record: Record, listing: Listing | None, files_from: float, vm: Reservation | None
    ) -> Columns:
        managed, template = self._managed, self._managed.kernel.template
        if (
            template.id == record.template or not self._platform
        ):  # or else this host cannot resume it, and has a substitute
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
            listing=(listing.name or None) if listing else self._listing_name,
            files_from=files_from,
            expires=managed.expiry if is_asleep else None,
            due=min(managed.expiry, self._shared.due(model)) if is_asleep and not record.interrupted else 0,
            stored_mib=managed.stored_bytes / MIB,
            vm_memory_mib=vm.memory_mib,
            vm_stored_mib=max(vm.stored_mib - managed.resting_bytes / MIB, 0),
        )
