"""A client's state on one event loop of one process, from first use to close."""

from __future__ import annotations

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from .backends.base import Settings, Target
from .background import Chore, spawn
from .claim import ENDED, HELD, Claim
from .errors import BackendError, BackendUnavailable, ClientClosed, LockError, LockTimeout
from .line import Line
from .renewal import Renewal
from .tickets import Queue

if TYPE_CHECKING:
    from .telemetry import Telemetry

T = TypeVar("T")

RELEASE_WAIT = 0.9  # seconds that an exit waits for its release's reply
TICK = 0.05  # one timer watches all those waits
POSTPONE = 0.002  # seconds: long enough to meet the next withdrawal, and nobody is kept waiting
CLOSE_NOTICE = 0.4  # seconds that close gives bodies to stop
CLOSE_LIMIT = 1.9  # seconds, within the two that `aclose` promises
HOLDERS_WAIT = 0.75  # seconds that a timeout waits to learn who holds the lock
HOLDERS_NAMED = 3
SENTINEL = "aiolocks sentinel"

_all: weakref.WeakSet[Session] = weakref.WeakSet()
_inherited: list[Session] = []  # kept for ever: finalizing them would act on the parent's sockets


def _after_fork() -> None:
    for session in list(_all):
        _inherited.append(session)
        session.disown("it belongs to the parent process")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    """For rare waits on what another thread, or a closing loop, may bring about."""
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.001)


async def _other_generators(seconds: float) -> None:
    """Wait for the application's generators, which are closing too and may need a lock.

    The loop closes each in a task like this one. The wait is bounded, since one may be waiting for our close.
    """
    if me := asyncio.current_task():
        me.set_name(SENTINEL)
        await asyncio.sleep(0)  # for other sessions' sentinels to say what they are
        alike = [task for task in asyncio.all_tasks() if type(task.get_coro()) is type(me.get_coro())]
        if others := [task for task in alike if task.get_name() != SENTINEL]:
            await asyncio.wait(others, timeout=seconds)


class Session:
    def __init__(self, target: Target, settings: Settings, home: dict[Any, Session]) -> None:
        self.loop = asyncio.get_running_loop()
        self.backend = target.open(settings)
        self.lines: dict[str, Line] = {}
        self.owned: dict[tuple[object, str], list[Claim]] = {}  # the claims of each task's open blocks
        self.leaving: dict[Claim, float | None] = {}  # unanswered withdrawals, and since when awaited
        self.postponed: list[Claim] = []
        self.last_number = 0
        self.renewal = Renewal(self)
        self.closing = False
        self.disowned = self.orphaned = False
        self.telemetry: Telemetry | None = None
        self._where = target.where
        self._home = home
        self._questions: set[asyncio.Task[Any]] = set()
        self._looks: dict[str, asyncio.Task[LockError]] = {}
        self._ticking = False
        self._postponement: asyncio.TimerHandle | None = None
        self.find_telemetry()
        home[self.loop] = self
        _all.add(self)
        # A loop closes its asynchronous generators after its last task has ended. That is the one
        # moment at which every block has exited and the loop can still send.
        self._sentinel = self._close_with_loop()
        with suppress(StopIteration):
            self._sentinel.asend(None).send(None)

    def find_telemetry(self) -> None:
        if self.telemetry is None and "opentelemetry" in sys.modules:
            with suppress(Exception):  # too old an OpenTelemetry must not stop the locks
                from .telemetry import Telemetry

                self.telemetry = Telemetry.if_configured(self._where.partition(":")[0])

    def unavailable(self, name: str) -> BackendError:
        return self.backend.trouble(name) or BackendUnavailable(f"no answer from {self._where}")

    async def run(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Run `work` on this session's loop, from another, which waits as for a release. Nothing cancels it."""
        running = asyncio.run_coroutine_threadsafe(work(), self.loop)
        await _until(running.done, RELEASE_WAIT)

    # Releases

    def withdraw_soon(self, claim: Claim) -> None:
        """Its heir is already in, so nobody waits for this withdrawal: it can share a request with the next."""
        self.postponed.append(claim)
        if self._postponement is None:
            self._postponement = self.loop.call_later(POSTPONE, self.withdraw_postponed)

    def withdraw_postponed(self) -> None:
        if self._postponement is not None:
            self._postponement.cancel()
        claims, self.postponed, self._postponement = self.postponed, [], None
        for claim in claims:
            claim.withdraw()

    async def settle(self, claims: Sequence[Claim]) -> None:
        """Wait until the withdrawals of these claims are answered, but for less than a second."""
        since = monotonic()
        for claim in claims:
            if claim.settled is None and claim in self.leaving and monotonic() - since < RELEASE_WAIT:
                claim.settled = self.loop.create_future()
                self.leaving[claim] = since
                if not self._ticking:
                    self._ticking = True
                    self.loop.call_later(TICK, self._stop_waiting)
                await claim.settled

    def _stop_waiting(self) -> None:
        overdue = monotonic() - RELEASE_WAIT
        self._ticking = False
        for claim, since in self.leaving.items():
            if since is not None and claim.settled is not None and not claim.settled.done():
                if since < overdue:
                    claim.settled.set_result(None)
                else:
                    self._ticking = True
        if self._ticking:
            self.loop.call_later(TICK, self._stop_waiting)

    # Questions to the server

    async def ask(self, question: Callable[[], Coroutine[Any, Any, T]], name: str | None = None) -> T:
        """Await a back end's coroutine, so that `close` can fail it."""
        task = spawn(question(), "question")
        self._questions.add(task)
        task.add_done_callback(self._answered)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise ClientClosed("the client was closed", name=name)
        if isinstance(error := task.exception(), BackendError):
            raise error.about(name)
        return task.result()

    def _answered(self, task: asyncio.Task[Any]) -> None:
        self._questions.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone

    def explain_timeout(self, name: str) -> Awaitable[LockError]:
        """The error for a wait that ran out. Waiters that time out together share one look."""
        look = self._looks.get(name)
        if look is None:
            look = self._looks[name] = spawn(self._look(name), "question")
            look.add_done_callback(lambda _: self._looks.pop(name))
        return asyncio.shield(look)

    async def _look(self, name: str) -> LockError:
        if self.closing:
            return ClientClosed("the client was closed")
        asking = spawn(self.ask(lambda: self.backend.entries(name, HOLDERS_NAMED + 1)), "question")
        try:
            # In steps, so that time in which this loop was blocked is not held against the server.
            for _ in range(5):
                await asyncio.wait([asking], timeout=HOLDERS_WAIT / 5)
                if asking.done():
                    holders = [repr(entry.label) for entry in Queue.of(name, asking.result()).holders]
                    named = ", ".join(holders[:HOLDERS_NAMED]) + " and others" * (len(holders) > HOLDERS_NAMED)
                    return LockTimeout(f"timed out; held by {named or 'someone who has just left'}")
        except LockError as error:
            return error
        finally:
            asking.cancel()
        return self.unavailable(name)

    # The end

    def close(self) -> None:
        """Fail the waiters and tell the holders now; withdraw and disconnect in a task."""
        if self.closing:
            return
        self.closing = True
        del self._home[self.loop]
        for claim in self._claims():
            claim.give_up(ClientClosed("the client was closed"))
            claim.lose("its client was closed")
        for question in self._questions:
            question.cancel()
        Chore(self._close, "close").start()

    async def closed(self) -> None:
        """Wait for `close` to finish, from any loop."""
        await _until(lambda: self not in _all, CLOSE_LIMIT)

    def close_if_idle(self) -> None:
        if not self.lines and all(question.done() or question.cancelling() for question in self._questions):
            self.close()

    def orphan(self) -> None:
        """Its client has been collected, so it closes with its last ticket."""
        self.orphaned = True
        self.close_if_idle()

    def _claims(self) -> list[Claim]:
        return [claim for line in self.lines.values() for claim in (*line.overflow, *line.placed)]

    async def _close(self) -> None:
        await _until(lambda: not self.owned, CLOSE_NOTICE)
        for claim in self._claims():
            claim.leave()
        await _until(lambda: not self.leaving, 1)
        await self.renewal.stop()
        await self.backend.close()
        for claim in list(self.leaving):
            claim.withdrawn()
        _all.discard(self)

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self in _all:
                await _other_generators(self.backend.lease)
                self.close()
                await self.closed()

    def disown_if_loop_closed(self) -> bool:
        """A loop that is closed by hand closes no generators, so the session has not heard."""
        if closed := self.loop.is_closed():
            self.disown("its event loop was closed")
        return closed

    def disown(self, reason: str) -> None:
        """End every hold without a word to the server or the loop, neither of which is ours to use."""
        self.disowned = self.closing = True
        self._home.pop(self.loop, None)
        _all.discard(self)
        for claim in self._claims():
            if claim.state == HELD:
                claim.reason = reason
            claim.state = ENDED
        self.lines.clear()
        self.leaving.clear()
        self.postponed.clear()
        self.backend.disown()
