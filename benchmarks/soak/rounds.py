"""The rounds of a soak: start the gateway, compare it with the model, send traffic, and stop it."""

import asyncio
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from report import Row
from servers import TOKEN
from soak.gateway import TIMEOUT, Gateway
from soak.journal import Journal
from soak.model import Kernel, Model, State
from soak.operations import Operations
from soak.traffic import WEIGHTS, Traffic

# How a round ends. A kill would hide a request that hangs, so some rounds wait for every answer.
_IN_A_REQUEST = "SIGKILL in a request"
_AT_REST = "SIGKILL after the last answer"
_WHILE_STARTING = "SIGKILL while starting"
_WHILE_STOPPING = "SIGKILL after SIGTERM"
_GRACEFUL = "SIGTERM"
_ENDINGS = {_IN_A_REQUEST: 75, _AT_REST: 8, _WHILE_STARTING: 4, _WHILE_STOPPING: 4, _GRACEFUL: 9}

_MOST_REQUESTS = 9  # in a round
_SHARE_OF_HASTY_STARTS = 0.2  # which do not wait for the last gateway's VMMs to go


def measure(flags: list[str], kills: int, seed: int, log: Path) -> Iterator[Row]:
    """The seed drives every choice, but timing orders them, so no two runs are quite the same."""
    journal = Journal()

    async def run(state_dir: Path) -> None:
        headers = {"Authorization": f"token {TOKEN}"}
        async with httpx.AsyncClient(headers=headers, timeout=TIMEOUT, trust_env=False) as http:
            await Soak(Gateway(flags, state_dir, log), http, random.Random(seed), journal).run(kills)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder)))
    yield from journal.rows(WEIGHTS, seed)


class _CannotGoOn(Exception):
    pass


class Soak:
    def __init__(
        self, gateway: Gateway, http: httpx.AsyncClient, chance: random.Random, journal: Journal
    ) -> None:
        self._gateway, self._http, self._chance, self._journal = gateway, http, chance, journal
        self._model = Model()
        self._operations = Operations(http, self._model, chance, journal)
        self._traffic = Traffic(self._operations, self._model, chance, journal)
        self._start_seconds = 0.0
        self._strays: set[Path] = set()

    async def run(self, kills: int) -> None:
        try:
            while self._journal.kills < kills:
                await self._round(*self._chance.choices(list(_ENDINGS), list(_ENDINGS.values())))
            await self._start()
            await self._traffic.check_and_delete_all()
            await self._stop(signal.SIGTERM)
            self._check_folders()
        except _CannotGoOn as error:
            self._journal.violation(f"{error}\n{self._gateway.new_log()}")
        finally:
            await self._gateway.stop(signal.SIGKILL)
            await self._check_for_survivors()

    async def _round(self, ending: str) -> None:
        if ending == _WHILE_STARTING:
            await self._gateway.launch()
            await asyncio.sleep(self._start_seconds * self._chance.uniform(0.7, 1))  # past Python's imports
            await self._stop(signal.SIGKILL)
        else:
            await self._start()
            await self._send_traffic_until(ending)
        self._journal.stops[ending] += 1
        if self._chance.random() > _SHARE_OF_HASTY_STARTS:
            await self._check_for_survivors()

    async def _send_traffic_until(self, ending: str) -> None:
        await self._traffic.send(self._chance.randint(1, _MOST_REQUESTS))
        if ending == _AT_REST:
            await self._traffic.wait()
        self._operations.gateway_is_stopping = True
        if ending == _WHILE_STOPPING:
            self._gateway.send(signal.SIGTERM)
            await asyncio.sleep(self._chance.uniform(0, 0.3))
        await self._stop(signal.SIGTERM if ending == _GRACEFUL else signal.SIGKILL)

    async def _start(self) -> None:
        began = time.monotonic()
        await self._gateway.launch()
        if not (url := await self._gateway.url()):
            raise _CannotGoOn("the gateway did not start")
        self._start_seconds = time.monotonic() - began
        self._http.base_url, self._operations.gateway_is_stopping = httpx.URL(url), False
        await self._reconcile()
        self._check_folders()

    async def _stop(self, number: signal.Signals) -> None:
        killed = number == signal.SIGKILL
        if killed:
            self._journal.kills += 1
            self._journal.in_flight_at_kills.update(self._traffic.in_flight)
        code = await self._gateway.stop(number)
        await self._traffic.wait()  # an answer that was sent just before the end counts
        for kernel in self._model.kernels.values():
            kernel.may_lose_memory |= killed and not kernel.suspended
            self._journal.note(kernel, f"-- {number.name}")
        log = self._gateway.new_log()
        if code not in (0, -signal.SIGKILL) or (code and not killed):
            self._journal.violation(f"after {number.name}, the gateway ended with {code}:\n{log}")
        elif "Traceback" in log:
            self._journal.violation(f"the gateway logged a traceback:\n{log}")

    async def _reconcile(self) -> None:
        """Compare what a new gateway lists with the model. This wakes no kernel: the traffic will."""
        kernels, unborn = self._model.kernels, self._model.unborn
        listed = {model["id"]: model["warmcell"] for model in await self._get("/api/kernels")}
        for id in kernels.keys() - listed.keys():
            if not (kernel := kernels.pop(id)).may_be_deleted:
                self._journal.violation("it is gone", kernel)
        for position, id in enumerate(sorted(listed.keys() - kernels.keys())):
            if position < len(unborn) and id not in self._model.deleted:
                kernels[id] = Kernel(id, set().union(*unborn), may_lose_memory=True)
                self._journal.note(kernels[id], "came of a create or a fork that was not answered")
            else:
                kernels[id] = Kernel(id, {State()}, broken=True)
                self._journal.violation("it was deleted, or never asked for, and is there", kernels[id])
        unborn.clear()

        for kernel in kernels.values():
            lost = listed[kernel.id]["memory_lost"]
            checkpoints = {
                checkpoint["name"] for checkpoint in await self._get(f"{kernel.route}/checkpoints")
            }
            self._journal.memories["lost" if lost else "kept"] += 1
            self._journal.note(kernel, f"-- listed {'with memory_lost' if lost else 'with its memory'}")
            for fault in kernel.reconcile(lost, checkpoints):
                self._journal.violation(fault, kernel)

    async def _get(self, route: str) -> Any:
        try:
            return (await self._http.get(route)).raise_for_status().json()
        except httpx.HTTPError as error:
            raise _CannotGoOn(f"GET {route} failed: {error!r}") from error

    def _check_folders(self) -> None:
        counts = {id: len(kernel.checkpoints) for id, kernel in self._model.kernels.items()}
        for folder in self._gateway.stray_folders(counts) - self._strays:
            self._strays.add(folder)
            held = sorted(path.name for path in folder.iterdir())
            self._journal.violation(f"a folder is leaked, at or in {folder}, which holds {held}")

    async def _check_for_survivors(self) -> None:
        for process in await self._gateway.survivors():
            self._journal.violation(f"a process outlived its gateway: {process}")
