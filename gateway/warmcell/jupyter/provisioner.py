"""The `warmcell` kernel provisioner, for jupyter_client's KernelManager, blocking or async."""

import contextlib
import dataclasses
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.localinterfaces import localhost
from jupyter_client.manager import KernelManager
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from warmcell._util import portal, this_process
from warmcell.jupyter.bridge import CHANNELS, Endpoints
from warmcell.jupyter.bridged import BridgedKernel
from warmcell.settings import Settings


class WarmcellProvisioner(KernelProvisionerBase):
    """One instance serves a manager through all its restarts, keeping the sockets and /workspace."""

    def __init__(
        self, *, kernel_id: str, kernel_spec: Any, parent: KernelManager, **settings: object
    ) -> None:
        super().__init__(kernel_id=kernel_id, kernel_spec=kernel_spec, parent=parent)
        self.bridged: BridgedKernel | None = None
        self._manager = parent
        self._settings = settings
        self._folder = Path()
        self._launched = False

    @property
    def has_process(self) -> bool:
        return self._launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        self._folder = Path(kwargs.get("cwd") or ".").absolute()
        # Our "signal" is a call. Unlike a message, it has arrived when `interrupt_kernel` returns, it waits
        # behind no other on a WebSocket, and `send_signal` can tell the one that precedes a shutdown.
        self.kernel_spec.interrupt_mode = "signal"
        # The host's environment and command line have no meaning in a VM, and stay out of it.
        return {"cmd": []}

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        try:
            await portal.call(self._launch())
            assert self.bridged is not None
            self.connection_info = self._announce(self.bridged.bridge.endpoints)
        except BaseException:
            await self.cleanup()  # the manager does not, after a launch that failed
            raise
        self._launched = True
        return self.connection_info

    async def poll(self) -> int | None:
        return self.bridged.exit_code if self.bridged else 0

    async def wait(self) -> int | None:
        code = await portal.call(self.bridged.wait()) if self.bridged else 0
        self._launched = False
        return code

    async def send_signal(self, signum: int) -> None:
        # A manager interrupts before every shutdown, which is no reason to wake a kernel.
        if self.bridged and not (signum == signal.SIGINT and self._manager.shutting_down):
            await portal.call(self.bridged.send_signal(signum))

    async def shutdown_requested(self, restart: bool = False) -> None:
        if self.bridged:
            await portal.call(self.bridged.shut_down(gracefully=restart))

    async def kill(self, restart: bool = False) -> None:
        # `restart` is not to be trusted here, so the files stay until `cleanup`.
        await self.shutdown_requested()

    async def terminate(self, restart: bool = False) -> None:
        await self.shutdown_requested()

    async def cleanup(self, restart: bool = False) -> None:
        self._launched = False
        await (self.kill() if restart else portal.call(self._close()))

    async def _launch(self) -> None:
        """Start the kernel, or restart it.

        A manager unlinks IPC sockets even for a restart. Binding again would drop the clients that
        are connected, so each socket has a second name to be linked back from.
        """
        if self.bridged:
            for path in self.bridged.bridge.endpoints.paths:
                with contextlib.suppress(FileExistsError):
                    path.hardlink_to(f"{path}.kept")
            await self.bridged.restart()
        else:
            settings = Settings.load(self._settings, "the kernelspec's config")
            server_root = getattr(self._manager.parent, "root_dir", None)  # only Jupyter Server's has one
            if not server_root:  # nbconvert, say, which wants no second kernel
                settings = dataclasses.replace(settings, pool=0)
            self.bridged = await BridgedKernel.start(
                settings, self._endpoints(), self._folder, Path(server_root) if server_root else None
            )
            for path in self.bridged.bridge.endpoints.paths:
                Path(f"{path}.kept").unlink(missing_ok=True)
                Path(f"{path}.kept").hardlink_to(path)

    async def _close(self) -> None:
        if bridged := self.bridged:
            self.bridged = None
            await bridged.close()
            for path in bridged.bridge.endpoints.paths:
                Path(f"{path}.kept").unlink(missing_ok=True)

    def _endpoints(self) -> Endpoints:
        """Where to listen. Any local user can subscribe to a TCP iopub, so that is only used if asked for."""
        manager, session = self._manager, self._manager.session
        ports = {channel: getattr(manager, f"{channel}_port") for channel in CHANNELS}
        transport, ip = str(manager.transport), manager.ip
        if transport == "tcp" and ip == localhost() and not any(ports.values()) and sys.platform == "linux":
            transport, ip = "ipc", str(_socket_folder() / uuid.uuid4().hex[:12])
        if transport == "ipc":
            ports = {channel: ports[channel] or number for number, channel in enumerate(CHANNELS, start=1)}
        return Endpoints(transport, ip, ports, session.key, session.signature_scheme)

    def _announce(self, endpoints: Endpoints) -> KernelConnectionInfo:
        manager = self._manager
        manager.transport, manager.ip = endpoints.transport, endpoints.ip
        for channel, port in endpoints.ports.items():
            setattr(manager, f"{channel}_port", port)
        manager.write_connection_file()
        return manager.get_connection_info()


@this_process.cache
def _socket_folder() -> Path:
    """A private folder with a short path, since a socket's may have only 107 bytes."""
    from warmcell._util import scratch

    folder = Path(
        tempfile.mkdtemp(prefix="warmcell-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
    )
    scratch.remove_after_exit(folder)
    return folder
