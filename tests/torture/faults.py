"""Each fault does its harm, and returns once it is mended."""

import signal
import time

from redis.crc import key_slot

from ..lab import sites
from ..lab.servers import wait_until


def kill(rng, client):
    client.kill()
    client.start()


def stop(rng, client):
    client.process.send_signal(signal.SIGSTOP)
    time.sleep(rng.uniform(0.1, 1.5) * client.lease)
    client.process.send_signal(signal.SIGCONT)


def block_loop(rng, client):
    client.process.send_signal(signal.SIGUSR1)
    time.sleep(1.5 * client.lease)


def step_clock(rng, client):
    client.process.send_signal(signal.SIGUSR2)
    time.sleep(0.1)


def go_dark(rng, client):
    client.relay.go_dark()
    time.sleep(rng.uniform(0.1, 1.5) * client.lease)
    client.relay.restore(deliver=rng.random() < 0.5)


def reset(rng, client):
    time.sleep(rng.uniform(0, 0.2))
    client.relay.reset()


def lag(rng, client):
    client.relay.lag = rng.uniform(0.005, 0.2)
    time.sleep(client.lease / 2)
    client.relay.lag = 0


def lose_reply(rng, client):
    client.relay.lose_next_reply()
    time.sleep(0.2)


OF_PROCESSES = [kill, stop, block_loop, step_clock]
OF_LINKS = [go_dark, reset, lag, lose_reply]


def restart_server(rng, site):
    """Redis comes back empty."""
    server = rng.choice(site.servers)
    server.kill()
    time.sleep(rng.uniform(0, 0.5))
    server.start()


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
    wait_until(lambda: primary.replicas() and replica.admin.role()[3:4] == ["connected"], "replication")


def _promoted(replica):
    wait_until(lambda: replica.admin.role()[0] == "master", "a promotion")


def kill_primary(rng, site):
    primary, replica = _pair(rng, site)
    primary.kill()
    _promoted(replica)
    if site.sentinels:
        wait_until(lambda: sites.primary_of(site) is replica, "the sentinels")
    primary.start()
    _follows(replica, primary)


def fail_over(rng, site):
    primary, replica = _pair(rng, site)
    sites.sentinel_failover(site) if site.sentinels else replica.admin.execute_command("CLUSTER", "FAILOVER")
    _promoted(replica)
    _follows(replica, primary)


def move_slots(rng, site):
    primaries = [server for server in site.servers if server.admin.role()[0] == "master"]
    keys = [key for server in primaries for key in server.admin.scan_iter()]
    for key in rng.sample(keys, min(3, len(keys))):
        sites.move_slot(site, key_slot(key.encode()), rng.choice(primaries), 0.02)


OF_SERVERS = {
    "sqlite": [],
    "redis": [restart_server, stop_server],
    "redis8": [restart_server, stop_server],
    "valkey": [restart_server, stop_server],
    "sentinel": [kill_primary, fail_over, stop_server],
    "cluster": [kill_primary, fail_over, move_slots, stop_server],
    "redlock": [restart_server, stop_server],
    "zookeeper": [restart_server, stop_server],
    "ensemble": [restart_server, stop_server],
    "postgres": [restart_server],
    "pgbouncer": [restart_server],
}
