"""Tasks as owners: `async with`, and cancellation as the way to stop a body."""

import asyncio
import sys
import threading
from asyncio import CancelledError, _get_running_loop, current_task
from collections.abc import Callable, Coroutine
from inspect import CO_ASYNC_GENERATOR, markcoroutinefunction
from types import FrameType, MethodType, TracebackType
from typing import TYPE_CHECKING, Any
from weakref import ref

from .. import timing
from ..core.states import LiveTicket
from ..errors import LockLost
from .blocks import Block, asker, loss_of
from .ending import notice_closed_loop
from .session import Session


class TaskBlock(Block):
    __slots__ = ("__weakref__", "cancelling", "cancels", "guard", "origin", "paired", "told")

    owner: asyncio.Task[Any]
    cancelling: int  # the task's count of cancellations at entry
    interruptible = True

    def __init__(self, paired: bool, origin: Any) -> None:
        self.paired = paired  # it has an exit of its own
        self.origin = origin  # where that exit was looked up; or if it has none, the generator that entered it
        self.guard: Guard | None = None  # while it is open
        self.cancels = 0
        self.told = False  # of a loss

    def enter(self, guard: Guard, task: Any, session: Session, tickets: tuple[LiveTicket, ...], hold: Any) -> None:
        self.guard, self.cancelling, guard._blocks[self] = guard, task.cancelling(), None
        self.open(task, session, tickets, hold)

    def interrupt(self) -> None:
        if not self.told:
            self.told = True
            # Never at once: a task that cancels itself gets the cancellation after the block's end.
            self.session.loop.call_soon(self._cancel)

    def _cancel(self) -> None:
        if self.is_open and self.owner.cancel("the lock was lost"):
            self.cancels += 1
            again = max(timing.LEAST_CLEAN_UP, timing.CLEAN_UP * self.session.backend.lease)
            self.session.loop.call_later(again, self._cancel)  # since a body can swallow one

    def _is_ours_alone(self, task: asyncio.Task[Any], error: BaseException) -> bool:
        """Whether this is a cancellation of the task that nobody but us wants."""
        return isinstance(error, CancelledError) and _task() is task and task.cancelling() <= self.cancelling

    def exit(self, guard: Guard, kind: object, error: BaseException | None, trace: object) -> Coroutine[Any, Any, None]:
        return self.end(error) if self.guard is guard else guard._end_unpaired(error)

    async def end(self, error: BaseException | None) -> None:
        """Nothing is awaited until the tickets are on their way out, nor while an exception propagates."""
        session, tickets, guard, task = self.session, self.tickets, self.guard, self.owner
        assert guard is not None
        self.guard = self.origin = None
        del guard._blocks[self]
        if _get_running_loop() is session.loop or session.ended or notice_closed_loop(session):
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
        elif self.cancels and self._is_ours_alone(task, error):
            await asyncio.sleep(0)  # an anyio scope that was cancelled at the same moment raises its own here
            raise loss_of(tickets) or error from error

    def _close(self, hurried: bool) -> None:
        for _ in range(self.cancels):
            self.owner.uncancel()
        self.close(hurried)


def _nothing() -> None:
    return None


class _Coming(threading.local):
    block: Callable[[], TaskBlock | None] = staticmethod(_nothing)  # weakly, so a look-up alone leaves nothing


_coming = _Coming()


class _Exit:
    """`__aexit__` is not told which block is ending, and a generator or an exit stack may end one in any task.

    But `async with` and exit stacks look it up just before they await `__aenter__`. So each look-up makes
    a new block, for the next entry further on in the same frame to open, and gives the exit of that very block.
    """

    def __get__(self, guard: Guard | None, kind: object = None) -> Any:
        frame = asker()
        _coming.block = ref(block := TaskBlock(True, (frame, frame.f_lasti)))
        if guard is not None:
            return MethodType(block.exit, guard)

        async def __aexit__(guard: Guard, *details: Any) -> None:  # a coroutine function, as mocks expect
            await block.exit(guard, *details)

        return __aexit__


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
        __aexit__ = markcoroutinefunction(_Exit())  # for `create_autospec`, which does not call `__get__`

    @staticmethod
    def _coming() -> TaskBlock:
        block, frame = _coming.block(), sys._getframe(2)
        if block is None or not block.origin or block.origin[0] is not frame or block.origin[1] > frame.f_lasti:
            return TaskBlock(False, _generator(frame))
        block.origin = None
        return block

    async def _end_unpaired(self, error: BaseException | None) -> None:
        """An exit called by hand ends the last such block of its generator, or else of its task. If there is none,
        it cannot tell which is meant, so those blocks all end once there has been an exit for each."""
        task, generator, blocks = _task(), _generator(sys._getframe()), list(self._blocks)
        if not (blocks := [block for block in blocks if not block.paired] or blocks):
            raise RuntimeError("__aexit__ was called with no block open")
        own = [block for block in blocks if generator and block.origin is generator][-1:]
        own = own or [block for block in blocks if block.owner is task][-1:]
        self._exits += not own
        if self._exits + len(own) >= len(blocks):
            own, self._exits = own + [block for block in blocks if block not in own], 0
        for block in own[1:]:
            await block.end(error or GeneratorExit())  # which neither waits nor raises
        for block in own[:1]:
            await block.end(error)


def _task() -> asyncio.Task[Any] | None:
    return current_task() if _get_running_loop() else None  # a coroutine may be finalized with no loop running


def _generator(frame: FrameType | None) -> FrameType | None:
    """The innermost asynchronous generator that is running this frame."""
    while frame is not None and not frame.f_code.co_flags & CO_ASYNC_GENERATOR:
        frame = frame.f_back
    return frame
