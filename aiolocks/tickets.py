"""The one rule that grants tickets, and a queue as any client sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

UNLIMITED = 2**31 - 1
"""A reader's limit, as the back ends store it."""

Kind = Literal["mutex", "write", "read", "semaphore"]


def count_granted(limits: Iterable[int]) -> int:
    """How many tickets of a queue are granted, given their limits in order.

    A ticket is granted when the tickets ahead of it are fewer than every limit among them and its
    own. So the granted tickets are a prefix of the queue, and no withdrawal takes a grant back.
    """
    ahead, tightest = 0, UNLIMITED
    for limit in limits:
        tightest = min(tightest, limit)
        if ahead >= tightest:
            break
        ahead += 1
    return ahead


@dataclass(frozen=True, slots=True)
class Entry:
    """A ticket as any client sees it. `limit` is None for a reader; `since` is when it was placed."""

    label: str
    limit: int | None
    fence: int
    since: datetime
    key: Any = field(default=None, repr=False, compare=False)  # how the back end finds it again

    @classmethod
    def stored(cls, label: str, limit: int, fence: int, since: float, key: object) -> "Entry":
        placed = datetime.fromtimestamp(since).astimezone()
        return cls(label, None if limit == UNLIMITED else limit, fence, placed, key)


@dataclass(frozen=True, slots=True)
class Queue:
    """The tickets of one name at one moment, in queue order."""

    name: str
    holders: list[Entry]
    waiters: list[Entry]

    @classmethod
    def of(cls, name: str, entries: list[Entry]) -> "Queue":
        granted = count_granted(entry.limit or UNLIMITED for entry in entries)
        return cls(name, entries[:granted], entries[granted:])
