"""A program that uses the whole SDK against the gateway that the settings name. Any release can run it."""

import asyncio
import io
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import warmcell
from warmcell import AsyncSandbox, Sandbox, errors


def cells(box):
    seen = {"stdout": [], "stderr": [], "result": [], "error": []}
    callbacks = {f"on_{kind}": values.append for kind, values in seen.items()}
    ran = box.run(
        "import os, sys; print('out'); print('err', file=sys.stderr); os.environ['KEY']", **callbacks
    )
    assert (ran.status, ran.stdout, ran.stderr, ran.text) == ("ok", "out\n", "err\n", "'value'"), ran
    assert (ran.execution_count, ran.truncated, "out" in ran.render()) == (1, False, True), ran
    failed = box.run("1 / 0", **callbacks)
    assert (failed.status, failed.error.name) == ("error", "ZeroDivisionError"), failed
    assert ("".join(seen["stdout"]), "".join(seen["stderr"])) == ("out\n", "err\n"), seen
    assert (seen["result"], seen["error"]) == (ran.results, [failed.error]), seen

    shown = box.run("display({'text/html': '<p>', 'image/png': 'cG5n'}, raw=True)")
    assert (shown.html, shown.images) == (["<p>"], [b"png"]), shown


def interrupts(box):
    forever = "import time; print(flush=True)\nwhile True: time.sleep(0.05)"
    late = box.run(forever, timeout=1)
    assert late.status == "timeout", late
    interrupted = box.run(forever, on_stdout=lambda _: box.interrupt())
    assert interrupted.error.name == "KeyboardInterrupt", interrupted


def shell(box):
    pieces = []
    ran = box.shell("echo out; echo err >&2; touch made; exit 3", on_stdout=pieces.append)
    assert (ran.exit_code, ran.status, ran.files) == (3, "error", ["made"]), ran
    assert (ran.stdout, ran.stderr, "".join(pieces)) == ("out\n", "err\n", "out\n"), ran


def files(box):
    data = bytes(range(256)) * 8192
    box.files.write("folder/a b.bin", data)
    assert box.files.read("folder/a b.bin") == data
    assert box.files.stream("folder/a b.bin", io.BytesIO().write) == len(data)
    with tempfile.TemporaryDirectory() as folder:
        box.files.upload(box.files.download("folder", folder), "copy")
        assert Path(folder, "folder/a b.bin").read_bytes() == data
    entries = box.files.list("copy")
    assert [(entry.name, entry.type, entry.size) for entry in entries] == [("a b.bin", "file", len(data))]
    box.files.remove("copy")
    with pytest.raises(errors.NotFound):
        box.files.list("copy")


def dataframes(box):
    frame = pd.DataFrame({"units": [3, 5], "price": [0.5, 1.5]})
    box.put_dataframe("frame", frame)
    pd.testing.assert_frame_equal(box.get_dataframe("frame * 2"), frame * 2)
    (table,) = box.run("frame").tables
    assert ([column.name for column in table.columns], table.rows) == (
        ["units", "price"],
        [[3, 0.5], [5, 1.5]],
    )


def branches(box):
    box.run("x = 1")
    assert box.checkpoint("one").name == "one"
    with box.fork(keep_random_state=True) as child:
        assert (child.run("x += 1; x").text, box.run("x += 10; x").text) == ("2", "11")
    assert child.state == "dead"
    box.rollback("one")
    assert box.run("x").text == "1"
    assert [checkpoint.name for checkpoint in box.checkpoints()] == ["one"]
    box.delete_checkpoint("one")
    assert box.checkpoints() == []


def lifecycle(box):
    box.run("x = 1; open('kept', 'w').write('kept')")
    box.suspend()
    assert (box.state, box.info().warmcell.policy["idle_suspend"]) == ("suspended", 200)
    box.resume()
    assert box.state == "running"
    with Sandbox.connect(box.id) as again:
        assert again.run("x").text == "1"
    box.restart()
    assert box.run("globals().get('x'), open('kept').read()").text == "(None, 'kept')"


def refusals(box):
    for error, call in (
        (errors.Unauthorized, lambda: Sandbox(token="wrong")),
        (errors.NotFound, lambda: Sandbox(image="absent")),
        (errors.NotFound, lambda: Sandbox.connect("absent")),
        (errors.NotFound, lambda: box.rollback("absent")),
        (errors.InvalidInput, lambda: box.checkpoint("?")),
        (errors.InvalidInput, lambda: box.get_dataframe("absent")),
    ):
        with pytest.raises(error):
            call()


async def detach_and_close():
    box = await AsyncSandbox()
    await box.run("x = 1")
    await box.detach()
    again = await AsyncSandbox.connect(box.id)
    assert (await again.run("x")).text == "1"
    await again.close()


def main():
    with Sandbox(env={"KEY": "value"}, image="small", idle_suspend=200) as box:
        for part in (cells, interrupts, shell, files, branches, lifecycle, dataframes, refusals):
            part(box)
    asyncio.run(detach_and_close())
    assert warmcell.run("1 + 1").text == "2"


if __name__ == "__main__":
    main()
