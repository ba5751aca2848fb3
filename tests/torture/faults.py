"""Each fault does its harm, and returns once it is mended.

One that is an outage for only parts of that time returns those parts, as (began, ended).
"""

import asyncio
import signal
import time

import asyncpg
from redis.crc import key_slot

from ..lab import sites
from ..lab.servers import wait_until
from .checker import LEASE

DISCOVERY = 3  # seconds for a promotion to become known; Sentinel takes over ten to demote the old primary


def kill(rng, client):
    client.kill()
    client.start()


def _stop(client, seconds):
    client.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    client.process.send_signal(signal.SIGCONT)


def stop(rng, client):
    _stop(client, rng.uniform(0.05, 1) * LEASE)


def freeze(rng, client):
    """A stop that is sure to outlast the client's tickets."""
    _stop(client, rng.uniform(1.2, 1.8) * LEASE)


def block_loop(rng, client):
    client.process.send_signal(signal.SIGUSR1)
    time.sleep(1.5 * LEASE)


def step_clock(rng, client):
    client.process.send_signal(signal.SIGUSR2)
    time.sleep(0.1)


def go_dark(rng, client):
    """For a blip that must cost nothing, a time that may cost a hold, or one long enough for a rival to enter."""
    client.relay.go_dark()
    time.sleep(rng.uniform(*rng.choice([(0.05, 0.25), (0.3, 1), (1.2, 1.8)])) * LEASE)
    client.relay.restore(deliver=rng.random() < 0.5)


def reset(rng, client):
    client.relay.reset()


def _delay(client, seconds):
    client.relay.lag = seconds
    time.sleep(LEASE / 2)
    client.relay.lag = 0
    time.sleep(seconds)  # for what is still on its way


def lag(rng, client):
    _delay(client, rng.uniform(0.005, 0.04) * LEASE)


def crawl(rng, client):
    """So slow that a few round trips take a third of the lease, which makes it an outage."""
    _delay(client, rng.uniform(0.06, 0.2) * LEASE)


def lose_reply(rng, client):
    client.relay.lose_next_reply()
    time.sleep(0.2)


OF_PROCESSES = [kill, stop, freeze, block_loop, step_clock]
OF_LINKS = [go_dark, reset, lag, crawl, lose_reply]


def restart_server(rng, site):
    """A crash, of a server that keeps on disk what it has acknowledged."""
    server = rng.choice(site.servers)
    server.kill()
    time.sleep(rng.uniform(0, 0.5))
    server.start()


def restart_empty(rng, site):
    """The same crash, of a Redis that keeps nothing."""
    restart_server(rng, site)


def restart_wiped(rng, site):
    """A crash of ZooKeeper, and the loss of its disk."""
    [server] = site.servers
    server.kill()
    server.wipe()
    server.start()


def restart_older(rng, site):
    """A crash of Redis, which comes back with a snapshot of a moment before."""
    server = rng.choice(site.servers)
    server.admin.save()
    time.sleep(rng.uniform(0, 0.5))
    began = time.monotonic()
    server.kill()
    server.start()
    (server.folder / "dump.rdb").unlink()
    return [(began, time.monotonic())]


def flush(rng, site):
    for server in [server for server in site.servers if server.admin.role()[0] == "master"]:
        server.admin.flushall()


def delete_keys(rng, site):
    """As eviction does, or a loop over SCAN."""
    [server] = site.servers
    keys = server.admin.keys("*}:*")
    for key in rng.sample(keys, len(keys)):
        server.admin.delete(key)


def truncate(rng, site):
    async def truncate():
        connection = await asyncpg.connect(site.servers[-1].url)
        await connection.execute("TRUNCATE aiolocks_tickets")
        await connection.close()

    asyncio.run(truncate())


def truncate_mysql(rng, site):
    site.servers[0].sql(*(f"TRUNCATE locks.aiolocks_{table}" for table in rng.sample(["tickets", "lives"], 2)))


def restore_postgres(rng, site):
    """Of a moment before, into the running server. It may lose a deadlock with a client, and then changes nothing."""
    server = site.servers[-1]
    server.run("pg_dump", "-d", server.url, "--clean", "-f", "dump.sql")
    time.sleep(rng.uniform(0, 0.5))
    began = time.monotonic()
    server.run("psql", "-d", server.url, "--single-transaction", "-f", "dump.sql")
    return [(began, time.monotonic())]


def restore_dump(rng, site):
    """Of a moment before, into the running server. A client may make a table or a row first, which is an error."""
    [server] = site.servers
    dump = server.client("mysqldump", "--single-transaction", "locks")
    time.sleep(rng.uniform(0, 0.5))
    began = time.monotonic()
    server.client("mysql", "--force", "locks", script=dump)
    return [(began, time.monotonic())]


def restart_saved(rng, site):
    """Redis saves as it goes down, and comes back with its tickets."""
    server = rng.choice(site.servers)
    server.admin.shutdown(save=True)
    server.process.wait()
    time.sleep(rng.uniform(0, 0.5))
    server.start()
    (server.folder / "dump.rdb").unlink()  # or the next crash would bring these tickets back


def stop_server(rng, site):
    servers = rng.sample(site.servers, 2 if site.name == "redlock" else 1)
    for server in servers:
        server.pause()
    time.sleep(rng.uniform(0.1, 0.8))
    for server in servers:
        server.resume()


def _pair(rng, site):
    """A primary and its replica."""
    replica = rng.choice([server for server in site.servers if server.admin.role()[0] == "slave"])
    return next(server for server in site.servers if server.port == replica.admin.role()[2]), replica


def _follows(primary, replica):
    """Wait until the replica is back in step, and return the time in which writes may have waited for it."""
    wait_until(lambda: replica.admin.role()[0] == "slave", "a demotion")
    began = time.monotonic()
    wait_until(lambda: primary.replicas() and replica.admin.role()[3:4] == ["connected"], "replication")
    # Redis calls a replica online up to a second before it starts to send it writes.
    offset = primary.admin.role()[1]
    wait_until(lambda: replica.admin.role()[4] > offset, "the stream of writes")
    return began, time.monotonic()


def _promoted(site, replica):
    """Wait for the promotion, and return the moment by which clients should have found the new primary."""
    wait_until(lambda: replica.admin.role()[0] == "master", "a promotion")
    if site.sentinels:
        wait_until(lambda: sites.primary_of(site) is replica, "the sentinels")
    return time.monotonic() + DISCOVERY


def kill_primary(rng, site):
    began, (primary, replica) = time.monotonic(), _pair(rng, site)
    primary.kill()
    found = _promoted(site, replica)
    primary.start()
    return [(began, found), _follows(replica, primary)]


def fail_over(rng, site):
    began, (primary, replica) = time.monotonic(), _pair(rng, site)
    sites.sentinel_failover(site) if site.sentinels else replica.admin.execute_command("CLUSTER", "FAILOVER")
    return [(began, _promoted(site, replica)), _follows(replica, primary)]


def move_slots(rng, site):
    primaries = [server for server in site.servers if server.admin.role()[0] == "master"]
    keys = [key for server in primaries for key in server.admin.scan_iter()]
    for key in rng.sample(keys, min(3, len(keys))):
        sites.move_slot(site, key_slot(key.encode()), rng.choice(primaries), 0.02)


RESTARTS = [restart_saved, restart_empty, restart_older]
OF_SERVERS = {
    "sqlite": [],
    **{name: [*RESTARTS, flush, delete_keys, stop_server] for name in ("redis", "redis6", "redis8", "valkey")},
    "sentinel": [kill_primary, fail_over, flush, stop_server],
    "cluster": [kill_primary, fail_over, move_slots, flush, stop_server],
    "redlock": [*RESTARTS, flush, stop_server],
    "zookeeper": [restart_server, restart_wiped, stop_server],
    "ensemble": [restart_server, stop_server],
    **{name: [restart_server, truncate, restore_postgres] for name in ("postgres", "pgbouncer")},
    **{name: [restart_server, truncate_mysql, restore_dump, stop_server] for name in ("mariadb", "mysql")},
}

# These count towards the excuse for a loss, for as long as they last. A stopped or blocked client records its own
# stall. No other fault may cost a hold.
OUTAGES = {
    go_dark, crawl, restart_server, restart_wiped, *RESTARTS, restore_dump, restore_postgres, stop_server,
    kill_primary, fail_over,
}  # fmt: skip

# A server that is emptied while it runs lists the holders by their connections. Nobody can know of one that has
# none at that moment, so these are not combined.
EMPTYING = {flush, truncate, truncate_mysql, restore_dump, restore_postgres}
DISCONNECTING = {go_dark, reset, crawl, lose_reply}
