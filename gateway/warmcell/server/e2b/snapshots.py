"""E2B's templates and snapshots, which are our images and saved states."""

import secrets

import msgspec

from warmcell.errors import InvalidInput, NotFound, Unsupported
from warmcell.image import images
from warmcell.models import cursor
from warmcell.protocol import kernelspec
from warmcell.protocol.catalog import STATE_PREFIX, StateModel
from warmcell.server.e2b.base import Control
from warmcell.server.e2b.sandboxes import require_running
from warmcell.server.e2b.shapes import PageSize, Shape
from warmcell.server.operations import Access, operation
from warmcell.service import KernelService
from warmcell.settings import Settings

DEFAULT_TEMPLATES = ("base", "code-interpreter-v1")

_TAG = ":default"  # the only one that a name can have


class NewSnapshot(Shape):
    name: str | None = None
    memory: bool = True


class SnapshotQuery(msgspec.Struct):
    sandboxID: str = ""
    name: str = ""
    limit: PageSize = 100
    nextToken: str = ""


async def kernelspec_for(template: str, service: KernelService, settings: Settings) -> str:
    name, known = template.removesuffix(_TAG), images.names(settings.home)
    if name in (*DEFAULT_TEMPLATES, *known):
        return kernelspec.name_for(settings.image if name in DEFAULT_TEMPLATES else name)
    if any(state.name == name for state in await service.catalog().states(usable=True)):
        return STATE_PREFIX + name
    choices = ", ".join([*DEFAULT_TEMPLATES, *known])
    raise NotFound(f"there is no template {template!r}; give a snapshot's id, or one of {choices}")


class Take(Control):
    @operation("Take a snapshot", Access.OWNER, status=201, action="save state", takes=NewSnapshot)
    async def post(self, id: str) -> None:
        wanted = self.body(NewSnapshot)
        name = (wanted.name or f"snapshot-{secrets.token_hex(8)}").removesuffix(_TAG)
        self.details["name"] = name[:200]
        if not wanted.memory:
            raise Unsupported("a snapshot here always has the sandbox's memory; leave `mode` out")
        if name in (*DEFAULT_TEMPLATES, *images.names(self.gateway.settings.home)):
            raise InvalidInput(f"{name!r} is the name of a template; choose another for the snapshot")
        require_running(self.sandbox)
        self.reply(_described(await self.kernel.save(name)))


class Snapshots(Control):
    @operation("List snapshots", Access.OWNER, query=SnapshotQuery)
    async def get(self) -> None:
        query = self.query(SnapshotQuery)
        found = {
            cursor(state.created_at, state.name): _described(state)
            for state in await self.service.catalog().states(usable=True)
            if query.sandboxID in ("", state.kernel) and query.name.removesuffix(_TAG) in ("", state.name)
        }
        self.reply(self.page_of(found, query.nextToken, query.limit, newest_first=True))


class Builds(Control):
    @operation("Refuse", Access.OWNER)
    async def get(self, path: str) -> None:
        raise Unsupported(
            "warmcell does not build or describe E2B's templates. Its operator can make one with "
            "`warmcell image build --recipe FILE`, and the image's name is then a template"
        )

    post = put = patch = get


class Templates(Builds):
    @operation("Delete a snapshot", Access.OWNER, status=204, action="remove state")
    async def delete(self, path: str) -> None:
        await self.service.catalog().remove("states", path.removesuffix(_TAG))
        self.reply()


def _described(state: StateModel) -> dict[str, object]:
    return {"snapshotID": state.name, "names": [state.name]}
