"""Tickets in this process's memory, shared by its threads and event loops."""

import asyncio
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import chain, islice
from math import inf
from typing import Any

from .. import clock
from ..core.protocol import (
    BUSY,
    GONE,
    LOOK,
    PLAIN,
    REVOKED,
    WITHDRAWN,
    Backend,
    Batch,
    Granted,
    Listener,
    Queued,
    Result,
    Settings,
    Target,
    Ticket,
)
from ..core.states import HELD, LiveTicket
from ..errors import BackendUnavailable
from ..tickets import Entry

type Scope = tuple[str, str]  # a URL and a namespace
type Key = tuple[Scope, str]


@dataclass(slots=True)
class _Row:
    owner: MemoryBackend | None  # None once nobody is to be told of it
    label: str
    fence: int
    since: float
    deadline: float
    note: str = ""
    revoked: bool = False

    def tell(self, ticket: Ticket, result: Result) -> None:
        if self.owner is not None:
            self.owner.later(self.owner.listener.pushed, ticket.number, result)


class _Queue:
    __slots__ = ("holders", "limits", "soonest", "taken", "waiters")

    def __init__(self) -> None:
        self.holders: dict[Ticket, _Row] = {}
        self.waiters: OrderedDict[Ticket, _Row] = OrderedDict()
        self.limits: dict[int, int] = {}  # how many holders have each
        self.taken = 0  # the holders' permits
        self.soonest = inf  # no ticket expires before this

    def rows(self) -> Iterator[tuple[Ticket, _Row]]:
        return chain(self.holders.items(), self.waiters.items())

    def add(self, ticket: Ticket, owner: MemoryBackend | None, label: str, deadline: float) -> _Row:
        row = self.waiters[ticket] = _Row(owner, label, _next_fence(), time.time(), deadline)
        self.soonest = min(self.soonest, deadline)
        return row

    def remove(self, ticket: Ticket) -> _Row | None:
        if ticket not in self.holders:
            return self.waiters.pop(ticket, None)
        if others := self.limits.pop(ticket.limit) - 1:
            self.limits[ticket.limit] = others
        self.taken -= ticket.details.permits
        return self.holders.pop(ticket)

    def evict(self, ticket: Ticket, at_once: bool) -> None:
        if (row := self.holders.get(ticket)) is not None:
            row.revoked = True
            row.tell(ticket, GONE)
            if at_once or row.owner is None:
                self.remove(ticket)

    def settle(self, now: float, asking: Ticket | None = None) -> None:
        """Drop the dead, then admit by the grant rule, and tell all but the ticket that is `asking`."""
        if now >= self.soonest:
            for ticket in [ticket for ticket, row in self.rows() if row.deadline <= now]:
                self.remove(ticket)
            self.soonest = min((row.deadline for _, row in self.rows()), default=inf)
        while self.waiters:
            ticket = next(iter(self.waiters))
            if self.taken + ticket.details.permits > min([ticket.limit, *self.limits]):
                return
            row = self.holders[ticket] = self.waiters.pop(ticket)
            self.limits[ticket.limit] = self.limits.get(ticket.limit, 0) + 1
            self.taken += ticket.details.permits
            if ticket is not asking:
                row.tell(ticket, Granted(row.fence))
        self.waiters.clear()  # which frees its table


_queues: dict[Key, _Queue] = {}
_stays: list[tuple[float, Key]] = []  # a heap, so that a name which is never used again goes too
_outages: list[Scope] = []
_stand_ins: list[Key] = []
_last_fence = 0
_mutex = threading.RLock()


def _next_fence() -> int:
    """By the clock too, since a database's stamps outlast this process."""
    global _last_fence
    _last_fence = max(_last_fence + 1, time.time_ns() // 1000)
    return _last_fence


def _start_afresh() -> None:
    global _mutex
    _mutex = threading.RLock()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def _settled(key: Key, now: float) -> _Queue:
    if (queue := _queues.get(key)) is None:
        return _Queue()
    queue.settle(now)
    return queue


def _store(key: Key, queue: _Queue, now: float, asking: Ticket | None = None) -> None:
    queue.settle(now, asking)
    if queue.holders:
        _queues[key] = queue
    else:
        _queues.pop(key, None)


@contextmanager
def _opened(key: Key) -> Iterator[_Queue]:
    with _mutex:
        yield (queue := _settled(key, now := clock.now()))
        _store(key, queue, now)


class MemoryBackend(Backend):
    weight = 4  # the server's work is done on the loop too

    def __init__(self, url: str, settings: Settings, listener: Listener) -> None:
        super().__init__(settings, listener)
        self._scope = (url, settings.namespace)
        self._loop = asyncio.get_running_loop()

    def later(self, report: Any, *news: object) -> None:
        """Report on a later turn of the owner's loop, as a server would."""
        with suppress(RuntimeError):  # that loop has closed
            here = asyncio._get_running_loop() is self._loop
            (self._loop.call_soon if here else self._loop.call_soon_threadsafe)(report, *news)

    def connection(self, lane: None) -> object:
        return self

    def send(self, batch: Batch) -> None:
        if _outages and self._scope in _outages:
            self.listener.failed(_outage())
        with _mutex:
            now, nudged = clock.now(), set[str]()
            results = [self._apply(ticket, verb, now, nudged) for ticket, verb in batch.steps.items()]
            while _stays and _stays[0][0] <= now:
                _store(key := heappop(_stays)[1], _settled(key, now), now)
        self.listener.answered(batch, results)

    def _apply(self, ticket: Ticket, verb: str, now: float, nudged: set[str]) -> Result:
        queue, details = _settled(key := (self._scope, ticket.name), now), ticket.details
        row = queue.holders.get(ticket) or queue.waiters.get(ticket)
        if row is None and verb in ("place", "try"):
            label = self.settings.label if details.label is None else details.label
            row = queue.add(ticket, self, label, now + self.lease)
        if row is not None and not row.revoked:
            row.owner, row.note, row.deadline = self, details.note, max(now + self.lease, details.stays)
        if verb == "withdraw" and row is not None and not row.revoked and details.stays > now:
            row.owner, row.deadline, queue.soonest = None, details.stays, min(queue.soonest, details.stays)
            heappush(_stays, (row.deadline, key))
            for waiter, its in () if ticket.name in nudged else queue.waiters.items():
                its.tell(waiter, LOOK)
            nudged.add(ticket.name)
        elif verb == "withdraw":
            queue.remove(ticket)
        _store(key, queue, now, ticket)
        if row is None or row.revoked:
            return REVOKED if row and verb == "withdraw" else GONE
        if verb == "withdraw":
            return WITHDRAWN
        if ticket in queue.holders:
            return Granted(row.fence)
        if _stand_ins and key in _stand_ins and isinstance(ticket, LiveTicket) and ticket.timeout_at < inf:
            queue.remove(ticket)  # no test should have to wait that out
            return BUSY
        return Queued(row.fence, queue.soonest - now)

    async def connect(self) -> None:
        if self._scope in _outages:
            raise _outage()

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        await self.connect()
        with _opened((self._scope, name)) as queue:
            return [
                Entry.stored(row.label, ticket.limit, row.fence, row.since, ticket, ticket.details.permits, row.note)
                for ticket, row in islice(queue.rows(), most)
            ]

    async def names(self, prefix: str) -> list[str]:
        await self.connect()
        with _mutex:
            names = [name for scope, name in _queues if scope == self._scope and name.startswith(prefix)]
        return [name for name in names if await self.entries(name, 1)]

    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        with _opened((self._scope, name)) as queue:
            for entry in entries:
                queue.evict(entry.key, at_once)


@dataclass(frozen=True, slots=True)
class Server:
    url: str

    def __call__(self, settings: Settings, listener: Listener) -> Backend:
        return MemoryBackend(self.url, settings, listener)


def parse(url: str, namespace: str) -> Target:
    return Target("memory://", Server(url))


# The faults of aiolocks.testing


def _outage() -> BackendUnavailable:
    return BackendUnavailable("no answer from memory://")


@contextmanager
def outage(scope: Scope) -> Iterator[None]:
    with _mutex:
        _outages.append(scope)
        owners = {row.owner for key, queue in _queues.items() if key[0] == scope for row in queue.waiters.values()}
    for owner in filter(None, owners):
        owner.later(owner.listener.failed, _outage())
    try:
        yield
    finally:
        _outages.remove(scope)


@contextmanager
def stand_in(scope: Scope, name: str, label: str) -> Iterator[None]:
    ticket = Ticket()
    ticket.limit, ticket.details = 1, PLAIN
    with _opened((scope, name)) as queue:
        queue.add(ticket, None, label, inf)
        _stand_ins.append((scope, name))
    try:
        yield
    finally:
        with _opened((scope, name)) as queue:
            queue.remove(ticket)
            _stand_ins.remove((scope, name))


def revoke_all(scope: Scope, name: str) -> int:
    with _opened((scope, name)) as queue:
        held = [each for each in queue.holders if isinstance(each, LiveTicket)]
        for ticket in held:
            if ticket.state is HELD:  # now, so that a thread's very next `check` fails
                ticket.reason = ticket.reason or "aiolocks.testing took it away"
            queue.evict(ticket, at_once=True)
    return len(held)
