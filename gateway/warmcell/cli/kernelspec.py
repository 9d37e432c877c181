"""warmcell kernelspec"""

from pathlib import Path

import click

from warmcell.cli.common import progress_display, run_async, setting_flags, settings_from
from warmcell.errors import InvalidInput
from warmcell.settings import KERNEL_SETTINGS, NAME


@click.group()
def kernelspec() -> None:
    """Add warmcell to Jupyter's list of kernels."""


@kernelspec.command()
@click.option("--name", help="The kernelspec's name.  [default: warmcell, warmcell-IMAGE or state-STATE]")
@click.option(
    "--packages",
    type=click.Path(path_type=Path, exists=True),
    help="Build it an image with the packages of this project, pyproject.toml or requirements file.",
)
@setting_flags(*KERNEL_SETTINGS)
def install(name: str | None, packages: Path | None, **flags: object) -> None:
    """Install a kernelspec for this user, with these settings. It works from a Jupyter in any environment.

    The others are read at each start, as is a gateway's `token`.
    """
    from warmcell.protocol import kernelspec

    settings = settings_from(flags)
    given = {key: _as_text(getattr(settings, key)) for key, value in flags.items() if value is not None}
    if name and not NAME.fullmatch(name.lower()):
        raise InvalidInput(
            f"{name!r} cannot name a kernelspec; use letters, digits, dots, dashes, underscores"
        )
    if not settings.url:
        from warmcell.image import images, project

        images.recipe_named(settings.home, settings.image)
        if packages:
            with progress_display() as progress:
                given["image"] = run_async(project.build_image(settings, packages, progress))
    elif packages:
        raise InvalidInput(
            "--packages builds an image on this host; run it on the gateway's, and give --image"
        )
    name = name or kernelspec.default_name(given)
    click.echo(f"Installed the kernelspec {name.lower()} in {kernelspec.install(name, given)}")


def _as_text(value: object) -> str:
    """A path is absolute by now, since a kernel starts in another folder."""
    if not isinstance(value, tuple):
        return str(value)
    return ",".join(item if isinstance(item, str) else f"{item[0]}={item[1].url}" for item in value)
