import asyncio
import subprocess

import pytest
from kazoo.exceptions import NoAuthError

import aiolocks

from ..helpers import Contention, Holder, emptied, enqueue, eventually, is_free, queued, soon
from ..lab.install import ROOT, classpath
from ..lab.relay import Relay
from ..lab.servers import HOST, ZooKeeper, free_port
from ..lab.sites import Site


@pytest.mark.heavy
async def test_holders_outlast_the_leaders_death_and_a_rolling_restart(own, open_client):
    site = await own("ensemble", init_limit=8)  # ticks, which a failed round of an election takes: here, only a blip
    clients = [open_client(site.url, lease=15) for _ in range(3)]
    holds = [await client.lock(f"kept{index}").acquire() for index, client in enumerate(clients)]
    async with Contention(clients) as contention:
        for server in sorted(site.servers, key=lambda server: "leader" not in server.say("srvr")):
            server.kill()
            await contention.goes_on()
            await asyncio.to_thread(server.start)
    assert all([await hold.release() for hold in holds]) and contention.losses == 0


@pytest.mark.on("zookeeper")
async def test_silent_hosts_do_not_stall_connecting(site, open_client):
    with Relay(Site("silent", "", [free_port(), free_port()])) as silent:
        silent.go_dark()
        url = site.url + "".join(f",{HOST}:{port}" for port in [*silent._ports.values(), free_port()])
        assert all(await soon(asyncio.gather(*(is_free(open_client(url), str(each)) for each in range(8))), 2))


async def test_nodes_have_curators_names_and_idle_paths_go(own, open_client, kazoo, namespace):
    server = await own(ZooKeeper())
    client, tree = open_client(f"{server.url}/apps/shop/", label="me", lease=2), kazoo(server)
    path = f"/apps/shop/{namespace}/a%2Fb"
    async with client.lock("a/b"):
        [child] = tree.get_children(path)
        assert len(child) == 55 and child.startswith("_c_") and child.endswith("-lock-0000000000")
        assert tree.get(f"{path}/{child}")[0] == b"me"
    await eventually(lambda: not tree.exists(path))
    holder = await Holder.of(client.lock("x"))
    await asyncio.sleep(0.3)  # by when its node is watched
    tree.delete("/apps", recursive=True)
    assert "gone" in (await soon(holder.task)).reason
    async with client.lock("x") as hold:
        assert hold.fence > holder.hold.fence


async def test_the_lease_is_what_the_server_allows(own, open_client, caplog):
    server = await own(ZooKeeper("maxSessionTimeout=1500"))
    with Relay(Site("zookeeper", server.url, [server.port])) as relay:
        holder = await Holder.of(open_client(relay.url, lease=600).lock("x"))
        await asyncio.sleep(3)
        assert not holder.hold.lost
        relay.go_dark()
        async with open_client(server.url).lock("x", timeout=3):
            assert holder.stopped is not None


async def test_digest_auth_survives_a_reconnect_and_shuts_others_out(own, open_client, kazoo, namespace):
    server = await own(ZooKeeper())
    with Relay(Site("zookeeper", server.url, [server.port])) as relay:
        client = open_client(relay.url.replace("//", "//app:s3cret@"))
        async with Contention([client], names="y"), client.lock("x"):
            relay.reset()
            tree = kazoo(server)
            with pytest.raises(NoAuthError):
                tree.delete(f"/{namespace}/x/{tree.get_children(f'/{namespace}/x')[0]}")
    with pytest.raises(aiolocks.BackendError, match="password") as caught:
        await open_client(server.url.replace("//", "//app:hunter2@")).__aenter__()
    assert "hunter2" not in str(caught.value)


async def test_tls(own, open_client, certificates):
    (authority, pem), port = certificates, free_port()
    await own(ZooKeeper(
        f"secureClientPort={port}", f"secureClientPortAddress={HOST}", f"ssl.keyStore.location={pem}",
        f"ssl.trustStore.location={authority}", "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory",
    ))  # fmt: skip
    url = f"zookeeper://{HOST}:{port}?ssl=true"
    async with Contention([open_client(f"{url}&ssl_ca_certs={authority}&ssl_certfile={pem}")]):
        pass
    with pytest.raises(aiolocks.BackendError, match="TLS.*certificate"):
        await open_client(url).names()


async def test_the_end_of_the_sequence_counter_gives_no_two_holders(own, open_client, kazoo):
    server = ZooKeeper()
    prepare = ["java", "-cp", classpath(), ROOT / "tests/java/SpentCounter.java", server.folder / "data", "/x"]
    await asyncio.to_thread(subprocess.run, prepare, check=True)
    await own(server)
    clients = [open_client(server.url, namespace="") for _ in range(3)]
    hold = await clients[0].lock("x").acquire()
    assert kazoo(server).get_children("/x")[0].endswith("-2147483645")
    second = await enqueue(clients[0], clients[1].lock("x"))
    late = [asyncio.create_task(client.lock("x").acquire()) for client in clients]
    assert await clients[2].lock("x").try_acquire() is None
    await hold.release()
    hold = await soon(second)
    while late:
        await asyncio.sleep(0.3)
        assert not any(task.done() for task in late)
        await hold.release()
        [done], late = await soon(asyncio.wait(late, return_when=asyncio.FIRST_COMPLETED))
        assert done.result().fence > hold.fence
        hold = done.result()
    await queued(clients[0], 0)
    assert await hold.release()


@pytest.mark.on("zookeeper")
async def test_many_waiters_give_up_one_by_one_before_their_nodes_have_names(connect, relay):
    relay.lag = 0.03
    client = await connect(relay)
    hold = await client.lock("x").acquire()
    relay.go_dark()
    waiters = [asyncio.create_task(client.lock(str(number)).acquire()) for number in range(1500)]
    await asyncio.sleep(0)
    for waiter in waiters:
        waiter.cancel()
        await asyncio.wait([waiter])
    relay.restore()
    assert await hold.release()
    await emptied(client, 10)


async def test_force_release_refuses_a_holder_that_cannot_be_told(own, open_client, kazoo):
    server = await own(ZooKeeper())
    client = open_client(server.url, namespace="")
    assert kazoo(server).Lock("/x").acquire()
    with pytest.raises(aiolocks.BackendError, match="another library.*at_once"):
        await client.force_release("x")
    assert await client.force_release("x", at_once=True) == 1 and await is_free(client)
