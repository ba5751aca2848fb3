"""From a `connect` target to its back end. A driver is imported only when a target needs it."""

from importlib import import_module

from .base import Target

_MODULES = {
    "redis": "redis",
    "rediss": "redis",
    "unix": "redis",
    "redis+sentinel": "redis",
    "redis+cluster": "redis",
    "redlock": "redis",
    "zookeeper": "zookeeper",
    "postgresql": "sql.postgres",
    "postgres": "sql.postgres",
    "sqlite": "sql.sqlite",
    "memory": "memory",
}


def parse(target: object, namespace: str) -> Target:
    module = "redis"  # the only back end that takes clients and lists
    if isinstance(target, str):
        scheme, separator, rest = target.strip().partition("://")
        scheme = scheme.lower()
        if scheme.startswith(("postgres", "sqlite")):
            scheme = scheme.partition("+")[0]  # SQLAlchemy's URLs name a driver
        if not separator or scheme not in _MODULES:
            # What does not look like a scheme may be a password.
            found = f", not {scheme}://" if separator and scheme.replace("+", "").isalnum() else ""
            known = ", ".join(f"{scheme}://" for scheme in _MODULES)
            raise ValueError(f"the URL's scheme must be one of {known}{found}")
        module, target = _MODULES[scheme], f"{scheme}://{rest}"
    parsed: Target = import_module(f"{__name__}.{module}").parse(target, namespace)
    return parsed
