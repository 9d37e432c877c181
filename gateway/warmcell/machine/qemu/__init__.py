"""The QEMU backend, with KVM or with emulation."""

from warmcell.machine import kvm
from warmcell.machine.spec import BackendSpec, Mode

SPEC = BackendSpec(
    "qemu",
    "QEMU",
    "warmcell.machine.qemu.backend:Qemu",
    modes={
        Mode("kvm", "virtio-serial"): {"KVM": kvm.check},
        Mode("kvm", "vsock"): {"KVM": kvm.check, "vsock": kvm.check_vhost},
        Mode("tcg", "virtio-serial"): {},
        Mode("tcg", "vsock"): {"vsock": kvm.check_vhost},
    },
    no_such_mode="QEMU has no such `accelerator` or `transport`; set them to auto",
)
