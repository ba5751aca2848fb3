"""The one event loop, in a thread of its own, that serves all blocking callers and the holds that outlive their loops.

It starts with the first of those, and ends with the last session on it. Callers share no mutex with it, since a
signal handler's exception could leave one locked. A caller adds a job, and then looks for the worker; a worker says
that it is asleep or gone, and then looks for jobs. So one of them sees the other.
"""

import asyncio
import os
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, cast

from .. import timing
from .gate import gate, patched_gevent


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """For DNS. The standard pools refuse work once the main thread has ended, though others may run on."""

        def work() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)

        future: Future[Any] = Future()
        threading.Thread(target=work, name="aiolocks lookup", daemon=True).start()
        return asyncio.wrap_future(future, loop=self)


type Done = Callable[[Any, BaseException | None], object]


class _Job(NamedTuple):
    work: Callable[[], Coroutine[Any, Any, Any]]
    context: Context
    done: Done


_jobs: deque[_Job] = deque()
_elected: dict[None, _Worker] = {}  # a dict, so that `setdefault` elects in one step
_inherited: list[object] = []  # kept for ever: closing a worker's loop would act on the parent's sockets


def _after_fork() -> None:
    global _jobs, _elected
    _inherited.append((_jobs, _elected))
    _jobs, _elected = deque(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Worker:
    def __init__(self) -> None:
        self.loop: _Loop | None = None
        self.users: set[object] = set()  # tasks and sessions
        self.asleep = False  # it will look at no job until it is woken
        self._answers: deque[Callable[[], object]] = deque()

    def run(self) -> None:
        """Several callers may each have started one. All but one end at once."""
        if _elected.setdefault(None, self) is not self:
            return
        try:  # in its own thread, since gevent ties a socket to that
            selector: Any = selectors.DefaultSelector()
            selector.select = partial(self._select, selector.select)
            self.loop = loop = _Loop(selector)
        except Exception as error:  # such as too many open files
            while not self._resign():
                _jobs.popleft().done(None, error)
            return
        loop.call_soon(self.retire)  # another may have done its caller's job
        while _elected.get(None) is self:
            with suppress(SystemExit, KeyboardInterrupt):  # from a password function, say; all callers need the loop
                loop.run_forever()
        loop.run_until_complete(loop.shutdown_asyncgens())  # whose turn gives the last answers
        loop.close()
        if gevent := patched_gevent():
            hub = gevent.get_hub()  # this thread's own, whose descriptors and threads would outlive it
            hub.join(timing.CLOSE_SILENCE)
            hub.destroy()

    def _select[T](self, select: Callable[[float | None], T], timeout: float | None) -> T:
        """Callers are answered between turns, when the worker is about to give up the GIL, and has dropped their tasks,
        whose finalizers would swallow a signal in a caller's thread. A busy worker takes up jobs without being woken.
        """
        while self._answers:
            self._answers.popleft()()
        self.asleep = timeout != 0
        events = select(0 if _jobs else timeout)
        self.asleep = False
        while _jobs and _elected.get(None) is self:
            job = _jobs.popleft()
            self.users.add(asyncio.Task(self._do(job), name="aiolocks call", context=job.context))
        return events

    async def _do(self, job: _Job) -> None:
        try:
            self._answers.append(partial(job.done, await job.work(), None))
        except BaseException as error:
            self._answers.append(partial(job.done, None, error))
        self.users.remove(asyncio.current_task(self.loop))
        self.retire()

    def retire(self) -> None:
        if not self.users and self.loop is not None and _elected.get(None) is self and self._resign():
            self.loop.stop()

    def _resign(self) -> bool:
        """Unless there are jobs, and no other worker for them."""
        if _jobs:
            return False
        del _elected[None]
        return not _jobs or _elected.setdefault(None, self) is not self


def start(
    work: Callable[[], Coroutine[Any, Any, Any]], context: Context | None = None, done: Done = lambda *outcome: None
) -> None:
    """Run `work` as a task on the worker's loop. Tasks begin in the order of these calls."""
    if sys.is_finalizing():
        raise RuntimeError("aiolocks cannot block once the interpreter has stopped its threads")
    _jobs.append(job := _Job(work, Context() if context is None else context, done))
    if (worker := _elected.get(None)) is None:
        try:
            _start_thread()
        except RuntimeError:
            with suppress(ValueError):  # else another caller's thread has taken the job
                _jobs.remove(job)
                raise
    elif worker.asleep and worker.loop is not None:
        with suppress(RuntimeError):  # it has done the job meanwhile, and retired
            worker.loop.call_soon_threadsafe(tuple)


def _start_thread() -> None:
    if gevent := patched_gevent():
        gevent.get_hub()  # two threads that each make their first deadlock in its imports
        # As a greenlet, it would renew nothing while another computes.
        gevent.monkey.get_original("_thread", "start_new_thread")(_Worker().run, ())
    else:
        threading.Thread(target=_Worker().run, name="aiolocks", daemon=True).start()


def call[T](work: Callable[[], Coroutine[Any, Any, T]], context: Context | None = None) -> T:
    """The same, and wait for it. A signal handler's exception ends the wait, and not the work."""
    ended: list[Any] = []
    answered = gate()

    def done(result: T, error: BaseException | None) -> None:
        ended.extend((result, error))
        answered.open()

    start(work, context, done)
    answered.wait()
    if ended[1] is not None:
        raise ended.pop()
    return cast(T, ended[0])


def loop() -> asyncio.AbstractEventLoop | None:
    return worker.loop if (worker := _elected.get(None)) else None


def enter(user: object) -> bool:
    """Keep the worker for something that lives on its loop, if that is the running one."""
    if (worker := _elected.get(None)) is None or worker.loop is not asyncio.get_running_loop():
        return False
    worker.users.add(user)
    return True


def leave(user: object) -> None:
    if (worker := _elected.get(None)) is not None and user in worker.users:
        worker.users.remove(user)
        worker.retire()
