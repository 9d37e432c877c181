"""warmcell list, install, forward, suspend, resume and stop: a gateway's kernels, or named ones here."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

import click

from warmcell.cli.common import (
    Command,
    json_flag,
    print_json,
    print_table,
    run_async,
    setting_flags,
    settings_from,
)
from warmcell.errors import InvalidInput
from warmcell.models import Installation, KernelModel, KernelQuery, Packages

if TYPE_CHECKING:
    from warmcell.service import KernelHandle, KernelService


def where(command: Command) -> Command:
    local = click.option("--local", is_flag=True, help="The named kernels that `home` keeps with no gateway.")
    return local(setting_flags("url", "token", "home")(command))


def _service(flags: dict[str, object]) -> "KernelService":
    from warmcell.service.http.service import HttpService

    settings = settings_from({name: value for name, value in flags.items() if name != "local"})
    if flags["local"]:
        from warmcell.service.http.daemon import DaemonService  # which needs Linux

        return DaemonService(settings)
    return HttpService(settings.url or settings.served_at(settings.port), settings.token)


async def find(id: str, flags: dict[str, object]) -> "KernelHandle":
    """The kernel that has that name, or whose id starts with that."""
    service = _service(flags)
    kernels = await service.kernels()
    exact = [kernel.id for kernel in kernels if kernel.id == id]
    matches = exact or [
        kernel.id for kernel in kernels if kernel.warmcell.alias == id or kernel.id.startswith(id)
    ]
    if len(matches) > 1 or not id:
        raise InvalidInput(
            f"{len(matches)} kernels have an id that starts with {id!r}, or that name; give more of the id"
        )
    return await service.get(matches[0] if matches else id)


@click.command("list")
@click.option("--label", multiple=True, metavar="KEY[=VALUE]", help="Only kernels that have this label.")
@json_flag
@where
def list_kernels(label: tuple[str, ...], as_json: bool, **flags: object) -> None:
    """List a gateway's kernels, without waking any."""
    kernels = run_async(_service(flags).kernels(KernelQuery(label=list(label))))
    if as_json:
        print_json(kernels)
    else:
        heading = ("ID", "OWNER", "IMAGE", "STATE", "CPU", "MEMORY", "DISK", "EXPIRES", "NAME")
        print_table(heading, map(_row, kernels))


def _row(kernel: KernelModel) -> tuple[str, ...]:
    about, usage = kernel.warmcell, kernel.warmcell.usage
    state = kernel.execution_state if about.state == "running" else about.state
    used = (f"{usage.cpu_seconds:.1f} s", f"{usage.memory_bytes >> 20} MiB", f"{usage.disk_bytes >> 20} MiB")
    expires = about.expires_at[:16] + "Z" if about.expires_at else "-"
    return kernel.id, about.owner, about.image, state, *used, expires, about.alias or "-"


@click.command()
@click.argument("id")
@click.argument("packages", metavar="PKG...", nargs=-1, required=True)
@json_flag
@where
def install(id: str, packages: tuple[str, ...], as_json: bool, **flags: object) -> None:
    """Add Python packages to a gateway's running kernel. ID is its name, or the start of its id."""

    async def act() -> Installation:
        async with await find(id, flags) as handle:
            return await handle.install(Packages(list(packages)))

    (print_json if as_json else click.echo)(run_async(act()))


@click.command()
@click.argument("id")
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--local-port", type=click.IntRange(0, 65535), default=0, help="By default, any that is free.")
@where
def forward(id: str, port: int, local_port: int, **flags: object) -> None:
    """Bring a kernel's PORT to 127.0.0.1 here, until Ctrl-C. ID is its name, or the start of its id."""
    from warmcell.service.forwarding import Forwarder

    async def act() -> None:
        async with await find(id, flags) as handle:
            forwarder = await Forwarder(lambda: asyncio.sleep(0, handle), port).listen(local_port)
            async with contextlib.aclosing(forwarder):
                click.echo(f"127.0.0.1:{forwarder.local_port} leads to port {port} of {handle.id}")
                await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        run_async(act())


def _command(name: str, help: str) -> click.Command:
    @click.command(name, help=f"{help} ID is its name, or the start of its id.")
    @click.argument("id")
    @json_flag
    @where
    def command(id: str, as_json: bool, **flags: object) -> None:
        async def act() -> tuple[str, KernelModel | None]:
            async with await find(id, flags) as handle:
                await {"suspend": handle.suspend, "resume": handle.resume, "stop": handle.remove}[name]()
                return handle.id, None if name == "stop" else await handle.describe()

        whole, model = run_async(act())
        if as_json:
            print_json(model or {"id": whole, "stopped": True})
        else:
            click.echo(f"{whole} is {model.warmcell.state if model else 'stopped'}")

    return command


COMMANDS = (
    list_kernels,
    install,
    forward,
    _command("suspend", "Write a gateway's kernel to disk, and end its VM."),
    _command("resume", "Wake a gateway's kernel."),
    _command("stop", "Stop a gateway's kernel, and remove its files."),
)
