"""The kernelspec's `argv`, for clients that know nothing of provisioners: it behaves as a kernel process."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import sys
from pathlib import Path

import msgspec

from warmcell import waiting
from warmcell.errors import InvalidInput, WarmcellError
from warmcell.jupyter.bridge import CHANNELS, Endpoints
from warmcell.jupyter.local import LocalKernel
from warmcell.message import decode
from warmcell.settings import Settings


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


def read_endpoints(path: Path) -> Endpoints:
    try:
        file = decode(path.read_bytes(), _Connection, f"the connection file {path}")
    except OSError as error:
        raise InvalidInput(f"cannot read the connection file {path}: {error.strerror}") from error
    ports = {channel: getattr(file, f"{channel}_port") for channel in CHANNELS}
    return Endpoints(file.transport, file.ip, ports, file.key.encode(), file.signature_scheme)


async def serve(settings: Settings, endpoints: Endpoints) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    local: LocalKernel | None = None

    async def interrupt() -> None:
        if local:
            with contextlib.suppress(WarmcellError):
                await local.kernel.signal()

    async def follow_parent() -> None:
        with contextlib.suppress(ProcessLookupError):
            await waiting.readable(os.pidfd_open(int(os.environ.get("JPY_PARENT_PID") or os.getppid())))
        task.cancel()

    loop.add_signal_handler(signal.SIGINT, lambda: waiting.spawn(interrupt()))
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    waiting.spawn(follow_parent())
    local = await LocalKernel.start(settings, endpoints)
    try:
        return await local.wait()
    finally:
        await local.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-f", dest="connection_file", type=Path, required=True)
    parser.add_argument("--image")
    arguments, _ = parser.parse_known_args()  # clients add options that are meant for ipykernel
    logging.basicConfig(level=logging.INFO, format="warmcell: %(message)s")
    try:
        settings = Settings.load({"image": arguments.image})
        code = asyncio.run(serve(settings, read_endpoints(arguments.connection_file)))
    except asyncio.CancelledError:
        code = -signal.SIGTERM
    except WarmcellError as error:
        sys.exit(f"warmcell: {error}")
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
