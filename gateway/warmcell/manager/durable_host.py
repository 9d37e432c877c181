"""A host whose kernels outlive its process, and can be handed to another host."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from warmcell._util import aio
from warmcell.bundle import layout, manifest
from warmcell.bundle.records import Record
from warmcell.errors import HostError, IntegrityError, InvalidInput, WarmcellError, on_host
from warmcell.image import backends, images
from warmcell.image import template as templates
from warmcell.image.template import Template
from warmcell.manager.durable_store import DurableStore
from warmcell.manager.host import HostKernels
from warmcell.manager.managed import ManagedKernel
from warmcell.manager.observer import Observer
from warmcell.settings import Settings
from warmcell.storage.artifacts import Progress

log = logging.getLogger(__name__)


class Bundle(NamedTuple):
    """A kernel that no host holds."""

    folder: Path
    generation: int


class DurableHost(HostKernels):
    _store: DurableStore
    _has_loaded_all = False

    async def load(self) -> None:
        """Take up the kernels in the store. None of them gets a process or a descriptor."""
        failures = 0
        for record in self._store.load():
            try:
                await self._load_kernel(await self._open(record))
            except (WarmcellError, OSError) as error:
                log.error("kernel %s is not loaded, and is left as it is: %s", record.id, error)
                failures += 1
        self._has_loaded_all = not failures
        await aio.in_thread(self.data.catalog.sweep)

    def resume_interrupted(self) -> None:
        """Let the cells that the last release froze go on."""
        for managed in self.kernels.values():
            self._go_on(managed)

    async def restart(self, managed: ManagedKernel) -> None:
        """Restart a kernel in its image as that now is, which is how one gets a newer agent.

        A build takes minutes. If one is needed, it goes on for the next restart, and this one does not wait.
        """
        is_building_or_done = asyncio.Event()

        def progress(step: str) -> None:
            log.info("%s", step)
            is_building_or_done.set()

        latest = aio.spawn(self._latest_like(managed.kernel.template, progress))
        latest.add_done_callback(lambda _: is_building_or_done.set())
        await is_building_or_done.wait()
        await managed.kernel.restart(template=latest.result() if latest.done() else None)

    async def release(self, managed: ManagedKernel) -> Bundle:
        """Suspend one kernel and give it up, for `adopt`. If it cannot be suspended, it stays as it was."""

        async def give_up() -> Bundle:
            self._require_open()
            await managed.kernel.suspend()
            managed.kernel.require_present()
            self.kernels.discard(managed)
            await managed.release()
            return Bundle(await self._store.move_out(managed.record.id), managed.record.generation)

        async with managed.checkpointing:
            return await aio.uninterrupted(give_up())

    async def adopt(self, bundle: Bundle) -> ManagedKernel:
        """Take up a kernel that a host with the same host key has released. A refusal changes nothing."""
        with on_host(f"read {bundle.folder}"):
            record = await aio.in_thread(manifest.read, bundle.folder)
        if record.generation < bundle.generation:
            raise IntegrityError(
                f"{bundle.folder} is generation {record.generation} of its kernel, and not "
                f"{bundle.generation}; adopt the copy that was released last"
            )
        if self._store.folder_of(record.id).exists():
            raise InvalidInput(f"this host already has kernel {record.id}")
        snapshot = record.snapshot
        lacks_base = snapshot and snapshot.base and not any(bundle.folder.rglob(f"base-{snapshot.base.id}"))
        if lacks_base or (snapshot and not layout.has_snapshot(snapshot, bundle.folder)):
            raise IntegrityError(f"{bundle.folder} lacks its snapshot; copy the whole folder")

        for name, id in record.datasets.items():
            if not (self.data.catalog.folder / id).exists():
                raise IntegrityError(f"this host lacks the dataset {name!r}; copy catalog/{id} to it first")

        async def move_in(managed: ManagedKernel) -> ManagedKernel:
            await self._store.move_in(bundle.folder)
            await self._load_kernel(managed)
            await managed.try_to_save()
            return managed

        async with self._holding(record.owner, record.alias):
            self._require_free(record.owner, record.alias)
            with self._place_for(record.owner):
                return await aio.uninterrupted(move_in(await self._open(record)))

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            kernels = self.kernels.values()
            if self._has_loaded_all and all(map(_needs_only_its_template, kernels)):
                self._store.pin_only({path for one in kernels for path in one.kernel.template.paths})

    @property
    def _is_gateway(self) -> bool:
        return not self._is_daemon

    def _install_command(self) -> list[str]:
        return ["warmcell", "install", *(["--local"] if self._is_daemon else [])]

    def _go_on(self, managed: ManagedKernel) -> None:
        async def resume() -> None:
            with contextlib.suppress(WarmcellError):  # then its next request will try again
                await managed.kernel.resume()

        if managed.record.interrupted and managed.record.snapshot:
            aio.spawn(resume())
        managed.record.interrupted = False

    def _listeners_of(self, record: Record) -> list[str]:
        return record.listeners if record.interrupted else []

    async def _open(self, record: Record) -> ManagedKernel:
        key, env = self._store.unseal(record)
        doors = self._store.unseal_doors(record, key)
        managed = self._manage(record, await self._template_of(record), key, env)
        managed.keeper.replace(doors)
        return managed

    async def _load_kernel(self, managed: ManagedKernel) -> None:
        record = managed.record
        was_running = record.asleep_since is None
        last_seen = record.asleep_since or time.time()
        managed.kernel.load(
            record.snapshot, memory_lost=record.memory_lost, restarted=record.restarted, last_seen=last_seen
        )
        await managed.expect_clients(self._listeners_of(record))
        self._add(managed)
        if was_running:
            log.warning("kernel %s was not suspended, and has lost its memory", record.id)
            await managed.try_to_save()  # it only starts `suspended_ttl`

    async def _template_of(self, record: Record) -> Template:
        key = record.image, record.template
        if key not in self._templates:
            try:
                self._templates[key] = templates.recall(self.settings.home, *key)
            except IntegrityError as error:
                log.error("kernels cannot resume: %s", error)
                self._templates[key] = await self._substitute_template(record)
            with contextlib.suppress(OSError, HostError):  # on a full disk, the old pins stand
                self._store.pin(self._templates[key].paths)
        return self._templates[key]

    async def _substitute_template(self, record: Record) -> Template:
        """A template with which the kernel cannot resume, but in which a restart finds its files."""
        settings = self._settings_for(record.backend, record.size)
        has_image = record.image in images.names(settings.home)
        return await self._prepare(settings, record.image if has_image else settings.image)

    async def _latest_like(self, old: Template, progress: Progress) -> Template | None:
        """Today's template for the same image and size, if one can be had."""
        settings = self._settings_for(old.backend.name, dataclasses.asdict(old.size))
        try:
            template = await self._prepare(settings, old.name, progress)
            self._store.pin(template.paths)
        except (WarmcellError, OSError) as error:
            log.warning("kernels of the image %s restart in the templates that they had: %s", old.name, error)
            return None
        return template

    def _settings_for(self, backend: str, size: Mapping[str, Any]) -> Settings:
        """The host's settings, with a kernel's size and a backend that can read its disk."""
        settings = backends.settings_that_read(backend, self.settings)
        return dataclasses.replace(settings, **size, given=settings.given | set(size))


def _needs_only_its_template(managed: ManagedKernel) -> bool:
    """Whether its record and its checkpoints name no template but the one that it has loaded."""
    named = {checkpoint.snapshot.template for checkpoint in managed.record.checkpoints.values()}
    return named | {managed.record.template} == {managed.kernel.template.id}


@contextlib.asynccontextmanager
async def open_host(
    folder: Path, settings: Settings, observer: Observer | None = None
) -> AsyncIterator[DurableHost]:
    with contextlib.closing(DurableStore(folder, settings.home)) as store:
        host = DurableHost(dataclasses.replace(settings, state_dir=folder), store, observer)
        try:
            await host.load()
            yield host
        finally:
            await aio.uninterrupted(host.close())
