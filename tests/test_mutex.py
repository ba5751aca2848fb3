"""Taking, waiting for and releasing an exclusive lock."""

import asyncio
import contextlib
import gc
import time
from datetime import timedelta

import pytest

import aiolocks

from .helpers import Holder, emptied, enqueue, eventually, is_free, queued, rising, soon


async def test_a_block_excludes_others_until_it_ends(connect, make):
    mine, theirs = make(await connect(), "x"), make(await connect(), "x")
    async with mine as hold:
        assert (hold.name, hold.lost, hold.fences) == ("x", False, {"x": hold.fence})
        assert 0 < hold.fence < 2**63
        hold.check()
        assert mine.current() is hold and mine.held()
        assert theirs.current() is None and not theirs.held()
        assert await theirs.is_locked()
        assert await theirs.try_acquire() is None
    assert mine.current() is None and not mine.held() and not hold.lost
    assert not await theirs.is_locked()
    with pytest.raises(aiolocks.LockLost, match="released"):
        hold.check()
    later = await theirs.try_acquire()
    assert later.fence > hold.fence
    assert [await later.release(), await later.release()] == [True, False]


@pytest.mark.parametrize("timeout", [0, timedelta(milliseconds=200)])
async def test_a_timeout_names_the_holder_and_runs_no_body(connect, make, timeout):
    holder, waiter = await connect(label="billing-7"), await connect()
    async with make(holder, "x"):
        with pytest.raises(aiolocks.LockTimeout, match=r"'x'.*billing-7") as caught:
            async with make(waiter, "x", timeout=timeout):
                pytest.fail("the body ran")
        assert isinstance(caught.value, TimeoutError) and caught.value.name == "x"
        await queued(holder, 0)
    assert await is_free(await connect())


async def test_a_tiny_timeout_still_takes_a_free_lock(connect, make):
    hold = await make(await connect(), "x").acquire(timeout=1e-6)
    assert await hold.release()


async def test_acquire_overrides_the_locks_timeout(connect, make):
    client = await connect()
    first = await make(client, "x").acquire()
    second = asyncio.create_task(make(client, "x", timeout=0).acquire(timeout=None))
    await queued(client, 1)
    await first.release()
    assert await (await soon(second)).release()


@pytest.mark.without("redlock")
async def test_waiters_are_served_in_order_of_arrival(connect, make):
    clients = [await connect() for _ in range(3)]
    hold = await make(clients[0], "x").acquire()
    waiters = [await enqueue(clients[0], make(clients[index], "x")) for index in (1, 1, 0, 2, 0, 0, 1)]
    for position, waiter in enumerate(waiters):
        assert not any(each.done() for each in waiters[position:])
        await hold.release()
        earlier, hold = hold, await soon(waiter)
        assert hold.fence > earlier.fence
    await hold.release()


@pytest.mark.without("redlock")
async def test_the_local_line_keeps_order_and_is_not_overtaken(connect, make):
    client = await connect()
    lock, order = make(client, "x"), []

    async def take(number):
        async with lock:
            order.append(number)

    async with lock:
        tasks = [asyncio.create_task(take(number)) for number in range(100)]
        await queued(client, 64)
        assert await soon(asyncio.create_task(lock.try_acquire())) is None
    await take(100)
    await asyncio.gather(*tasks)
    assert order == list(range(101))


@pytest.mark.without("redlock")
async def test_workers_in_a_tight_loop_get_equal_turns(connect, make):
    turns = []

    async def work(lock, me):
        while len(turns) < 40:
            async with lock:
                turns.append(me)
                if len(turns) < 37:
                    await queued(observer, 3)

    observer = await connect()
    await asyncio.gather(*[work(make(await connect(), "x"), me) for me in range(4)])
    assert [turns[:36].count(me) for me in range(4)] == [9] * 4


async def test_siblings_take_turns_through_one_lock_or_many(connect, make):
    client = await connect()
    shared, inside, fences = make(client, "x"), set(), []

    async def take(lock):
        async with lock as hold:
            assert not inside and lock.current() is hold
            inside.add(hold)
            await asyncio.sleep(0.001)
            inside.remove(hold)
            fences.append(hold.fence)

    await asyncio.gather(*(take(shared if number % 2 else make(client, "x")) for number in range(20)))
    assert len(fences) == 20 and rising(fences)
    await emptied(client)


async def test_a_hold_is_released_from_any_task_or_guards_a_block(connect, make):
    lock = make(await connect(), "x")
    hold = await lock.acquire()
    assert lock.current() is None and lock.held()
    watcher = asyncio.create_task(hold.wait_lost())
    assert await asyncio.create_task(hold.release())
    await soon(watcher)
    async with await lock.acquire() as hold:
        assert lock.current() is hold
    assert not await lock.is_locked()
    with pytest.raises(aiolocks.LockLost):
        async with hold:
            pytest.fail("the body ran")


async def test_a_release_inside_the_block_is_no_loss(connect, make):
    lock = make(await connect(), "x")
    async with lock as first:
        assert await first.release()
        async with lock as second:
            assert second.fence > first.fence
    assert not await lock.is_locked()


async def test_a_block_may_end_in_another_task(connect, make):
    lock = make(await connect(), "x")
    stack = contextlib.AsyncExitStack()
    await asyncio.create_task(stack.enter_async_context(lock))
    assert await lock.is_locked()
    await asyncio.create_task(stack.aclose())
    assert not await lock.is_locked()


async def test_the_bodys_error_passes_and_the_lock_is_freed(connect, make):
    with pytest.raises(KeyError):
        async with make(await connect(), "x"):
            raise KeyError
    assert await is_free(await connect())


async def test_a_dropped_hold_is_warned_about_and_freed_by_close(connect, make, caplog):
    client, other = await connect(), await connect()
    with pytest.warns(ResourceWarning, match="'x'"):
        await make(client, "x").acquire()
        gc.collect()
    assert "'x' was dropped" in caplog.text
    assert await other.lock("x").is_locked()
    await client.aclose()
    assert not await other.lock("x").is_locked()


async def test_close_tells_holders_and_fails_waiters(connect, make):
    client, other = await connect(), await connect()
    holder = await Holder.of(make(client, "x"))
    waiter = await enqueue(client, make(client, "x"))
    rival = await enqueue(client, other.lock("x"))
    rival.add_done_callback(lambda _: entries.append(time.monotonic()))
    entries = []
    await client.aclose()
    assert "closed" in (await holder.task).reason
    with pytest.raises(aiolocks.ClientClosed, match="'x'"):
        await waiter
    assert await (await soon(rival)).release()
    await eventually(lambda: entries)
    assert holder.stopped < entries[0]
    with pytest.raises(aiolocks.ClientClosed):
        await make(client, "x").acquire()
    async with client:
        assert await is_free(client)


NAMES = [
    "a", "A", "a ", "a/b", "/a", "a%2Fb", ".", "..", "%2E", "{a}", "{}", "a}:b", "*", "[a]?\\", "é", "e\u0301", "🔒",
    "\0", "a\0b", "\r\n", "'; DROP TABLE aiolocks_tickets; --", "]] redis.call('flushall')", "\uffff",
    "a-lock-0000000001", "é" * 512,
]  # fmt: skip


async def test_any_text_is_a_name_and_none_collide(connect):
    client = await connect(label="a:b\n🔒\0")
    holds = [await client.lock(name).try_acquire() for name in NAMES]
    assert all(holds)
    assert await client.names() == sorted(NAMES)
    for name in NAMES:
        assert await client.names(name) == sorted(each for each in NAMES if each.startswith(name))
        assert [entry.label for entry in (await client.inspect(name)).holders] == ["a:b\n🔒\0"]
    assert all([await hold.release() for hold in holds])


async def test_namespaces_never_collide(connect, namespace):
    pairs = [("", "a:b"), (":a", "b"), ("", "a/b"), ("/a", "b"), (":{0}:a", "b"), ("", "a:{0}:b"), ("*", "b")]
    clients = [await connect(namespace=namespace + suffix) for suffix, _ in pairs]
    holds = [await client.lock(name).try_acquire() for client, (_, name) in zip(clients, pairs, strict=True)]
    assert await clients[-1].names() == ["b"]
    assert all([await hold.release() for hold in holds])


async def test_the_wall_clock_is_never_used(connect, monkeypatch):
    holder, waiter = await connect(lease=2), await connect(lease=2)
    real, real_ns = time.time, time.time_ns
    async with holder.lock("x"):
        began = time.monotonic()
        waiting = asyncio.create_task(waiter.lock("x").acquire(timeout=2))
        for step in (3600, -3600):
            await asyncio.sleep(0.3)
            monkeypatch.setattr(time, "time", lambda step=step: real() + step)
            monkeypatch.setattr(time, "time_ns", lambda step=step: real_ns() + step * 10**9)
            await asyncio.sleep(0.5)
        with pytest.raises(aiolocks.LockTimeout):
            await waiting
        assert 2 <= time.monotonic() - began < 3
