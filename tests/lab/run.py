"""Runs the backend suite on an emulated host that has KVM, vhost-vsock and cgroup v2.

That tests function, not speed. Each setup gets a host of its own.
"""

import argparse
import asyncio
import io
import os
import re
import shlex
import socket
import sys
import tarfile
import time
from pathlib import Path

from warmcell import text
from warmcell.image import images, initrd, recipe
from warmcell.image.recipe import Recipe
from warmcell.machine import kvm, scratch
from warmcell.machine.jail import Confinement, Jail
from warmcell.settings import Settings

ROOT = Path(__file__).parents[2]
PATIENCE = 3600

# What each must end up with, and its settings. Two of them leave the choice to `auto`.
SETUPS = {
    "serial": ("qemu kvm virtio-serial", {}),
    "vsock": ("qemu kvm vsock", {"WARMCELL_BACKEND": "qemu", "WARMCELL_TRANSPORT": "vsock"}),
    "firecracker": ("firecracker kvm vsock", {"WARMCELL_FIRECRACKER": "/workspace/firecracker"}),
}
# A guest inside an emulated host can take minutes to boot, which anywhere else means that KVM is broken.
BUILD = (
    "import runpy; from warmcell.image import backends; backends.BOOT_PATIENCE = 600; "
    "runpy.run_module('warmcell', run_name='__main__')"
)
SUITE = ["tests/backend", "tests/lab"]
DRIVERS = ("virtio_mmio", "virtio_blk", "erofs", "kvm_amd", "vhost_vsock")
TEST_TOOLS = ("hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout")


def host_recipe():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements/dev.txt").read_text(), re.MULTILINE))
    return Recipe(
        "lab",
        debian=["bubblewrap"],
        python=[f"{name}=={pins[name]}" for name in TEST_TOOLS],
        requirements=(ROOT / "requirements/run.txt").read_text(),
    )


def job(setup, pytest_arguments):
    expected, settings = SETUPS[setup]
    env = {
        "PATH": "/usr/local/bin:/usr/bin:/usr/sbin",
        "PYTHONPATH": "/workspace/gateway:/workspace/guest_image",
        "WARMCELL_HOME": "/workspace/home",
        "WARMCELL_IMAGE": "small",
        "WARMCELL_MEMORY_MIB": "512",
        "LAB_EXPECTS": expected,
        **settings,
    }
    pytest = ["pytest", "-v", "--color=no", "--tb=short", "--timeout=900", "--durations=5", *pytest_arguments]
    return f"""
        export {" ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())}
        cd /workspace
        (python3 -c {shlex.quote(BUILD)} image build && python3 -m {shlex.join(pytest)}) 2>&1 | cat
        echo "lab status ${{PIPESTATUS[0]}}"
        sleep infinity
    """


def pack(path, guest, script, firecracker):
    """The project, and enough of a home that the lab needs no network."""

    def ours(entry):
        return (
            None
            if "__pycache__" in entry.name
            else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )

    home = guest.boot.home
    with tarfile.open(path, "w") as cargo:
        for name in ("gateway", "guest_image", "tests", "pyproject.toml"):
            cargo.add(ROOT / name, name, filter=ours)
        for part in (
            home / "key",
            home / "recipes",
            guest.tools.path,
            guest.root.path,
            *home.glob("*/by-input"),
        ):
            cargo.add(part, "home" / part.relative_to(home), filter=ours)
        if firecracker:
            cargo.add(firecracker.resolve(), "firecracker", filter=ours)
        entry = tarfile.TarInfo("job")
        entry.size = len(script)
        cargo.addfile(entry, io.BytesIO(script))
    path.chmod(0o444)


async def boot(host, folder, console):
    init = Path(__file__).with_name("init").read_bytes()
    (folder / "initrd").write_bytes(initrd.build(host.tools, {"init": init}, DRIVERS))
    (folder / "initrd").chmod(0o444)
    command = f"""/usr/bin/qemu-system-x86_64 -nodefaults -no-user-config -no-reboot -display none -nic none
        -machine microvm -bios qboot.rom -accel tcg -cpu max,la57=off -m 3072
        -kernel /vm/kernel -initrd /vm/initrd
        -append "console=ttyS0 loglevel=2 panic=-1 reboot=t mitigations=off tsc=reliable no_timer_check
            {kvm.emulated_clock_argument()}"
        -chardev socket,id=console,fd={console} -serial chardev:console"""
    for disk in ("root", "cargo"):
        command += f" -drive if=none,format=raw,file.locking=off,readonly=on,id={disk},file=/vm/{disk}"
        command += f" -device virtio-blk-device,drive={disk},serial={disk}"
    visible = {"kernel": host.tools / "vmlinuz", "root": host.root / "rootfs"}
    visible |= {name: folder / name for name in ("initrd", "cargo")}
    read_only = {f"/vm/{name}": path for name, path in visible.items()}
    return await Jail.start(
        shlex.split(" ".join(command.split())),
        Confinement(host.tools / "usr", read_only, descriptors=[console]),
    )


async def run(setup, host, guest, firecracker, pytest_arguments):
    start = time.monotonic()
    ours, theirs = socket.socketpair()
    with scratch.folder(host.boot.home) as folder:
        pack(folder / "cargo", guest, job(setup, pytest_arguments).encode(), firecracker)
        with theirs:
            machine = await boot(host, folder, theirs.fileno())
        console, writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
        try:
            async with asyncio.timeout(PATIENCE):
                async for raw in console:
                    line = text.escaped(raw.decode(errors="replace").rstrip())
                    print(f"{setup} {time.monotonic() - start:4.0f} s | {line}", flush=True)
                    if line.startswith("lab status "):
                        return "passed" if line == "lab status 0" else "FAILED"
            return f"FAILED: the lab host stopped. {machine.last_words()}"
        except TimeoutError:
            return f"FAILED: it took over {PATIENCE} s"
        finally:
            writer.close()
            await machine.kill()


async def main(setups, pytest_arguments):
    settings = Settings.load()
    home, small = settings.home / "lab", recipe.load(ROOT / "tests/small.toml")
    host, guest = [await images.obtain(home, source, print) for source in (host_recipe(), small)]
    images.remember(home, small)
    processors = asyncio.Semaphore(os.cpu_count())

    async def outcome(setup):
        if setup == "firecracker" and not settings.firecracker:
            return "SKIPPED: set WARMCELL_FIRECRACKER to the program to run it"
        async with processors:
            program = settings.firecracker if setup == "firecracker" else None
            return await run(setup, host, guest, program, pytest_arguments or SUITE)

    outcomes = await asyncio.gather(*map(outcome, setups))
    for setup, result in zip(setups, outcomes, strict=True):
        print(f"{SETUPS[setup][0]}: {result}")
    return any(result.startswith("FAILED") for result in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--setup", action="append", choices=SETUPS, help="run only this one")
    options, rest = parser.parse_known_args()
    sys.exit(asyncio.run(main(options.setup or list(SETUPS), rest)))
