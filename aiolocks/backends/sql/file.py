"""The blocking side of SQLite: one connection, to the file and the logs that newcomers would find."""

import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from stat import S_ISREG

from ... import clock, timing
from ...errors import BackendError, BackendUnavailable
from .database import SQL, Keys, Row, check_format, read
from .marks import Busy, Inodes, Marks, mount_of
from .timebase import Timebase, boot, own_skew, unreachable

_PARAMETERS = tuple(map(str, range(1, 12)))
_SUFFIXES = "", "-wal", "-shm"
_creating = threading.Lock()  # closing the new file would drop the locks of another thread that had opened it
_turns: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()  # by path


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _create(path: str) -> None:
    """SQLite would let only the owner write, whatever the umask. Any failure is left for it to meet."""
    with _creating, suppress(OSError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def _is_busy(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Busy) or code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _is_away(error: Exception) -> bool:
    """As when its folder is being replaced."""
    return isinstance(error, FileNotFoundError) or getattr(error, "sqlite_errorname", "") == "SQLITE_CANTOPEN"


class File:
    """`mutex` is held whenever the connection or the marks are in use."""

    def __init__(self, path: str, lease: float) -> None:
        self.mutex = threading.Lock()
        self.where = f"the SQLite file {path}"
        self.marks = Marks(lease)
        self.time = Timebase()
        self.inode = ""  # as text, since it may have 64 bits
        self._path = self.real = path  # SQLite keeps the logs beside a symbolic link's target
        self._connection: sqlite3.Connection | None = None
        self._inodes: Inodes = ()  # of what is open
        self._seen: list[Row] = []
        with _forking:
            _files.add(self)
            self._turn = _turns.setdefault(path, threading.Lock())  # held only with `mutex`, and so never in a fork

    def run[T](self, job: Callable[[], T]) -> T | None:
        """None if other processes keep getting in first. SQLite's own wait sleeps for up to 100 ms at a time."""
        began, written, reopened = clock.now(), None, False
        while True:
            try:
                with self.mutex:
                    if self._connection is None:
                        self._open()
                    return job()
            except (sqlite3.Error, OSError, Busy) as cause:
                if not _is_busy(cause):
                    with self.mutex:
                        self.close()
                    if reopened:
                        kind = BackendUnavailable if self.inode and _is_away(cause) else BackendError
                        raise kind(f"{self.where}: {cause}") from cause
                    reopened = True  # for other content may have been put in its place
                    continue
                written = written or self._last_write()
                if (waited := clock.now() - began) > timing.BUSY_LIMIT:
                    if isinstance(cause, Busy):
                        raise BackendUnavailable(f"{self.where}: {cause}") from None
                    if written != self._last_write():
                        return None
                    raise BackendUnavailable(f"another process keeps a transaction open on {self.where}") from None
                time.sleep(min(timing.FIRST_POLL / 2 + waited / 4, timing.LAST_POLL))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The clients of one process take turns. Their tries would keep the GIL from the one that they wait for."""
        turn = self._turn.acquire(timeout=timing.BUSY_LIMIT)  # else SQLite's own lock decides
        try:
            with self.execute("BEGIN IMMEDIATE").connection:
                yield
        finally:
            if turn:
                self._turn.release()

    def verify(self) -> None:
        if _inode(self._path) != self._inodes[0]:
            raise OSError("it keeps being deleted or replaced")

    def close_if_moved(self) -> None:
        """Newcomers wait for this if the logs were deleted. The last to close copies their content into the file."""
        with self.mutex:
            if self._connection is not None and self._identify() != self._inodes:
                self.close()

    def close(self) -> None:
        if self._connection is None:
            return
        if self._inodes and _inode(self.real) != self._inodes[0]:
            self._unlink_logs([now == ours for now, ours in zip(self._identify(), self._inodes, strict=True)])
        self._connection.close()
        self.marks.use(self._inodes, False)
        self._connection, self._seen, self._inodes = None, [], ()

    def end(self) -> None:
        with self.mutex:
            self.close()
            self.marks.close()

    def _identify(self) -> Inodes:
        return _inode(self._path), *(_inode(self.real + suffix) for suffix in _SUFFIXES[1:])

    def _unlink_logs(self, orphaned: list[bool]) -> None:
        """SQLite would apply the logs of a file that is gone to the one in its place, and so corrupt it."""
        for suffix, orphan in zip(_SUFFIXES, orphaned, strict=True):
            if suffix and orphan:
                with suppress(OSError):
                    os.unlink(self.real + suffix)

    def _open(self) -> None:
        self.real = os.path.realpath(self._path)
        self._refuse_other_names(top := mount_of(self.real))
        self.marks.move(self._path, self.real, top)
        with self.marks.opening():
            if (mismatched := self.marks.mismatched(found := self._identify()))[0]:  # two logs would corrupt it
                raise Busy("its -wal or -shm file was deleted, and another process still has that open")
            self._unlink_logs(mismatched)
            _create(self.real)
            self._connection = sqlite3.connect(self.real, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                inode = found[0] or _inode(self.real)
                self._prepare(self._connection)
                if (inodes := self._identify())[0] != inode or None in inodes:
                    raise Busy("it keeps being deleted or replaced, or cannot be put in WAL mode")
                self._inodes, self.inode = inodes, str(inode)
                self.marks.use(inodes, True)
                self._share_logs()
                self._join()
            except BaseException:
                self.close()
                raise

    def _share_logs(self) -> None:
        """SQLite gives the logs the file's mode, but its group only if it runs as root."""
        for suffix in _SUFFIXES[1:] if sys.platform != "win32" else ():
            with suppress(OSError):
                os.lchown(self.real + suffix, -1, os.stat(self.real).st_gid)

    def _refuse_other_names(self, top: str) -> None:
        """Each name of a file has logs of its own. Whoever had it open before it got another name may go on."""
        with suppress(OSError):
            if top == self.real and os.path.isfile(top):
                raise BackendError(f"{self.where} is a mount point, so its logs are not shared: mount its folder")
            status = os.stat(self.real)
            if status.st_nlink > 1 and S_ISREG(status.st_mode) and str(status.st_ino) != self.inode:
                raise BackendError(f"{self.where} has several hard links, which share no logs: use symbolic links")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        connection.create_function("aiolocks_now", 0, self.time.now)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")  # a power cut ends every holder too
        self._create("sqlite_exists", read("schema.sql") + SQL["sqlite_schema"])
        check_format(self.where, self.fetch("version")[0][0])
        self._create("sqlite_is_extended", SQL["sqlite_extend"])

    def _create(self, exists: str, script: str) -> None:
        assert self._connection is not None
        if not self.fetch(exists):
            try:
                self._connection.executescript(f"BEGIN IMMEDIATE; {script} COMMIT;")
            except sqlite3.OperationalError:
                self._connection.rollback()
                if not self.fetch(exists):  # else another process was first
                    raise

    def _join(self) -> None:
        """The first client since the machine started gives the file its clock, and voids the tickets of the dead.

        Containers may each have a boot id of their own, and older clients store none: so it must be alone, too.
        """
        [(booted, skew, latest, tickets)] = self.fetch("sqlite_boot")
        if booted == (ours := boot()) or self.marks.is_shared(self._inodes) or self.marks.highest(1):
            if skew is not None:
                self.time.follow(skew)
            return
        behind = unreachable(latest, self.time.follow(skew := own_skew()))
        if suspect := tickets and (booted is not None or behind):
            if self._seize():
                self.void(self.time.now())
            elif booted is None:
                raise BackendError(f"this process's monotonic clock is behind that of the others on {self.where}")
        self.execute("sqlite_set_boot", ours, skew)
        if suspect:
            raise Busy("it is being opened again")  # only closing gives up all that `_seize` has locked

    def void(self, now: int) -> None:
        """The machine has restarted. Of the tickets from before, only those that were to stay go on."""
        self.execute("sqlite_outlast", now, time.time_ns() // 1000)
        self.execute("sqlite_sweep", now)

    def _seize(self) -> bool:
        """Lock out all other connections, which fails if there is one."""
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        with suppress(sqlite3.OperationalError):
            self.execute("BEGIN IMMEDIATE").connection.rollback()
            return True
        self.execute("PRAGMA locking_mode = NORMAL")
        return False

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        assert self._connection is not None
        return self._connection.execute(SQL.get(statement, statement), dict(zip(_PARAMETERS, values, strict=False)))

    def fetch(self, statement: str, *values: object) -> list[Row]:
        return self.execute(statement, *values).fetchall()

    def keep_holders(self, namespace: bytes, keys: Keys, expires: int) -> bool:
        """Renew those that are granted, and say whether all were."""
        assert self._connection is not None
        holders = [{"1": namespace, "2": name, "3": ticket, "4": expires} for ticket, name in keys.items()]
        return self._connection.executemany(SQL["sqlite_keep_holder"], holders).rowcount == len(keys)

    def _last_write(self) -> int | None:
        with suppress(OSError):
            return os.stat(f"{self.real}-wal").st_mtime_ns
        return None

    def changes(self) -> list[Row]:
        """A row if another connection has committed since the last call."""
        before, self._seen = self._seen, self.fetch("PRAGMA data_version")
        return [] if before == self._seen else self._seen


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


def _in_child() -> None:
    for file in _paused:
        file.marks.close()  # or they would outlive the parent
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
