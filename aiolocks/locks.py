"""Locks: how a task or a thread comes by a hold, and when it re-enters one that it has."""

from asyncio import CancelledError, _get_running_loop, current_task
from dataclasses import dataclass
from functools import partial
from math import inf
from types import EllipsisType
from typing import Any, cast

from . import arguments, clock
from .core.protocol import PLAIN, WILL_STAY, Details
from .core.states import HELD, LOST, LiveTicket, Refusal
from .errors import BackendError, Deadlock, LockTimeout
from .hold import Hold, Kept
from .runtime import worker
from .runtime.blocks import innermost, nesting, warn_if_spawned_inside
from .runtime.deadlocks import Nested
from .runtime.session import Session
from .runtime.sessions import Sessions
from .runtime.tasks import Guard
from .runtime.threads import Owner, ThreadGuard, current_owner, refuse_on_a_loop
from .tickets import Kind

MOST_TRIED = 500  # names that lock_all tries at once


class Lock(Guard, ThreadGuard):
    """A name and its options. Make one per call, or share one among any tasks and threads."""

    __slots__ = (
        "__weakref__", "_cancel_on_loss", "_details", "_kind", "_limit", "_max_hold", "_min_hold", "_names",
        "_sessions", "_threads", "_timeout", "name",
    )  # fmt: skip

    def __init__(
        self,
        sessions: Sessions,
        names: tuple[str, ...],
        kind: Kind,
        limit: int,
        timeout: arguments.Duration | None,
        min_hold: arguments.Duration | None,
        max_hold: arguments.Duration | None,
        cancel_on_loss: bool,
        label: str | None,
        permits: int = 1,
    ) -> None:
        self.name = names[0]
        self._sessions = sessions
        self._names = names
        self._kind = kind
        self._limit = limit
        self._timeout = inf if timeout is None else arguments.timeout(timeout)
        self._max_hold = inf if max_hold is None else arguments.max_hold(max_hold)
        self._min_hold = 0 if min_hold is None else arguments.min_hold(min_hold, self._max_hold)
        self._details = PLAIN
        if label is not None or permits > 1 or self._min_hold:
            self._details = Details(arguments.label(label), permits, stays=WILL_STAY if self._min_hold else -inf)
        self._cancel_on_loss = cancel_on_loss
        self._blocks = {}
        self._threads = {}
        self._exits = 0

    async def __aenter__(self) -> Hold:
        """Wait for the lock, or re-enter it. Raises `LockTimeout`, `Deadlock` or `BackendError`."""
        block, session = self._coming(), self._sessions.current(self.name)
        task = current_task(session.loop)
        may_own = (task, self.name) in session.owned or len(self._names) > 1
        hold = (may_own and self._reenter(session, task)) or await self._take(session, self._timeout, task)
        block.enter(self, task, session, hold._tickets, hold)
        return hold

    def __enter__(self) -> Hold:
        """The same from a thread, whose body nothing interrupts: a loss shows in the hold, and at the block's end."""
        block = self._thread_block()
        refuse_on_a_loop("`with lock`", "`async with lock`")
        return cast(Hold, block.enter(self, self._enter_for))

    async def _enter_for(self, owner: Owner) -> Hold:
        session = self._sessions.current(self.name)
        return self._reenter(session, owner) or await self._take(session, self._timeout, owner)

    async def acquire(self, timeout: arguments.Duration | EllipsisType | None = ...) -> Hold:
        """Wait for a hold that belongs to no task. `timeout` defaults to the lock's own."""
        wait = self._timeout if timeout is ... else arguments.timeout(timeout)
        session = self._sessions.current(self.name)
        if session.owned and (outer := self._own_tickets(session, current_task())):
            raise Deadlock("acquire() would wait for this task's own block", name=outer[0].name)
        return await self._take(session, wait, current_task(), Kept)

    async def try_acquire(self) -> Hold | None:
        """A hold that belongs to no task, or None if it would have to queue."""
        try:
            return await self._take(self._sessions.current(self.name), 0, current_task(), Kept, explain=False)
        except _Busy:
            return None

    def current(self) -> Hold | None:
        """The hold of this task's or thread's innermost block on this lock, through whichever `Lock` object."""
        loop = _get_running_loop()
        session, owner = self._sessions.by_loop.get(loop or worker.loop()), current_task() if loop else current_owner()
        blocks: list[Any] = list(self._blocks if loop else self._threads)
        for block in reversed(blocks) if self._kind == "semaphore" else ():  # of its several permits
            if getattr(block, "owner", self) is owner:
                return cast(Hold, block.hold)
        owned = [session.owned.get((owner, name), ()) if session else () for name in self._names]
        found = [ticket for each in owned for ticket in [*filter(self._is_covered_by, each)][-1:]]
        return _hold_on(session, found) if session and len(found) == len(self._names) else None

    def held(self) -> bool:
        """Whether this client holds it, in any task. No I/O."""
        machines, now = [session.machine for session in list(self._sessions.by_loop.values())], clock.now()
        return all(
            any(
                ticket.state is HELD and self._is_covered_by(ticket) and ticket.why_lost(now) is None
                for machine in machines
                if (line := machine.lines.get(name))
                for ticket in list(line.placed)
            )
            for name in self._names
        )

    async def is_locked(self) -> bool:
        """Whether anyone holds it, or for `lock_all` any of its names."""
        session = self._sessions.current(self.name)
        for name in self._names:
            if await session.questions.ask(partial(session.backend.entries, name, 1), name):
                return True
        return False

    def __repr__(self) -> str:
        more = f" and {len(self._names) - 1} more" if len(self._names) > 1 else ""
        return f"<Lock {self.name!r}{more} {self._kind}>"

    # Reentrancy

    def _is_covered_by(self, ticket: LiveTicket) -> bool:
        """Whether holding `ticket` gives all that this lock would."""
        return ticket.limit <= self._limit

    def _own_tickets(self, session: Session, owner: object) -> list[LiveTicket]:
        """The tickets of the owner's open blocks that this lock cannot queue behind, one for each name."""
        found = []
        for name in self._names:
            for ticket in session.owned.get((owner, name), ()):
                if ticket.state <= LOST or ticket.reason is not None:
                    # A semaphore takes another permit, unless the owner's block of another kind leaves no room.
                    if self._kind != "semaphore" or (ticket.kind != "semaphore" and 1 in (ticket.limit, self._limit)):
                        found.append(ticket)
                    break
        return found

    def _reenter(self, session: Session, owner: object) -> Hold | None:
        if not (tickets := self._own_tickets(session, owner)):
            return None
        if len(tickets) < len(self._names):
            raise Deadlock("lock_all mixes a name that its caller is in a block on with others", name=tickets[0].name)
        hold = _hold_on(session, tickets)
        for ticket in tickets:
            if self._kind == "semaphore" or (self._kind != "read" and ticket.kind in ("read", "semaphore")):
                raise Deadlock(f"a {self._kind} would wait for its caller's own {ticket.kind} block", name=ticket.name)
            if not session.valid(ticket):
                hold.check()
        if self._min_hold:
            session.stay(tickets, self._min_hold)
        return hold

    # Waiting

    async def _take(
        self, session: Session, timeout: float, owner: object, make: type[Hold] = Hold, explain: bool = True
    ) -> Hold:
        """The one acquire loop. On any way out but success, its tickets are withdrawn."""
        timeout_at = inf if timeout == inf else clock.now() + timeout if timeout else -inf
        report = session.reports.telemetry and session.reports.waiting(self.name, self._kind)
        several, warning, nested = len(self._names) > 1, None, None
        tickets: list[LiveTicket] = []
        if several or innermost.get() is not None:
            warning = warn_if_spawned_inside(session, self._names, owner)
            nested = nesting(session, owner, tickets if several else None)
        try:
            while True:
                if several:
                    ticket = await self._take_all(session, tickets, timeout_at, nested)
                else:
                    tickets.append(ticket := session.ask(self.name, self._kind, self._limit, self._details, timeout_at))
                    if ticket.state < HELD:
                        await session.news_of(ticket, nested)
                if self._min_hold and ticket.refusal is None:
                    ticket = await session.stay_first(tickets, self._min_hold)
                if ticket.refusal is None:
                    report = report and report("acquired")  # first, since it may take any time
                    if session.enter(held := tuple(tickets), self._min_hold, self._max_hold, self._cancel_on_loss):
                        return make(session, held)
                session.withdraw(tickets, hurried=False)
                if ticket.refusal is Refusal.BUSY and not explain:
                    await session.settle(tickets)
                    raise _Busy
                if ticket.refusal not in (None, Refusal.LAPSE):
                    error = (await session.questions.explain(ticket)).about(ticket.name)
                    if nested and nested.cycle and isinstance(error, LockTimeout):
                        error.args = (f"{error.args[0]}, in a cycle: {nested.cycle.words}",)
                    raise error from error.__cause__
                tickets.clear()  # one has lapsed, before its grant or since, so it queues again
        except BaseException as failure:
            session.withdraw(tickets, hurried=True)
            if report:
                report("busy" if isinstance(failure, _Busy) else failure)
            if isinstance(owner, Owner) and isinstance(failure, CancelledError):
                await session.settle(tickets)  # a signal has stopped that thread, and its process may end next
            raise
        finally:
            if warning is not None:
                warning.cancel()

    async def _take_all(
        self, session: Session, tickets: list[LiveTicket], timeout_at: float, nested: Nested | None
    ) -> LiveTicket:
        """Add a granted ticket for every name, or stop at one that is refused. Returns the last.

        It waits for one name at a time, in sorted order and holding only earlier ones, so no two callers
        wait for each other. To save round trips, it tries many names at once in between.
        """
        granted, stride = 0, MOST_TRIED
        while True:
            for name in self._names[granted : granted + stride] if granted == len(tickets) else ():
                tickets.append(session.ask(name, self._kind, 1, self._details, timeout_at, patient=stride == 1))
            if (ticket := tickets[granted]).state < HELD:
                await session.news_of(ticket, nested)
            # A back end may refuse a try for want of room, and yet keep a waiter until there is some.
            if stride > 1 and (ticket.refusal is Refusal.BUSY or type(ticket.refusal) is BackendError):
                session.withdraw(tickets[granted:], hurried=False)
                del tickets[granted:]
                stride = 1  # so that contention for every name costs no more than a try or so for each
            elif ticket.refusal is not None or (granted := granted + 1) == len(self._names):
                return ticket
            elif granted == len(tickets):
                stride = min(4 * stride, MOST_TRIED)


@dataclass(frozen=True, slots=True)
class RWLock:
    """Any number of readers, or one writer, in the order they came."""

    read: Lock
    write: Lock


class _Busy(Exception):
    pass


def _hold_on(session: Session, tickets: list[LiveTicket]) -> Hold:
    """The hold that an open block has on just these tickets, or else a new one."""
    hold: Hold = session.blocks[tickets[0]][-1].hold
    return hold if hold._tickets == (wanted := tuple(tickets)) else Hold(session, wanted)
