"""One timer for a session, on the clock of its leases.

An event loop's own timers stand still in a suspend, and jump or stop under a test's frozen clock. So on
Linux one of the kernel's backs them up. Elsewhere they run in short stretches, so that a suspend is soon noticed.
"""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import Context
from math import inf

from .. import clock, timing


class LoopAlarm:
    """Calls `ring` at `due`, or sooner."""

    stretch = timing.STALL

    def __init__(self, ring: Callable[[], None]) -> None:
        self.due = inf
        self._loop = asyncio.get_running_loop()
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None

    def set(self, due: float) -> None:
        LoopAlarm.close(self)
        self.due = due
        self._timer = self._loop.call_later(min(due - clock.now(), self.stretch), self._rings, context=Context())

    def _rings(self) -> None:
        self.due = inf
        self._ring()

    def close(self) -> None:
        self.due = -inf  # nothing is sooner, so nobody sets it again
        if self._timer is not None:
            self._timer.cancel()


class KernelAlarm(LoopAlarm):
    stretch = inf
    _fd = -1  # if the process has too many open files

    def __init__(self, ring: Callable[[], None]) -> None:
        super().__init__(ring)
        self._fd = os.timerfd_create(time.CLOCK_BOOTTIME, flags=os.TFD_NONBLOCK | os.TFD_CLOEXEC)
        Context().run(self._loop.add_reader, self._fd, self._backup_rings)

    def set(self, due: float) -> None:
        super().set(due)
        os.timerfd_settime(self._fd, initial=max(due - clock.now(), 0) + timing.BACKUP)

    def _backup_rings(self) -> None:
        with suppress(BlockingIOError):  # it has been set again since it went off
            os.read(self._fd, 8)
            self._rings()

    def close(self) -> None:
        if self.due > -inf:
            super().close()
            if not self._loop.is_closed():
                self._loop.remove_reader(self._fd)
            os.close(self._fd)

    def __del__(self) -> None:
        if self._fd >= 0 and self._loop.is_closed():
            self.close()


Alarm: type[LoopAlarm] = KernelAlarm if sys.platform == "linux" else LoopAlarm


async def until(condition: Callable[[], object], seconds: float = inf) -> None:
    """For rare waits on what another thread, or a closing loop, may bring about. A long one looks less often."""
    began, rung = clock.now(), asyncio.Event()
    with closing(Alarm(rung.set)) as alarm:
        while not condition() and (now := clock.now()) < began + seconds:
            alarm.set(min(now + timing.GLANCE + min((now - began) / 16, timing.LONGEST_GLANCE), began + seconds))
            await rung.wait()
            rung.clear()
