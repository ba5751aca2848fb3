"""PostgreSQL: each batch is one call of a function, and grants come by LISTEN and NOTIFY."""

import asyncio
from binascii import crc32
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ... import timing
from ...core.protocol import Backend, Settings, Target
from ...errors import BackendError, BackendUnavailable
from .. import urls
from .backend import SqlBackend
from .database import SQL, Change, Database, Done, Keys, Row, check_format, read
from .pgwire import Failure, PgWire

try:
    import asyncpg
except ImportError as error:
    raise BackendError(
        "postgresql:// needs asyncpg: install aiolocks with its extra, aiolocks[postgres] (pip install '.[postgres]')"
    ) from error

LOCKS = 4096  # names share this many advisory locks, which fits the server's lock table at its default size
SCHEMA = read("schema.sql") + "\n" + read("postgres_schema.sql")

_PASSING = ("08", "40", "53300", "55P03", "57")  # SQLSTATEs: connection, rollback, too many clients, timeouts, shutdown
_NEEDS_HANDSHAKE = ("25006", "26000", "42P01", "42883")  # demoted; the statement, a table or the function is gone


def _translate(where: str, state: str, message: str) -> BackendError:
    refused = not state.startswith(_PASSING) or "authentication failed" in message or "no such" in message
    return (BackendError if refused else BackendUnavailable)(f"{where}: {message.partition(chr(10))[0]}")


def _array(items: Iterable[object]) -> str:
    """Of numbers, hexadecimal and tickets' ids, none of which needs quoting."""
    return f"{{{','.join(map(str, items))}}}"


def _arrays(keys: Keys) -> tuple[str, str]:
    if not keys:
        return "{}", "{}"
    return _array([rf"\\x{name.hex()}" for name in keys.values()]), _array(keys)


class Postgres(PgWire, Database):
    def __init__(self, where: str, connection: Any, settings: Settings) -> None:
        super().__init__(where)
        self.polls = True
        self._opener = connection
        self._owner = settings.owner
        self._namespace = settings.namespace.encode()
        self._seed = crc32(self._namespace)
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._crowded = False  # the last name asked for had other tickets, so the next may well have
        self.connection_made(connection._transport)  # asyncpg has no public way to it
        self._transport.set_protocol(self)

    @classmethod
    async def connect(cls, url: str, where: str, settings: Settings) -> "Postgres":
        try:
            connection = await asyncpg.connect(url)
        except (asyncpg.ClientConfigurationError, ValueError) as cause:
            raise BackendError(f"{where}: invalid connection settings: {cause}") from None
        except OSError:
            raise
        except Exception as cause:  # asyncpg may raise anything of what answers at a wrong address
            raise _translate(where, getattr(cause, "sqlstate", None) or "08", str(cause)) from cause
        database = cls(where, connection, settings)
        with database.handshake():
            await database._greet()
        return database

    async def _greet(self) -> None:
        [(process, standby, has_tables)] = await self.ask(self.fetch, "postgres_hello", ())
        if standby:
            raise BackendUnavailable(f"{self.where} is a read-only standby; locks need the primary")
        if not has_tables:
            made = await self.reply_to(partial(self.script, f"SELECT pg_advisory_xact_lock(1634299756, -1); {SCHEMA}"))
            if isinstance(made, dict) and made["C"] == "42501":
                raise BackendError(
                    f"{self.where}: no permission to create the tables ({made['M']});"
                    " have the DDL in docs/deployments.md run"
                )
            if isinstance(made, dict) and made["C"] != "42P07":  # else another process was first
                raise _translate(self.where, made["C"], made["M"])
        check_format(self.where, (await self.ask(self.fetch, "version", ()))[0][0])
        if process == self._opener.get_server_pid():  # a pooler makes up the id that it gives us
            listen = f'SELECT aiolocks_tune({self._lease}, false); LISTEN "aiolocks_{self._owner}"'
            await self.ask(lambda done: self.script(listen, partial(self._replied, done)))
            self.polls = False

    def fetch(self, statement: str, values: Sequence[object], done: Done) -> None:
        # Behind a pooler, the next transaction may run where a named statement is unknown.
        self.run(SQL[statement], values, partial(self._replied, done), b"" if self.polls else statement.encode())

    def _replied(self, done: Done, reply: list[Row] | Failure) -> None:
        if isinstance(reply, list):
            return done(reply)
        error = _translate(self.where, reply["C"], reply["M"])
        if reply["C"] in _NEEDS_HANDSHAKE:
            return self.abort(BackendUnavailable(str(error)))
        done(error)

    def step(self, change: Change, done: Done) -> None:
        drop, keep, put = change.drop, change.keep, change.put
        alone = len(drop) + len(put) == 1 and not keep and change.owner and not change.in_doubt
        if alone and not (self.polls or self._crowded or change.hurried):
            [(ticket, name)] = (drop or put).items()
            values: tuple[object, ...] = self._lock_of(name), self._namespace, name, ticket
            if put:
                values += change.limits[0], self._lease, self._label, change.owner, change.epoch
            statement = "postgres_put_alone" if put else "postgres_drop_alone"
            return self.fetch(statement, values, partial(self._stepped_alone, ticket, done))
        values = (
            self._namespace, change.owner, change.epoch, change.in_doubt, self._label, self._lease,
            _array(sorted(set(map(self._lock_of, (drop | keep | put).values())))),
            *_arrays(drop), *_arrays(keep), *_arrays(put), _array(change.limits), len(set(put.values())) == len(put),
        )  # fmt: skip
        self.fetch("postgres_step", values, partial(self._placed, done) if put else done)

    def _stepped_alone(self, ticket: str, done: Done, rows: Any) -> None:
        if isinstance(rows, list):
            [[fence]] = rows
            self._crowded = fence is None
            rows = None if fence is None else [(ticket, fence, True, None, None)]
        done(rows)

    def _placed(self, done: Done, rows: Any) -> None:
        if isinstance(rows, list) and rows:
            *_, recheck = rows[-1]
            self._crowded = recheck is not None
        done(rows)

    def _lock_of(self, name: bytes) -> int:
        return crc32(name, self._seed) % LOCKS

    def granted(self, keys: Keys, done: Done) -> None:
        self.fetch("postgres_granted", (self._namespace, *_arrays(keys)), done)

    def sweep(self, done: Done) -> None:
        self.fetch("postgres_sweep", (), done)

    async def changed(self, queued: Keys, quiet: float) -> None:
        # The pause grows slowly, since one waiter's lateness lengthens the pauses of all those behind it.
        await asyncio.sleep(min(timing.FIRST_POOLER_POLL + quiet / 32, timing.LAST_POOLER_POLL))

    def shut(self) -> None:
        if not self.pending:
            self._opener.terminate()  # which says goodbye, so that the server logs nothing
        super().shut()
        self._opener.terminate()


class PostgresBackend(SqlBackend):
    early, window = Backend.early, 2  # the server works on one batch while we read the answer to another


def parse(url: str, namespace: str) -> Target:
    where = urls.parse(url, 5432).where
    url = url.replace("@", "%40", max(0, urlsplit(url).netloc.count("@") - 1))  # asyncpg ends a password at its first @
    return Target(where, partial(PostgresBackend, where, partial(Postgres.connect, url, where)))
