"""Whole deployments, by name."""

import contextlib
import tempfile
import time
from dataclasses import dataclass, field

from .install import newer_redis
from .servers import HOST, MariaDb, MySql, PgBouncer, Postgres, Redis, Sentinel, ZooKeeper, free_port, wait_until

SERVICE = "locks"


@dataclass
class Site:
    name: str
    url: str
    ports: list = field(default_factory=list)  # all that a client may connect to
    servers: list = field(default_factory=list)
    sentinels: list = field(default_factory=list)


def _hosts(servers):
    return ",".join(f"{HOST}:{server.port}" for server in servers)


def _start(stack, servers):
    for server in servers:
        stack.callback(server.close)
        server.launch()
    for server in servers:
        server.wait()
    return servers


def _past_restart_grace(servers, seconds=2):
    for server in servers:
        wait_until(lambda server=server: server.admin.info("server")["uptime_in_seconds"] >= seconds, "uptime")


def _single(stack, server):
    return server.url, _start(stack, [server])


def _redis(stack, binary="redis-server"):
    url, servers = _single(stack, Redis(binary=binary))
    _past_restart_grace(servers)
    return url, servers


def _redlock(stack):
    servers = _start(stack, [Redis() for _ in range(5)])
    _past_restart_grace(servers)
    return f"redlock://{_hosts(servers)}", servers


def _sentinel(stack, replicas=1, password=None):
    primary = Redis(password=password)
    followers = [Redis(f"replicaof {HOST} {primary.port}", password=password) for _ in range(replicas)]
    servers = _start(stack, [primary, *followers])
    wait_until(lambda: primary.replicas() == replicas, "the replicas")
    settings = [
        f"sentinel monitor {SERVICE} {HOST} {primary.port} 2",
        f"sentinel down-after-milliseconds {SERVICE} 1000",
        f"sentinel failover-timeout {SERVICE} 2500",
        *([f"sentinel auth-pass {SERVICE} {password}"] if password else []),
    ]
    sentinels = _start(stack, [Sentinel(*settings) for _ in range(3)])
    for sentinel in sentinels:
        wait_until(lambda each=sentinel: each.admin.sentinel_master(SERVICE)["num-other-sentinels"] == 2, "sentinels")
    _past_restart_grace(servers)
    return f"redis+sentinel://{f':{password}@' if password else ''}{_hosts(sentinels)}/{SERVICE}", servers, sentinels


def _cluster(stack, replicas=0, binary="redis-server"):
    buses = [free_port() for _ in range(3 + 3 * replicas)]
    settings = ["cluster-enabled yes", "cluster-node-timeout 1500", "cluster-replica-validity-factor 0"]
    servers = _start(stack, [Redis(*settings, f"cluster-port {bus}", binary=binary) for bus in buses])
    for index, server in enumerate(servers):
        if index < 3:
            server.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", index * 5462, min(index * 5462 + 5461, 16383))
        server.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for server in servers[1:]:
        server.admin.execute_command("CLUSTER", "MEET", HOST, servers[0].port, buses[0])
    for index, server in enumerate(servers[3:]):
        primary = servers[index % 3].admin.execute_command("CLUSTER", "MYID")
        wait_until(lambda each=server, of=primary: each.admin.execute_command("CLUSTER", "REPLICATE", of), "meeting")
    for server in servers:
        wait_until(lambda each=server: cluster_is_whole(each, len(servers)), "the cluster")
    for server in servers[:3]:
        wait_until(lambda each=server: each.replicas() == replicas, "the replicas")
    _past_restart_grace(servers, 4)
    return f"redis+cluster://{_hosts(servers[:3])}", servers


def cluster_is_whole(server, size):
    slots = server.admin.execute_command("CLUSTER", "SLOTS")
    known = {member[1] for _, _, *members in slots for member in members}
    shards = server.admin.execute_command("CLUSTER", "NODES").count("slave") + len({shard[2][1] for shard in slots})
    return "cluster_state:ok" in server.admin.execute_command("CLUSTER", "INFO") and max(len(known), shards) == size


def _ensemble(stack, sync_limit=8, init_limit=40):
    members = [f"server.{number}={HOST}:{free_port()}:{free_port()}" for number in (1, 2, 3)]
    servers = [ZooKeeper(f"initLimit={init_limit}", f"syncLimit={sync_limit}", *members) for _ in members]
    for number, server in enumerate(servers, 1):
        server.main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
        (server.folder / "data" / "myid").write_text(str(number))
    return f"zookeeper://{_hosts(servers)}", _start(stack, servers)


def _zookeeper(stack, tuned=False):
    server = ZooKeeper()
    if tuned:
        server.java_options.remove("-XX:TieredStopAtLevel=1")
    return _single(stack, server)


def _pgbouncer(stack):
    [postgres] = _start(stack, [Postgres()])
    url, servers = _single(stack, PgBouncer(postgres))
    return url, [*servers, postgres]


SITES = {
    "memory": lambda stack: (f"memory://{time.monotonic_ns()}", []),
    "sqlite": lambda stack: (f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/locks.db", []),
    "redis": _redis,
    "redis6": lambda stack: _redis(stack, newer_redis("redis6")),
    "redis8": lambda stack: _redis(stack, newer_redis("redis8")),
    "valkey": lambda stack: _redis(stack, newer_redis("valkey")),
    "sentinel": _sentinel,
    "cluster": _cluster,
    "redlock": _redlock,
    "zookeeper": _zookeeper,
    "ensemble": _ensemble,
    "postgres": lambda stack: _single(stack, Postgres()),
    "pgbouncer": _pgbouncer,
    "mariadb": lambda stack: _single(stack, MariaDb()),
    "mysql": lambda stack: _single(stack, MySql()),
}


@contextlib.contextmanager
def running(name, **options):
    with contextlib.ExitStack() as stack:
        url, servers, *more = SITES[name](stack, **options)
        sentinels = more[0] if more else []
        yield Site(name, url, [server.port for server in servers + sentinels], servers, sentinels)


def primary_of(site):
    _, port = site.sentinels[0].admin.sentinel_get_master_addr_by_name(SERVICE, return_responses=True)
    return next(server for server in site.servers if server.port == port)


def sentinel_failover(site):
    wait_until(lambda: site.sentinels[0].admin.execute_command("SENTINEL", "FAILOVER", SERVICE), "a good replica")


def move_slot(site, slot, target, pause=0.0):
    """Reshard one slot as redis-cli does, but a key at a time, with a pause before each step."""
    shards = target.admin.execute_command("CLUSTER", "SLOTS")
    port = next(primary[1] for low, high, primary, *_ in shards if low <= slot <= high)
    source = next(server for server in site.servers if server.port == port)
    if source is target:
        return
    source_id, target_id = (each.admin.execute_command("CLUSTER", "MYID") for each in (source, target))
    target.admin.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.admin.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    while True:
        time.sleep(pause)
        if not (keys := source.admin.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1)):
            break
        source.admin.migrate(HOST, target.port, keys, 0, 5000)
    for server in dict.fromkeys([target, source, *site.servers]):
        if server.admin.role()[0] == "master":
            server.admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
