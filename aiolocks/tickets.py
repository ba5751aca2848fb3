"""Tickets, and the one rule that grants them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from .errors import BackendError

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
    _key: Any = field(default=None, repr=False, compare=False)  # how the back end finds it again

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


class Ticket:
    """One of this client's tickets as a back end sees it: what to store, and where to report.

    A report's `sent` is the monotonic time at which the request that it answers was sent. It
    vouches that the server keeps the ticket for a lease from then. Any report may come twice.
    """

    __slots__ = ("fence", "kind", "leaving", "limit", "name", "number", "patient", "sends")

    name: str
    number: int  # unique within its back end
    kind: Kind
    limit: int
    patient: bool  # if not, a back end need not store a ticket that would have to queue
    fence: int  # set by the back end; 0 until the server has answered
    sends: int  # the back end's count of attempts at placing it, and then at withdrawing it
    leaving: bool  # it has been passed to `withdraw`

    def granted(self, sent: float) -> None:
        """It is granted."""
        raise NotImplementedError

    def queued(self, sent: float, recheck: float | None = None) -> None:
        """It waits. In `recheck` seconds its way may clear without a push: renew it then."""
        raise NotImplementedError

    def admitted(self) -> None:
        """A push says that it is granted. That is no news of its lease."""
        raise NotImplementedError

    def followed_by(self, other: "Ticket") -> None:
        """Another of this client's tickets stands directly behind it."""

    def deferred(self) -> None:
        """The server answered, but cannot place it yet. The back end keeps trying."""
        raise NotImplementedError

    def gone(self, reason: str) -> None:
        """The server no longer has it."""
        raise NotImplementedError

    def refused(self, error: BackendError) -> None:
        """A request failed in a way that waiting will not mend."""
        raise NotImplementedError

    def withdrawn(self, missing: bool = False) -> None:
        """The withdrawal is done. `missing`: the ticket had certainly gone before it."""
        raise NotImplementedError
