"""warmcell mcp"""

import secrets
from pathlib import Path
from typing import Any

import click

from warmcell.cli.common import VM_SETTINGS, run_async, setting_flags, settings_from
from warmcell.errors import HostError
from warmcell.settings import Settings, seconds

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("folders", metavar="[FOLDER]...", type=_FOLDER, nargs=-1)
@click.option("--http", is_flag=True, help="Serve streamable HTTP at /mcp, instead of stdio.")
@click.option(
    "--timeout", type=seconds, default=120, show_default=True, metavar="S", help="For each call; 0 = none."
)
@setting_flags("ip", "port", "url", "token", "idle_suspend", *VM_SETTINGS)
def mcp(folders: tuple[Path, ...], http: bool, timeout: float, **flags: object) -> None:
    """Serve kernels to a model over MCP. Of this host's files, it can read only those in each FOLDER."""
    try:
        from warmcell.integrations import mcp
    except ModuleNotFoundError as error:
        raise HostError(f"{error}; run: pip install 'warmcell[mcp]'") from error
    from warmcell.integrations.toolbox import Toolbox

    settings = settings_from(flags)
    options: dict[str, Any] = {name: flags[name] for name in ("idle_suspend", *VM_SETTINGS)}

    def make(token: str | None) -> Toolbox:
        return Toolbox(folders=folders, timeout=timeout or None, url=settings.url, token=token, **options)

    make(settings.token)  # so that a mistake in the options is found now
    if not http:
        run_async(mcp.serve_stdio(settings, make))
        return
    from warmcell.server.listening import listen

    sockets, token = listen(settings), settings.token or secrets.token_hex(24)
    url = Settings(ip=settings.ip).served_at(sockets[0].getsockname()[1])
    click.echo(f"warmcell is serving MCP at {url}/mcp")
    if not (settings.token or settings.url):
        click.echo(f"token: {token}")
    run_async(mcp.serve_http(settings, make, token, sockets))
