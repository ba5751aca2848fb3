"""The namespace's node: the record that it keeps, and what this client can tell of a server that has forgotten.

Every client watches the node, and an event precedes any later reply. So a client can judge staleness by itself.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from ... import clock, timing
from ...core.grace import Record
from ...core.protocol import Sighting, Visit
from ...errors import BackendUnavailable
from ...observers import log
from .connection import BAD_VERSION, NO_NODE, SYNC, WATCH, Answer, Channel, write
from .page import Page

# A fence may have another chroot's base, so it shows nothing of the server. Zxids do, on a scale above every fence.
_ABOVE_FENCES = 2**64
_PROOF = 2**66


@dataclass(frozen=True, slots=True)
class Arrival:
    """What a handshake has found. Times are the server's."""

    page: Page
    run: str
    alone: bool  # it is no ensemble
    zxid: int  # the last before this client came
    first_seen: float  # when any client first saw this run
    offset: float  # of the server's clock from ours
    tally: int | None  # the version of the chroot's node of runs
    ephemerals: list[str] | None  # of a resumed session, if the server can list them
    began: float  # on our clock


class Root:
    page: Page
    _arrival: Arrival

    def __init__(self, path: str) -> None:
        self.path = path
        self.record = ""
        self.current: str | None = None  # the record, unless every batch is stale
        self.reading = 0  # the xid of a request for the changed node, before which nothing is answered or pushed
        self.when_read: list[Callable[[], None]] = []
        self.unseen = False  # the record has changed, so nothing is pushed until that has been reported
        self._new = False
        self._knew = 0
        self._stirred = -1  # the last version that this connection has written over
        self._remade = False  # in this run, so its base is the clock's already
        self._offset, self._noted = 0.0, -inf
        self._channel: Channel | None = None
        self._private: Page | None = None  # what this client would have written, had it been allowed

    def arrive(self, channel: Channel, arrival: Arrival, proof: bool) -> None:
        """`proof` says that the server is not as this client left it."""
        last, self._channel = self._channel, channel
        before, record, was_new = self.page if last else arrival.page, self.record, self._new
        self._arrival, self._offset, self.when_read, self._stirred = arrival, arrival.offset, [], -1
        self._load(arrival.page, arrival.run)
        remade = self.page.stat.ctime != before.stat.ctime
        if last and (remade or (record and (self._new or _life(record) != _life(self.record)))):
            # Nobody has entered in a life that has not opened, and what this client knew before is still the question.
            if remade or not (was_new or Record.parse(record).closed):
                self._knew = _ABOVE_FENCES + before.base() + last.zxid
            self._knew = _PROOF if proof else self._knew
            self._remade = self.page.stat.ctime > before.stat.ctime and not self._new

    def _load(self, page: Page, run: str | None = None) -> None:
        """With no `run`, the page was written while this connection stood, and so in this run."""
        self.page, self.reading = page, 0
        if self._private is not None and self._private.stat[:4] == page.stat[:4]:
            page = self._private
        self.record, self._new = page.record, bool(run and page.run) and page.run != run
        self.current = None if self._new else self.record or None
        self._offset = max(self._offset, page.stat.mtime / 1000 - clock.now())

    def changed(self, channel: Channel, doubt: Callable[[], None]) -> None:
        """A `stir` leaves the record as it was. Those may come faster than a distant client can read."""

        def read(answer: Answer) -> None:
            if isinstance(answer, int):
                return channel.abort(BackendUnavailable(f"{channel.where}: the namespace's node has gone"))
            before = self.current
            self._load(Page.read(answer))
            self.unseen |= (differs := self.current != before)
            for waiting in self.when_read:
                waiting()
            self.when_read.clear()
            if differs:
                doubt()

        channel.request(WATCH, self.path, read)
        self.reading = channel.xid

    def sighting(self) -> Sighting:
        arrival, page, self.unseen = self._arrival, self.page, False
        return Sighting(
            self.record,
            self.now(),
            _ABOVE_FENCES + page.base() + arrival.zxid if self.record else 0,
            self._new,
            lost=False,
            ended=max(arrival.first_seen, page.stat.ctime / 1000),
            back_by=arrival.first_seen + timing.RETURN,
            run=arrival.run,
            knew=self._knew,
        )

    def visit(self, channel: Channel, record: str, visit: Visit) -> None:
        if not visit.amendment or self.reading or record != self.record:
            return channel.request(SYNC, "/")
        page, now = self.page, self.now()
        run = self._arrival.run if visit.begins else page.run
        released = page.released if page.run else now
        bases, owed = page.bases, page.owed or run != page.run
        # Any new run may be a restore. But clients of an earlier release know only the first base, so while they
        # may be about, it is raised only for a loss that is known.
        if owed and (Record.parse(visit.amendment).lost or (visit.begins and now > released + timing.ROLLING_DEPLOY)):
            bases, owed = bases if self._remade else page.raised(now, channel.zxid), False
        self._write(channel, Page(page.stat, page.foreign, run, visit.amendment, bases, owed, released))

    def met_released(self, channel: Channel) -> None:
        """A client of an earlier release has a ticket."""
        now = self.now()
        known = self.current and not self.reading and not self._private
        if known and now > max(self.page.released, self._noted) + timing.NOTE_RELEASED:
            self._noted = now
            self._write(channel, replace(self.page, released=now))

    def stir(self, channel: Channel, page: Page) -> bool:
        """Write the node as it is, if it is ours to write. Clients of every release then list their queues again.

        Any other write since the `page` was read makes this one fail, and does as well for a twin that is older.
        """
        if not page.foreign:
            channel.request(write(page.data(), page.stat.version), self.path)
            self._stirred = page.stat.version
        return not page.foreign

    def is_outdated(self) -> bool:
        """Whether the node is known to have been written since `page` was read."""
        return bool(self.reading) or self._stirred >= self.page.stat.version

    def _write(self, channel: Channel, page: Page) -> None:
        if page.foreign:
            return self._keep_private(page)
        channel.request(write(page.data(), page.stat.version), self.path, partial(self._written, page))

    def _written(self, page: Page, answer: Answer) -> None:
        if isinstance(answer, int) and answer not in (BAD_VERSION, NO_NODE) and not self.reading:
            self._keep_private(page)

    def _keep_private(self, page: Page) -> None:
        """The client heeds what others write, and between their writes, what it knows itself."""
        if self._private is None:
            message = "cannot write to %s, so other clients will not hear from this one if the server loses tickets"
            asyncio.get_running_loop().call_soon(log, logging.WARNING, message, self.path)
        self._private = replace(page, run=self._arrival.run)
        self._load(self.page)

    def now(self) -> float:
        """The server's time, give or take our clock's drift."""
        return clock.now() + self._offset


def _life(record: str) -> float | None:
    return Record.parse(record).began if record else None
