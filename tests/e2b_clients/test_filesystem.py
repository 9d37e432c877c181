import asyncio
import io
import random
import urllib.error
import urllib.request

import pytest
from e2b import (
    AsyncSandbox,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
)

DATA = random.Random(0).randbytes(3_000_000)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_a_file_goes_in_and_comes_out(box, options):
    written = box.files.write("deep/er/é #?.bin", io.BytesIO(DATA), **options)
    assert (written.name, written.path) == ("é #?.bin", "/home/user/deep/er/é #?.bin")
    assert box.files.read("~/deep/er/é #?.bin", format="bytes") == DATA


def test_many_files_at_once(box):
    files = {"many/a": "1", "/tmp/b;c é": "\r\n--", "/workspace/many/empty": ""}
    written = box.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    assert [box.files.read(one.path) for one in written] == list(files.values())
    assert box.commands.run("ls many").stdout == "a\nempty\n"


def test_folders(box):
    assert box.files.make_dir("tree/a/b")
    assert not box.files.make_dir("tree/a")
    box.files.write("tree/z", "12345")
    assert box.files.rename("tree/z", "tree/a/z").size == 5
    box.commands.run("ln -s a/z tree/link; ln -s nothing tree/dangling")
    listed = [entry.path.removeprefix("/home/user/tree/") for entry in box.files.list("tree", depth=2)]
    assert listed == ["a", "a/b", "a/z", "dangling", "link"]
    info = box.files.get_info("tree/a/z")
    assert (info.type, info.permissions, info.owner) == (FileType.FILE, "-rw-r--r--", "user")
    assert box.files.get_info("tree/link").symlink_target == "/home/user/tree/a/z"
    box.files.remove("tree")
    box.files.remove("tree")
    assert not box.files.exists("tree")


def test_what_cannot_be_done_is_explained(box):
    box.files.write("plain", "x")
    with pytest.raises(NotFoundException):
        box.files.read("missing")
    with pytest.raises(InvalidArgumentException, match="is a directory"):
        box.files.read("/tmp")
    with pytest.raises(InvalidArgumentException, match="is not a directory"):
        box.files.list("plain")
    with pytest.raises(SandboxException, match="write in /workspace, /tmp or /home/user"):
        box.files.write("/etc/mine", "x")
    with pytest.raises(SandboxException, match="keeps no `metadata`"):
        box.files.write("plain", "y", metadata={"a": "b"})
    assert box.files.read("plain") == "x"


def test_a_signed_url_does_one_thing_to_one_file(box):
    def status(url, data=None):
        try:
            request = urllib.request.Request(url, data, {"Content-Type": "application/octet-stream"})
            with urllib.request.urlopen(request) as answer:
                return answer.status
        except urllib.error.HTTPError as refusal:
            return refusal.code

    assert status(box.upload_url("signed", use_signature_expiration=600), b"x") == 200
    url = box.download_url("signed")
    assert urllib.request.urlopen(url).read() == b"x"
    assert (status(url, b"y"), status(url.replace("signed", "plain"))) == (401, 401)
    assert status(box.download_url("signed", use_signature_expiration=-1)) == 401


def test_a_watcher_that_is_asked(box):
    box.files.make_dir("watched")
    watcher = box.files.watch_dir("watched", recursive=True)
    box.files.write("watched/in/a", "1")
    box.commands.run("rm watched/in/a")
    events = [(event.type, event.name) for event in watcher.get_new_events()]
    assert (events[0], events[-1]) == (
        (FilesystemEventType.CREATE, "in"),
        (FilesystemEventType.REMOVE, "in/a"),
    )
    assert (FilesystemEventType.WRITE, "in/a") in events
    assert {name for _, name in events} == {"in", "in/a"}
    assert watcher.get_new_events() == box.commands.list() == []
    watcher.stop()


def test_a_watcher_that_streams_ends_with_its_caller(box, wait_for):
    async def watch():
        sandbox, events = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
        await sandbox.files.make_dir("followed")
        watcher = await sandbox.files.watch_dir("followed", events.put_nowait)
        await sandbox.commands.run("mkdir followed/new")
        event = await events.get()
        await watcher.stop()
        return event.type, event.name

    assert asyncio.run(watch()) == (FilesystemEventType.CREATE, "new")
    wait_for(lambda: not box.commands.run("grep -ls 'e2b[.]watch' /proc/*/cmdline; true").stdout)
