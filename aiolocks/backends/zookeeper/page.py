"""What a namespace's node holds, and the fences that follow from it."""

import json
from dataclasses import dataclass

from .connection import Stat, data_of, stat_of

MOST_BASES = 32  # a node that has outlived more raises is listed with too low a fence
_HEADER = b"aiolocks "


@dataclass(frozen=True, slots=True)
class Page:
    stat: Stat
    foreign: bool = False  # it holds another program's data, which is left alone
    run: str = ""  # in which it was made or its record's life began; none if an earlier release made it
    record: str = ""
    bases: tuple[tuple[int, int], ...] = ()  # a zxid, and the base of the nodes made after it; 0 is this very write
    owed: bool = False  # a raise has been put off
    released: float = 0  # when clients of an earlier release were last known to be about

    @classmethod
    def read(cls, answer: bytes) -> Page:
        data, stat = data_of(answer), stat_of(answer)
        if not data.startswith(_HEADER):
            return cls(stat, foreign=bool(data))
        head, _, record = data[len(_HEADER) :].decode().partition("\n")
        fields = json.loads(head)
        bases = tuple((after or stat.mzxid, base) for after, base in fields["bases"])
        return cls(stat, False, fields["run"], record, bases, fields["owed"], fields["released"])

    def data(self) -> bytes:
        fields = {"run": self.run, "bases": self.bases[-MOST_BASES:], "owed": self.owed, "released": self.released}
        return _HEADER + f"{json.dumps(fields)}\n{self.record}".encode()

    def base(self, czxid: int = 2**63) -> int:
        """What is added to a node's czxid, which alone would go back when the server does."""
        for after, base in reversed(self.bases):
            if czxid > after:
                return base
        return self.stat.ctime << 20

    def raised(self, now: float, zxid: int) -> tuple[tuple[int, int], ...]:
        # An epoch adds to a fence as much as 4 s do. Left to pile up, they would outrun a wiped ensemble's clock.
        base = (round(now * 1000) << 20) - max(zxid - (2 << 32), 0)
        return (*self.bases, (0, base)) if base > self.base() else self.bases


def fence(czxid: int, pages: list[Page]) -> int:
    """A shared path may be reached through any chroot above it. So that all agree, the greatest of their bases counts.

    The pages must have been read after the node was made.
    """
    return czxid + max((page.base(czxid) for page in pages if page.stat.czxid < czxid), default=0)
