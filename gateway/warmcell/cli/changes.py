"""warmcell changes"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from warmcell._util import text
from warmcell._util.units import MIB
from warmcell.cli.common import json_flag, print_json, print_table, setting_flags, settings_from
from warmcell.errors import InvalidInput, WarmcellError
from warmcell.settings import Settings

if TYPE_CHECKING:
    from warmcell.jupyter.share.review import Review


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, resolve_path=True))
@click.option("--apply", is_flag=True, help="Put them in place. An outdated one only if its path is given.")
@click.option("--discard", is_flag=True, help="Remove them.")
@click.option("--undo", is_flag=True, help="Bring back what the last kernel, --apply or --discard replaced.")
@json_flag
@setting_flags("home", "project_root", "undo_mib")
def changes(
    paths: tuple[Path, ...], apply: bool, discard: bool, undo: bool, as_json: bool, **flags: object
) -> None:
    """List what kernels have saved in this project's warmcell-out folders, or only what is at PATHS."""
    if apply + discard + undo + as_json > 1:
        raise InvalidInput("give only one of --apply, --discard, --undo and --json")
    failures: list[WarmcellError] = []
    with _review(settings_from(flags)) as review:
        if undo:
            for version in review.undoable(paths):
                with _going_on(failures):
                    moved_to = review.undo(version)
                    done = f"{'Brought back' if version.existed else 'Took back'} {version.path}"
                    _say(f"{done}; what was there is now {moved_to}" if moved_to else done)
        elif apply or discard:
            for one in review.waiting(paths):
                with _going_on(failures):
                    if discard:
                        review.discard(one)
                        _say(f"Discarded {one.saved_as}")
                    elif one.status == "outdated" and not review.is_named(one, paths):
                        _say(f"Left {one.saved_as}: it is outdated. Give its path to apply it even so")
                    else:
                        review.apply(one)
                        _say(f"Applied {one.path}")
        elif as_json:
            print_json(review.waiting(paths))
        elif waiting := review.waiting(paths):
            rows = ((one.status, one.path, f"{one.size:,}", one.saved_as) for one in waiting)
            print_table(("STATUS", "PATH", "BYTES", "SAVED AS"), rows)
        else:
            click.echo("Nothing is waiting.")
    if failures:
        raise click.exceptions.Exit(1)


@contextlib.contextmanager
def _review(settings: Settings) -> Iterator["Review"]:
    from warmcell.jupyter.share.folder import own_paths
    from warmcell.jupyter.share.history import History
    from warmcell.jupyter.share.layers import Layers
    from warmcell.jupyter.share.ledger import Ledger
    from warmcell.jupyter.share.project import Project
    from warmcell.jupyter.share.review import Review

    project = Project.of(Path.cwd(), settings.project_root)
    with contextlib.closing(Ledger(settings.home)) as ledger:
        yield Review(Layers(project, ledger), History(ledger, settings.undo_mib * MIB), own_paths(settings))


@contextlib.contextmanager
def _going_on(failures: list[WarmcellError]) -> Iterator[None]:
    """One file that fails stops no other."""
    try:
        yield
    except WarmcellError as error:
        failures.append(error)
        click.echo(text.one_line(f"Error: {error}"), err=True)


def _say(line: str) -> None:
    click.echo(text.one_line(line))
