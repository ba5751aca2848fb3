"""What a step on PostgreSQL or SQLite reads, counted and not timed; and that reading little changes no answer."""

import asyncio
import random
from collections import deque
from functools import partial
from itertools import count

import pytest

from aiolocks.backends import Settings
from aiolocks.backends.sql.database import Change, Extra, eviction
from aiolocks.backends.sql.sqlite import Sqlite
from aiolocks.tickets import UNLIMITED, count_granted

from ..helpers import enqueue, eventually, is_free, queued, soon
from ..lab.servers import Postgres
from .test_postgres_forgetting import QUICK, execute, value
from .test_sql import bare, direct

READ = """
SELECT sum(pg_stat_get_xact_blocks_fetched(oid) + pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
WHERE relname IN ('aiolocks_tickets', 'aiolocks_tickets_pkey', 'aiolocks_order')
"""
NOTE_COMMITS = """
CREATE TABLE commits (n serial, setting text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN INSERT INTO commits (setting) VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER note AFTER INSERT OR DELETE ON aiolocks_tickets INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION note()
"""
SLOW_WRITERS = ["wal_writer_delay=10s", "bgwriter_delay=10s", "autovacuum=off"]


class Stepper:
    """One connection, with no client above it, and its tickets on one name."""

    def __init__(self, database):
        self.database, self.record, self.name = database, "", b"x"
        self.tickets, self._numbers, self.repeats = deque(), count(), 0

    async def step(self, drop=(), keep=(), limits=(), extra=None, owner="own", **more):
        put = [f"{owner}:{next(self._numbers)}" for _ in limits]
        keys = [dict.fromkeys(each, self.name) for each in (drop, keep, put)]
        change = Change(owner, 1, False, False, *keys, list(limits), self.record, **more)
        change.extras = dict.fromkeys(put or drop, extra) if extra else {}
        self.tickets += put
        while (rows := await self.database.reply_to(partial(self.database.step, change))) is None:
            self.repeats += 1  # the short cut did not apply
        self.record = change.sighting.record if change.sighting else self.record
        return {row[0]: row for row in rows}

    async def cycle(self, limit):
        await self.step(drop=[self.tickets.popleft()])
        await self.step(limits=[limit])

    async def query(self, text):
        if isinstance(self.database, Sqlite):
            return await self.database.ask(self.database.fetch, text, ())
        return await self.database.ask(self.database.script, text)

    async def cost(self, job):
        """The instructions of SQLite, or the blocks and index entries of PostgreSQL."""
        database, calls = self.database, []
        if isinstance(database, Sqlite):
            database._file._connection.set_progress_handler(partial(calls.append, 1), 10)
            await job
            database._file._connection.set_progress_handler(None, 0)
            return len(calls)
        await self.query("BEGIN")
        [[before]] = await self.query(READ)
        await job
        [[after]] = await self.query(READ)
        await self.query("COMMIT")
        return after - before

    async def work(self, limit):
        """The cost of ten cycles, on SQLite each with a poll."""

        async def cycles():
            for _ in range(10):
                await self.cycle(limit)
                if isinstance(self.database, Sqlite):
                    waiters = dict.fromkeys(list(self.tickets)[1:] * (limit == 1), self.name)
                    await self.database.ask(self.database.granted, waiters)

        return await self.cost(cycles())


@pytest.fixture(scope="module")
def quiet_server():
    """On a shared one, another test's open transaction would keep dead rows in the way."""
    with Postgres(*QUICK, "autovacuum=off") as server:
        yield server


@pytest.fixture
async def empty(site, quiet_server, namespace, tmp_path):
    if site.name == "sqlite":
        return f"sqlite:///{tmp_path}/locks.db"
    await execute(quiet_server.url, f"CREATE DATABASE {namespace}")
    return quiet_server.url.removesuffix("postgres") + namespace


@pytest.fixture
async def stepper(site, empty, namespace, open_client):
    async with open_client(empty) as client:
        assert await is_free(client)
    if site.name == "sqlite":
        database = await Sqlite.open(empty.removeprefix("sqlite:///"), Settings(30, namespace, "", "own"))
    else:
        await execute(empty, "VACUUM ANALYZE")  # so that the plans are made for an empty table
        database = await bare(empty, namespace, "own")
        await database.ask(database.script, "SET synchronous_commit = off")
    await (stepper := Stepper(database)).step(keep=["own:none"])
    yield stepper
    database.abort()


@pytest.mark.on("sqlite", "postgres")
@pytest.mark.parametrize("crowd", ["waiters", "readers", "readers before a writer"])
async def test_a_step_does_not_read_the_whole_queue(stepper, crowd):
    limit, work = 1 if crowd == "waiters" else UNLIMITED, []
    for size in 100, 1000:
        stepper.name, stepper.tickets = b"%d" % size, deque()
        for limits in [[limit] * 100] * (size // 100) + [[1]] * (crowd == "readers before a writer"):
            await stepper.step(limits=limits)
        await stepper.cycle(limit)
        work.append(await stepper.work(limit))
    assert 0 < work[1] < 2 * work[0]  # an index may have gained a level


@pytest.mark.on("sqlite", "postgres")
async def test_holders_that_leave_together_to_stay_alert_each_waiter_once(stepper):
    work = []
    for size in 20, 200:
        stepper.name, stepper.tickets = b"%d" % size, deque()
        for _ in "holders", "waiters":
            await stepper.step(limits=[size] * size)
        stay = Extra(b"", size, 1, b"", 10_000_000)
        work.append(await stepper.cost(stepper.step(drop=list(stepper.tickets)[:size], extra=stay)))
    assert 0 < work[1] < 20 * work[0]


@pytest.mark.on("postgres")
@pytest.mark.parametrize("tickets", [1, 4])
async def test_a_step_does_not_read_what_an_open_snapshot_keeps(stepper, empty, tickets):
    async with direct(empty) as dump, dump.transaction(isolation="repeatable_read"):
        await dump.execute("SELECT")
        await stepper.step(limits=[1] * tickets)
        work = []
        for cycles in 100, 400:
            for _ in range(cycles):
                await stepper.cycle(1)
            work.append(await stepper.work(1))
    assert 0 < work[1] < 2 * work[0]  # an index may have gained a level


@pytest.mark.on("sqlite", "postgres")
async def test_every_answer_is_what_the_whole_queue_would_give(site, stepper):
    choose, leases = random.Random(1), stepper.database._rows if site.name == "sqlite" else stepper.database
    table = "aiolocks_detailed" if site.name == "sqlite" else "aiolocks_tickets"
    whole = f"SELECT ticket, granted, coalesce(room, admits), coalesce(permits, 1), expires, since FROM {table}"
    queue = []
    for turn in range(400):
        leases._lease = choose.randint(100, 1000) * 10**6
        limit = choose.choice([[1, 3, 6], [UNLIMITED] * 5 + [6]][turn // 50 % 2])
        some = [row[0] for row in choose.sample(queue, min(len(queue), 2))]
        if len(queue) > choose.randint(0, 60):
            stays = Extra(b"", *queue[0][2:4], b"", choose.randint(50, 90) * 10**6) if turn % 9 == 0 else None
            rows = await stepper.step(drop=[queue[0][0], *some[: turn % 2 * (not stays)]], extra=stays)
        elif turn % 5 == 0:
            rows = await stepper.step(keep=[row[0] for row in queue if row[0] in some and not row[1]])
        elif limit == 6 and turn % 2:
            rows = await stepper.step(limits=[3], extra=Extra(b"", 6, 2, b"", 0))
        else:
            rows = await stepper.step(limits=[limit] * choose.randint(1, 3))
        queue = await stepper.query(f"{whole} ORDER BY fence")
        granted = count_granted([row[2] for row in queue], [row[3] for row in queue])
        assert [bool(row[1]) for row in queue] == [place < granted for place in range(len(queue))]
        [[now]] = await stepper.query("SELECT aiolocks_now()")
        for place, (ticket, *_) in enumerate(queue):
            if place >= granted and ticket in rows:
                *_, behind, recheck = rows[ticket]
                assert behind == queue[place - 1][0] or (place == granted and behind is None)
                assert 0 < recheck < min(row[4] for row in queue[:place]) - now + 5 * 10**6


@pytest.mark.on("postgres")
async def test_no_floor_hides_a_holder_that_has_reclaimed(stepper):
    await stepper.step(limits=[2], reclaims=True)
    await stepper.step(keep=["own:lost"], claims={"own:lost": (1, 2)}, reclaims=True)
    [(_, _, granted, *_)] = (await stepper.step(limits=[2])).values()
    assert not granted


@pytest.mark.on("postgres")
async def test_a_withdrawal_trusts_no_floor_of_another_record(stepper, empty, namespace):
    await stepper.step(limits=[1])
    await stepper.step(limits=[1])
    await execute(
        empty,
        "UPDATE aiolocks_record SET record = record || ' '",
        f"INSERT INTO aiolocks_tickets VALUES ('{namespace}', 'x', 'reclaimed:0', 1, 1, true, 0, 2 ^ 62, '')",
    )
    assert list(await stepper.step(drop=["own:0"])) == ["own:0"]


@pytest.mark.on("postgres")
async def test_steps_on_one_name_find_tickets_that_are_repeated_revoked_or_missing(stepper):
    first = await stepper.step(limits=[1, 1])
    stepper._numbers = count(1)
    again = await stepper.step(limits=[1, 1])
    assert again["own:1"][1] == first["own:1"][1] < again["own:2"][1]
    await stepper.database.ask(stepper.database.step, eviction({"own:0": b"x"}, revokes=True))
    stepper._numbers = count()
    assert await stepper.step(limits=[1]) == {}
    assert set(await stepper.step(drop=["own:2", "own:0", "own:none"])) == {"own:2", "!own:0", "own:1"}


@pytest.mark.on("postgres")
async def test_a_hand_over_takes_one_request_and_a_placing_another(stepper):
    for _ in range(3):
        await stepper.step(limits=[1])
    while stepper.tickets:
        await stepper.step(drop=[stepper.tickets.popleft()])
        await stepper.step(limits=[1])
        await stepper.step(drop=[stepper.tickets.pop()])
    assert stepper.repeats == 0


@pytest.mark.on("postgres")
async def test_one_flush_serves_a_whole_turn_of_the_queue(stepper, empty):
    await stepper.query("SET synchronous_commit = on")
    for owner in "abcdefghij":
        await stepper.step(limits=[1], owner=owner)
    await execute(empty, NOTE_COMMITS)
    for owner in "abcdefghij" * 3:
        await stepper.step(drop=[stepper.tickets.popleft()], owner=owner)
        await stepper.step(limits=[1], owner=owner)
    assert await stepper.query("SELECT count(*), count(*) FILTER (WHERE setting = 'on') FROM commits") == [[60, 4]]


@pytest.mark.parametrize("way", ["granted", "heir"])
async def test_a_crash_loses_no_ticket_that_anybody_may_have_entered_on(own, open_client, way):
    """Older clients wait out no grace period, so nothing but the ticket keeps them out."""
    server = await own(Postgres(*QUICK, *SLOW_WRITERS))
    async with open_client(server.url) as client:
        assert await is_free(client)
    await (stepper := Stepper(await bare(server.url, "space", "own"))).step(keep=["own:none"])
    for owner in "a", "b", "c":
        await stepper.step(limits=[1], owner=owner)
    if way == "heir":
        assert (await stepper.step(limits=[1], owner="c"))["c:3"][3] == "c:2"
    else:
        await stepper.step(drop=["a:0", "b:1"])
    server.kill()
    stepper.database.abort()
    await asyncio.to_thread(server.start)
    assert stepper.tickets[-1] in await value(server.url, "SELECT array_agg(ticket) FROM aiolocks_tickets")


async def test_a_crash_that_undoes_a_withdrawal_and_a_waiter_disturbs_nobody(own, open_client):
    server = await own(Postgres(*QUICK, *SLOW_WRITERS))
    first, second, third = (open_client(server.url, lease=2) for _ in range(3))
    assert all(await asyncio.gather(*(is_free(each, f"{id(each)}") for each in (first, second, third))))
    before = await first.lock("x").acquire()
    waiting = [await enqueue(first, each.lock("x")) for each in (second, third, first)]
    assert await before.release()
    hold = await soon(waiting.pop(0))
    server.kill()
    await asyncio.to_thread(server.start)
    await (await soon(first.lock("another").acquire(), 10)).release()
    await queued(first, 2)
    assert not any(each.done() for each in waiting)
    for entering in asyncio.as_completed(waiting, timeout=5):
        assert await hold.release()
        before, hold = hold, await entering
        assert hold.fence > before.fence
    assert await hold.release()


async def test_a_withdrawal_skips_the_flush_only_if_it_is_plain_and_there_is_no_synchronous_standby(own, open_client):
    server = await own(Postgres(*QUICK, "synchronous_commit=local"))
    client = open_client(server.url)
    assert await is_free(client)
    await execute(server.url, NOTE_COMMITS)
    assert await is_free(client)
    async with client.lock("x", min_hold=0.01):
        await asyncio.sleep(0.3)
    await execute(server.url, "ALTER SYSTEM SET synchronous_standby_names = 'standby'", "SELECT pg_reload_conf()")
    await eventually(lambda: value(server.url, "SHOW synchronous_standby_names"))
    assert await is_free(open_client(server.url))
    settings = await value(server.url, "SELECT array_agg(setting ORDER BY n) FROM commits")
    assert settings == ["local", "off", "local", "local", "local", "local"]
