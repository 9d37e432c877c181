"""Every clone of a template looks like a new kernel, and is unlike every other."""

import time

from helpers import Peer, run, value
from warmcell.diagnostics.probes import IDENTITY
from warmcell_guest.shared import calls


async def test_the_warm_up_leaves_no_trace(kernel):
    first = await run(
        kernel, "import sys; print(len(In), Out, hasattr(sys, 'last_exc'), 'numpy' in sys.modules)"
    )
    assert (first.execution_count, first.stdout) == (1, "2 {} False True\n")
    assert (await run(kernel, "%who_ls")).text == "['sys']"
    assert (await run(kernel, "%history -g")).stdout.count("warm") == 0
    assert await value(kernel, "import os\nos.getcwd(), os.listdir(), os.listdir('/tmp')") == (
        "/workspace",
        [],
        [],
    )


async def test_clones_differ_in_every_part_of_their_identity(start):
    identities = [await value(await start(), IDENTITY) for _ in range(3)]
    assert set(identities[0]) == {
        *("urandom", "random", "numpy.random", "tempfile", "OpenSSL", "authkey"),
        *("session", "hostname", "machine-id", "boot_id"),
    }
    assert [name for name in identities[0] if len({identity[name] for identity in identities}) < 3] == []


async def test_a_restart_is_a_new_clone(kernel):
    before = await value(kernel, IDENTITY)
    await kernel.restart()
    after = await value(kernel, IDENTITY)
    assert [name for name in before if before[name] == after[name]] == []


async def test_messages_carry_the_clones_own_session(kernel):
    peer = Peer(kernel)
    messages = await peer.answers(await peer.execute("print(1); 2"))
    assert len(messages) == 6
    assert all(kernel.process.messages.session.encode() in message.header for message in messages)


async def test_the_clock_is_right_at_start_and_at_resume(kernel, template):
    async def is_on_time():
        before = time.time()
        return before - 5 < await value(kernel, "import time\ntime.time()") < time.time() + 1

    assert await is_on_time()
    async with kernel.awake() as link:
        await link.call(calls.Wake(now_ns=time.time_ns() - 86_400 * 10**9))  # as after a day asleep
    assert await is_on_time() == (template.backend.name == "gvisor")  # whose clock is the host's
    await kernel.suspend()
    assert await is_on_time()


async def test_a_resume_does_not_reseed(kernel):
    seed = "import random, socket, numpy as np; random.seed(0); np.random.seed(0)"
    draw = "random.random(), np.random.rand(), socket.gethostname()"
    expected = await value(kernel, f"{seed}\n{draw}")
    await run(kernel, seed)
    await kernel.suspend()
    assert await value(kernel, draw) == expected
    assert expected[:2] == (0.8444218515250481, 0.5488135039273248)


async def test_the_environment_reaches_only_its_own_clone(start):
    given, other = await start(env={"KERNEL_SECRET": "é=1 2"}), await start()
    code = "import os\nos.environ.get('KERNEL_SECRET')"
    assert (await value(given, code), await value(other, code)) == ("é=1 2", None)
