"""Expiry, room for VMs, and quotas."""

import asyncio
import os

import pytest

from helpers import Peer, create, run, until, value
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, Unavailable
from warmcell.kernel.lifecycle import State
from warmcell.manager import admission, checkpoints
from warmcell.manager.view import kernel_model
from warmcell.models import NewFork
from warmcell.protocol.message import timestamp


def states(*kernels):
    return [managed.kernel.state.value for managed in kernels]


async def keep_busy(managed):
    await Peer(managed.kernel).execute("input()")


async def test_a_kernel_expires_by_age_or_by_sleep_and_the_model_says_when(open_manager):
    async with open_manager(suspended_ttl=0) as manager:
        kept, sleeper = await create(manager), await create(manager, suspended_ttl=0.1)
        assert [kernel_model(managed).warmcell.expires_at for managed in (kept, sleeper)] == [None, None]
        aged = await create(manager, max_lifetime=0.5)
        await keep_busy(aged)
        assert kernel_model(aged).warmcell.expires_at == timestamp(aged.record.created + 0.5)
        await until(lambda: not aged.kernel.folder.exists())
        assert list(manager.kernels.values()) == [kept, sleeper]
        await sleeper.kernel.suspend()
        assert kernel_model(sleeper).warmcell.expires_at == timestamp(sleeper.record.asleep_since + 0.1)
        await until(lambda: not sleeper.kernel.folder.exists())
    async with open_manager() as manager:
        assert list(manager.kernels) == [kept.record.id]


@pytest.mark.parametrize("wish", [{"idle_suspend": 0}, {"idle_suspend": 301}, {"max_lifetime": 61}])
async def test_a_wish_beyond_the_operators_bound_is_refused(open_manager, wish):
    async with open_manager(idle_suspend=300, max_lifetime=60) as manager:
        with pytest.raises(InvalidInput, match=f"`{next(iter(wish))}` must be over 0 and at most"):
            await create(manager, **wish)


async def test_a_kernels_own_idle_time_is_used(open_manager):
    async with open_manager() as manager:
        slow, quick = await create(manager), await create(manager, idle_suspend=0.3)
        await until(lambda: states(slow, quick) == ["running", "suspended"])


@pytest.mark.parametrize("limit", ["max_running", "max_memory_mib"])
async def test_the_longest_idle_makes_room_and_busy_kernels_do_not(
    open_manager, fake, settings, monkeypatch, limit
):
    monkeypatch.setattr(admission, "TIMEOUT", 0.2)
    async with open_manager(**{limit: 2 * (1 if limit == "max_running" else settings.memory_mib)}) as manager:
        first, second = await create(manager), await create(manager)
        await run(second.kernel, "x = 2")
        await run(first.kernel, "1")
        third = await create(manager)
        assert (states(first, second, third), len(fake.machines)) == (["running", "suspended", "running"], 2)
        await run(first.kernel, "spinning = True")
        await keep_busy(third)
        for action in (second.kernel.resume, second.kernel.restart, lambda: create(manager)):
            with pytest.raises(Unavailable, match=limit):
                await action()
        crowd = await asyncio.gather(*(create(manager) for _ in range(4)), return_exceptions=True)
        assert [type(refusal) for refusal in crowd] == [Unavailable] * 4
        await manager.remove(third)
        assert (await value(second.kernel, "x"), len(manager.kernels)) == (2, 2)


async def test_spares_give_way_and_a_dead_one_is_not_handed_out(open_manager, fake):
    async with open_manager(pool=2, max_running=2) as manager:
        await until(lambda: len(manager.pool) == 2)
        dead = manager.pool._spares[0]
        await dead.kernel.process.machine.kill()
        await until(lambda: dead.kernel.process.over)
        managed = await create(manager)
        assert managed is not dead
        await until(lambda: len(manager.pool) == 1)
        child = await manager.fork(managed, NewFork())
        assert (states(managed, child), len(manager.pool), len(fake.machines)) == (["running"] * 2, 0, 2)


async def test_an_owners_kernel_quota_is_exact_under_concurrency(open_manager):
    async with open_manager(owner_max_kernels=2) as manager:
        first = await create(manager)
        racers = [create(manager), manager.fork(first, NewFork()), create(manager), create(manager, "bob")]
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        assert [getattr(outcome, "limit", None) for outcome in outcomes] == [
            None,
            *["owner_max_kernels"] * 2,
            None,
        ]


@pytest.mark.parametrize("limit", ["owner_max_running", "owner_max_memory_mib", "owner_max_stored_mib"])
async def test_an_owner_makes_room_only_among_their_own(open_manager, settings, template, limit):
    one = {
        "running": 1,
        "memory_mib": settings.memory_mib,
        "stored_mib": template.backend.most_stored_mib(template.size) + 100,
    }
    async with open_manager(pool=1, **{limit: one[limit.removeprefix("owner_max_")]}) as manager:
        bobs = await create(manager, "bob")
        await until(lambda: len(manager.pool))
        first, *refused = await asyncio.gather(*(create(manager) for _ in range(3)), return_exceptions=True)
        assert [(type(error), error.limit) for error in refused] == [(LimitExceeded, limit)] * 2
        second = await create(manager)
        assert states(bobs, first, second) == ["running", "suspended", "running"]


async def test_stored_bytes_count_snapshots_and_checkpoints(open_manager, template):
    async with open_manager(max_stored_mib=template.backend.most_stored_mib(template.size) + 30) as manager:
        managed = await create(manager)
        managed.kernel.process.machine.agent.python.names["noise"] = os.urandom(31 << 20)
        for action in (lambda: create(manager), lambda: checkpoints.create(managed, "a")):
            with pytest.raises(LimitExceeded, match="max_stored_mib"):
                await action()
        await run(managed.kernel, "del noise")
        await manager.remove(managed)
        assert await create(manager)


async def test_checkpoints_are_replaced_deleted_and_bounded(open_manager, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINTS", 1)
    async with open_manager() as manager:
        managed = await create(manager)
        await asyncio.gather(*(checkpoints.create(managed, "é 1") for _ in range(2)))
        assert len(list(managed.kernel.folder.glob("*/"))) == 1
        for name, refusal in (("../x", InvalidInput), ("second", LimitExceeded)):
            with pytest.raises(refusal):
                await checkpoints.create(managed, name)
        await checkpoints.delete(managed, "é 1")
        with pytest.raises(NotFound, match="it has none"):
            await checkpoints.roll_back(managed, "é 1")
        assert (list(managed.kernel.folder.glob("*/")), managed.kernel.state) == ([], State.RUNNING)
