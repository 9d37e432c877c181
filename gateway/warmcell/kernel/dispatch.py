"""Takes clients' messages into a kernel. Each runs exactly once, or is refused with an error reply."""

import contextlib
import dataclasses

import msgspec

from warmcell.errors import InvalidInput, LimitExceeded, WarmcellError
from warmcell.kernel.kernel import RESTART_GRACE, Kernel
from warmcell.kernel.lifecycle import State
from warmcell.kernel.subscribers import Subscriber
from warmcell.protocol.activity import POLLS
from warmcell.protocol.message import Message
from warmcell_guest.shared import extensions, wire
from warmcell_guest.shared.wire import Lane


class _Options(msgspec.Struct):
    restart: bool = False


class _Cell(msgspec.Struct):
    code: str = ""
    silent: bool = False


async def send(kernel: Kernel, subscriber: Subscriber, message: Message) -> None:
    """Send a client's message, waiting while the guest or the client is behind. It does not raise."""
    message = dataclasses.replace(message, route=[subscriber.id, *message.route])
    if message.type == "interrupt_request" and message.lane is Lane.CONTROL:
        await _interrupt(kernel, subscriber, message)
        return
    if message.lane is not Lane.STDIN:  # an answer adds nothing to the inbox, and a cell is waiting for it
        await subscriber.drain()
    try:
        if message.type == "shutdown_request":
            restart = message.read(_Options).restart
            kernel.deliver(*kernel.messages.acknowledge_shutdown(message, restart))
            await kernel.shut_down(RESTART_GRACE if restart else 0)
        else:
            await _forward(kernel, subscriber, message)
    except WarmcellError as error:
        kernel.deliver(*kernel.messages.refuse(message, error))


async def _interrupt(kernel: Kernel, subscriber: Subscriber, request: Message) -> None:
    """Signal the kernel from outside: ipykernel's control thread may be stuck, or asleep with its VM."""
    try:
        await kernel.interrupt()
        answers = kernel.messages.acknowledge_interrupt(request)
    except WarmcellError as error:
        answers = kernel.messages.refuse(request, error)
    await subscriber.drain()  # only now, since the cell to stop may be what has filled the inbox
    kernel.deliver(*answers)


async def _forward(kernel: Kernel, subscriber: Subscriber, message: Message) -> None:
    parts = message.to_parts()
    if message.lane is Lane.IOPUB:
        raise InvalidInput("clients cannot publish on iopub")
    if not wire.fits(message.lane, parts):
        limit = wire.MAX_MESSAGE[message.lane] // wire.MIB
        raise LimitExceeded(f"a message may hold {limit} MiB and {wire.MAX_PARTS} buffers; send less at once")
    link = kernel.process.link
    if not link.has_room(message.lane):
        await kernel.resume()
        await link.changes.until(lambda: link.has_room(message.lane) or link.fault)
    async with kernel.held() as wake:
        if message.type in POLLS and _answers_poll(kernel, message):
            kernel.deliver(*kernel.messages.answer_poll(message, kernel.process.activity))
            return
        await wake()
        process = kernel.process
        process.activity.sending(message)
        process.link.send(message.lane, parts)
        if (kernel.memory_lost or kernel.waiting_for) and _shows_output(message):
            if subscriber.is_present and not _is_service_call(message) and kernel.take_memory_lost():
                kernel.deliver(kernel.messages.notice(kernel.explain_loss(), message.header))
            if kernel.waiting_for:
                kernel.deliver(kernel.messages.paused(kernel.waiting_for, message.header))


def _shows_output(request: Message) -> bool:
    with contextlib.suppress(InvalidInput):  # it has been sent, and so must not be refused too
        return request.type == "execute_request" and not request.read(_Cell).silent
    return False


def _is_service_call(request: Message) -> bool:
    return request.read(_Cell).code.startswith(extensions.SERVICE_CALL)


def _answers_poll(kernel: Kernel, poll: Message) -> bool:
    """Whether the host may answer. Clients use a poll to wait for earlier requests, so it overtakes none."""
    is_same_as_guests = poll.type == "kernel_info_request" and not kernel.process.activity.pending
    return kernel.state is State.SUSPENDED or is_same_as_guests
