"""warmcell state and warmcell dataset: those of this host's state folder, or with `url` a gateway's."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from warmcell.cli import kernels
from warmcell.cli.common import json_flag, print_json, print_table, run_async, setting_flags
from warmcell.protocol.catalog import EntryModel, StateModel

if TYPE_CHECKING:
    from warmcell.sdk import Catalog

_where = setting_flags("url", "token", "home", "state_dir", "backend")
_owner = click.option("--owner", help="For an admin: whose it is.")
_HEADING = ("NAME", "OWNER", "SHARED", "CREATED", "DISK")


@click.group()
def state() -> None:
    """Manage saved states: a kernel's memory and files, for others to start from."""


@click.group()
def dataset() -> None:
    """Manage datasets: folders that are stored once, and read-only at /data/NAME."""


@state.command()
@click.argument("id")
@click.argument("name")
@json_flag
@kernels.where
def save(id: str, name: str, as_json: bool, **flags: object) -> None:
    """Save a gateway's kernel as the state NAME. ID is its name, or the start of its id."""

    async def act() -> StateModel:
        async with await kernels.find(id, flags) as handle:
            return await handle.save(name)

    saved = run_async(act())
    for warning in saved.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        print_json(saved)
    else:
        click.echo(f"Saved the state {saved.name}, which takes {_mib(saved.stored_bytes)}")


@state.command("list")
@json_flag
@_where
def list_states(as_json: bool, **flags: object) -> None:
    """List the saved states."""
    found = _catalog(flags).states()
    if as_json:
        print_json(found)
    else:
        rows = ((*_row(one), one.image, one.backend, ",".join(one.datasets) or "-") for one in found)
        print_table((*_HEADING, "IMAGE", "BACKEND", "DATASETS"), rows)


@dataset.command()
@click.argument("name")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@json_flag
@_where
def add(name: str, path: Path, as_json: bool, **flags: object) -> None:
    """Store a copy of the folder PATH, in the place of any dataset NAME. Kernels keep the one they have."""
    added = _catalog(flags).add_dataset(name, path)
    if as_json:
        print_json(added)
    else:
        files = f"{added.files:,} file{'s' * (added.files != 1)}"
        click.echo(
            f"Added {files}, {_mib(added.size_bytes)}. Kernels that ask for it find it in /data/{name}"
        )


@dataset.command("list")
@json_flag
@_where
def list_datasets(as_json: bool, **flags: object) -> None:
    """List the datasets."""
    found = _catalog(flags).datasets()
    if as_json:
        print_json(found)
    else:
        print_table((*_HEADING, "FILES"), ((*_row(one), str(one.files)) for one in found))


def _add_changes(group: click.Group, noun: str) -> None:
    def method(verb: str, flags: dict[str, object]) -> Callable[..., None]:
        found: Callable[..., None] = getattr(_catalog(flags), f"{verb}_{group.name}")
        return found

    @group.command(help=f"Remove a {noun}. The kernels that have it keep it.")
    @click.argument("name")
    @_owner
    @_where
    def remove(name: str, owner: str | None, **flags: object) -> None:
        method("remove", flags)(name, owner=owner)
        click.echo(f"Removed the {noun} {name}")

    @group.command(help=f"As an admin: let every owner use a {noun}, and so read all that it holds.")
    @click.argument("name")
    @click.option("--stop", is_flag=True, help="Stop sharing it.")
    @_owner
    @_where
    def share(name: str, stop: bool, owner: str | None, **flags: object) -> None:
        method("share", flags)(name, not stop, owner=owner)
        click.echo(f"The {noun} {name} is {'no longer shared' if stop else 'shared with every owner'}")


_add_changes(state, "saved state")
_add_changes(dataset, "dataset")


def _catalog(flags: dict[str, object]) -> "Catalog":
    from warmcell.sdk import Catalog

    return Catalog(**flags)


def _row(entry: EntryModel) -> tuple[str, ...]:
    shared = "yes" if entry.shared else "no"
    return entry.name, entry.owner, shared, entry.created_at[:16] + "Z", _mib(entry.stored_bytes)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
