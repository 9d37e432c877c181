"""The lab host: a machine that QEMU emulates, which has KVM, vhost-vsock and cgroup v2, and no network."""

import asyncio
import contextlib
import importlib.metadata
import io
import os
import shlex
import socket
import tarfile
from pathlib import Path

from warmcell._util import scratch
from warmcell.image import initrd
from warmcell.machine import kvm
from warmcell.machine.jail import Confinement, Jail

ROOT = Path(__file__).parents[2]
MEMORY_MIB = 3072
DRIVERS = ("virtio_mmio", "virtio_blk", "erofs", "kvm_amd", "vhost_vsock")

# Told that string instructions are fast, Linux clears and copies memory one emulated byte at a time.
PROCESSOR = "max,la57=off,erms=off,fsrm=off,fsrs=off,fsrc=off,fzrm=off"


@contextlib.asynccontextmanager
async def running(image, script, core, firecracker=None):
    """Boot `image` and run `script` on it, in a copy of the project. Gives the jail and its console."""
    ours, theirs = socket.socketpair()
    with ours, scratch.folder(image.boot.home) as folder:
        with theirs:
            await asyncio.to_thread(pack, folder / "cargo", image, script.encode(), firecracker)
            jail = await boot(image, folder, theirs.fileno())
        try:
            pin(jail.pid, core)
            console, writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
            with contextlib.closing(writer):
                yield jail, console
        finally:
            await jail.kill()


def pin(pid, core):
    """Keep all of QEMU's threads on one core, or the lab host will sooner or later halt for good.

    At each entry to a nested guest and exit from it, QEMU 10.0 changes `interrupt_request` without a lock.
    That can erase the timer interrupt which its main thread is posting there. Each change is one
    instruction, so on one core they cannot overlap.
    """
    os.sched_setaffinity(pid, {core})  # first, so that new threads inherit it
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})


def pack(path, image, script, firecracker):
    """Write a tar file of the project, and of enough of a home that the lab needs no network."""

    def ours(entry):
        if "__pycache__" in entry.name:
            return None
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    home = image.boot.home
    with tarfile.open(path, "w") as cargo:
        for name in ("gateway", "guest_image", "tests", "pyproject.toml"):
            cargo.add(ROOT / name, name, filter=ours)
        for part in (
            home / "key",
            home / "recipes",
            image.tools.path,
            image.root.path,
            image.boot.path,
            *home.glob("*/by-input"),
        ):
            cargo.add(part, "home" / part.relative_to(home), filter=ours)
        [metadata] = (file for file in importlib.metadata.files("warmcell") if file.name == "METADATA")
        cargo.add(metadata.locate(), f"gateway/{metadata}", filter=ours)  # a gateway reads its version there
        if firecracker:
            cargo.add(firecracker.resolve(), "firecracker", filter=ours)
        entry = tarfile.TarInfo("job")
        entry.size = len(script)
        cargo.addfile(entry, io.BytesIO(script))
    path.chmod(0o444)


async def boot(image, folder, console):
    init = Path(__file__).with_name("init").read_bytes()
    (folder / "initrd").write_bytes(initrd.build(image.tools, {"init": init}, DRIVERS))
    (folder / "initrd").chmod(0o444)
    command = f"""/usr/bin/qemu-system-x86_64 -nodefaults -no-user-config -no-reboot -display none -nic none
        -machine microvm -bios qboot.rom -accel tcg -cpu {PROCESSOR} -m {MEMORY_MIB}
        -kernel /vm/kernel -initrd /vm/initrd
        -append "console=ttyS0 loglevel=2 panic=-1 reboot=t mitigations=off tsc=reliable no_timer_check
            init_on_alloc=0 {kvm.emulated_clock_argument()}"
        -chardev socket,id=console,fd={console} -serial chardev:console"""
    for disk in ("root", "cargo"):
        command += f" -drive if=none,format=raw,file.locking=off,readonly=on,id={disk},file=/vm/{disk}"
        command += f" -device virtio-blk-device,drive={disk},serial={disk}"
    visible = {"kernel": image.tools / "vmlinuz", "root": image.root / "rootfs"}
    visible |= {name: folder / name for name in ("initrd", "cargo")}
    read_only = {f"/vm/{name}": path for name, path in visible.items()}
    return await Jail.start(
        shlex.split(" ".join(command.split())),
        Confinement(image.tools / "usr", read_only, descriptors=[console]),
    )
