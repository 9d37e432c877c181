"""One kernel's doors, and the connections that are open through them, both ways."""

import collections
import contextlib
import errno
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import msgspec

from warmcell._util import aio, pipes, text
from warmcell._util.pipes import Pipe
from warmcell.doors import variables
from warmcell.doors.connection import PORT, Connection, Metered
from warmcell.doors.limits import Limits
from warmcell.doors.policy import EgressPolicy
from warmcell.errors import Forbidden, GuestError, InvalidInput, LimitExceeded, WarmcellError
from warmcell.kernel.kernel import Kernel
from warmcell.link.link import Link
from warmcell.link.stream import Stream, StreamPipe, StreamReset
from warmcell.protocol.destinations import Destination
from warmcell.protocol.doors import Doors
from warmcell_guest.shared import calls

if TYPE_CHECKING:
    from warmcell.doors.egress import Egress

_REFUSALS = (Forbidden, InvalidInput, LimitExceeded)
_MAX_NAME = 64


class _Arguments(msgspec.Struct):
    door: str


class _Request(msgspec.Struct):
    call: Literal["use_door"]
    args: _Arguments


class Keeper:
    """A kernel's doorkeeper: it holds the doors, and lets each connection out or in."""

    def __init__(
        self,
        kernel: Kernel,
        owner: Callable[[], str],
        policy: EgressPolicy,
        limits: Limits,
        report: Callable[[Connection], None],
    ) -> None:
        """`report` is given each connection once it is over."""
        self.doors = Doors()
        self._kernel = kernel
        self._owner = owner
        self._policy = policy
        self._limits = limits
        self._report = report
        self._changes = aio.Notifier()

    def replace(self, doors: Doors) -> None:
        """Connections that the new doors do not allow are cut."""
        self.doors = doors
        self._changes.notify()

    def needs_showing(self, doors: Doors) -> bool:
        """Whether the guest would need a port or a variable for these doors that it has not been given."""
        if doors.are_within(self.doors):  # closing must not depend on the guest
            return False
        ports = collections.defaultdict[str, int](itertools.count().__next__)
        wanted, given = variables.variables(doors, ports), variables.variables(self.doors, ports)
        return not wanted.items() <= given.items()

    async def show(self, link: Link, doors: Doors) -> None:
        """Have the guest listen for these doors, and tell its programs where. This allows nothing."""
        if names := variables.names_of(doors):
            ports = await link.call(calls.Listen(doors=names))
            if not ports.keys() >= set(names):
                raise link.reject("it gave no port for a door")
            await link.call(calls.SetVariables(env=variables.variables(doors, ports)))

    def take(self, stream: Stream) -> bool:
        """Serve a stream that the guest has opened, if it is for a door, and say whether it is."""
        try:
            door = msgspec.json.decode(stream.request, type=_Request).args.door
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return False
        aio.spawn(self._let_out(StreamPipe(stream), Connection(text.one_line(door, _MAX_NAME))))
        return True

    async def let_in(self, port: int) -> Pipe:
        """A connection to a port on the guest's loopback. This wakes the kernel."""
        connection = Connection(PORT, Destination("localhost", port))
        with contextlib.ExitStack() as stack:
            stack.callback(self._end, connection)
            try:
                stack.enter_context(self._limits.place(self._owner(), inward=True))
                guest = await self._connect(port)
            except WarmcellError as error:
                _note(connection, error)
                raise
            connection.verdict = "allowed"
            return Metered(guest, connection, self._kernel.touch, stack.pop_all().close)

    async def _connect(self, port: int) -> Pipe:
        while True:
            async with self._kernel.awake() as link:
                stream = link.open_stream(calls.ConnectToPort(port=port))
            with contextlib.ExitStack() as stack:
                guest = stack.enter_context(StreamPipe(stream))
                try:
                    await stream.read_exactly(len(calls.CONNECTED))
                except StreamReset as error:
                    if error.was_paused:
                        continue
                    if error.errno != errno.ECONNREFUSED:
                        raise
                    raise GuestError(
                        f"nothing in the kernel listens on port {port}; start its server first", error.errno
                    ) from None
                stack.pop_all()
                return guest

    async def _let_out(self, guest: StreamPipe, connection: Connection) -> None:
        from warmcell.doors.egress import Egress  # most kernels have no door, and do without HTTP

        metered = Metered(guest, connection, self._kernel.touch, lambda: None)
        egress = Egress(metered, connection, lambda: self.doors, self._policy, self._limits.resolvers)
        try:
            with self._limits.place(self._owner(), inward=False):
                watchers = guest.fail_when_reset(), self._fail_when_closed(egress)
                await pipes.together(egress.serve(), *watchers, until_first=True)
            guest.close()
        except WarmcellError as error:
            _note(connection, error)
            guest.refuse(str(error), egress.last_words(error))
        except OSError as error:
            connection.cause = error.strerror or str(error) or "it timed out"
        finally:
            guest.close(broken=True)
            self._end(connection)

    async def _fail_when_closed(self, egress: "Egress") -> None:
        await self._changes.until(lambda: not egress.is_still_allowed)
        raise _Cut("this kernel's owner has closed or changed the door that this connection used")

    def _end(self, connection: Connection) -> None:
        if connection.verdict == "allowed" or not self._limits.is_flooding:
            self._report(connection)


class _Cut(WarmcellError):
    status = Forbidden.status


def _note(connection: Connection, error: WarmcellError) -> None:
    connection.cause = str(error)
    if isinstance(error, _REFUSALS):
        connection.verdict = "refused"
