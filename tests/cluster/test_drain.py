"""A call that meets the start of a drain is either answered or sent on. It is never cut."""

import asyncio
import concurrent.futures
import dataclasses
import itertools

import fake
from clusters import value
from helpers import create, until, wait_for
from warmcell.cluster.worker import open_worker
from warmcell.errors import Unavailable
from warmcell.kernel.execute import execute
from warmcell.manager.observer import Observer
from warmcell.protocol.workers import MOVING
from warmcell.settings import Settings


async def test_a_call_that_comes_as_the_last_one_ends(join, tmp_path, monkeypatch):
    async def is_admitted(worker, turns):
        managed = await create(worker.host)
        with await worker.hold(id := managed.record.id):
            drain = asyncio.create_task(worker.drain())
            await until(lambda: worker.host.is_draining)
            await worker.lease.renew()  # it is queued behind the drain's own
        for _ in range(turns):
            await asyncio.sleep(0)
        try:
            pin = await worker.hold(id)
        except Unavailable as error:
            refusal = error.limit
        else:
            with pin:
                assert ((await execute(managed.kernel, "1")).text, worker.host.get(id)) == ("1", managed)
            refusal = None
        await drain
        assert refusal in (None, MOVING)
        return not refusal

    fake.install(monkeypatch.setattr)
    shared = join(home := tmp_path / "home")
    for turns in itertools.count():  # of the event loop, until it is too late
        settings = dataclasses.replace(Settings.load(), home=home, state_dir=tmp_path / str(turns), pool=0)
        async with open_worker(settings, shared, Observer()) as worker:
            if not await is_admitted(worker, turns):
                break
    assert turns > 0


def test_a_call_whose_kernel_is_still_being_fetched(cluster):
    maker, leaving = cluster.start(), cluster.start(constants={"_util.aio:RETRY_DELAY": 0})
    value(maker, kernel := maker.create(), "x = 1")
    maker.stop()
    leaving.store.stall()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(leaving.execute, kernel, "while 'go' not in files: pass\nx")
        wait_for(lambda: leaving.has_copy(kernel))
        leaving.begin_drain()
        wait_for(lambda: leaving.http.get("/readyz").status_code == 503)
        leaving.store.mend()
        wait_for(lambda: leaving.http.get(kernel).json()["execution_state"] == "busy")
        leaving.http.put(f"{kernel}/files/go", content=b"").raise_for_status()
        assert call.result()["text"] == "1"
