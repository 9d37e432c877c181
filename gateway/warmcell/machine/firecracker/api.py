"""Everything that we say to Firecracker's HTTP API. Its methods block."""

import http.client
import socket

import msgspec

from warmcell._util import text
from warmcell.errors import MachineError
from warmcell.machine.base import DATASETS, DISKS, INITRD, LINUX, MEMORY, ROOTFS, TIMEOUT, Size

RUN = "/vm/run"  # the jail's one writable folder
API_SOCKET, VSOCK_SOCKET, DEVICE_STATE = "api", "vsock", "devices"

_MAX_ANSWER = 4096
_ARGUMENTS = ("reboot=k i8042.noaux i8042.nomux i8042.dumbkbd", "warmcell.link=vsock")
_SLOWEST_DISK = 10  # MiB a second

# Firecracker passes on all that the processor has. With VMX or SVM, a guest could reach the host's code for
# nested VMs, which no jail covers. Each is a bit of ECX, in a leaf of CPUID.
_HIDDEN_FEATURES = {"0x1": 5, "0x80000001": 2}


class Refused(MachineError):
    """Firecracker is alive, and said no."""


class Api:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._memory_mib = 0  # of a guest that it has booted
        self._http = http.client.HTTPConnection("firecracker")
        self._http.sock, self._http.auto_open = connection, 0

    def close(self) -> None:
        self._http.close()

    def boot(self, size: Size) -> None:
        """No network interface is configured, so the guest has none."""
        shape = {"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib, "track_dirty_pages": True}
        self._memory_mib = size.memory_mib
        self._ask("PUT", "/machine-config", **shape)
        self._ask("PUT", "/cpu-config", cpuid_modifiers=[_without(*bit) for bit in _HIDDEN_FEATURES.items()])
        self._ask(
            "PUT",
            "/boot-source",
            kernel_image_path=LINUX,
            initrd_path=INITRD,
            boot_args=" ".join([*size.kernel_arguments, *_ARGUMENTS]),
        )
        drives = dict(zip(("root", "first", "second"), (ROOTFS, *DISKS), strict=True))
        drives |= {f"dataset{slot}": path for slot, path in enumerate(DATASETS)}
        for name, path in drives.items():
            access = {"is_root_device": False, "is_read_only": path not in DISKS, "cache_type": "Writeback"}
            self._ask("PUT", f"/drives/{name}", drive_id=name, path_on_host=path, **access)
        self._ask("PUT", "/vsock", guest_cid=3, uds_path=f"{RUN}/{VSOCK_SOCKET}")
        self._ask("PUT", "/actions", action_type="InstanceStart")

    def load(self) -> None:
        """Leaves the guest paused, with MEMORY mapped copy-on-write."""
        memory = {"backend_type": "File", "backend_path": MEMORY}
        self._ask("PUT", "/snapshot/load", snapshot_path=f"{RUN}/{DEVICE_STATE}", mem_backend=memory)

    def resume(self) -> None:
        """Exactly once after each `load` or `save`: in 1.16.1 any other resume leaves vsock dead."""
        self._ask("PATCH", "/vm", state="Resumed")

    def save(self, *, with_memory: bool) -> None:
        """Pause, and write the device state. `with_memory` writes a booted guest's pages into MEMORY.

        The API cannot leave memory out, and a user's must not reach the disk unencrypted. But it is
        written last, so we name a file that cannot be opened, and expect that one refusal.
        """
        self._ask("PATCH", "/vm", state="Paused")
        files = {"snapshot_path": f"{RUN}/{DEVICE_STATE}", "mem_file_path": MEMORY if with_memory else "/"}
        try:
            self._ask("PUT", "/snapshot/create", snapshot_type="Diff", **files)
        except Refused as refusal:
            if with_memory or "memory backing file" not in str(refusal):
                raise

    def _ask(self, method: str, path: str, **body: object) -> None:
        status, answer = self._exchange(method, path, msgspec.json.encode(body))
        if status != http.HTTPStatus.NO_CONTENT:
            raise Refused(f"Firecracker refused {path}: {text.one_line(answer.decode(errors='replace'))}")

    def _exchange(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        # A guest clears all its memory as it boots, so its snapshot writes and syncs that much.
        self._connection.settimeout(TIMEOUT + self._memory_mib / _SLOWEST_DISK)
        try:
            self._http.request(method, path, body, {"Content-Type": "application/json"})
            response = self._http.getresponse()
            return response.status, response.read(_MAX_ANSWER)
        except http.client.HTTPException as error:
            raise ConnectionError(f"it did not answer {path} ({error!r})") from error


def _without(leaf: str, bit: int) -> dict[str, object]:
    """The part of a CPU template that clears one bit of ECX. An `x` leaves a bit as it is."""
    modifier = {"register": "ecx", "bitmap": "0b" + "x" * (31 - bit) + "0" + "x" * bit}
    return {"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [modifier]}
