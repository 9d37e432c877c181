"""Suspend and resume lose nothing and repeat nothing."""

import asyncio
import signal

import psutil

from helpers import Peer, is_alive, printed, run, until, value
from warmcell.kernel.lifecycle import State
from warmcell_guest.shared.wire import MIB


async def test_variables_and_files_survive_ten_suspends(kernel):
    await run(kernel, "seen = []; log = open('log', 'w')")
    for number in range(10):
        await run(kernel, f"seen.append({number}); log.write('{number}'); log.flush()")
        vmm = psutil.Process(kernel.process.machine.jail.pid)
        await kernel.suspend()
        assert kernel.state is State.SUSPENDED
        assert not is_alive(vmm)
    assert await value(kernel, "seen, open('log').read()") == (list(range(10)), "0123456789")


async def test_only_changed_pages_are_stored_and_the_rest_stay_shared(kernel, template):
    template_bytes = (template.artifact / "memory").stat().st_blocks * 512
    await kernel.suspend()
    assert (before := kernel.suspended_bytes) < template_bytes / 10
    await run(kernel, "import os; noise = os.urandom(8 << 20)")
    for _ in range(2):
        await kernel.suspend()
        assert kernel.suspended_bytes == next(kernel.folder.glob("snapshot*")).stat().st_size
        assert 8 * MIB < kernel.suspended_bytes < before + 8 * MIB + template_bytes / 20
        await kernel.resume()
        assert (kernel.suspended_bytes, list(kernel.folder.glob("snapshot*"))) == (0, [])
    assert 8 * MIB < kernel.process.machine.usage().memory_bytes < template_bytes / 2


async def test_five_suspends_with_output_in_flight(kernel):
    peer, lines = Peer(kernel), 300
    request = await peer.execute(f"for n in range({lines}): print(n, 'x' * 200_000, flush=True)")
    heard = []
    for _ in range(5):
        heard += [await peer.next("stream") for _ in range(3)]
        await kernel.suspend(grace=0)
        assert kernel.process.activity.working  # the cell is frozen, not finished
        await kernel.resume()
    heard += await peer.answers(request)
    assert printed(heard) == "".join(f"{n} {'x' * 200_000}\n" for n in range(lines))


async def test_a_message_that_races_a_suspend_runs_exactly_once(kernel):
    await run(kernel, "runs = []")
    delays = [0, 0.001, 0.005, 0.02, 0.05, 0.15]

    async def after(delay, work):
        await asyncio.sleep(delay)
        await work

    for number, delay in enumerate(delays):
        await asyncio.gather(kernel.suspend(), after(delay, Peer(kernel).execute(f"runs.append({number})")))
        await asyncio.gather(
            Peer(kernel).execute(f"runs.append(-{number})"), after(delay, kernel.suspend(grace=0))
        )
    assert await value(kernel, "runs") == [run for number in range(len(delays)) for run in (number, -number)]


async def test_a_killed_vmm_is_a_dead_kernel_that_restarts_with_its_files(kernel):
    await run(kernel, "import os; open('kept', 'w').write('yes'); os.sync()")
    psutil.Process(kernel.process.machine.jail.pid).send_signal(signal.SIGKILL)
    await until(lambda: kernel.state is State.DEAD)
    assert "VM" in kernel.cause_of_death
    await kernel.restart()
    assert await value(kernel, "open('kept').read(), 'os' in dir()") == ("yes", False)
