"""One Redis primary: restarts, eviction, replicas, permissions and transports."""

import asyncio
import re
import time

import pytest
import redis.asyncio

import aiolocks
from aiolocks import timing
from aiolocks.backends import Word
from aiolocks.backends.redis.connection import Resp

from ..helpers import Contention, Holder, emptied, enqueue, eventually, is_free, soon
from ..lab.install import CONDA, ROOT, newer_redis
from ..lab.relay import Relay
from ..lab.servers import HOST, Redis, free_port
from ..lab.sites import Site

BINARIES = ["redis-server", *filter(None, map(newer_redis, CONDA))]
every_version = pytest.mark.parametrize("binary", BINARIES, ids=lambda path: path.split("/")[-3:][0])
BLIND = "user default on nopass ~* &* +@all -info -config"


async def test_fences_rise_though_the_clock_is_behind_them(own, open_client, namespace):
    server = await own(Redis())
    server.admin.hset(f"{namespace}:{{0}}", "fence", ahead := time.time_ns() // 1000 + 10**10)
    async with open_client(server.url).lock("x") as hold:
        assert hold.fence > ahead


@pytest.mark.parametrize("how", ["release", "cancel"])
async def test_a_flushed_script_cache_costs_nothing(own, open_client, how):
    server = await own(Redis())
    holder = await Holder.of(open_client(server.url).lock("x"))
    client = open_client(server.url)
    waiter = await enqueue(client, client.lock("x"))
    server.admin.script_flush()
    await holder.hold.release() if how == "release" else holder.task.cancel()
    assert await (await soon(waiter)).release()
    holder.task.cancel()
    server.admin.script_flush()
    assert not await client.lock("x").is_locked()


async def test_idle_names_leave_one_key(own, open_client, namespace):
    server = await own(Redis())
    client = open_client(server.url)
    async with Contention([client, open_client(server.url)], names="xy"):
        pass
    await emptied(client)
    assert await client.names() == [] and server.admin.keys() == [f"{namespace}:{{0}}"]
    assert not {"cmdstat_wait"} & set(server.admin.info("commandstats"))
    assert server.admin.info("commandstats")["cmdstat_keys"]["calls"] == 1


@every_version
async def test_locks_work_when_memory_is_full(own, open_client, binary):
    server = await own(Redis(binary=binary))
    async with Contention([open_client(server.url), open_client(server.url)]):
        server.admin.config_set("maxmemory", 1)
        with pytest.raises(redis.ResponseError):
            server.admin.set("a", "b")


async def acknowledged(primary):
    """A write before its replica has joined has no offset, and WAIT would count one that looks to be loading."""
    await eventually(primary.replicas, 10)
    await eventually(lambda: primary.admin.set("a", 1) and primary.admin.wait(1, 100), 10)


@pytest.mark.parametrize("user,binary", [("default", BINARIES[0]), *(("blind", each) for each in BINARIES[2:])])
async def test_a_grant_waits_for_the_replica(own, open_client, user, binary):
    primary = await own(Redis("user blind on >p ~* &* +@all -info", binary=binary))
    replica = await own(Redis(f"replicaof {HOST} {primary.port}", binary=binary))
    await acknowledged(primary)
    client = open_client(primary.url.replace("//", "//blind:p@" if user == "blind" else "//"))
    async with client.lock("x"):
        assert replica.admin.keys("*:x")
    replica.pause()
    with pytest.raises(aiolocks.BackendUnavailable, match="replica"):
        await client.lock("x").acquire(timeout=2.5)
    replica.resume()
    assert await is_free(client)
    with pytest.raises(aiolocks.BackendUnavailable, match="read-only replica"):
        await open_client(replica.url).lock("x").acquire()
    replica.kill()
    assert await is_free(client)


@pytest.mark.parametrize("stalls", ["primary", "replica"])
async def test_a_stall_is_over_as_soon_as_the_old_connection_answers(own, open_client, monkeypatch, stalls):
    """On a slow link, a new one's handshake may take what is left of a short lease. Here it takes for ever."""
    site, dialled = await own("sentinel"), []
    monkeypatch.setattr(Resp, "kept_for", 10 * Resp.kept_for)  # as for a lease of a tenth the length
    primary, replica = site.servers
    await acknowledged(primary)
    async with await asyncio.start_server(lambda _, writer: dialled.append(writer), HOST) as silent:
        with Relay(site) as relay:
            client = open_client(relay.url)
            assert await is_free(client)
            relay.lead_to(primary.port, silent.sockets[0].getsockname()[1])
            (stalled := primary if stalls == "primary" else replica).pause()
            taking = asyncio.create_task(client.lock("x").acquire())
            await eventually(lambda: dialled)
            assert not taking.done()
            stalled.resume()
            assert await (await soon(taking)).release()
            await client.aclose()
        for writer in dialled:
            writer.close()


async def test_a_replica_that_joins_later_is_waited_for(own, open_client):
    primary = await own(Redis())
    client = open_client(primary.url)
    assert await is_free(client)
    replica = await own(Redis(f"replicaof {HOST} {primary.port}"))
    await acknowledged(primary)
    replica.pause()
    await asyncio.sleep(0.05)
    with pytest.raises(aiolocks.BackendUnavailable):
        await client.lock("x").acquire(timeout=0.5)


def documented_rule():
    return re.search(r"ACL SETUSER locks (.*?)```", (ROOT / "docs/deployments.md").read_text(), re.S)[1].split()


@every_version
async def test_the_documented_acl_rule_works_and_what_it_lacks_is_named(own, open_client, binary):
    server, rule = await own(Redis(binary=binary)), documented_rule()
    if server.admin.info()["redis_version"] < "7":
        rule = [each for each in rule if each not in ("+ssubscribe", "+sunsubscribe", "+spublish")]
        rule += "+zrangebyscore", "+zrevrangebyscore"
    server.admin.execute_command("ACL", "SETUSER", "locks", *rule)
    url = server.url.replace("//", "//locks:secret@")
    clients = [open_client(url, namespace="aiolocks") for _ in range(2)]
    async with Contention(clients), clients[0].lock("z"):
        assert "z" in await clients[1].names()
    assert server.admin.acl_log() == []
    for change, named in [
        ("-zadd", "ZADD"),
        ("resetchannels", "SUBSCRIBE"),
        ("resetkeys", "keys ~aiolocks"),
        ("-evalsha", "evalsha"),
    ]:
        server.admin.execute_command("ACL", "SETUSER", "locks", "reset", *rule, change)
        with pytest.raises(aiolocks.BackendError, match=named):
            await open_client(url, namespace="aiolocks").__aenter__()


async def test_a_wrong_password_is_named_and_never_shown(own, open_client):
    server = await own(Redis(password="p@ss/word"))
    assert await is_free(open_client(server.url.replace("//", "//:p%40ss%2Fword@") + "/3"))
    for credentials in ("", ":hunter2@", "nobody:hunter2@"):
        client = open_client(server.url.replace("//", f"//{credentials}"))
        with pytest.raises(aiolocks.BackendError, match="password") as caught:
            await soon(client.lock("x").acquire())
        assert type(caught.value) is aiolocks.BackendError and "hunter2" not in f"{caught.value!r} {client!r}"


async def test_tls_and_unix_sockets(own, open_client, certificates, tmp_path):
    (authority, pem), port = certificates, free_port()
    tls = [f"tls-port {port}", f"tls-cert-file {pem}", f"tls-key-file {pem}", f"tls-ca-cert-file {authority}"]
    server = await own(Redis(*tls, "unixsocket redis.sock"))
    query = f"ssl_ca_certs={authority}&ssl_certfile={pem}&ssl_keyfile={pem}"
    targets = [
        f"rediss://{HOST}:{port}?{query}",
        f"unix://{server.folder}/redis.sock",
        f"redlock://{HOST}:{port}?ssl=true&{query}",
    ]
    async with Contention([open_client(target) for target in targets[:2]]):
        assert all([await is_free(open_client(target), "y") for target in targets])
        server.admin.client_kill_filter(skipme=True, user="default")
    with pytest.raises(aiolocks.BackendError, match="TLS.*certificate"):
        await open_client(f"rediss://{HOST}:{port}").names()


async def test_a_users_client_lends_its_settings_and_stays_open(own, open_client):
    server = await own(Redis(password="secret"))
    options = {"db": 2, "decode_responses": True, "protocol": 2, "socket_timeout": 0.001, "client_name": "shop"}
    async with redis.asyncio.Redis(host=HOST, port=server.port, password="secret", **options) as theirs:
        client = open_client(theirs)
        async with client.lock("x"):
            assert [each["db"] for each in server.admin.client_list() if each["name"] == "shop"] == ["2"]
        await client.aclose()
        theirs.connection_pool.connection_kwargs["socket_timeout"] = 5
        assert await theirs.ping()


async def test_redlock_survives_two_of_five_and_says_when_three_are_gone(own, open_client):
    site = await own("redlock")
    clients = [open_client(site.url, lease=2), open_client([server.url for server in site.servers], lease=2)]
    hold = await clients[0].lock("kept").acquire()
    async with Contention(clients) as contention:
        for first, second in [(0, 1), (3, 4)]:  # the two majorities share one server
            site.servers[first].pause()
            site.servers[second].kill()
            await contention.goes_on(3)
            assert await soon(open_client(site.url).lock("kept").try_acquire(), 1) is None
            site.servers[first].resume()
            await asyncio.to_thread(site.servers[second].start)
            await asyncio.sleep(3)
    assert await hold.release() and contention.losses == 0
    for server in site.servers[:3]:
        server.kill()
    for client in (clients[0], open_client(site.url)):
        with pytest.raises(aiolocks.BackendUnavailable):
            await soon(client.lock("x").acquire(), 4)
    await eventually(lambda: not any(server.admin.keys("*:x") for server in site.servers[3:]))


async def test_redlock_fences_rise_whichever_majority_answers(own, open_client, namespace):
    site = await own("redlock")
    site.servers[0].admin.hset(f"{namespace}:{{0}}", "fence", ahead := time.time_ns() // 1000 + 10**10)
    fences = [ahead]
    for absent in [(3, 4), (0, 1), (2, 3), (0, 4)]:
        ports = [free_port() if index in absent else port for index, port in enumerate(site.ports)]
        async with open_client([f"redis://{HOST}:{port}" for port in ports]).lock("x") as hold:
            assert hold.fence > fences[-1]
            fences.append(hold.fence)


async def test_redlock_does_not_wait_for_slow_servers(own, open_client):
    site = await own("redlock")
    with Relay(Site("redlock", site.url, site.ports[:2])) as relay:
        relay.lag = 5
        async with asyncio.timeout(4), Contention([open_client(relay.url), open_client(relay.url)]):
            pass


@pytest.mark.on("redlock")
async def test_a_redlock_try_that_is_sent_again_while_its_votes_are_out_is_answered(connect, relay):
    client, rival = await connect(), await connect(relay)
    await rival.ping()
    async with client.lock("x"):
        relay.lag, [session] = 0.1, rival._sessions.by_loop.values()
        attempt = asyncio.create_task(rival.lock("x").try_acquire())
        [ballot] = await eventually(session.backend._ballots.values)
        ballot._answer(Word.DEFERRED)  # as when most servers first need a look at their records
        assert await attempt is None


async def test_a_redlock_try_takes_the_votes_that_it_missed(own, open_client, monkeypatch):
    site = await own("redlock")
    for pause in ("STRAGGLE", "LONGEST_STRAGGLE"):  # it needs all three free servers, however slow
        monkeypatch.setattr(timing, pause, 60)
    async with open_client([server.url for server in site.servers[:2]]).lock("x"):
        hold = await open_client(site.url, lease=2).lock("x").try_acquire()
    assert hold
    await eventually(lambda: all(server.admin.keys("*:x") for server in site.servers))
    assert await hold.release()


async def test_redlock_releases_that_a_dead_server_cannot_answer_hold_up_nothing(own, open_client):
    site = await own("redlock")
    client = open_client(site.url)
    kept, hold = await client.lock("x").acquire(), await client.lock_all(map(str, range(1000))).acquire()
    await eventually(lambda: all(server.admin.dbsize() > 1001 for server in site.servers))
    site.servers[0].kill()
    for server in site.servers[1:3]:  # so that the live servers split evenly on whether each ticket was there
        server.admin.delete(*server.admin.keys("*}:[0-9]*"))
    await hold.release()
    assert await kept.release() and await is_free(open_client(site.url)) and await is_free(client, "y")


async def test_a_batch_weighs_the_holders_of_several_permits_once(own, open_client):
    server = await own(Redis())
    client = open_client(server.url)
    locks = [client.semaphore(name, 1000, permits=3) for name in "xy"]
    holds = await asyncio.gather(*(lock.acquire() for lock in locks))
    server.admin.config_resetstat()
    holds += await asyncio.gather(*(lock.acquire() for lock in locks * 300))
    await asyncio.gather(*(hold.release() for hold in holds))
    assert server.admin.info("commandstats")["cmdstat_zcount"]["calls"] < 300  # each weighing makes two
    holds = await asyncio.gather(*(locks[0].acquire() for _ in range(300)))
    server.admin.config_resetstat()
    assert await open_client(server.url).force_release("x", at_once=True) == len(holds)
    assert server.admin.info("commandstats")["cmdstat_zcount"]["calls"] < 300


async def test_a_batch_of_stays_tells_each_waiter_once(own, open_client):
    server = await own(Redis())
    lock, rival = open_client(server.url).rwlock("x", min_hold=10).read, open_client(server.url)
    holds = await asyncio.gather(*(lock.acquire() for _ in range(20)))
    waiter = await enqueue(rival, rival.lock("x"))
    server.admin.config_resetstat()
    await asyncio.gather(*(hold.release() for hold in holds))
    assert server.admin.info("commandstats")["cmdstat_spublish"]["calls"] == 1
    waiter.cancel()
