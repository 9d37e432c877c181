"""A backend with no VM, for the host's own logic and for injected faults. It proves nothing about a real one.

Only the image and the Machine are fake. Templates, snapshots, the Link's codec and all above them are real.
"""

import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

from fake.machine import FakeBackend
from warmcell.catalog import datasets
from warmcell.image import backends, images, template
from warmcell.storage.artifacts import ArtifactStore

WARMCELL = [sys.executable, Path(__file__).with_name("command.py")]
KERNEL_INFO = {"status": "ok", "protocol_version": "5.3", "language_info": {"name": "python"}}


def install(patch=setattr):
    """Make every template in this process one of the backend that is returned."""
    backend = FakeBackend()

    async def image(home, *_, **__):
        tools, root = await _artifact(home, "tools", {}), await _artifact(home, "roots", {}, "rootfs")
        return images.Image(
            tools, root, await _artifact(home, "images", {"tools": tools.id, "root": root.id})
        )

    async def choose(*_, **__):
        return backends.Choice(backend, [])

    async def obtain(recipe, image, _choice, size, _progress):
        metadata = {"image": image.id, "kernel_info": KERNEL_INFO, "hooks": []}
        metadata |= backend.compatibility | dataclasses.asdict(size)
        artifact = await _artifact(image.boot.home, "templates", metadata, "memory", "devices", "disk")
        return template.Template(recipe.name, image, backend, size, artifact)

    patch(images, "obtain", image)
    patch(backends, "choose", choose)
    patch(backends, "recall", lambda *_: backend)
    patch(datasets, "format_for", lambda _: backend.dataset_format)
    patch(template, "obtain", obtain)
    return backend


async def _artifact(home, kind, metadata, *empty_files):
    async def build(staging):
        for name in empty_files:
            (staging / name).touch()
        return metadata

    if found := ArtifactStore(home, kind).find(metadata):
        return found
    with mock.patch.object(os, "sync"):  # which would wait for all that the machine has written
        return await ArtifactStore(home, kind).obtain(metadata, build, lambda _: None)
