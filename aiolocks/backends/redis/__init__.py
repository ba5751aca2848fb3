"""Redis: from a URL, a client or pool of redis-py's, or a list of them, to the back end that fits."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import redis
from redis import asyncio as aio

from ...core.protocol import Backend, Listener, Settings, Target
from ...errors import Unsupported
from .. import urls
from . import options
from .backend import RedisBackend
from .cluster import ClusterBackend
from .endpoint import Endpoint, Password
from .node import Needs, Node
from .redlock import RedlockBackend
from .sentinel import SentinelNode

type Primary = tuple[str, Callable[[Password, Needs], Node]]

_SPELLINGS = {"valkey": "redis", "valkeys": "rediss", "redis+socket": "unix", "socket": "unix"}


def parse(target: object, namespace: str) -> Target:
    if isinstance(target, list | tuple):
        return _redlock([_primary(member) for member in target])
    if isinstance(target, redis.RedisCluster | aio.RedisCluster):
        nodes: list[Any] = list(target.nodes_manager.startup_nodes.values())
        given = options.of_cluster(target)
        seeds = [options.endpoint(given, (node.host, int(node.port))) for node in nodes]
        return _cluster(seeds, target.nodes_manager.address_remap)
    if isinstance(target, str) and target.startswith(("redlock://", "redis+cluster://")):
        url = urls.parse(target, 6379)
        endpoints = [options.endpoint(options.of_hosts(url, url.path), host) for host in url.hosts]
        return _redlock(list(map(_lone, endpoints))) if url.scheme == "redlock" else _cluster(endpoints, None)
    where, make = _primary(target)

    def open(settings: Settings, listener: Listener) -> Backend:
        return RedisBackend(partial(make, settings.password), settings, listener)

    return Target(f"redis://{where}", open, has_password=True)


def _cluster(seeds: list[Endpoint], remap: Any) -> Target:
    if not seeds:
        raise ValueError("this RedisCluster knows of no node")
    if seeds[0].options.get("db"):
        raise ValueError("a Redis Cluster has only database 0")

    def open(settings: Settings, listener: Listener) -> Backend:
        return ClusterBackend([seed.using(settings.password) for seed in seeds], remap, settings, listener)

    return Target(f"redis+cluster://{','.join(map(str, seeds))}", open, has_password=True)


def _redlock(members: list[Primary]) -> Target:
    places = [where for where, _ in members]
    if not places or len(set(places)) < len(places):
        raise ValueError("Redlock needs a list of different servers")

    def open(settings: Settings, listener: Listener) -> Backend:
        return RedlockBackend([partial(make, settings.password) for _, make in members], settings, listener)

    return Target(f"redlock://{','.join(places)}", open, _mutexes_only, has_password=True)


def _mutexes_only(name: str, kind: str) -> None:
    if kind != "mutex":
        raise Unsupported("Redlock offers mutexes only, since its servers share no queue", name=name)


def _primary(target: object) -> Primary:
    if isinstance(target, str):
        return _primary_at(target)
    pool: Any = target.connection_pool if isinstance(target, redis.Redis | aio.Redis) else target
    if pool is target and not isinstance(pool, redis.ConnectionPool | aio.ConnectionPool):
        advice = "; pass its master_for(service)" if isinstance(pool, redis.Sentinel | aio.Sentinel) else ""
        raise TypeError(f"expected the URL, client or pool of one Redis primary, not {type(pool).__name__}{advice}")
    endpoint = options.endpoint(options.of_pool(pool))
    if not isinstance(pool, redis.SentinelConnectionPool | aio.SentinelConnectionPool):
        return _lone(endpoint)
    sentinels = [options.endpoint(options.of_pool(each.connection_pool)) for each in pool.sentinel_manager.sentinels]
    return _sentinel(endpoint, sentinels, pool.service_name, pool.sentinel_manager)


def _primary_at(text: str) -> Primary:
    scheme, _, rest = text.strip().partition("://")
    scheme = _SPELLINGS.get(scheme.lower(), scheme.lower())
    if scheme == "sentinel":  # Celery's: one URL for each sentinel, and the first gives all else
        each = [urls.parse(f"sentinel://{part}", 26379) for part in re.split(r";\s*sentinel://", rest.rstrip(";"))]
        query = {key: value for url in reversed(each) for key, value in url.query.items()}
        if not (service := query.pop("master_name", "")):
            raise ValueError("a sentinel:// URL does not name its service; add ?master_name=")
        url = replace(each[0], hosts=[host for url in each for host in url.hosts], query=query)
        return _sentinel_at(url, service, url.path)
    if re.search(r";\s*[\w+]+://", rest):
        raise ValueError("servers that stand in for each other share no locks; give one URL, or a list for Redlock")
    if scheme == "redis+sentinel":
        url = urls.parse(f"{scheme}://{rest}", 26379)
        service, _, database = url.path.removeprefix("/").partition("/")
        if not service:
            raise ValueError("a redis+sentinel:// URL needs the service's name as its path")
        return _sentinel_at(url, service, database)
    if scheme not in ("redis", "rediss", "unix"):
        raise ValueError("each URL in a list for Redlock must be that of one Redis primary")
    url = urls.parse(text := f"{scheme}://{rest}", 6379)
    if len(url.hosts) > 1:
        raise ValueError("several hosts need the scheme redis+sentinel://, redis+cluster:// or redlock://")
    if scheme != "unix":
        options.database(url.path)
    elif not url.path:
        raise ValueError("a unix:// URL needs the socket's path")
    return _lone(options.endpoint(options.of_url(text, url)))


def _lone(endpoint: Endpoint) -> Primary:
    return str(endpoint), lambda password, needs: Node(needs, endpoint.using(password))


def _sentinel_at(url: urls.Url, service: str, database: str) -> Primary:
    own = {key: url.query.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    given = options.of_hosts(url, database)
    theirs = {**given, **(own if own["password"] else {}), "db": 0}
    sentinels = [options.endpoint(theirs, host, anonymous_first=not own["password"]) for host in url.hosts]
    return _sentinel(options.endpoint(given), sentinels, service, redis.Sentinel([]))


def _sentinel(primary: Endpoint, sentinels: list[Endpoint], service: str, finder: object) -> Primary:
    if not sentinels:
        raise ValueError("this Sentinel knows of no sentinel")

    def make(password: Password, needs: Needs) -> Node:
        asked = [each.using(password) if each.anonymous_first else each for each in sentinels]
        return SentinelNode(needs, primary.using(password), asked, service, finder)

    return f"{','.join(map(str, sentinels))}/{service}", make
