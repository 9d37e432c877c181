"""warmcell cluster"""

import contextlib
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from warmcell.cli.common import VM_SETTINGS, progress_display, run_async, setting_flags, settings_from
from warmcell.errors import HostError
from warmcell.settings import Settings

if TYPE_CHECKING:
    from warmcell.cluster.shared import Cluster

_SETTINGS = ("database_url", "store_url", "host_key")


@click.group()
def cluster() -> None:
    """Set up and look after a cluster. A worker is `warmcell serve` with a `database_url`."""


@cluster.command()
def key() -> None:
    """Print a new key, for the `host_key` setting."""
    from warmcell.storage import hostkey

    click.echo(secrets.token_hex(hostkey.SIZE))


@cluster.command()
@setting_flags(*_SETTINGS, *VM_SETTINGS, "sizes")
def publish(**flags: object) -> None:
    """Upload an image with its recipe and its templates, and build here what the cluster lacks."""
    from warmcell.image.prepare import prepare
    from warmcell.manager import sizes

    settings = settings_from(flags)
    with opened(settings) as shared:
        for size in sizes.offered(settings, settings.image):
            with progress_display() as progress:
                template = run_async(prepare(sizes.with_size(settings, size), progress))
            click.echo(
                f"The cluster has template {template.id}, of {settings.image} with {size.memory_mib} MiB"
            )
        shared.templates.push_recipe(settings.image)


@cluster.command("import")
@setting_flags(*_SETTINGS, "state_dir", "home")
def import_state(**flags: object) -> None:
    """Move a stopped gateway's kernels, saved states, datasets and tokens into the cluster."""
    settings = settings_from(flags)
    with opened(settings) as shared:
        from warmcell.cluster.importing import import_folder

        outcome = run_async(
            import_folder(settings, shared, lambda what: click.echo(f"Imported {what}", err=True))
        )
    click.echo(
        f"kernels: {outcome.kernels}, saved states and datasets: {outcome.entries}, tokens: {outcome.tokens}"
    )
    if outcome.failures:
        raise HostError(
            "\n".join(
                ["these are left as they were, so run this again once they are put right:", *outcome.failures]
            )
        )


@cluster.command()
@setting_flags(*_SETTINGS, "home")
def rotate(**flags: object) -> None:
    """Wrap every data key with the first `host_key`. Run it once every worker has that one first."""
    settings = settings_from(flags)
    with opened(settings) as shared:
        from warmcell.cluster import keyring

        count = keyring.rotate(shared.database, settings.home)
    click.echo(f"{count} keys were wrapped again. The other host keys can now be dropped.")


@contextlib.contextmanager
def opened(settings: Settings) -> Iterator["Cluster"]:
    with needing_the_extra():
        from warmcell.cluster.shared import open_cluster
    with open_cluster(settings) as shared:
        yield shared


@contextlib.contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise HostError(f"a cluster needs {error.name}; run: pip install 'warmcell[cluster]'") from None
