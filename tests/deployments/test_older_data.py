"""A SQL server is given data so old that its holder's ticket seems to have run out."""

import contextlib

import pytest

from ..helpers import enqueue, eventually, soon
from ..lab.relay import Relay
from ..lab.sites import Site
from .test_mysql import Database
from .test_sql import direct

AGE = "UPDATE aiolocks_tickets SET expires = CASE WHEN granted THEN 0 ELSE expires END"
SIGNS = {
    ("mariadb", "dump"): "UPDATE aiolocks_tickets SET seal = NULL",
    ("mariadb", "replica"): "UPDATE aiolocks_lives SET run = 'another', home = 'another'",
    ("postgres", "dump"): "UPDATE aiolocks_seal SET one = true",
    ("postgres", "replica"): "DELETE FROM aiolocks_seal",
}


@pytest.fixture(params=["dump", "replica"])
async def older(request, site, namespace):
    """The URL of a new database, and a function that makes its tables look like those of an old dump or replica."""
    sign = SIGNS[site.name, request.param]
    if site.name == "mariadb":
        with (database := Database(site, namespace)).admin:

            async def restore():
                database.sql("BEGIN", AGE, sign, "COMMIT")

            yield database.url, restore
    else:
        async with direct(site.url) as admin:
            await admin.execute(f"CREATE DATABASE {namespace}")
        async with direct(url := site.url.removesuffix("postgres") + namespace) as admin:
            yield url, lambda: admin.execute(f"{AGE}, soonest = NULL; {sign}")


@pytest.mark.on("postgres", "mariadb")
@pytest.mark.parametrize("first", ["newcomer", "waiter", "listing"])
async def test_a_restored_waiter_does_not_take_the_place_of_a_holder_that_has_renewed_since(
    site, older, open_client, first
):
    url, restore = older
    client = open_client(url)
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay(Site(site.name, url, site.ports))) for _ in range(3)]
        holders, silent, waiters = relays
        hold = await open_client(holders.url).lock("x").acquire()
        waiter = open_client(waiters.url)
        waiting = [await enqueue(client, each.lock("x")) for each in (open_client(silent.url), waiter)]
        for relay in relays:
            relay.go_dark()
        await restore()
        if first == "newcomer":
            assert await client.lock("x").try_acquire() is None
        if first != "waiter":
            await client.names()  # which sweeps
        waiters.restore(deliver=False)
        waiters.reset()  # so that it renews its ticket before it has heard anything
        assert await waiter.lock("another").try_acquire() is None
        holders.restore()

        async def is_decided():
            return hold.lost or [each.fence for each in (await client.inspect("x")).holders] == [hold.fence]

        await eventually(is_decided)
        for each in waiting:
            each.cancel()
        silent.restore()
        assert await hold.release()


@pytest.mark.on("postgres", "mariadb")
async def test_a_dead_holder_is_not_kept_for_the_lease_of_whoever_first_meets_the_older_data(site, older, open_client):
    url, restore = older
    with Relay(Site(site.name, url, site.ports)) as relay:
        await open_client(relay.url, lease=1).lock("x").acquire()
        relay.go_dark()
        await restore()
        assert await (await soon(open_client(url, lease=600).lock("x").acquire(), 8)).release()
