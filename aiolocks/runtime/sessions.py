"""A client's sessions, one for each event loop of each process, and what ends them."""

import atexit
import codecs
import os
import secrets
import socket
import sys
import weakref
from asyncio import get_running_loop
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.util import register_after_fork

from .. import clock, timing
from ..core.protocol import Settings, Target
from ..errors import ClientClosed
from . import alarm, ending, threads, worker
from .reports import Reports
from .session import Session

_all: weakref.WeakSet[Session] = weakref.WeakSet()
_inherited: list[Session] = []  # kept for ever: finalizing them would act on the parent's sockets


def _after_fork() -> None:
    for session in [session for session in _all if not session.ended]:
        _inherited.append(session)
        session.disown("it belongs to the parent process")


@atexit.register
def _at_exit() -> None:
    for session in [session for session in _all if not session.loop.is_running()]:
        ending.end_without_loop(session, keep=False)
    threads.refuse_daemons()
    if worker.loop() is not None:
        worker.call(_close_the_workers)


async def _close_the_workers() -> None:
    sessions = [session for session in _all if session.loop is get_running_loop() and not session.ended]
    for session in sessions:
        session.close()
    await alarm.until(lambda: all(session.ended for session in sessions))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    register_after_fork(_at_exit, atexit.register)  # multiprocessing clears a child's exit handlers


class Sessions:
    def __init__(self, target: Target, settings: Settings, label: str | None) -> None:
        self.by_loop: dict[object, Session] = {}  # one that has outlived its loop is its own key
        self.closed = False
        self.target = target
        self.namespace = settings.namespace
        self._settings = settings
        self._label = label
        # Imported now: a child that is forked while another thread imports a module waits for that module for ever.
        codecs.lookup("idna")
        Reports(target.where)

    def current(self, name: str | None = None) -> Session:
        if self.closed:
            raise ClientClosed("the client was closed", name=name)
        return self.by_loop.get(get_running_loop()) or self._open()

    def _open(self) -> Session:
        self._forget_closed_loops()
        label = f"{socket.gethostname()}:{os.getpid()}" if self._label is None else self._label
        session = Session(self.target, replace(self._settings, label=label, owner=secrets.token_hex(10)), self.by_loop)
        _all.add(session)
        ending.watch(session)
        return session

    async def close(self) -> None:
        self.closed = True
        self._forget_closed_loops()
        sessions = list(self.by_loop.values())
        for session in sessions:
            if session.loop is get_running_loop():
                session.close()
            else:
                with suppress(RuntimeError):  # that loop has just closed
                    session.loop.call_soon_threadsafe(session.close)
        began = clock.now()

        def done(session: Session) -> bool:
            """Another thread's loop may be stopped or blocked, even by waiting for this call."""
            silence = session.silence(began + timing.CLOSE_NOTICE)
            elsewhere = session.loop is not get_running_loop()
            stuck = not session.loop.is_running() or silence > timing.CLOSE_SILENCE + 2 * timing.FAREWELL
            return session.ended or (elsewhere and stuck)

        anyio = sys.modules.get("anyio")  # or else no scope of its can be around us
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            await alarm.until(lambda: all(map(done, sessions)))

    def _forget_closed_loops(self) -> None:
        for session in list(self.by_loop.values()):
            ending.notice_closed_loop(session)

    def __del__(self) -> None:
        for session in list(self.by_loop.values()):
            with suppress(RuntimeError):  # that loop has closed
                session.loop.call_soon_threadsafe(session.orphan)
