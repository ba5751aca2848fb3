"""Threads as owners: `with`. A thread only asks and waits; its blocks are opened and closed on the worker's loop."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ..core.states import LiveTicket
from ..errors import ClientClosed, LockLost
from . import worker
from .blocks import Block, asker, innermost


class Owner:
    """A thread, or a greenlet under gevent, within one context. So a pool's thread that has left a block open for
    one request, as a FastAPI dependency does, is a stranger to that block when it serves the next."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.blocks = 0

    def __str__(self) -> str:
        return f"thread {self.thread.name!r}"


_owner: ContextVar[Owner | None] = ContextVar("aiolocks_owner", default=None)


def current_owner() -> Owner | None:
    owner = _owner.get()
    return owner if owner and owner.blocks and owner.thread is threading.current_thread() else None


def refuse_on_a_loop(what: str, instead: str) -> None:
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(f"{what} would block the running event loop; use {instead}")


_exiting: list[threading.Thread] = []  # the thread that runs the exit handlers


def refuse_daemons() -> None:
    """The process is exiting, and would stop a daemon thread with its ticket still on the server."""
    _exiting.append(threading.current_thread())


class ThreadBlock(Block):
    __slots__ = ("guard", "held", "leaving", "taking", "watch")

    owner: Owner

    def __init__(self) -> None:
        self.is_open = False
        self.guard: ThreadGuard | None = None  # from its entry to its exit
        self.held: tuple[LiveTicket, ...] = ()
        self.taking: asyncio.Task[Any] | None = None
        self.leaving: asyncio.Task[Any] | None = None
        self.watch: object = None

    def interrupt(self) -> None:
        """Nothing can stop a thread."""

    def enter(self, guard: ThreadGuard, take: Callable[[Owner], Awaitable[Any]]) -> Any:
        async def enter() -> Any:
            if _exiting and owner.thread.daemon and owner.thread not in _exiting:
                raise ClientClosed("the process is exiting")
            self.taking = asyncio.current_task()
            hold = await take(owner)
            self.taking, self.held, owner.blocks = None, hold._tickets, owner.blocks + 1
            self.open(owner, hold._session, hold._tickets, hold)
            return hold

        _owner.set(owner := current_owner() or Owner())
        try:
            self.guard, guard._threads[self] = guard, owner
            return _call(enter)
        except BaseException:
            self._see_out()
            raise

    def exit(self, error: BaseException | None) -> None:
        try:
            # A generator's block ends wherever it is collected: even on the worker's loop, or after its thread's end.
            self.abandon() if asyncio._get_running_loop() or sys.is_finalizing() else _call(self._leave)
        except BaseException:
            self._see_out()
            raise
        self.watch = None
        for ticket in self.held if error is None else ():
            if ticket.reason is not None:
                raise LockLost(ticket.reason, name=ticket.name)

    def abandon(self, *_: object) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting, and has closed the session
            worker.start(self._leave)
        if (guard := self.guard) is not None:
            guard._threads.pop(self, None)
        self.watch = None

    def _see_out(self) -> None:
        """Abandon it, and wait for the server's answer, since the process may end next with no exit handlers."""
        self.abandon()
        if asyncio._get_running_loop() is None:
            with suppress(OSError, RuntimeError):  # there is no worker, and so no ticket
                worker.call(self._leave)

    async def _leave(self) -> None:
        """It may run any number of times, from any point of the entry on. No run ends before an earlier one."""
        if self.guard is not None:
            self.guard._threads.pop(self, None)
        self.guard = None
        if self.leaving is not None and self.leaving.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self.leaving])
            return
        self.leaving = asyncio.current_task()
        try:
            if self.taking is not None and self.taking.get_loop() is asyncio.get_running_loop():
                self.taking.cancel()
                await asyncio.wait([self.taking])
            if self.is_open:
                session, self.owner.blocks = self.session, self.owner.blocks - 1
                self.close(hurried=False)
                await session.settle(self.held)
        finally:
            self.taking = self.leaving = None


def _call[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    result = worker.call(work, context := copy_context())
    innermost.set(context.get(innermost))
    return result


_coming: ContextVar[weakref.ref[Any] | None] = ContextVar("aiolocks_exit", default=None)


class _Exit:
    """As with `__aexit__`, each look-up gives the exit of the block that the same frame enters next, further on.

    A signal handler can raise between any two instructions, even before an exit's first. But the `with` statement
    alone refers to what this returns. If that is dropped uncalled, the block has ended, and is abandoned.
    """

    def __get__(self, guard: ThreadGuard | None, kind: object = None) -> Any:
        block = ThreadBlock()
        exit: Any = partial(_exit, block, guard) if guard is not None else partial(_exit, block)
        frame = asker()
        exit.origin = frame, frame.f_lasti, guard
        _coming.set(weakref.ref(exit))
        return exit


def _exit(block: ThreadBlock, guard: ThreadGuard, kind: object, error: BaseException | None, trace: object) -> None:
    if block.guard is not guard:  # called by hand: the last such block of this thread, or else of any
        blocks = [(each, owner) for each, owner in list(guard._threads.items()) if each.is_open]
        if not blocks:
            raise RuntimeError("__exit__ was called with no block open")
        thread = threading.current_thread()
        own = [each for each, owner in blocks if owner.thread is thread]
        if not own and len(blocks) > 1 and len({each.held for each, _ in blocks}) > 1:
            raise RuntimeError("__exit__ was called by hand in another thread, and cannot tell which block has ended")
        block = ([each for each in own if each.watch is None] or own or [blocks[-1][0]])[-1]
    block.exit(error)


class ThreadGuard:
    """What `with` takes. A subclass's `__enter__` calls `_thread_block`."""

    __slots__ = ()

    _threads: dict[ThreadBlock, Owner]  # those entered, innermost last

    if TYPE_CHECKING:

        def __exit__(
            self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
        ) -> None: ...

    else:
        __exit__ = _Exit()

    def _thread_block(self) -> ThreadBlock:
        exit, frame = reference() if (reference := _coming.get()) else None, sys._getframe(2)
        if exit is None or (origin := vars(exit).pop("origin", None)) is None:
            return ThreadBlock()
        if origin[0] is not frame or origin[1] > frame.f_lasti or origin[2] not in (self, None):
            return ThreadBlock()
        block: ThreadBlock = exit.args[0]
        block.watch = weakref.ref(exit, block.abandon)
        return block
