"""Virtual time, and processes that each have an event loop and a clock."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import random
from collections import deque
from heapq import heappop, heappush
from math import inf
from unittest import mock

from aiolocks import clock
from aiolocks.runtime import alarm, sessions

EPSILON = 1e-9  # so that rounding never rings a timer early


class Violation(AssertionError):
    def __init__(self, promise, details):
        super().__init__(promise, details)  # as pickle needs them
        self.promise = promise

    def __str__(self):
        return ": ".join(map(str, self.args))


class Handle:
    __slots__ = ("__weakref__", "arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments, self.context = callback, arguments, context or contextvars.copy_context()

    def cancel(self):
        self.callback = self.arguments = None


class Process(asyncio.AbstractEventLoop):
    def __init__(self, world, rate=1.0):
        self.world, self.rate, self.name = world, rate, f"p{len(world.processes)}"
        self.offset = world.rng.uniform(0, 1000)
        self.stopped_until = -inf
        self.slept = self.lag = 0.0  # the second is how long each turn of its loop takes
        self.ready, self.tasks = deque(), {}
        self.has_turn = False
        world.processes.append(self)

    def clock(self):
        return self.offset + self.world.now * self.rate

    reading = clock  # what the client is given

    def time(self):
        return self.offset + (self.world.now - self.slept) * self.rate

    def stop_for(self, seconds, suspended=False):
        self.stopped_until = self.world.now + seconds
        self.slept += seconds if suspended else 0

    def call_soon(self, callback, *arguments, context=None):
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            self.tasks[task] = None
        self.wake(handle := Handle(callback, arguments, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.time() + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        self._ring(when, handle := Handle(callback, arguments, context))
        return handle

    def _ring(self, when, handle):
        if handle.callback is None:
            return
        if when <= self.time():
            self.wake(handle)
        else:  # looked at again then, since the machine may have slept meanwhile
            self.world.after((when - self.time()) / self.rate + EPSILON, self._ring, when, handle)

    def wake(self, handle):
        self.ready.append(handle)
        if not self.has_turn:
            self.has_turn = True
            self.world.after(self.lag, self._turn)

    def _turn(self):
        world, ready = self.world, self.ready
        if world.now < self.stopped_until:
            return world.at(self.stopped_until, self._turn)
        world.running = self
        asyncio._set_running_loop(self)
        for _ in range(10_000):
            for _ in range(len(ready)):
                if world.now >= self.stopped_until and (handle := ready.popleft()).callback is not None:
                    handle.context.run(handle.callback, *handle.arguments)
            if not ready or self.lag or world.now < self.stopped_until:
                break
        else:
            raise Violation("no errors", f"{self.name} spins")
        self.has_turn = bool(ready)
        if ready:
            world.after(self.lag, self._turn)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def call_exception_handler(self, context):
        if "exception" in context:
            self.world.fail("no errors", f"{context['message']}: {context['exception']!r}")

    def get_debug(self):
        return False

    def is_running(self):
        return not self.world.over

    def is_closed(self):
        return self.world.over


class ClockAlarm(alarm.LoopAlarm):
    """As the kernel's: it goes by the clock that counts a suspend."""

    def set(self, due):
        self.close()
        process, self.due, self._timer = self._loop, due, Handle(self._rings, (), None)
        process.world.after(max(0, due - clock.now()) / process.rate + EPSILON, process.wake, self._timer)


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.over = False
        self.processes, self.history, self.violations = [], [], []
        self.running = None
        self._events, self._order = [], itertools.count()

    def at(self, when, action, *arguments):
        heappush(self._events, (when, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def note(self, *words):
        self.history.append((self.now, *words))

    def fail(self, promise, details):
        self.violations.append(Violation(promise, f"{details}, at {self.now:.4f}"))

    def run(self, main, process, seconds, kernel_alarm=True):
        """The result of the coroutine `main`, which must end within that much virtual time."""
        state, logger = random.getstate(), logging.getLogger("aiolocks")
        random.seed(self.rng.random())  # the client's own jitter
        with (
            mock.patch.object(clock, "now", lambda: self.running.reading()),
            mock.patch.object(alarm, "Alarm", ClockAlarm if kernel_alarm else alarm.LoopAlarm),
            mock.patch.object(logger, "isEnabledFor", lambda level: level >= logging.ERROR),
            mock.patch.object(logger, "handle", lambda record: self.fail("no errors", record.getMessage())),
        ):
            task = process.create_task(main)
            try:
                while not task.done() and not self.violations:
                    if not self._events or self._events[0][0] > seconds:
                        raise Violation("no hang", f"still waiting at {self.now:.4f}")
                    self.now, _, action, arguments = heappop(self._events)
                    action(*arguments)
                if self.violations:
                    raise self.violations[0]
                return task.result()
            finally:
                self.over = True
                asyncio._set_running_loop(None)
                random.setstate(state)
                self._bury()

    def _bury(self):
        """Unwind what still runs, now and not in some later collection."""
        for session in [each for each in sessions._all if each.loop in self.processes]:
            session.disown("the world has ended")
        for process in self.processes:
            self.running = process
            for task in [task for task in process.tasks if not task.done()]:
                task._log_destroy_pending = False
                with contextlib.suppress(RuntimeError):  # anyio finds no loop running
                    task.get_coro().close()
