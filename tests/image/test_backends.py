"""Choosing a backend, and fetching Firecracker. The lab tests the choices that need KVM to work."""

import asyncio
import dataclasses
import functools
import hashlib
import http.server
import io
import os
import shutil
import signal
import tarfile
import threading

import pytest

from helpers import vmms, warmcell
from warmcell.errors import HostError
from warmcell.image import backends, initrd
from warmcell.machine import kvm
from warmcell.machine.base import Hardware
from warmcell.machine.firecracker import release
from warmcell.machine.qemu.backend import Qemu
from warmcell.storage import probe_cache


def claiming(version):
    """No Firecracker: it only says that it is."""
    return f"#!/usr/bin/busybox sh\necho Firecracker v{version}\n".encode()


@pytest.fixture
def tools(template):
    return template.image.tools


@pytest.fixture
def fresh(settings, tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "firecracker" else which(name))
    return dataclasses.replace(settings, home=tmp_path / "home", firecracker=None)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A local server with a release on it. Yields the archive's path, and the requests so far."""
    name, program, requests = f"{release.RELEASE}-x86_64", claiming("1.16.1"), []
    (path := tmp_path / release.RELEASE / f"firecracker-{name}.tgz").parent.mkdir()
    with tarfile.open(path, "w:gz") as archive:
        entry = tarfile.TarInfo(f"release-{name}/firecracker-{name}")
        entry.size = len(program)
        archive.addfile(entry, io.BytesIO(program))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(release, "RELEASES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(release, "RELEASE_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
        yield path, requests
        server.shutdown()


async def test_the_release_is_fetched_once(fresh, tools, releases):
    for _ in range(2):
        assert (await release.obtain(fresh, tools, print)).metadata == {"version": "1.16.1"}
    assert len(releases[1]) == 1


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [(lambda path: path.write_bytes(b"other"), "checksum"), (lambda path: path.unlink(), "404")],
)
async def test_a_bad_download_is_refused_and_not_tried_at_every_start(
    fresh, tools, releases, damage, complaint
):
    path, requests = releases
    good = path.read_bytes()
    damage(path)
    for _ in range(2):
        with pytest.raises(HostError, match=complaint):
            await release.obtain(fresh, tools, print)
    assert (len(requests), list(fresh.home.glob("vmms/*/firecracker"))) == (1, [])
    path.write_bytes(good)
    probe_cache.forget(fresh.home)
    assert await release.obtain(fresh, tools, print)


@pytest.mark.parametrize(
    ("program", "complaint"),
    [(claiming("1.16.0"), "can lose vsock"), (claiming("1.9.9"), "use 1.16.1"), (b"junk", "does not say")],
    ids=["1.16.0", "1.9.9", "junk"],
)
async def test_a_program_that_we_cannot_use_is_refused_by_name(fresh, tools, tmp_path, program, complaint):
    (path := tmp_path / "program").write_bytes(program)
    with pytest.raises(HostError, match=f"{path} is refused: .*{complaint}"):
        await release.obtain(dataclasses.replace(fresh, firecracker=path), tools, print)


@pytest.fixture
def hanging_kvm(monkeypatch, settings):
    """KVM that opens, and whose guests never start: an emulator that is never told to run."""
    boots = []

    async def boot(backend, hardware, _):
        async with Qemu(backend.tools, "", "tcg", "virtio-serial")._launched(hardware, [], {}) as machine:
            boots.append(machine)
            return machine

    probe_cache.forget(settings.home)
    processor = {**kvm._processor(), "flags": "svm"}
    monkeypatch.setattr(kvm, "_processor", lambda: processor)
    monkeypatch.setattr(kvm, "require_device", lambda *_: None)
    monkeypatch.setattr(Qemu, "boot", boot)
    monkeypatch.setattr(backends, "BOOT_TIMEOUT", 0.5)
    yield boots
    probe_cache.forget(settings.home)


async def test_auto_gives_up_on_a_kvm_that_hangs_and_remembers(settings, tools, hanging_kvm):
    auto = dataclasses.replace(settings, backend="auto", accelerator="auto", transport="auto")
    for _ in range(2):
        choice = await backends.choose(auto, tools, print)
        assert (choice.backend.accelerator, "did not boot" in choice.reasons[0]) == ("tcg", True)
    assert (len(hanging_kvm), vmms()) == (1, [])


@pytest.mark.parametrize("asked", [{"backend": "firecracker"}, {"backend": "qemu", "accelerator": "kvm"}])
async def test_what_is_asked_for_by_name_fails_rather_than_falls_back(settings, tools, hanging_kvm, asked):
    with pytest.raises(HostError, match="KVM was asked for, but a guest did not boot"):
        await backends.choose(dataclasses.replace(settings, **asked), tools, print)


async def test_an_emulated_guest_boots_on_a_host_that_keeps_taking_its_processor_away(tools, tmp_path):
    (tmp_path / "initrd").write_bytes(initrd.build(tools, {"init": backends._TRIAL_INIT}))
    hardware = Hardware.blank(backends._TRIAL_SIZE, tmp_path / "initrd", tmp_path)
    machine = await Qemu(tools.path, "", "tcg", "virtio-serial").boot(hardware, tmp_path / "initrd")
    booting = asyncio.create_task(backends._await_boot(machine))
    try:
        while not booting.done():
            for number, pause in ((signal.SIGSTOP, 0.002), (signal.SIGCONT, 0.006)):
                os.kill(machine.jail.pid, number)
                await asyncio.sleep(pause)
        assert booting.exception() is None
    finally:
        await machine.kill()


def test_a_contradiction_is_refused_before_anything_is_built(tmp_path):
    result = warmcell(
        "run", "-c", "1", "--backend", "firecracker", "--accelerator", "tcg", "--home", tmp_path
    )
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "Firecracker needs KVM and vsock" in result.stderr
