"""The gVisor backend."""

from warmcell.errors import HostError
from warmcell.machine import memory
from warmcell.machine.spec import BackendSpec, Mode


def _check_ptrace() -> None:
    if memory.ptrace_scope() >= 2:
        raise HostError(
            "this host keeps ptrace for root, and gVisor needs it; set kernel.yama.ptrace_scope to 1"
        )


SPEC = BackendSpec(
    "gvisor",
    "gVisor",
    "warmcell.machine.gvisor.backend:Gvisor",
    modes={Mode("systrap", "pipe"): {"gVisor": _check_ptrace}},
    no_such_mode="gVisor has no choice of `accelerator` or `transport`; set them to auto",
    is_automatic=False,
    disk_format="archive",
)
