"""One connection to a server, dialled again for as long as there is work for it."""

import asyncio
import logging
import os
import random
import socket
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any, Protocol

from .. import clock, timing
from ..background import Patience, resolve, spawn
from ..core.protocol import Backend, Listener, Settings
from ..errors import BackendError, BackendUnavailable
from ..observers import log
from .watchdog import Watchdog


class Connection:
    kept_for = 0.0  # seconds of silence through which it may yet recover, while another is dialled

    def __init__(self) -> None:
        self.error: BackendError | None = None  # why it has ended
        self.watchdog: Watchdog | None = None  # if it can go dark
        self.link: Link[Any] | None = None  # while it is in use
        self._replies: dict[asyncio.Future[Any], None] = {}
        self._bug: Exception | None = None

    async def reply_to(self, request: Callable[[Callable[[Any], None]], None]) -> Any:
        """Await a request that takes a callback. It fails if the connection ends."""
        if self.error is None:
            self._replies[reply := asyncio.get_running_loop().create_future()] = None
            try:
                request(partial(resolve, reply))
                await reply
            finally:
                del self._replies[reply]
        if self.error is not None:
            raise self._bug or self.error.about(None)
        return reply.result()

    @contextmanager
    def handshake(self) -> Iterator[None]:
        """Drop it if what follows fails or is cancelled."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def silence(self) -> float:
        """For how long it has been of no use, or 0."""
        return self.watchdog.silence() if self.watchdog else 0

    def doubt(self, error: BackendError) -> None:
        """It is silent."""
        self.abort(error) if self.link is None else self.link.doubt(self, error)

    def crash(self, bug: Exception) -> None:
        self._bug = bug  # in a handshake, it is raised there
        if self.link is not None:
            self.link.listener.crashed(bug)
        self.abort()

    def abort(self, error: BackendError | None = None) -> None:
        """Drop it now. Call this also when the other side has."""
        if self.error is None:
            self.error = error or BackendUnavailable("the connection was closed")
            if self.watchdog is not None:
                self.watchdog.stop()
            self.shut()
            for reply in self._replies:
                resolve(reply, None)
            if self.link is not None:
                self.link.lost(self.error)

    def shut(self) -> None:
        """Free what it has."""

    def fileno(self) -> int:
        """Its socket, which a forked child must be kept from, or -1."""
        return -1


class Dialler[C: Connection](Protocol):
    """The back end's side of a link."""

    lease: float
    listener: Listener

    async def dial(self, attempt: int) -> C:
        """Connect and shake hands, or raise BackendError or OSError. Attempts are numbered, to pick a host."""

    def link_up(self, connection: C) -> None:
        """This is the connection that will be used."""

    def lanes(self) -> Iterable[Hashable]:
        """Those that depend on this link."""


class _Attempt(Patience):
    def __init__(self, first: bool) -> None:
        super().__init__(timing.FIRST_ANSWER)
        self.first = first  # of this spell of dialling


class Link[C: Connection]:
    """A connection begun during an outage may hang long after it. So while the oldest attempt is
    given time, a second is restarted at short intervals, each time on the next host. Beside a doubted
    connection there is room for only one attempt, which is restarted until the server answers it."""

    def __init__(self, dialler: Dialler[C], where: str, hosts: int = 1) -> None:
        self.connection: C | None = None
        self.error: BackendError | None = None  # why there is no connection
        self.contacted = False
        self.where = where
        self.listener = dialler.listener
        self._dialler = dialler
        self._hosts = hosts
        self._loop = asyncio.get_running_loop()
        self._attempts: dict[asyncio.Task[None], _Attempt] = {}
        self._timer: asyncio.Handle | None = None  # for the next attempt; set throughout dialling
        self._waiters: list[asyncio.Future[BackendError | None]] = []
        self._dialled = random.randrange(hosts)
        self._began = self._handshake = 0.0
        self._connected = self._failed = -inf
        self._tries = self._refusals = self._stalls = 0
        self._wanted = self._closed = False

    def get(self) -> C | None:
        """The connection, or None while it is dialled. Dialling goes on for as long as somebody keeps asking."""
        if self.connection is None:
            self._wanted = True
            self._start_dialling()
        return self.connection

    def doubt(self, connection: C, error: BackendError) -> None:
        """Dial another, and for a while keep this one, in case it answers first."""
        if connection.silence() > min(connection.kept_for, timing.DOUBT * self._dialler.lease):
            return connection.abort(error)
        self.error = error
        self._start_dialling()

    def silence(self) -> float:
        return self.connection.silence() if self.connection else 0

    def patience(self) -> Patience | None:
        """That of the calling `dial`, for a long handshake to renew as the server answers each step."""
        return next((attempt for task, attempt in self._attempts.items() if task is asyncio.current_task()), None)

    async def call[T](self, request: Callable[[C], Awaitable[T]], deadline: float | None = None) -> T:
        """Make a request that is safe to repeat, waiting out an outage until `deadline`, or for a lease."""
        deadline = deadline or clock.now() + self._dialler.lease
        while True:
            connection = await self.ready(deadline)
            try:
                return await request(connection)
            except BackendUnavailable:
                if clock.now() >= deadline:
                    raise
                if connection is self.connection:
                    await asyncio.sleep(timing.RETRY)

    async def ready(self, deadline: float | None = None) -> C:
        while self.connection is None:
            await self.reach(deadline)
        return self.connection

    async def reach(self, deadline: float | None = None) -> None:
        """Wait for the next handshake to succeed."""
        waiter: asyncio.Future[BackendError | None] = self._loop.create_future()
        self._waiters.append(waiter)
        self.get()
        patience = deadline - clock.now() if deadline else self._dialler.lease
        try:
            await asyncio.wait([waiter], timeout=patience if self.contacted else None)
        finally:
            self._waiters.remove(waiter)
        if error := (waiter.result() if waiter.done() else self.error or self._silence()):
            raise error.about(None)

    def hang_up(self) -> None:
        """End a connection that has done its work. That is no loss, and nothing is dialled."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.link = None
            connection.abort()

    def drop(self, why: str) -> None:
        if self.connection is not None:
            self.connection.abort(BackendUnavailable(f"{self.where}: {why}"))

    def lost(self, error: BackendError) -> None:
        self.connection, self.error = None, error
        self.listener.changed()
        self._loop.call_soon(log, logging.INFO, "lost the connection: %s", error)

    async def close(self) -> None:
        self._closed = True
        attempts = self._stop_dialling()
        self.hang_up()
        if attempts:
            await asyncio.wait(attempts, timeout=timing.FAREWELL)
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
        due = clock.now() + delay
        self._timer = (
            self._loop.call_later(delay, self._attempt, due) if delay else self._loop.call_soon(self._attempt, due)
        )

    def _start_dialling(self) -> None:
        if self._timer is None and not self._closed:
            self._began, self._tries, self._refusals = clock.now(), 0, 0
            self._schedule(timing.RETRY if self._began - max(self._connected, self._failed) < timing.FLAPPING else 0)

    def _stop_dialling(self) -> list[asyncio.Task[None]]:
        if self._timer is not None:
            self._timer.cancel()
        attempts, self._attempts, self._timer = list(self._attempts), {}, None
        for attempt in attempts:
            attempt.cancel()
        return attempts

    def _attempt(self, due: float) -> None:
        self._began += clock.now() - due  # time in which the loop was blocked is not the server's
        if self._tries:
            self._wanted = False
            self.listener.changed()  # which asks again for the connections that tickets need
        if self._revived() or self._closed or not (self._wanted or self._waiters or self.connection):
            self._stop_dialling()
            return
        self._attempts = attempts = {task: attempt for task, attempt in self._attempts.items() if not task.done()}
        advancing = any(attempt.first and attempt.renewed for attempt in attempts.values())
        if not (self.contacted or advancing) and clock.now() - self._began > timing.FIRST_ANSWER:
            return self._fail(self.error or self._silence())
        if self.connection is None or not any(
            attempt.renewed or clock.now() - attempt.began < self._handshake for attempt in attempts.values()
        ):
            if len(attempts) + (self.connection is not None) == 2:
                attempts.popitem()[0].cancel()
                if self.connection is not None:
                    return self._schedule(timing.GLANCE)  # its socket must close before the next opens
            self._tries += 1
            self._dialled += 1
            attempt = _Attempt(first=self._tries == 1)
            attempts[spawn(self._dial(self._dialled, attempt), "dial")] = attempt
        if self.contacted:
            pause = max(timing.REDIAL * self._dialler.lease, 3 * self._handshake) * (1 if self._tries < 8 else 2)
        else:
            pause = timing.LONGEST_BACKOFF * (1 + self._tries // self._hosts) if self._hosts > 1 else inf
        self._schedule(min(pause, timing.LONGEST_REDIAL * (1.5 if self._hosts > 1 else 1)))

    def _revived(self) -> bool:
        """Whether a doubted connection has answered after all."""
        if revived := self.connection is not None and not self.silence():
            self.error = None
        return revived

    async def _dial(self, number: int, attempt: _Attempt) -> None:
        me = asyncio.current_task()
        try:
            async with attempt:
                connection = await self._dialler.dial(number)
            if connection.error is not None:  # it ended during the handshake's last wait
                raise connection.error
            if me not in self._attempts or self._revived():  # its cancellation may have been swallowed on the way
                return connection.abort()
            del self._attempts[me]
            if self.connection is not None:
                self.connection.abort(self._silence())
            self._connect(connection, clock.now() - attempt.began)
        except (BackendError, OSError) as cause:
            if me in self._attempts:
                del self._attempts[me]
                self._attempt_failed(cause)
        except Exception as bug:
            self.listener.crashed(bug)

    def _connect(self, connection: C, handshake: float) -> None:
        self._stop_dialling()
        if self.error is not None and self.contacted:
            self._loop.call_soon(log, logging.INFO, "connected to %s again", self.where)
        # A server that keeps outlasting our patience is slow, not dark: give it more.
        self._stalls = min(self._stalls + 1, 4) if clock.now() - self._connected < timing.STEADY else 0
        self.connection, self.error, self.contacted = connection, None, True
        self._connected, self._handshake, connection.link = clock.now(), handshake, self
        self._dialler.link_up(connection)
        if connection.watchdog is not None:
            patience = min(timing.PATIENCE * self._dialler.lease, timing.FIRST_PATIENCE * 2**self._stalls)
            connection.watchdog.set_patience(patience, at_first=min(handshake, 1) / 2)
        self.listener.changed()
        for waiter in self._waiters:
            resolve(waiter, None)

    def _attempt_failed(self, cause: BackendError | OSError) -> None:
        if isinstance(cause, BackendError):
            self.error = cause
        else:
            self.error = BackendUnavailable(f"cannot reach {self.where}: {_describe(cause)}")
            self.error.__cause__ = cause
            self._refusals += not isinstance(cause, TimeoutError | ConnectionResetError)
        refused = not isinstance(self.error, BackendUnavailable) and self.connection is None
        if refused or (not self.contacted and self._refusals >= self._hosts):
            return self._fail(self.error)
        longest = min(timing.REDIAL * self._dialler.lease, timing.LONGEST_BACKOFF)
        backoff = timing.FIRST_BACKOFF * 2 ** min(self._tries // self._hosts, 8)
        self._schedule(min(backoff, longest) * random.uniform(0.5, 1))

    def _fail(self, error: BackendError) -> None:
        self.error, self._failed = error, clock.now()
        self._stop_dialling()
        for waiter in self._waiters:
            resolve(waiter, error)
        self.listener.failed(error, self._dialler.lanes())
        self._loop.call_later(timing.LONGEST_BACKOFF, self.listener.changed)  # for holders, and withdrawals still owed


class Linked[C: Connection](Backend):
    """A back end with one connection, which is dialled, watched and dialled again for it."""

    def __init__(self, settings: Settings, listener: Listener, where: str, hosts: int = 1) -> None:
        super().__init__(settings, listener)
        self.link: Link[C] = Link(self, where, hosts)

    @abstractmethod
    async def dial(self, attempt: int) -> C:
        """Connect and shake hands, or raise BackendError or OSError. Attempts are numbered, to pick a host."""

    def link_up(self, connection: C) -> None:
        """This is the connection that will be used."""

    def lanes(self) -> Iterable[Hashable]:
        return [None]

    def connection(self, lane: None) -> C | None:
        return self.link.get()

    async def connect(self) -> None:
        await self.link.ready()

    def trouble(self, lane: None) -> BackendError | None:
        return self.link.error

    async def close(self) -> None:
        await self.link.close()

    def disown(self) -> None:
        self.link.disown()


def _describe(cause: OSError) -> str:
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return str(cause) or ("no answer" if isinstance(cause, TimeoutError) else "it closed the connection")
