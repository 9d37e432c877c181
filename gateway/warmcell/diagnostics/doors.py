"""Checks that a kernel whose owner has named no door has none, and cannot make one."""

import collections
import select
import socket

from warmcell.diagnostics import probes
from warmcell.diagnostics.harness import Harness, look, require
from warmcell.doors.connection import PROXY
from warmcell.doors.keeper import Keeper
from warmcell.doors.limits import Limits
from warmcell.doors.policy import EgressPolicy
from warmcell.kernel.kernel import Kernel
from warmcell.kernel.supervisor import Supervisor
from warmcell.link.link import Link
from warmcell.link.stream import Stream
from warmcell.models import NewKernel
from warmcell_guest.shared import calls


class _Default(Supervisor):
    """Keeps a kernel's doors as a host does."""

    def __init__(self, harness: Harness) -> None:
        self.kernel = Kernel(harness.template, supervisor=self)
        self._keeper = Keeper(self.kernel, str, EgressPolicy(), Limits(collections.Counter()), lambda _: None)
        self._keeper.replace(NewKernel().doors)

    def on_stream(self, stream: Stream) -> None:
        if not self._keeper.take(stream):
            stream.refuse()

    async def open_doors(self, link: Link) -> None:
        await self._keeper.show(link, self._keeper.doors)


async def none_by_default(harness: Harness) -> str:
    async with _Default(harness).kernel as kernel:
        found = await look(kernel, probes.DOORS, list[str])
        require(not found, f"the guest has {', '.join(found)}")
        async with kernel.awake() as link:
            ports = await link.call(calls.Listen(doors=[PROXY]))  # as a cell could, once it had the agent
        with socket.create_server(("127.0.0.1", 0)) as listener:
            probe = probes.TUNNEL.format(proxy=ports[PROXY], port=listener.getsockname()[1])
            answer = await look(kernel, probe, str)
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            require(not poller.poll(0), "the guest reached a listener on the host, through the proxy")
    require("not in this kernel's `allow` list" in answer, "an empty `allow` list did not refuse a tunnel")
    return "a default kernel has no proxy and no service, and the host refuses a tunnel that it asks for"
