"""Tickets in this process's memory, shared by its threads and event loops."""

import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count, islice

from ..tickets import Entry, Ticket
from .base import GONE, Backend, Settings, Target


@dataclass(slots=True)
class _Row:
    owner: "MemoryBackend"
    fence: int
    since: float
    deadline: float


class _Queue:
    __slots__ = ("holders", "limits", "soonest", "waiters")

    def __init__(self) -> None:
        self.holders: dict[Ticket, _Row] = {}
        self.waiters: OrderedDict[Ticket, _Row] = OrderedDict()
        self.limits: Counter[int] = Counter()  # of the holders
        self.soonest = float("inf")  # no ticket expires before this

    def rows(self) -> Iterator[tuple[Ticket, _Row]]:
        return chain(self.holders.items(), self.waiters.items())

    def remove(self, ticket: Ticket) -> _Row | None:
        if ticket in self.holders:
            self.limits -= {ticket.limit: 1}
            return self.holders.pop(ticket)
        return self.waiters.pop(ticket, None)

    def settle(self) -> None:
        """Drop the dead, then admit by the grant rule."""
        now = time.monotonic()
        if now >= self.soonest:
            for ticket in [ticket for ticket, row in self.rows() if row.deadline <= now]:
                self.remove(ticket)
            self.soonest = min((row.deadline for _, row in self.rows()), default=float("inf"))
        while self.waiters:
            ticket = next(iter(self.waiters))
            if len(self.holders) >= min([ticket.limit, *self.limits]):
                break
            row = self.holders[ticket] = self.waiters.pop(ticket)
            self.limits[ticket.limit] += 1
            if ticket.fence:
                row.owner.tell(ticket.admitted)
        if not self.waiters:
            self.waiters.clear()  # which frees its table


_queues: dict[tuple[str, str, str], _Queue] = {}
_fences = count(time.time_ns() // 1000)
_mutex = threading.RLock()


def _start_afresh() -> None:
    global _mutex
    _mutex = threading.RLock()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


class MemoryBackend(Backend):
    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(settings)
        self._scope = (url, settings.namespace)
        self._thread = threading.get_ident()

    def tell(self, report: Callable[..., None], *details: object) -> None:
        """Report on a later turn of the owner's loop, as a server would."""
        with suppress(RuntimeError):  # that loop has closed
            if threading.get_ident() == self._thread:
                self.loop.call_soon(report, *details)
            else:
                self.loop.call_soon_threadsafe(report, *details)

    @contextmanager
    def _queue(self, name: str) -> Iterator[_Queue]:
        key = (*self._scope, name)
        with _mutex:
            queue = _queues.get(key) or _queues.setdefault(key, _Queue())
            queue.settle()
            yield queue
            queue.settle()
            if not queue.holders:
                del _queues[key]

    def place(self, ticket: Ticket) -> None:
        with self._queue(ticket.name) as queue:
            row = _Row(self, next(_fences), time.time(), time.monotonic() + self.lease)
            queue.waiters[ticket] = row
            queue.soonest = min(queue.soonest, row.deadline)
            queue.settle()
            ticket.fence = row.fence
            self._extend(ticket, queue)

    def renew(self, ticket: Ticket) -> None:
        with self._queue(ticket.name) as queue:
            self._extend(ticket, queue)

    def _extend(self, ticket: Ticket, queue: _Queue) -> None:
        now = time.monotonic()
        row = queue.holders.get(ticket) or queue.waiters.get(ticket)
        if row is None:
            return self.tell(ticket.gone, GONE)
        row.deadline = now + self.lease
        if ticket in queue.holders:
            self.tell(ticket.granted, now)
        else:
            self.tell(ticket.queued, now, queue.soonest - now)

    def withdraw(self, ticket: Ticket) -> None:
        with self._queue(ticket.name) as queue:
            self.tell(ticket.withdrawn, queue.remove(ticket) is None)

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        with self._queue(name) as queue:
            return [
                Entry.stored(row.owner.settings.label, ticket.limit, row.fence, row.since, ticket)
                for ticket, row in islice(queue.rows(), most)
            ]

    async def names(self, prefix: str) -> list[str]:
        with _mutex:
            names = [key[2] for key in _queues if key[:2] == self._scope and key[2].startswith(prefix)]
        return [name for name in names if await self.entries(name, 1)]

    async def evict(self, name: str, entries: list[Entry]) -> None:
        with self._queue(name) as queue:
            for entry in entries:
                if row := queue.remove(entry._key):
                    row.owner.tell(entry._key.gone, GONE)

    async def connect(self) -> None:
        """There is no server to reach."""

    def trouble(self, name: str) -> None:
        """There is no server to lose."""

    async def close(self) -> None:
        """There is no connection to drop."""

    def disown(self) -> None:
        """There is no connection to share with a parent."""


def parse(url: str, namespace: str) -> Target:
    return Target("memory://", lambda settings: MemoryBackend(url, settings))
