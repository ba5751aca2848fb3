"""What an application may hold its server's address and password in."""

import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

lazy import redis
lazy import redis.asyncio

from .. import timing
from ..errors import BackendError, BackendUnavailable


@runtime_checkable
class SqlAlchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool) -> str: ...


@runtime_checkable
class PydanticUrl(Protocol):
    def unicode_string(self) -> str: ...


@runtime_checkable
class Secret(Protocol):
    def get_secret_value(self) -> Url: ...


type Url = str | SqlAlchemyUrl | PydanticUrl | Secret
type OneRedis = redis.Redis | redis.ConnectionPool | redis.asyncio.Redis | redis.asyncio.ConnectionPool
type AnyTarget = Url | OneRedis | redis.RedisCluster | redis.asyncio.RedisCluster | Sequence[Url | OneRedis]
type Password = str | Secret | Callable[[], str] | Callable[[], Awaitable[str]]


def plain(target: object) -> object:
    """A URL's text with its password, a list of plain targets, or one of redis-py's objects."""
    if isinstance(target, str):
        return str.__str__(target)
    refuse_fake(type(target))
    if "redis" in _packages(type(target)):
        return target
    if isinstance(target, Secret):
        return plain(target.get_secret_value())
    if isinstance(target, SqlAlchemyUrl):
        return target.render_as_string(hide_password=False)
    if isinstance(target, PydanticUrl):
        return target.unicode_string()
    if isinstance(target, list | tuple):  # as SQLAlchemy's URL also is
        return [plain(member) for member in target]
    if (yarl := sys.modules.get("yarl")) and isinstance(target, yarl.URL):
        return str(target)
    kind = f"{type(target).__module__}.{type(target).__name__}".removeprefix("builtins.")
    raise TypeError(f"target must be a URL, a redis-py client or pool, or a list of them, not {kind}{_advice(target)}")


def refuse_fake(kind: type) -> None:
    """A fake has a real address among its settings, where a test would take real locks."""
    if _packages(kind) & {"fakeredis", "unittest", "mock"}:
        raise TypeError(f"{kind.__name__} is a fake, which cannot keep locks; in tests, connect to memory://")


def _packages(kind: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in kind.__mro__}


def _advice(target: object) -> str:
    if "valkey" in _packages(type(target)):
        return "; valkey-py's clients are not read, so pass a valkey:// or valkeys:// URL"
    if isinstance(target, os.PathLike):
        return "; for a SQLite file, put sqlite:/// before its path"
    if hasattr(target, "url") and hasattr(target, "dialect"):
        return "; pass engine.url, with any TLS settings of its connect_args in the query"
    if target is None:
        return "; is the setting missing?"
    return "; pass the URL that these settings make" if isinstance(target, Mapping) else ""


def password(given: Password) -> Callable[[], Awaitable[str]]:
    """What a back end awaits for each new connection."""
    source: object = given.get_secret_value() if isinstance(given, Secret) else given
    if not isinstance(source, str) and not callable(source):
        raise TypeError(f"password must be a str or a function that returns one, not {type(source).__name__}")

    async def fetch() -> str:
        value = source
        try:
            async with asyncio.timeout(timing.PASSWORD) as limit:
                if callable(value):  # a plain function may block, as one that asks a cloud for a token does
                    value = value() if inspect.iscoroutinefunction(value) else await asyncio.to_thread(value)
                if inspect.isawaitable(value):
                    value = await value
        except Exception as cause:
            what = f"took over {timing.PASSWORD:g} s" if limit.expired() else f"raised {type(cause).__name__}"
            raise BackendUnavailable(f"the password function {what}") from cause
        if not isinstance(value, str):
            raise BackendError(f"the password function returned {type(value).__name__}, not a str")
        return value

    return fetch
