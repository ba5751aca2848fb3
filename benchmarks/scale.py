"""Costs that must stay flat as load grows."""

import asyncio
import contextlib
import gc
import multiprocessing
import random
import statistics
import time
import tracemalloc
from time import perf_counter

import aiolocks


def survey(site):
    figures = {}
    for part in (_hand_over, _many_clients, _rate_limiter, _timeouts, _many_holds, _re_entry, _idle_waiters):
        figures |= asyncio.run(part(site))
    return figures | _wake_up(site)


async def _hand_over(site):
    async def cost(waiters):
        async def take():
            async with lock:
                pass

        async with lock:
            tasks = [asyncio.create_task(take()) for _ in range(waiters)]
            await asyncio.sleep(0.1 + waiters / 20_000)
            began = perf_counter()
        await asyncio.gather(*tasks)
        return (perf_counter() - began) / waiters

    async with aiolocks.connect(site.url) as client:
        lock = client.lock("x")
        few = statistics.median([await cost(100) for _ in range(5)])
        return {
            "hand-over, 100 waiters, µs": f"{few * 1e6:,.0f}",
            "the same, 10,000": f"{await cost(10_000) * 1e6:,.0f}",
        }


async def _many_clients(site):
    """Each has waiters on one name, and their tickets are interleaved. No round of renewal falls among the turns."""

    async def rates(count, waiters, stretches):
        async def take(client):
            async with client.lock(f"crowd{count}x{waiters}"):
                entries.append(perf_counter())

        entries, tasks = [], []
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(aiolocks.connect(site.url, lease=60)) for _ in range(count)]
            gate = await asyncio.create_task(clients[0].lock(f"crowd{count}x{waiters}").acquire())
            for _ in range(waiters):
                tasks += [asyncio.create_task(take(client)) for client in clients]
                await asyncio.sleep(0.001)
                # Each is answered after its client's placing, so no two placings share a batch and queue together.
                await asyncio.gather(*(client.inspect("none") for client in clients))
            await asyncio.sleep(0.5)
            await gate.release()
            await asyncio.wait(tasks[: 400 * stretches], timeout=20)
            turns = [entries[400 * each : 400 * (each + 1)] for each in range(stretches)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return [f"{(len(each) - 1) / (each[-1] - each[0]) if each[1:] else 0:,.0f}" for each in turns]

    [few], [thin], [many, later] = await rates(8, 64, 1), await rates(80, 6, 1), await rates(80, 64, 2)
    return {
        "hand-overs a second, 8 clients of 64 waiters": few,
        "the same, 80 clients of 6": thin,
        "the same, 80 clients of 64": many,
        "the same, their next 400 turns": later,
    }


async def _rate_limiter(site):
    """A semaphore of 20 with a `min_hold` of 0.2 s, which would admit 100 a second."""

    async def rate(count):
        async def repeat(client):
            while True:
                async with client.semaphore(f"rate{count}", 20, min_hold=0.2):
                    entries.append(perf_counter())
                    await asyncio.sleep(random.uniform(0, 0.15))

        entries, tasks = [], []
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(aiolocks.connect(site.url)) for _ in range(count)]
            for _ in range(32):
                tasks += [asyncio.create_task(repeat(client)) for client in clients]
                await asyncio.sleep(0.02)
            await asyncio.sleep(2)
            entries.clear()
            began = perf_counter()
            await asyncio.sleep(3)
            admitted = len(entries) / (perf_counter() - began)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return f"{admitted:.0f}"

    few, many = ("", "") if site.name == "redlock" else (await rate(3), await rate(30))
    return {"a rate limit of 100 a second, 3 clients of 32 tasks": few, "the same, 30 clients": many}


async def _timeouts(site):
    async def cost(waiters):
        began = time.process_time()
        await asyncio.gather(*(client.lock("x").acquire(timeout=0.5) for _ in range(waiters)), return_exceptions=True)
        return (time.process_time() - began) / waiters

    async with aiolocks.connect(site.url) as client, await client.lock("x").acquire():
        few, many = [await asyncio.create_task(cost(waiters)) for waiters in (100, 10_000)]
        return {
            "CPU per timeout, 100 together, µs": f"{few * 1e6:,.0f}",
            "the same, 10,000 together": f"{many * 1e6:,.0f}",
        }


async def _many_holds(site, count=100_000):
    """Watches one whole round of renewal at the default lease."""
    if site.name in ("redlock", "zookeeper", "mariadb"):  # a client that can barely renew its holds takes no more
        count //= 10

    async def take(first, last):
        for start in range(first, last, 500):
            holds.extend(await asyncio.gather(*(client.lock(f"n{n}").acquire() for n in range(start, start + 500))))

    async with aiolocks.connect(site.url) as client:
        holds = []
        await take(0, count // 10)
        gc.collect()
        tracemalloc.start()
        await take(count // 10, count // 5)
        await asyncio.sleep(1)
        gc.collect()
        size = tracemalloc.get_traced_memory()[0] / (count // 10)
        tracemalloc.stop()  # early, for the allocator takes some 15 ms to tidy up after it, at a later call
        await take(count // 5, count)
        await asyncio.sleep(1)
        gc.collect()
        if site.name == "redis":
            site.servers[0].admin.config_set("slowlog-log-slower-than", 200)
            site.servers[0].admin.slowlog_reset()
        began, used, stall = perf_counter(), time.process_time(), 0
        while (before := perf_counter()) < began + 10:
            await asyncio.sleep(0.01)
            stall = max(stall, perf_counter() - before - 0.01)
        load = (time.process_time() - used) / 10
        calls = site.servers[0].admin.slowlog_get(128) if site.name == "redis" else None
        assert not any(hold.lost for hold in holds)
        for start in range(0, count, 500):
            await asyncio.gather(*(hold.release() for hold in holds[start : start + 500]))
    return {
        "holds in one client": f"{count:,}",
        "bytes each": f"{size:,.0f}",
        "their renewal, % of a core": f"{load * 100:.1f}",
        "longest stall of the loop, ms": f"{stall * 1000:.1f}",
        "longest script call, ms": ""
        if calls is None
        else f"{max([0, *(each['duration'] for each in calls)]) / 1000:.1f}",
    }


async def _re_entry(site, count=50_000):
    async with aiolocks.connect(site.url) as client, (lock := client.lock("x")):
        began = perf_counter()
        for _ in range(count):
            async with lock:
                pass
        return {"re-entry, µs": f"{(perf_counter() - began) / count * 1e6:.1f}"}


async def _idle_waiters(site):
    async with aiolocks.connect(site.url) as holder, aiolocks.connect(site.url) as client, holder.lock("x"):
        waiters = [asyncio.create_task(client.lock("x").acquire()) for _ in range(100)]
        await asyncio.sleep(1)
        used = time.process_time()
        await asyncio.sleep(3)
        used = time.process_time() - used
        for waiter in waiters:
            waiter.cancel()
    return {"100 idle waiters, % of a core": f"{used / 3 * 100:.2f}"}


def _wait_in_turn(url, pipe):
    async def wait():
        async with aiolocks.connect(url) as client:
            while pipe.recv():
                async with client.lock("x"):
                    pipe.send(time.monotonic())

    asyncio.run(wait())


def _wake_up(site):
    async def release_in_turn():
        async with aiolocks.connect(site.url) as client:
            for turn in range(25):
                async with client.lock("x"):
                    ours.send(True)
                    while not (await client.inspect("x")).waiters:
                        await asyncio.sleep(0.01)
                    await asyncio.sleep(0.1 + turn / 1000)
                    released = time.monotonic()
                delays.append(ours.recv() - released)

    delays = []
    if site.name != "memory":
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        (other := context.Process(target=_wait_in_turn, args=(site.url, theirs))).start()
        asyncio.run(release_in_turn())
        ours.send(False)
        other.join()
    return {"waking another process, median ms": f"{statistics.median(delays) * 1000:.2f}" if delays else ""}
