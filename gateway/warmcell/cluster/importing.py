"""Moves a single host's kernels, saved states, datasets and tokens into a cluster.

Each kernel is moved by itself, and its folder then goes to released/, where no gateway runs it. So an import
that was cut short can be run again.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from warmcell._util import aio, scratch
from warmcell.bundle import layout
from warmcell.bundle.layout import SnapshotInfo
from warmcell.bundle.snapshot_file import SnapshotFile
from warmcell.catalog.catalog import Catalog
from warmcell.cluster import keyring, placements, sessions
from warmcell.cluster.bases import Bases
from warmcell.cluster.bundles import Bundles
from warmcell.cluster.catalog import ClusterCatalog
from warmcell.cluster.placements import Claim, Placements
from warmcell.cluster.postgres import ask
from warmcell.cluster.publisher import Publisher, Shared
from warmcell.cluster.shared import Cluster
from warmcell.errors import InvalidInput, WarmcellError, on_host
from warmcell.image import images
from warmcell.manager.durable_host import DurableHost, open_host
from warmcell.manager.managed import ManagedKernel
from warmcell.settings import Settings
from warmcell.storage import database, hostkey
from warmcell.storage.schema import Run


@dataclasses.dataclass
class Outcome:
    kernels: int = 0
    entries: int = 0
    tokens: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)


async def import_folder(settings: Settings, cluster: Cluster, report: Callable[[str], None]) -> Outcome:
    folder, outcome = settings.state_folder, Outcome()
    if not (folder / "kernels").is_dir():
        raise InvalidInput(f"{folder} is not a gateway's state folder; name that with --state-dir")
    with scratch.folder(settings.home) as work:
        bases = Bases(cluster.trees, work)
        # Due at once, so that a worker has a first look at each.
        shared = Shared(Placements(cluster.database), Bundles(cluster, bases, settings.home), lambda _: 0)
        async with open_host(folder, dataclasses.replace(settings, pool=0)) as host:
            for name in images.names(settings.home):
                await ask(functools.partial(cluster.templates.push_recipe, name, replace=False))
            outcome.tokens = await aio.in_thread(_copy_tokens, folder, cluster)
            await aio.in_thread(
                _copy_catalog, host.data.catalog, ClusterCatalog(settings, cluster, bases), outcome
            )
            for managed in list(host.kernels.values()):
                try:
                    await _move(host, managed, shared)
                    outcome.kernels += 1
                    report(f"kernel {managed.record.id}")
                except WarmcellError as error:
                    outcome.failures.append(f"kernel {managed.record.id}: {error}")
            unread = {path.name for path in (folder / "kernels").iterdir()} - set(host.kernels)
            outcome.failures += [f"{folder / 'kernels' / name} cannot be read" for name in sorted(unread)]
    return outcome


def _copy_tokens(folder: Path, cluster: Cluster) -> int:
    insert = "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    with contextlib.closing(database.Database(folder)) as source:
        return sum(len(cluster.database.run(insert, *row)) for row in source.run("SELECT * FROM tokens"))


def _copy_catalog(source: Catalog, target: ClusterCatalog, outcome: Outcome) -> None:
    """One that has lost its name may be a kernel's still, so it is uploaded too."""
    named = [*source.named("datasets"), *source.named("states")]
    for entry in sorted(source.all(), key=lambda entry: entry.kind):
        try:
            with on_host("read it"):
                target.push(source.folder / entry.id, entry)
            taken = [one.id for one in target.named(entry.kind, entry.name) if one.owner == entry.owner]
            if entry in named and not taken:
                target.name(entry, by_admin=False)
                target.share(entry, source.is_shared(entry))
                outcome.entries += 1
            elif entry in named and taken != [entry.id]:
                raise InvalidInput("the cluster has another of that name; remove that one first")
        except WarmcellError as error:
            outcome.failures.append(f"{entry.owner}'s {entry.name!r}: {error}")


async def _move(host: DurableHost, managed: ManagedKernel, shared: Shared) -> None:
    def first(run: Run) -> None:
        placements.count(run, record.owner, +1)
        placements.insert(run, claim, record.owner, managed.cursor, keyring.wrap(home, managed.kernel.key))
        for session in record.sessions:
            sessions.put(run, session, record.id)

    record, home = managed.record, host.settings.home
    claim, publisher = Claim(record.id, None, 1, 0), Publisher(managed, shared)
    if not await ask(shared.placements.get, record.id):
        with on_host("read its files"):
            await _give_data_keys(managed)
        publisher.claim, publisher.is_listed, publisher.has_new_files = claim, True, True
        await publisher.publish(first=first, let_go=True)
    await host.release(managed)


async def _give_data_keys(managed: ManagedKernel) -> None:
    """Encrypt again the snapshots of release e38898d, which only this host's own key opens."""

    def rewritten(snapshot: SnapshotInfo, folder: Path) -> SnapshotInfo:
        if snapshot.has_data_key:
            return snapshot
        old = SnapshotFile(
            snapshot.path(folder),
            functools.partial(hostkey.derive_own, home),
            record.id,
            snapshot.template,
            snapshot.salt,
        )
        salt = os.urandom(len(snapshot.salt))
        new = dataclasses.replace(
            old, path=layout.snapshot_path(folder, salt), derive=kernel.key.derive, salt=salt
        )
        with contextlib.closing(old.read()) as contents:
            size = new.write(contents, contents.unsent)
        layout.sync_files(folder)
        return msgspec.structs.replace(snapshot, salt=salt, size=size, has_data_key=True)

    record, kernel, home = managed.record, managed.kernel, managed.kernel.template.home
    before = msgspec.json.encode(record)
    if record.snapshot:
        record.snapshot = await aio.in_thread(rewritten, record.snapshot, kernel.folder)
    for name, checkpoint in record.checkpoints.items():
        snapshot = await aio.in_thread(rewritten, checkpoint.snapshot, kernel.folder / checkpoint.folder)
        record.checkpoints[name] = msgspec.structs.replace(checkpoint, snapshot=snapshot)
    if msgspec.json.encode(record) != before:
        await managed.save()
