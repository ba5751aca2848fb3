"""A Redis that loses tickets. Each time, the second enters only after the first has ended, with a higher fence."""

import asyncio
import logging
import secrets
import time

import pytest
from redis.crc import key_slot

import aiolocks

from ..helpers import Contention, Holder, enqueue, eventually, is_free, soon
from ..lab.relay import Relay
from ..lab.servers import HOST, Redis, wait_until
from ..lab.sites import Site, move_slot
from .test_redis import BLIND, every_version

with_and_without_info = pytest.mark.parametrize("settings", [[], [BLIND]], ids=["with INFO", "without"])


def restart(server):
    server.kill()
    server.start()


def relay_to(server):
    return Relay(Site("redis", server.url, [server.port]))


async def is_kept(hold, rival, seconds=5):
    """The rival stays out while the holder holds, and enters soon after its release."""
    assert await rival.lock("x").try_acquire() is None
    waiter = asyncio.create_task(rival.lock("x").acquire())
    await asyncio.wait([waiter], timeout=0.3)
    assert not waiter.done() and await hold.release()
    later = await soon(waiter, seconds)
    return later.fence > hold.fence and await later.release()


async def runs_out_first(holder, rival, seconds=8):
    async with rival.lock("x", timeout=seconds) as hold:
        return holder.stopped is not None and hold.fence > holder.hold.fence


def key_by_key(admin, reverse):
    for key in sorted(admin.keys(), reverse=reverse):
        admin.delete(key)
        yield


EMPTY = {
    "FLUSHDB": lambda admin: admin.flushdb(),
    "FLUSHALL ASYNC": lambda admin: admin.flushall(asynchronous=True),
    "SWAPDB": lambda admin: admin.swapdb(0, 1),
}


@with_and_without_info
@pytest.mark.parametrize("how", EMPTY)
async def test_a_holder_keeps_its_lock_through_a_flush(own, open_client, how, settings, caplog):
    server = await own(Redis(*settings))
    hold = await open_client(server.url).lock("x").acquire()
    assert await is_free(open_client(f"{server.url}/2"))  # it shares the channels, and is no part of this roll
    EMPTY[how](server.admin)
    rival, began = open_client(server.url), time.monotonic()
    assert await is_free(rival, "y") and time.monotonic() - began < 1
    assert await is_kept(hold, rival, 1)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 2 and all("has lost tickets" in each for each in warnings)  # one for each client


@pytest.mark.parametrize("name", ["cluster", "redlock", "sentinel"])
async def test_every_kind_of_deployment_outlasts_a_flush(own, open_client, name):
    site = await own(name)
    clients = [open_client(site.url), open_client(site.url)]
    hold = await clients[0].lock("x").acquire()
    async with Contention(clients, names="abc") as contention:
        for _ in range(3):
            for server in [server for server in site.servers if server.admin.role()[0] == "master"]:
                server.admin.flushall()
            await contention.goes_on(3)
    assert await is_kept(hold, open_client(site.url), 1) and contention.losses == 0


@pytest.mark.parametrize("shared", [False, True])
async def test_readers_permits_and_waiters_outlast_a_flush(own, open_client, shared):
    server, options = await own(Redis()), {"namespace": ""} if shared else {}
    clients = [open_client(server.url, **options) for _ in range(3)]
    holds = [await client.rwlock("x").read.acquire() for client in clients[:2]]
    holds += [await client.semaphore("s", 2).acquire() for client in clients[:2]]
    writer = await enqueue(clients[2], clients[2].lock("x"))
    server.admin.flushdb()
    assert await clients[2].semaphore("s", 2).try_acquire() is None
    assert [entry.fence for entry in (await clients[2].inspect("x")).holders] == [hold.fence for hold in holds[:2]]
    assert not writer.done() and all([await hold.release() for hold in holds])
    assert await (await soon(writer, 1)).release()


async def test_a_flush_is_waited_out_for_a_holder_that_does_not_answer(own, open_client):
    server = await own(Redis())
    with relay_to(server) as relay:
        holder = await Holder.of(open_client(relay.url, lease=4).lock("x"))
        relay.go_dark()
        server.admin.flushdb()
        rival = open_client(server.url, lease=1)
        with pytest.raises(aiolocks.LockTimeout, match="may have lost tickets"):
            await soon(rival.lock("y").acquire(timeout=0.7), 1.2)
        assert await soon(rival.lock("y").try_acquire(), 1) is None
        assert await runs_out_first(holder, rival)


def test_flushing_between_tests_stays_quick(namespace):
    async def use(client):
        began = time.monotonic()
        return await is_free(client) and time.monotonic() - began

    with Redis() as server, asyncio.Runner() as stopped:
        lasting = aiolocks.connect(server.url, namespace=namespace)
        stopped.run(use(lasting))
        for _ in range(3):  # beside a client that is open, on a loop that is not running
            server.admin.flushdb()
            assert asyncio.run(use(aiolocks.connect(server.url, namespace=namespace))) < 1
            server.admin.flushdb()
            assert stopped.run(use(lasting)) < 1


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("waiters", [0, 1])
async def test_keys_that_are_deleted_one_by_one_admit_nobody(own, open_client, reverse, waiters):
    server = await own(Redis())
    client, rival = open_client(server.url, lease=2), open_client(server.url, lease=2)
    hold = await client.lock("x").acquire()
    heirs = [await enqueue(client, client.lock("x")) for _ in range(waiters)]
    for _ in key_by_key(server.admin, reverse):
        assert await rival.lock("x").try_acquire() is None
    for heir in heirs:
        heir.cancel()
    assert await is_kept(hold, rival)
    assert len(server.admin.keys()) == 1 and not [
        field for field in server.admin.hkeys(*server.admin.keys()) if ":" in field
    ]


async def test_an_heir_is_safe_though_its_queue_was_deleted(own, open_client):
    server = await own(Redis())
    client, rival = open_client(server.url, lease=2), open_client(server.url)
    hold = await client.lock("x").acquire()
    heir = await enqueue(client, client.lock("x"))
    server.admin.delete(*server.admin.keys("*:x"))
    assert await hold.release()
    hold = await soon(heir)
    await asyncio.sleep(2.2)  # past the stand-in's end
    assert await is_kept(hold, rival)


@every_version
@pytest.mark.parametrize("policy,settings", [("allkeys-random", []), ("volatile-ttl", [BLIND])])
async def test_eviction_admits_nobody_and_refuses_no_free_name(own, open_client, binary, policy, settings):
    server = await own(Redis("maxmemory 4mb", f"maxmemory-policy {policy}", *settings, binary=binary))
    hold, rival = await open_client(server.url).lock("x").acquire(), open_client(server.url)
    for turn in range(3):
        while server.admin.keys("*:x"):
            for _ in range(50):
                server.admin.set(f"cache{time.monotonic()}", "x" * 20_000, ex=3600)
        assert await rival.lock("x").try_acquire() is None and await is_free(rival, f"free{turn}")
    assert not hold.lost and await hold.release()


@with_and_without_info
async def test_a_holder_keeps_its_lock_through_an_empty_restart(own, open_client, settings):
    server = await own(Redis(*settings))
    hold = await open_client(server.url, lease=4).lock("x").acquire()
    await asyncio.to_thread(restart, server)
    assert await is_kept(hold, open_client(server.url))


@with_and_without_info
@pytest.mark.parametrize("rival_has", ["locked", "only connected"])
async def test_an_empty_restart_is_waited_out_for_a_holder_that_is_cut_off(own, open_client, settings, rival_has):
    server = await own(Redis(*settings))
    with relay_to(server) as relay:
        rival = await open_client(server.url, lease=1 if rival_has == "locked" else 5).__aenter__()
        assert rival_has != "locked" or await is_free(rival)
        holder = await Holder.of(open_client(relay.url, lease=5).lock("x"))
        await asyncio.sleep(0.1)  # for the rival to hear of the longer lease
        relay.go_dark()
        await asyncio.to_thread(restart, server)
        assert await runs_out_first(holder, rival)


@pytest.mark.parametrize("in_snapshot", [True, False], ids=["namespace in the snapshot", "not in it"])
async def test_a_snapshot_that_is_slow_to_load_admits_nobody(own, open_client, in_snapshot):
    server = await own(Redis("key-load-delay 1000", "loading-process-events-interval-bytes 1024"))
    assert not in_snapshot or await is_free(open_client(server.url, lease=1))
    server.admin.mset({str(number): "x" * 10 for number in range(2500)})
    server.admin.save()
    with relay_to(server) as relay:
        hold = await open_client(relay.url, lease=12).lock("x").acquire()
        relay.lag = 0.03  # so that the rival is the first to arrive
        began = time.monotonic()
        await asyncio.to_thread(restart, server)
        assert time.monotonic() - began > 2.5
        assert await open_client(server.url).lock("x").try_acquire() is None and await hold.release()


async def test_an_old_snapshot_is_waited_out_though_nobody_in_reach_knew_the_server(own, open_client):
    server = await own(Redis())
    with relay_to(server) as relay:
        client = open_client(relay.url, lease=5)
        assert await is_free(client)
        server.admin.save()
        holder = await Holder.of(client.lock("x"))
        relay.go_dark()
        await asyncio.to_thread(restart, server)
        assert await runs_out_first(holder, open_client(server.url, lease=1))


async def test_a_restart_with_a_log_costs_no_lease(own, open_client):
    server = await own(Redis("appendonly yes"))
    client, rival = open_client(server.url), open_client(server.url)
    hold = await client.lock("x").acquire()
    assert await is_free(rival, "y")
    await asyncio.to_thread(restart, server)
    assert await is_kept(hold, rival, 1)


async def test_the_promotion_of_a_detached_replica_admits_nobody(own, open_client):
    primary = await own(Redis())
    replica = await own(Redis(f"replicaof {HOST} {primary.port}"))
    await eventually(lambda: primary.admin.set("a", 1) and primary.admin.wait(1, 100), 10)
    with relay_to(primary) as relay:
        client = open_client(relay.url, lease=4)
        assert await is_free(client)
        replica.admin.replicaof("no", "one")
        hold = await client.lock("x").acquire()
        relay.lead_to(primary.port, replica.port)
        relay.lag = 0.03
        primary.kill()
        assert await is_kept(hold, open_client(replica.url))


async def test_a_deleted_plain_key_tells_the_holder_before_the_next_enters(own, open_client):
    server = await own(Redis())
    holder = await Holder.of(open_client(server.url, namespace="").lock("x"))
    server.admin.delete("x")
    assert await runs_out_first(holder, open_client(server.url, namespace=""), 1)
    assert not server.admin.exists("x")


async def test_the_notes_of_the_dead_are_swept(own, open_client, namespace):
    server, state = await own(Redis()), f"{namespace}:{{0}}"
    with relay_to(server) as relay:
        holder = await Holder.of(open_client(relay.url, lease=1).lock("x"))
        relay.go_dark()
        await holder.task
        await eventually(lambda: not server.admin.exists(f"{state}:x"))
        assert server.admin.hexists(state, f"{state}:x") and server.admin.hdel(state, "swept")
        assert await is_free(open_client(server.url), "y") and not server.admin.hexists(state, f"{state}:x")


async def test_a_waiter_tells_of_a_lost_ticket_that_it_stood_behind(own, open_client):
    server = await own(Redis(BLIND))
    with relay_to(server) as relay:
        client, rival = open_client(relay.url, lease=4), open_client(server.url, lease=4)
        assert await is_free(rival)
        server.admin.save()
        holder = await Holder.of(client.lock("x"))
        waiter = await enqueue(rival, rival.lock("x"))
        relay.go_dark()
        await asyncio.to_thread(restart, server)
        assert await (await soon(waiter, 8)).release() and holder.stopped


async def test_a_client_knows_the_server_from_an_earlier_event_loop(own, open_client):
    server = await own(Redis())
    with relay_to(server) as relay:
        holder, rival = await Holder.of(open_client(relay.url, lease=5).lock("x")), open_client(server.url, lease=1)
        assert await asyncio.to_thread(asyncio.run, is_free(rival, "y"))
        relay.go_dark()
        await asyncio.to_thread(restart, server)
        assert await runs_out_first(holder, rival)


async def test_a_database_that_is_swapped_for_one_in_use_counts_as_flushed(own, open_client):
    server = await own(Redis())
    assert await is_free(open_client(f"{server.url}/1"))
    hold = await open_client(server.url).lock("x").acquire()
    server.admin.swapdb(0, 1)
    assert await is_kept(hold, open_client(server.url), 1)


async def test_force_release_finds_a_holder_that_the_server_has_forgotten(own, open_client):
    server = await own(Redis())
    holder = await Holder.of(open_client(server.url).lock("x"))
    server.admin.flushdb()
    assert await soon(open_client(server.url).force_release("x")) == 1 and holder.stopped


async def test_a_lone_holders_deleted_key_costs_nothing_after_a_rival_has_looked(own, open_client):
    server = await own(Redis())
    hold, rival = await open_client(server.url).lock("x").acquire(), open_client(server.url)
    assert await rival.lock("x").try_acquire() is None
    server.admin.delete(*server.admin.keys("*:x"))
    assert await hold.release() and await is_free(rival)


@pytest.mark.parametrize("name", ["redis", "redlock"])
async def test_a_client_whose_loop_stops_during_a_roll_call_keeps_nobody_waiting(own, open_client, name):
    async def flush_inside():
        async with client.lock("x"):
            flush(site)

    site = await own(name)
    client, runner = open_client(site.url), asyncio.Runner()
    await asyncio.to_thread(runner.run, flush_inside())
    assert await is_free(open_client(site.url))
    await asyncio.to_thread(runner.close)


def flush(site):
    for server in site.servers:
        server.admin.flushdb()


def call_roll(site, rival, name, loop):
    """Flush, and block until a rival on that other loop has begun the roll call. Returns the future of its hold."""

    def has_begun():
        states = [(server, key) for server in site.servers for key in server.admin.keys("*}")]
        return sum(server.admin.hexists(key, "record") for server, key in states) == copies

    flush(site)
    copies = len(site.servers) if site.name == "redlock" else 1
    entering = asyncio.run_coroutine_threadsafe(rival.lock(name).acquire(), loop)
    wait_until(has_begun, "the roll call")
    return entering


@pytest.mark.parametrize("name", ["redis", "redlock", "cluster"])
@pytest.mark.parametrize("roll_call", ["inside", "afterwards"])
async def test_a_client_whose_loop_stops_as_its_block_raises_keeps_nobody_waiting(own, open_client, name, roll_call):
    async def fail():
        async with client.lock("x"):
            assert await is_free(client, "y")  # which on a cluster has another slot
            if roll_call == "inside":
                entering.append(call_roll(site, rival, "y", loop))
            for server in site.servers:
                server.admin.client_pause(200)  # so that the loop has stopped before the withdrawal is answered
            raise KeyError

    site, loop, entering = await own(name), asyncio.get_running_loop(), []
    client, rival, runner = open_client(site.url), open_client(site.url), asyncio.Runner()
    with pytest.raises(KeyError):
        await asyncio.to_thread(runner.run, fail())
    if roll_call == "afterwards":
        flush(site)
    hold = await soon(asyncio.wrap_future(entering[0]) if entering else rival.lock("y").acquire())
    assert await hold.release()
    await asyncio.to_thread(runner.close)


async def test_a_client_whose_loop_stops_while_it_answers_another_slots_roll_keeps_nobody_waiting(own, open_client):
    async def work():
        async with client.lock("x"):
            assert await is_free(client, other)
            entering = call_roll(site, rival, other, loop)
            nodes[other].admin.client_pause(500)
        return entering

    def node_of(name):
        return next(server for server in site.servers if server.admin.keys(f"*}}:{name}"))

    site, loop = await own("cluster"), asyncio.get_running_loop()
    client, rival, runner = open_client(site.url), open_client(site.url), asyncio.Runner()
    async with rival.lock_all(names := list("abcdefghx")):
        nodes = {name: node_of(name) for name in names}
    other = next(name for name in names if nodes[name] is not nodes["x"])
    entering = await asyncio.to_thread(runner.run, work())
    assert await (await soon(asyncio.wrap_future(entering))).release()
    await asyncio.to_thread(runner.close)


async def test_a_block_that_raises_during_a_roll_call_keeps_its_min_hold(own, open_client):
    async def fail():
        with pytest.raises(KeyError):
            async with open_client(relay.url).lock("x", min_hold=2):
                relay.lag = 0.05
                entering = call_roll(site, rival, "x", loop)
                raise KeyError
        return await asyncio.wrap_future(entering)

    site, loop = await own("redis"), asyncio.get_running_loop()
    rival, began = open_client(site.url), time.monotonic()
    with Relay(site) as relay:
        hold = await asyncio.to_thread(asyncio.run, fail())
    assert time.monotonic() - began >= 2 and await hold.release()


async def test_a_failover_to_a_new_replica_costs_no_lease(own, open_client):
    primary = await own(Redis())
    assert await is_free(open_client(primary.url))
    replica = await own(Redis(f"replicaof {HOST} {primary.port}"))
    await eventually(lambda: replica.admin.keys(), 10)
    replica.admin.replicaof("no", "one")
    assert await is_free(open_client(replica.url))


async def test_a_primary_that_had_a_replica_and_loads_a_snapshot_is_not_taken_for_promoted(own, open_client):
    server = await own(Redis())
    replica = await own(Redis(f"replicaof {HOST} {server.port}"))
    await eventually(lambda: server.admin.set("a", 1) and server.admin.wait(1, 100), 10)
    assert await is_free(open_client(server.url))
    server.admin.save()
    replica.kill()
    await asyncio.to_thread(restart, server)
    assert await open_client(server.url).lock("x").try_acquire() is None


async def test_a_restart_with_a_log_costs_no_lease_in_a_namespace_that_is_new(own, open_client):
    server = await own(Redis("appendonly yes"))
    client = await open_client(server.url).__aenter__()
    server.admin.set("a", secrets.token_hex(100))
    server.admin.bgrewriteaof()
    await eventually(lambda: server.admin.info("persistence")["aof_base_size"] > 200)
    await asyncio.to_thread(restart, server)
    assert await is_free(client)


async def test_a_release_while_its_slot_moves_does_not_come_back(own, open_client):
    site = await own("cluster")
    client = open_client(site.url)
    hold = await client.lock("x").acquire()
    [(source, key)] = [(server, key) for server in site.servers for key in server.admin.keys("*}:x")]
    target = next(server for server in site.servers if server is not source)
    moving = asyncio.create_task(asyncio.to_thread(move_slot, site, key_slot(key.encode()), target, 0.5))
    await eventually(target.admin.keys)
    assert await hold.release()
    await moving
    assert (await client.inspect("x")).holders == [] and await is_free(client)
