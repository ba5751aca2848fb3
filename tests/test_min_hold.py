"""A ticket with a `min_hold` stays until that long after its entry, whatever becomes of its holder."""

import asyncio
import time

import pytest

import aiolocks
from aiolocks.core.machine import Machine

from .helpers import Holder, emptied, enqueue, eventually, is_free, queued, soon

LONG = 600


@pytest.mark.on("redis", "zookeeper", "postgres")
@pytest.mark.parametrize("tasks,pause", [(1, 0.001), pytest.param(300, 0.02, marks=pytest.mark.heavy)])
async def test_a_stream_of_re_entries_holds_up_no_renewal(connect, relay, tasks, pause):
    async def work(lock):
        async with lock:
            while time.monotonic() < end:
                async with lock:
                    await asyncio.sleep(pause)

    client = await connect(relay, lease=4)
    async with client.lock("other"):
        relay.lag, end = 0.025, time.monotonic() + 4.5
        await asyncio.gather(*(work(client.lock(str(number), min_hold=1)) for number in range(tasks)))
        assert await is_free(client, "free")


async def test_it_outlasts_its_block_and_its_client_and_then_admits_the_next_at_once(connect):
    client, rival = await connect(), await connect()
    async with client.lock("x", min_hold=1.5, label="job") as hold:
        entered = time.monotonic()
        waiter, heir = await enqueue(rival, rival.lock("x")), await enqueue(rival, client.lock("x"))
    assert not client.lock("x").held()
    assert not hold.lost
    heir.cancel()
    await client.aclose()
    if (holders := (await rival.inspect("x")).holders) and time.monotonic() < entered + 1.5:
        assert [(each.label, each.fence) for each in holders] == [("job", hold.fence)]
    later = await soon(waiter, 4)  # which is far short of the lease, and of a round of renewal
    assert time.monotonic() >= entered + 1.49
    assert later.fence > hold.fence
    await later.release()
    await emptied(rival)


async def test_the_exit_does_not_wait_and_a_local_heir_does(connect):
    client = await connect()
    async with asyncio.timeout(10), client.lock("x", min_hold=LONG):
        heir = await enqueue(client, client.lock("x", min_hold=LONG))
    assert await client.lock("x").try_acquire() is None
    assert not heir.done()
    assert await soon(client.force_release("x")) == 1  # its holder has let go, so there is nobody to wait for
    await (await soon(heir)).release()
    assert await client.lock("x").try_acquire() is None
    assert await soon(client.force_release("x", at_once=True)) == 1
    await emptied(client)


async def test_an_inner_one_counts_in_an_heir_that_leaves_at_once(connect):
    async def job():
        async with client.lock("x"), client.lock("x", min_hold=LONG):
            pass

    client, rival = await connect(), await connect()
    async with client.lock("x"):
        heir = asyncio.create_task(job())
        await queued(client, 1)
    await soon(heir)
    await client.aclose()
    assert await rival.lock("x").try_acquire() is None
    assert await soon(rival.force_release("x", at_once=True)) == 1


@pytest.mark.without("memory")
async def test_it_outlasts_a_process_that_dies_on_entry_by_several_leases(connect, site, namespace, run_python):
    program = """if True:
        import aiolocks, os, sys, time
        with aiolocks.connect(sys.argv[1], namespace=sys.argv[2], lease=1).lock("x", min_hold=3):
            print(time.time(), flush=True)
            os._exit(0)
    """
    rival, child = await connect(), await run_python("-c", program, site.url, namespace)
    entered = float(await child.stdout.readline())
    async with rival.lock("x", timeout=6):
        assert time.time() >= entered + 2.99
    await emptied(rival)


async def test_a_longer_block_releases_as_usual_and_a_waiter_that_gives_up_leaves_nothing(connect):
    client, rival = await connect(), await connect()
    async with client.lock("x", min_hold=0.1):
        waiter = await enqueue(rival, rival.lock("x", min_hold=LONG))
        waiter.cancel()
        await queued(rival, 0)
        await asyncio.sleep(0.15)
    await emptied(rival)


@pytest.mark.without("memory")  # which answers before the task can be cancelled
async def test_a_wait_that_is_cancelled_as_it_is_granted_leaves_nothing(connect):
    client = await connect()
    task = asyncio.create_task(client.lock("x", min_hold=LONG).acquire())
    [session] = client._sessions.by_loop.values()
    stay = session.stay
    session.stay = lambda *details: (stay(*details), session._flush(), task.cancel())
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await is_free(client)


async def test_force_release_ends_it_for_a_holder_that_is_told(connect):
    client, rival = await connect(lease=3), await connect()
    holder = await Holder.of(client.lock("x", min_hold=LONG))
    assert await soon(rival.force_release("x")) == 1
    assert isinstance(await holder.task, aiolocks.LockLost)
    assert await is_free(rival)


@pytest.mark.on("sqlite", "redis", "zookeeper", "postgres")
async def test_force_release_waits_only_a_lease_for_a_dead_holder(connect, site, namespace, run_python):
    program = """if True:
        import aiolocks, os, sys
        with aiolocks.connect(sys.argv[1], namespace=sys.argv[2], lease=1).lock("x", min_hold=600):
            os._exit(0)
    """
    rival = await connect()
    assert await (await run_python("-c", program, site.url, namespace)).wait() == 0
    assert await soon(rival.force_release("x"), 6) == 1
    assert await is_free(rival)


@pytest.mark.without("redlock")
async def test_every_kind_stays_with_its_own_share(connect):
    client, rival = await connect(), await connect()
    kinds = client.semaphore("s", 3, permits=2, min_hold=LONG), client.rwlock("r", min_hold=LONG).read
    for lock in [*kinds, client.lock_all(["a", "b"], min_hold=LONG)]:
        async with lock:
            pass
    async with client.lock("c"), client.lock("c", min_hold=LONG):
        pass
    for lock in [rival.semaphore("s", 3, permits=2), *map(rival.lock, "rabc")]:
        assert await lock.try_acquire() is None, lock
    async with rival.semaphore("s", 3, timeout=0), rival.rwlock("r", timeout=0).read:
        assert await rival.names() == sorted("srabc")


@pytest.mark.on("memory", "redis", "postgres", "mariadb", "sqlite")
async def test_one_waiter_looks_for_those_behind_it_and_the_next_when_it_gives_up(connect, monkeypatch):
    client, rival, looks = await connect(), await connect(), set()
    hold = await client.lock("x", min_hold=3).acquire()
    waiters = [await enqueue(rival, rival.lock("x")) for _ in range(6)]
    send = Machine.answered

    def answered(machine, batch, *rest):
        looks.update(each for each, verb in batch.steps.items() if verb == "renew" and each.entered is None)
        send(machine, batch, *rest)

    monkeypatch.setattr(Machine, "answered", answered)
    await hold.release()
    await eventually(lambda: looks)
    waiters[0].cancel()
    entered = await soon(waiters[1], 6)  # well before a round of renewal
    assert len(looks) <= 4
    for waiter in waiters[2:]:
        waiter.cancel()
    assert await entered.release()


@pytest.mark.on("mariadb", "pgbouncer")
async def test_readers_that_poll_behind_a_stay_do_not_enter_one_request_at_a_time(connect, relay):
    client, rival = await connect(), await connect(relay)
    hold = await client.lock("x", min_hold=3).acquire()
    readers = [await enqueue(client, client.rwlock("x").read)]  # whose look admits the rest
    readers += [asyncio.create_task(rival.rwlock("x").read.acquire()) for _ in range(60)]
    await queued(client, 61)
    relay.lag = 0.01
    await hold.release()
    await soon(readers[0], 6)
    before = relay.requests
    await soon(asyncio.gather(*readers))
    assert relay.requests - before < 30


@pytest.mark.on("memory")
async def test_holders_that_leave_together_alert_a_waiter_once(connect, monkeypatch):
    client, rival, alerts = await connect(), await connect(), []
    lock = client.rwlock("x", min_hold=0.5).read
    holds = await asyncio.gather(*(lock.acquire() for _ in range(20)))
    waiter = await enqueue(rival, rival.lock("x"))
    pushed = Machine.pushed
    monkeypatch.setattr(Machine, "pushed", lambda *news: alerts.append(news) or pushed(*news))
    await asyncio.gather(*(hold.release() for hold in holds))
    assert await (await soon(waiter)).release() and 1 <= len(alerts) <= 2  # the second is its grant


async def test_lock_all_keeps_no_name_that_it_took_on_the_way(connect):
    client = await connect()
    async with client.lock("b"):
        with pytest.raises(aiolocks.LockTimeout):
            await asyncio.create_task(client.lock_all(["a", "b"], min_hold=LONG).acquire(timeout=0.05))
    await emptied(client)


@pytest.mark.on("redis")
async def test_a_timeout_is_kept_when_the_server_falls_silent_after_the_grant(connect, relay):
    client = await connect(relay)
    [session] = client._sessions.by_loop.values()
    stay = session.stay
    session.stay = lambda *details: (relay.go_dark(), stay(*details))
    with pytest.raises(aiolocks.BackendUnavailable):
        await soon(client.lock("x", min_hold=LONG).acquire(timeout=0.2))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"min_hold": 2, "max_hold": 1}, "cannot exceed max_hold"),
        ({"min_hold": -1}, "zero or more"),
        ({"min_hold": float("inf")}, "at most 366 days"),
    ],
)
def test_bad_values_are_refused_at_once(options, error):
    client = aiolocks.connect("memory://")
    for make in client.lock, client.locked, client.rwlock:
        with pytest.raises(ValueError, match=error):
            make("x", **options)
