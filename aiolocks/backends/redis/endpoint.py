"""redis.asyncio opens each connection, as it would for the application. Then its socket becomes ours."""

import asyncio
import inspect
import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from redis import exceptions
from redis.asyncio import SSLConnection
from redis.asyncio.sentinel import SentinelManagedConnection
from redis.credentials import CredentialProvider

from ...errors import BackendError, BackendUnavailable
from ..urls import Address, show
from ..wire import misdialled
from .connection import Resp, refusal

type Password = Callable[[], Awaitable[str]] | None

_VERSIONS, _TOO_OLD = rb"[6-9]\.|\d\d", "is not Redis 6 or later"


class _NoAuth(BackendError):
    """The server asks for a password, and was given none."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An address, and the class and arguments of a redis.asyncio connection."""

    address: Address | str
    kind: type
    options: dict[str, Any] = field(repr=False)
    blocking: bool = False  # its credential provider was made for threads
    anonymous_first: bool = False  # send the password only if the server asks for one
    password: Password = field(default=None, repr=False)
    # The TLS context of an attempt that was refused serves the next: an older redis-py takes 20 ms to make each.
    unused: dict[object, Any] = field(default_factory=dict, repr=False)

    def at(self, address: Address) -> Endpoint:
        return replace(self, address=address, options=self.options | {"host": address[0], "port": address[1]})

    def using(self, password: Password) -> Endpoint:
        return replace(self, password=password)

    def __str__(self) -> str:
        return self.address if isinstance(self.address, str) else show(self.address)

    def make(self, **changes: object) -> Any:
        """A connection that is not open yet, and belongs to no pool."""
        options = self.options | changes | {"socket_timeout": None}  # the link keeps its own time limits
        if not options.get("redis_connect_func"):
            options["protocol"] = 2  # which spares a HELLO besides ours
        if issubclass(self.kind, SentinelManagedConnection):
            options["connection_pool"] = SimpleNamespace(
                is_master=True, check_connection=False, get_master_address=lambda: asyncio.sleep(0, self.address)
            )
        connection = self.kind(**options)
        connection.driver_info = connection.lib_name = connection.lib_version = None  # spares a round trip
        return connection

    async def open(self) -> Resp:
        if self.anonymous_first:
            with suppress(_NoAuth):
                return await self._open(None, None)
        try:
            return await self._open(*await self._credentials())
        except _NoAuth:
            raise BackendError(f"{self} requires a password (NOAUTH)") from None

    async def _credentials(self) -> tuple[str | None, str | None]:
        user, password = self.options.get("username"), self.options.get("password")
        if (provider := self.options.get("credential_provider")) is not None:
            try:
                if self.blocking or type(provider).get_credentials_async is CredentialProvider.get_credentials_async:
                    user, password = (None, *await asyncio.to_thread(provider.get_credentials))[-2:]
                else:
                    user, password = (None, *await provider.get_credentials_async())[-2:]
            except Exception as cause:
                raise BackendUnavailable(f"the credential provider for {self} failed") from cause
        password = await self.password() if self.password else password
        return user or ("default" if password else None), password  # named, it also suits a server that asks for none

    async def _open(self, user: str | None, password: str | None) -> Resp:
        connection, wire = self.make(username=user, password=password, credential_provider=None), Resp(str(self))
        try:
            if isinstance(connection, SSLConnection):
                connection.ssl_context = self.unused.pop(self.address, connection.ssl_context)
                connection.ssl_context.get()
        except (OSError, ValueError, TypeError) as cause:
            raise BackendError(f"cannot load the TLS files for {self}: {cause}") from cause
        try:
            await _connect(connection, wire)
        except Exception as cause:
            error = self._explain(cause, password)
            if isinstance(error, ConnectionRefusedError) and isinstance(connection, SSLConnection):
                self.unused[self.address] = connection.ssl_context
        else:
            with wire.handshake():
                if not isinstance(wire.hello, dict) or not re.match(_VERSIONS, wire.hello.get(b"version", b"")):
                    raise BackendError(f"{self} {_TOO_OLD}")
                wire.keep_alive()
                return wire
        raise error  # out here, so that what may quote the password is not even its context

    def _explain(self, error: Exception, password: str | None) -> Exception:
        if not isinstance(error, exceptions.RedisError):
            unknown = BackendUnavailable(f"connecting to {self} raised {type(error).__name__}")
            unknown.__cause__ = error
            return unknown
        if isinstance(error, exceptions.TimeoutError):
            return OSError("no answer within socket_connect_timeout")  # as with a refusal, a first contact ends here
        if isinstance(cause := error.__cause__ or error.__context__, ssl.SSLCertVerificationError | UnicodeError):
            return misdialled(str(self), cause)
        if isinstance(cause, OSError):
            return cause
        if isinstance(error, exceptions.InvalidResponse):
            return BackendUnavailable(f"{self} sent a reply that makes no sense; is it the right kind of server?")
        if re.search("unknown command|NOPROTO", text := str(error)):  # the former quotes the command's arguments
            return BackendError(f"{self} {_TOO_OLD}")
        text = type(error).__name__ if password and str(password) in text else text
        if isinstance(error, exceptions.AuthenticationError):
            return BackendError(f"{self} refuses the user or password: {text}") if password else _NoAuth()
        if isinstance(error, exceptions.ConnectionError):
            return BackendUnavailable(f"{self}: {text}")
        return refusal(str(self), text)


async def _connect(connection: Any, wire: Resp) -> None:
    """redis-py has no public way to a connection's streams."""
    theirs, writers = connection.redis_connect_func, []
    name, connection.client_name = connection.client_name, None  # in HELLO, it takes no permission

    async def greet(**_: object) -> None:
        del connection.on_connect_check_health
        connection.redis_connect_func = theirs
        writers.append(connection._writer)
        if inspect.isawaitable(work := theirs(connection) if theirs else connection.on_connect_check_health()):
            await work

    # As a `redis_connect_func`, it would make redis-py call what Python warns is deprecated.
    connection.redis_connect_func, connection.on_connect_check_health = None, greet
    try:
        await connection.connect()
        wire.database = int(connection.db or 0)
        if theirs:  # it may have chosen another database, or none
            await connection.send_command("SELECT", wire.database)
            with suppress(*[exceptions.NoPermissionError] * (wire.database == 0)):
                await connection.read_response()
        await connection.send_command("HELLO", 3, *(("SETNAME", name) if name else ()))
        wire.hello = await connection.read_response(disable_decoding=True)
        if connection._reader.at_eof() or connection._writer.is_closing():
            raise exceptions.ConnectionError("it closed the connection")
        wire.take_over(connection._writer)
    except BaseException:
        for writer in writers:  # redis-py only closes it, and TLS would then wait for a silent server's farewell
            with suppress(AttributeError):  # from asyncio's TLS, once it has ended
                writer.transport.abort()
        raise
    finally:
        connection._reader = connection._writer = None
