"""Carries a guest's messages to its clients, and answers the requests that ipykernel drops."""

import asyncio
import contextlib

from warmcell._util import aio
from warmcell.errors import InvalidInput, LinkError
from warmcell.kernel import subscribers
from warmcell.kernel.subscribers import Subscriber, Subscribers
from warmcell.link.link import Link
from warmcell.protocol.activity import Activity
from warmcell.protocol.factory import MessageFactory
from warmcell.protocol.message import Message
from warmcell_guest.shared.extensions import FILE_REQUEST
from warmcell_guest.shared.wire import Lane, Parts

JUPYTER_LANES = [lane for lane in Lane if lane is not Lane.AGENT]
PROBE_AFTER = 0.5  # seconds that a request may go unanswered, with ipykernel at no work, before we ask why


class Relay:
    """The tasks that read the guest's lanes. They run only while it does."""

    def __init__(
        self, link: Link, activity: Activity, subscribers: Subscribers, messages: MessageFactory
    ) -> None:
        self._link = link
        self._activity = activity
        self._subscribers = subscribers
        self._messages = messages
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [aio.spawn(self._relay(lane)) for lane in JUPYTER_LANES]
        self._tasks.append(aio.repeat(self._answer_dropped_requests, "look for dropped requests"))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks = []

    def drain(self) -> None:
        """Deliver all that has come, room or no room: what has left the guest is in no snapshot."""
        for lane in JUPYTER_LANES:
            for parts in self._link.drain(lane):
                self._deliver(lane, parts)

    async def _relay(self, lane: Lane) -> None:
        """Take nothing more from the lane until its last message's recipients have room."""
        with contextlib.suppress(LinkError):
            while True:
                message, recipients = self._deliver(lane, await self._link.receive(lane))
                request = self._activity.pending.get(message.parent_id or "")
                for subscriber in recipients:
                    is_bystander = request is not None and request.client != subscriber.id
                    await subscriber.drain(subscribers.BYSTANDER_TIMEOUT if is_bystander else None)

    def _deliver(self, lane: Lane, parts: Parts) -> tuple[Message, list[Subscriber]]:
        link = self._link
        try:
            message = Message.from_parts(lane, parts)
            self._activity.received(message)
            recipients = self._subscribers.deliver(message)
            if message.type == FILE_REQUEST and not recipients and link.has_room(lane):
                link.send(lane, self._messages.no_such_file(message).to_parts())  # in a fork, say
        except InvalidInput as error:
            raise link.reject(error) from None
        link.changes.notify()
        return message, recipients

    async def _answer_dropped_requests(self) -> None:
        """ipykernel drops a request that it cannot make sense of, and tells nobody.

        It takes each lane's requests in order. So once it has answered a later one, and is at work on
        none, an earlier one that is still open will stay so.
        """
        activity, changes = self._activity, self._link.changes
        await changes.until(lambda: activity.pending and not activity.working)
        suspects = dict(activity.pending)

        def is_explained() -> bool:
            return bool(activity.working) or activity.pending.keys().isdisjoint(suspects)

        if await changes.until(is_explained, PROBE_AFTER):
            return
        probes = [self._probe(lane) for lane in {request.lane for request in suspects.values()}]
        await changes.until(lambda: activity.pending.keys().isdisjoint(probes))
        if await changes.until(is_explained, PROBE_AFTER / 5):  # a subshell may be a little behind
            return
        for id in suspects.keys() & activity.pending.keys():
            for message in self._messages.dropped(activity.pending.pop(id)):
                self._subscribers.deliver(message)
        changes.notify()

    def _probe(self, lane: Lane) -> str:
        probe = Message.new(lane, "kernel_info_request", {}, session=self._messages.session, route=[b"probe"])
        self._activity.sending(probe)
        self._link.send(lane, probe.to_parts())
        return probe.id
