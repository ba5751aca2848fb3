"""Many processes, tasks, cancellations and names."""

import asyncio
import gc
import random
import sys
import tracemalloc

import anyio
import pytest

import aiolocks
from aiolocks.backends.zookeeper import paths

from .helpers import emptied, eventually, is_free, rising, soon

pytestmark = [pytest.mark.heavy, pytest.mark.sampled(3)]


async def count_in_turn(process, folder, processes, tasks, times, kind="mutex"):
    """On so long a lease, no renewal makes up for a wake-up that was lost."""
    counter, total = folder / "counter", processes * tasks * times
    counter.write_text("0")
    children = [await process("count", counter, tasks, times, kind=kind, lease=3600) for _ in range(processes)]
    assert await soon(asyncio.gather(*(child.wait() for child in children)), 60) == [0] * processes
    fences = list(map(int, (folder / "counter.fences").read_text().split()))
    assert int(counter.read_text()) == len(fences) == total and rising(fences)


async def test_four_processes_of_25_tasks_lose_no_update(process, kind, tmp_path):
    await count_in_turn(process, tmp_path, 4, 25, 10, kind)


async def test_eight_processes_of_one_task_lose_no_wake_up(process, tmp_path):
    await count_in_turn(process, tmp_path, 8, 1, 100)


async def test_a_thousand_cancellations_strand_nothing_and_none_is_swallowed(connect, make):
    clients, rng = [await connect(), await connect()], random.Random(1)

    async def spin(lock):
        while True:
            async with lock:
                await asyncio.sleep(0)

    async def natively(lock, delay):
        task = asyncio.create_task(spin(lock))
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task], timeout=3)
        return task.cancelled()

    async def by_scope(lock, delay):
        with anyio.move_on_after(delay) as scope:
            await spin(lock)
        return scope.cancelled_caught

    for _ in range(100):
        victims = [
            rng.choice([natively, by_scope])(make(rng.choice(clients), rng.choice("xyz")), rng.uniform(0, 0.005))
            for _ in range(10)
        ]
        assert all(await soon(asyncio.gather(*victims), 5))
        await emptied(clients[0])


async def test_two_thousand_tasks_share_one_lock_and_two_connections(connect, relay):
    lock, fences = (await connect(relay)).lock("x"), []

    async def take():
        async with lock as hold:
            fences.append(hold.fence)

    await asyncio.gather(*(take() for _ in range(2000)))
    assert len(fences) == 2000 and rising(fences)
    assert max(relay.peak.values()) <= 2


async def test_ten_thousand_waiters_time_out_together(connect):
    client, other = await connect(), await connect()
    async with other.lock("x"):
        lock = client.lock("x", timeout=1)
        outcomes = await asyncio.gather(*(lock.acquire() for _ in range(10_000)), return_exceptions=True)
        assert {type(each) for each in outcomes} == {aiolocks.LockTimeout}
    assert await is_free(other)


async def test_ten_thousand_names_and_cancellations_leave_nothing_behind(connect):
    client = await connect()

    async def cycle(names):
        for name in names:
            async with client.lock(name) as hold:
                waiter = asyncio.create_task(client.lock(name).acquire())
                await asyncio.sleep(0)
                waiter.cancel()
        return hold.fence

    async def run(first, last):
        fences = await asyncio.gather(
            *(cycle(map(str, range(start, last, 100))) for start in range(first, first + 100))
        )
        await emptied(client, 10)
        await asyncio.sleep(0.5)
        gc.collect()
        return fences

    before = await run(0, 9000)
    tasks = len(asyncio.all_tasks())
    tracemalloc.start()
    try:
        after = await run(9000, 10_000)
        paths.place.cache_clear()  # which is bounded, and would hide a small leak
        sys._clear_internal_caches()  # as are these
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{aiolocks.__path__[0]}/*")])
    finally:
        tracemalloc.stop()
    assert len(snapshot.traces) < 900, snapshot.statistics("lineno")[:5]  # fewer objects than names
    assert len(asyncio.all_tasks()) <= tasks
    async with client.lock("8999") as hold:
        assert hold.fence > before[-1] and len(after) == 100


@pytest.mark.sampled(2)
@pytest.mark.on("memory", "sqlite", "redis", "cluster", "zookeeper", "postgres")
async def test_names_is_right_with_very_many(site, connect):
    parts = 2 if site.name == "zookeeper" else 10  # where each client has room for one
    clients = [await connect(lease=60) for _ in range(parts if site.name == "zookeeper" else 1)]
    client, names = clients[0], [f"n{number}" for number in range(10_000 * parts)]
    holds = [await clients[part % len(clients)].lock_all(names[part::parts]).acquire() for part in range(parts)]
    assert await client.names() == sorted(names)
    assert await client.names("n9999") == sorted(name for name in names if name.startswith("n9999"))
    assert not any(hold.lost for hold in holds)
    for hold in holds:
        await hold.release()
    await eventually(lambda: not any(each._sessions.current().machine.tickets for each in clients), 60)
