"""The blocking side of SQLite: one connection to the file, and the steps as statements."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ... import clock, timing
from ...core.protocol import Settings
from ...errors import BackendError, BackendUnavailable
from .database import SQL, Change, Keys, Row, check_format, eviction, read

T = TypeVar("T")

_PARAMETERS = tuple("12345678")


def _now() -> int:
    """All processes share the monotonic clock, and nobody can set it."""
    return int(clock.uptime() * 1e6)


class File:
    """`mutex` is held whenever the connection is in use."""

    def __init__(self, path: str, settings: Settings) -> None:
        self.mutex = threading.Lock()
        self.where = f"the SQLite file {path}"
        self._path = path
        self._namespace = settings.namespace.encode()
        self._label = settings.label.encode()
        self._lease = round(settings.lease * 1e6)
        self._connection: sqlite3.Connection | None = None
        self._seen: object = None
        self._written = self._unwritten = 0  # the log's time, and how many looks have found it the same
        self._inode: int | None = None
        with _forking:
            _files.add(self)

    def run(self, job: Callable[[], T]) -> T | None:
        """None if other processes keep getting in first. SQLite's own wait sleeps for up to 100 ms at a time."""
        began, written = clock.now(), None
        while True:
            try:
                with self.mutex:
                    if self._connection is None:
                        self._open()
                    return job()
            except sqlite3.Error as cause:
                if getattr(cause, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                    raise BackendError(f"{self.where}: {cause}") from cause
                written = written or self._last_write()
                if (waited := clock.now() - began) > timing.BUSY_LIMIT:
                    if written != self._last_write():
                        return None
                    raise BackendUnavailable(f"another process keeps a transaction open on {self.where}") from None
                time.sleep(min(timing.FIRST_POLL / 2 + waited / 4, timing.GLANCE))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = self._seen = None

    def _open(self) -> None:
        self._connection = connection = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            connection.create_function("aiolocks_now", 0, _now)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")  # a power cut ends every holder too
            self._inode = self._identify()
            if not self.fetch("sqlite_exists"):
                try:
                    connection.executescript(f"BEGIN IMMEDIATE; {read('schema.sql')} {SQL['sqlite_schema']} COMMIT;")
                except sqlite3.OperationalError:
                    connection.rollback()
                    if not self.fetch("sqlite_exists"):  # else another process was first
                        raise
            check_format(self.where, self.fetch("version")[0][0])
            if self.fetch("sqlite_clock")[0][1] > _now():
                self.step(eviction({}))
        except BaseException:
            self.close()
            raise

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        assert self._connection is not None
        return self._connection.execute(SQL.get(statement, statement), dict(zip(_PARAMETERS, values, strict=False)))

    def fetch(self, statement: str, *values: object) -> list[Row]:
        return self._execute(statement, *values).fetchall()

    def _identify(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._path).st_ino
        return None

    def _last_write(self) -> int | None:
        with suppress(OSError):
            return os.stat(f"{self._path}-wal").st_mtime_ns
        return None

    def step(self, change: Change) -> list[Row]:
        if self._identify() != self._inode:  # deleted or replaced: newcomers will use the new file
            self.close()
            self._open()
        with self._execute("BEGIN IMMEDIATE").connection as connection:
            [(fence, latest)] = self.fetch("sqlite_clock")
            space, now, wall = self._namespace, _now(), time.time_ns() // 1000
            if now < latest:  # the machine has restarted, and every owner with it
                self._execute("sqlite_sweep", 2**62)
            rows: list[Row] = []
            for ticket, name in change.drop.items():
                if self._execute("sqlite_drop", space, name, ticket).rowcount:
                    rows.append((ticket, 0, False, None, None))
            kept = change.keep
            holders = [{"1": space, "2": name, "3": ticket, "4": now + self._lease} for ticket, name in kept.items()]
            if connection.executemany(SQL["sqlite_keep_holder"], holders).rowcount == len(kept):
                rows += [(ticket, 0, True, None, None) for ticket in kept]
                kept = {}
            for ticket, name in kept.items():
                rows += self.fetch("sqlite_keep", space, name, ticket, now + self._lease)
            for (ticket, name), limit in zip(change.put.items(), change.limits, strict=True):
                fence = max(fence + 1, wall)
                rows += self.fetch(
                    "sqlite_put", space, name, ticket, fence, limit, wall, now + self._lease, self._label
                )
            self._execute("sqlite_set_clock", fence, now)
            asked, mine = change.keep | change.put, f"{change.owner}:"
            for name in set((change.drop | kept | change.put).values()):
                if self.fetch("sqlite_crowded", space, name):
                    rows += [
                        row
                        for row in self._settle(name, now)
                        if row[0] in asked or (row[2] and row[0].startswith(mine))
                    ]
            return rows

    def _settle(self, name: bytes, now: int) -> list[Row]:
        """Drop the dead and admit those that are due. Returns a row for each ticket that was waiting."""
        self._execute("sqlite_expire", self._namespace, name, now)
        queue = self.fetch("sqlite_queue", self._namespace, name)
        recheck = min((expires for *_, expires in queue), default=now) - now
        waiting = [
            (ticket, fence, due, behind, recheck) for ticket, fence, due, behind, granted, _ in queue if not granted
        ]
        for ticket, _, due, _, _ in waiting:
            if due:
                self._execute("sqlite_admit", self._namespace, name, ticket)
        return list(waiting)

    def sweep(self) -> list[Row]:
        return self.fetch("sqlite_sweep", _now())

    def granted(self, keys: Keys) -> list[Row]:
        return [row for key, name in keys.items() for row in self.fetch("sqlite_granted", self._namespace, name, key)]

    def may_have_changed(self) -> bool:
        """A guess from the log's time of writing, at a fraction of the cost of asking SQLite.

        That time is coarse, and is set before the commit shows. So the guess is yes for a few looks
        after it moves, and now and then in any case.
        """
        if (written := self._last_write()) is None:
            return True
        self._unwritten = self._unwritten + 1 if written == self._written else 0
        self._written = written
        return self._unwritten < 4 or self._unwritten % 20 == 0

    def has_changed(self) -> bool:
        """Whether another connection has committed since the last call."""
        before, self._seen = self._seen, self.fetch("PRAGMA data_version")
        return before != self._seen


# A child that inherits an open connection believes that it has the parent's file locks, and can
# corrupt the file. So every connection is closed for a fork, and opens again on its next use.
_files: weakref.WeakSet[File] = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[File] = []


def _before_fork() -> None:
    _forking.acquire()
    _paused.extend(_files)
    for file in _paused:
        file.mutex.acquire()
        file.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop().mutex.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
