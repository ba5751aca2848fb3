"""What a client does when its network goes dark, resets, lags or loses a reply."""

import asyncio
import time

import pytest

import aiolocks

from .helpers import Holder, emptied, enqueue, eventually, is_free, queued, soon


async def test_a_holder_in_the_dark_is_stopped_before_its_rival_enters(connect, relay):
    holder = await Holder.of((await connect(relay, lease=1.5)).lock("x"))
    rival = (await connect()).lock("x", timeout=4)
    await asyncio.sleep(0.6)
    relay.go_dark()
    async with rival as hold:
        assert holder.stopped is not None and holder.hold.lost
        assert hold.fence > holder.hold.fence
    assert "not renewed" in (await holder.task).reason


@pytest.mark.parametrize("deliver", [True, False])
async def test_a_blip_disturbs_no_holder_and_no_waiter(connect, relay, deliver):
    client, other = await connect(relay, lease=3), await connect()
    hold = await client.lock("x").acquire()
    began = time.monotonic()
    first, second = await enqueue(other, client.lock("x")), await enqueue(other, other.lock("x"))
    await asyncio.sleep(began + 0.9 - time.monotonic())  # the worst moment: just before a renewal
    relay.go_dark()
    await asyncio.sleep(0.9)
    relay.restore(deliver=deliver)
    await asyncio.sleep(1.8)
    assert not first.done() and not second.done()
    assert await hold.release()
    assert await (await soon(first)).release()
    assert await (await soon(second)).release()


async def test_a_waiter_whose_link_drops_at_the_release_enters_on_reconnecting(connect, make, relay):
    holder, client = await connect(), await connect(relay)
    hold = await make(holder, "x").acquire()
    waiter = await enqueue(holder, make(client, "x"))
    relay.go_dark()
    await hold.release()
    relay.reset()
    relay.restore()
    assert await (await soon(waiter)).release()


@pytest.mark.parametrize("busy", [False, True])
async def test_a_lost_reply_to_an_acquire_leaves_one_ticket(connect, make, relay, busy):
    client, other = await connect(relay), await connect()
    assert await is_free(client)
    first = busy and await other.lock("x").acquire()
    relay.lose_next_reply()
    taking = asyncio.create_task(make(client, "x").acquire())
    if first:
        await eventually(lambda: not relay.armed)
        await queued(client, 1)
        await first.release()
    hold = await soon(taking)
    queue = await other.inspect("x")
    assert not relay.armed and [entry.fence for entry in queue.holders + queue.waiters] == [hold.fence]
    assert await hold.release()
    await emptied(other)


async def test_a_lost_reply_to_a_release_is_no_loss(connect, make, relay):
    async with make(await connect(relay), "x"):
        relay.lose_next_reply()
    assert not relay.armed and await is_free(await connect())


async def test_a_request_that_arrives_after_its_withdrawal_leaves_no_ghost(connect, make, relay):
    client, other = await connect(relay), await connect()
    assert await is_free(client)
    await emptied(other)
    relay.strand_next_request()
    assert await (await soon(make(client, "x").acquire())).release()
    await asyncio.sleep(0.3)  # for Redlock, whose majority has not waited for the server that was reset
    relay.deliver_stranded()
    await asyncio.sleep(0.2)
    assert await other.names() == []


async def test_cancelling_while_the_grant_is_on_its_way_frees_the_lock(connect, make, relay):
    client, other = await connect(relay), await connect()
    assert await is_free(client)
    relay.lag = 0.15
    taking = asyncio.create_task(make(client, "x").acquire())
    await eventually(other.lock("x").is_locked)
    assert taking.cancel()
    assert await is_free(other)


async def test_an_exit_waits_a_second_at_most_and_finishes_in_the_background(connect, make, relay):
    client, other = await connect(relay), await connect()
    async with make(client, "x"):
        relay.go_dark()
        began = time.monotonic()
    assert time.monotonic() - began < 1.3
    assert await other.lock("x").is_locked()
    relay.restore(deliver=False)
    assert await is_free(other)


async def test_an_exit_that_stops_waiting_has_sent_its_withdrawal_though_the_loop_stops(connect, open_client, relay):
    async def job():
        async with client.lock("x"):
            relay.go_dark()
            for name in "abcde":  # each in a batch of its own, until no more are sent
                waiters.append(asyncio.create_task(client.lock(name).acquire()))
                await asyncio.sleep(0.01)

    client, runner, waiters = open_client(relay.url), asyncio.Runner(), []
    await asyncio.to_thread(runner.run, job())
    relay.restore(deliver=True)
    assert await is_free(await connect())
    await asyncio.to_thread(runner.close)


@pytest.mark.on("redis")
@pytest.mark.parametrize("bystander", [True, False])
async def test_a_crowd_of_late_exits_is_hurried_together_and_not_ahead_of_renewals(connect, relay, bystander):
    client, flushes = await connect(relay, lease=10), []
    holds = await asyncio.gather(*(client.lock(str(number)).acquire() for number in range(3000 + bystander)))
    [session] = client._sessions.by_loop.values()
    session.backend.flush = flushes.append
    relay.go_dark()
    await asyncio.gather(*(hold.release() for hold in holds[:3000]))
    assert sum(flushes) < 100
    assert any(lane.withdrawals for lane in session.machine.outbox.lanes.values()) == bystander
    relay.restore(deliver=True)


async def test_a_cancelled_holder_whose_link_has_dropped_strands_nothing(connect, make, relay):
    holder = await Holder.of(make(await connect(relay), "x"))
    relay.reset()
    holder.task.cancel()
    assert await is_free(await connect())


async def test_waiters_hear_of_an_outage_and_the_client_recovers(connect, make, relay):
    client, other = await connect(relay, lease=1.5), await connect()
    async with other.lock("x"):
        waiter = await enqueue(other, make(client, "x"))
        relay.go_dark()
        calls = [
            waiter,
            make(client, "y").acquire(),
            make(client, "y").acquire(timeout=0.1),
            make(client, "y").try_acquire(),
            client.lock_all(["y", "z"]).acquire(),
            client.inspect("x"),
            client.names(),
        ]
        outcomes = await soon(asyncio.gather(*calls, return_exceptions=True), 4)
        assert [type(each) for each in outcomes] == [aiolocks.BackendUnavailable] * len(calls)
        assert waiter.exception().name == "x"
    relay.restore(deliver=False)
    assert await is_free(client)


async def test_a_timeout_in_the_dark_is_not_reported_as_busy(connect, relay):
    client, other = await connect(relay), await connect()
    async with other.lock("x"):
        waiter = asyncio.create_task(client.lock("x").acquire(timeout=1))
        await queued(other, 1)
        relay.go_dark()
        with pytest.raises(aiolocks.BackendUnavailable):
            await soon(waiter)


async def test_close_is_quick_when_the_server_is_gone(connect, relay):
    client = await connect(relay)
    hold = await client.lock("x").acquire()
    relay.go_dark()
    question = asyncio.create_task(client.inspect("x"))
    await asyncio.sleep(0.05)
    await soon(client.aclose(), 2.1)
    assert hold.lost
    with pytest.raises(aiolocks.ClientClosed):
        await question


async def test_a_silent_address_fails_within_five_seconds(open_client, relay):
    relay.go_dark()
    with pytest.raises(aiolocks.BackendUnavailable, match="127.0.0.1"):
        await soon(open_client(relay.url).lock("x").acquire(), 5)


async def test_a_slow_network_is_no_outage(connect, relay):
    relay.lag = 0.04
    async with (await connect(relay, lease=3)).lock("x") as hold:
        await asyncio.sleep(3)
    assert not hold.lost


@pytest.mark.on("redis", "zookeeper", "postgres")
async def test_a_steady_stream_of_releases_does_not_hold_up_a_renewal(connect, relay):
    client = await connect(relay, lease=3)
    async with client.lock("x") as hold, asyncio.TaskGroup() as group:
        others = await asyncio.gather(*(client.lock(str(number)).acquire() for number in range(190)))
        relay.lag = 0.025
        for other in others:
            group.create_task(other.release())
            await asyncio.sleep(0.015)
    assert not hold.lost


@pytest.mark.without("pgbouncer", "mariadb")
async def test_waiting_is_silent_and_a_release_wakes_only_whom_it_admits(connect, relay):
    other = await connect()
    hold = await other.lock("x").acquire()
    first, second = await enqueue(other, other.lock("x")), await enqueue(other, other.lock("x"))
    last = await enqueue(other, (await connect(relay)).lock("x"))
    await asyncio.sleep(0.6)
    before = relay.requests, relay.replies
    await hold.release()
    hold = await soon(first)
    await asyncio.sleep(1)
    assert (relay.requests, relay.replies) == before
    await hold.release()
    await (await soon(second)).release()
    await (await soon(last)).release()
