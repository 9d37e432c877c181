"""warmcell kernelspec"""

import click

from warmcell.cli.common import settings_from
from warmcell.errors import InvalidInput
from warmcell.settings import NAME


@click.group()
def kernelspec() -> None:
    """Add warmcell to Jupyter's list of kernels."""


@kernelspec.command()
@click.option("--image", help="The image to start from; by default, the `image` setting at each start.")
@click.option("--name", help="The kernelspec's name.  [default: warmcell, or warmcell-IMAGE]")
@click.option("--url", help="Run its kernels on this gateway. The token comes from the `token` setting.")
def install(image: str | None, name: str | None, url: str | None) -> None:
    """Install a kernelspec for this user. It works from a Jupyter in any environment."""
    from warmcell.protocol import kernelspec

    settings = settings_from({"image": image, "url": url})
    if not settings.url:
        from warmcell.image import images

        images.recipe_named(settings.home, settings.image)
    name = name or kernelspec.name_for(image or "default")
    if not NAME.fullmatch(name.lower()):
        raise InvalidInput(
            f"{name!r} cannot name a kernelspec; use letters, digits, dots, dashes, underscores"
        )
    click.echo(f"Installed the kernelspec {name.lower()} in {kernelspec.install(name, image, url)}")
