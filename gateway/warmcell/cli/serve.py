"""warmcell serve"""

import asyncio
import contextlib
import logging
import secrets
import signal
from typing import TYPE_CHECKING

import click

from warmcell._util.text import flag_for
from warmcell.cli import cluster
from warmcell.cli.common import progress_display, run_async, setting_flags, settings_from
from warmcell.errors import HostError, InvalidInput
from warmcell.settings import FIELDS, Settings

if TYPE_CHECKING:
    from warmcell.cluster.shared import Cluster

log = logging.getLogger(__name__)

_OF_CLIENTS = ("url", "workspace", "project_root", "pass_env", "undo_mib", "allow", "services")
_OF_CLUSTERS = ("database_url", "store_url", "advertise_url")
_OF_KERNELS = ("datasets", "start_from")


@click.command()
@setting_flags(*(name for name in FIELDS if name not in _OF_CLIENTS + _OF_KERNELS))
def serve(**flags: object) -> None:
    """Run the gateway, for Jupyter clients and for HTTP. Stopping it suspends its kernels."""
    settings = settings_from(flags)
    given = [name for name in _OF_CLUSTERS if getattr(settings, name)]
    if not given:
        if settings.host_key:
            raise InvalidInput("`host_key` is for a cluster; one host has its key in `home`")
        run_async(_serve(settings, None))
        return
    for name in sorted(set(_OF_CLUSTERS).difference(given)):
        raise InvalidInput(f"`{given[0]}` makes this a cluster's worker, which also needs {flag_for(name)}")
    with cluster.opened(settings) as shared:
        shared.templates.fetch_recipes()
        run_async(_serve(settings, shared))


async def _serve(settings: Settings, shared: "Cluster | None") -> None:
    from warmcell.diagnostics import doctor
    from warmcell.image.prepare import prepare
    from warmcell.machine import jail
    from warmcell.server import app, listening, logs, origins, process
    from warmcell.storage import gateways, hostkey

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

    # A cluster's workers must all have the same.
    made_up = hostkey.derive(settings.home, b"admin token 1")[:24] if shared else secrets.token_bytes(24)
    token, stopping = settings.token or made_up.hex(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    async with (
        app.serving(settings, token, sockets, tls, cluster=shared),
        contextlib.AsyncExitStack() as stack,
    ):
        with contextlib.suppress(HostError):  # a gateway must start even on a full disk
            stack.enter_context(gateways.registered(settings.home, settings.state_folder, backend.describe()))
        url = settings.served_at(sockets[0].getsockname()[1])
        if settings.advertise_url:
            log.info("other workers reach this one at %s", settings.advertise_url)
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
