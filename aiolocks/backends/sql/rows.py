"""A batch as one transaction on a SQLite file, and how it tells that the file has forgotten.

Each step raises the file's *serial*, and a client with tickets keeps a mark at that of its last. So a file that lacks a
step on which somebody relies has a mark above its serial, whatever was done to it. The serial is then raised above all
marks, and those below it are the roll.
"""

import time
from contextlib import closing
from dataclasses import dataclass

from ...core.protocol import Settings, Sighting
from ...tickets import UNLIMITED
from . import bell
from .database import REVOKED, SQL, Change, Keys, Row
from .file import File
from .timebase import own_skew, unreachable


@dataclass(slots=True)
class State:
    """The one row of `aiolocks_clock`."""

    fence: int
    latest: int
    skew: int | None
    inode: str
    serial: int
    roll: int
    record: str
    evictions: int


class Rows:
    """One client's. Its methods are jobs for `File.run`."""

    def __init__(self, file: File, settings: Settings) -> None:
        self.tickets: set[str] = set()  # those that it has placed, and not withdrawn
        self._file = file
        self._namespace = settings.namespace.encode()
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._fence = self._evictions = 0  # as last seen
        self._record, self._roll = "", 0  # as last reported

    def step(self, change: Change) -> list[Row]:
        file, marks, visit = self._file, self._file.marks, change.visit
        change.sighting, withdrawn = None, (change.drop if change.owner else {}).keys()
        with file.transaction():
            state = self._begin()
            if change.put or change.keep or not self.tickets <= withdrawn:
                marks.add(state.serial)
            file.verify()  # after the mark, which a client of any later file is thus sure to see
            current = change.record == state.record and state.roll == self._roll  # it may have gone missing twice
            stale, remembered = not (current and state.record), state.fence
            if visit and current and visit.amendment:
                state.record = visit.amendment
            if visit or not stale:
                state.fence = max(state.fence, self._fence)  # in case the wall clock has gone back too
            rows = self._apply(change, state, stale)
            rings = [(row[0], row[1]) for row in rows if row[2]] + self._nudge(change)
            state.evictions += not change.owner
            file.execute("sqlite_set_state", state.fence, state.latest, state.serial, state.record, state.evictions)
        mine = f"{change.owner}:"
        bell.ring(file.real, [ring for ring in rings if not ring[0].startswith(mine)])
        if not self.tickets:
            self._evictions = state.evictions
        self._fence = max(self._fence, state.fence)
        self.tickets.update(change.keep, () if stale else change.put)
        self.tickets.difference_update(withdrawn)
        # The last mark goes only now: had this file been deleted, it might be on the roll of the next.
        called = [] if visit and visit.settled and not stale else [each for each in marks.serials if each < state.roll]
        marks.keep([*called, state.serial] if self.tickets else [])
        missed = stale and (change.keep or change.put or not withdrawn <= {row[0] for row in rows})
        if change.owner and (visit or missed):
            change.sighting, self._record, self._roll = self._sighting(state, remembered), state.record, state.roll
        return rows

    def _begin(self) -> State:
        """The state with this step's time and serial. If the file has forgotten, its record goes and a roll begins."""
        file = self._file
        state = State(*file.fetch("sqlite_state")[0])
        skew = own_skew() if state.skew is None else state.skew
        now = file.time.follow(skew)
        if void := unreachable(state.latest, now):  # its content is from before the machine started
            file.void(now)
        ahead = file.marks.highest(state.serial + 1)
        state.latest = now if void else max(now, state.latest)
        # The time is in it so that a file which is made anew is ahead of the backups of the one before.
        state.serial = max(state.serial, ahead, (now >> 7) % 2**40) + 1
        if void or ahead or state.inode != file.inode:
            if state.inode or file.marks.highest(1):  # else it is only new to us, and older clients may be waiting
                file.execute("sqlite_drop_waiters")  # or one might be admitted in the place of a holder
            state.record, state.roll = "", state.serial
            state.serial += 1
            file.execute("sqlite_forget", skew, file.inode, state.roll)
        return state

    def _sighting(self, state: State, fence: int) -> Sighting:
        marks, now = self._file.marks, state.latest / 1e6
        awaited = max(marks.longest_lease(), self._lease / 1e6 * bool(self.tickets))
        awaited *= bool(marks.highest(1, state.roll))
        return Sighting(state.record, now, fence, False, bool(awaited), now, now, awaited if marks.folders else None)

    def _apply(self, change: Change, state: State, stale: bool) -> list[Row]:
        file, space, now, expires = self._file, self._namespace, state.latest, state.latest + self._lease
        wall, rows, extras = time.time_ns() // 1000, list[Row](), change.extras
        for ticket, name in change.drop.items():
            if change.revokes:
                file.execute("sqlite_revoke", space, name, ticket, REVOKED + ticket.removeprefix(REVOKED))
                continue
            stays = ticket in extras and file.fetch("sqlite_keep", space, name, ticket, now + extras[ticket].stay)
            if stays or file.execute("sqlite_drop", space, name, ticket).rowcount:
                rows.append((ticket, 0, False, None, None))
            elif file.execute("sqlite_drop", space, name, REVOKED + ticket).rowcount:
                rows.append((REVOKED + ticket, 0, False, None, None))
        kept, put = change.keep, {} if stale else change.put
        if kept and file.keep_holders(space, kept, expires):
            rows += [(ticket, 0, True, None, None) for ticket in kept]
            kept = {}
        for ticket, name in kept.items():
            found = file.fetch("sqlite_keep", space, name, ticket, expires)
            if not found and not stale and ticket in change.claims:
                fence, admits = change.claims[ticket]
                label, limit, permits, *_ = extras.get(ticket) or (self._label, admits, 1)
                values = space, name, ticket, fence, admits, wall, expires, label, REVOKED + ticket, limit, permits
                found = file.fetch("sqlite_reclaim", *values)
                self._detail(change, {ticket: name}, now, wall)  # before the next claim counts its permits
            rows += found
        for (ticket, name), limit in zip(put.items(), change.limits, strict=False):
            state.fence = max(state.fence + 1, wall)
            label = extras[ticket].label if ticket in extras else self._label
            rows += file.fetch("sqlite_put", space, name, ticket, state.fence, limit, wall, expires, label)
        asked = change.keep | put
        if extras:
            self._detail(change, change.drop | asked, now, wall)
        waiting: dict[bytes, list[Row]] = {name: [] for name in (change.drop | kept | put).values()}
        for row in rows:
            if row[0] in asked and not row[2]:
                waiting[asked[row[0]]].append(row)
        return rows + [row for name, ours in waiting.items() for row in self._settle(name, now, ours)]

    def _nudge(self, change: Change) -> list[tuple[str, int]]:
        """Mark the waiters behind a stay. Only the first need be rung, since its look admits all who are due."""
        nudges = []
        for name in change.left_to_stay():
            self._file.execute("sqlite_nudge", self._namespace, name)
            with closing(self._file.execute("sqlite_waiters", self._namespace, name)) as waiters:
                nudges += [(ticket, 0) for ticket, *_ in waiters.fetchmany(1)]
        return nudges

    def _detail(self, change: Change, keys: Keys, now: int, wall: int) -> None:
        for ticket in keys.keys() & change.extras.keys():
            key, (_, limit, permits, note, stay) = (self._namespace, keys[ticket], ticket), change.extras[ticket]
            self._file.execute("sqlite_detail", *key, limit, permits, wall + stay if stay else None, note)
            if stay > self._lease:
                self._file.fetch("sqlite_keep", *key, now + stay)

    def _settle(self, name: bytes, now: int, ours: list[Row]) -> list[Row]:
        """Drop the dead and admit those that are due. Returns a row for each of `ours`, and then for each admitted."""
        file, queue = self._file, (self._namespace, name)
        [(soonest,)] = file.fetch("sqlite_soonest", *queue)
        if soonest is None:
            return []
        if soonest <= now:
            file.execute("sqlite_expire", *queue, now)
            return self._settle(name, now, ours)
        if due := self._due(name):
            file.execute("sqlite_admit", *queue, due[-1][1])
        return [
            (ticket, fence, False, file.fetch("sqlite_behind", *queue, fence)[0][0], soonest - now)
            for ticket, fence, *_ in ours
            if not due or fence > due[-1][1]
        ] + due

    def _due(self, name: bytes) -> list[Row]:
        """The grant rule, from the holders on. Readers that hold are counted only against a limit, and up to it."""
        file, queue, due = self._file, (self._namespace, name), list[Row]()
        [(taken, tightest, uncounted)] = file.fetch("sqlite_holders", *queue)
        with closing(file.execute("sqlite_waiters", *queue)) as waiters:
            for ticket, fence, limit, permits in waiters:
                taken, tightest = taken + permits, min(tightest, limit)
                if uncounted and tightest < UNLIMITED:
                    taken, uncounted = taken + file.fetch("sqlite_readers", *queue, tightest)[0][0], False
                if taken > tightest:
                    break
                due.append((ticket, fence, True, None, 0))
        return due

    def fetch(self, statement: str, *values: object) -> list[Row]:
        self._file.verify()
        return self._file.fetch(SQL.get(f"sqlite_{statement}", statement), *values)

    def sweep(self) -> list[Row]:
        bell.sweep(self._file.real)
        return self._file.fetch("sqlite_sweep", self._file.time.now())

    def granted(self, keys: Keys) -> list[Row]:
        """A client's tickets queue in the order of their numbers, so there is no news behind one that has none."""
        rows, quiet = list[Row](), set()
        for key in sorted(keys, key=lambda key: (len(key), key)):
            if (name := keys[key]) not in quiet:
                for fence, news in self._file.fetch("sqlite_granted", self._namespace, name, key):
                    rows.append((key, fence)) if news else quiet.add(name)
        return rows

    def news(self) -> tuple[bool, list[str]]:
        """Whether the file may have forgotten, and the tickets that may have been evicted."""
        state = State(*self._file.fetch("sqlite_state")[0])
        evicted, self._evictions = state.evictions != self._evictions, state.evictions
        behind = state.inode != self._file.inode or state.serial < max(self._file.marks.serials, default=0)
        return behind or state.record != self._record, list(self.tickets) if evicted else []
