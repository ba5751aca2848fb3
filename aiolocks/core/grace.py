"""The one rule for a server that forgets: a grace period, in which holders reclaim and nobody else enters.

The server keeps one record for its clients, as text. A back end says what it sees of the server, and swaps that
text for another. What it all means is decided here, by whichever client is looking.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from math import inf
from typing import Any

from .. import timing
from .protocol import Batch, Sighting, Visit


@dataclass(frozen=True, slots=True)
class Record:
    """One life of a server's memory, from the moment when a client first saw it. Times are the server's."""

    began: float
    ended: float  # no ticket of an earlier run was renewed after this
    floor: int  # the last fence that it remembered then
    until: float  # nobody enters sooner
    lost: bool = False  # tickets of the life before are missing, or may be
    closed: bool = True
    intact: bool = True  # it has never been open, so a holder of the life before is still the only one
    leases: dict[str, float] = field(default_factory=dict)  # those in use, and when each was last said to be

    def text(self) -> str:
        return f"{round(self.began * 1e6):x} {json.dumps(asdict(self), separators=(',', ':'))}"

    @classmethod
    def parse(cls, text: str) -> Record:
        fields = json.loads(text.partition(" ")[2])
        return cls(**{name: fields[name] for name in cls.__slots__})  # a later release may add some


class Grace:
    """What one client knows of one record. With a back end that never reports a sighting, it stays open."""

    def __init__(self, memory: dict[object, Any], key: str) -> None:
        earlier: Grace | None = memory.get(key)  # of the same client, on another event loop
        self._memory, self._key = memory, key
        self.text = ""  # as last seen on this connection
        self.highest: int = earlier.highest if earlier else 0  # of the fences seen in the life that it knows
        self.visit_at = inf
        self.ready = True  # tickets may be placed
        self.resting = True  # with no tickets, it has no reason to look
        self.closed = False  # no waiter may enter
        self.sheltered = False  # nobody has entered since a loss, if there was one
        self.reclaims = False  # the stored record lets holders take their tickets back
        self.barred_at = inf  # from when waiters are told that they must queue
        self.left = 0.0  # seconds of grace, at most
        self.stored: Record | None = None  # unless its life has ended
        self._wanted: Record | None = None
        self._known: Record | None = earlier._known if earlier else None  # the last that was open
        self._run: str = earlier._run if earlier else ""
        self._missed = False
        self._pause = timing.FIRST_BACKOFF

    def doubt(self, missed: bool = False) -> None:
        """Place nothing before another look. If `missed`, a valid holder's ticket is not there."""
        self._missed |= missed
        self.visit_at, self.ready, self.resting = -inf, False, False

    def reconnect(self) -> None:
        self.text, self._wanted = "", None  # so that the next batch brings a sighting, and amends nothing before
        self.visit_at = self.visit_at if self.ready else -inf

    def may_reclaim_after(self, batch: Batch) -> bool:
        """Whether a holder's ticket that this batch did not find may yet be taken back."""
        return self.sheltered and not (batch.reclaims and self.reclaims and batch.record == self.text)

    def stage(self) -> object:
        return self.stored and (self.stored.began, self.stored.lost, self.closed)

    def visit(self, settled: bool) -> Visit:
        self.visit_at, wanted = inf, self._wanted
        amendment = wanted.text() if wanted and wanted != self.stored else ""
        return Visit(amendment, begins=bool(amendment) and self.stored is None, settled=settled and self.closed)

    def review(self, seen: Sighting, lease: float, reclaiming: bool, now: float) -> None:
        """Decide what the record should say. It is not opened by a client that is `reclaiming` holds of its own."""
        stored = self.stored = Record.parse(seen.record) if seen.record else None
        emptied = False
        if stored is None or seen.new:
            before, self.stored = stored, None
            stored = Record(seen.now, seen.ended, seen.fence, seen.back_by, leases=before.leases if before else {})
            emptied = seen.lost or (not before and bool(seen.awaited))
            if before and before.closed and seen.now < max(before.until, before.began + _longest(before.leases, lease)):
                until, floor = max(stored.until, before.until), min(stored.floor, before.floor)  # that grace goes on
                stored, emptied = (
                    replace(stored, until=until, floor=floor, intact=before.intact),
                    emptied or before.lost,
                )
        wanted = self._testify(stored, seen, emptied, lease)
        opens = max(wanted.until, wanted.began + (seen.awaited or 0))
        # A life begins closed, for by the time that it is stored, the server may have been used and emptied again.
        if seen.now < opens or (stored.closed and reclaiming) or self.stored is None:
            wanted = replace(wanted, closed=True)
        else:
            wanted = replace(wanted, closed=False, intact=False, leases=_in_use(wanted.leases, lease, seen.now))

        agreed = wanted == self.stored
        self._missed &= not agreed
        if agreed and not wanted.closed:
            self.highest = self.highest if self._known and self._known.began == wanted.began else 1
            self._known, self._run, self._memory[self._key] = wanted, seen.run, self
        self.text, self._wanted, self.left = seen.record, wanted, max(opens - seen.now, timing.FIRST_BACKOFF)
        self.closed = wanted.closed or stored.closed
        self.ready = self.resting = agreed and not self.closed
        self.sheltered = stored.intact
        self.reclaims = self.stored is not None and stored.intact and stored.lost
        if not (wanted.closed and (wanted.lost or wanted.until <= seen.now < opens)):
            self.barred_at = inf
        else:  # a roll call is usually over before a try need hear of it
            self.barred_at = min(self.barred_at, now + timing.LAST_ANSWER * (seen.now >= wanted.until))
        self._pause = min(2 * self._pause, timing.LONGEST_BACKOFF) if self.closed and agreed else timing.GLANCE
        self.visit_at = -inf if not agreed else now + (min(self._pause, self.left) if self.closed else timing.REVISIT)

    def _testify(self, record: Record, seen: Sighting, emptied: bool, lease: float) -> Record:
        """Add what the server, or this client, knows of tickets that are lost."""
        known = self._known if self._known and self._known.began != record.began else None
        witness = self._missed or max(seen.knew, self.highest if known else 0) > record.floor
        if not witness and not emptied:
            return record
        leases = (known.leases if known else {}) | record.leases
        until = record.until
        if seen.awaited is None or seen.knew or (known and self._run != seen.run):  # no roll has every holder
            until = max(until, record.ended + _longest(leases, lease))
        if not record.closed and seen.now >= until:
            return record  # they have all run out
        return replace(record, lost=True, until=until, leases=leases)


def _longest(leases: dict[str, float], own: float) -> float:
    return max(map(float, leases), default=own)


def _in_use(leases: dict[str, float], own: float, now: float) -> dict[str, float]:
    """A client's lease is on record before it places a ticket, and is dropped well after its last."""
    kept = {lease: said for lease, said in leases.items() if now - said < 3 * timing.REVISIT + float(lease)}
    if now - kept.get(f"{own:g}", -inf) > timing.REVISIT:
        kept[f"{own:g}"] = round(now)
    return kept
