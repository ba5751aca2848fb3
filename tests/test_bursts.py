"""More work at once than the link can carry."""

import asyncio
from collections import Counter

import pytest

from .helpers import Holder


@pytest.mark.heavy
@pytest.mark.sampled(1)
@pytest.mark.on("redis", "zookeeper", "postgres")
async def test_a_burst_on_a_slow_link_just_waits_and_costs_no_holder_its_lock(site, connect, relay):
    count = 40_000 if site.name == "redis" else 15_000  # several leases of work for each
    client = await connect(relay, lease=4)
    bystander = await Holder.of(client.lock("x"))
    relay.lag = 0.1

    async def take(name):
        async with client.lock(name):
            return "entered"

    tasks = []
    for number in range(count):
        tasks.append(asyncio.create_task(take(str(number))))
        if number % 4000 == 0:  # starting them all in one turn would itself block a slow machine's loop for a lease
            await asyncio.sleep(0)
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    tally = Counter(each if isinstance(each, str) else type(each).__name__ for each in outcomes)
    assert (tally, bystander.hold.lost) == ({"entered": count}, False)
    bystander.task.cancel()


@pytest.mark.on("memory")
async def test_a_round_of_renewal_is_neither_skipped_for_a_backlog_nor_piled_on_it(connect):
    client = await connect()
    async with client.lock("busy"), client.lock("quiet"):
        [session] = client._sessions.by_loop.values()
        outbox, (busy, quiet) = session.machine.outbox, session.machine.tickets.values()
        for _ in range(5):
            outbox.renew(busy)
        for _ in range(10):
            outbox.renew_all()
            assert quiet in quiet.lane.renewals and len(quiet.lane.renewals) <= 4
