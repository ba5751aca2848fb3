"""Locks: how a task comes by a hold, and when it re-enters one that it has."""

from __future__ import annotations

from asyncio import TimerHandle, current_task
from collections.abc import Coroutine
from dataclasses import dataclass
from math import inf
from time import monotonic
from types import EllipsisType, TracebackType
from typing import TYPE_CHECKING, Any

from . import arguments
from .background import log
from .claim import ENDED, HELD, Claim
from .errors import ClientClosed, Deadlock, LockError
from .hold import Block, Blocks, Hold, end_block, innermost
from .session import Session
from .tickets import Kind

if TYPE_CHECKING:
    from .client import Client

CHILD_WARNING = 5.0  # seconds that a task waits on the block that spawned it before a warning
MOST_TRIED = 500  # names that lock_all tries at once


class Lock:
    """A name and its options. Make one per call, or share one among any tasks."""

    __slots__ = (
        "__weakref__", "_blocks", "_cancel_on_loss", "_client", "_kind", "_limit", "_max_hold", "_names",
        "_timeout", "name",
    )  # fmt: skip

    def __init__(
        self,
        client: Client,
        names: tuple[str, ...],
        kind: Kind,
        limit: int,
        timeout: arguments.Duration | None,
        max_hold: arguments.Duration | None,
        cancel_on_loss: bool,
    ) -> None:
        self.name = names[0]
        self._client = client
        self._names = names
        self._kind = kind
        self._limit = limit
        self._timeout = inf if timeout is None else arguments.timeout(timeout)
        self._max_hold = inf if max_hold is None else arguments.max_hold(max_hold)
        self._cancel_on_loss = cancel_on_loss
        self._blocks: Blocks = {}

    async def __aenter__(self) -> Hold:
        """Wait for the lock, or re-enter it. Raises `LockTimeout`, `Deadlock` or `BackendError`."""
        session = self._client._session(self.name)
        task = current_task()
        hold = None
        if session.owned:
            outer = session.owned.get((task, self.name))
            if outer and outer[0].kind == self._kind != "semaphore" and len(self._names) == 1 and outer[0].valid():
                hold = _hold_on(outer[:1])  # the usual re-entry, spared the search below
            else:
                hold = self._reenter(session, task)
        if hold is None:
            hold = await self._take(session, self._timeout)
        Block(hold, task, self._blocks)
        return hold

    def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        return end_block(self._blocks, self.name, error)

    async def acquire(self, timeout: arguments.Duration | EllipsisType | None = ...) -> Hold:
        """Wait for a hold that belongs to no task. `timeout` defaults to the lock's own."""
        wait = self._timeout if timeout is ... else arguments.timeout(timeout)
        session = self._client._session(self.name)
        if session.owned and (outer := self._own_claims(session, current_task())):
            raise Deadlock("acquire() would wait for this task's own block", name=outer[0].name)
        return await self._take(session, wait)

    async def try_acquire(self) -> Hold | None:
        """A hold that belongs to no task, or None if it would have to queue."""
        try:
            return await self._take(self._client._session(self.name), 0, explain=False)
        except _Busy:
            return None

    def current(self) -> Hold | None:
        """The hold of this task's innermost block on this lock, through whichever `Lock` object."""
        try:
            task = current_task()
        except RuntimeError:
            return None
        if stack := self._blocks.get(task):
            return stack[-1].hold
        session = task and self._client._sessions.get(task.get_loop())
        owned = [session.owned.get((task, name), ()) if session else () for name in self._names]
        claims = [next(filter(self._is_covered_by, reversed(claims)), None) for claims in owned]
        return None if None in claims else _hold_on([claim for claim in claims if claim])

    def held(self) -> bool:
        """Whether this client holds it, in any task. No I/O."""
        sessions = list(self._client._sessions.values())
        return all(
            any(
                claim.state == HELD and self._is_covered_by(claim) and claim.why_lost() is None
                for session in sessions
                if (line := session.lines.get(name))
                for claim in list(line.placed)
            )
            for name in self._names
        )

    async def is_locked(self) -> bool:
        """Whether anyone holds it, or for `lock_all` any of its names."""
        session = self._client._session(self.name)
        for name in self._names:
            if await session.ask(lambda: session.backend.entries(name, 1), name):  # noqa: B023
                return True
        return False

    def __repr__(self) -> str:
        more = f" and {len(self._names) - 1} more" if len(self._names) > 1 else ""
        return f"<Lock {self.name!r}{more} {self._kind}>"

    # Reentrancy

    def _is_covered_by(self, claim: Claim) -> bool:
        """Whether holding `claim` gives all that this lock would."""
        return claim.limit <= self._limit

    def _own_claims(self, session: Session, task: object) -> list[Claim]:
        """The claims of the task's open blocks that this lock cannot queue behind, one for each name."""
        found = []
        for name in self._names:
            for claim in session.owned.get((task, name), ()):
                if claim.state != ENDED or claim.reason is not None:
                    # A semaphore takes another permit, unless the task's own block of another kind leaves no room.
                    if self._kind != "semaphore" or (claim.kind != "semaphore" and 1 in (claim.limit, self._limit)):
                        found.append(claim)
                    break
        return found

    def _reenter(self, session: Session, task: object) -> Hold | None:
        claims = self._own_claims(session, task)
        if not claims:
            return None
        if len(claims) < len(self._names):
            raise Deadlock("lock_all mixes a name that this task is in a block on with others", name=claims[0].name)
        for claim in claims:
            if self._kind == "semaphore" or (self._kind != "read" and claim.kind in ("read", "semaphore")):
                raise Deadlock(f"a {self._kind} would wait for this task's own {claim.kind} block", name=claim.name)
        hold = _hold_on(claims)
        for claim in claims:
            if not claim.valid():
                hold.check()
        return hold

    # Waiting

    async def _take(self, session: Session, timeout: float, explain: bool = True) -> Hold:
        wait = session.telemetry and session.telemetry.waiting(self.name, self._kind)
        try:
            try:
                if len(self._names) == 1:
                    claims: tuple[Claim, ...] = (await self._claim(session, self.name, timeout),)
                else:
                    claims = await self._claim_all(session, timeout)
            except _Busy as busy:
                if not explain:
                    await session.settle([busy.claim])
                    raise
                error = (await session.explain_timeout(busy.claim.name)).about(busy.claim.name)
                raise error from error.__cause__
        except BaseException as failure:
            if wait:
                wait.end("busy" if isinstance(failure, _Busy) else failure)
            raise
        now = monotonic()
        for claim in claims:
            del claim.outcome  # only a waiter needs it, and a client may have very many holds
            claim.entered = now
            claim.cancel_on_loss = self._cancel_on_loss
            if self._max_hold != inf:
                claim.limit_hold(self._max_hold)
        if wait:
            wait.end("acquired")
        return Hold(claims)

    async def _claim(self, session: Session, name: str, timeout: float) -> Claim:
        """Wait for one name. On any way out but success, its ticket is withdrawn."""
        deadline = monotonic() + timeout
        warning = _warn_if_spawned_inside(session, name) if name in session.lines else None
        try:
            while not session.closing:
                claim = Claim(session, name, self._kind, self._limit, timeout, timeout > 0)
                try:
                    outcome = await claim.outcome
                except BaseException:
                    claim.leave()
                    raise
                if outcome is True and claim.valid():
                    return claim
                claim.leave()
                if outcome is False:
                    raise _Busy(claim)
                if isinstance(outcome, LockError):
                    raise outcome.about(name)
                timeout = max(0, deadline - monotonic())  # it lapsed, and queues again
            raise ClientClosed("the client was closed", name=name)
        finally:
            if warning is not None:
                warning.cancel()

    async def _claim_all(self, session: Session, timeout: float) -> tuple[Claim, ...]:
        """Take every name, or none.

        It waits for one name at a time, in sorted order and holding only earlier ones, so no two
        callers wait for each other. To save round trips, it tries many names at once in between.
        """
        deadline = monotonic() + timeout
        claims: list[Claim] = []
        stride = MOST_TRIED
        try:
            while len(claims) < len(self._names):
                kept, left = len(claims), max(0, deadline - monotonic())
                if session.closing:
                    raise ClientClosed("the client was closed", name=self.name)
                tried = self._names[kept : kept + stride]
                claims += [Claim(session, name, self._kind, 1, left, False) for name in tried]
                while kept < len(claims) and (outcome := await claims[kept].outcome) is True:
                    kept += 1
                if kept < len(claims):
                    name = self._names[kept]
                    if isinstance(outcome, LockError):
                        raise outcome.about(name)
                    _leave(claims, kept)
                    claims.append(await self._claim(session, name, max(0, deadline - monotonic())))
                    stride = 4  # so that contention for every name costs no more than a try or so for each
                stride = min(2 * stride, MOST_TRIED)
                if len(claims) == len(self._names) and not all(map(Claim.valid, claims)):
                    _leave(claims, 0)
        except BaseException:
            _leave(claims, 0)
            raise
        group = tuple(claims)
        for claim in group:
            claim.group = group
        return group


@dataclass(frozen=True, slots=True)
class RWLock:
    """Any number of readers, or one writer, in the order they came."""

    read: Lock
    write: Lock


class _Busy(Exception):
    def __init__(self, claim: Claim) -> None:
        self.claim = claim


def _leave(claims: list[Claim], keep: int) -> None:
    while len(claims) > keep:
        claims.pop().leave()


def _hold_on(claims: list[Claim]) -> Hold:
    """The hold that an open block has on just these claims, or else a new one."""
    hold = claims[0].blocks[-1].hold
    return hold if hold._claims == (wanted := tuple(claims)) else Hold(wanted)


def _warn_if_spawned_inside(session: Session, name: str) -> TimerHandle | None:
    task = current_task()
    block = innermost.get()
    while block is not None and not (block.open and block.task is not task and (block.task, name) in session.owned):
        block = block.outer
    if block is None or task is None:
        return None

    def warn() -> None:
        if block.open and not block.warned:
            block.warned = True
            log.warning(
                "task %r has waited %g s for lock %r, held by the block of task %r that spawned it;"
                " if that block awaits it, they are deadlocked",
                *(task.get_name(), CHILD_WARNING, name, block.task.get_name()),
            )

    return session.loop.call_later(CHILD_WARNING, warn)
