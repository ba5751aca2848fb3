"""What becomes of a session when its loop ends: holds that the program still has move to the worker's loop."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from .. import clock, timing
from . import alarm, worker
from .session import Session

SENTINEL = "aiolocks sentinel"
LOOP_ENDED = "its event loop was closed"


def watch(session: Session) -> None:
    # A loop closes its asynchronous generators after its last task has ended. That is the one
    # moment at which every block has exited and the loop can still send.
    session.unwatch = partial(_finish, sentinel := _with_loop(session))
    with suppress(StopIteration):
        sentinel.asend(None).send(None)
    # One that is closed by hand, or by `sys.exit` in a task group, closes no generators. But it drops its timers.
    timer = session.loop.call_later(timing.NEVER, _Dropped(lambda: notice_closed_loop(session)), context=Context())
    session.farewell = weakref.ref(timer)


def _finish(sentinel: Any) -> None:
    """Left to the collector, it would be closed in a task, which a loop in its last turn never runs."""
    if not sentinel.ag_running:
        with suppress(StopIteration):
            sentinel.aclose().send(None)


class _Dropped:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __call__(self) -> None:
        """Only a test's leaping clock gets so far."""

    def __del__(self) -> None:
        self._action()


async def _with_loop(session: Session) -> AsyncGenerator[None]:
    loop = session.loop
    try:
        yield
    finally:
        if session.loop is loop and not session.ended and not notice_closed_loop(session):
            await _other_generators(session.backend.lease)
            if not await _bequeath(session):
                session.close()
                await alarm.until(lambda: session.ended)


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


async def _bequeath(session: Session) -> bool:
    if not session.kept():
        return False
    began, tickets = clock.now(), session.machine.tickets
    session.shed(LOOP_ENDED, session.kept())
    await alarm.until(lambda: len(tickets) <= len(session.kept()) or session.silence(began) > timing.CLOSE_SILENCE)
    if not session.kept():
        return False
    bequest = session.leave_loop()
    await session.backend.close()
    _move(session, bequest)
    return True


def notice_closed_loop(session: Session) -> bool:
    """Returns whether its loop is closed, and it has ended with that."""
    if session.loop.is_closed():
        end_without_loop(session, keep=True)
    return session.loop.is_closed()


def end_without_loop(session: Session, keep: bool) -> None:
    """Withdraw what can be by writing alone: no answer will ever be read."""
    if session.ended:
        return
    kept, session.ended = session.kept() if keep else set(), True
    session.shed(LOOP_ENDED, kept)
    if kept:
        bequest = session.leave_loop()
        session.backend.disown()
        return _move(session, bequest)
    if session.machine.tickets:  # a server that finds the socket closed may drop what it has yet to apply
        time.sleep(timing.FAREWELL)
    session.disown(LOOP_ENDED)
    session.stop_timers()


def _move(session: Session, bequest: object) -> None:
    async def move() -> None:
        session.move(bequest)

    if (running := asyncio._get_running_loop()) is not None and running is worker.loop():
        return session.move(bequest)  # the worker cannot wait for itself
    try:
        worker.call(move)
    except RuntimeError, OSError:  # there can be no worker, as when the interpreter exits
        session.disown(LOOP_ENDED)
