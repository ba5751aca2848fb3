"""Tasks as owners: `async with`, and cancellation as the way to stop a body."""

import asyncio
import threading
from asyncio import CancelledError, _get_running_loop, current_task
from collections.abc import Coroutine
from types import MethodType, TracebackType
from typing import TYPE_CHECKING, Any

from .. import timing
from ..core.states import LiveTicket
from ..errors import LockLost
from .blocks import Block, loss_of
from .session import Session

LOSS = "the lock was lost"  # the message of our cancellations, by which we know them again


def title(task: "asyncio.Task[Any] | None") -> str:
    return f"task {task and task.get_name()!r}"


class TaskBlock(Block):
    __slots__ = ("cancelling", "cancels", "guard", "paired", "stale")

    owner: "asyncio.Task[Any]"
    cancelling: int  # the task's count of cancellations at entry

    def __init__(self, paired: bool) -> None:
        self.paired = paired  # it has an exit of its own
        self.guard: Guard | None = None  # while it is open
        self.cancels = 0
        self.stale: int | None = None  # the task's count of cancellations when the loss was found

    def enter(self, guard: "Guard", task: Any, session: Session, tickets: tuple[LiveTicket, ...], hold: Any) -> None:
        self.guard, self.cancelling, guard._blocks[self] = guard, task.cancelling(), None
        self.open(task, session, tickets, hold)

    def title(self) -> str:
        return title(self.owner)

    def interrupt(self) -> None:
        if self.stale is None:
            self.stale = self.owner.cancelling()
            # Never at once: a task that cancels itself gets the cancellation after the block's end.
            self.session.loop.call_soon(self._cancel)

    def _cancel(self) -> None:
        if self.is_open and self.owner.cancel(LOSS):
            self.cancels += 1
            again = max(timing.LEAST_CLEAN_UP, timing.CLEAN_UP * self.session.backend.lease)
            self.session.loop.call_later(again, self._cancel)  # since a body can swallow one

    def _is_ours_alone(self, error: BaseException) -> bool:
        """Whether this is a cancellation of the task that nobody but us wants.

        Before Python 3.13, a TaskGroup that fails leaves the count raised. So a count that was raised before
        the loss is believed only if that cancellation is still on its way out, under or in place of ours.
        """
        if not isinstance(error, CancelledError) or _task() is not self.owner:
            return False
        if self.owner.cancelling() <= self.cancelling:
            return True
        link: BaseException | None = error
        while link is not None:
            if isinstance(link, CancelledError) and link.args != (LOSS,):
                return False
            link = None if link.__suppress_context__ else link.__context__
        return self.owner.cancelling() <= (self.stale or 0)

    def exit(
        self, guard: "Guard", kind: object, error: BaseException | None, trace: object
    ) -> Coroutine[Any, Any, None]:
        if self.guard is guard:
            return self.end(error)
        _coming.block = None
        return guard._end_unpaired(error)

    async def end(self, error: BaseException | None) -> None:
        """Nothing is awaited until the tickets are on their way out, nor while an exception propagates."""
        session, tickets, guard = self.session, self.tickets, self.guard
        assert guard is not None
        self.guard = None
        del guard._blocks[self]
        if _get_running_loop() is session.loop or session.ended or session.disown_if_loop_closed():
            (self._close if self.cancels else self.close)(error is not None)
            if error is None and tickets[0].reason is None and not tickets[-1].settled:
                await session.settle(tickets)
        else:
            loss_of(tickets)  # reads the clock, which that loop may not have done
            session.loop.call_soon_threadsafe(self._close, True)

        if error is None:
            for ticket in tickets:
                if ticket.reason is not None:
                    raise LockLost(ticket.reason, name=ticket.name)
        elif self.cancels and self._is_ours_alone(error):
            await asyncio.sleep(0)  # an anyio scope that was cancelled at the same moment raises its own here
            raise loss_of(tickets) or error from error

    def _close(self, hurried: bool) -> None:
        for _ in range(self.cancels):
            self.owner.uncancel()
        self.close(hurried)


class _Coming(threading.local):
    block: TaskBlock | None = None


_coming = _Coming()


class _Exit:
    """`__aexit__` is not told which block is ending, and a generator or an exit stack may end one in any task.

    But `async with` and exit stacks look it up just before they call `__aenter__`. So each look-up makes
    a new block, for the entry that follows to open, and gives the exit of that very block.
    """

    def __get__(self, guard: "Guard | None", kind: object = None) -> Any:
        block = _coming.block = TaskBlock(True)
        return block.exit if guard is None else MethodType(block.exit, guard)


class Guard:
    """What `async with` takes: a lock or a hold. A subclass's `__aenter__` calls `_coming` before it awaits."""

    __slots__ = ("_blocks", "_exits")

    _blocks: dict[TaskBlock, None]  # those open, innermost last
    _exits: int  # by hand, that could not tell which block was theirs

    if TYPE_CHECKING:

        async def __aexit__(
            self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
        ) -> None: ...

    else:
        __aexit__ = _Exit()

    @staticmethod
    def _coming() -> TaskBlock:
        block, _coming.block = _coming.block, None
        return block or TaskBlock(False)

    async def _end_unpaired(self, error: BaseException | None) -> None:
        """An exit called by hand ends its task's last such block. In a task that has none, it cannot tell
        which is meant, so those blocks all end once there has been an exit for each."""
        task, blocks = _task(), list(self._blocks)
        if not (blocks := [block for block in blocks if not block.paired] or blocks):
            raise RuntimeError("__aexit__ was called with no block open")
        own = [block for block in blocks if block.owner is task][-1:]
        self._exits += not own
        if self._exits + len(own) >= len(blocks):
            own, self._exits = own + [block for block in blocks if block not in own], 0
        for block in own[1:]:
            await block.end(error or GeneratorExit())  # which neither waits nor raises
        for block in own[:1]:
            await block.end(error)


def _task() -> "asyncio.Task[Any] | None":
    return current_task() if _get_running_loop() else None  # a coroutine may be finalized with no loop running
