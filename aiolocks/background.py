"""Tasks that belong to aiolocks, and not to the caller that happened to cause them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from . import timing
from .observers import log

T = TypeVar("T")


def spawn(work: Coroutine[Any, Any, T], name: str) -> "asyncio.Task[T]":
    # Made directly: an eager task factory would run it in the middle of the caller.
    return asyncio.Task(work, name=f"aiolocks {name}", context=Context())


def resolve(future: "asyncio.Future[T]", value: T) -> None:
    """Wake whoever awaits `future`, unless they have been woken or cancelled already."""
    if not future.done():
        future.set_result(value)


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

    def _ended(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            # Not at once, or a shutdown that cancels until no task is left would never end.
            task.get_loop().call_later(timing.GLANCE, self.start)
        elif error := task.exception():
            log(logging.ERROR, "the %s task failed", self._name, error=error)
