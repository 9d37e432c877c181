"""What the host checks and bounds in an install, and in a guest's request for one. The resolver is a mock."""

import asyncio
import errno
import json
import logging

import pytest

from helpers import create, until
from warmcell import errors
from warmcell.image import wheels
from warmcell.kernel import packages
from warmcell.manager import pip_requests
from warmcell.models import NewFork
from warmcell_guest.shared.gvisor_abi import HOST_DISK_FULL
from warmcell_guest.shared.wire import MIB

NOT_BY_NAME = [
    *("", "-e.", "--index-url=http://localhost", "-r/etc/passwd", ".", "../x", "/etc", "~", "a b", "a\n-e ."),
    *(
        "a@file:///etc",
        "a @ http://localhost/a.whl",
        "git+http://localhost/a",
        "a.whl",
        "a.TAR.GZ",
        "a.zip[x]",
    ),
    *("a==1.whl", "a===1", "a==/etc", "a; os_name == 'posix'", "a[../b]", "${HOME}", "ä", "a" * 201),
]


class Resolver:
    def __init__(self):
        self.calls = []
        self.is_free = asyncio.Event()
        self.is_free.set()
        self.error, self.size = None, 0

    async def __call__(self, wanted, target, *, image, present):
        self.calls.append((wanted, present))
        await self.is_free.wait()
        if self.error:
            raise self.error
        (target / "fig-1.dist-info").mkdir(parents=True)
        (target / "fig.py").write_bytes(bytes(self.size))
        return {"fig": "1"}


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(wheels, "install", resolver := Resolver())
    return resolver


@pytest.fixture
async def host(open_manager):
    async with open_manager(pip_allow=("fig_tree",), disk_mib=16, given=frozenset(["disk_mib"])) as opened:
        yield opened


@pytest.fixture
async def kernel(host):
    return (await create(host)).kernel


def agent_of(kernel):
    return kernel.process.machine.agent


def begin(kernel, request):
    """Open a stream as a guest that has been taken over could."""
    stream = agent_of(kernel).link.streams.open(json.dumps(request).encode())
    kernel.process.machine.changes.notify()
    return stream


def by_name(*wanted):
    return {"call": "pip_install", "args": {"packages": wanted}}


async def ask(kernel, request):
    stream = begin(kernel, request)
    await until(lambda: stream.reset)
    answer = json.loads(stream.read()) if stream.readable else {"ok": False, "text": stream.reset.reason}
    stream.close()
    return answer["ok"], answer["text"]


async def test_only_names_extras_and_versions_reach_the_resolver(kernel, resolver):
    for wanted in ([], ["a"] * 65, *(["fig", one] for one in NOT_BY_NAME)):
        with pytest.raises(errors.InvalidInput, match=r"not a package's name|from 1 to 64"):
            await packages.install(kernel, wanted)
    agent_of(kernel).packages = {"Fig": "0.9", "../x": "1", "y": "1\n-e ."}
    installation = await packages.install(kernel, [" Fig.Tree [a, B_c] >=1.0, !=2.* "])
    assert resolver.calls == [(["fig-tree[a,b-c]>=1.0,!=2.*"], {"fig": "0.9"})]
    assert (installation.installed, installation.replaced) == ({"fig": "1"}, {"fig": "0.9"})


async def test_what_does_not_fit_or_comes_too_late_is_refused(fake, kernel, resolver, monkeypatch):
    fake.fail("install_packages", OSError(errno.ENOSPC, "No space"), OSError(errno.ENOSPC, HOST_DISK_FULL))
    for kind, message in ((errors.LimitExceeded, "disk_mib"), (errors.Unavailable, "host's disk is full")):
        with pytest.raises(kind, match=message):
            await packages.install(kernel, ["fig"])
    resolver.size = 9 * MIB
    with pytest.raises(errors.LimitExceeded, match="need 19 MiB"):
        await packages.install(kernel, ["fig"])
    resolver.is_free.clear()
    monkeypatch.setattr(packages, "FETCH_TIMEOUT", 0)
    with pytest.raises(errors.TimedOut, match="try again"):
        await packages.install(kernel, ["fig"])
    assert (agent_of(kernel).packages, agent_of(kernel)._open) == ({}, {})


async def test_an_install_outlasts_a_suspend_but_not_a_restart(kernel, resolver):
    async def across(step):
        resolver.is_free.clear()
        resolver.calls.clear()
        installing = asyncio.create_task(packages.install(kernel, ["fig"]))
        await until(lambda: resolver.calls)
        await step()
        resolver.is_free.set()
        return await installing

    assert (await across(kernel.suspend)).installed == {"fig": "1"}
    with pytest.raises(errors.KernelDead, match="install again"):
        await across(kernel.restart)


async def test_an_old_agent_asks_for_a_restart(fake, host, resolver):
    fake.has_old_agent = True
    with pytest.raises(errors.Unsupported, match="restart this kernel to use it"):
        await packages.install((await create(host)).kernel, ["fig"])
    assert resolver.calls == []


async def test_a_guest_gets_only_what_is_allowed_and_all_is_logged(
    host, kernel, resolver, caplog, monkeypatch
):
    monkeypatch.setattr(pip_requests, "PERIOD", 0)
    caplog.set_level(logging.INFO)
    malformed = [[], {"call": "other", "args": {"packages": ["fig-tree"]}}, by_name(1), by_name()]
    malformed.append({"call": "pip_install", "args": {"packages": ["fig-tree"], "index": "x"}})
    for request in (*malformed, *(by_name("fig-tree", one) for one in NOT_BY_NAME)):
        assert (await ask(kernel, request))[0] is False
    assert caplog.text.count("what is not a package's name: refused") == len(malformed + NOT_BY_NAME)
    is_ok, text = await ask(kernel, by_name("fig-tree", "secret>1"))
    assert (is_ok, text.splitlines()[-1]) == (False, f"    warmcell install {kernel.id} fig-tree 'secret>1'")
    assert resolver.calls == []
    child = await host.fork(host.kernels[kernel.id], NewFork())
    assert await ask(child.kernel, by_name("Fig.Tree")) == (True, "Successfully installed fig-1")
    assert f"kernel {child.kernel.id} asked for fig-tree: installed" in caplog.text


async def test_a_guest_is_told_nothing_of_the_hosts_index_or_folders(kernel, resolver):
    resolver.error = errors.BuildError("cannot fetch `https://ada:pw@index.test/fig/` into /home/ada/cache")
    assert await ask(kernel, by_name("fig-tree")) == (False, "cannot fetch `...` into ...")


async def test_a_guest_that_asks_too_often_is_refused(kernel, resolver, monkeypatch):
    monkeypatch.setattr(pip_requests, "PERIOD", 1e6)
    await asyncio.gather(*(ask(kernel, by_name("no")) for _ in range(pip_requests.MAX_REQUESTS)))
    assert "30 times" in (await ask(kernel, by_name("fig-tree")))[1]
    assert resolver.calls == []


async def test_a_suspend_calls_off_a_guests_request(kernel, resolver):
    resolver.is_free.clear()
    begin(kernel, by_name("fig-tree"))
    await until(lambda: resolver.calls)
    await kernel.suspend()
    await until(lambda: not kernel.has_work)
    assert kernel.state == "suspended"
