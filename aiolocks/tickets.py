"""The one rule that grants tickets, and a queue as any client sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import repeat
from typing import Any, Literal

from .notes import Note

UNLIMITED = 2**31 - 1
"""A reader's limit, as the back ends store it."""

type Kind = Literal["mutex", "write", "read", "semaphore"]


def count_granted(limits: Iterable[int], permits: Iterable[int] | None = None) -> int:
    """How many tickets of a queue are granted, given their limits in order, and their permits if not all are 1.

    A ticket is granted when its permits and those ahead of it fit within every limit among them and its
    own. So the granted tickets are a prefix of the queue, and no withdrawal takes a grant back.
    """
    granted, taken, tightest = 0, 0, UNLIMITED
    for limit, wanted in zip(limits, repeat(1) if permits is None else permits, strict=False):
        taken, tightest = taken + wanted, min(tightest, limit)
        if taken > tightest:
            break
        granted += 1
    return granted


@dataclass(frozen=True, slots=True)
class Entry:
    """A ticket as any client sees it. `limit` is None for a reader; `since` is when it was placed."""

    label: str
    limit: int | None
    fence: int
    since: datetime
    key: Any = field(default=None, repr=False, compare=False)  # how the back end finds it again
    permits: int = 1
    note: str = field(default="", repr=False, compare=False)

    @property
    def waited(self) -> float:
        """For how many seconds a holder waited after `since`. A wait under a second counts as none."""
        return Note.read(self.note).waited

    @classmethod
    def stored(
        cls, label: str, limit: int, fence: int, since: float, key: object, permits: int = 1, note: str = ""
    ) -> Entry:
        placed = datetime.fromtimestamp(since).astimezone()
        return cls(label, None if limit == UNLIMITED else limit, fence, placed, key, permits, note)


@dataclass(frozen=True, slots=True)
class Queue:
    """The tickets of one name at one moment, in queue order."""

    name: str
    holders: list[Entry]
    waiters: list[Entry]

    @classmethod
    def of(cls, name: str, entries: list[Entry]) -> Queue:
        granted = count_granted((each.limit or UNLIMITED for each in entries), (each.permits for each in entries))
        return cls(name, entries[:granted], entries[granted:])
