"""Which VMMs and machine versions a backend accepts."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from warmcell.errors import HostError
from warmcell.machine import registry


def toolchain(backend, version):
    return SimpleNamespace(path=Path(), metadata={"debian": {backend.package: version}})


async def test_an_untested_runsc_is_refused_with_the_fix(settings):
    spec = registry.named("gvisor")
    tools = toolchain(spec.load(), "0.0~20990101.0-1")
    with pytest.raises(HostError, match=r"runsc is now 0\.0~20990101.*upgrade warmcell"):
        await spec.load().install(tools, next(iter(spec.modes)), settings, print, download=False)


@pytest.mark.parametrize(("stored", "restored"), [("3", "3"), ("4", "4"), ("5", "4")])
def test_a_template_keeps_its_machine_version_when_a_newer_one_is_added(monkeypatch, stored, restored):
    qemu = registry.named("qemu").load()
    monkeypatch.setattr(qemu, "machine_versions", ("3", "4"))
    metadata = {"machine": stored, "accelerator": "tcg", "transport": "virtio-serial"}
    assert qemu.recall(toolchain(qemu, "10"), metadata).compatibility["machine"] == restored
