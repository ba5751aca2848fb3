"""MySQL and MariaDB: each batch is one call of a procedure, and a client with tickets polls for its news."""

import asyncio
import hashlib
import json
import re
import ssl
from binascii import crc32
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import ceil, inf
from typing import Any

from ... import clock, timing
from ...core.protocol import Settings, Target
from ...errors import BackendError, BackendUnavailable
from ..urls import Address
from ..wire import misdialled
from . import myurl
from .database import Change, Done, Extra, Keys, Row, check_format, eviction, read
from .myurl import Login
from .mywire import QUIT, Failure, MyWire, call
from .pace import Pace
from .server import Served, ServerBackend

try:
    from asyncmy.connection import Connection
    from asyncmy.constants import CLIENT
except ImportError as error:
    raise BackendError(
        "mysql:// needs asyncmy: install aiolocks with its extra, aiolocks[mysql] (pip install '.[mysql]')"
    ) from error

SCHEMA = re.findall(r"^CREATE .*?(?= //$)", read("mysql_schema.sql"), flags=re.MULTILINE | re.DOTALL)

# No default of the server's may change what a statement means. Only this isolation suits every binlog format.
_TUNE = """
SET NAMES utf8mb4, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, completion_type = 0,
    lock_wait_timeout = 1, innodb_lock_wait_timeout = 1, sql_safe_updates = 0, sql_big_selects = 1,
    sql_select_limit = 18446744073709551615 /*M!, max_statement_time = 0 */ /*!80000, max_execution_time = 0 */;
SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ WRITE;
SELECT ROUND(UNIX_TIMESTAMP() - variable_value) INTO @aiolocks_started
FROM /*M! information_schema.global_status */ /*!80000 performance_schema.global_status */
WHERE variable_name = 'Uptime';
"""
_SURVEY = """
SHOW VARIABLES WHERE variable_name IN (
    'read_only', 'innodb_read_only', 'wsrep_on', 'group_replication_single_primary_mode'
);
SELECT 'objects', COUNT(*) + (
    SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = DATABASE()
    AND table_name IN ('aiolocks_tickets', 'aiolocks_lives', 'aiolocks_fences', 'aiolocks_reconnects')
) FROM information_schema.routines WHERE routine_schema = DATABASE() AND LEFT(routine_name, 9) = 'aiolocks_'
"""
# A poll: the record if the server can vouch for it, with each ticket that has news. It is no procedure, whose reply
# would take several writes. The second of those to a process that has ended would cost the withdrawal behind it.
_LOOK = """
SELECT l.evictions,
    IF(s.seal = 16777215 AND l.run = @aiolocks_run AND CONCAT(@@read_only) IN ('0', 'OFF'), l.record, NULL),
    t.ticket, IF(t.granted AND NOT t.revoked, t.fence, 0), {ahead}
FROM aiolocks_lives l LEFT JOIN aiolocks_tickets s ON s.ticket = CAST(l.began AS BINARY)
LEFT JOIN aiolocks_tickets t FORCE INDEX (by_news) ON t.news = X'{owner}'
WHERE l.began = (SELECT MAX(began) FROM aiolocks_lives)
"""
# About how many waiters' turns come before a ticket's. One client's follow each other too fast to count as several.
_AHEAD = """(
    SELECT COUNT(DISTINCT LEFT(ticket, 20)) DIV (SELECT admits FROM aiolocks_tickets WHERE ticket = X'{ticket}') FROM (
        SELECT ticket FROM aiolocks_tickets FORCE INDEX (in_order)
        WHERE queue = X'{queue}' AND granted = 0
        AND fence < (SELECT fence FROM aiolocks_tickets WHERE ticket = X'{ticket}') LIMIT 128
    ) waiters
)"""

_EXISTS = {1050, 1304}  # a table, a procedure
_MISSING = {1049, 1146, 1305}  # the database, a table, a procedure
_DENIED = {1044, 1142, 1370}
_NEEDS_HANDSHAKE = {1053, 1290, 1317, 1792, 1836, 1927, 4031}  # it is demoted or closing, or our statement was killed
_BUSY = {1020, 1040, 1180, 1203, 1205, 1213, 1226, 1412, 3032, 3058, 3100, 3101}  # too many clients, or a clash
_UNREACHED = {2003, 2006, 2013}


def _translate(where: str, code: int, message: str) -> BackendError:
    passing = code in _BUSY | _NEEDS_HANDSHAKE | _UNREACHED
    return (BackendUnavailable if passing else BackendError)(f"{where}: {message}")


def _first(waiters: Keys) -> str:
    """The one that will be granted first, if all wait for one name."""
    return next(iter(waiters)) if len(set(waiters.values())) == 1 else ""


class _Opener(Connection):
    """asyncmy would ask for TLS even of a server that offers none."""

    def __init__(self: Any, login: Login, host: Address, password: str, heard: Callable[[], None]) -> None:
        secret = password.encode()  # a str would be taken for Latin-1
        base: Any = super()
        base.__init__(host=host[0], port=host[1], password=secret, autocommit=None, **login.arguments)
        self.tls_is_optional, self.heard = login.tls_is_optional, heard

    async def _request_authentication(self: Any) -> None:
        self.heard()
        if self._ssl_context and not self.server_capabilities & CLIENT.SSL:
            if not self.tls_is_optional:
                raise BackendError("the URL asks for TLS, and the server offers none")
            self._ssl_context, self._client_flag = None, self._client_flag & ~CLIENT.SSL
        await Connection._request_authentication(self)  # type: ignore[attr-defined]
        self.heard()


class MySql(MyWire, Served):
    polls = True

    def __init__(self, where: str, opener: Any, settings: Settings) -> None:
        super().__init__(where, old_eof=not opener._deprecate_eof)
        self.on_push = lambda ticket, fence: None
        self._owner = settings.owner.encode()
        self._namespace = settings.namespace.encode()
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._badge = crc32(settings.owner.encode()) << 12 | ceil(settings.lease)  # see mysql_schema.sql
        self._tickets: set[str] = set()  # sent on this connection, and not withdrawn
        self._record = b""  # as last sighted
        self._evictions: int | None = None
        self._timer: asyncio.TimerHandle | None = None  # for a holder's next look
        self._missing_since = inf
        self._joined = asyncio.Event()  # a ticket has had to queue since the poller last paused
        self._pace = Pace()
        self.connection_made(opener._transport)  # asyncmy has no public way to it
        self._transport.set_protocol(self)
        opener._transport = None

    @classmethod
    async def connect(
        cls, login: Login, host: Address, settings: Settings, password: str | None, heard: Callable[[], None]
    ) -> MySql:
        try:
            opener = _Opener(login, host, login.password if password is None else password, heard)
            async with asyncio.timeout(login.timeout):
                await opener.connect()
        except OSError:
            raise
        except Exception as error:  # asyncmy may raise anything of what answers at a wrong address
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                raise misdialled(login.where, cause) from cause
            if isinstance(cause, OSError):
                raise cause from None
            code, message = error.args if len(error.args) == 2 else (0, str(error))
            raise _translate(login.where, code, message) from error
        database = cls(login.where, opener, settings)
        with database.handshake():
            database.keep_alive()
            await database._set_up(first=_TUNE)
        return database

    async def _set_up(self, first: str = "") -> None:
        """Refuse a server that cannot keep locks, and make whatever is missing."""
        facts = dict(await self._rows(first + _SURVEY))
        if facts[b"read_only"] != b"OFF" or facts[b"innodb_read_only"] != b"OFF":
            raise BackendUnavailable(f"{self.where} is read-only; locks need the primary")
        if facts.get(b"wsrep_on") == b"ON" or facts.get(b"group_replication_single_primary_mode") == b"OFF":
            raise BackendError(
                f"{self.where} is a node of Galera or of a multi-primary group, where each node would grant the same"
                " lock; use a server with one primary"
            )
        if facts[b"objects"] < len(SCHEMA):
            for reply in await asyncio.gather(*(self.reply_to(partial(self.query, each)) for each in SCHEMA)):
                if isinstance(reply, Failure) and reply.code not in _EXISTS:
                    raise self._error(reply)
        [(version, run)] = await self._rows(call("join", self._badge))
        check_format(self.where, version)
        self.run_met = run.decode()

    async def _rows(self, text: str) -> Any:
        if isinstance(reply := await self.reply_to(partial(self.query, text)), Failure):
            raise self._error(reply)
        return reply

    def _error(self, failure: Failure) -> BackendError:
        if failure.code not in _DENIED:
            return _translate(self.where, *failure)
        return BackendError(
            f"{self.where}: no permission to create or use aiolocks' tables and procedures ({failure.message});"
            " have an administrator run aiolocks/backends/sql/mysql_schema.sql in this database, and then:"
            " GRANT SELECT, INSERT, UPDATE, DELETE, EXECUTE ON <database>.* TO <user>"
        )

    def _call(self, done: Done, procedure: str, *values: object) -> None:
        self.query(call(procedure, *values), partial(self._replied, done))

    def _replied(self, done: Done, reply: list[Row] | Failure) -> None:
        if isinstance(reply, list):
            return done(reply)
        error = self._error(reply)
        if reply.code in _NEEDS_HANDSHAKE:
            return self.abort(error)
        if reply.code in _MISSING:
            self._missing_since = min(self._missing_since, now := clock.now())
            waits = now < self._missing_since + timing.RESTORING
            error = BackendUnavailable(str(error)) if waits else self.mend(error, self._set_up)
        done(error)

    def _queue(self, name: bytes) -> bytes:
        return hashlib.sha256(b"%b\xff%b" % (self._namespace, name)).digest()  # no UTF-8 has the byte 0xff

    def _lines(self, change: Change) -> Iterator[Row]:
        """As `aiolocks_apply` reads them."""
        names = change.drop | change.keep | change.put
        queues = {name: self._queue(name) for name in names.values()}
        storing = change.claims | {key: (0, limit) for key, limit in zip(change.put, change.limits, strict=True)}
        dropping = "drop" if change.owner else "revoke" if change.revokes else "evict"
        for key, name in names.items():
            claim, limit = storing.get(key, (0, 0))
            label, limit, permits, note, stay = change.extras.get(key) or Extra(self._label, limit, 1, b"", 0)
            if key in storing:
                yield "put", queues[name], key.encode(), stay, note, limit, permits, claim, name, label
            else:
                yield dropping if key in change.drop else "keep", queues[name], key.encode(), stay, note
        yield from (("settle", queue) for queue in queues.values())

    def _batch(self, change: Change, lines: list[Row], done: Done) -> None:
        stripes, visit = bytes(sorted({queue[0] for _, queue, *_ in lines} or {0})), change.visit
        steps = "".join(f"{json.dumps(line, default=bytes.hex)}\n" for line in lines)
        self._call(
            done, "batch", self._namespace, change.owner.encode(), change.epoch, change.in_doubt, self._lease,
            stripes, steps, change.record.encode(), bool(change.keep), not self._tickets,
            *((visit.amendment.encode(), visit.begins, visit.settled) if visit else (None, False, False)),
        )  # fmt: skip

    def step(self, change: Change, done: Done) -> None:
        self._tickets.update(change.keep, change.put)
        self._tickets.difference_update(change.drop if change.owner else ())
        self._batch(change, list(self._lines(change)), partial(self._stepped, change, done))
        if self._timer is None and not self._loop.is_closed():
            self._look_later()

    def _stepped(self, change: Change, done: Done, rows: Any) -> None:
        if not isinstance(rows, list):
            return done(rows)
        [(evictions, answer, *seen)], self._missing_since = rows, inf
        if seen:
            self._record, badges, *rest = seen
            facts = dict(zip(["now", "fence", "whole", "same_run", "used"], rest, strict=True), run=self.run_met)
            awaited = max((int(badge) & 4095 for badge in badges.split()), default=0)
            change.sighting = self.sighting(facts | {"record": self._record.decode(), "awaited": awaited})
        rows = json.loads(b"[%b]" % answer[1:])
        if any(key in change.put and not granted for key, _, granted, *_ in rows):
            self._joined.set()
        done(rows)
        self._count(evictions)

    def _count(self, evictions: int) -> None:
        """An evicted ticket may leave no row to find, so after any eviction each is renewed."""
        before, self._evictions = self._evictions, evictions
        for key in list(self._tickets) if before not in (None, evictions) else ():
            self.on_push(key, 0)

    def _look_later(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        wanted = self._tickets and self.error is None
        self._timer = self._loop.call_later(timing.HOLDERS_LOOK, self._look) if wanted else None

    def _look(self) -> None:
        """Nothing is pushed, so look for what a holder should hear of before its next renewal."""
        self._look_later()
        if self._tickets and not self.pending:
            self.granted({}, lambda answer: None)  # renewals meet any error too, and report it

    def granted(self, keys: Keys, done: Done) -> None:
        self._look_later()
        first, ahead = _first(keys), "0"
        if first and not self._pace.is_next(first):
            ahead = _AHEAD.format(queue=self._queue(keys[first]).hex(), ticket=first.encode().hex())
        look = _LOOK.format(owner=self._owner.hex() if keys else "", ahead=ahead)
        self.query(look, partial(self._replied, partial(self._looked, keys, first, done)))

    def _looked(self, keys: Keys, first: str, done: Done, rows: Any) -> None:
        if not isinstance(rows, list):
            return done(rows)
        if rows and rows[0][1] == self._record:
            if keys:
                self._pace.saw(first, int(rows[0][-1] or 0), clock.now())
            done([(key.decode(), fence) for *_, key, fence, _ in rows if key and key.decode() in keys])
            return self._count(rows[0][0])
        done([])  # the news may be of a life in which nobody may enter yet
        if self.link is not None:
            self.link.listener.doubt(None)

    def fetch(self, statement: str, values: Sequence[Any], done: Done) -> None:
        def fetched(rows: Any) -> None:
            if isinstance(rows, list) and statement == "names":
                rows = list({name: (name,) for [name] in rows}.values())
            elif isinstance(rows, list):
                rows = [(*row[:4], row[4].decode(), *row[5:]) for row in rows]
            done(rows)

        self._call(fetched, statement, *(values if statement == "names" else (self._queue(values[1]), values[2])))

    def sweep(self, done: Done, past: bytes = b"") -> None:
        """Only the first batch is waited for."""

        def found(rows: Any) -> None:
            if not isinstance(rows, list) or not rows:
                return done(rows)
            self._batch(eviction({}), [("sweep", queue) for _, queue in rows], done)
            if len(rows) == MySqlBackend.batch_size:
                self.sweep(lambda answer: None, rows[-1][0])

        self._call(found, "expired", past, MySqlBackend.batch_size)

    async def changed(self, queued: Keys, quiet: float) -> None:
        self._joined.clear()
        await asyncio.sleep(timing.FIRST_MYSQL_POLL)
        if (pause := self._pace.pause(_first(queued), quiet, clock.now())) > timing.FIRST_MYSQL_POLL:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause - timing.FIRST_MYSQL_POLL):
                    await self._joined.wait()

    def shut(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self.pending and not self._transport.is_closing():
            self._transport.write(QUIT)  # so that the server logs nothing
        super().shut()


class MySqlBackend(ServerBackend):
    batch_size = 100  # the others that use its stripes wait for it


def parse(url: str, namespace: str) -> Target:
    login = myurl.parse(url)
    hosts = [partial(MySql.connect, login, host) for host in login.hosts]
    return Target(login.where, partial(MySqlBackend, login.where, hosts), has_password=True)
