"""Requests that concern no ticket of ours, and the errors of waits that end with no grant."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from .. import clock, timing
from ..background import spawn
from ..core.protocol import Backend
from ..core.states import LiveTicket, Refusal
from ..errors import BackendError, BackendUnavailable, LockError, LockTimeout
from ..tickets import Entry, Queue

MOST_ASKED = 256  # at once, since a renewal waits behind them
HOLDERS_NAMED = 3


class Questions:
    def __init__(self, backend: Backend, where: str, catch_up: Callable[[], None]) -> None:
        self._backend = backend
        self._where = where
        self._catch_up = catch_up  # so that the withdrawal of a holder who has handed over goes first, if it can
        self._tasks: set[asyncio.Task[Any]] = set()
        self._turns = asyncio.Semaphore(MOST_ASKED)
        self._outage: BackendUnavailable | None = None  # the last that a question met
        self._looks: dict[str, asyncio.Task[LockError]] = {}
        self._closed: LockError | None = None

    async def ask[T](self, question: Callable[[], Coroutine[Any, Any, T]], name: str | None = None) -> T:
        """Await a back end's coroutine, so that `close` can fail it."""
        while self._closed is None:  # again, if a shutdown cancels every task but the caller
            self._catch_up()
            task = spawn(self._in_turn(question), "question")
            self._tasks.add(task)
            task.add_done_callback(self._answered)
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
            if not task.cancelled():
                if isinstance(error := task.exception(), BackendError):
                    raise error.about(name)
                return task.result()
        raise self._closed.about(name)

    async def _in_turn[T](self, question: Callable[[], Coroutine[Any, Any, T]]) -> T:
        before = self._outage
        async with self._turns:
            if self._outage is not None and self._outage is not before:  # it has waited that one out in line
                raise self._outage.about(None)
            try:
                return await question()
            except BackendUnavailable as error:
                self._outage = error.about(None)
                raise

    def _answered(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone

    async def queue(self, name: str, most: int | None = None) -> Queue:
        return Queue.of(name, await self.ask(partial(self._backend.entries, name, most), name))

    async def holders(self, name: str) -> list[Entry]:
        """It reads little more of the queue than those."""
        most = HOLDERS_NAMED + 1
        while not (queue := await self.queue(name, most)).waiters and len(queue.holders) >= most:
            most = 32 * len(queue.holders)
        return queue.holders

    def idle(self) -> bool:
        return all(task.done() or task.cancelling() for task in self._tasks)

    def close(self, error: LockError) -> None:
        self._closed = error
        for task in self._tasks:
            task.cancel()

    async def explain(self, ticket: LiveTicket) -> LockError:
        """The error for a wait that was refused."""
        name, refusal = ticket.name, ticket.refusal
        if isinstance(refusal, LockError):
            return refusal
        if self._closed is not None:
            return self._closed
        if refusal is Refusal.SILENCE:
            return self._unavailable(ticket)
        if refusal is Refusal.BACKLOG:
            return LockTimeout("timed out behind this client's other requests")
        if ticket.lane.grace.barred_at < inf:
            return LockTimeout(f"timed out; {self._where} may have lost tickets, and is waiting for their holders")
        if (look := self._looks.get(name)) is None:  # waiters that time out together share one
            look = self._looks[name] = spawn(self._look(ticket), "question")
            look.add_done_callback(lambda _: self._looks.pop(name))
        return await asyncio.shield(look)

    def why_none_is_granted(self, ticket: LiveTicket) -> LockError:
        """The error for a try of a name that nobody else uses."""
        if isinstance(ticket.refusal, LockError):
            return ticket.refusal
        if self._closed is None and ticket.lane.heard > ticket.since and not self._backend.trouble(ticket.lane.key):
            return BackendUnavailable(f"{self._where} grants no locks just now: it may have restarted or lost tickets")
        return self._closed or self._unavailable(ticket)

    async def _look(self, ticket: LiveTicket) -> LockError:
        name, began = ticket.name, clock.now()
        asking = spawn(self.holders(name), "question")
        try:
            await asyncio.wait([asking], timeout=timing.HOLDERS_WAIT)
            if not asking.done() and clock.now() > began + timing.HOLDERS_WAIT + 2 * timing.STALL:
                await asyncio.wait([asking], timeout=timing.EXCUSE)
            if not asking.done():
                return LockTimeout("timed out") if ticket.lane.heard > ticket.since else self._unavailable(ticket)
            holders = [replace(entry, key=None) for entry in asking.result()]  # so that the error can be pickled
        except LockError as error:
            return error
        finally:
            asking.cancel()
        named = ", ".join(repr(each.label) for each in holders[:HOLDERS_NAMED]) + " and others" * (
            len(holders) > HOLDERS_NAMED
        )
        return LockTimeout(f"timed out; held by {named or 'someone who has just left'}", holders=holders)

    def _unavailable(self, ticket: LiveTicket) -> BackendError:
        known = self._backend.trouble(ticket.lane.key) or ticket.lane.error
        return known or BackendUnavailable(f"no answer from {self._where}")
