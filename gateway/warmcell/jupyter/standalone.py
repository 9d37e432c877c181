"""The launcher's work: runs one kernel on the ports of a connection file, until it or its client ends."""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import sys
from pathlib import Path

import msgspec

from warmcell._util import aio
from warmcell._util.text import flag_for
from warmcell.errors import InvalidInput, WarmcellError
from warmcell.jupyter.bridge import CHANNELS, Endpoints
from warmcell.jupyter.bridged import BridgedKernel
from warmcell.protocol.message import decode
from warmcell.settings import FIELDS, KERNEL_SETTINGS, Settings


class _Connection(msgspec.Struct):
    shell_port: int
    control_port: int
    stdin_port: int
    iopub_port: int
    hb_port: int
    key: str
    ip: str = "127.0.0.1"
    transport: str = "tcp"
    signature_scheme: str = "hmac-sha256"


class _Server(msgspec.Struct):
    root_dir: str


def read_server_root(runtime_folder: Path) -> Path | None:
    """The root of the Jupyter server that started us, if one did, from its file beside its kernels'."""
    with contextlib.suppress(OSError, InvalidInput):
        path = runtime_folder / f"jpserver-{os.environ.get('JPY_PARENT_PID')}.json"
        return Path(decode(path.read_bytes(), _Server, str(path)).root_dir)
    return None


def read_endpoints(path: Path) -> Endpoints:
    try:
        file = decode(path.read_bytes(), _Connection, f"the connection file {path}")
    except OSError as error:
        raise InvalidInput(f"cannot read the connection file {path}: {error.strerror}") from error
    ports = {channel: getattr(file, f"{channel}_port") for channel in CHANNELS}
    return Endpoints(file.transport, file.ip, ports, file.key.encode(), file.signature_scheme)


async def serve(settings: Settings, endpoints: Endpoints, server_root: Path | None, client: int) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    bridged: BridgedKernel | None = None

    async def interrupt() -> None:
        if bridged:
            await bridged.send_signal(signal.SIGINT)

    async def follow_client() -> None:
        with contextlib.suppress(ProcessLookupError):
            if sys.platform == "linux":
                await aio.readable(os.pidfd_open(client))
            else:
                while True:
                    os.kill(client, 0)
                    await asyncio.sleep(1)
        task.cancel()

    if sys.platform != "win32":  # there, use the provisioner: Jupyter has no signals to send
        loop.add_signal_handler(signal.SIGINT, lambda: aio.spawn(interrupt()))
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        aio.spawn(follow_client())
    bridged = await BridgedKernel.start(settings, endpoints, Path.cwd(), server_root)
    try:
        return await bridged.wait()
    finally:
        await bridged.close()


def run(client: int) -> int:
    """Do as the command line says, and return the exit code. `client` is the process that launched us."""
    parser = argparse.ArgumentParser(description="Run a Jupyter kernel in a VM.", allow_abbrev=False)
    parser.add_argument("-f", dest="connection_file", type=Path, required=True)
    for name in KERNEL_SETTINGS:
        parser.add_argument(flag_for(name), help=FIELDS[name].metadata["help"])
    arguments, _ = parser.parse_known_args()  # clients add options that are meant for ipykernel
    logging.basicConfig(level=logging.INFO, format="warmcell: %(message)s")
    try:
        settings = Settings.load(
            {name: getattr(arguments, name) for name in KERNEL_SETTINGS}, "the kernelspec"
        )
        settings = dataclasses.replace(settings, pool=0)  # this process has one kernel
        file = arguments.connection_file
        code = asyncio.run(serve(settings, read_endpoints(file), read_server_root(file.parent), client))
    except asyncio.CancelledError:
        code = -signal.SIGTERM
    except WarmcellError as error:
        print(f"warmcell: {error}", file=sys.stderr)
        code = 1
    return code if code >= 0 else 128 - code
