"""SQLite: for processes on one machine. Each connection lives in a thread of its own."""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from ...errors import BackendError, BackendUnavailable
from ..base import Settings, Target
from ..watchdog import Watchdog
from .backend import SqlBackend
from .database import SQL, Batch, Database, Keys, Row, check_format, eviction, read

T = TypeVar("T")

FIRST_POLL, LAST_POLL = 0.0002, 0.005  # seconds between looks for another process's commit
BUSY_LIMIT = 0.25  # seconds of waiting for another process's transaction before that counts as an outage

_PARAMETERS = tuple("12345678")


def _now() -> int:
    """All processes share the monotonic clock, and nobody can set it."""
    return time.monotonic_ns() // 1000


class File:
    """The blocking side. `mutex` is held whenever the connection is in use."""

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

    def run(self, job: Callable[[], T]) -> T:
        """SQLite's own wait for a busy file sleeps for up to 100 ms at a time, so this one is used."""
        began = time.monotonic()
        while True:
            try:
                with self.mutex:
                    if self._connection is None:
                        self._open()
                    return job()
            except sqlite3.Error as cause:
                if getattr(cause, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                    raise BackendError(f"{self.where}: {cause}") from cause
                if (waited := time.monotonic() - began) > BUSY_LIMIT:
                    raise BackendUnavailable(f"another process keeps a transaction open on {self.where}") from None
                time.sleep(min(0.0001 + waited / 4, 0.002))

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

    def step(self, batch: Batch) -> list[Row]:
        if self._identify() != self._inode:  # deleted or replaced: newcomers will use the new file
            self.close()
            self._open()
        with self._execute("BEGIN IMMEDIATE").connection as connection:
            [(fence, latest)] = self.fetch("sqlite_clock")
            space, now, wall = self._namespace, _now(), time.time_ns() // 1000
            if now < latest:  # the machine has restarted, and every owner with it
                self._execute("sqlite_sweep", 2**62)
            rows: list[Row] = []
            for ticket, name in batch.drop.items():
                if self._execute("sqlite_drop", space, name, ticket).rowcount:
                    rows.append((ticket, 0, False, None, None))
            kept = batch.keep
            holders = [{"1": space, "2": name, "3": ticket, "4": now + self._lease} for ticket, name in kept.items()]
            if connection.executemany(SQL["sqlite_keep_holder"], holders).rowcount == len(kept):
                rows += [(ticket, 0, True, None, None) for ticket in kept]
                kept = {}
            for ticket, name in kept.items():
                rows += self.fetch("sqlite_keep", space, name, ticket, now + self._lease)
            for (ticket, name), limit in zip(batch.put.items(), batch.limits, strict=True):
                fence = max(fence + 1, wall)
                rows += self.fetch(
                    "sqlite_put", space, name, ticket, fence, limit, wall, now + self._lease, self._label
                )
            self._execute("sqlite_set_clock", fence, now)
            asked, mine = batch.keep | batch.put, f"{batch.owner}:"
            for name in set((batch.drop | kept | batch.put).values()):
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

    def granted(self, keys: Keys) -> list[Row]:
        return [row for key, name in keys.items() for row in self.fetch("sqlite_granted", self._namespace, name, key)]

    def may_have_changed(self) -> bool:
        """A guess from the log's time of writing, at a fraction of the cost of asking SQLite.

        That time is coarse, and is set before the commit shows. So the guess is yes for a few looks
        after it moves, and now and then in any case.
        """
        try:
            written = os.stat(f"{self._path}-wal").st_mtime_ns
        except OSError:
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


class Sqlite(Database):
    polls = True

    def __init__(self, file: File) -> None:
        self.on_lost = lambda error: None
        self.watchdog = Watchdog(lambda: False, lambda: None)  # a file does not go dark
        self._file = file
        self._loop = asyncio.get_running_loop()
        # Not a SimpleQueue: in Python 3.11, its `get` waits for ever if a short timeout passes too soon.
        self._jobs: deque[tuple[Callable[[], Any] | None, asyncio.Future[Any]]] = deque()
        self._bell = threading.Lock()  # released to wake the thread
        threading.Thread(target=self._work, name="aiolocks sqlite", daemon=True).start()

    @classmethod
    async def open(cls, path: str, settings: Settings, owner: str) -> "Sqlite":
        database = cls(File(path, settings))
        try:
            await database._submit(lambda: None)
        except BaseException:
            database.abort()
            raise
        return database

    def _work(self) -> None:
        """Runs the jobs. Between them, while someone awaits a change, it looks for one."""
        watcher: asyncio.Future[None] | None = None
        pause = next_look = 0.0
        while (self.error is None or self._jobs) and not self._loop.is_closed():
            if watcher is not None and time.monotonic() >= next_look:
                pause = min(pause * 1.5, LAST_POLL)
                next_look = time.monotonic() + pause
                if watcher.done() or self._look(quiet=pause == LAST_POLL):
                    self._answer(watcher.set_result, None)
                    watcher = None
            if not self._jobs:
                self._bell.acquire(timeout=max(0, next_look - time.monotonic()) if watcher else 1)
                continue
            job, future = self._jobs.popleft()
            pause = FIRST_POLL
            next_look = min(next_look, time.monotonic() + pause) if watcher else time.monotonic() + pause
            if job is None:
                watcher = future
                continue
            try:
                self._answer(future.set_result, self._file.run(job))
            except Exception as error:
                self._answer(future.set_exception, error)
        with self._file.mutex:
            self._file.close()

    def _look(self, quiet: bool) -> bool:
        try:
            return (not quiet or self._file.may_have_changed()) and self._file.run(self._file.has_changed)
        except BackendError:  # renewals meet it too, and report it
            return False

    def _ring(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def _answer(self, settle: Any, value: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: settle.__self__.done() or settle(value))

    async def _submit(self, job: Callable[[], T] | None) -> T:
        if self.error is not None:
            raise self.error.about(None)
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.append((job, future))
        self._ring()
        return await future

    async def step(self, batch: Batch) -> Sequence[Row]:
        return await self._submit(partial(self._file.step, batch))

    async def fetch(self, statement: str, *values: object) -> Sequence[Row]:
        return await self._submit(partial(self._file.fetch, statement, *values))

    async def granted(self, keys: Keys) -> Sequence[Row]:
        return await self._submit(partial(self._file.granted, keys))

    async def changed(self, quiet: float) -> None:
        await self._submit(None)

    async def sweep(self) -> None:
        await self._submit(lambda: self._file.fetch("sqlite_sweep", _now()))

    def abort(self, error: BackendError | None = None) -> None:
        if self.error is None:
            self.error = error = error or BackendUnavailable(f"{self._file.where}: closed")
            self._ring()
            self.on_lost(error)

    def fileno(self) -> int:
        return -1


def parse(url: str, namespace: str) -> Target:
    host, _, path = url.removeprefix("sqlite://").partition("/")
    if host or path in ("", ":memory:") or "?" in path or "\0" in unquote(path):
        raise ValueError(
            "a SQLite URL is sqlite:///relative.db or sqlite:////absolute.db, with no options;"
            " for locks within one process, use memory://"
        )
    if sqlite3.sqlite_version_info < (3, 35):
        raise BackendError(f"SQLite 3.35 or later is needed, not {sqlite3.sqlite_version}")
    path = os.path.abspath(os.path.expanduser(unquote(path)))  # now, so that a later chdir cannot split the lock
    return Target(f"sqlite:///{path}", partial(SqlBackend, f"the SQLite file {path}", partial(Sqlite.open, path)))
