"""From a `connect` target to its back end, and all that another package needs in order to add one.

A driver is imported only when a target needs it.
"""

from collections.abc import Callable
from importlib import import_module
lazy from importlib.metadata import entry_points

from ..core.protocol import (
    PLAIN,
    Backend,
    Batch,
    Details,
    Granted,
    Listener,
    Queued,
    Result,
    Settings,
    Sighting,
    Target,
    Ticket,
    Word,
)
from ..tickets import UNLIMITED, count_granted
from .link import Connection, Linked
from .targets import plain

__all__ = [
    "PLAIN", "UNLIMITED", "Backend", "Batch", "Connection", "Details", "Granted", "Linked", "Listener", "Queued",
    "Result", "Settings", "Sighting", "Target", "Ticket", "Word", "count_granted",
]  # fmt: skip

_MODULES = {
    **dict.fromkeys(["redis", "rediss", "unix", "redis+sentinel", "redis+cluster", "redlock"], "redis"),
    **dict.fromkeys(["valkey", "valkeys", "redis+socket", "socket", "sentinel"], "redis"),  # as others spell those
    "zookeeper": "zookeeper",
    **dict.fromkeys(["postgresql", "postgres", "pgsql", "postgis", "timescale", "jdbc:postgresql"], "sql.postgres"),
    "mysql": "sql.mysql",
    "mariadb": "sql.mysql",
    "sqlite": "sql.sqlite",
    "memory": "memory",
}


def parse(target: object, namespace: str) -> Target:
    scheme = "redis"  # the only back end that takes clients and lists
    if isinstance(target := plain(target), str):
        scheme, separator, rest = target.strip().partition("://")
        if not separator and scheme.startswith("file:"):  # Prisma's, which are relative to its own files
            raise ValueError("for a SQLite file, write sqlite:///relative.db or sqlite:////absolute.db, not file:")
        scheme = scheme.lower().removeprefix("db+").removeprefix("sqla+") if separator else ""  # Celery's prefixes
        if _MODULES.get(database := scheme.partition("+")[0], "").startswith("sql."):
            scheme = database  # SQLAlchemy's URLs name a driver
        target = f"{scheme}://{rest}"
    parser: Callable[[object, str], Target]
    parser = import_module(f"{__name__}.{_MODULES[scheme]}").parse if scheme in _MODULES else _registered(scheme)
    return parser(target, namespace)


def _registered(scheme: str) -> Callable[[object, str], Target]:
    others = entry_points(group="aiolocks.backends")
    if scheme not in others.names:
        found = f", not {scheme}://" if scheme.replace("+", "").isalnum() else ""  # else it may be a password
        known = ", ".join(f"{each}://" for each in [*_MODULES, *sorted(others.names)])
        raise ValueError(f"the URL's scheme must be one of {known}{found}")
    parser: Callable[[object, str], Target] = others[scheme].load()
    return parser
