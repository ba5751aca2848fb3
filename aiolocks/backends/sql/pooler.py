"""Requests that take turns at a pooler.

On the first answer, a pooler may take its server to be free, and give that to another program, with part of our next
request or the answer to it. So each request is one message, and unless it is hurried, it waits for the last answer.
"""

from collections import deque
from functools import partial

from ..wire import OnReply
from .pgwire import PgWire

type Request = list[tuple[str, OnReply]]  # scripts that run in one transaction


class Turns:
    """The client's steps alternate with its other requests, so that no number of those holds up a renewal."""

    def __init__(self, wire: PgWire) -> None:
        self._wire = wire
        self._steps: deque[Request] = deque()
        self._others: deque[Request] = deque()
        self._order = [self._steps, self._others]
        self._shared: Request = []  # it has yet to be sent

    def add(self, script: str, on_reply: OnReply, is_step: bool = False) -> None:
        (self._steps if is_step else self._others).append([(script, on_reply)])
        self._go_on()

    def share(self, script: str, on_reply: OnReply) -> None:
        """For a script that waits for no lock. All of those that are waiting take one turn."""
        self._shared.append((script, on_reply))
        if len(self._shared) == 1:
            self._others.append(self._shared)
            self._go_on()

    def hurry(self) -> None:
        while self._steps:
            self._send(self._steps.popleft())

    def _go_on(self) -> None:
        if not self._wire.pending and (queue := self._order[0] or self._order[1]):
            if queue is self._order[0]:
                self._order.reverse()
            self._send(queue.popleft())

    def _send(self, request: Request) -> None:
        if request is self._shared:
            self._shared = []
        self._wire.script(";SELECT;".join(script for script, _ in request), partial(self._answered, request))

    def _answered(self, request: Request, reply: object) -> None:
        """An empty row stands between one script's rows and the next's. A failure is that of all."""
        parts: list[list[object]] = [[]]
        for row in reply if isinstance(reply, list) else ():
            parts[-1].append(row) if row else parts.append([])
        for index, (_, on_reply) in enumerate(request):
            on_reply(parts[index] if isinstance(reply, list) else reply)
        self._go_on()
