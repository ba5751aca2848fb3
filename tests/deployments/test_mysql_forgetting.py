"""MySQL or MariaDB loses tickets."""

import asyncio
import contextlib
import itertools

import pymysql
import pytest

import aiolocks

from ..helpers import Holder, enqueue, eventually, is_free, queued, soon
from ..lab.relay import Relay
from ..lab.servers import HOST
from ..lab.sites import Site
from .test_mysql import database, on_both, on_mariadb, start  # noqa: F401

# ruff: noqa: F811

LEASE = 4
TABLES = ["aiolocks_tickets", "aiolocks_lives", "aiolocks_fences", "aiolocks_reconnects"]


def emptyings(name):
    return {
        "tickets": ["TRUNCATE aiolocks_tickets"],
        "lives": ["DELETE FROM aiolocks_lives"],
        "all": [f"TRUNCATE {table}" for table in TABLES],
        "database": [f"DROP DATABASE {name}", f"CREATE DATABASE {name}", f"USE {name}"],
    }


@contextlib.asynccontextmanager
async def one_holder(open_client, urls, ports):
    """The block is the fault. A rival must then enter after the holder, and a holder in reach must keep its lock.

    `urls` has one for each case: whether the holder is cut off, and what the rival has done before.
    """

    async def hold(cut, knew, url):
        relay, rival = stack.enter_context(Relay(Site("mysql", url, ports))), open_client(url, lease=LEASE)
        if knew != "nothing":
            await (is_free(rival) if knew == "used" else rival.names())
        return cut, relay, rival, await Holder.of(open_client(relay.url, lease=LEASE).lock("x"))

    async def judge(cut, relay, rival, holder):
        entering = asyncio.create_task(rival.lock("x").acquire())
        if not cut:
            await queued(rival, 1, seconds=3 * LEASE)
            assert not holder.task.done() and not entering.done()
            holder.task.cancel()
        hold = await soon(entering, 3 * LEASE)
        assert holder.stopped is not None and hold.fence > holder.hold.fence and await hold.release()

    with contextlib.ExitStack() as stack:
        cases = await asyncio.gather(*(hold(*case, url) for case, url in urls.items()))
        for cut, relay, *_ in cases:
            if cut:
                relay.go_dark()
        yield
        await asyncio.gather(*itertools.starmap(judge, cases))


@on_mariadb
@pytest.mark.parametrize("emptying", ["tickets", "all", "database"])
async def test_emptied_tables_admit_nobody_before_a_holder_that_is_cut_off(site, database, open_client, emptying):
    async with one_holder(open_client, {(True, "nothing"): database.url}, site.ports):
        database.sql(*emptyings(database.name)[emptying])


@on_both
async def test_emptying_with_all_in_reach_costs_no_lease(database, open_client):
    holder, rival, idle = (open_client(database.url) for _ in range(3))
    assert all(await asyncio.gather(is_free(rival), is_free(idle)))
    hold = await holder.lock("x").acquire()
    for statements in emptyings(database.name).values():
        database.sql(*statements)
        assert await is_free(rival, "another") and await rival.lock("x").try_acquire() is None
    assert await hold.release()


@on_both
async def test_a_dump_that_is_restored_in_place_is_noticed(site, database, open_client):
    async with open_client(database.url, lease=LEASE) as client:
        assert await is_free(client)
    dump = await database.client("mysqldump")
    async with one_holder(open_client, {(True, "nothing"): database.url}, site.ports):
        await database.client("mysql", script=dump)


@on_mariadb
async def test_a_waiter_that_a_restore_admits_does_not_enter(site, database, open_client):
    """Its poll finds a grant, given when the restored holder's ticket ran out, while a later holder is cut off."""
    client = open_client(database.url)
    with database.relay() as relay:
        holder = await Holder.of(open_client(relay.url, lease=LEASE).lock("x"))
        waiting = await enqueue(client, client.lock("x"))
        relay.go_dark()
        database.sql("BEGIN", "DELETE FROM aiolocks_tickets WHERE granted OR seal")
        database.sql("UPDATE aiolocks_tickets SET granted = 1, news = SUBSTRING_INDEX(ticket, ':', 1)", "COMMIT")
        assert await soon(waiting, 3 * LEASE) and holder.stopped is not None


@on_mariadb
async def test_a_move_to_another_server_admits_nobody_early(site, start, open_client):
    """A replica is promoted with older data. Its database `locks` has no tables, and so stands for an empty server."""
    server, spare = await asyncio.gather(start("log-bin=log"), start("read-only"))
    cases = {(cut, knew): f"older_{cut}_{knew}" for cut in (False, True) for knew in ("nothing", "used")}
    server.sql(*(f"CREATE DATABASE {name}" for name in cases.values()))
    hosts = f"mysql://root@{HOST}:{server.port},{HOST}:{spare.port}"
    urls = {case: f"{hosts}/{name}" for case, name in (cases | {(True, "met"): "locks"}).items()}
    assert all(await asyncio.gather(*(is_free(open_client(urls[case], lease=LEASE)) for case in cases)))
    change = f"CHANGE MASTER TO MASTER_HOST = '{HOST}', MASTER_PORT = {server.port}, MASTER_USER = 'root'"
    if site.name == "mysql":
        change = change.replace("MASTER TO", "REPLICATION MASTER TO").replace("MASTER", "SOURCE")
    spare.sql(change, "START REPLICA")
    server.sql("CREATE DATABASE caught_up")
    await eventually(lambda: spare.sql("SHOW DATABASES LIKE 'caught_up'"), 20)
    spare.sql("STOP REPLICA")
    with pytest.raises(aiolocks.BackendUnavailable, match="read-only"):
        await open_client(spare.url).lock("x").acquire()
    assert not spare.sql("SHOW TABLES IN locks")
    async with one_holder(open_client, urls, [server.port, spare.port]):
        server.sql("SET GLOBAL read_only = 1")  # its connections stay, and root could write on
        spare.sql("SET GLOBAL read_only = 0")


@on_mariadb
async def test_a_crash_costs_a_lease_only_if_commits_may_be_lost(start, open_client):
    server = await start()
    holder, waiter = open_client(server.url), open_client(server.url)
    hold = await holder.lock("x").acquire()
    waiting = await enqueue(holder, waiter.lock("x"))
    before = await waiter.inspect("x")
    await asyncio.to_thread(lambda: (server.kill(), server.start()))
    assert await is_free(open_client(server.url), "another")
    assert await hold.release() and (await soon(waiting)).fence == before.waiters[0].fence

    server.settings.append("innodb-flush-log-at-trx-commit=0")
    await asyncio.to_thread(lambda: (server.kill(), server.start()))
    assert await open_client(server.url).lock("another").try_acquire() is None


@on_mariadb
async def test_a_procedure_is_made_again_though_polls_do_without_it(database, open_client):
    client = open_client(database.url)
    hold = await client.lock("x").acquire()
    waiting = await enqueue(client, client.lock("x"))
    database.sql("DROP PROCEDURE aiolocks_batch")
    await hold.release()
    assert await (await soon(waiting)).release()


@on_mariadb
async def test_a_client_with_no_tickets_is_not_waited_for(database, open_client):
    with database.relay() as relay:
        assert await is_free(open_client(relay.url))
        relay.go_dark()
        database.sql("TRUNCATE aiolocks_tickets")
        assert await is_free(open_client(database.url))


@on_both
async def test_a_batch_frees_its_stripes_though_a_restore_drops_a_procedure_under_it(database, open_client):
    async with open_client(database.url):
        pass
    stripe = "CONCAT(@aiolocks, ' stripe ', ASCII('a'))"
    gone_by_the_release = f"IF takes THEN DO GET_LOCK({stripe}, 0); ELSE CALL aiolocks_dropped(); END IF"
    database.sql(
        "DROP PROCEDURE aiolocks_lock",
        f"CREATE PROCEDURE aiolocks_lock(stripes BLOB, takes BOOL) BEGIN {gone_by_the_release}; END",
        "CALL aiolocks_join(1)",
    )
    with pytest.raises(pymysql.Error, match="aiolocks_dropped"):
        database.sql("CALL aiolocks_batch('', '', 0, FALSE, 1, 'a', '', '', FALSE, TRUE, NULL, FALSE, FALSE)")
    assert database.sql(f"SELECT IS_FREE_LOCK({stripe})") == ((1,),)
