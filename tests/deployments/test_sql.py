import asyncio
import contextlib
import logging
import sqlite3
import subprocess
import sys
from functools import partial
from urllib.parse import quote

import asyncpg
import pytest

import aiolocks
from aiolocks import timing
from aiolocks.backends import Settings
from aiolocks.backends.sql import pgtables, postgres
from aiolocks.backends.sql.database import Change
from aiolocks.backends.sql.file import File
from aiolocks.backends.sql.pgurl import PgUrl

from ..helpers import Contention, Holder, enqueue, eventually, is_free, soon
from ..lab.install import ROOT
from ..lab.relay import Relay
from ..lab.servers import Postgres
from ..lab.sites import Site


@contextlib.asynccontextmanager
async def direct(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        await connection.close()


def bare(url, namespace, owner):
    """One of the back end's connections, with no client above it."""
    url = PgUrl.parse(url)
    return postgres.Postgres.connect(url, url.hosts[0], Settings(30, namespace, "", owner), None, lambda: None)


@pytest.fixture
async def database(site, namespace):
    """The URL of a new, empty database."""
    async with direct(site.url) as admin:
        await admin.execute(f"CREATE DATABASE {namespace}")
    return site.url.removesuffix("postgres") + namespace


@pytest.mark.on("pgbouncer")
async def test_a_pooler_does_not_hand_half_a_request_to_another_client(site, database, open_client):
    with Relay(Site(site.name, database, site.ports)) as relay:
        clients = {name: open_client(relay.url, label=name) for name in "abc"}
        holds = [await client.lock(name).acquire() for name, client in clients.items()]
        relay.straggle = 0.02
        seen = await soon(asyncio.gather(*(client.inspect(name) for client in clients.values() for name in clients)))
        assert [[holder.label for holder in each.holders] for each in seen] == [["a"], ["b"], ["c"]] * 3
        assert all(await asyncio.gather(*(hold.release() for hold in holds)))


@pytest.mark.on("pgbouncer")
async def test_a_client_that_dies_behind_a_pooler_leaves_no_answer_for_another_program(database, namespace):
    connection, bystanders = [await bare(database, namespace, owner) for owner in "ab"]
    answered = asyncio.Event()
    connection.turns.add("SELECT pg_sleep(0.1)", lambda reply: answered.set())
    connection.turns.add("SELECT 'stray', pg_sleep(1)", lambda reply: None)
    await answered.wait()
    connection.abort()
    await asyncio.sleep(0.1)
    for _ in range(5):  # once round the pool
        assert await bystanders.ask(bystanders.script, "SELECT 'own'") == [["own"]]
    bystanders.abort()


@pytest.mark.on("pgbouncer")
async def test_a_last_withdrawal_does_not_wait_behind_a_pooler_for_a_loop_that_stops(site, database, open_client):
    async def fail():
        async with client.lock("x"), client.lock("y"):
            relay.lag = 0.1
            raise asyncio.CancelledError

    with Relay(Site(site.name, database, site.ports)) as relay:
        client, runner = open_client(relay.url), asyncio.Runner()
        await asyncio.to_thread(pytest.raises, asyncio.CancelledError, runner.run, fail())
        assert await is_free(open_client(database))
        await asyncio.to_thread(runner.close)


@pytest.mark.on("pgbouncer")
async def test_cancellations_behind_a_pooler_share_requests_that_go_in_turn(site, database, open_client, monkeypatch):
    def send(wire, *request, **options):
        real(wire, *request, **options)
        under_way.append((len(wire.pending), len(wire.turns._steps)))

    with Relay(Site(site.name, database, site.ports)) as relay:
        client, real, under_way = open_client(relay.url), postgres.Postgres.send, []
        async with client.lock("x"):
            holders = [await Holder.of(client.lock(str(number))) for number in range(20)]
            monkeypatch.setattr(postgres.Postgres, "send", send)
            relay.lag = 0.05
            for holder in holders:
                holder.task.cancel()
                await asyncio.sleep(0)
    assert set(under_way) == {(1, 0)}


@pytest.mark.on("pgbouncer")
@pytest.mark.parametrize("how", ["a timeout inside", "a return in a stall"])
async def test_a_withdrawal_overtakes_questions_behind_a_pooler_for_a_loop_that_stops(site, database, open_client, how):
    async def job():
        kept.append(await client.lock("kept").acquire())
        with contextlib.suppress(aiolocks.LockTimeout):
            async with client.lock("x"):
                relay.go_dark()
                for name in "ab":
                    kept.append(asyncio.create_task(client.inspect(name)))
                    await asyncio.sleep(0.02)
                if how == "a timeout inside":
                    raise aiolocks.LockTimeout("timed out")

    with Relay(Site(site.name, database, site.ports)) as relay:
        client, runner, kept = open_client(relay.url), asyncio.Runner(), []
        await asyncio.to_thread(runner.run, job())
        [session] = client._sessions.by_loop.values()
        assert len(session.backend.link.connection.pending) == 2  # the second question still waits
        relay.restore(deliver=True)
        assert await is_free(open_client(database))
        await asyncio.to_thread(runner.close)


@pytest.mark.on("pgbouncer")
async def test_questions_behind_a_pooler_share_a_round_trip(site, database, open_client):
    with Relay(Site(site.name, database, site.ports)) as relay:
        client, names = open_client(relay.url), [str(number) for number in range(200)]
        hold = await client.lock_all(names[::3]).acquire()
        relay.lag, before = 0.02, relay.requests
        listed, *queues = await asyncio.gather(client.names(), *map(client.inspect, names))
        assert relay.requests - before < 20 and listed == sorted(names[::3])
        assert {queue.name: each.fence for queue in queues for each in queue.holders} == hold.fences


@pytest.mark.on("pgbouncer")
async def test_evictions_behind_a_pooler_do_not_hold_up_a_renewal(site, database, open_client):
    with Relay(Site(site.name, database, site.ports)) as relay:
        client, other, names = open_client(relay.url, lease=3), open_client(database), list(map(str, range(80)))
        holds = await asyncio.gather(*(other.lock(name).acquire() for name in names))
        async with client.lock("x"):
            relay.lag = 0.02
            evicted = await asyncio.gather(*(client.force_release(name, at_once=True) for name in names))
        assert sum(evicted) == len(holds)


@pytest.mark.on("postgres", "pgbouncer")
async def test_text_stays_text_whatever_the_database_is_set_to(database, namespace, open_client):
    schema = "it's \\ $1"
    async with direct(database) as admin:
        await admin.execute(f'CREATE SCHEMA "{schema}"')
        for setting in "bytea_output = escape", "standard_conforming_strings = off":
            await admin.execute(f"SET {setting}; ALTER DATABASE {namespace} SET {setting}")
    client = open_client(f"{database}?search_path=%22{quote(schema)}%22", label=schema)
    async with client.lock(schema):
        assert await client.names() == [schema]
        assert [holder.label for holder in (await client.inspect(schema)).holders] == [schema]


async def test_a_crash_keeps_holders_and_fences(own, open_client):
    server = await own(Postgres("synchronous_commit=off", "wal_writer_delay=10s"))
    clients = [open_client(server.url, lease=4), open_client(server.url, lease=4)]
    async with Contention(clients) as contention:
        assert await is_free(clients[0], "released")
        hold = await clients[0].lock("kept").acquire()
        server.kill()
        await asyncio.to_thread(server.start)
        assert await clients[1].lock("kept").try_acquire() is None
        assert (await clients[1].inspect("released")).holders == []
    assert await hold.release() and contention.losses == 0


@pytest.mark.on("postgres")
async def test_many_start_at_once_and_no_rows_remain(database, open_client):
    clients = [open_client(database) for _ in range(12)]
    assert all(await asyncio.gather(*map(is_free, clients)))
    async with direct(database) as admin:
        assert await admin.fetchval("SELECT count(*) FROM aiolocks_tickets") == 0
        async with clients[0].lock("x") as first:
            busy = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state <> 'idle'"
            assert await admin.fetchval(f"{busy} AND backend_type = 'client backend'") == 1  # this very query
        await admin.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        async with clients[0].lock("x") as second:
            assert second.fence > first.fence
        await admin.execute("UPDATE aiolocks_format SET version = 2")
    with pytest.raises(aiolocks.BackendError, match="format version 2"):
        await open_client(database).names()


@pytest.mark.on("postgres", "sqlite")
async def test_a_dead_holders_row_goes_though_its_name_is_never_used_again(site, connect, process, namespace):
    child = await process("hold", lease=1)
    await child.stdout.readline()
    child.kill()
    await asyncio.sleep(1.1)
    assert await is_free(await connect(), "another")
    query = "SELECT count(*) FROM aiolocks_tickets WHERE namespace = $1"
    if site.name == "sqlite":
        with contextlib.closing(sqlite3.connect(site.url.removeprefix("sqlite:///"))) as file:
            assert file.execute(query, {"1": namespace.encode()}).fetchone() == (0,)
    else:
        async with direct(site.url) as admin:
            assert await admin.fetchval(query, namespace.encode()) == 0


@pytest.mark.on("postgres")
async def test_a_role_that_may_not_create_tables_follows_the_docs(database, open_client):
    url = database.replace("postgres@", "guarded:s3@cret@")
    async with direct(database) as admin:
        await admin.execute("CREATE ROLE guarded LOGIN PASSWORD 's3@cret'")
        await admin.execute("ALTER ROLE guarded SET default_transaction_isolation = 'serializable'")
        with pytest.raises(aiolocks.BackendError, match="no permission to create the tables"):
            await open_client(url).names()
        page = (ROOT / "docs/deployments.md").read_text()
        files = ["schema.sql", "postgres_schema.sql", "postgres_record.sql"]
        assert all(f"(../aiolocks/backends/sql/{file})" in page for file in files)
        await admin.execute(pgtables.SCHEMA + page.split("```sql")[1].split("```")[0].replace("my_app", "guarded"))
    async with Contention([open_client(url), open_client(url)]):
        assert await open_client(url).names() == ["x"]
    for wrong, cause in [(url.replace("s3@cret", "hunter2"), "password"), (f"{url}x", "does not exist")]:
        with pytest.raises(aiolocks.BackendError, match=cause) as caught:
            await soon(open_client(wrong).names())
        assert type(caught.value) is aiolocks.BackendError and "hunter2" not in str(caught.value)


@pytest.mark.on("postgres")
@pytest.mark.parametrize("step", ["release", "try"])
async def test_a_lone_step_sees_a_ticket_whose_commit_is_under_way(database, open_client, step):
    quick, slow = open_client(database), open_client(database, label="slow")
    assert await is_free(quick)
    hold = await quick.lock("x").acquire() if step == "release" else None

    async def blocked():
        here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        return await admin.fetchval(f"SELECT count(*) FROM pg_locks WHERE NOT granted AND {here}")

    async def has_stepped():
        return stepping.done() or await blocked() > 1

    async with direct(database) as admin:
        await admin.execute("""
            CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN SET LOCAL lock_timeout = 0; PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON aiolocks_tickets INITIALLY DEFERRED
            FOR EACH ROW WHEN (new.label = 'slow') EXECUTE FUNCTION stall();
            SELECT pg_advisory_lock(7);
        """)
        taking = asyncio.create_task(slow.lock("x").acquire())
        await eventually(blocked)
        stepping = asyncio.create_task(hold.release() if hold else quick.lock("x").try_acquire())
        await eventually(has_stepped)
    assert await stepping is (True if hold else None)
    assert await (await soon(taking)).release()


@pytest.mark.on("postgres")
@pytest.mark.parametrize("tickets", [1, 2])
async def test_a_batch_from_a_dropped_connection_places_nothing(database, open_client, namespace, tickets):
    assert await is_free(client := open_client(database))
    database = await bare(database, namespace, namespace)
    try:
        first = Change(namespace, 1, True, False, {}, {f"{namespace}:0": b"0"}, {}, [])
        await database.ask(database.step, first)
        put = {f"{namespace}:{number}": b"%d" % number for number in range(tickets)}
        for epoch, placed in [(0, 0), (1, tickets)]:
            change = Change(namespace, epoch, False, False, {}, {}, put, [1] * tickets, first.sighting.record)
            await database.reply_to(partial(database.step, change))
            assert len(await client.names()) == placed
    finally:
        database.abort()


def test_without_asyncpg_the_error_says_what_to_install():
    code = "import sys, aiolocks; sys.modules['asyncpg'] = None; aiolocks.connect('postgresql://localhost')"
    assert "aiolocks[postgres]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.fixture
def file(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "locks.db", isolation_level=None)) as connection:
        yield connection


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/locks.db"


async def test_a_busy_file_blocks_neither_the_loop_nor_the_caller(url, file, open_client):
    assert all(await asyncio.gather(*(is_free(open_client(url)) for _ in range(8))))
    file.execute("BEGIN IMMEDIATE")
    taking = asyncio.create_task(is_free(open_client(url)))
    await asyncio.sleep(1)
    assert not taking.done()
    file.execute("COMMIT")
    assert await taking
    file.execute("UPDATE aiolocks_format SET version = 2")
    with pytest.raises(aiolocks.BackendError, match="format version 2"):
        await open_client(url).names()


@pytest.mark.parametrize("pause", [1e-6, 3e-6, 1e-5, 3e-5])
async def test_polling_goes_on_when_a_pause_ends_before_it_has_begun(url, open_client, monkeypatch, pause):
    monkeypatch.setattr(timing, "FIRST_POLL", pause)  # as on a machine whose processors are all taken

    async def take_turns(lock):
        for _ in range(150):
            async with lock:
                await asyncio.sleep(0)

    clients = [open_client(url, lease=3600) for _ in range(3)]
    await soon(asyncio.gather(*(take_turns(client.lock("x")) for client in clients)), 30)
    assert await clients[0].names() == []


async def test_tickets_from_before_a_reboot_are_void(url, file, open_client):
    assert await is_free(open_client(url))
    later = file.execute("UPDATE aiolocks_clock SET latest = latest + 1e9 RETURNING latest").fetchall()[0][0]
    file.execute("INSERT INTO aiolocks_tickets VALUES (?, ?, 'old:1', 1, 1, true, 1, ?, '')", (b"n", b"x", later))
    assert await is_free(open_client(url, namespace="n"))


async def test_a_relative_path_is_fixed_at_connect_and_a_bad_one_is_named(tmp_path, open_client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = open_client("sqlite:///my locks.db")
    monkeypatch.chdir("/")
    async with client.lock("x"):
        waiter = await enqueue(client, open_client(f"sqlite:///{tmp_path}/my%20locks.db").lock("x"))
    await eventually(waiter.done)
    await waiter.result().release()
    (tmp_path / "text").write_text("not a database" * 100)
    for name, cause in [("missing/locks.db", "unable to open"), ("text", "not a database")]:
        with pytest.raises(aiolocks.BackendError, match=f"{name}.*{cause}"):
            await open_client(f"sqlite:///{tmp_path}/{name}").names()


@pytest.mark.on("postgres")
async def test_a_locked_table_piles_up_no_connections(database, open_client):
    client = open_client(database, lease=2)
    assert await is_free(client)
    async with direct(database) as admin, admin.transaction():
        await admin.execute("LOCK TABLE aiolocks_tickets")
        with pytest.raises(aiolocks.BackendUnavailable):
            await client.lock("x").acquire()
        assert (
            await admin.fetchval(
                "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'aiolocks_tickets'::regclass"
            )
            <= 2
        )
    assert await is_free(client)


@pytest.mark.on("postgres")
async def test_a_statement_that_fails_at_its_first_use_costs_no_connection(database, open_client, caplog):
    caplog.set_level(logging.INFO, "aiolocks")
    client = await open_client(database).__aenter__()
    async with direct(database) as admin, admin.transaction():
        await admin.execute("LOCK TABLE aiolocks_tickets")
        asking = asyncio.create_task(client.inspect("x"))
        await asyncio.sleep(1)  # past its lock_timeout
    assert (await soon(asking)).holders == [] and caplog.messages == []


async def test_polling_stops_with_the_last_waiter(url, open_client, monkeypatch):
    client, looks = open_client(url), []
    async with client.lock("x"):
        waiter = await enqueue(client, client.lock("x"))
    assert await (await waiter).release()
    await asyncio.sleep(0.1)
    monkeypatch.setattr(File, "changes", lambda file: looks.append(file))
    await asyncio.sleep(0.1)
    assert looks == []
