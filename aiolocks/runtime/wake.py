"""What a task awaits for news of a ticket."""

from asyncio import AbstractEventLoop, CancelledError
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any


class Wake:
    """As much of a future as a task needs. Its session resumes the task in the very callback that read the news,
    by `context.run(resume, wake)`, where a future would cost a turn of the loop for each grant and each release."""

    __slots__ = ("_asyncio_future_blocking", "_loop", "context", "error", "resume", "scheduled")

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._asyncio_future_blocking = True  # the mark of a future, as `asyncio.isfuture` documents
        self.scheduled = False
        self.error: CancelledError | None = None

    def __await__(self) -> Generator[Any]:
        yield self

    def add_done_callback(self, resume: Callable[[Wake], object], context: Context) -> None:
        self.resume, self.context = resume, context

    def result(self) -> None:
        if self.error is not None:
            del self.resume  # or the error's cycle keeps the task, for any thread to finalize
            raise self.error

    def done(self) -> bool:
        return self.scheduled

    def schedule(self) -> None:
        """Have the loop resume the task, as a future would."""
        self.scheduled = True
        self._loop.call_soon(self.resume, self, context=self.context)

    def cancel(self, msg: object = None) -> bool:
        if self.scheduled:
            return False
        self.error = CancelledError() if msg is None else CancelledError(msg)
        self.schedule()
        return True
