"""Creates, forks, finds and removes kernels, and brings them back after a restart."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from warmcell import process, waiting
from warmcell.errors import (
    HostError,
    IntegrityError,
    LimitExceeded,
    NotFound,
    Unavailable,
    WarmcellError,
    on_host,
)
from warmcell.fleet.member import Member
from warmcell.fleet.metrics import Metrics
from warmcell.fleet.policy import Policy
from warmcell.fleet.pool import Pool
from warmcell.fleet.records import Record
from warmcell.fleet.room import Claim, Room
from warmcell.fleet.store import Store
from warmcell.image import images, pins
from warmcell.image import template as templates
from warmcell.image.prepare import prepare
from warmcell.image.template import Template
from warmcell.kernel import clients
from warmcell.kernel.lifecycle import State
from warmcell.kernel.memento import Renewal
from warmcell.models import NewFork, NewKernel
from warmcell.settings import Settings

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.members: dict[str, Member] = {}
        self.room = Room(settings, self.members.values())
        self.pool = Pool(
            settings.pool, self.room, lambda: self._prepare(settings, settings.image), self._new_member
        )
        self.metrics = Metrics()
        self.on_removal: Callable[[Member, str], None] = lambda _member, _why: None
        self._store = store
        self._arriving: list[str] = []  # the owner of each kernel that is being made
        self._templates: dict[tuple[str, str], Template] = {}  # one object, however many kernels share it
        self._pinned = pins.pinned(settings.home, store.folder)
        self._reaper: asyncio.Task[None] | None = None
        self._closing = False
        self._changes = waiting.Changes()

    async def load(self) -> None:
        """Take up the kernels in the store. None of them gets a process or a descriptor."""
        for record in self._store.load():
            try:
                await self._take_up(record)
            except (WarmcellError, OSError) as error:
                log.error("kernel %s is not loaded, and is left as it is: %s", record.id, error)
                self._store.is_whole = False
        self._reaper = waiting.repeat(self._reap, "remove kernels that have expired")

    async def _take_up(self, record: Record) -> None:
        member = Member(record, await self._template_of(record), self._store, self.room, self.metrics)
        was_running = record.asleep_since is None
        member.kernel.revive(record.memento)
        member.kernel.memory_lost |= record.memory_lost
        member.kernel.life.activity.last_seen = record.asleep_since or time.time()
        self._enlist(member)
        if was_running:
            log.warning("kernel %s was not suspended, and has lost its memory", record.id)
            with contextlib.suppress(HostError):  # it only starts `suspended_ttl`
                await member.save()

    def thaw(self) -> None:
        """Let the cells that our last stop froze go on."""

        async def resume(member: Member) -> None:
            with contextlib.suppress(WarmcellError):  # then its next request will try again
                await member.kernel.resume()

        for member in self.members.values():
            if member.record.interrupted and member.record.memento:
                waiting.spawn(resume(member))
            member.record.interrupted = False

    def member(self, id: str, reachable: Callable[[Member], bool] = bool) -> Member:
        """One that is not `reachable` cannot be told from one that is not there."""
        if not (member := self.members.get(id)) or not reachable(member):
            raise NotFound(f"there is no kernel {id[:100]!r}; it may have been stopped, or have expired")
        return member

    async def create(
        self, owner: str, image: str, wanted: NewKernel, settings: Settings | None = None
    ) -> Member:
        """`settings` choose the kernel's backend, size and policy, in the place of the fleet's."""
        settings = settings or self.settings
        policy = Policy.grant(settings, wanted)
        async with self._arrival(owner) as arrive:
            # If our caller gives up on a build, the next one should not have to begin it again.
            template = await asyncio.shield(waiting.spawn(self._prepare(settings, image), logged=False))
            # An owner who is at a limit may be refused, and must not use up a spare for that.
            limit = self.room.shortage(Claim.of_vm(owner, template)) or ""
            spare = None if limit.startswith("owner_") else self.pool.claim(template)
            (self.metrics.pool_hits if spare else self.metrics.pool_misses).inc()
            arrive(member := spare or self._new_member(template), policy, wanted.env or {})
            if wanted.share_with:
                member.record.share_with = member.kernel.share_with = clients.id_for(
                    wanted.share_with
                ).decode()
            await member.kernel.start()
            await member.save()
        return member

    async def fork(self, parent: Member, wishes: NewFork) -> Member:
        """The child has the parent's owner and, but for `wishes`, its policy. It has no checkpoints."""
        policy = Policy.grant(self.settings, wishes, parent.record.policy)
        async with self._arrival(parent.record.owner) as arrive:
            arrive(child := self._new_member(parent.kernel.template), policy, parent.kernel.env)
            renewal: Renewal = "all but random state" if wishes.keep_random_state else "all"
            async with self.room.copying(child):
                memento = await parent.kernel.copy_to(child.kernel.folder, child.kernel.id, renewal)
                child.record.memento = memento
                child.kernel.revive(memento)
            child.kernel.memory_lost = parent.kernel.memory_lost
            await child.kernel.resume()
            await child.save(with_files=True)
        return child

    async def delete(self, member: Member, why: str = "stopped") -> None:
        if self._closing:
            raise Unavailable("the gateway is stopping")
        if self.members.pop(member.record.id, None):
            self.on_removal(member, why)
            await member.kernel.stop()

    @property
    def is_empty(self) -> bool:
        return not self.members and not self._arriving

    async def close(self) -> None:
        """Suspend every kernel, for the next process to find. Raises if any has lost its memory instead."""

        async def retire(member: Member) -> str | None:
            async with at_once:
                member.record.interrupted = member.kernel.state is State.RUNNING and member.kernel.in_use
                if loss := await member.kernel.retire():
                    log.error("kernel %s loses its memory: %s", member.record.id, loss)
                return loss

        at_once = asyncio.Semaphore(2 * process.processors())  # or on a small host none would get anywhere
        self._closing = True
        if self._reaper:
            self._reaper.cancel()
            await asyncio.wait([self._reaper])
        await self.pool.close()
        await self._changes.until(lambda: not self._arriving)
        losses = list(filter(None, await asyncio.gather(*map(retire, self.members.values()))))
        self._pin_only_what_is_needed()
        if losses:
            raise HostError(
                f"{len(losses)} of {len(self.members)} kernels could not be suspended, and have lost "
                f"their memory. The first: {losses[0]}"
            )

    def _pin_only_what_is_needed(self) -> None:
        """If a kernel was not loaded, or its template not found, we do not know what that is."""
        members = self.members.values()
        is_known = all(member.record.template == member.kernel.template.id for member in members)
        if self._reaper and self._store.durable and self._store.is_whole and is_known:
            needed = {path for member in members for path in member.kernel.template.paths}
            with contextlib.suppress(OSError, HostError):
                pins.pin(self.settings.home, self._store.folder, needed)

    @contextlib.asynccontextmanager
    async def _arrival(
        self, owner: str
    ) -> AsyncIterator[Callable[[Member, Policy, Mapping[str, str]], None]]:
        """Holds a place for a kernel, which joins if the block succeeds, and is stopped if it fails."""
        if self._closing:
            raise Unavailable("the gateway is stopping")
        owners = [*(member.record.owner for member in self.members.values()), *self._arriving]
        for name, count in (("owner_max_kernels", owners.count(owner)), ("max_kernels", len(owners))):
            if 0 < (limit := getattr(self.settings, name)) <= count:
                raise LimitExceeded(f"this would go past the `{name}` of {limit}; stop a kernel first", name)
        arrived: list[Member] = []

        def arrive(member: Member, policy: Policy, env: Mapping[str, str]) -> None:
            arrived.append(member)
            record, kernel = member.record, member.kernel
            record.owner, record.policy, record.created = owner, policy, time.time()
            kernel.idle_suspend, kernel.env = policy.idle_suspend, dict(env)
            record.env = self._store.seal(record.id, kernel.env)

        self._arriving.append(owner)
        try:
            with on_host("make the kernel"):
                yield arrive
            self._enlist(arrived[0])
        except BaseException:
            for member in arrived:
                await member.kernel.stop()
            raise
        finally:
            self._arriving.remove(owner)
            self._changes.notify()

    def _pin(self, template: Template) -> None:
        if self._store.durable and not self._pinned.issuperset(template.paths):
            pins.pin(self.settings.home, self._store.folder, self._pinned | set(template.paths))
            self._pinned.update(template.paths)

    def _new_member(self, template: Template) -> Member:
        self._pin(template)
        record = Record(str(uuid.uuid4()), "", template.name, template.id, time.time(), Policy(0, 0, 0))
        self._store.make_folder(record.id)
        return Member(record, template, self._store, self.room, self.metrics)

    def _enlist(self, member: Member) -> None:
        self.members[member.record.id] = member
        waiting.spawn(member.restart_after_crashes())
        self.room.changes.notify()

    async def _prepare(self, settings: Settings, image: str) -> Template:
        with on_host(f"read the image {image!r}"):
            template = await prepare(dataclasses.replace(settings, image=image))
        return self._templates.setdefault((image, template.id), template)

    async def _template_of(self, record: Record) -> Template:
        if (key := (record.image, record.template)) not in self._templates:
            try:
                self._templates[key] = templates.recall(self.settings.home, *key)
            except IntegrityError as error:
                # Such a kernel refuses to resume, but a restart gets its files back.
                log.error("kernels cannot resume: %s", error)
                image = (
                    record.image if record.image in images.names(self.settings.home) else self.settings.image
                )
                self._templates[key] = await self._prepare(self.settings, image)
            with contextlib.suppress(OSError, HostError):  # on a full disk, the old pins stand
                self._pin(self._templates[key])
        return self._templates[key]

    async def _reap(self) -> None:
        def soonest() -> float:
            return min((member.expiry for member in self.members.values()), default=math.inf)

        async def wait_for(due: float) -> None:
            # The wall clock can jump, so look at it at least once a minute.
            await self.room.changes.until(lambda: soonest() < due, min(due - time.time(), 60))

        await wait_for(soonest())
        for member in list(self.members.values()):
            if member.expiry <= time.time():
                await self.delete(member, "expired")


@contextlib.asynccontextmanager
async def fleet_in(folder: Path, settings: Settings) -> AsyncIterator[Fleet]:
    with contextlib.closing(Store(folder, settings.home)) as store:
        fleet = Fleet(settings, store)
        try:
            await fleet.load()
            yield fleet
        finally:
            await waiting.uninterrupted(fleet.close())
