"""Redis: from a URL, a `redis.asyncio` client or a list of them to the back end that fits."""

from functools import partial
from typing import Any
from urllib.parse import urlencode

from redis.asyncio import Redis, RedisCluster, SentinelConnectionPool
from redis.asyncio.connection import Connection, parse_url
from redis.exceptions import RedisError

from ...core.protocol import Target
from ...errors import Unsupported
from .. import urls
from .backend import MakeNode, RedisBackend
from .cluster import ClusterBackend
from .connection import Endpoint
from .node import Node
from .redlock import RedlockBackend
from .sentinel import SentinelNode

_POOL_OPTIONS = ("max_connections", "timeout", "response_callbacks")


def parse(target: object, namespace: str) -> Target:
    if isinstance(target, list | tuple):
        return _redlock([_primary(member) for member in target])
    if isinstance(target, RedisCluster):
        nodes = target.nodes_manager.startup_nodes.values()
        seeds = [_endpoint(target.connection_kwargs, (node.host, int(node.port))) for node in nodes]
        return _cluster(seeds, target.nodes_manager.address_remap)
    if isinstance(target, str) and target.startswith(("redlock://", "redis+cluster://")):
        url = urls.parse(target, 6379)
        endpoints = [_endpoint(_options(url, url.path), host) for host in url.hosts]
        if url.scheme == "redlock":
            return _redlock([(str(endpoint), partial(Node, endpoint=endpoint)) for endpoint in endpoints])
        if endpoints[0].settings.db:
            raise ValueError("a Redis Cluster has only database 0")
        return _cluster(endpoints, None)
    where, make_node = _primary(target)
    return Target(f"redis://{where}", partial(RedisBackend, make_node))


def _cluster(seeds: list[Endpoint], remap: Any) -> Target:
    where = f"redis+cluster://{','.join(map(str, seeds))}"
    return Target(where, partial(ClusterBackend, seeds, remap))


def _redlock(members: list[tuple[str, MakeNode]]) -> Target:
    places = [where for where, _ in members]
    if not places or len(set(places)) < len(places):
        raise ValueError("Redlock needs a list of different servers")
    nodes = [make_node for _, make_node in members]
    return Target(f"redlock://{','.join(places)}", partial(RedlockBackend, nodes), _mutexes_only)


def _mutexes_only(name: str, kind: str) -> None:
    if kind != "mutex":
        raise Unsupported("Redlock offers mutexes only, since its servers share no queue", name=name)


def _primary(target: object) -> tuple[str, MakeNode]:
    if isinstance(target, Redis):
        pool = target.connection_pool
        endpoint = _borrow(target)
        if not isinstance(pool, SentinelConnectionPool):
            return str(endpoint), partial(Node, endpoint=endpoint)
        return _sentinel(endpoint, [_borrow(each) for each in pool.sentinel_manager.sentinels], pool.service_name)
    if not isinstance(target, str):
        kind = f"{type(target).__module__}.{type(target).__name__}"
        raise TypeError(f"target must be a URL, a redis.asyncio client or a list of them, not {kind}")
    if target.startswith("redis+sentinel://"):
        return _sentinel_url(urls.parse(target, 26379))
    url = urls.parse(target, 6379)
    if len(url.hosts) > 1:
        raise ValueError("several hosts need the scheme redis+sentinel://, redis+cluster:// or redlock://")
    if url.scheme != "unix":
        _database(url.path)
    elif not url.path:
        raise ValueError("a unix:// URL needs the socket's path")
    endpoint = _endpoint(parse_url(target))
    return str(endpoint), partial(Node, endpoint=endpoint)


def _sentinel_url(url: urls.Url) -> tuple[str, MakeNode]:
    service, _, database = url.path.removeprefix("/").partition("/")
    if not service:
        raise ValueError("a redis+sentinel:// URL needs the service's name as its path")
    own = {key: url.query.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    options = _options(url, database)
    sentinel_options = {**options, **(own if own["password"] else {}), "db": 0}
    sentinels = [_endpoint(sentinel_options, host, anonymous_first=not own["password"]) for host in url.hosts]
    return _sentinel(_endpoint(options), sentinels, service)


def _sentinel(settings: Endpoint, sentinels: list[Endpoint], service: str) -> tuple[str, MakeNode]:
    where = f"{','.join(map(str, sentinels))}/{service}"
    return where, partial(SentinelNode, settings=settings, sentinels=sentinels, service=service)


def _database(path: str) -> int:
    if not (path.strip("/") or "0").isdecimal():
        raise ValueError("the database in a Redis URL's path must be a number")
    return int(path.strip("/") or 0)


def _options(url: urls.Url, database: str) -> dict[str, Any]:
    """redis-py's reading of a URL's query, for a scheme that it does not know."""
    query = dict(url.query)
    scheme = "rediss" if urls.flag(query, "ssl") else "redis"
    options = parse_url(f"{scheme}:///{_database(database)}?{urlencode(query)}")
    return {"username": url.username, "password": url.password, **options}


def _borrow(client: Redis) -> Endpoint:
    pool = client.connection_pool
    return _endpoint({"connection_class": pool.connection_class, **pool.connection_kwargs})


def _endpoint(given: Any, address: urls.Address | None = None, anonymous_first: bool = False) -> Endpoint:
    options = {key: value for key, value in given.items() if key not in _POOL_OPTIONS}
    if address is not None:
        options["host"], options["port"] = address
    try:
        return Endpoint.of(options.pop("connection_class", Connection)(**options), anonymous_first)
    except (TypeError, RedisError) as error:
        raise ValueError(f"invalid Redis option: {error}") from None
