"""SQLite: for processes on one machine. Each connection lives in a thread of its own."""

import asyncio
import operator
import os
import re
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any
from urllib.parse import parse_qsl, unquote

from ... import clock, timing
from ...core.protocol import Settings, Target
from ...errors import BackendError, BackendUnavailable
from .. import urls
from .backend import SqlBackend
from .bell import Bell
from .database import Answer, Change, Database, Done, Keys, Row
from .file import File
from .rows import Rows

# Options of a URL that tune the application's own connections
_IGNORED = {
    "timeout", "isolation_level", "detect_types", "check_same_thread", "cached_statements", "cache",
    "connection_limit", "pool_timeout", "socket_timeout",
}  # fmt: skip


class Sqlite(Database):
    polls = True

    def __init__(self, path: str, settings: Settings) -> None:
        super().__init__()
        self._file = File(path, settings.lease)
        self._rows = Rows(self._file, settings)
        self._loop = asyncio.get_running_loop()
        # Not a SimpleQueue: under gevent this thread is a greenlet, and the queue may not have been patched.
        self._jobs: deque[tuple[Callable[[], list[Row]], Done, threading.Event | None]] = deque()
        self._idle = threading.Lock()  # released to wake the thread
        self._bell = Bell(settings.owner, partial(self._deliver, self._heard))
        self._queued: Keys = {}
        self._rung = True  # the last grant from another client came by the bell
        self._unwanted: asyncio.TimerHandle | None = None  # takes the bell down
        self._hurried: threading.Event | None = None  # set once the last hurried job has been run
        threading.Thread(target=self._work, name="aiolocks sqlite", daemon=True).start()

    @classmethod
    async def open(cls, path: str, settings: Settings) -> Sqlite:
        database = cls(path, settings)
        with database.handshake():
            await database.ask(database._submit, list)
        return database

    def _work(self) -> None:
        checked = clock.now()
        while self._jobs or (self.error is None and not self._loop.is_closed()):
            left = checked + (timing.HOLDERS_LOOK if self._rows.tickets else timing.IDLE_LOOK) - clock.now()
            if left <= 0:
                self._check()
                checked = clock.now()
            elif not self._jobs:
                self._idle.acquire(timeout=left)
            else:
                job, done, ran = self._jobs.popleft()
                try:
                    self._answer(done, self._run(job))
                except Exception as error:
                    self._answer(done, error)
                if ran is not None:
                    ran.set()
        self._end()

    def _run(self, job: Callable[[], list[Row]]) -> Answer:
        """While the loop is stopped, nobody else would send a withdrawal again that has found the file busy."""
        while True:
            try:
                answer: Answer = self._file.run(job)
            except BackendUnavailable as error:
                answer = error
            if isinstance(answer, list) or self.error or self._loop.is_running() or self._loop.is_closed():
                return answer
            time.sleep(timing.RETRY)

    def _end(self) -> None:
        self._file.end()
        if self._loop.is_closed():
            self._bell.take_down()

    def _check(self) -> None:
        """Only waiters are rung, so look for what a holder should hear of before its next renewal."""
        try:
            self._file.close_if_moved()
            if self._rows.tickets and (news := self._file.run(self._rows.news)) and any(news):
                self._answer(partial(self._report, *news), [])
        except BackendError:  # renewals meet it too, and report it
            pass
        except Exception as bug:
            self._answer(lambda answer: None, bug)

    def _report(self, forgot: bool, evicted: list[str], answer: Answer) -> None:
        if self.link is not None:
            if forgot:
                self.link.listener.doubt(None)
            for key in evicted:
                self.on_push(key, 0)

    def _heard(self, grants: list[tuple[str, int]]) -> None:
        self._rung = True
        for key, fence in grants:
            self.on_push(key, fence)

    def _deliver(self, report: Callable[[Any], None], news: object) -> None:
        (self.link.listener.deliver if self.link else operator.call)(report, news)

    def _answer(self, done: Done, answer: Answer | Exception) -> None:
        bug = isinstance(answer, Exception) and not isinstance(answer, BackendError)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver, self.crash if bug else done, answer)

    def _submit(self, job: Callable[[], list[Row]], done: Done, ran: threading.Event | None = None) -> None:
        self._jobs.append((job, done, ran))
        self._wake()

    def _wake(self) -> None:
        if self._idle.locked():
            self._idle.release()

    def shut(self) -> None:
        self._bell.take_down()
        self._wake()  # the thread sees why

    def step(self, change: Change, done: Done) -> None:
        if self._loop.is_closed():  # and so the thread has ended, or is about to
            with suppress(BackendError):
                self._file.run(partial(self._rows.step, change))
            self._end()
        elif change.hurried and (self._hurried is None or self._hurried.is_set()):  # else the file is busy
            self._hurried = threading.Event()
            self._submit(partial(self._rows.step, change), done, self._hurried)
            self._hurried.wait(timing.HURRY)
        else:
            self._submit(partial(self._rows.step, change), done)

    def fetch(self, statement: str, values: Sequence[object], done: Done) -> None:
        self._submit(partial(self._rows.fetch, statement, *values), done)

    def granted(self, keys: Keys, done: Done) -> None:
        def polled(rows: Answer) -> None:
            self._rung &= not (isinstance(rows, list) and any(fence and key in self._queued for key, fence in rows))
            done(rows)

        self._submit(partial(self._rows.granted, keys), polled)

    def sweep(self, done: Done) -> None:
        self._submit(self._rows.sweep, done)

    async def changed(self, queued: Keys, quiet: float) -> None:
        """Polls are a safety net, until one finds a grant that was not rung, as an older client's is not."""

        def look() -> list[Row]:
            return self._file.changes() and self._rows.granted(queued.copy())  # the loop may alter it meanwhile

        if self._unwanted is not None:
            self._unwanted.cancel()
        self._queued, stirred = queued, clock.now() - quiet
        try:
            while queued and self.error is None and not self._bell.hang(self._file.real):
                longest = timing.SAFETY_POLL if self._bell.hung else timing.LAST_POLL
                pause = inf if self._rung else timing.FIRST_POLL + (clock.now() - stirred) / 32
                await asyncio.sleep(min(pause, longest))
                if queued and await self.ask(self._submit, look):
                    return
        finally:
            if not self._loop.is_closed():
                self._unwanted = self._loop.call_later(timing.IDLE_LOOK, self._bell.take_down)


def _path(url: str) -> str:
    """From a URL as SQLAlchemy writes it."""
    base, _, query = url.partition("?")
    host, _, path = base.removeprefix("sqlite://").partition("/")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if urls.flag(options, "uri") and path.startswith("file:"):
        path = re.sub("^file:(//(localhost)?(?=/))?", "", path)
    if host or path in ("", ":memory:") or options.get("mode") == "memory" or "\0" in unquote(path):
        raise ValueError(
            "a SQLite URL is sqlite:///relative.db or sqlite:////absolute.db; for locks within one process, use memory://"
        )
    for name, value in options.items():
        if name not in _IGNORED and (name, value) != ("mode", "rwc"):
            raise ValueError(f"the URL's option {name} is not supported for a file of locks")
    return unquote(path)


def parse(url: str, namespace: str) -> Target:
    path = _path(url)
    if sqlite3.sqlite_version_info < (3, 35):
        raise BackendError(f"SQLite 3.35 or later is needed, not {sqlite3.sqlite_version}")
    path = os.path.abspath(os.path.expanduser(path))  # now, so that a later chdir cannot split the lock
    return Target(f"sqlite:///{path}", partial(SqlBackend, f"the SQLite file {path}", partial(Sqlite.open, path)))
