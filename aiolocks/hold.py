"""A granted lock as its holder sees it, and the `async with` block that it guards."""

from __future__ import annotations

import asyncio
import sys
import warnings
from asyncio import CancelledError, current_task
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from .background import log
from .claim import ENDED, HELD, Claim
from .errors import LockLost

CANCEL_AGAIN = 0.5  # seconds, at least, that a cancelled body has for its clean-up

innermost: ContextVar[Block | None] = ContextVar("aiolocks_block", default=None)
"""The last block that this task entered, or that its parent was in when it was spawned."""


class Hold:
    """A granted lock. Pass `fence` to the protected resource, which should refuse a lower one."""

    __slots__ = ("__weakref__", "_blocks", "_claims", "fence", "name")

    def __init__(self, claims: tuple[Claim, ...]) -> None:
        self._claims = claims
        self._blocks: Blocks | None = None
        self.name = claims[0].name
        self.fence = claims[0].fence

    @property
    def fences(self) -> dict[str, int]:
        """The fence of each name, for `lock_all`."""
        return {claim.name: claim.fence for claim in self._claims}

    @property
    def lost(self) -> bool:
        """Whether it ended other than by release. Reads the clock; any thread may ask."""
        return self._loss() is not None

    def check(self) -> None:
        """Raise `LockLost` unless it is still held. Reads the clock; any thread may call it."""
        if loss := self._loss():
            raise loss
        for claim in self._claims:
            if claim.state != HELD:
                raise LockLost(claim.reason or "it was released", name=claim.name)

    def _loss(self) -> LockLost | None:
        for claim in self._claims:
            if (reason := claim.why_lost()) is not None:
                return LockLost(reason, name=claim.name)
        return None

    async def wait_lost(self) -> None:
        """Return once it is lost or released."""
        if any(claim.state != HELD for claim in self._claims):
            return
        session = self._claims[0].session
        if session.loop is not asyncio.get_running_loop():
            while not self.lost and all(claim.state == HELD for claim in self._claims):
                await asyncio.sleep(0.01)  # its own loop may not be running
            return
        watcher = session.loop.create_future()
        for claim in self._claims:
            claim.watchers = claim.watchers or set()
            claim.watchers.add(watcher)
        try:
            await watcher
        finally:
            for claim in self._claims:
                (claim.watchers or set()).discard(watcher)

    async def release(self) -> bool:
        """Release it, from any task. False if it was already lost or released. Safe in a `finally`."""
        claims = [claim for claim in self._claims if claim.state != ENDED]
        if not claims:
            return False
        session = claims[0].session
        if session.loop is not asyncio.get_running_loop():
            if not session.disown_if_loop_closed():
                await session.run(self.release)
            return not self.lost
        for claim in claims:
            claim.leave()
        # While an exception propagates, an await could replace it with a cancellation.
        if sys.exception() is None and claims[0].reason is None:
            await session.settle(claims)
        return not self.lost

    async def __aenter__(self) -> Self:
        try:
            self.check()
        except LockLost:
            await self.release()
            raise
        if self._claims[0].session.loop is not asyncio.get_running_loop():
            raise RuntimeError(f"the hold on {self.name!r} was acquired on another event loop")
        if self._blocks is None:
            self._blocks = {}
        Block(self, current_task(), self._blocks)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await end_block(self._blocks or {}, self.name, error)

    def __repr__(self) -> str:
        state = "lost" if self.lost else "held" if self._claims[0].state == HELD else "released"
        return f"<Hold {self.name!r} fence={self.fence} {state}>"

    def __del__(self) -> None:
        claim = self._claims[0]
        if claim.state == HELD and not claim.blocks:
            message = f"the hold on {self.name!r} was dropped without release; it stays until its client closes"
            log.warning("%s", message)
            warnings.warn(message, ResourceWarning, stacklevel=2)


Blocks = dict[Any, list["Block"]]
"""The blocks that are open on one `Lock` or `Hold`, by task, innermost last."""


class Block:
    """One `async with`: it ties a hold to the task that entered it."""

    __slots__ = ("cancelling", "cancels", "hold", "interrupted", "open", "outer", "task", "warned")

    def __init__(self, hold: Hold, task: asyncio.Task[Any] | None, blocks: Blocks) -> None:
        if task is None:
            raise RuntimeError("a lock's block must run in an asyncio task")
        self.hold = hold
        self.task = task
        self.open = True
        self.interrupted = self.warned = False
        self.cancelling = task.cancelling()
        self.cancels = 0
        self.outer = None
        if not hold._claims[0].blocks:  # a re-entry tells a child nothing new
            self.outer = innermost.get()
            innermost.set(self)
        blocks.setdefault(task, []).append(self)
        for claim in hold._claims:
            claim.blocks.append(self)
            claim.session.owned.setdefault((task, claim.name), []).append(claim)
            if claim.state != HELD and claim.cancel_on_loss:  # lost on its way here
                self.interrupt()

    def interrupt(self) -> None:
        if not self.interrupted:
            self.interrupted = True
            # Never at once: a task that cancels itself gets the cancellation after the block's end.
            self.task.get_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        if self.open and self.task.cancel():
            self.cancels += 1
            session = self.hold._claims[0].session  # again later, since a body can swallow one
            session.loop.call_later(max(CANCEL_AGAIN, session.backend.lease / 12), self._cancel)

    def close(self) -> None:
        """Let go of the hold. A ticket is withdrawn when its last block has."""
        self.open = False
        while self.cancels:
            self.cancels -= 1
            self.task.uncancel()
        for claim in self.hold._claims:
            claim.blocks.remove(self)
            if claim.blocks:
                claim.valid()
            else:
                claim.leave()
            key = self.task, claim.name
            owned = claim.session.owned[key]
            owned.remove(claim)
            if not owned:
                del claim.session.owned[key]
        if self.outer is not None and not self.outer.open:
            self.outer = None
        if innermost.get() is self:
            innermost.set(self.outer)
        del self.hold  # contexts copied inside the block keep the block itself alive


async def end_block(blocks: Blocks, name: str, error: BaseException | None) -> None:
    """Close the caller's block. Nothing is awaited until its tickets are on their way out."""
    try:
        task = current_task()
    except RuntimeError:  # a coroutine is being finalized with no loop running
        task = None
    owner, ambiguous = task, None
    if task not in blocks:
        others = [block for stack in blocks.values() for block in stack]
        if len(others) != 1:
            ambiguous = RuntimeError(
                f"a block on {name!r} ended in a task that entered none, and {len(others)} are open on"
                " this object; give each its own"
            )
            # Blocks on the very same tickets are interchangeable, so one can end and strand nothing.
            if len({block.hold._claims for block in others}) != 1:
                raise ambiguous
        owner = others[0].task
    stack = blocks[owner]
    block = stack.pop()
    if not stack:
        del blocks[owner]

    hold = block.hold
    claims = hold._claims
    session = claims[0].session
    cancelled_by_loss = block.cancels > 0 and owner is task
    if owner is task or session.disowned or (task is not None and task.get_loop() is session.loop):
        block.close()
        if session.leaving and error is None and claims[0].reason is None:
            await session.settle(claims)
    elif not session.disown_if_loop_closed():
        hold._loss()  # reads the clock, which that loop may not have done
        session.loop.call_soon_threadsafe(block.close)

    if ambiguous is not None:
        raise ambiguous
    if error is None:
        for claim in claims:
            if claim.reason is not None:
                raise LockLost(claim.reason, name=claim.name)
    elif cancelled_by_loss and isinstance(error, CancelledError) and block.task.cancelling() <= block.cancelling:
        await asyncio.sleep(0)  # an anyio scope that was cancelled at the same moment raises its own here
        raise hold._loss() or error from error
