"""What is in the artifact stores, which of it is needed, and removing the rest."""

import contextlib
import dataclasses
from pathlib import Path

from warmcell._util import sparse
from warmcell.errors import IntegrityError
from warmcell.image import images, warmup
from warmcell.image.images import Image
from warmcell.machine import registry
from warmcell.storage import pins
from warmcell.storage.artifacts import Artifact, ArtifactStore, digest

_KINDS = ("templates", "images", "roots", "tools", "vmms", "builders")


@dataclasses.dataclass(frozen=True)
class ImageEntry:
    name: str
    image: Image | None
    templates: list[Artifact]

    @property
    def artifacts(self) -> list[Artifact]:
        return [*(self.image.artifacts if self.image else ()), *self.templates]

    @property
    def stored_bytes(self) -> int:
        return sum(
            sparse.stored_bytes(artifact.path) for artifact in self.artifacts if artifact.kind != "tools"
        )


def entries(home: Path) -> list[ImageEntry]:
    templates = []
    for path in ArtifactStore(home, "templates").paths():
        with contextlib.suppress(IntegrityError):  # nothing can use it, so it is needed by nothing
            templates.append(Artifact(path))
    found = []
    for name in images.names(home):
        recipe = images.recipe_named(home, name)
        image = images.find(home, recipe)
        wanted = (image and image.id, digest(warmup.inputs(recipe)))
        found.append(
            ImageEntry(
                name, image, [t for t in templates if (t.metadata["image"], t.metadata["warm_up"]) == wanted]
            )
        )
    return found


def prune(home: Path, without: str | None = None) -> int:
    """Returns the bytes freed."""
    needed = pins.pinned(home)
    for entry in entries(home):
        if entry.name != without:
            # An image whose agent is out of date is rebuilt from these without a download.
            bases = images.find_bases(home, images.recipe_named(home, entry.name))
            needed |= {artifact.path for artifact in (*bases, *entry.artifacts) if artifact}
            for template in entry.templates:
                backend = registry.named(template.metadata["backend"]).load()
                needed.update(backend.own_artifacts(home, template.metadata))
    freed = 0
    for store in (ArtifactStore(home, kind) for kind in _KINDS):
        for path in set(store.paths()) - needed:
            size = sparse.stored_bytes(path)
            freed += size if store.discard(path) else 0
    return freed


def remove(home: Path, name: str) -> int:
    images.recipe_named(home, name)
    images.forget(home, name)
    return prune(home, without=name)
