"""Read-write locks, semaphores, lock_all, the decorator, leaders, and looking inside."""

import asyncio
import inspect
import random
import time
from datetime import UTC, datetime

import pytest

import aiolocks

from .helpers import Contention, Holder, emptied, enqueue, eventually, forever, is_free, queued, rising, soon

shared_kinds = pytest.mark.without("redlock")


@shared_kinds
async def test_a_semaphore_admits_exactly_its_limit(connect):
    clients = [await connect() for _ in range(4)]
    inside, fullest, full = 0, 0, asyncio.Event()

    async def take(client):
        nonlocal inside, fullest
        async with client.semaphore("x", 5):
            inside += 1
            fullest = max(fullest, inside)
            if inside == 5:
                full.set()
            await full.wait()
            await asyncio.sleep(random.uniform(0, 0.01))
            inside -= 1

    await soon(asyncio.gather(*(take(clients[number % 4]) for number in range(40))), 10)
    assert fullest == 5


@shared_kinds
async def test_any_holders_release_admits_the_next(connect):
    first, second = await connect(), await connect()
    holds = [await first.semaphore("x", 3).acquire() for _ in range(3)]
    waiters = [await enqueue(first, second.semaphore("x", 3)) for _ in range(3)]
    for index, waiter in zip((1, 0, 2), waiters, strict=True):
        assert not waiter.done()
        await holds[index].release()
        holds[index] = await soon(waiter)
    assert all([await hold.release() for hold in holds])


@shared_kinds
async def test_readers_share_and_cannot_starve_a_writer(connect):
    readers, writers = await connect(), await connect()
    early = [await readers.rwlock("x").read.acquire() for _ in range(2)]
    assert readers.rwlock("x").read.held() and not readers.rwlock("x").write.held()
    writer = await enqueue(readers, writers.lock("x"))
    late = [await enqueue(readers, client.rwlock("x").read) for client in (readers, writers, readers)]
    last = await enqueue(readers, writers.rwlock("x").write)
    assert await readers.rwlock("x").read.try_acquire() is None
    await early[1].release()
    await queued(readers, 5)
    await early[0].release()
    written = await soon(writer)
    assert not any(task.done() for task in late)
    await written.release()
    holds = await soon(asyncio.gather(*late))
    assert not last.done() and all([await hold.release() for hold in holds])
    final = await soon(last)
    assert rising([early[1].fence, written.fence, holds[0].fence, holds[2].fence, final.fence])
    await final.release()


@shared_kinds
async def test_a_writer_that_gives_up_admits_the_readers_behind_it(connect):
    first, second = await connect(), await connect()
    async with first.rwlock("x").read:
        writer = await enqueue(first, first.lock("x"))
        reader = await enqueue(first, second.rwlock("x").read)
        writer.cancel()
        assert await (await soon(reader)).release()


@shared_kinds
async def test_each_reader_has_its_own_lease(connect, relay):
    mortal = await Holder.of((await connect(relay, lease=1)).rwlock("x").read)
    client = await connect()
    async with client.rwlock("x").read as hold:
        writer = await enqueue(client, client.lock("x"))
        relay.go_dark()
        await mortal.task

        async def only_ours():
            return [entry.fence for entry in (await client.inspect("x")).holders] == [hold.fence]

        await eventually(only_ours)
        assert not writer.done()
    assert await (await soon(writer)).release()


@shared_kinds
async def test_a_crowd_of_tries_on_a_roomy_lock_all_succeed(connect):
    client = await connect(lease=6)
    holds = await asyncio.gather(*(client.semaphore("x", 100).try_acquire() for _ in range(110)))
    assert [hold is not None for hold in holds] == [True] * 100 + [False] * 10
    assert await client.force_release("x") == 100
    await asyncio.gather(*(hold.release() for hold in holds[:100]))


async def test_lock_all_in_opposite_orders_never_deadlocks(connect):
    inside = set()

    async def take(client, names):
        for _ in range(10):
            async with client.lock_all(names) as hold:
                assert set(hold.fences) == set(names) and inside.isdisjoint(names)
                inside.update(names)
                await asyncio.sleep(0)
                inside.difference_update(names)

    orders = [list("abcd"), list("dcba"), list("cbb"), list("da")]
    await soon(asyncio.gather(*[take(await connect(), names) for names in orders]), 30)


@pytest.mark.parametrize("way", ["timeout", "try", "cancel"])
async def test_lock_all_keeps_none_when_it_gives_up(connect, way):
    client, other = await connect(), await connect()
    lock = client.lock_all(["a", "b", "c"], timeout=0.2)
    async with other.lock("b"):
        if way == "timeout":
            with pytest.raises(aiolocks.LockTimeout, match="'b'"):
                await lock.acquire()
        elif way == "try":
            assert await lock.try_acquire() is None
        else:
            task = asyncio.create_task(lock.acquire(None))
            await queued(other, 1, "b")
            task.cancel()
        assert await is_free(other, "a") and await is_free(other, "c")
    await emptied(other)


async def test_lock_all_is_lost_with_any_one_name(connect):
    client = await connect(lease=2)
    holder = await Holder.of(client.lock_all(["a", "b", "c"]))
    await client.force_release("b")
    assert "'b'" in str(await soon(holder.task))
    await emptied(client)


async def test_lock_all_takes_again_a_name_lost_while_it_waited(connect):
    client, other = await connect(lease=2), await connect()
    async with other.lock("b"):
        task = await enqueue_on(other, client.lock_all(["a", "b"]), "b")
        await other.force_release("a")
        stolen = await other.lock("a").acquire()
        await eventually(lambda: not client.lock("a").held())
    await queued(other, 1, "a")
    await stolen.release()
    hold = await soon(task)
    assert hold.fences["a"] > stolen.fence and await hold.release()


async def enqueue_on(observer, lock, name):
    task = asyncio.create_task(lock.acquire())
    await queued(observer, 1, name)
    return task


@pytest.mark.without("pgbouncer")
async def test_a_hundred_free_names_take_a_few_round_trips(connect, relay):
    lock = (await connect(relay)).lock_all(map(str, range(100)))
    await (await lock.acquire()).release()
    relay.lag = 0.1
    began = time.monotonic()
    async with lock as hold:
        assert len(hold.fences) == 100 and time.monotonic() - began < 10 * 2 * relay.lag


async def test_the_decorator_fills_the_name_from_the_arguments(connect):
    client = await connect()

    async def pay(order: complex, /, currency: str = "eur", *more, note=None) -> list:
        """Pay."""
        return await client.names()

    decorated = client.locked("{order.real:.0f}:{currency}:{more}", timeout=1)(pay)
    assert await decorated(7j + 3) == ["3:eur:()"]
    assert await decorated(4, currency="usd") == ["4:usd:()"]
    assert inspect.signature(decorated) == inspect.signature(pay) and decorated.__doc__ == "Pay."
    assert inspect.iscoroutinefunction(decorated)


async def test_a_leader_stands_again_after_a_loss(connect):
    client, fences = await connect(lease=2), []

    async def work(hold):
        fences.append(hold.fence)
        if len(fences) == 1:
            await client.force_release("x")
            await forever()
        return "done"

    assert await soon(client.run_as_leader("x", work)) == "done"
    assert len(fences) == 2 and rising(fences)


async def test_a_killed_leader_is_replaced(connect, process):
    client = await connect(label="successor")
    child = await process("lead", lease=1)
    await child.stdout.readline()

    async def who_leads(hold=None):
        return [entry.label for entry in (await client.inspect("x")).holders]

    standing = asyncio.create_task(client.run_as_leader("x", who_leads))
    await queued(client, 1)
    assert await who_leads() == ["worker"]
    child.kill()
    assert await soon(standing, 1 + 1 + 0.25) == ["successor"]


@pytest.mark.on("redis")
async def test_a_leader_outlasts_an_outage(connect, relay, caplog):
    terms = []

    async def work(hold):
        terms.append(hold)
        if len(terms) == 1:
            relay.go_dark()
            await forever()

    leading = asyncio.create_task((await connect(relay, lease=1)).run_as_leader("x", work))
    await eventually(lambda: "still standing" in caplog.text, 5)
    relay.restore(deliver=False)
    await soon(leading)
    assert len(terms) == 2


@pytest.mark.on("memory")
async def test_a_leaders_own_errors_pass(connect):
    client = await connect()

    async def work(hold):
        async with client.lock("other", max_hold=0.01):
            await forever()

    with pytest.raises(aiolocks.LockLost, match="other"):
        await client.run_as_leader("x", work)


@shared_kinds
async def test_inspect_shows_the_queue(connect):
    first, second = await connect(label="first", lease=3), await connect(label="second", lease=3)
    holds = [await first.rwlock("x").read.acquire(), await second.semaphore("x", 2).acquire()]
    waiters = [await enqueue(first, first.semaphore("x", 9)), await enqueue(first, second.lock("x"))]
    queue = await first.inspect("x")
    assert [(each.label, each.limit, each.fence) for each in queue.holders] == [
        ("first", None, holds[0].fence),
        ("second", 2, holds[1].fence),
    ]
    assert [(each.label, each.limit) for each in queue.waiters] == [("first", 9), ("second", 1)]
    assert all(abs((datetime.now(UTC) - each.since).total_seconds()) < 10 for each in queue.holders + queue.waiters)
    assert await first.force_release("x") == 2
    for waiter in waiters:
        await (await soon(waiter)).release()
    assert not any([await hold.release() for hold in holds])
    assert await first.inspect("x") == aiolocks.Queue("x", [], [])


@shared_kinds
async def test_a_crowd_of_tries_on_a_busy_lock_are_all_refused(connect):
    read = (await connect()).rwlock("x").read
    async with (await connect()).lock("x"):
        assert await soon(asyncio.gather(*(read.try_acquire() for _ in range(300))), 10) == [None] * 300


@pytest.mark.heavy
async def test_a_client_busy_with_other_names_is_woken_at_once(connect):
    client, other = await connect(), await connect()
    async with Contention([client], names="ab", hold=0):
        for _ in range(5):
            async with other.lock("x"):
                waiter = await enqueue(other, client.lock("x"))
            assert await (await soon(waiter, 1)).release()


@pytest.mark.on("memory")
async def test_a_locked_method_may_name_its_own_class(connect):
    client = await connect()

    class Account:
        @client.locked("{number}")
        async def move(self, number: int, to: Account) -> bool:
            return await client.lock(str(number)).is_locked()

    assert await Account().move(7, Account())
