"""Tickets as rows. Whatever callers ask for while one batch is out goes into the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import TypeVar

from ...background import Chore
from ...errors import BackendError, BackendUnavailable
from ...tickets import UNLIMITED, Entry, Ticket
from ..base import GONE, Backend, Settings
from ..link import Link
from .database import Batch, Database, Row, eviction

T = TypeVar("T")

MOST_BATCH = 250
RETRY = 0.02  # seconds


class SqlBackend(Backend):
    def __init__(self, where: str, connect: Callable[[Settings, str], Awaitable[Database]], settings: Settings) -> None:
        super().__init__(settings)
        self._connect = connect
        self._namespace = settings.namespace.encode()
        self._id = f"{self.owner}:%d"
        self._link: Link[Database] = Link(self, where)
        self._tickets: dict[str, Ticket] = {}
        self._dirty: dict[Ticket, None] = {}  # each is sent the step that its state then calls for
        self._queued: dict[Ticket, None] = {}
        self._overtaken: set[Ticket] = set()  # pushed to before their placing was answered
        self._in_doubt = self._napping = False
        self._error: BackendError | None = None
        self._swept = self._stirred = 0.0
        self._writer = Chore(self._write, "database")
        self._poller = Chore(self._poll, "polling")

    # Tickets

    def place(self, ticket: Ticket) -> None:
        self._tickets[self._id % ticket.number] = ticket
        self._mark(ticket)

    def renew(self, ticket: Ticket) -> None:
        if ticket.fence:  # else its placing is under way
            self._mark(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        self._queued.pop(ticket, None)
        if ticket.sends:
            ticket.sends = 0
            self._mark(ticket)
        else:
            del self._tickets[self._id % ticket.number]
            self._dirty.pop(ticket, None)
            ticket.withdrawn()

    def _mark(self, ticket: Ticket) -> None:
        self._dirty[ticket] = None
        if self._link.connection is None:
            self._link.want()
        else:
            self._writer.start()

    async def _write(self) -> None:
        while self._dirty and (database := self._link.connection) is not None:
            tickets = list(islice(self._dirty, MOST_BATCH))
            batch = self._batch(tickets)
            sent = monotonic()
            try:
                rows = await database.step(batch)
            except BaseException as error:
                self._in_doubt = True
                self._dirty = {each: None for each in tickets if self._id % each.number in self._tickets} | self._dirty
                if not isinstance(error, BackendError):
                    raise
                await self._failed(database, tickets, error)
                continue
            self._in_doubt, self._error = False, None
            self._report(batch, rows, sent)
            if self._queued and database.polls:
                self._stirred = sent
                self._poller.start()
            elif self._napping:
                self._poller.restart()  # it finds nothing to wait for, and ends
            if sent - self._swept > max(self.lease, 5):
                self._swept = sent
                with suppress(BackendError):  # the next step will meet the same error
                    await database.sweep()
            await asyncio.sleep(0)  # the tasks just woken may have more to add

    async def _failed(self, database: Database, tickets: list[Ticket], error: BackendError) -> None:
        self._error = error
        refused = not isinstance(error, BackendUnavailable)
        for ticket in tickets if refused else ():
            ticket.refused(error)
        if database is self._link.connection:
            await asyncio.sleep(5 * RETRY if refused else RETRY)

    def _batch(self, tickets: list[Ticket]) -> Batch:
        batch = Batch(self.owner, self.generation, self._in_doubt, {}, {}, {}, [])
        for ticket in tickets:
            del self._dirty[ticket]
            keys = batch.drop if ticket.leaving else batch.keep if ticket.fence else batch.put
            keys[self._id % ticket.number] = ticket.name.encode()
            ticket.sends += 1
            if keys is batch.put:
                batch.limits.append(ticket.limit)
        return batch

    def _report(self, batch: Batch, rows: Sequence[Row], sent: float) -> None:
        found = {row[0]: row for row in rows}
        for key in batch.drop:
            ticket = self._tickets.pop(key)
            self._dirty.pop(ticket, None)
            ticket.withdrawn(found.pop(key, None) is None and ticket.sends == 1)
        for key in batch.keep | batch.put:
            ticket, row = self._tickets[key], found.pop(key, None)
            if ticket.leaving:
                continue
            if row is None:
                ticket.gone(GONE)
                continue
            _, fence, granted, behind, recheck = row
            ticket.fence = ticket.fence or fence
            if granted:
                self._queued.pop(ticket, None)
                ticket.granted(sent)
                continue
            if ahead := self._tickets.get(behind):
                ahead.followed_by(ticket)
            self._queued[ticket] = None
            ticket.queued(sent, recheck and recheck / 1e6)
        for key, fence, *_ in found.values():
            self._pushed(key, fence)
        while self._overtaken:
            if not (ticket := self._overtaken.pop()).leaving:
                self.renew(ticket)

    def _pushed(self, key: str, fence: int) -> None:
        ticket = self._tickets.get(key)
        if ticket is None or ticket.leaving:
            return
        if not ticket.fence:
            self._overtaken.add(ticket)
        elif ticket.fence == fence:
            self._queued.pop(ticket, None)
            ticket.admitted()
        else:
            self.renew(ticket)

    async def _poll(self) -> None:
        while self._queued and (database := self._link.connection) is not None:
            try:
                self._napping = True
                try:
                    await database.changed(monotonic() - self._stirred)
                finally:
                    self._napping = False
                keys = {self._id % each.number: each.name.encode() for each in self._queued}
                for key, fence in await database.granted(keys):
                    self._pushed(key, fence)
            except BackendError:  # renewals meet it too, and report it
                await asyncio.sleep(RETRY)

    # As the link's owner

    async def dial(self, attempt: int) -> Database:
        return await self._connect(self.settings, self.owner)

    def needs_link(self) -> bool:
        return bool(self._tickets)

    def link_up(self, connection: Database) -> None:
        connection.on_push = self._pushed
        self._dirty = dict.fromkeys(self._tickets.values())
        if self._dirty:
            self._writer.start()

    def link_down(self) -> None:
        self.generation += 1

    def link_failed(self, error: BackendError) -> None:
        for ticket in list(self._tickets.values()):
            ticket.refused(error)

    # Questions

    async def connect(self) -> None:
        await self._link.ready()

    async def _ask(self, question: Callable[[Database], Awaitable[T]]) -> T:
        await asyncio.sleep(0)  # behind any withdrawal that the caller has just made
        return await self._link.call(question)

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        rows = await self._ask(
            lambda database: database.fetch("entries", self._namespace, name.encode(), most or UNLIMITED)
        )
        return [
            Entry.stored(label.decode(), limit, fence, since / 1e6, key) for label, limit, fence, since, key in rows
        ]

    async def names(self, prefix: str) -> list[str]:
        await self._ask(lambda database: database.sweep())
        low = prefix.encode()  # no UTF-8 has the byte 0xff
        rows = await self._ask(lambda database: database.fetch("names", self._namespace, low, low + b"\xff"))
        return [name.decode() for (name,) in rows]

    async def evict(self, name: str, entries: list[Entry]) -> None:
        batch = eviction({entry._key: name.encode() for entry in entries})
        await self._ask(lambda database: database.step(batch))
        for entry in entries:  # our own poll does not see our own writes
            self._pushed(entry._key, 0)
        for ticket in [ticket for ticket in self._queued if ticket.name == name]:
            self.renew(ticket)

    def trouble(self, name: str) -> BackendError | None:
        return self._link.error or self._error

    async def close(self) -> None:
        await self._link.close()
        await self._writer.stop()
        await self._poller.stop()

    def disown(self) -> None:
        self._link.disown()
