"""PostgreSQL: each batch is one call of a function, and grants come by LISTEN and NOTIFY."""

import asyncio
from binascii import crc32
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ...background import spawn
from ...errors import BackendError, BackendUnavailable
from .. import urls
from ..base import Settings, Target
from ..watchdog import Watchdog
from .backend import SqlBackend
from .database import SQL, Batch, Database, Keys, Row, check_format, read

try:
    import asyncpg
    from asyncpg.prepared_stmt import PreparedStatement
except ImportError as error:
    raise BackendError(
        "postgresql:// needs asyncpg: install aiolocks with its extra, aiolocks[postgres] (pip install '.[postgres]')"
    ) from error

LOCKS = 4096  # names share this many advisory locks, which fits the server's lock table at its default size
SCHEMA = read("schema.sql") + "\n" + read("postgres_schema.sql")

_DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_PASSING = ("08", "40", "53300", "55P03", "57")  # SQLSTATEs: connection, rollback, too many clients, timeouts, shutdown
_NEEDS_HANDSHAKE = ("25006", "26000", "42P01", "42883")  # demoted; the statement, a table or the function is gone


def _translate(where: str, cause: Exception) -> BackendError:
    state = getattr(cause, "sqlstate", None) or "08"
    refused = not state.startswith(_PASSING) or "authentication failed" in str(cause) or "no such" in str(cause)
    error = (BackendError if refused else BackendUnavailable)(f"{where}: {str(cause).partition(chr(10))[0]}")
    error.__cause__ = cause
    return error


def _array(items: Iterable[object]) -> str:
    """Of numbers, hexadecimal and tickets' ids, none of which needs quoting."""
    return f"{{{','.join(map(str, items))}}}"


def _arrays(keys: Keys) -> tuple[str, str]:
    if not keys:
        return "{}", "{}"
    return _array([rf"\\x{name.hex()}" for name in keys.values()]), _array(keys)


class Postgres(Database):
    def __init__(self, where: str, connection: "asyncpg.Connection[Any]", settings: Settings) -> None:
        self.on_lost = lambda error: None
        self.on_push = lambda ticket, fence: None
        self._where = where
        self._connection = connection
        self._namespace = settings.namespace.encode()
        self._seed = crc32(self._namespace)
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._turn = asyncio.Lock()
        self._prepared: dict[str, PreparedStatement[Any]] = {}
        self._crowded = False  # the last name asked for had other tickets, so the next may well have
        self.watchdog = Watchdog(self._turn.locked, lambda: self.abort(BackendUnavailable(f"no answer from {where}")))
        connection.add_termination_listener(lambda _: self.abort(BackendUnavailable(f"{where} closed the connection")))

    @classmethod
    async def open(cls, url: str, where: str, settings: Settings, owner: str) -> "Postgres":
        try:
            # Behind a pooler, the next transaction may run where a named statement is unknown.
            connection = await asyncpg.connect(url, statement_cache_size=0)
        except (asyncpg.ClientConfigurationError, ValueError) as cause:
            raise BackendError(f"{where}: invalid connection settings: {cause}") from None
        except _DRIVER_ERRORS as cause:
            raise _translate(where, cause) from cause
        database = cls(where, connection, settings)
        try:
            await database._greet(owner)
        except BaseException as cause:
            database.abort()
            if isinstance(cause, _DRIVER_ERRORS):
                raise _translate(where, cause) from cause
            raise
        return database

    async def _greet(self, owner: str) -> None:
        connection = self._connection
        [(process, standby, has_tables)] = await connection.fetch(SQL["postgres_hello"])
        if standby:
            raise BackendUnavailable(f"{self._where} is a read-only standby; locks need the primary")
        self.polls = process != connection.get_server_pid()  # a pooler makes up the id that it gives us
        if not has_tables:
            try:
                with suppress(asyncpg.DuplicateTableError):  # another process was first
                    await connection.execute(f"SELECT pg_advisory_xact_lock(1634299756, -1); {SCHEMA}")
            except asyncpg.InsufficientPrivilegeError as cause:
                raise BackendError(
                    f"{self._where}: no permission to create the tables ({cause.args[0]});"
                    " have the DDL in docs/deployments.md run"
                ) from cause
        check_format(self._where, await connection.fetchval(SQL["version"]))
        if not self.polls:
            await connection.execute("SELECT aiolocks_tune($1, false)", self._lease)
            await connection.add_listener(f"aiolocks_{owner}", self._notified)
            for each in ("postgres_step", "postgres_put_alone", "postgres_drop_alone"):
                self._prepared[each] = await connection.prepare(SQL[each], name=f"aiolocks_{owner}_{each}")

    def _notified(self, connection: object, process: int, channel: str, payload: object) -> None:
        ticket, _, fence = str(payload).partition(" ")
        self.on_push(ticket, int(fence))

    async def _run(self, statement: str, *values: object) -> Sequence[Row]:
        async with self._turn:
            self.watchdog.start()
            try:
                if prepared := self._prepared.get(statement):
                    return await prepared.fetch(*values)
                return await self._connection.fetch(SQL[statement], *values)
            except asyncio.CancelledError:
                self.abort(BackendUnavailable(f"a statement on {self._where} was cancelled"))
                raise
            except (*_DRIVER_ERRORS, OSError) as cause:
                error = _translate(self._where, cause)
                if getattr(cause, "sqlstate", "26000") in _NEEDS_HANDSHAKE or self._connection.is_closed():
                    self.abort(error := BackendUnavailable(str(error)))
                raise (self.error or error).about(None) from cause

    async def _run_to_the_end(self, statement: str, *values: object) -> Sequence[Row]:
        """A caller that gives up must not cost the connection."""
        running = spawn(self._run(statement, *values), "question")
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(running)

    async def step(self, batch: Batch) -> Sequence[Row]:
        drop, keep, put = batch.drop, batch.keep, batch.put
        alone = len(drop) + len(put) == 1 and not keep and batch.owner and not batch.in_doubt
        if alone and not self.polls and not self._crowded:
            [(ticket, name)] = (drop or put).items()
            key = self._lock_of(name), self._namespace, name, ticket
            if put:
                rest = batch.limits[0], self._lease, self._label, batch.owner, batch.generation
                [(fence,)] = await self._run("postgres_put_alone", *key, *rest)
            else:
                [(fence,)] = await self._run("postgres_drop_alone", *key)
            if fence is not None:
                return [(ticket, fence, True, None, None)]
        rows = await self._run(
            "postgres_step", self._namespace, batch.owner, batch.generation, batch.in_doubt, self._label, self._lease,
            _array(sorted(set(map(self._lock_of, (drop | keep | put).values())))),
            *_arrays(drop), *_arrays(keep), *_arrays(put), _array(batch.limits), len(set(put.values())) == len(put),
        )  # fmt: skip
        if put and rows:
            self._crowded = rows[-1][4] is not None
        return rows

    def _lock_of(self, name: bytes) -> int:
        return crc32(name, self._seed) % LOCKS

    async def fetch(self, statement: str, *values: object) -> Sequence[Row]:
        return await self._run_to_the_end(statement, *values)

    async def granted(self, keys: Keys) -> Sequence[Row]:
        return await self._run("postgres_granted", self._namespace, *_arrays(keys))

    async def changed(self, quiet: float) -> None:
        # The pause grows slowly, since one waiter's lateness lengthens the pauses of all those behind it.
        await asyncio.sleep(min(0.002 + quiet / 32, 0.1))

    async def sweep(self) -> None:
        await self._run_to_the_end("postgres_sweep")

    def abort(self, error: BackendError | None = None) -> None:
        if self.error is None:
            self.error = error = error or BackendUnavailable(f"{self._where}: closed")
            self.watchdog.stop()
            self._connection.terminate()
            self.on_lost(error)

    def fileno(self) -> int:
        # asyncpg has no public way to its socket, which a forked child must be kept from.
        return int(self._connection._transport.get_extra_info("socket").fileno())  # type: ignore[attr-defined]


def parse(url: str, namespace: str) -> Target:
    where = urls.parse(url, 5432).where
    url = url.replace("@", "%40", max(0, urlsplit(url).netloc.count("@") - 1))  # asyncpg ends a password at its first @
    return Target(where, partial(SqlBackend, where, partial(Postgres.open, url, where)))
