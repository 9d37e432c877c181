"""Connections between workers. In a greeting, both ends first show that they have the host key.

    GET /.warmcell/greeting   Warmcell-Hop: NONCE
    204                       Warmcell-Hop: CHALLENGE PROOF...

Every later request on it has `Warmcell-Hop: PASS ADDRESS SCHEME`, with those of the client that it is for.
Proof and pass are HMACs that name the worker which answers, so neither is of use on another connection.
"""

import asyncio
import collections
import contextlib
import functools
import hmac
import logging
import math
import secrets
import ssl
import time
import urllib.parse
import weakref
from collections.abc import Container

from tornado import httputil
from tornado.iostream import IOStream
from tornado.tcpclient import TCPClient

from warmcell.errors import Forbidden, Unavailable
from warmcell.protocol.workers import WorkerModel
from warmcell.settings import Settings
from warmcell.storage import hostkey

log = logging.getLogger(__name__)

HEADER = "Warmcell-Hop"
GREETING, EVICT = "/.warmcell/greeting", "/.warmcell/evict/"
CONNECT_TIMEOUT = 3.0

_MAX_HEAD = 128 * 1024
_MAX_IDLE, _MAX_IDLE_TIME = 32, 30.0  # connections to one worker, and seconds
_EVICTION_TIMEOUT = 30.0
_SUSPICION = 10.0  # seconds


class Connection:
    def __init__(self, worker: str, stream: IOStream) -> None:
        self.worker = worker
        self.stream = stream
        self.used_at = time.monotonic()
        self.password = ""

    async def send_head(self, method: str, target: str, headers: httputil.HTTPHeaders) -> None:
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.get_all()), "", ""]
        await self.stream.write("\r\n".join(lines).encode("latin-1"))

    async def read_head(self) -> tuple[httputil.ResponseStartLine, httputil.HTTPHeaders]:
        line, _, rest = (
            (await self.stream.read_until(b"\r\n\r\n", _MAX_HEAD)).decode("latin-1").partition("\r\n")
        )
        try:
            return httputil.parse_response_start_line(line), httputil.HTTPHeaders.parse(rest)
        except httputil.HTTPInputError:
            raise ConnectionAbortedError("its answer is not HTTP") from None


class Peers:
    def __init__(self, settings: Settings, id: str) -> None:
        self._id = id
        self._keys = hostkey.derive_all(settings.home, b"hop 1")
        self._certificate = settings.tls_cert
        self._idle: dict[str, list[Connection]] = collections.defaultdict(list)
        self._failed_at: dict[str, float] = {}
        self._open: weakref.WeakKeyDictionary[IOStream, str] = weakref.WeakKeyDictionary()  # and to whom
        self._passwords: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()

    # As the one who asks

    async def connect(self, worker: WorkerModel) -> Connection:
        """Close it, or `keep` it."""
        while self._idle[worker.id]:
            if not (connection := self._idle[worker.id].pop()).stream.closed():
                return connection
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                return await self._dial(worker)
        except OSError as error:
            cause = getattr(error, "real_error", None) or str(error) or "it is silent"
            self._failed_at[worker.id] = time.monotonic()
            log.warning("worker %s at %s is out of reach: %s", worker.id, worker.url, cause)
            raise Unavailable(f"worker {worker.id} is out of reach; try again", "worker") from None

    def seems_lost(self, worker: str) -> bool:
        """Whether a connection to it has failed lately, though its lease may not be over yet."""
        return time.monotonic() - self._failed_at.get(worker, -math.inf) < _SUSPICION

    def keep(self, connection: Connection) -> None:
        """For the next request. Its last one must be over, both ways."""
        connection.used_at = time.monotonic()
        self._idle[connection.worker].append(connection)
        if len(self._idle[connection.worker]) > _MAX_IDLE:
            self._idle[connection.worker].pop(0).stream.close()

    async def evict(self, worker: WorkerModel, kernel: str) -> bool:
        """Ask that worker to suspend a kernel if it is idle, and say whether it has."""
        with (
            contextlib.suppress(Unavailable, OSError),
            contextlib.closing((connection := await self.connect(worker)).stream),
        ):
            async with asyncio.timeout(_EVICTION_TIMEOUT):
                headers = {"Host": "worker", HEADER: f"{connection.password} - -"}
                await connection.send_head("GET", EVICT + kernel, httputil.HTTPHeaders(headers))
                return (await connection.read_head())[0].code == 204
        return False

    def tidy(self, live: Container[str]) -> None:
        """Close old connections, and those to workers that have lost their leases and may be frozen."""
        for worker, idle in list(self._idle.items()):
            while idle and time.monotonic() - idle[0].used_at > _MAX_IDLE_TIME:
                idle.pop(0).stream.close()
            if not idle:
                del self._idle[worker]
        self._failed_at = {worker: at for worker, at in self._failed_at.items() if worker in live}
        for stream, worker in list(self._open.items()):
            if worker not in live:
                stream.close()

    # As the one who answers

    def greet(self, connection: object, nonce: str) -> str:
        challenge = secrets.token_hex(16)
        self._passwords[connection] = self._macs("pass", self._id, challenge)
        return " ".join([challenge, *self._macs("proof", self._id, challenge, nonce)])

    def client_of(self, connection: object, header: str) -> tuple[str, str]:
        """The address and the scheme that another worker vouches for."""
        password, *client = header.split(" ")
        known = self._passwords.get(connection, [])
        if len(client) != 2 or not any(hmac.compare_digest(password.encode(), one.encode()) for one in known):
            raise Forbidden(f"only this cluster's workers may send {HEADER}")
        return client[0], client[1]

    async def _dial(self, worker: WorkerModel) -> Connection:
        url = urllib.parse.urlsplit(worker.url)
        tls = self._tls if url.scheme == "https" else None
        stream = await TCPClient().connect(
            url.hostname or "", url.port or (443 if tls else 80), ssl_options=tls, timeout=CONNECT_TIMEOUT
        )
        with contextlib.ExitStack() as unless_greeted:
            unless_greeted.callback(stream.close)
            stream.set_nodelay(True)
            stream.set_close_callback(lambda: None)  # so that it notices an end while it is idle
            connection, nonce = Connection(worker.id, stream), secrets.token_hex(16)
            await connection.send_head(
                "GET", GREETING, httputil.HTTPHeaders({"Host": "worker", HEADER: nonce})
            )
            challenge, *proofs = (await connection.read_head())[1].get(HEADER, "").split(" ")
            ours = zip(
                self._macs("proof", worker.id, challenge, nonce),
                self._macs("pass", worker.id, challenge),
                strict=True,
            )
            connection.password = next((password for proof, password in ours if proof in proofs), "")
            if not connection.password:
                raise ConnectionRefusedError("what answers there is not that worker, or has another host key")
            unless_greeted.pop_all()
        self._open[stream] = worker.id
        return connection

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self._certificate:  # the workers may share one that no authority has signed
            context.load_verify_locations(self._certificate)
        return context

    def _macs(self, *parts: str) -> list[str]:
        return [hmac.digest(key, " ".join(parts).encode(), "sha256").hex() for key in self._keys]
