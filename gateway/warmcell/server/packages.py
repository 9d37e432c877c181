"""/api/kernels/{id}/packages: adds Python packages to a running kernel."""

from warmcell.models import Installation, Packages
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation
from warmcell_guest.shared import requirements


class Install(Handler):
    @operation("Install Python packages", Access.KERNEL, Installation, action="install", takes=Packages)
    async def post(self, id: str) -> None:
        wanted = self.body(Packages)
        # What is refused may be a URL with a password in it, and so is not recorded.
        allowed = filter(requirements.parse, wanted.packages[: requirements.MAX_PACKAGES])
        self.details["packages"] = list(allowed)
        self.reply(await self.unless_hung_up(self.kernel.install(wanted)))
