"""What a hand-over costs in a long queue, in counts and not in time, and that its short cuts admit nobody early."""

import asyncio
import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest

from aiolocks import timing
from aiolocks.backends.zookeeper import paths, queue
from aiolocks.backends.zookeeper.connection import CHILDREN, Channel
from aiolocks.backends.zookeeper.view import View, granted
from aiolocks.core.states import QUEUED
from aiolocks.errors import BackendError, LockTimeout

from ..helpers import enqueue, eventually, is_free, queued, rising, soon


@pytest.fixture
def sent(monkeypatch):
    """Counts requests, and among them the lists of the queue."""
    counts, request = Counter(), Channel.request

    def counted(channel, kind, path, *rest):
        counts.update(requests=1, lists=kind is CHILDREN and path.endswith("/x"))
        request(channel, kind, path, *rest)

    monkeypatch.setattr(Channel, "request", counted)
    return counts


@pytest.fixture(autouse=True)
def every_queue_is_long(monkeypatch):
    monkeypatch.setattr(queue, "LONG", 2)


async def line_up(clients, rounds, work):
    """Tasks whose tickets are interleaved, one of each client in each round."""
    tasks = []
    for number in range(1, rounds + 1):
        tasks += [asyncio.create_task(work(client)) for client in clients]
        machines = [client._sessions.current().machine for client in clients]
        await eventually(
            lambda: all(sum(each.state is QUEUED for each in m.tickets.values()) == number for m in machines),  # noqa: B023
            30,
        )
    return tasks


@pytest.mark.on("zookeeper")
@pytest.mark.parametrize("limit", [1, 3])
async def test_ten_times_the_queue_costs_no_more_requests_and_a_release_lists_nothing(
    connect, sent, monkeypatch, limit
):
    monkeypatch.setattr(timing, "LONG_WAIT", 600)  # notes are sent by the clock, as are these watches
    monkeypatch.setattr(timing, "TIDY", 600)
    clients, rounds, cost = [await connect(lease=60) for _ in range(40)], 8, {}

    async def work(client):
        for _ in range(2):  # so that tickets join as others leave
            async with client.semaphore("x", limit):
                await asyncio.sleep(0)

    gatekeeper = await connect(lease=60)
    for count in 4, 40:
        gate = await gatekeeper.lock("x").acquire()
        tasks = await line_up(clients[:count], rounds, work)
        sent.clear()
        await gate.release()
        await soon(asyncio.gather(*tasks), 60)
        cost[count] = sent["requests"] / (2 * len(tasks))
        assert sent["lists"] <= 5 * count  # to find its own newer tickets, and not for each of its 16 turns
    assert cost[40] <= 2 * cost[4]


@pytest.mark.on("zookeeper")
async def test_the_rule_holds_as_waiters_give_up_and_kinds_mix(connect):
    clients, chance, inside, fences = [await connect() for _ in range(5)], random.Random(1), [], []

    async def work(client):
        for _ in range(12):
            limit = chance.choice([1, 2, 4, 4, 100])
            permits = chance.randint(1, min(limit, 3))
            min_hold = chance.choice([None] * 9 + [0.001])
            lock = client.semaphore("x", limit, permits=permits, min_hold=min_hold)
            waiter = asyncio.create_task(lock.acquire())
            await asyncio.wait([waiter], timeout=chance.choice([0.005, 60, 60]))
            if not waiter.cancel():
                inside.append((limit, permits))
                assert sum(each for _, each in inside) <= min(inside)[0]
                fences.extend([waiter.result().fence] * (limit == 1))
                await asyncio.sleep(chance.choice([0, 0.003]))
                inside.remove((limit, permits))
                assert await waiter.result().release()

    await soon(asyncio.gather(*map(work, clients * 4)), 50)
    assert rising(fences)


@pytest.mark.on("zookeeper")
@pytest.mark.parametrize("limit", [1, 2])
async def test_the_front_is_posted_with_all_its_holders_and_no_waiter(connect, limit):
    first, *others = [await connect() for _ in range(limit + 3)]
    gate = await first.lock("x").acquire()
    *holders, quitter, last = [await enqueue(first, client.semaphore("x", limit)) for client in others]
    await gate.release()
    hold, *_ = await soon(asyncio.gather(*holders))
    quitter.cancel()
    await queued(first, 1)
    await asyncio.sleep(0.2)
    assert not last.done()
    await hold.release()
    assert await (await soon(last)).release()


@pytest.mark.on("zookeeper")
async def test_behind_those_who_post_nothing_a_waiter_soon_lists(connect, site, kazoo, namespace, sent):
    client, tree = await connect(), kazoo(SimpleNamespace(port=site.ports[0]))
    tree.create(f"/{namespace}/x", b"front of house")
    others = [tree.create(f"/{namespace}/x/a-lock-", sequence=True) for _ in range(60)]
    waiter = await enqueue(client, client.lock("x"))
    sent.clear()
    for path in others:
        tree.delete(path)
    assert await (await soon(waiter)).release()
    assert sent["requests"] < 40


def ours(marker, sequence):
    return f"_c_{sequence:08x}v{'0' * 27}-{marker}{sequence:010}"


def test_a_view_grants_by_the_rule_and_one_of_the_blockers_must_go_whatever_else_does():
    chance = random.Random(2)
    markers = ["lock-", "__READ__", "limit2-lock-", "limit5-lock-", "2of5-limit1-lock-", "3of100-limit1-lock-"]
    for _ in range(2000):
        chosen = chance.choices(chance.sample(markers, chance.randint(1, 4)), k=chance.randint(2, 9))
        names = [chance.choice([ours(each, at), f"a-{each}{at:010}"]) for at, each in enumerate(chosen)]
        *ahead, waiter = places = paths.places(names)
        view, left = View(names), chance.sample(ahead, chance.randint(0, 1))
        assert view.blockers(waiter) is view.blockers(waiter)
        for each in left:
            view.leave(each)
        assert view.front() == names[: granted(places)]
        there, blockers = [each for each in places if each not in left], view.blockers(waiter)
        assert bool(blockers) == (granted(there) < len(there))
        if blockers:
            assert granted([*(each for each in there if each.child in blockers), waiter]) <= len(blockers)


@pytest.fixture
def parsed(monkeypatch):
    """The names that are parsed, or would be but for the cache."""
    names, place = [], paths.place
    monkeypatch.setattr(paths, "place", lambda child: names.append(child) or place(child))
    return names


@pytest.mark.parametrize("marker", ["limit2000-lock-", "2of4000-limit1-lock-"])
def test_a_crowd_of_holders_is_not_parsed_one_by_one(parsed, marker):
    *holders, waiter = [ours(marker, at) for at in range(2001)]
    view = View([paths.twin_of(holders[0], paths.Stay(1, 1, 1)), *holders, waiter])
    assert view.front() == holders == view.blockers(paths.place(waiter))[::-1]
    assert len(parsed) < 10


@pytest.mark.on("zookeeper")
async def test_a_writer_does_not_count_the_readers_until_the_nearest_have_gone(connect, monkeypatch):
    readers, writer, fronts, front = await connect(), await connect(), [], View.front
    holds = [await readers.rwlock("x").read.acquire() for _ in range(20)]
    waiter = await enqueue(readers, writer.lock("x"))
    monkeypatch.setattr(View, "front", lambda view: fronts.append(view) or front(view))
    for hold in reversed(holds):
        await hold.release()
    assert await (await soon(waiter)).release()
    assert len(fronts) == 1


@pytest.mark.on("zookeeper")
async def test_tickets_that_may_stay_are_not_listed_for_as_they_go_while_others_keep_the_waiter_out(
    connect, site, kazoo, namespace, sent, monkeypatch
):
    monkeypatch.setattr(queue, "MOST_LOOKS", 100)  # a delete may overtake the watch
    client, tree, path = await connect(), kazoo(SimpleNamespace(port=site.ports[0])), f"/{namespace}/x"
    tree.create(path)
    prefixes = [ours("__READ__", at)[:-10].replace("v", "w") for at in range(10)]
    first, *others = [tree.create(f"{path}/{each}", sequence=True) for each in prefixes]
    waiter = await enqueue(client, client.lock("x"))
    twin = tree.create(f"{path}/{paths.twin_of(others[0].rpartition('/')[2], paths.Stay(60_000, 1, 1))}")
    known = client._sessions.current().backend._queues[path]
    sent.clear()
    for gone, nearest in pairwise([*reversed(others), first, twin]):
        assert not sent["lists"]
        tree.delete(gone)
        await eventually(lambda: nearest.rpartition("/")[2] in known.watches or waiter.done())  # noqa: B023
    assert not waiter.done()
    tree.delete(twin)
    assert await (await soon(waiter)).release()


@pytest.mark.on("zookeeper")
async def test_a_new_twin_does_not_have_the_queue_parsed(connect, site, kazoo, namespace, parsed):
    client, tree, path = await connect(), kazoo(SimpleNamespace(port=site.ports[0])), f"/{namespace}/x"
    tree.create(path)
    batch = tree.transaction()
    for at in range(200):
        batch.create(f"{path}/{ours('__READ__', at)[:-10]}", sequence=True)
    batch.commit()
    assert await (await client.rwlock("x", min_hold=0.1).read.acquire()).release()
    assert len(parsed) < 50


def test_a_poster_removes_only_what_has_gone():
    names = [f"a-limit3-lock-{at:010}" for at in range(8)]
    view = View(names)
    view.heed(View([names[1], *names[4:]]).poster(3))
    assert [each.sequence for each in view] == [1, 4, 5, 6, 7]


@pytest.mark.on("zookeeper")
async def test_a_shared_path_keeps_its_limit_and_its_data(connect, site, kazoo, namespace, monkeypatch):
    monkeypatch.setattr(queue, "MOST_SHARED", 3)
    client, other = await connect(namespace=""), await connect(namespace="")
    hold = await other.lock(namespace).acquire()
    waiters = [await enqueue(other, each.lock(namespace)) for each in (client, other)]
    with pytest.raises(BackendError, match="on a shared path"):
        await soon(client.lock(namespace).acquire())
    for waiter in waiters:
        await hold.release()
        hold = await soon(waiter)
    assert kazoo(SimpleNamespace(port=site.ports[0])).exists(f"/{namespace}").version == 0
    assert await hold.release()


@pytest.mark.on("zookeeper")
@pytest.mark.parametrize("remade", [False, True])
async def test_a_lone_client_stops_listing_and_still_meets_a_newcomer(
    connect, site, kazoo, namespace, sent, monkeypatch, remade
):
    monkeypatch.setattr(timing, "TIDY", 600)
    monkeypatch.setattr(queue, "LONG", 128)
    client, tree, path, turns = await connect(), kazoo(SimpleNamespace(port=site.ports[0])), f"/{namespace}/x", 6
    for _ in range(turns):
        sent.clear()
        assert await is_free(client)
    assert not sent["lists"]
    if remade:  # so that its next sequence follows its last
        tree.delete(path)
        tree.create(path)
        for _ in range(turns - 1):
            tree.delete(tree.create(f"{path}/a-lock-", sequence=True))
    assert tree.create(f"{path}/a-lock-", sequence=True).endswith(f"{turns - remade:010}")
    with pytest.raises(LockTimeout):
        await client.lock("x").acquire(timeout=0)


@pytest.mark.on("zookeeper")
async def test_a_crowd_with_min_hold_shares_its_lists(connect, sent):
    lock = (await connect()).rwlock("x", min_hold=0.1).read
    holds = await asyncio.gather(*(lock.acquire() for _ in range(200)))
    assert sent["lists"] < 100  # one for each twin would be 200
    await asyncio.gather(*(hold.release() for hold in holds))
