"""Tasks that belong to aiolocks, and not to the caller that happened to cause them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Self

from . import clock, timing
from .observers import log


def spawn[T](work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
    # Made directly: an eager task factory would run it in the middle of the caller.
    return asyncio.Task(work, name=f"aiolocks {name}", context=Context())


def resolve[T](future: asyncio.Future[T], value: T) -> None:
    """Wake whoever awaits `future`, unless they have been woken or cancelled already."""
    if not future.done():
        future.set_result(value)


class Patience:
    """A timeout for each step of a piece of work, and so for the `whole` that it is part of.

    The first step is one round trip and later ones may be several, so its time is added to theirs.
    """

    def __init__(self, seconds: float, whole: Patience | None = None) -> None:
        self.began = clock.now()
        self.renewed = False
        self._seconds = seconds
        self._whole = whole
        self._timeout: asyncio.Timeout | None = None

    def renew(self) -> None:
        if self._timeout is not None and not self._timeout.expired():
            if not self.renewed:
                self.renewed, self._seconds = True, self._seconds + 4 * (clock.now() - self.began)
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds)
            if self._whole is not None:
                self._whole.renew()

    async def __aenter__(self) -> Self:
        self._timeout = await asyncio.timeout(self._seconds).__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> None:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        await timeout.__aexit__(*details)


class Chore:
    """A task that only `stop` can stop: the end of `asyncio.run` cancels every task, while locks are still in use."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        self._work = work
        self._name = name
        self._task: asyncio.Task[None] | None = None
        self._stopped = False

    def start(self) -> None:
        if (self._task is None or self._task.done()) and not self._stopped:
            self._task = spawn(self._work(), self._name)
            self._task.add_done_callback(self._ended)

    async def stop(self) -> None:
        self._stopped = True
        if self._task is not None and self._task.cancel():
            await asyncio.wait([self._task])

    def _ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            # Not at once, or a shutdown that cancels until no task is left would never end.
            task.get_loop().call_later(timing.GLANCE, self.start)
        elif error := task.exception():
            log(logging.ERROR, "the %s task failed", self._name, error=error)
