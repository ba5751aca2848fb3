"""Deadlines under a suspend, a frozen clock and a lagging loop. A clock is only bent in a process of its own."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

import aiolocks

from .helpers import is_free, soon

pytestmark = pytest.mark.sampled(2)

SUSPEND = """
import asyncio, sys, time

real, asleep = time.monotonic, 0
time.monotonic = lambda: real() - asleep

import aiolocks

def suspend(seconds):
    global asleep
    began = real()
    time.sleep(seconds)
    asleep += real() - began

async def main(url, namespace, lease, max_hold):
    async with aiolocks.connect(url, namespace=namespace, lease=float(lease)) as client:
        try:
            async with client.lock("x", max_hold=float(max_hold)) as hold:
                hold.check()
                suspend(min(float(lease), float(max_hold)))
                print("lost" if hold.lost else "held")
                try:
                    hold.check()
                except aiolocks.LockLost:
                    print("check raised")
                await asyncio.sleep(3)
                print("ran on")
        except aiolocks.LockLost:
            print("block raised")

asyncio.run(main(*sys.argv[1:]))
"""

FREEZE = """
import asyncio, contextlib, sys, time
import aiolocks, freezegun

LEASE = 2

with freezegun.freeze_time():  # the first reads every module, which would block the loop during the hold
    pass

async def really_sleep(seconds):
    await asyncio.to_thread(time.sleep, seconds)  # the loop's own timers stand still

async def main(url, namespace, starts):
    async with aiolocks.connect(url, namespace=namespace, lease=LEASE) as client:
        await (await client.lock("warm").acquire()).release()
        with contextlib.ExitStack() as frozen:
            if starts == "before":
                clock = frozen.enter_context(freezegun.freeze_time())
            async with client.lock("x") as hold:
                print("entered", flush=True)
                if starts == "inside":
                    clock = frozen.enter_context(freezegun.freeze_time("2020-01-01"))
                await really_sleep(0.1)
                hold.check()
                clock.tick(3600)
                await really_sleep(1.1 * LEASE)
                hold.check()
                frozen.close()
                await really_sleep(1.1 * LEASE)
                hold.check()
                assert [entry.fence for entry in (await client.inspect("x")).holders] == [hold.fence]
                print("kept", flush=True)
                await asyncio.to_thread(sys.stdin.read)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("lease,max_hold", [(1, 3600), (6, 0.5)], ids=["the lease", "max_hold"])
async def test_a_hold_that_ran_out_in_a_suspend_is_lost_on_waking(site, namespace, run_python, lease, max_hold):
    child = await run_python("-c", SUSPEND, site.url, namespace, lease, max_hold)
    output, _ = await soon(child.communicate(), 20)
    assert output.decode().splitlines() == ["lost", "check raised", "block raised"]
    assert child.returncode == 0


@pytest.mark.parametrize("starts", ["inside", "before"])
async def test_a_hold_is_kept_and_renewed_under_freezegun_and_after_it(site, namespace, connect, run_python, starts):
    client = await connect()
    child = await run_python("-c", FREEZE, site.url, namespace, starts, stdin=asyncio.subprocess.PIPE)
    assert await soon(child.stdout.readline(), 20) == b"entered\n"
    rival = asyncio.create_task(client.lock("x").acquire())
    assert await soon(child.stdout.readline(), 20) == b"kept\n"
    assert site.name == "memory" or not rival.done()  # no other process shares a memory back end
    child.stdin.close()
    assert await soon(child.wait(), 10) == 0
    assert await (await soon(rival)).release()


@contextlib.contextmanager
def lagging(seconds=0.12):
    """Every turn of the loop takes this long."""
    loop = asyncio.get_running_loop()

    def lag():
        nonlocal handle
        time.sleep(seconds)
        handle = loop.call_soon(lag)

    handle = loop.call_soon(lag)
    try:
        yield
    finally:
        handle.cancel()


async def gives_up_within(seconds, wait):
    """The bound is the documented one, plus some turns of the loop, and far below the lease."""
    with lagging(), pytest.raises(aiolocks.BackendUnavailable):
        await soon(wait, seconds)


@pytest.mark.parametrize("names", [["x"], ["x", "y"]], ids=["one name", "lock_all"])
async def test_a_timeout_is_kept_in_an_outage_on_a_lagging_loop(connect, relay, names):
    client = await connect(relay)
    assert await is_free(client)
    relay.go_dark()
    await gives_up_within(4, client.lock_all(names, timeout=0.5).acquire())
    relay.restore()


@pytest.mark.on("redis")
async def test_a_try_ends_in_an_outage_on_a_lagging_loop(connect, relay):
    client = await connect(relay)
    assert await is_free(client)
    relay.go_dark()
    await gives_up_within(7, client.lock("x").try_acquire())
    relay.restore()


async def test_a_timeout_is_kept_on_a_lagging_loop_while_sqlite_is_locked(open_client, tmp_path):
    client = open_client(f"sqlite:///{tmp_path}/locks.db")
    assert await is_free(client)
    with contextlib.closing(sqlite3.connect(tmp_path / "locks.db", isolation_level=None)) as intruder:
        intruder.execute("BEGIN EXCLUSIVE")
        await gives_up_within(4, client.lock("x", timeout=0.5).acquire())
