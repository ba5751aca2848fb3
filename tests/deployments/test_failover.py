"""Sentinel and Cluster, with clients contending throughout."""

import asyncio
import contextlib

import pytest
import redis.asyncio
from redis.crc import key_slot

import aiolocks
from aiolocks import timing
from aiolocks.backends.redis.sentinel import SentinelNode

from ..helpers import Contention, enqueue, eventually, is_free, soon
from ..lab.relay import Relay
from ..lab.servers import HOST
from ..lab.sites import SERVICE, move_slot, primary_of, sentinel_failover


async def test_killing_the_primary_keeps_holders_and_locking_resumes_with_no_replica(own, open_client):
    site = await own("sentinel", password="secret")
    sentinel = redis.asyncio.Sentinel([(HOST, each.port) for each in site.sentinels], password="secret")
    clients = [open_client(site.url), open_client(sentinel.master_for(SERVICE))]
    hold = await clients[0].lock("kept").acquire()
    async with Contention(clients) as contention:
        site.servers[0].kill()
        await contention.goes_on(25)
        assert await clients[1].lock("kept").try_acquire() is None
    assert await hold.release() and contention.losses == 0 and await is_free(clients[1], "kept")
    with pytest.raises(aiolocks.BackendError, match="'nonesuch'"):
        await open_client(site.url.replace(SERVICE, "nonesuch")).names()


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_failover_while_the_old_primary_takes_writes(own, open_client, replicas):
    site = await own("sentinel", replicas=replicas)
    old = site.servers[0]
    # Each asks another sentinel first, and one asks only a sentinel that hears the news late.
    late = f"redis+sentinel://{HOST}:{site.sentinels[2].port}/{SERVICE}"
    async with Contention([open_client(url, lease=10) for url in (site.url, site.url, late)]) as contention:
        await asyncio.to_thread(sentinel_failover, site)
        await eventually(lambda: any(each.admin.role()[0] == "master" for each in site.servers[1:]), 10)
        assert old.admin.set("still", "writable")
        async with open_client(site.url).lock("y", timeout=10):
            assert primary_of(site).admin.keys("*:y") and primary_of(site) is not old
        await contention.goes_on()
        assert old.admin.role()[0] == "master"
        await asyncio.sleep(2)


async def test_a_silent_sentinel_delays_little(own, open_client):
    site = await own("sentinel")
    site.sentinels[0].pause()
    assert await soon(is_free(open_client(site.url)), 1)


async def test_names_spread_over_the_shards_and_lock_all_spans_them(own, open_client):
    site = await own("cluster")
    theirs = redis.asyncio.RedisCluster(host=HOST, port=site.ports[0])
    async with open_client(theirs).lock_all(map(str, range(300))):
        assert all(len(server.admin.keys("*}:*")) > 50 for server in site.servers)
        assert await open_client(site.url).lock("7").try_acquire() is None
    assert sum(server.admin.dbsize() for server in site.servers) <= 64
    for name in ("plain", "{tag}x", "a{}b", "}{"):
        async with open_client(site.url, namespace="").lock(name):
            assert await theirs.exists(name)
    await theirs.aclose()
    with pytest.raises(aiolocks.BackendError, match=r"redis\+cluster://"):
        await open_client(site.servers[0].url).names()


def slot_of(site, name):
    [key] = [key for server in site.servers for key in server.admin.keys(f"*}}:{name}")]
    return key_slot(key.encode())


async def test_slots_move_under_holders_and_waiters(own, open_client):
    site = await own("cluster")
    clients = [open_client(site.url, lease=2), open_client(site.url)]
    async with clients[0].lock("x"):
        slot = slot_of(site, "x")
    async with Contention(clients) as contention:
        for target in [*site.servers, *site.servers]:
            await asyncio.to_thread(move_slot, site, slot, target, 0.1)
            await contention.goes_on(3)
    assert contention.losses == 0

    hold = await clients[0].lock("x").acquire()
    waiter = await enqueue(clients[0], clients[1].lock("x"))
    moving = asyncio.create_task(asyncio.to_thread(move_slot, site, slot, site.servers[0], 1.2))
    while not moving.done():  # for longer than the holder's lease
        assert [entry.fence for entry in (await clients[1].inspect("x")).holders] == [hold.fence]
        await asyncio.sleep(0.1)
    assert await hold.release() and await (await soon(waiter)).release()


@pytest.mark.parametrize("how", ["kill", "failover"])
async def test_a_shard_fails_over(own, open_client, how):
    site = await own("cluster", replicas=1)
    clients = [open_client(site.url), open_client(site.url)]
    hold = await clients[0].lock_all(map(str, range(20))).acquire()
    async with Contention(clients, names="abcdef") as contention:
        if how == "kill":
            site.servers[0].kill()
        else:
            site.servers[3].admin.execute_command("CLUSTER", "FAILOVER")
        await eventually(lambda: site.servers[3].admin.role()[0] == "master", 20)
        await contention.goes_on()
        assert not any([await clients[1].lock(str(name)).try_acquire() for name in range(20)])
        if how == "failover":  # or after a failback, their rolls would name clients that have no reason to answer
            await eventually(lambda: not site.servers[0].admin.pubsub_shardchannels("*@*"))
    assert await hold.release() and contention.losses == 0
    with contextlib.suppress(redis.ConnectionError):
        assert site.servers[0].admin.role()[0] == "slave"


async def test_a_client_answers_the_roll_of_a_slot_where_it_has_no_tickets_though_it_missed_the_call(own, open_client):
    site = await own("cluster")
    with Relay(site) as relay:
        client, rival = open_client(relay.url), open_client(site.url)
        kept = await client.lock("another").acquire()
        async with client.lock("x"):
            [(node, key)] = [(server, key) for server in site.servers for key in server.admin.keys("*}:x")]
        relay.go_dark()
        node.admin.delete(key.removesuffix(":x"))
        assert await rival.lock("x").try_acquire() is None
        relay.restore(deliver=False)
        relay.reset()
        assert await (await rival.lock("x").acquire(timeout=3)).release() and await kept.release()


async def test_a_client_stops_dialling_a_dead_node_where_it_has_no_tickets(own, open_client, monkeypatch):
    monkeypatch.setattr(timing, "ROLL_CALL", 0.2)
    site = await own("cluster")
    client = open_client(site.url)
    holds = {name: await client.lock(name).acquire() for name in map(str, range(20))}
    there = {key.rpartition(":")[2] for key in site.servers[0].admin.keys("*}:*")}
    assert all([await holds[name].release() for name in there])
    [session] = client._sessions.by_loop.values()
    link = session.backend.lane(there.pop()).node.link
    site.servers[0].kill()
    await eventually(lambda: link._timer is not None)
    await eventually(lambda: link._timer is None)


async def test_a_connection_that_ends_while_the_sentinels_are_asked_is_dialled_again(own, open_client, monkeypatch):
    site, ended = await own("sentinel"), []

    async def vouch(node, wire):
        if not ended:
            ended.append(site.servers[0].admin.client_kill_filter(_type="normal", skipme=True))
            await eventually(lambda: wire.error)

    monkeypatch.setattr(SentinelNode, "vouch", vouch)
    assert await is_free(open_client(site.url)) and ended


async def test_a_cluster_confirms_a_pushed_grant_which_may_come_from_a_deposed_primary(own, open_client):
    """One that thaws can run a script before it learns of its demotion, and the bus carries that script's news."""
    site = await own("cluster")
    client, rival = open_client(site.url), open_client(site.url)
    hold = await client.lock("x").acquire()
    waiter = await enqueue(client, rival.lock("x"))
    [(node, key)] = [(server, key) for server in site.servers for key in server.admin.keys("*}:x")]
    [(member, fence)] = node.admin.zrange(key, -1, -1, withscores=True)
    number, _, owner, _ = member[1:].split(":", 3)
    deadline = node.admin.zscore(key, f"d{member[1:]}")
    await asyncio.sleep(0.002)  # deadlines are in ms
    next(each for each in site.servers if each is not node).admin.publish(f"{key[:-1]}{owner}", f"{number} {fence:.0f}")
    await eventually(lambda: waiter.done() or node.admin.zscore(key, f"d{member[1:]}") > deadline)
    assert not waiter.done() and await hold.release() and await (await soon(waiter)).release()


async def test_a_release_that_follows_its_key_to_another_node_outlasts_that_connection(own, open_client):
    site = await own("cluster")
    client = open_client(site.url)
    assert all([await is_free(client, str(number)) for number in range(20)])  # so that it is connected to every node
    hold = await client.lock("x").acquire()
    [(source, key)] = [(server, key) for server in site.servers for key in server.admin.keys("*}:x")]
    target, slot = next(server for server in site.servers if server is not source), key_slot(key.encode())
    source_id, target_id = (each.admin.execute_command("CLUSTER", "MYID") for each in (source, target))
    target.admin.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.admin.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.admin.migrate(HOST, target.port, [key], 0, 5000)
    target.admin.client_pause(60_000, all=False)
    releasing = asyncio.create_task(hold.release())
    await eventually(lambda: target.admin.info("clients")["blocked_clients"])
    target.admin.client_kill_filter(user="default", skipme=True)
    target.admin.client_unpause()
    assert await releasing

    def members():
        return target.admin.pipeline(transaction=False).execute_command("ASKING").zrange(key, 0, -1).execute()[1]

    await eventually(lambda: members() == ["moving"])
