"""How a client of a SQLite file tells another of a grant: through a named pipe that the waiter keeps beside the file.

It needs only the folder, so it works between users and containers. A ring may be lost, and then a poll finds the grant.
"""

import asyncio
import errno
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from stat import S_IMODE, S_ISFIFO

_SUFFIX = "-bell-"
_OWNER = "[0-9a-f]{20}"


def _open(path: str, mode: int = os.O_RDWR) -> int:
    """Whoever has it open for reading too meets neither an end of file nor SIGPIPE."""
    if sys.platform == "win32" or not S_ISFIFO(os.lstat(path).st_mode):
        raise FileNotFoundError(path)
    return os.open(path, mode | os.O_NONBLOCK | os.O_NOFOLLOW)


def ring(file: str, grants: Iterable[tuple[str, int]]) -> None:
    """A fence of 0 only tells a waiter to look again."""
    for ticket, fence in grants:
        if re.fullmatch(_OWNER, owner := ticket.partition(":")[0]):
            with suppress(OSError), open(_open(file + _SUFFIX + owner), "wb", buffering=0) as pipe:
                pipe.write(f"{ticket} {fence}\n".encode())


def sweep(file: str) -> None:
    """Remove the bells of the dead."""
    folder, name = os.path.split(file + _SUFFIX)
    with suppress(OSError):
        for each in filter(re.compile(re.escape(name) + _OWNER).fullmatch, os.listdir(folder)):
            try:
                os.close(_open(path := os.path.join(folder, each), os.O_WRONLY))
            except OSError as error:
                with suppress(OSError):
                    if error.errno == errno.ENXIO:  # nobody reads it
                        os.unlink(path)


class Bell:
    """One client's. It is used on the event loop, or once that has closed."""

    def __init__(self, owner: str, heard: Callable[[list[tuple[str, int]]], None]) -> None:
        self.hung: list[tuple[str, int]] = []  # its path and descriptor, if it is up
        self._owner = owner
        self._heard = heard
        self._loop = asyncio.get_running_loop()

    def hang(self, file: str) -> bool:
        """Returns whether it is newly up, and so may have missed a ring."""
        path = file + _SUFFIX + self._owner
        if sys.platform == "win32" or any(path == where and os.fstat(pipe).st_nlink for where, pipe in self.hung):
            return False
        self.take_down()
        with suppress(OSError):
            status = os.stat(file)
            with suppress(FileExistsError):
                os.mkfifo(path, 0o600)
            self.hung.append((path, pipe := _open(path)))
            self._loop.add_reader(pipe, self._read, pipe)
            for owner in -1, status.st_uid:  # so that just those may ring who may write the file
                with suppress(OSError):
                    os.fchown(pipe, owner, status.st_gid)
            os.fchmod(pipe, S_IMODE(status.st_mode))
        return bool(self.hung)

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            grants = re.findall(rb"(\w+:\d+) (\d+)\n", os.read(pipe, 1 << 20))
            self._heard([(ticket.decode(), int(fence)) for ticket, fence in grants])

    def take_down(self) -> None:
        with suppress(IndexError):
            path, pipe = self.hung.pop()
            if not self._loop.is_closed():
                self._loop.remove_reader(pipe)
            os.close(pipe)
            with suppress(OSError):
                os.unlink(path)
