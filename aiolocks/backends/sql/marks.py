"""What the clients of a SQLite file tell each other outside it, so that it still holds when the file is gone.

A mark is a shared lock on one byte of a folder, whose offset is the message. It leaves nothing on disk, and ends with
its process. The file itself is never locked: closing a descriptor of it would drop SQLite's own locks.
"""

import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b

if sys.platform == "linux":  # elsewhere a lock belongs to the process, whose connections could not see each other's
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
_SERIALS, _OTHERS = 2**41, 2**32  # the widths of the ranges, which fill the lower and the upper half of all offsets
_HALF = 2**62

type Inodes = tuple[int | None, ...]  # of the file and its two logs


class Busy(Exception):
    """Another client is in the way, and will soon have moved."""


def _hash(below: int, *about: object) -> int:
    return int.from_bytes(blake2b(ascii(about).encode(), digest_size=8).digest()) % below


def mount_of(path: str) -> str:
    """The innermost mount point that holds a real path, or is it."""
    points = ["/"]
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            points.append(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])))
    return max((each for each in points if f"{path}/".startswith(f"{each}/")), key=len, default="/")


class Folder:
    """The marks about one file on one folder. A client does not see its own."""

    def __init__(self, path: str, name: str) -> None:
        self.serials = _hash(_HALF // _SERIALS, name) * _SERIALS
        self._name = name
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self._descriptor)

    def range(self, *about: object) -> int:
        return _HALF + _hash(_HALF // _OTHERS - 1, self._name, *about) * _OTHERS

    def mark(self, offset: int) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, offset, 1, 0))

    def clear(self, start: int, length: int = 1) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, start, length, 0))

    def highest(self, base: int, low: int, end: int) -> int:
        """The highest mark from `low` up to `end`, all counted from `base`, or 0."""
        found = 0
        while low < end:
            asked = _FLOCK.pack(fcntl.F_WRLCK, 0, base + low, end - low, 0)
            kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, asked))
            if kind == fcntl.F_UNLCK or not length:
                break
            low = start + length - base
            found = low - 1
        return found


class Marks:
    """One client's marks: its lease, the files that it has open, and its last step's serial while it has tickets.

    They are on the file's folder. Those of the lease and the serial are also on the top of its file system, in case the
    folder is replaced too. With no folder that can be locked, nothing is marked and nothing is seen.
    """

    def __init__(self, lease: float) -> None:
        self.folders: list[Folder] = []
        self.serials: list[int] = []  # the last, and before it any that keeps it on a roll
        self._lease = min(round(lease * 1000), _OTHERS - 1)

    def move(self, path: str, real: str, top: str) -> None:
        folders = []
        with suppress(OSError):
            above = [(top, each.removeprefix(top.rstrip("/"))) for each in {path, real}]
            for where in [os.path.split(real), *above] * (sys.platform == "linux"):
                folder = Folder(*where)
                try:
                    for offset in [folder.range("lease") + self._lease, *(folder.serials + s for s in self.serials)]:
                        folder.mark(offset)
                except OSError:
                    folder.close()
                    raise
                folders.append(folder)
        if folders:  # else the folder may be about to come back
            self.close()
            self.folders = folders

    def close(self) -> None:
        while self.folders:
            self.folders.pop().close()

    __del__ = close

    # The files that are open

    @contextmanager
    def opening(self) -> Iterator[None]:
        """One client opens the file at a time, so that the logs which it then finds there are those that it has."""
        gates = [(folder, folder.range("opening")) for folder in self.folders[:1]]
        try:
            for folder, base in gates:
                folder.mark(base + 1)
                if folder.highest(base, 1, 2):
                    raise Busy("another process is stuck while opening")
            yield
        finally:
            for folder, base in gates:
                folder.clear(base + 1)

    def use(self, inodes: Inodes, used: bool) -> None:
        for folder in self.folders[:1]:
            for each in enumerate(inodes):
                (folder.mark if used else folder.clear)(folder.range(each) + 1 + _hash(_OTHERS - 1, inodes))

    def is_shared(self, inodes: Inodes) -> bool:
        return any(folder.highest(folder.range((0, inodes[0])), 1, _OTHERS) for folder in self.folders[:1])

    def mismatched(self, inodes: Inodes) -> list[bool]:
        """For each of the three, whether a client has it open with others than these."""
        ours = 1 + _hash(_OTHERS - 1, inodes)
        return [
            any(
                folder.highest(folder.range(each), *span)
                for folder in self.folders[:1]
                for span in [(1, ours), (ours + 1, _OTHERS)]
            )
            for each in enumerate(inodes)
        ]

    # The clients that have tickets

    def add(self, serial: int) -> None:
        self.serials.append(serial)
        for folder in self.folders:
            folder.mark(folder.serials + serial)

    def keep(self, serials: list[int]) -> None:
        for serial in self.serials:
            if serial not in serials:
                for folder in self.folders:
                    folder.clear(folder.serials + serial)
        self.serials = serials

    def highest(self, low: int, end: int = _SERIALS) -> int:
        """Of all clients' serials in this range, or 0."""
        found = [folder.highest(folder.serials, low, end) for folder in self.folders]
        return max(found + [serial for serial in self.serials if low <= serial < end], default=0)

    def longest_lease(self) -> float:
        """Of the other clients, or 0."""
        return max((folder.highest(folder.range("lease"), 1, _OTHERS) for folder in self.folders), default=0) / 1000
