"""warmcell serve"""

import asyncio
import logging
import resource
import secrets
import signal

import click

from warmcell.cli.common import VM_SETTINGS, progress_display, run_async, setting_flags, settings_from
from warmcell.settings import Settings


@click.command()
@setting_flags("ip", "port", "token", "max_kernels", "idle_suspend", *VM_SETTINGS)
def serve(**flags: object) -> None:
    """Run the gateway, for Jupyter clients and for HTTP."""
    settings = settings_from(flags)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    run_async(_serve(settings))


async def _serve(settings: Settings) -> None:
    from warmcell.image.prepare import prepare
    from warmcell.machine import jail
    from warmcell.server import app

    sockets = app.listen(settings)  # first, so that a port in use is not found out after a long build
    await jail.probe()
    with progress_display() as progress:
        backend = (await prepare(settings, progress)).backend
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    token, stopping = settings.token or secrets.token_hex(24), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with app.serving(settings, token, sockets):
        host = f"[{settings.ip}]" if ":" in settings.ip else settings.ip
        url = f"http://{host}:{sockets[0].getsockname()[1]}"
        click.echo(f"warmcell is serving at {url} ({', '.join(backend.describe().values())})")
        if not settings.token:
            click.echo(f"token: {token}")
        shown_token = "$TOKEN" if settings.token else token
        click.echo(f"To use it: JUPYTER_GATEWAY_AUTH_TOKEN={shown_token} jupyter lab --gateway-url {url}")
        await stopping.wait()
