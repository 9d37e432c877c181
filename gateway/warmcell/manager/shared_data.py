"""A host's saved states and datasets: making them within its limits, and giving them to new kernels."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from warmcell._util import aio, sparse, text
from warmcell._util.units import MIB
from warmcell.bundle.bases import Base
from warmcell.bundle.keys import DataKey
from warmcell.bundle.saved_state import SavedState
from warmcell.catalog import datasets
from warmcell.catalog.catalog import OPERATOR, Catalog
from warmcell.catalog.entries import DatasetDetails, Entry, StateDetails
from warmcell.errors import IntegrityError, InvalidInput, TooLarge, Unavailable, on_host
from warmcell.image import backends
from warmcell.image import template as templates
from warmcell.image.template import Template
from warmcell.kernel.shared_memory import SharedMemory
from warmcell.manager.admission import Admission
from warmcell.manager.managed import ManagedKernel
from warmcell.models import NewKernel
from warmcell.protocol.catalog import MAX_DATASET_BYTES
from warmcell.settings import Settings
from warmcell.storage import pins
from warmcell_guest.shared.calls import Hazards
from warmcell_guest.shared.datasets import SLOTS

MAX_RECENT = 2  # saved states whose memory stays unpacked for a while with no kernel
_MAX_HAZARDS = 20


class Choice(NamedTuple):
    """What a new kernel has asked for."""

    state: Entry | None
    datasets: dict[str, str]  # each one's id by its name, in the order of their slots


class SharedData:
    def __init__(self, settings: Settings, catalog: Catalog, admission: Admission, is_gateway: bool) -> None:
        self.catalog = catalog
        self._settings = settings
        self._admission = admission
        self._is_gateway = is_gateway
        self._recent: dict[str, tuple[SharedMemory, asyncio.TimerHandle | None]] = {}

    def owner_for(self, owner: str) -> str:
        """With no gateway, the caller is the operator."""
        return owner if self._is_gateway else OPERATOR

    async def choose(self, owner: str, wanted: NewKernel) -> Choice:
        """A saved state has its own datasets, in the versions that it had."""

        def choose() -> Choice:
            entry = self.catalog.find("states", owner, wanted.start_from) if wanted.start_from else None
            chosen = dict(entry.state.datasets) if entry and entry.state else {}
            for name in wanted.datasets:
                chosen[name] = chosen.get(name) or self.catalog.find("datasets", owner, name).id
            if len(chosen) > SLOTS:
                raise InvalidInput(f"a kernel may have {SLOTS} datasets, with those of its saved state")
            if entry:
                self.catalog.fetch(entry)
            return Choice(entry, chosen)

        owner = self.owner_for(owner)
        return await aio.in_thread(choose) if wanted.start_from or wanted.datasets else Choice(None, {})

    def template_of(self, entry: Entry, settings: Settings, wanted: NewKernel, image: str) -> Template:
        """A state's own, unless the request or the settings rule it out."""
        state, subject = entry.state, f"the saved state {entry.name!r}"
        assert state is not None
        if wanted.name and image != state.image:
            raise InvalidInput(f"{subject} is of the image {state.image!r}; ask for no other with it")
        if wanted.share_with and state.keep_home:
            raise InvalidInput(f"{subject} keeps its home, so it cannot share a project; set workspace=none")
        for name, least in wanted.size.items():
            if state.size[name] < least:
                raise InvalidInput(f"{subject} has {name}={state.size[name]}; save it from a larger kernel")
        try:
            template = templates.recall(settings.home, state.image, state.template)
        except IntegrityError as error:
            raise IntegrityError(f"{subject} cannot be used here, so save it again: {error}") from error
        reads_its_disk = backends.settings_that_read(state.backend, settings) is settings
        for name, needed in template.backend.describe().items():
            if not (reads_its_disk and getattr(settings, name) in ("auto", needed)):
                raise InvalidInput(f"{subject} needs `{name}` to be {needed}; set that, or save it again")
        return template

    @contextlib.asynccontextmanager
    async def starting(self, managed: ManagedKernel, choice: Choice) -> AsyncIterator[SavedState | None]:
        """Give a new kernel its datasets, and keep its saved state for the block that starts it."""
        await managed.assign_datasets(choice.datasets)
        if not (entry := choice.state):
            yield None
            return
        managed.record.start_from, folder = entry.name, managed.kernel.folder
        managed.record.keep_home |= bool(entry.state and entry.state.keep_home)
        await aio.in_thread(self.catalog.hold, [entry.id], folder)
        try:
            yield self._open(entry)
            self._keep_unpacked(entry.id, managed.kernel.shared_memory)
        finally:
            self.catalog.let_go(entry.id, folder)

    async def save(self, managed: ManagedKernel, name: str, *, by_admin: bool) -> Entry:
        """Save a kernel as a state, in the place of any that its owner has under that name."""
        record, owner, home = managed.record, self.owner_for(managed.record.owner), self._settings.home
        if record.share_with:
            raise InvalidInput("a kernel that shares a notebook's project cannot be saved; use a Sandbox")
        with on_host("save the state"):
            await aio.in_thread(self.catalog.require_room, "states", owner, name)
            async with self._admission.copying(managed), self._staging() as folder:
                await aio.in_thread(self.catalog.hold, record.datasets.values(), folder)
                saved, hazards = await managed.kernel.save_to(folder)
                template = managed.kernel.template
                if template.id != saved.template_id:
                    raise Unavailable("the kernel was restarted or rolled back meanwhile; save it again")
                details = StateDetails(
                    image=record.image,
                    template=template.id,
                    backend=template.backend.name,
                    size=dataclasses.asdict(template.size),
                    shares_memory=template.backend.shares_memory,
                    base_id=saved.base.id,
                    base_bytes=saved.base.size,
                    key=saved.base.key.wrap(home),
                    used_disk=saved.used_disk,
                    comms=saved.comms,
                    datasets=dict(record.datasets),
                    warnings=_warnings(hazards, template),
                    keep_home=record.keep_home,
                    kernel=record.id,
                )
                await aio.in_thread(pins.pin, home, folder.with_suffix(""), template.paths)
                entry = Entry(
                    folder.stem, owner, name, time.time(), sparse.stored_bytes(folder), state=details
                )
                await aio.in_thread(self.catalog.publish, folder, entry, by_admin)
                return entry

    async def add_dataset(
        self, owner: str, name: str, tar: AsyncIterable[bytes], settings: Settings, *, by_admin: bool
    ) -> Entry:
        """Add a dataset, in the place of any that the owner has under that name.

        It is stored as the backend of `settings` reads it.
        """
        from warmcell.catalog import tar as tars  # most programs do without tarfile

        with on_host("store the dataset"):
            await aio.in_thread(self.catalog.require_room, "datasets", owner, name)
            async with self._admission.storing(owner) as reserve, self._staging() as folder:
                await _receive(tar, archive := folder / "tar", reserve)
                totals = await aio.in_thread(tars.measure, archive)
                await reserve(totals.disk_bytes)
                await aio.in_thread(tars.unpack, archive, folder / datasets.TREE)
                await aio.in_thread(archive.unlink)
                await datasets.finish(folder, settings)
                details = DatasetDetails(totals.files, totals.size_bytes)
                is_tree = (folder / datasets.TREE).exists()
                size = totals.disk_bytes if is_tree else sparse.stored_bytes(folder)
                entry = Entry(folder.stem, owner, name, time.time(), size, dataset=details)
                await aio.in_thread(self.catalog.publish, folder, entry, by_admin)
                return entry

    async def remove(self, entry: Entry) -> None:
        await aio.in_thread(self.catalog.remove, entry)
        await aio.in_thread(self.catalog.sweep)
        self._forget_deleted()

    def close(self) -> None:
        for id in list(self._recent):
            self._forget(id)

    @contextlib.asynccontextmanager
    async def _staging(self) -> AsyncIterator[Path]:
        try:
            async with self.catalog.staging() as folder:
                yield folder
        finally:
            self._forget_deleted()

    def _forget_deleted(self) -> None:
        for id in [id for id in self._recent if not (self.catalog.folder / id).exists()]:
            self._forget(id)

    def _open(self, entry: Entry) -> SavedState:
        state = entry.state
        assert state is not None
        try:
            base = Base(DataKey.unwrap(self._settings.home, state.base_id, state.key), state.base_bytes)
        except IntegrityError as error:
            raise IntegrityError(f"the saved state {entry.name!r} is refused: {error}") from error
        return SavedState(self.catalog.folder / entry.id, state.template, base, state.used_disk, state.comms)

    def _keep_unpacked(self, id: str, memory: SharedMemory | None) -> None:
        """So that kernels which start one after another do not each unpack it."""
        self._forget(id)
        if memory:
            period = self._settings.pool_idle
            timer = asyncio.get_running_loop().call_later(period, self._forget, id) if period else None
            self._recent[id] = memory, timer
            for oldest in list(self._recent)[:-MAX_RECENT]:
                self._forget(oldest)

    def _forget(self, id: str) -> None:
        _, timer = self._recent.pop(id, (None, None))
        if timer:
            timer.cancel()


async def _receive(
    chunks: AsyncIterable[bytes], path: Path, reserve: Callable[[int], Awaitable[None]]
) -> None:
    pending, total = bytearray(), 0
    with path.open("xb") as file:
        async for chunk in chunks:
            pending += chunk
            total += len(chunk)
            if total > MAX_DATASET_BYTES:
                raise TooLarge(f"a dataset may hold {MAX_DATASET_BYTES >> 30} GiB", "dataset")
            if len(pending) >= 4 * MIB:
                await reserve(total)
                await aio.in_thread(file.write, pending)
                pending.clear()
        await aio.in_thread(file.write, pending)


def _warnings(hazards: Hazards | None, template: Template) -> list[str]:
    found = [] if hazards else ["The kernel could not be searched for random generators and secrets."]
    for name in map(text.one_line, hazards["generators"][:_MAX_HAZARDS] if hazards else ()):
        found.append(
            f"Every kernel from this state will draw the same random numbers from {name}; seed it again."
        )
    for name in map(text.one_line, hazards["secrets"][:_MAX_HAZARDS] if hazards else ()):
        found.append(
            f"{name} looks like a secret, and will be in the memory of every kernel from this state."
        )
    if not template.backend.shares_memory:
        found.append("This backend cannot share a state's memory, so each kernel from it gets a copy.")
    return found
