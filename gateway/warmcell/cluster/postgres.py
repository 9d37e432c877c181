"""A cluster's database. Whatever keeps it from answering is Unavailable."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

import psycopg
from psycopg import conninfo
from psycopg_pool import ConnectionPool, PoolTimeout

from warmcell._util import aio
from warmcell.cluster import threads
from warmcell.errors import Conflict, HostError, InvalidInput, Unavailable
from warmcell.storage import schema
from warmcell.storage.database import Sql
from warmcell.storage.schema import Run

T = TypeVar("T")

NOW = "date_part('epoch', clock_timestamp())"  # the one clock that all workers go by
TIMEOUT = 5  # seconds, for a connection
STATEMENT_TIMEOUT = 10

_POLL_INTERVAL, _SILENCE = 0.5, 120

log = logging.getLogger(__name__)

logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # its callers say what an outage has stopped


class Postgres(Sql):
    is_remote = True

    def __init__(self, url: str, connections: int = 8) -> None:
        try:
            defaults = {"connect_timeout": TIMEOUT, "tcp_user_timeout": 1000 * TIMEOUT}
            self._options: dict[str, Any] = {**defaults, **conninfo.conninfo_to_dict(url), "autocommit": True}
        except psycopg.Error:  # its message may quote the password
            raise InvalidInput(
                "`database_url` is malformed; percent-encode any @ / ? or % in its password"
            ) from None
        self._pool = ConnectionPool(
            kwargs=self._options,
            min_size=0,
            max_size=connections,
            timeout=TIMEOUT,
            reconnect_timeout=1,  # or after an outage it would wait for minutes to try again
            configure=_configure,
            open=True,
        )

    def close(self) -> None:
        self._pool.close()

    def migrate(self) -> None:
        with self._connect() as connection, self._translating(), connection.transaction():
            run = _runner(connection)
            lock(run, "migrations")
            schema.migrate(run, '"C"')

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._translating(), self._pool.connection() as connection:
            return _runner(connection)(statement, *values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Run]:
        with self._translating(), self._pool.connection() as connection, connection.transaction():
            yield _runner(connection)

    async def ask(self, question: Callable[..., T], *arguments: object) -> T:
        return await ask(question, *arguments)

    @contextlib.asynccontextmanager
    async def turn(self, name: str, on_wait: Callable[[], None]) -> AsyncIterator[None]:
        """A lock for long work. It is lost if this process ends, or is silent for long."""

        async def show_life() -> None:
            await asyncio.sleep(_SILENCE / 4)
            await ask(run, "SELECT")

        with await ask(self._connect) as connection:
            run, waited = self._translating()(_runner(connection)), False
            await ask(run, "SELECT set_config('idle_session_timeout', ?, false)", f"{_SILENCE}s")
            while await ask(run, "SELECT pg_try_advisory_lock(hashtextextended(?, 0))", name) != [(True,)]:
                if not waited:
                    on_wait()
                waited = True
                await asyncio.sleep(_POLL_INTERVAL)
            keeper = aio.repeat(show_life, "keep a turn to build")
            try:
                yield
            finally:
                keeper.cancel()

    def _connect(self) -> psycopg.Connection[Any]:
        try:
            return psycopg.connect(**self._options)
        except psycopg.Error as error:
            raise Unavailable(f"cannot use the database ({_cause(error)}); check `database_url`") from error

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.UniqueViolation as error:
            raise Conflict("that name is taken; choose another, or free it first") from error
        except psycopg.errors.ForeignKeyViolation as error:
            raise Unavailable("something that this needs was removed meanwhile; try again") from error
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            if not isinstance(
                error, PoolTimeout | psycopg.errors.QueryCanceled | psycopg.errors.DeadlockDetected
            ):
                self._pool.drain()  # if it has restarted, all of them are dead
            raise _outage(_cause(error)) from error
        except psycopg.Error as error:
            raise HostError(f"the database refused a statement: {_cause(error)}") from error


async def ask(question: Callable[..., T], *arguments: object, on: Executor = threads.for_database) -> T:
    """Call something that blocks on the database. If this gives up, that may still take effect."""
    try:
        async with asyncio.timeout(TIMEOUT + STATEMENT_TIMEOUT):
            return await asyncio.wrap_future(on.submit(question, *arguments))
    except TimeoutError:
        raise _outage("it is silent") from None


def lock(run: Run, name: str) -> None:
    """Wait for a lock, which lasts as long as the transaction."""
    run("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", name)


def _configure(connection: psycopg.Connection[Any]) -> None:
    # The second frees the locks of a worker that is frozen.
    for name in ("statement_timeout", "idle_in_transaction_session_timeout"):
        connection.execute("SELECT set_config(%s, %s, false)", (name, f"{STATEMENT_TIMEOUT}s"))


def _runner(connection: psycopg.Connection[Any]) -> Run:
    def run(statement: str, *values: object) -> list[Any]:
        # PostgreSQL's text cannot hold NUL. Nothing that we store has one, so a query with one finds nothing.
        values = tuple(one.replace("\0", "\1") if isinstance(one, str) else one for one in values)
        cursor = connection.execute(statement.replace("?", "%s").encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    return run


def _cause(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0]


def _outage(cause: str) -> Unavailable:
    log.warning("the database is out of reach: %s", cause)  # even a caller with no token gets the error
    return Unavailable("the cluster's database is out of reach; try again", "database")
