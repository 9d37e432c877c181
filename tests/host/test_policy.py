"""Expiry, room for VMs, and quotas."""

import asyncio
import os

import pytest

from helpers import Peer, create, run, until, value
from warmcell.errors import InvalidInput, LimitExceeded, NotFound, Unavailable
from warmcell.fleet import checkpoints, room
from warmcell.fleet.view import kernel_model
from warmcell.kernel.lifecycle import State
from warmcell.message import timestamp
from warmcell.models import NewFork


def states(*members):
    return [member.kernel.state.value for member in members]


async def keep_busy(member):
    await Peer(member.kernel).execute("input()")


async def test_a_kernel_expires_by_age_or_by_sleep_and_the_model_says_when(open_fleet):
    async with open_fleet(suspended_ttl=0) as fleet:
        kept, sleeper = await create(fleet), await create(fleet, suspended_ttl=0.1)
        assert [kernel_model(member).warmcell.expires_at for member in (kept, sleeper)] == [None, None]
        aged = await create(fleet, max_lifetime=0.5)
        await keep_busy(aged)
        assert kernel_model(aged).warmcell.expires_at == timestamp(aged.record.created + 0.5)
        await until(lambda: not aged.kernel.folder.exists())
        assert list(fleet.members.values()) == [kept, sleeper]
        await sleeper.kernel.suspend()
        assert kernel_model(sleeper).warmcell.expires_at == timestamp(sleeper.record.asleep_since + 0.1)
        await until(lambda: not sleeper.kernel.folder.exists())
    async with open_fleet() as fleet:
        assert list(fleet.members) == [kept.record.id]


@pytest.mark.parametrize("wish", [{"idle_suspend": 0}, {"idle_suspend": 301}, {"max_lifetime": 61}])
async def test_a_wish_beyond_the_operators_bound_is_refused(open_fleet, wish):
    async with open_fleet(idle_suspend=300, max_lifetime=60) as fleet:
        with pytest.raises(InvalidInput, match=f"`{next(iter(wish))}` must be over 0 and at most"):
            await create(fleet, **wish)


async def test_a_kernels_own_idle_time_is_used(open_fleet):
    async with open_fleet() as fleet:
        slow, quick = await create(fleet), await create(fleet, idle_suspend=0.3)
        await until(lambda: states(slow, quick) == ["running", "suspended"])


@pytest.mark.parametrize("limit", ["max_running", "max_memory_mib"])
async def test_the_longest_idle_makes_room_and_busy_kernels_do_not(
    open_fleet, fake, settings, monkeypatch, limit
):
    monkeypatch.setattr(room, "PATIENCE", 0.2)
    async with open_fleet(**{limit: 2 * (1 if limit == "max_running" else settings.memory_mib)}) as fleet:
        first, second = await create(fleet), await create(fleet)
        await run(second.kernel, "x = 2")
        await run(first.kernel, "1")
        third = await create(fleet)
        assert (states(first, second, third), len(fake.machines)) == (["running", "suspended", "running"], 2)
        await run(first.kernel, "spinning = True")
        await keep_busy(third)
        for action in (second.kernel.resume, second.kernel.restart, lambda: create(fleet)):
            with pytest.raises(Unavailable, match=limit):
                await action()
        crowd = await asyncio.gather(*(create(fleet) for _ in range(4)), return_exceptions=True)
        assert [type(refusal) for refusal in crowd] == [Unavailable] * 4
        await fleet.delete(third)
        assert (await value(second.kernel, "x"), len(fleet.members)) == (2, 2)


async def test_spares_give_way_and_a_dead_one_is_not_handed_out(open_fleet, fake):
    async with open_fleet(pool=2, max_running=2) as fleet:
        await until(lambda: len(fleet.pool) == 2)
        dead = fleet.pool._spares[0]
        await dead.kernel.life.machine.kill()
        await until(lambda: dead.kernel.life.over)
        member = await create(fleet)
        assert member is not dead
        await until(lambda: len(fleet.pool) == 1)
        child = await fleet.fork(member, NewFork())
        assert (states(member, child), len(fleet.pool), len(fake.machines)) == (["running"] * 2, 0, 2)


async def test_an_owners_kernel_quota_is_exact_under_concurrency(open_fleet):
    async with open_fleet(owner_max_kernels=2) as fleet:
        first = await create(fleet)
        racers = [create(fleet), fleet.fork(first, NewFork()), create(fleet), create(fleet, "bob")]
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        assert [getattr(outcome, "limit", None) for outcome in outcomes] == [
            None,
            *["owner_max_kernels"] * 2,
            None,
        ]


@pytest.mark.parametrize("limit", ["owner_max_running", "owner_max_memory_mib", "owner_max_stored_mib"])
async def test_an_owner_makes_room_only_among_their_own(open_fleet, settings, template, limit):
    one = {
        "running": 1,
        "memory_mib": settings.memory_mib,
        "stored_mib": template.backend.most_stored_mib(template.size) + 100,
    }
    async with open_fleet(pool=1, **{limit: one[limit.removeprefix("owner_max_")]}) as fleet:
        bobs = await create(fleet, "bob")
        await until(lambda: len(fleet.pool))
        first, *refused = await asyncio.gather(*(create(fleet) for _ in range(3)), return_exceptions=True)
        assert [(type(error), error.limit) for error in refused] == [(LimitExceeded, limit)] * 2
        second = await create(fleet)
        assert states(bobs, first, second) == ["running", "suspended", "running"]


async def test_stored_bytes_count_snapshots_and_checkpoints(open_fleet, template):
    async with open_fleet(max_stored_mib=template.backend.most_stored_mib(template.size) + 30) as fleet:
        member = await create(fleet)
        member.kernel.life.machine.agent.python.names["noise"] = os.urandom(31 << 20)
        for action in (lambda: create(fleet), lambda: checkpoints.create(member, "a")):
            with pytest.raises(LimitExceeded, match="max_stored_mib"):
                await action()
        await run(member.kernel, "del noise")
        await fleet.delete(member)
        assert await create(fleet)


async def test_checkpoints_are_replaced_deleted_and_bounded(open_fleet, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINTS", 1)
    async with open_fleet() as fleet:
        member = await create(fleet)
        await asyncio.gather(*(checkpoints.create(member, "é 1") for _ in range(2)))
        assert len(list(member.kernel.folder.glob("*/"))) == 1
        for name, refusal in (("../x", InvalidInput), ("second", LimitExceeded)):
            with pytest.raises(refusal):
                await checkpoints.create(member, name)
        await checkpoints.delete(member, "é 1")
        with pytest.raises(NotFound, match="it has none"):
            await checkpoints.roll_back(member, "é 1")
        assert (list(member.kernel.folder.glob("*/")), member.kernel.state) == ([], State.RUNNING)
