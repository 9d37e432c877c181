"""Random steps, several at once, against a model of the lifecycle.

A cell adds its number to a log on disk and to a list in memory. In the model a kernel's log only grows, by
each cell once; its list is the log since its last restart; and a fork starts with a log that its parent had.
"""

import asyncio
import dataclasses
import itertools
import random

from helpers import create, run, until, value, vmms
from warmcell.errors import KernelDead, Unavailable
from warmcell.kernel.execute import execute
from warmcell.kernel.lifecycle import State
from warmcell.models import NewFork

MAX_RUNNING = 3
CELL = "with open('log', 'a') as log: log.write('{0} ')\nglobals().setdefault('held', []).append({0})"
LOOK = "list(map(int, open('log').read().split())), globals().get('held', [])"
STEPS = ["execute"] * 5 + ["suspend", "suspend", "fork", "fork", "interrupt", "restart", "stop"]


@dataclasses.dataclass
class Model:
    log: list
    held: list
    sent: dict = dataclasses.field(default_factory=dict)  # in this round: whether each cell said that it ran
    steps: set = dataclasses.field(default_factory=set)

    def check(self, log, held):
        added = log[len(self.log) :]
        assert log[: len(self.log)] == self.log
        assert len(set(added)) == len(added)
        assert {number for number, ran in self.sent.items() if ran} <= set(added) <= set(self.sent)
        if not self.steps & {"restart", "interrupt"}:
            assert (held, all(self.sent.values())) == (self.held + added, True)
        if "restart" in self.steps:
            assert set(held) <= set(added)


async def test_the_host_agrees_with_the_model(open_manager):
    """On real VMs. More seeds run on the fake backend."""
    await agree_with_the_model(open_manager, 0, lambda: len(vmms()), delays=[0, 0.02, 0.2])


async def agree_with_the_model(open_manager, seed, count_machines, delays):
    choose, numbers, models, forks = random.Random(seed), itertools.count(), {}, {}

    async def take(step, managed, delay):
        await asyncio.sleep(delay)
        model, kernel = models[managed], managed.kernel
        model.steps.add(step)
        try:
            if step == "execute":
                number = next(numbers)
                model.sent[number] = (await execute(kernel, CELL.format(number))).status == "ok"
            elif step == "fork":
                forks[await manager.fork(managed, NewFork())] = managed
            elif step == "stop":
                await manager.remove(managed)
            else:
                await {"suspend": kernel.suspend, "interrupt": kernel.signal, "restart": kernel.restart}[
                    step
                ]()
        except KernelDead:
            assert kernel.state is State.REMOVED
        except Unavailable:
            model.steps.discard(step)
        assert len(manager.admission.reservations) <= MAX_RUNNING

    async with open_manager(max_running=MAX_RUNNING) as manager:
        for _ in range(4):
            while len(manager.kernels) < 2:
                await run((managed := await create(manager)).kernel, "open('log', 'w').close()")
                models[managed] = Model([], [])
            subjects = choose.sample(list(models), 2)
            script = [
                (choose.choice(STEPS), choose.choice(subjects), choose.choice(delays)) for _ in range(7)
            ]
            await asyncio.gather(*itertools.starmap(take, script))

            found = {managed: await value(managed.kernel, LOOK) for managed in list(manager.kernels.values())}
            assert set(found) == {
                *forks,
                *(managed for managed in models if "stop" not in models[managed].steps),
            }
            for managed, (log, held) in found.items():
                if parent := forks.pop(managed, None):
                    assert log[: len(models[parent].log)] == models[parent].log
                    assert parent not in found or found[parent][0][: len(log)] == log
                else:
                    models[managed].check(log, held)
            models = {managed: Model(*state) for managed, state in found.items()}
            await until(
                lambda: (
                    count_machines() == sum(m.kernel.state is State.RUNNING for m in manager.kernels.values())
                )
            )
            assert {path.name for path in manager._store.folder.glob("kernels/*")} == set(manager.kernels)
