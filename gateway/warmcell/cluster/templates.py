"""A cluster's templates, with the images, tools and recipes behind them. One host builds each for all."""

import contextlib
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from warmcell._util import scratch
from warmcell.cluster import packs, threads
from warmcell.cluster.postgres import Postgres, ask
from warmcell.cluster.trees import Trees
from warmcell.errors import IntegrityError, on_host
from warmcell.image import images
from warmcell.storage.artifacts import NOTE, SIGNATURE, Artifact, ArtifactStore, Progress, digest

# For each kind, the fields of its metadata that name the artifacts which it needs, and their kinds.
_NEEDS = {"templates": {"image": "images", "program": "vmms"}, "images": {"tools": "tools", "root": "roots"}}


class Templates:
    """An artifacts.Mirror."""

    kinds: tuple[str, ...] = ("templates", "images", "roots", "tools", "vmms")

    def __init__(self, database: Postgres, trees: Trees, home: Path) -> None:
        self._database = database
        self._trees = trees
        self._home = home
        self._agreed: set[str] = set()  # the inputs for which `home` has what the cluster has

    async def obtain(
        self,
        store: ArtifactStore,
        inputs: object,
        find_or_build: Callable[[], Awaitable[Artifact]],
        progress: Progress,
        *,
        fresh: bool,
    ) -> Artifact:
        name = f"{store.kind}/{digest(inputs)}"
        if name in self._agreed and not fresh and (found := store.find(inputs)):
            return found
        async with self._database.turn(name, lambda: progress("Waiting for another worker's build")):
            built = (
                []
                if fresh
                else await ask(self._database.run, "SELECT tree FROM builds WHERE inputs = ?", name)
            )
            if not built:
                artifact = await find_or_build()
                await artifact.verify()
                progress(f"Uploading {tree_of(artifact)}")
                await threads.send(self.push, artifact.path)
                upsert = (
                    "INSERT INTO builds VALUES (?, ?) ON CONFLICT (inputs) DO UPDATE SET tree = excluded.tree"
                )
                await ask(self._database.run, upsert, name, tree_of(artifact))
        if built:
            artifact = await threads.fetch(self.fetch, built[0][0], progress)
            await artifact.verify()
            store.remember(inputs, artifact)
        self._agreed.add(name)
        return artifact

    def push(self, path: Path) -> None:
        """Upload an artifact and those that it needs, unless they are there. Blocking."""
        if not self._trees.has(tree := str(path.relative_to(self._home))):
            needs = _needs_of(Artifact(path))
            for other in needs:
                self.push(self._home / other)
            self._trees.push(tree, lambda: packs.everything_in(path, but=(SIGNATURE, NOTE)), needs=needs)

    def fetch(self, tree: str, progress: Progress = lambda _: None) -> Artifact:
        """Put an artifact and those that it needs in `home`, unless they are there. Blocking."""
        kind, id = tree.split("/")
        store, artifact = ArtifactStore(self._home, kind), None
        with self._trees.alone_with(tree), on_host(f"fetch {tree}"):
            with contextlib.suppress(IntegrityError):
                artifact = store.get(id)
            if not artifact:
                progress(f"Fetching {tree}")
                with scratch.folder(self._home) as staging:
                    self._trees.fetch(tree, staging)
                    shutil.rmtree(
                        self._home / tree, ignore_errors=True
                    )  # a key that has gone may have signed it
                    artifact = store.install(staging, id)
        for other in _needs_of(artifact):
            self.fetch(other, progress)
        return artifact

    def push_recipe(self, name: str, *, replace: bool = True) -> None:
        """Blocking. The built-in recipe is not stored, since each release has its own."""
        if (path := images.recipe_path(self._home, name)).exists():
            action = "UPDATE SET recipe = excluded.recipe" if replace else "NOTHING"
            self._database.run(
                f"INSERT INTO recipes VALUES (?, ?) ON CONFLICT (name) DO {action}", name, path.read_text()
            )

    def fetch_recipes(self) -> None:
        """Blocking."""
        for name, recipe in self._database.run("SELECT name, recipe FROM recipes"):
            path = images.recipe_path(self._home, name)
            if not path.exists() or path.read_text() != recipe:
                scratch.write_whole(self._home, path, recipe.encode())


def tree_of(artifact: Artifact) -> str:
    return f"{artifact.kind}/{artifact.id}"


def _needs_of(artifact: Artifact) -> list[str]:
    fields = _NEEDS.get(artifact.kind, {})
    return [
        f"{kind}/{artifact.metadata[field]}" for field, kind in fields.items() if field in artifact.metadata
    ]
