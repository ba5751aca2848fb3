"""`connect`, and the client that it returns."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Self

from . import arguments, backends, clock, timing
from .arguments import MAX_NAME_BYTES, Duration
from .backends import targets
from .backends.targets import AnyTarget, Password
from .core.protocol import PLAIN, Settings
from .core.states import HELD
from .decorator import Decorator
from .errors import BackendUnavailable, LockLost
from .hold import Hold
from .locks import Lock, RWLock
from .notes import Note
from .observers import log
from .runtime import worker
from .runtime.sessions import Sessions
from .runtime.threads import refuse_on_a_loop
from .tickets import UNLIMITED, Entry, Kind, Queue


def connect(
    target: AnyTarget,
    *,
    lease: Duration = 30,
    namespace: str = "aiolocks",
    label: str | None = None,
    password: Password | None = None,
) -> Client:
    """Make a client. It does no I/O until it is entered or first used.

    `target` is a URL, a redis-py client or pool, or a list of those for Redlock. `lease` is how long
    a dead client's tickets outlive it. `label` is what others see of this client. `password` replaces the
    target's; if it is a function, it is called for each new connection.
    """
    return Client(target, lease=lease, namespace=namespace, label=label, password=password)


class Client:
    """Hands out locks. One client serves any number of tasks, event loops, threads and forks."""

    def __init__(
        self, target: AnyTarget, *, lease: Duration, namespace: str, label: str | None, password: Password | None = None
    ) -> None:
        seconds = arguments.lease(lease)
        namespace = arguments.text("namespace", namespace, most=255, empty=True)
        parsed, fetch = backends.parse(target, namespace), None if password is None else targets.password(password)
        if fetch and not parsed.has_password:
            raise ValueError(f"{parsed.where} takes no password")
        if parsed.check_password is not None:
            parsed.check_password(fetch is not None)
        self._sessions = Sessions(parsed, Settings(seconds, namespace, "", "", password=fetch), arguments.label(label))

    def lock(
        self,
        name: str,
        *,
        timeout: Duration | None = None,
        min_hold: Duration | None = None,
        max_hold: Duration | None = None,
        cancel_on_loss: bool = True,
        label: str | None = None,
    ) -> Lock:
        """A mutex. Nobody else enters until `min_hold` after an entry, even if the block ends or the process dies.

        A hold is lost after `max_hold`; a loss cancels the body, unless told not to. `label` is what others see.
        """
        return Lock(self._sessions, (self._name(name),), "mutex", 1, timeout, min_hold, max_hold, cancel_on_loss, label)

    def rwlock(
        self,
        name: str,
        *,
        timeout: Duration | None = None,
        min_hold: Duration | None = None,
        max_hold: Duration | None = None,
        cancel_on_loss: bool = True,
        label: str | None = None,
    ) -> RWLock:
        """A read-write lock. Its `write` side is the same lock as `lock(name)`."""
        names = (self._name(name, "read"),)
        return RWLock(
            Lock(self._sessions, names, "read", UNLIMITED, timeout, min_hold, max_hold, cancel_on_loss, label),
            Lock(self._sessions, names, "write", 1, timeout, min_hold, max_hold, cancel_on_loss, label),
        )

    def semaphore(
        self,
        name: str,
        limit: int,
        *,
        permits: int = 1,
        timeout: Duration | None = None,
        min_hold: Duration | None = None,
        max_hold: Duration | None = None,
        cancel_on_loss: bool = True,
        label: str | None = None,
    ) -> Lock:
        """A lock with `limit` permits to share, of which each hold takes `permits`, all at once."""
        names, limit = (self._name(name, "semaphore"),), arguments.count("limit", limit)
        options = timeout, min_hold, max_hold, cancel_on_loss, label
        return Lock(self._sessions, names, "semaphore", limit, *options, arguments.count("permits", permits, limit))

    def lock_all(
        self,
        names: Iterable[str],
        *,
        timeout: Duration | None = None,
        min_hold: Duration | None = None,
        max_hold: Duration | None = None,
        cancel_on_loss: bool = True,
        label: str | None = None,
    ) -> Lock:
        """The mutexes of all these names or of none, free of deadlock in any order."""
        ordered = tuple(map(self._name, arguments.names(names)))
        if (check_all := self._sessions.target.check_all) is not None:
            check_all(ordered)
        return Lock(self._sessions, ordered, "mutex", 1, timeout, min_hold, max_hold, cancel_on_loss, label)

    def locked(
        self,
        name: str,
        *,
        timeout: Duration | None = None,
        min_hold: Duration | None = None,
        max_hold: Duration | None = None,
        cancel_on_loss: bool = True,
        label: str | None = None,
    ) -> Decorator:
        """Run an async or plain function under a mutex. `name` is a format string, filled from its arguments."""
        options = timeout, min_hold, max_hold, cancel_on_loss, label
        Lock(self._sessions, (name,), "mutex", 1, *options)  # to refuse bad options now

        def lock(filled: str) -> Lock:
            return Lock(self._sessions, (self._name(filled),), "mutex", 1, *options)

        return Decorator(arguments.text("name", name), lock)

    async def run_as_leader[T](self, name: str, work: Callable[[Hold], Awaitable[T]], *, label: str | None = None) -> T:
        """Run `await work(hold)` while leader, and return its result.

        A loss cancels `work`, and it stands again. Once the server has answered, it outlasts any outage.
        """
        lock = self.lock(name, label=label)
        if not callable(work):
            raise TypeError(f"work must be an async function of the hold, not {type(work).__name__}")
        await self._connect(name)
        while True:
            hold = None
            try:
                async with lock as hold:
                    return await work(hold)
            except (LockLost, ExceptionGroup) as error:  # a child task's `check` raises inside a group
                others = isinstance(error, ExceptionGroup) and error.split(LockLost)[1]
                if hold is None or not hold.lost or others:
                    raise
            except BackendUnavailable as error:
                if hold is not None:
                    raise
                log(logging.WARNING, "still standing for leader: %s", error)
                await asyncio.sleep(timing.LONGEST_BACKOFF)

    async def inspect(self, name: str) -> Queue:
        """Who holds the name and who waits for it."""
        return await self._sessions.current(name := self._name(name)).questions.queue(name)

    async def watch(self, name: str) -> AsyncGenerator[list[Entry]]:
        """The name's holders now, and again within a second of each lasting change."""
        name, last = self._name(name), None
        while True:
            if (holders := await self._sessions.current(name).questions.holders(name)) != last:
                yield list(last := holders)
            await asyncio.sleep(timing.WATCH)

    async def ping(self) -> None:
        """Return if a lock could be taken now. Otherwise raise `BackendError`, within 2 s."""
        session = self._sessions.current()
        ticket = session.ask(self._name(f"aiolocks-ping-{secrets.token_hex(8)}"), "mutex", 1, PLAIN, -inf)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timing.PING):
                    if ticket.state < HELD:
                        await session.news_of(ticket)
            granted = ticket.state is HELD
        finally:
            session.withdraw([ticket], hurried=True)
        if not granted:
            raise session.questions.why_none_is_granted(ticket).about(None)

    async def names(self, prefix: str = "") -> list[str]:
        """The names that have tickets, sorted."""
        prefix = arguments.text("prefix", prefix, empty=True)
        session = self._sessions.current()
        return sorted(await session.questions.ask(lambda: session.backend.names(prefix)))

    async def force_release(self, name: str, *, fence: int | None = None, at_once: bool = False) -> int:
        """Tell the holders, or the one with that fence, and return their number once they have let go or run out.

        `at_once` is for a holder known to be dead: the next enters now, beside it if it is alive.
        """
        fence = None if fence is None else arguments.integer("fence", fence)
        # Listed first and evicted by identity, so that a repeated request spares their successors.
        left = holders = [each for each in await self._holders(name) if fence in (None, each.fence)]
        name, fences, pause = self._name(name), {each.fence for each in holders}, timing.FIRST_BACKOFF
        told = inf
        while left:  # again each time, in case the server forgets
            session = self._sessions.current(name)
            gone = [each for each in left if at_once or _only_stays(each, clock.now() - told)]
            await session.questions.ask(partial(session.backend.evict, name, gone or left, bool(gone)), name)
            if at_once:
                break
            told = told if gone else min(told, clock.now())
            await asyncio.sleep(pause := min(1.5 * pause, timing.LONGEST_BACKOFF))
            left = [each for each in await self._holders(name) if each.fence in fences]
        return len(holders)

    async def _holders(self, name: str) -> list[Entry]:
        """A server that has forgotten lists nobody. So that is believed only if the lock can be taken."""
        while not (holders := (await self.inspect(name)).holders):
            if hold := await self.lock(name).try_acquire():
                await hold.release()
                break
            await asyncio.sleep(timing.RETRY)
        return holders

    async def aclose(self) -> None:
        """Tell the holders, fail the waiters, withdraw every ticket and disconnect. It gives up on a silent server."""
        await self._sessions.close()

    async def __aenter__(self) -> Self:
        """Connect now. This also reopens a closed client, as an app's second start-up needs."""
        self._sessions.closed = False
        session = self._sessions.current()
        try:
            await self._connect()
        except BaseException:
            session.close_if_idle()
            raise
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """`aclose`, from a thread. A process that exits normally does it by itself."""
        refuse_on_a_loop("`close()`", "`await aclose()`")
        self._sessions.closed = True
        if self._sessions.by_loop or worker.loop():  # where an entry may be opening a session just now
            worker.call(self.aclose)

    def __enter__(self) -> Self:
        refuse_on_a_loop("`with client`", "`async with client`")
        return worker.call(self.__aenter__)

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sessions = self._sessions
        return f"<Client {sessions.target.where} namespace={sessions.namespace!r}{' closed' * sessions.closed}>"

    def _name(self, name: str, kind: Kind = "mutex") -> str:
        if not (type(name) is str and 0 < len(name) <= MAX_NAME_BYTES and name.isascii()):
            name = arguments.text("name", name)
        if (check := self._sessions.target.check) is not None:
            check(name, kind)
        return name

    async def _connect(self, name: str | None = None) -> None:
        session = self._sessions.current(name)
        await session.questions.ask(session.backend.connect, name)


def _only_stays(holder: Entry, told: float) -> bool:
    """Whether nothing but its `min_hold` keeps it: its owner has let go, or was `told` a whole lease ago."""
    note = Note.read(holder.note)
    return note.left or 0 < note.lease <= told
