"""PostgreSQL: each batch is one call of a function, and grants come by LISTEN and NOTIFY."""

import asyncio
import json
from binascii import crc32
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from math import ceil
from typing import Any

from ... import timing
from ...core.protocol import Settings, Target
from ...errors import BackendUnavailable
from ..wire import OnReply
from . import pgtables
from .database import SQL, Change, Database, Done, Keys, Row, check_format
from .pglogin import log_in, translate
from .pgtables import Choice
from .pgurl import Host, PgUrl
from .pgwire import Failure, PgWire, inline
from .pooler import Turns
from .server import Served, ServerBackend

LOCKS = 4096  # names share this many advisory locks, which fits the server's lock table at its default size
FLOORS = 128  # names whose floor a connection remembers; see aiolocks_line

_QUESTIONS = ("entries", "names", "postgres_granted", "postgres_sweep")  # they wait for no lock
_NEEDS_HANDSHAKE = ("25006", "0A000", "26000")  # demoted, as a write or an unlogged table shows; the statement is gone
_NEEDS_TABLES = ("42P01", "42703", "42883")  # a table, a column or a function is gone


def _array(items: Iterable[object]) -> str:
    """Of numbers, hexadecimal and tickets' ids, none of which needs quoting."""
    return f"{{{','.join(map(str, items))}}}"


def _arrays(keys: Keys) -> tuple[str, str]:
    if not keys:
        return "{}", "{}"
    return _array([rf"\\x{name.hex()}" for name in keys.values()]), _array(keys)


def _extras(change: Change) -> str:
    """As `aiolocks_extras` reads them."""
    if not change.extras:
        return "[]"
    names = change.drop | change.keep | change.put
    return json.dumps([(names[key], key, *extra) for key, extra in change.extras.items()], default=bytes.hex)


@cache
def _call(function: str, count: int) -> str:
    return f"SELECT {function}({', '.join(f'${n + 1}' for n in range(count))})"


class Postgres(PgWire, Served):
    def __init__(self, where: str, connection: Any, settings: Settings, choice: Choice) -> None:
        super().__init__(where)
        self.polls = True  # there is a pooler, or may be
        self.turns = Turns(self)
        self.on_push = lambda ticket, fence: None
        self._opener = connection
        self._heard: Callable[[], None] = lambda: None  # told of each round trip of the handshake
        self._choice = choice
        self._preface = ""  # behind a pooler, it begins each transaction, whatever others have set
        self._badge = 0  # see postgres_record.sql
        self._tickets: set[str] = set()  # sent on this connection, and not withdrawn
        self._seen = 0  # the server's time at the last sighting
        self._owner = settings.owner
        self._namespace = settings.namespace.encode()
        self._seed = crc32(self._namespace)
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._declined = False  # a short cut did nothing, so its step comes again
        self._floors: tuple[str, dict[bytes, int]] = "", {}  # a record, and the floors learned under it
        self.connection_made(connection._transport)  # asyncpg has no public way to it
        self._transport.set_protocol(self)

    @classmethod
    async def connect(
        cls, url: PgUrl, host: Host, settings: Settings, password: str | None, heard: Callable[[], None]
    ) -> Postgres:
        database = cls(url.where, await log_in(url, host, password, heard), settings, url.choice)
        database._heard = heard
        with database.handshake():
            database.keep_alive()
            await database._find_tables()
        return database

    async def _find_tables(self) -> None:
        """With no pooler, it takes two round trips, and one more to make the tables."""
        schema = await pgtables.find(self.where, self._choice, self._look)
        tag, client = crc32(schema.encode()) >> 13, 0 if self.polls else crc32(self._owner.encode()) >> 8 or 1
        self._badge = tag << 44 | client << 20 | ceil(self._lease / 1e6)
        tune = ""
        if self.polls:
            self._preface = f"SET LOCAL search_path = {schema}, pg_temp; SET LOCAL bytea_output = hex; "
        else:
            tune = f"SET search_path = {schema}; SET bytea_output = hex; SELECT aiolocks_tune({self._lease}, false)"
            tune += f'; LISTEN "aiolocks_{self._owner}"; LISTEN aiolocks_{tag}'
        refusal, [(version, self.run_met)] = await self._both(tune, partial(self.fetch, "postgres_version", ()))
        if refusal:
            raise translate(self.where, refusal["C"], refusal["M"])
        check_format(self.where, version)

    async def _look(self, script: str) -> tuple[Failure | None, list[Row]]:
        def look(done: Done) -> None:
            self._script(inline(SQL["postgres_tables"], [self._choice.path]), partial(self._replied, done))

        refusal, rows = await self._both(script, look)
        process, standby, *_ = rows[0]
        if standby:
            raise BackendUnavailable(f"{self.where} is a read-only standby; locks need the primary")
        if refusal and not refusal["C"].startswith("42"):  # which is a lack of rights, or a clash of names
            raise translate(self.where, refusal["C"], refusal["M"])
        self.polls = process != self._opener.get_server_pid()  # a pooler makes up the id that it gives us
        return refusal, [row[2:] for row in rows]

    async def _both(self, script: str, request: Callable[[Done], None]) -> tuple[Failure | None, list[Row]]:
        """The failure of a script, if there is one, and the rows of a request that follows it."""
        replies: list[object] = []
        if script:
            self._script(script, replies.append)
        rows = await self.ask(request)
        self._heard()
        return next((reply for reply in replies if isinstance(reply, dict)), None), rows

    def _script(self, text: str, on_reply: OnReply) -> None:
        self.turns.add(text, on_reply) if self.polls else self.script(text, on_reply)

    def fetch(self, statement: str, values: Sequence[object], done: Done, is_step: bool = False) -> None:
        """`statement` is one of `SQL`, or else a function to call."""
        text, on_reply = SQL.get(statement) or _call(statement, len(values)), partial(self._replied, done)
        if not self.polls:
            self.run(statement.encode(), text, values, on_reply)
        elif statement in _QUESTIONS:
            self.turns.share(self._preface + inline(text, values), on_reply)
        else:
            self.turns.add(self._preface + inline(text, values), on_reply, is_step)

    def _replied(self, done: Done, reply: list[Row] | Failure) -> None:
        if isinstance(reply, list):
            return done(reply)
        error = translate(self.where, reply["C"], reply["M"])
        if reply["C"] in _NEEDS_HANDSHAKE:
            return self.abort(BackendUnavailable(str(error)))
        done(self.mend(error, self._find_tables) if reply["C"] in _NEEDS_TABLES else error)

    def notified(self, payload: str) -> None:
        """A ticket and its fence; or no ticket, and the badge of the client that has amended the record."""
        ticket, _, number = payload.partition(" ")
        if ticket:
            self.on_push(ticket, int(number))
        elif self.link is not None and number != str(self._badge):
            self.link.listener.doubt(None)

    def step(self, change: Change, done: Done) -> None:
        drop, keep, put = change.drop, change.keep, change.put
        self._tickets.update(keep, put)
        self._tickets.difference_update(drop if change.owner else ())
        idle = not (self._tickets or self.polls)  # its loop may stop, and a roll call must not wait for its badge
        # A name's lowest fence only rises, except under a record that lets holders reclaim.
        if change.record != self._floors[0] or len(self._floors[1]) > FLOORS:
            self._floors = change.record, {}
        floors = {} if change.reclaims else self._floors[1]
        plain = change.owner and change.record and not (keep or (drop and put) or change.extras or change.stays)
        short = plain and not (self.polls or self._declined or change.hurried or change.in_doubt)
        if short and len(names := set((keys := drop or put).values())) == 1:
            [name] = names
            values: tuple[object, ...] = self._lock_of(name), self._namespace, name, _array(keys), floors.get(name, 0)
            values += change.owner, change.record
            values += (_array(change.limits), self._lease, self._label, change.epoch, self._badge) if put else (idle,)
            withdrawn: list[Row] = [(key, 0, False, None, None) for key in drop]
            done = partial(self._stepped, change, keys, withdrawn, floors, done)
            return self.fetch("aiolocks_place" if put else "aiolocks_withdraw", values, done)
        self._declined = False
        steps = {key: drop[key] for key in drop if key not in change.extras}
        gone, steps = len(steps), steps | drop | keep | put
        locks = _array(sorted(set(map(self._lock_of, steps.values()))))
        if change.revokes:
            return self.fetch("postgres_revoke", (self._namespace, self._lease, locks, *_arrays(drop)), done)
        if visit := change.visit:
            values = self._badge, self._lease, change.record, visit.amendment, visit.begins, visit.settled
            values += self._seen, idle
            return self.fetch("postgres_visit", values, partial(self._visited, change, done), is_step=True)
        keeps = len(drop) + len(keep)
        claims = [change.claims.get(key, (0, 0)) for key in drop | keep] if change.claims else []
        limits = [limit for _, limit in claims] or [0] * keeps
        # A withdrawal that a crash undoes leaves only what its owner's death would, so it need not wait for the disk.
        durable = bool(keep or put or change.stays or change.in_doubt or not change.owner)
        values = (
            self._namespace, change.owner, change.epoch, change.in_doubt, self._label, self._lease, locks,
            *_arrays(steps), _array([floors.get(name, 0) for name in steps.values()]), _array(limits + change.limits),
            _array([fence for fence, _ in claims]), gone, len(drop), keeps, len(set(put.values())) == len(put),
            self._badge, change.record, idle, _extras(change), durable,
        )  # fmt: skip
        done = partial(self._stepped, change, steps, [], floors, done)
        self.fetch("aiolocks_batch", values, done, is_step=bool(change.owner))

    def _visited(self, change: Change, done: Done, rows: Any) -> None:
        if isinstance(rows, list):
            self._sight(change, rows.pop()[3])
        done(rows)

    def _sight(self, change: Change, facts: str) -> None:
        seen = json.loads(facts)
        change.sighting, self._seen = self.sighting(seen, pooled=self.polls), seen["now"]

    def _stepped(
        self, change: Change, steps: Keys, implied: list[Row], floors: dict[bytes, int], done: Done, reply: Any
    ) -> None:
        """The `implied` rows are those that the answer leaves out."""
        if not isinstance(reply, list):
            return done(reply)
        if (answer := reply[0][0]) is None:
            self._declined = True
            return done(None)
        rows = json.loads(f"[{answer[:-1]}]")  # see aiolocks_item
        if rows and not rows[-1][0]:
            self._sight(change, rows.pop()[3])
        for row in rows:
            if (floor := row.pop()) and change.sighting is None and change.owner:
                floors[steps[row[0]]] = floor
        done(implied + [row for row in rows if row[1] is not None])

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


class PostgresBackend(ServerBackend):
    def link_up(self, connection: Database) -> None:
        super().link_up(connection)
        self.pipelines = not connection.polls
        self.window = ServerBackend.window if self.pipelines else 1

    def flush(self, hurried: bool) -> None:
        if hurried and isinstance(self.link.connection, Postgres):
            self.link.connection.turns.hurry()


def parse(text: str, namespace: str) -> Target:
    url = PgUrl.parse(text)
    hosts = [partial(Postgres.connect, url, host) for host in url.hosts]
    return Target(url.where, partial(PostgresBackend, url.where, hosts), has_password=True)
