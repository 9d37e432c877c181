"""warmcell serve"""

import asyncio
import contextlib
import logging
import secrets
import signal

import click

from warmcell.cli.common import progress_display, run_async, setting_flags, settings_from
from warmcell.errors import HostError
from warmcell.settings import FIELDS, Settings

log = logging.getLogger(__name__)

_OF_CLIENTS = ("url", "workspace", "project_root", "pass_env", "undo_mib", "allow", "services")
_OF_KERNELS = ("datasets", "start_from")


@click.command()
@setting_flags(*(name for name in FIELDS if name not in _OF_CLIENTS + _OF_KERNELS))
def serve(**flags: object) -> None:
    """Run the gateway, for Jupyter clients and for HTTP. Stopping it suspends its kernels."""
    run_async(_serve(settings_from(flags)))


async def _serve(settings: Settings) -> None:
    from warmcell.diagnostics import doctor
    from warmcell.image.prepare import prepare
    from warmcell.machine import jail
    from warmcell.server import app, listening, logs, origins, process
    from warmcell.storage import gateways

    loop = asyncio.get_running_loop()
    process.tune()
    tls, sockets = listening.tls_context(settings), listening.listen(settings)  # first: a build can be long
    await jail.probe()
    with progress_display() as progress:
        backend = (await prepare(settings, progress)).backend
    logs.configure()
    for check in (doctor.caps(), *doctor.known_flaws(backend.describe())):
        if check.status != "ok":
            log.warning("%s", check.detail)
    if not tls and not origins.is_loopback(settings.ip):
        log.warning("tokens and code will cross the network in the clear; set `tls_cert`, or use a proxy")

    token, stopping = settings.token or secrets.token_hex(24), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    async with app.serving(settings, token, sockets, tls), contextlib.AsyncExitStack() as stack:
        with contextlib.suppress(HostError):  # a gateway must start even on a full disk
            stack.enter_context(gateways.registered(settings.home, settings.state_folder, backend.describe()))
        url = settings.served_at(sockets[0].getsockname()[1])
        click.echo(f"warmcell is serving at {url} ({', '.join(backend.describe().values())})")
        if not settings.token:
            click.echo(f"token: {token}")
        click.echo(f"The console: {url}/" + ("" if settings.token else f"#token={token}"))
        shown_token = "$TOKEN" if settings.token else token
        click.echo(f"To use it: JUPYTER_GATEWAY_AUTH_TOKEN={shown_token} jupyter lab --gateway-url {url}")
        click.echo(f"For VS Code's Existing Jupyter Server: {url}/?token={shown_token}")
        if settings.e2b:
            click.echo(f"For E2B's SDK: E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_API_KEY=<key>")
            click.echo("To make a key: warmcell token create --e2b OWNER")
        await stopping.wait()
        log.info("stopping; kernels are being suspended")
