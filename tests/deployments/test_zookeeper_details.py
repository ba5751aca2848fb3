"""Permits, labels, notes and stays, as ZooKeeper stores them and as other clients see them."""

import asyncio
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest

import aiolocks
from aiolocks import timing
from aiolocks.backends.zookeeper import extras, queue
from aiolocks.notes import Note

from ..helpers import emptied, enqueue, eventually, is_free, queued, soon
from ..lab.released import unpack
from ..lab.servers import ZooKeeper

pytestmark = pytest.mark.on("zookeeper")

LONG = 600

RELEASED = """
import asyncio, sys, aiolocks

async def main():
    async with aiolocks.connect(sys.argv[1], namespace=sys.argv[2]) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(await eval(line), flush=True)

async def labels(client, name):
    return [each.label for each in (await client.inspect(name)).holders]

async def takes(lock):
    return bool(hold := await lock.try_acquire()) and await hold.release()

async def turn(lock):
    return await (await lock.acquire()).release()

asyncio.run(main())
"""


@pytest.fixture
def tree(site, kazoo):
    return kazoo(SimpleNamespace(port=site.ports[0]))


@pytest.fixture
async def old(site, namespace, tmp_path, run_python):
    """Has a client of 8e409e3 await an expression, and gives what that comes to."""
    unpack(tmp_path)
    child = await run_python("-c", RELEASED, site.url, namespace, stdin=subprocess.PIPE, cwd=tmp_path)

    async def old(expression):
        child.stdin.write(f"{expression}\n".encode())
        return (await soon(child.stdout.readline(), 30)).decode().strip()

    return old


def left_over(tree, namespace):
    folders = [each for each in (f"/{namespace}", f"/{namespace}%twins") if tree.exists(each)]
    return [child for folder in folders for child in tree.get_children(folder)]


def note(client, hold, **changes):
    client._sessions.current().amend(hold._tickets[0], **changes)


async def has_note(client, name="x", **fields):
    async def stored():
        return [Note.read(each.note) for each in (await client.inspect(name)).holders] == [Note(**fields)]

    await eventually(stored, 10)


async def stays_ahead(client, observer, enter, how):
    """A waiter lists the queue, and only then does the ticket ahead of it come to stay."""
    gate = await observer.rwlock("x").read.acquire()  # the waiter is a reader too, so it need not know when this goes

    async def hold():
        async with client.lock("x", label="job", min_hold=LONG if how == "announced" else None) as hold:
            if how != "announced":
                async with client.lock("x", min_hold=LONG):
                    if how == "raising":
                        raise KeyError(hold.fence)
        return hold.fence

    holder = asyncio.create_task(hold())
    await queued(observer, 1)
    waiter = asyncio.create_task(enter())
    await queued(observer, 2, seconds=30)
    await asyncio.sleep(2 * timing.TIDY)
    await gate.release()
    [outcome] = await soon(asyncio.gather(holder, return_exceptions=True), 10)
    await asyncio.sleep(0.3)
    assert not waiter.done()
    fence = outcome.args[0] if how == "raising" else outcome
    assert [(each.label, each.fence) for each in (await observer.inspect("x")).holders] == [("job", fence)]
    assert await soon(observer.force_release("x", at_once=True), 10) == 1
    assert await soon(waiter, 10)


@pytest.mark.parametrize("how", ["announced", "re-entered", "raising"])
@pytest.mark.parametrize("whose", ["own", "other"])
async def test_a_waiter_does_not_pass_a_twin_that_is_younger_than_its_list(connect, how, whose):
    client, observer = await connect(), await connect()
    rival = client if whose == "own" else await connect()

    async def enter():
        return await (await rival.rwlock("x").read.acquire()).release()

    await stays_ahead(client, observer, enter, how)


async def test_nor_does_a_waiter_of_the_released_code(connect, old):
    client, observer = await connect(), await connect()
    for how in "announced", "re-entered":
        await stays_ahead(client, observer, lambda: old("turn(client.rwlock('x').read)"), how)


async def test_the_released_code_reads_labels_and_keeps_within_limits(connect, old):
    client = await connect()
    async with client.semaphore("s", 4, permits=3, label="heavy") as hold:
        note(client, hold, victim="v" * 8000)
        await has_note(client, "s", victim="v" * 8000)
        assert await old("labels(client, 's')") == "['heavy']"
        assert await old("takes(client.semaphore('s', 4))") == "False"
        assert await old("client.names()") == "['s']"
    assert not hold.lost
    async with client.semaphore("wide", 10, permits=3):
        assert await old("takes(client.semaphore('wide', 2))") == "False"
    async with client.lock("x", min_hold=LONG, label="job"):
        pass
    assert await old("labels(client, 'x')") == "['job']"
    assert await old("takes(client.lock('x'))") == "False"
    assert await old("client.names()") == "['x']"
    assert await old("client.force_release('x')") == "1"
    assert await is_free(client)


async def test_kazoo_waits_for_a_twin_until_its_owner_removes_it(connect, tree, namespace):
    client, path = await connect(namespace=""), f"/{namespace}/x"
    theirs = tree.Lock(path, extra_lock_patterns=["-lock-"])
    began = time.monotonic()
    async with client.lock(path, min_hold=1):
        waiting = asyncio.create_task(asyncio.to_thread(theirs.acquire, timeout=20))
    assert await waiting
    assert time.monotonic() >= began + 1
    theirs.release()


@pytest.mark.parametrize("finder", ["its owner", "a try", "a listing", "names", "a new client", "a sweep"])
async def test_whoever_finds_a_twin_over_leaves_nothing_of_it(connect, tree, namespace, monkeypatch, finder):
    monkeypatch.setattr(timing, "LEAST_SWEEP", 1 if finder == "a sweep" else LONG)
    other, client = await connect(lease=1 if finder == "a sweep" else 30), await connect()
    async with client.lock("x", min_hold=0.4):
        pass
    if finder != "its owner":
        await client.aclose()
    await asyncio.sleep(0.4 + timing.STAY_SLACK + timing.OVERSTAY)
    if finder == "a try":
        assert await (await other.lock("x").try_acquire()).release()
    elif finder == "a listing":
        assert not (await other.inspect("x")).holders
    elif finder == "names":
        assert not await other.names()
    elif finder == "a new client":
        await connect()
    await eventually(lambda: not left_over(tree, namespace), 10)


async def test_the_twin_of_every_kind_keeps_its_terms_and_ends(connect, tree, namespace):
    client, other = await connect(), await connect()
    for min_hold in 0.2, LONG:
        both = [client.rwlock(name, min_hold=min_hold) for name in "ab"]
        permits = [client.semaphore(f"c{count}", 5, permits=count, min_hold=min_hold) for count in (1, 3)]
        for lock in both[0].read, both[1].write, *permits:
            async with lock:
                before = (await other.inspect(lock.name)).holders
            assert min_hold < LONG or (await other.inspect(lock.name)).holders == before
        await eventually(lambda: min_hold == LONG or not left_over(tree, namespace), 10)  # noqa: B023


async def test_a_twin_counts_as_one_with_its_ticket_and_keeps_what_that_had(connect, tree, namespace):
    client, other = await connect(), await connect()
    async with client.semaphore("x", 4, permits=2, min_hold=LONG, label="é" * 512):
        assert len(tree.get_children(f"/{namespace}/x")) == 2
        [before] = (await other.inspect("x")).holders
        assert await (await other.semaphore("x", 4, permits=2).try_acquire()).release()
    assert (await other.inspect("x")).holders == [before]
    await has_note(other, lease=30, left=True)
    assert await other.force_release("x") == 1
    await eventually(lambda: not left_over(tree, namespace))


@pytest.mark.parametrize("lost", ["renewal", "withdrawal"])
async def test_a_lost_reply_leaves_one_twin(connect, relay, tree, namespace, lost):
    client = await connect(relay)
    session = client._sessions.current()
    if lost == "renewal":
        stay, session.stay = session.stay, lambda *details: (relay.lose_next_reply(), stay(*details))
    async with client.lock("x", min_hold=LONG) as hold:
        if lost == "withdrawal":
            relay.lose_next_reply()
    await eventually(lambda: not session.machine.tickets, 10)
    assert ["twin" in child for child in tree.get_children(f"/{namespace}/x")] == [True]
    assert [each.fence for each in (await client.inspect("x")).holders] == [hold.fence]


async def test_a_re_entry_that_stays_longer_replaces_the_twin(connect, tree, namespace):
    client = await connect()
    async with client.lock("x", min_hold=LONG), client.lock("x", min_hold=2 * LONG):
        pass
    [twin] = await eventually(lambda: len(found := tree.get_children(f"/{namespace}/x")) == 1 and found)
    assert int(twin.partition("twin")[2].partition(",")[0]) > 1500 * LONG
    assert len(tree.get_children(f"/{namespace}%twins")) == 1


async def test_a_re_entry_of_the_same_span_gets_a_twin_of_its_own(connect, tree, namespace, monkeypatch):
    def twin_made_since(moment):
        paths = [f"/{namespace}/x/{child}" for child in tree.get_children(f"/{namespace}/x") if "twin" in child]
        return len(paths) == 1 and (stat := tree.exists(paths[0])) and stat.czxid > moment and stat.czxid

    monkeypatch.setattr(extras, "ceil", lambda span: 1000 * LONG)
    client, made = await connect(), 0
    async with client.lock("x"):
        for _ in range(4):
            async with client.lock("x", min_hold=LONG):
                made = await eventually(partial(twin_made_since, made))


async def test_blocks_that_raise_a_moment_apart_each_keep_an_inner_min_hold(connect, relay):
    async def job(name, delay):
        async with client.lock(name):
            waiters.append(await enqueue(rival, rival.lock(name)))
            await together.wait()
            relay.lag = 0.05
            await asyncio.sleep(delay)
            async with client.lock(name, min_hold=LONG):
                raise KeyError

    client, rival, waiters, together = await connect(relay), await connect(), [], asyncio.Barrier(3)
    errors = await asyncio.gather(job("x", 0), job("y", 0.05), job("z", 0.15), return_exceptions=True)
    [session] = client._sessions.by_loop.values()
    await eventually(lambda: not session.machine.tickets)
    assert list(map(type, errors)) == [KeyError] * 3 and all(waiter.cancel() for waiter in waiters)


@pytest.mark.parametrize("delay", [0.12, 0.15, 0.18])
async def test_an_inner_min_hold_ends_cleanly_under_a_node_with_other_data(connect, relay, tree, namespace, delay):
    tree.create(f"/{namespace}", b"not ours")
    client, rival = await connect(relay), await connect()
    async with client.lock("kept"), client.lock("x"):
        waiter, relay.lag = await enqueue(rival, rival.lock("x")), 0.05
        async with client.lock("x", min_hold=0.5):
            await asyncio.sleep(delay)
    assert await (await soon(waiter)).release()


async def test_constant_rewriting_of_the_namespace_node_starves_no_distant_client(connect, relay, tree, namespace):
    async def stir():
        while True:
            await asyncio.to_thread(tree.set, f"/{namespace}", data)

    far, near = await connect(relay, lease=3), await connect()
    async with far.lock("kept"):
        hold, relay.lag, [data, _] = await near.lock("x").acquire(), 0.025, tree.get(f"/{namespace}")
        waiter, stirring = await enqueue(near, far.lock("x")), asyncio.create_task(stir())
        for number in range(5):
            async with far.lock(str(number), timeout=0):
                await asyncio.sleep(0.4)
        await hold.release()
        assert await (await soon(waiter)).release()
    assert stirring.cancel()


async def test_a_note_is_no_revocation_and_outlasts_a_reconnection(connect, relay, tree, namespace):
    client, other = await connect(relay), await connect()
    hold = await client.lock("x").acquire()
    waiter = await enqueue(other, other.lock("x"))
    for victim in "ab":
        note(client, hold, victim=victim)
        await has_note(other, victim=victim)
        relay.reset()
        assert await is_free(client, "y")
        await has_note(other, victim=victim)
    stat = tree.exists(f"/{namespace}/x")
    assert (stat.cversion, stat.version) == (2, 0)
    assert await hold.release()
    assert await (await soon(waiter)).release()
    await eventually(lambda: not left_over(tree, namespace))


async def test_notes_keep_within_a_room_of_their_own(connect, tree, namespace, monkeypatch):
    assert extras.ROOM + 900_000 < 2**20
    monkeypatch.setattr(extras, "ROOM", 2 * (4 + len(f"/{namespace}/%") + 39))
    client = await connect()
    holds = [await client.lock(name).acquire() for name in "abc"]
    for name, hold in zip("ab", holds, strict=False):
        note(client, hold, victim="v")
        await has_note(client, name, victim="v")
    note(client, holds[2], victim="v")
    assert await is_free(client)
    await has_note(client, "c")
    await holds[0].release()
    note(client, holds[2], victim="w")
    await has_note(client, "c", victim="w")
    assert all([await hold.release() for hold in holds[1:]])
    await emptied(client)


async def test_a_shared_path_has_room_for_fewer_tickets_with_twins(connect, namespace, tree, monkeypatch):
    monkeypatch.setattr(queue, "MOST_SHARED", 2 * queue.HEAVY)
    client = await connect(namespace="")
    lock = client.semaphore(namespace, 2**31 - 2, permits=2, min_hold=366 * 86400)
    holds = [await lock.acquire() for _ in range(2)]
    with pytest.raises(aiolocks.BackendError, match="on a shared path"):
        await lock.acquire()
    await eventually(lambda: len(tree.get_children(f"/{namespace}")) == 4)
    longest = sum(4 + len(each) + len(str(2**31)) for each in tree.get_children(f"/{namespace}"))  # with more permits
    assert longest < 2 * queue.HEAVY * 2**20 / 12_000
    assert await client.force_release(namespace, at_once=True) == len(holds)


async def test_a_holder_reclaims_its_permits_its_note_and_its_stay(own, open_client, kazoo, namespace):
    server = await own(ZooKeeper())
    client = open_client(server.url)
    hold = await client.semaphore("x", 3, permits=2, min_hold=LONG, label="job").acquire()
    server.kill()
    server.wipe()
    await asyncio.to_thread(server.start)
    tree, path = kazoo(server), f"/{namespace}/x"
    await eventually(lambda: tree.exists(path) and len(tree.get_children(path)) == 2, 20)
    await has_note(client, lease=30)
    assert await hold.release()
    [entry] = (await client.inspect("x")).holders
    assert (entry.label, entry.fence, entry.limit, entry.permits) == ("job", hold.fence, 3, 2)


def test_a_hold_that_has_outlived_its_loop_still_stays(site, namespace):
    with aiolocks.connect(site.url, namespace=namespace) as client:
        hold = asyncio.run(client.lock("x", min_hold=LONG).acquire())
        assert asyncio.run(hold.release())
        assert [each.fence for each in asyncio.run(client.inspect("x")).holders] == [hold.fence]
        assert asyncio.run(client.force_release("x")) == 1
