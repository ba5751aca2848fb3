"""One client across event loops, threads and forks."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import aiolocks

from .helpers import forever, is_free, rising
from .lab.install import ROOT


@pytest.fixture
def client(site, namespace):
    client = aiolocks.connect(site.url, namespace=namespace)
    yield client
    asyncio.run(client.aclose())


@pytest.mark.filterwarnings("error::ResourceWarning")
def test_successive_runs_on_any_loop(client):
    lock = client.lock("x", timeout=3)

    async def take():
        async with lock as hold:
            return hold.fence

    assert rising([run(take()) for run in (asyncio.run, uvloop.run, asyncio.run)])
    gc.collect()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_the_end_of_a_run_strands_nothing(client, run):
    kept, cleaned_up = [], []

    async def hold_on():
        async with client.lock("x") as hold:
            try:
                await forever()
            finally:
                await asyncio.sleep(0.05)
                cleaned_up.append(not hold.lost)

    async def main():
        kept.append(await client.lock("by hand").acquire())
        kept.extend(asyncio.create_task(hold_on()) for _ in range(3))
        while not (await client.inspect("x")).waiters or not client.lock("x").held():
            await asyncio.sleep(0.01)
        kept.append(asyncio.create_task(client.lock("under way").acquire()))
        await asyncio.sleep(0)

    run(main())
    assert cleaned_up == [True]
    assert "by hand" in asyncio.run(client.names()) and asyncio.run(kept[0].release())
    assert kept[-1].cancelled() or asyncio.run(kept[-1].result().release())
    assert asyncio.run(client.names()) == []


def test_loops_in_several_threads_exclude_each_other(client):
    lock, fences = client.lock("x"), []

    async def work():
        for _ in range(15):
            async with lock as hold:
                seen = len(fences)
                await asyncio.sleep(0.001)
                assert len(fences) == seen
                fences.append(hold.fence)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: asyncio.run(work()), range(3)))
    assert len(fences) == 45 and rising(fences)


def test_another_threads_loop_may_release_and_close(client):
    holds, ready = [], threading.Event()

    async def keep():
        holds.append(await client.lock("x").acquire())
        with pytest.raises(aiolocks.LockLost, match="closed"):
            async with client.lock("y"):
                ready.set()
                await forever()

    async def meddle():
        assert client.lock("x").held() and await holds[0].release() and await is_free(client)
        await client.aclose()
        async with client:
            assert await client.names() == []

    with ThreadPoolExecutor() as pool:
        keeping = pool.submit(asyncio.run, keep())
        assert ready.wait(10)
        asyncio.run(meddle())
        keeping.result()


@pytest.mark.on("redis", "zookeeper", "postgres", "mariadb")
async def test_a_forgotten_client_drops_its_connection(relay, namespace):
    assert await is_free(aiolocks.connect(relay.url, namespace=namespace))
    hold = await aiolocks.connect(relay.url, namespace=namespace).lock("x").acquire()
    gc.collect()
    await asyncio.sleep(0.05)
    assert await hold.release()
    deadline = time.monotonic() + 3
    while relay._pipes and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    assert not relay._pipes


FORKING = """
import asyncio, os, pathlib, sys, aiolocks
client, counter = aiolocks.connect(sys.argv[1], namespace=sys.argv[2]), pathlib.Path(sys.argv[3])

async def child(inherited):
    assert inherited.lost and not await inherited.release()
    assert await client.lock("parent's").try_acquire() is None
    for _ in range(20):
        async with client.lock("x"):
            value = int(counter.read_text())
            await asyncio.sleep(0.001)
            counter.write_text(str(value + 1))
    await client.aclose()

async def parent():
    async with client.lock("parent's") as hold:
        children = []
        for _ in range(4):
            if not (pid := os.fork()):
                asyncio._set_running_loop(None)
                asyncio.run(child(hold))
                os._exit(0)
            children.append(pid)
        for pid in children:
            assert (await asyncio.to_thread(os.waitpid, pid, 0))[1] == 0
        assert [each.fence for each in (await client.inspect("parent's")).holders] == [hold.fence]

asyncio.run(parent())
"""


@pytest.mark.without("memory")
def test_forked_workers_contend_and_leave_their_parents_hold_alone(site, namespace, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    subprocess.run([sys.executable, "-c", FORKING, site.url, namespace, counter], check=True, timeout=30, cwd=ROOT)
    assert counter.read_text() == "80"


CLOSING_BY_HAND = """
import asyncio, importlib, sys, aiolocks
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2])
loop = importlib.import_module(sys.argv[3]).new_event_loop()
hold = loop.run_until_complete(client.lock("x").acquire())
loop.close()
files = [open(sys.executable, "rb", buffering=0) for _ in range(20)]  # these take the descriptors just freed
assert client.lock("x").held() and asyncio.run(client.lock("x").try_acquire()) is None
assert asyncio.run(hold.release()) and asyncio.run(asyncio.run(client.lock("x").acquire(timeout=3)).release())
assert all(file.read(1) for file in files)
"""


@pytest.mark.on("memory", "sqlite", "redis", "zookeeper", "postgres")
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_hold_outlives_a_loop_that_is_closed_by_hand(site, namespace, loop):
    subprocess.run([sys.executable, "-c", CLOSING_BY_HAND, site.url, namespace, loop], check=True, timeout=30, cwd=ROOT)


@pytest.mark.on("memory")
def test_a_hold_on_a_stopped_loop_neither_hangs_nor_succeeds(client):
    lock = client.lock("x", max_hold=0.1)
    with asyncio.Runner() as first:
        hold = first.run(lock.__aenter__())
        asyncio.run(asyncio.wait_for(hold.wait_lost(), 3))
        with pytest.raises(aiolocks.LockLost):
            asyncio.run(lock.__aexit__(None, None, None))
        assert not asyncio.run(asyncio.wait_for(hold.release(), 3))


@pytest.mark.on("redis")
def test_a_shutdown_that_cancels_until_no_task_is_left_ends(client):
    async def main():
        async with client.lock("x") as hold:
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        return hold.lost

    assert asyncio.run(main()) is False
    assert asyncio.run(client.names()) == []


@pytest.mark.on("redis")
@pytest.mark.filterwarnings("error::ResourceWarning")
@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("before,inside", [(0, 0), (0, 0.3), (0.05, 0)])
def test_generators_may_take_locks_as_their_loop_closes(client, run, before, inside):
    async def cleans_up():
        try:
            yield
        finally:
            await asyncio.sleep(before)
            async with client.lock("x"):
                await asyncio.sleep(inside)
            cleaned.append(not kept[0].lost)

    def dawdle():  # so that every timer is due at every turn of the loop
        time.sleep(0.002)
        asyncio.get_running_loop().call_soon(dawdle)

    async def main():
        kept.append(await client.lock("by hand").acquire())
        for generator in generators:
            await anext(generator)
        dawdle()

    generators, cleaned, kept = [cleans_up() for _ in range(4)], [], []
    run(main())
    assert cleaned == [True] * 4 and asyncio.run(kept[0].release())
    assert asyncio.run(client.names()) == []


@pytest.mark.on("redis")
def test_two_clients_do_not_wait_for_each_other_as_their_loop_closes(site, client, namespace):
    other = aiolocks.connect(site.url, namespace=namespace, lease=3600)

    async def main():
        return [await client.lock("x").acquire(), await other.lock("y").acquire()]

    began = time.monotonic()
    assert all(asyncio.run(hold.release()) for hold in asyncio.run(main()))
    assert time.monotonic() - began < 10 and asyncio.run(client.names()) == []


LEAVING = """
import asyncio, importlib, sys, aiolocks

async def main():
    async with aiolocks.connect(sys.argv[1], namespace=sys.argv[2]).lock("x"):
        sys.exit(3)

importlib.import_module(sys.argv[3]).run(main())
"""


@pytest.mark.on("sqlite", "redis", "zookeeper", "postgres")
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_sys_exit_just_after_a_grant_ends_the_process(site, client, namespace, loop):
    assert subprocess.run([sys.executable, "-c", LEAVING, site.url, namespace, loop], timeout=30).returncode == 3
    assert asyncio.run(client.names()) == []


NESTED = """
import asyncio, sys, aiolocks, nest_asyncio2
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2], lease=2)

async def inner():
    async with client.lock("y"):
        await asyncio.sleep(2)

async def main():
    nest_asyncio2.apply()
    async with client.lock("x"):
        asyncio.run(inner())

asyncio.run(main())
"""


@pytest.mark.on("redis")
def test_a_body_may_run_the_loop_again_under_nest_asyncio(site, namespace):
    subprocess.run([sys.executable, "-c", NESTED, site.url, namespace], check=True, timeout=30)


@pytest.mark.on("memory")
def test_loops_closed_by_hand_leak_no_descriptors(site):
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            assert loop.run_until_complete(is_free(_kept := aiolocks.connect(site.url)))
    for _ in range(2):  # the first finalizes each session's generator
        gc.collect()
    assert len(os.listdir("/proc/self/fd")) < before + 10


@pytest.mark.on("memory")
async def test_a_closed_client_leaves_the_collector_no_task_to_start(connect):
    """One that it started in a loop's last turn would be logged as destroyed."""
    gc.collect()
    client = await connect()
    await client.aclose()
    before = asyncio.all_tasks()
    gc.collect()
    await asyncio.sleep(0)
    assert asyncio.all_tasks() <= before
