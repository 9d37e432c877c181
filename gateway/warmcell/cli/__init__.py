"""The `warmcell` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import click

from warmcell.cli import (
    catalog,
    changes,
    cluster,
    daemon,
    diagnostics,
    image,
    kernels,
    kernelspec,
    mcp,
    run,
    serve,
    token,
)
from warmcell.cli.common import Group


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warmcell")
def main() -> None:
    """Jupyter kernels in warm microVMs, with no network, asleep when idle."""


for command in (
    run.run,
    serve.serve,
    cluster.cluster,
    daemon.daemon,
    image.image,
    catalog.state,
    catalog.dataset,
    kernelspec.kernelspec,
    changes.changes,
    mcp.mcp,
    token.token,
    *kernels.COMMANDS,
    diagnostics.doctor,
    diagnostics.verify,
):
    main.add_command(command)
