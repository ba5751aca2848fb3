"""One connection to a server, dialled again for as long as there is work for it."""

import asyncio
import os
import random
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Generic, Protocol, TypeVar

from ..background import log, resolve, spawn
from ..errors import BackendError, BackendUnavailable
from .watchdog import Watchdog

DIAL_LIMIT = 4.0  # seconds for one attempt, and for all of them before first contact


class Connection(ABC):
    error: BackendError | None = None  # why it has ended
    on_lost: Callable[[BackendError], None]
    watchdog: Watchdog

    @abstractmethod
    def abort(self, error: BackendError | None = None) -> None:
        """Drop it now, fail its requests, and call `on_lost`."""

    @abstractmethod
    def fileno(self) -> int:
        """Its socket, or -1."""


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class Owner(Protocol[C]):
    """The back end's side of a link."""

    lease: float

    async def dial(self, attempt: int) -> C:
        """Connect and shake hands, or raise BackendError or OSError. Attempts are numbered, to pick a host."""

    def needs_link(self) -> bool: ...

    def link_up(self, connection: C) -> None: ...

    def link_down(self) -> None: ...

    def link_failed(self, error: BackendError) -> None:
        """Waiting will not help: the server refuses, or has never been reached."""


class Link(Generic[C]):
    """A connection begun during an outage may hang long after it. So while the oldest attempt is
    given time, a second is restarted at short intervals, each time on the next host."""

    def __init__(self, owner: Owner[C], where: str, hosts: int = 1) -> None:
        self.connection: C | None = None
        self.error: BackendError | None = None  # why there is no connection
        self.contacted = False
        self._owner = owner
        self.where = where
        self._hosts = hosts
        self._loop = asyncio.get_running_loop()
        self._attempts: list[asyncio.Task[None]] = []
        self._timer: asyncio.TimerHandle | None = None  # for the next attempt; set throughout dialling
        self._waiters: set[asyncio.Future[BackendError | None]] = set()
        self._dialled = random.randrange(hosts)
        self._began = self._connected = self._handshake = 0.0
        self._tries = self._refusals = 0
        self._stalls = 0
        self._closed = False

    def want(self) -> None:
        if self.connection is None and self._timer is None and not self._closed:
            self._began, self._tries, self._refusals = monotonic(), 0, 0
            flapping = self._began - self._connected < 0.05
            self._schedule(0.02 if flapping else 0)

    async def call(self, request: Callable[[C], Awaitable[T]], deadline: float | None = None) -> T:
        """Make a request that is safe to repeat, waiting out an outage until `deadline`, or for a lease."""
        deadline = deadline or monotonic() + self._owner.lease
        while True:
            connection = await self.ready(deadline)
            try:
                return await request(connection)
            except BackendUnavailable:
                if monotonic() >= deadline:
                    raise
                if connection is self.connection:
                    await asyncio.sleep(0.02)

    async def ready(self, deadline: float | None = None) -> C:
        while self.connection is None:
            await self.reach(deadline)
        return self.connection

    async def reach(self, deadline: float | None = None) -> None:
        """Wait for the next handshake to succeed."""
        waiter: asyncio.Future[BackendError | None] = self._loop.create_future()
        self._waiters.add(waiter)
        self.want()
        patience = deadline - monotonic() if deadline else self._owner.lease
        try:
            await asyncio.wait([waiter], timeout=patience if self.contacted else None)
        finally:
            self._waiters.discard(waiter)
        if error := (waiter.result() if waiter.done() else self.error or self._silence()):
            raise error.about(None)

    def hang_up(self) -> None:
        """End a connection that has done its work. That is no loss, and nothing is dialled."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.on_lost = lambda error: None
            connection.abort()

    def drop(self, why: str) -> None:
        if self.connection is not None:
            self.connection.abort(BackendUnavailable(f"{self.where}: {why}"))

    async def close(self) -> None:
        self._closed = True
        attempts = self._stop_dialling()
        self.hang_up()
        if attempts:
            await asyncio.wait(attempts, timeout=0.2)
        await asyncio.sleep(0)  # transports close their sockets on the next turn

    def disown(self) -> None:
        """Put a dead socket in the connection's place, so that nothing here can read or write it."""
        self._closed = True
        if self.connection is not None and self.connection.fileno() >= 0:
            with socket.socket() as dead:
                os.dup2(dead.fileno(), self.connection.fileno(), inheritable=False)

    def _silence(self) -> BackendUnavailable:
        return BackendUnavailable(f"no answer from {self.where}")

    def _schedule(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._attempt, monotonic() + delay)

    def _stop_dialling(self) -> list[asyncio.Task[None]]:
        if self._timer is not None:
            self._timer.cancel()
        attempts, self._attempts, self._timer = self._attempts, [], None
        for attempt in attempts:
            attempt.cancel()
        return attempts

    def _attempt(self, due: float) -> None:
        self._began += monotonic() - due  # time in which the loop was blocked is not the server's
        if self._closed or (self._tries and not self._waiters and not self._owner.needs_link()):
            self._stop_dialling()
            return
        if not self.contacted and monotonic() - self._began > DIAL_LIMIT:
            return self._fail(self.error or self._silence())
        self._attempts = [attempt for attempt in self._attempts if not attempt.done()]
        if len(self._attempts) == 2:
            self._attempts.pop().cancel()
        self._tries += 1
        self._dialled += 1
        self._attempts.append(spawn(self._dial(self._dialled), "dial"))
        if self.contacted:
            # An outage of a third of the lease leaves a sixth in which to get back.
            pause = max(self._owner.lease / 16, 3 * self._handshake) * (1 if self._tries < 8 else 2)
        else:
            pause = 0.25 * (1 + self._tries // self._hosts) if self._hosts > 1 else 1
        self._schedule(min(pause, 0.7 if self._hosts > 1 else 0.45))

    async def _dial(self, number: int) -> None:
        began = monotonic()
        me = asyncio.current_task()
        try:
            async with asyncio.timeout(DIAL_LIMIT):
                connection = await self._owner.dial(number)
            if connection.error is not None:  # it ended during the handshake's last wait
                raise connection.error
        except Exception as cause:  # any kind of thing may answer at a wrong address
            if me in self._attempts:
                self._attempts.remove(me)
                self._attempt_failed(cause)
            return
        if me not in self._attempts:  # its cancellation was swallowed on the way
            return connection.abort()
        self._attempts.remove(me)
        self._stop_dialling()
        if self.error is not None and self.contacted:
            log.info("connected to %s again", self.where)
        now = monotonic()
        self._handshake = now - began
        # A server that keeps outlasting our patience is slow, not dark: give it more.
        self._stalls = min(self._stalls + 1, 4) if now - self._connected < 30 else 0
        patience = min(self._owner.lease / 10, 0.4 * 2**self._stalls)
        connection.watchdog.set_patience(max(patience, min(self._handshake, 1) / 2))
        connection.on_lost = self._lost
        self.connection, self.error, self.contacted, self._connected = connection, None, True, now
        self._owner.link_up(connection)
        for waiter in self._waiters:
            resolve(waiter, None)

    def _attempt_failed(self, cause: Exception) -> None:
        if isinstance(cause, BackendError):
            self.error = cause
        else:
            self.error = BackendUnavailable(f"cannot reach {self.where}: {_describe(cause)}")
            self.error.__cause__ = cause
            self._refusals += not isinstance(cause, TimeoutError | ConnectionResetError)
        if not isinstance(self.error, BackendUnavailable) or (not self.contacted and self._refusals >= self._hosts):
            return self._fail(self.error)
        longest = min(self._owner.lease / 24, 0.25)
        self._schedule(min(0.005 * 2 ** min(self._tries // self._hosts, 8), longest) * random.uniform(0.5, 1))

    def _fail(self, error: BackendError) -> None:
        self.error = error
        self._stop_dialling()
        for waiter in self._waiters:
            resolve(waiter, error)
        self._owner.link_failed(error)
        if self._timer is None:
            self._began, self._tries, self._refusals = monotonic(), 0, 0
            if self._owner.needs_link():
                self._schedule(0.25)  # for the holders, and the withdrawals still owed

    def _lost(self, error: BackendError) -> None:
        self.connection, self.error = None, error
        log.info("lost the connection: %s", error)
        self._owner.link_down()
        if self._owner.needs_link():
            self.want()


def _describe(cause: Exception) -> str:
    if not isinstance(cause, OSError):
        return f"its reply makes no sense ({type(cause).__name__}); is it the right kind of server?"
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return str(cause) or ("no answer" if isinstance(cause, TimeoutError) else "it closed the connection")
