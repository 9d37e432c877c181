"""One suite for every KernelService: embedded, a gateway's own, and over HTTP. They must not differ."""

import asyncio
import errno

import pytest

from helpers import DEADLINE
from warmcell import errors
from warmcell.models import Cell, KernelChoice, NewFork, NewKernel, Packages, SessionFields
from warmcell.protocol.message import Message
from warmcell.protocol.processes import Command, NewProcess
from warmcell.service.http.service import HttpService
from warmcell.service.local import embedded
from warmcell.service.local.scope import Scope
from warmcell.service.local.service import LocalService
from warmcell.workspace import ByteRange
from warmcell_guest.shared.wire import MIB, Lane


@pytest.fixture(params=["embedded", "local", "http"])
async def service(request, settings, open_manager, gateway):
    async with open_manager() as host:
        service = {
            "embedded": embedded.EmbeddedService(settings),
            "local": LocalService(host, Scope("ada")),
            "http": HttpService(gateway.url, gateway.token),
        }[request.param]
        before = dict(embedded._hosts())  # which are on the SDK's loop, and not ours
        embedded._hosts().clear()
        yield service
        for model in await service.kernels():
            async with await service.get(model.id) as handle:
                await handle.remove()
        await embedded._close_unused(but=None)
        embedded._hosts().update(before)


@pytest.fixture
async def handle(service):
    async with await service.create(NewKernel(env={"KEY": "k"})) as created:
        yield created


async def text(handle, code):
    execution = await handle.execute(Cell(code, DEADLINE))
    return execution.text if execution.status == "ok" else execution.error.name


async def state(handle):
    return (await handle.describe()).warmcell.state


async def pieces(*data):
    for piece in data:
        yield piece


async def test_a_kernel_is_listed_found_and_removed(service, handle):
    assert [model.id for model in await service.kernels()] == [handle.id]
    async with await service.get(handle.id) as again:
        assert await text(again, "env['KEY']") == "'k'"
        await again.remove()
    assert await service.kernels() == []
    for action in (handle.describe, handle.suspend, handle.remove, lambda: service.get(handle.id)):
        with pytest.raises(errors.NotFound, match="no kernel"):
            await action()


async def test_the_lifecycle(handle):
    await text(handle, "x = 1; files['f'] = b'kept'")
    await handle.suspend()
    assert await state(handle) == "suspended"
    await handle.resume()
    assert (await state(handle), await text(handle, "x")) == ("running", "1")
    await handle.restart()
    assert (await text(handle, "x"), await text(handle, "files['f']")) == ("NameError", "b'kept'")


async def test_a_kernel_without_auto_restart_stays_dead_until_it_is_restarted(service):
    async with await service.create(NewKernel(auto_restart=False)) as handle:
        await handle.shut_down(gracefully=True)
        with pytest.raises(errors.KernelDead, match="it was shut down"):
            await handle.execute(Cell("1"))
        assert await state(handle) == "dead"
        await handle.restart()
        assert await text(handle, "1") == "1"


async def test_forks_and_checkpoints(handle):
    await text(handle, "x = 1")
    made = await handle.checkpoint("one")
    async with await handle.fork(NewFork()) as child:
        await text(handle, "x = 2")
        assert await text(child, "x") == "1"
    await handle.roll_back("one")
    assert (await text(handle, "x"), await handle.checkpoints()) == ("1", [made])
    await handle.delete_checkpoint("one")
    assert await handle.checkpoints() == []


async def test_a_cell_is_heard_as_it_runs_and_can_be_interrupted(handle):
    events = asyncio.Queue()
    running = asyncio.create_task(handle.execute(Cell("print('on')\nwhile True: pass"), events.put))
    assert await events.get() == {"type": "stdout", "text": "on\n"}
    await handle.interrupt()
    assert (await running).error.name == "KeyboardInterrupt"


async def test_a_jupyter_client_gets_its_reply_and_is_told_of_the_end(handle):
    channels = await handle.connect("session")
    request = Message.new(Lane.SHELL, "execute_request", {"code": "1"}, session="s", route=[b"zmq"])
    await channels.send(request)
    while (message := await channels.receive()).type != "execute_reply":
        pass
    assert (message.parent_id, message.route) == (request.id, [b"zmq"])
    await handle.remove()
    while await channels.receive():
        pass
    assert "stopped" in await channels.wait_closed()
    await channels.close()


async def test_files(handle):
    await handle.write_file("a b", pieces(b"x" * MIB, b"", b"y"))
    received = bytearray()
    assert await handle.fetch("/workspace/a b", received.extend) is None
    assert received == b"x" * MIB + b"y"
    assert [(entry.name, entry.size) for entry in await handle.fetch("", None)] == [("a b", MIB + 1)]
    assert [change.path for change in await handle.take_changes()] == ["a b"]
    await handle.remove_file("a b")
    assert await handle.fetch("", None) == []


@pytest.mark.parametrize("folder", ["", "/tmp/../"])
async def test_files_are_described_and_moved_at_any_path(handle, folder):
    old, new = f"{folder}a\x01 +%2F&?#é ", f"{folder}new"
    await handle.write_file(old, pieces(b"abc"))
    assert await text(handle, "list(files)") == repr([old])
    await handle.make_folder(f"{folder}d")
    found = [await handle.stat(path) for path in (old, f"{folder}d")]
    assert [(entry.type, entry.size) for entry in found] == [("file", 3), ("folder", 0)]
    with pytest.raises(errors.InvalidInput, match="File exists") as refusal:
        await handle.make_folder(old)
    assert refusal.value.errno == errno.EEXIST
    await handle.move(old, new)
    with pytest.raises(errors.NotFound):
        await handle.stat(old)
    await handle.remove_file(new)
    assert await text(handle, "files") == "{}"


@pytest.mark.parametrize("path", ["f", "/tmp/f"])
async def test_parts_of_a_file(handle, path):
    await handle.write_file(path, pieces(b"0123456789"))
    parts = {
        ByteRange(): (0, b"0123456789"),
        ByteRange(0, 1): (0, b"0"),
        ByteRange(2, 3): (2, b"234"),
        ByteRange(2, 0): (2, b""),
        ByteRange(8, 5): (8, b"89"),
        ByteRange(10): (10, b""),
        ByteRange(2**62, 2**62): (10, b""),
        ByteRange(-3): (7, b"789"),
        ByteRange(-30): (0, b"0123456789"),
    }
    for span, (start, data) in parts.items():
        async with handle.open_path(path, span) as found:
            received = b"".join([chunk async for chunk in found.chunks])
        assert (received, found.size, found.start, found.file_size) == (data, len(data), start, 10), span


async def test_processes(handle):
    started, outputs = await handle.start_process(NewProcess("é")), asyncio.Queue()
    await handle.write_input(started.id, pieces(bytes(MIB)), close=True)
    await handle.read_output(started.id, outputs.put, follow=True)
    assert outputs.get_nowait().data == "é".encode()
    assert await handle.processes() == [await handle.wait_for_process(started.id)]
    await handle.remove_process(started.id)
    assert ((await handle.shell(Command("ls"))).stdout, await handle.processes()) == ("ls", [])


async def test_sessions(service, handle):
    fields = SessionFields("a.ipynb", kernel=KernelChoice(handle.id))
    first, second = await asyncio.gather(service.open_session(fields), service.open_session(fields))
    assert (first.id, first.kernel.id) == (second.id, handle.id)
    await service.update_session(first.id, SessionFields("b.ipynb"))
    assert [session.path for session in await service.sessions()] == ["b.ipynb"]
    await service.close_session(first.id)
    assert await service.kernels() == []


REFUSALS = {
    "no kernelspec 'nope'": (errors.NotFound, lambda service, _: service.create(NewKernel(name="nope"))),
    "no session 'nope'": (errors.NotFound, lambda service, _: service.session("nope")),
    "needs a `path`": (errors.InvalidInput, lambda service, _: service.open_session(SessionFields())),
    "no checkpoint 'nope'": (errors.NotFound, lambda _, handle: handle.roll_back("nope")),
    "a checkpoint's name": (errors.InvalidInput, lambda _, handle: handle.checkpoint("/")),
    "no 'nope' in /workspace": (errors.NotFound, lambda _, handle: handle.remove_file("nope")),
    "is not in /workspace": (errors.InvalidInput, lambda _, handle: handle.write_file("../x", pieces())),
    "'/workspace/../x' is not in": (errors.InvalidInput, lambda _, handle: handle.stat("/workspace/../x")),
    "'../y' is not in": (errors.InvalidInput, lambda _, handle: handle.move("/tmp/x", "../y")),
    "no '/nope' in the kernel": (errors.NotFound, lambda _, handle: handle.fetch("/nope", None)),
    "and not '/'": (errors.InvalidInput, lambda _, handle: handle.remove_file("//.")),
    "not a package's name": (errors.InvalidInput, lambda _, handle: handle.install(Packages(["/etc"]))),
    "no process 'nope'": (errors.NotFound, lambda _, handle: handle.signal_process("nope", 9)),
}


async def test_refusals(service, handle):
    for message, (kind, action) in REFUSALS.items():
        with pytest.raises(kind, match=message):
            await action(service, handle)


async def test_an_error_keeps_its_class_its_limit_and_its_errno(handle):
    await text(handle, f"fake.fail('snapshot', OSError({errno.ENOSPC}, 'No space left'))")
    with pytest.raises(errors.HostError, match="No space left"):
        await handle.suspend()
    await text(handle, f"fake.fail('start_process', OSError({errno.EAGAIN}, 'too many'))")
    with pytest.raises(errors.LimitExceeded) as limited:
        await handle.start_process(NewProcess("true"))
    await text(handle, f"fake.fail('list_processes', OSError({errno.EIO}, 'broken'))")
    with pytest.raises(errors.GuestError) as failed:
        await handle.processes()
    assert (limited.value.limit, failed.value.errno) == ("processes", errno.EIO)


async def test_an_old_agent_says_what_it_lacks_and_a_restart_brings_it(handle):
    await text(handle, "fake.has_old_agent = True")
    await handle.restart()
    await text(handle, "fake.has_old_agent = False")
    await handle.write_file("/workspace/tmp/f", pieces(b"old"))
    for action in (
        handle.processes,
        lambda: handle.stat("tmp/f"),
        lambda: handle.make_folder("d"),
        lambda: handle.move("tmp/f", "g"),
        lambda: handle.fetch("tmp/f", None, ByteRange(1)),
        lambda: handle.fetch("/tmp/f", None),
        lambda: handle.write_file("/tmp/f", pieces(b"new")),
        lambda: handle.remove_file("/tmp/f"),
    ):
        with pytest.raises(errors.Unsupported, match="restart this kernel to use it"):
            await action()
    await handle.restart()
    assert await handle.processes() == []
