"""Tickets as rows: each batch is one transaction."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from math import ceil, inf

from ... import clock, timing
from ...background import Chore
from ...core.protocol import (
    AGAIN,
    GONE,
    LOOK,
    PLAIN,
    WITHDRAWN,
    Batch,
    Granted,
    Listener,
    Queued,
    Result,
    Settings,
    Ticket,
    Word,
)
from ...errors import BackendError
from ...tickets import UNLIMITED, Entry
from ..link import Linked
from .database import REVOKED, Answer, Change, Database, Extra, Keys, Row, eviction


class SqlBackend(Linked[Database]):
    batch_size = early = 250
    window = 1  # so that whatever is asked for during a commit shares the next

    def __init__(
        self, where: str, connect: Callable[[Settings], Awaitable[Database]], settings: Settings, listener: Listener
    ) -> None:
        super().__init__(settings, listener, where)
        self._connect = connect
        self._namespace = settings.namespace.encode()
        self._mine = f"{settings.owner}:"  # begins the id of each of its tickets
        self._queued: Keys = {}  # to poll for
        self._swept = self._stirred = -inf
        self._poller = Chore(self._poll, "polling")

    async def dial(self, attempt: int) -> Database:
        return await self._connect(self.settings)

    def link_up(self, connection: Database) -> None:
        connection.on_push = self._pushed

    def send(self, batch: Batch) -> None:
        change, keys = Change(self.settings.owner, batch.epoch, batch.in_doubt, batch.hurried, {}, {}, {}, []), []
        change.record, change.reclaims, change.visit = batch.record, batch.reclaims, batch.visit
        for ticket, verb in batch.steps.items():
            keys.append(key := f"{self._mine}{ticket.number}")
            limit = ticket.limit
            if ticket.details is not PLAIN:
                limit //= (extra := self._extra(ticket, batch.sent)).permits
                change.stays |= ticket.details.stays > -inf
                if extra.stay or verb != "withdraw":
                    change.extras[key] = extra
            if verb == "withdraw":
                change.drop[key] = ticket.name.encode()
                self._queued.pop(key, None)
            elif verb == "renew":
                change.keep[key] = ticket.name.encode()
                if batch.reclaims and ticket.claim:
                    change.claims[key] = ticket.claim, limit
            else:
                change.put[key] = ticket.name.encode()
                change.limits.append(limit)
        batch.connection.step(change, partial(self._stepped, batch, change, keys))
        if batch.sent - self._swept > max(self.lease, timing.LEAST_SWEEP):
            self._swept = batch.sent
            batch.connection.sweep(lambda answer: None)  # the next step will meet any error again

    def _extra(self, ticket: Ticket, sent: float) -> Extra:
        details = ticket.details
        label = self.settings.label if details.label is None else details.label
        stay = ceil(max(0, details.stays - sent) * 1e6)
        return Extra(label.encode(), ticket.limit, details.permits, details.note.encode(), stay)

    def _stepped(self, batch: Batch, change: Change, keys: list[str], rows: Answer) -> None:
        if rows is None or isinstance(rows, BackendError):
            return self.listener.answered(batch, rows or [AGAIN] * len(keys))
        if change.sighting is not None:
            self.listener.sighted(batch, change.sighting)
        found = {row[0]: row for row in rows}
        results: list[Result] = []
        for key in keys:
            row = found.pop(key, None)
            if row is None and change.sighting is not None and key in change.put:
                results.append(AGAIN)
            elif row is None and key in change.drop and REVOKED + key in found:
                results.append(Word.REVOKED)
            elif row is None or row[2] or key in change.drop:
                self._queued.pop(key, None)
                results.append(GONE if row is None else WITHDRAWN if key in change.drop else Granted(row[1]))
            else:
                _, fence, _, behind, recheck = row
                results.append(Queued(fence, inf if recheck is None else recheck / 1e6, self._number(behind)))
                if batch.connection.polls:
                    self._queued[key] = change.put.get(key) or change.keep[key]
        self.listener.answered(batch, results)
        for key, fence, *_ in found.values():
            self._pushed(key, fence)
        if change.extras:
            self._nudge(change.left_to_stay())
        if self._queued:
            self._stirred = batch.sent
            self._poller.start()

    def _number(self, key: str | None) -> int | None:
        return int(key[len(self._mine) :]) if key and key.startswith(self._mine) else None

    def _pushed(self, key: str, fence: int) -> None:
        if (number := self._number(key)) is not None:
            self._queued.pop(key, None)
            self.listener.pushed(number, Granted(fence) if fence else LOOK)

    def _nudge(self, names: set[bytes]) -> None:
        """Our own poll does not see our own writes."""
        for key in [key for key, name in self._queued.items() if name in names] if names else ():
            self._pushed(key, 0)

    async def _poll(self) -> None:
        while self._queued and (database := self.link.connection) is not None:
            try:
                await database.changed(self._queued, clock.now() - self._stirred)
                for key, fence in await database.ask(database.granted, dict(self._queued)) if self._queued else ():
                    self._pushed(key, fence)
            except BackendError:  # renewals meet it too, and report it
                await asyncio.sleep(timing.RETRY)

    async def _fetch(self, statement: str, *values: object) -> list[Row]:
        return await self.link.call(
            lambda database: database.ask(database.fetch, statement, (self._namespace, *values))
        )

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        rows = await self._fetch("entries", name.encode(), most or UNLIMITED)
        return [
            Entry.stored(label.decode(), limit, fence, since / 1e6, key, permits or 1, (note or b"").decode())
            for label, limit, fence, since, key, permits, note in rows
        ]

    async def names(self, prefix: str) -> list[str]:
        await self.link.call(lambda database: database.ask(database.sweep))
        low = prefix.encode()  # no UTF-8 has the byte 0xff
        return [name.decode() for (name,) in await self._fetch("names", low, low + b"\xff")]

    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        change = eviction({entry.key: name.encode() for entry in entries}, revokes=not at_once)
        await self.link.call(lambda database: database.ask(database.step, change))
        for key in change.drop:
            self._pushed(key, 0)
        self._nudge({name.encode()})

    async def close(self) -> None:
        await super().close()
        await self._poller.stop()
