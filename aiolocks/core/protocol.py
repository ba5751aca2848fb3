"""What a back end is given, and what it gives back. docs/new-backend.md walks through it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any, Literal, Protocol

from ..errors import BackendError
from ..tickets import Entry, Kind


@dataclass(frozen=True, slots=True)
class Details:
    """What few tickets have; the rest share `PLAIN`. A holder's or waiter's `note` and `stays` may change."""

    label: str | None = None  # in place of the client's
    permits: int = 1
    note: str = ""  # ASCII, for other clients to read in its `Entry`. Each step stores it; once set, it is never empty
    stays: float = -inf  # while this is after `Batch.sent`, the server keeps the holder for that many seconds more:
    # at least that long after a renewal, even if its client dies, and just that long after a withdrawal


PLAIN = Details()
WILL_STAY = -1.0  # its `stays` from its placing until its `min_hold` begins: a time that is always past


class Ticket:
    """What a back end stores. With the client's `owner`, `number` makes an id that is never used again."""

    __slots__ = ("claim", "details", "kind", "limit", "name", "number")

    name: str
    number: int
    kind: Kind
    limit: int
    details: Details
    claim: int  # the fence that it is held with, or 0


type Verb = Literal["place", "try", "renew", "withdraw"]
"""Each is safe to apply twice. To place a ticket that is there renews it. A try need not be stored if it must queue."""


@dataclass(frozen=True, slots=True)
class Sighting:
    """What a back end sees of a server that can forget. Times are in seconds, on the server's clock."""

    record: str  # as it is stored, or ""
    now: float
    fence: int  # the last that the server remembers giving, or 0
    new: bool  # since the record was written, the server has started again, been replaced or been emptied
    lost: bool  # with `new` or no record: the server itself can tell that it may lack tickets
    ended: float  # no ticket of an earlier run was renewed after this
    back_by: float  # by when the clients of an earlier run have reconnected, if they are in reach
    awaited: float | None = None  # the longest lease of those yet to answer the roll, or None if it cannot list all
    run: str = ""  # differs if the server may have dropped its clients, and so no longer lists them
    knew: int = 0  # a fence that this client knows an earlier run to have reached: 1 if it has merely met one


@dataclass(frozen=True, slots=True)
class Visit:
    """A batch with no steps, which is always answered with a sighting first."""

    amendment: str  # if any: store it if the stored record is still the batch's, and have other clients `doubt`
    begins: bool  # as it is stored, raise the fences to the clock, clear what made it `new`, and start a roll
    settled: bool  # if the stored record is the batch's, strike this client off the roll


@dataclass(slots=True, eq=False)
class Batch:
    """Steps to apply in order, after those of earlier batches on the same connection."""

    steps: dict[Ticket, Verb]
    lane: Any
    connection: Any
    epoch: int  # rises with each new connection of the lane
    in_doubt: bool  # a batch of an earlier epoch went unanswered, and must place nothing after this one
    hurried: bool  # the loop may never run again, so it must leave the process by the next `flush`
    sent: float
    record: str  # if the stored one differs, is missing or is `new`: place nothing, say AGAIN, and give a sighting
    reclaims: bool  # otherwise, to renew a missing ticket that has a `claim` stores it again, granted, with that fence
    visit: Visit | None = None


@dataclass(slots=True)
class Granted:
    fence: int  # or 0, for the one that it was queued with


@dataclass(slots=True)
class Queued:
    fence: int
    recheck: float = inf  # seconds until its way may clear with no push, as when a ticket ahead expires
    behind: int | None = None  # the number of this client's ticket directly ahead, if that is known


class Word(Enum):
    """The results that carry no details."""

    GONE = auto()  # the ticket was not there to renew or withdraw
    BUSY = auto()  # a try would have had to queue, and is not stored
    WITHDRAWN = auto()
    REVOKED = auto()  # it is withdrawn, and had been evicted but left in its place
    DEFERRED = auto()  # the server answers, but will place nothing yet
    AGAIN = auto()  # the step was not applied: send it again now. As a push: renew the ticket, for there is news
    LOOK = auto()  # only as a push: the same, but if it is a waiter, the look of one of ours ahead of it will do


GONE, BUSY, WITHDRAWN, REVOKED, DEFERRED, AGAIN, LOOK = Word

type Result = Granted | Queued | Word | BackendError
"""As an answer, `Granted` and `Queued` vouch that the server keeps the ticket for a lease from the batch's sending.

A step that meets `BackendUnavailable` is sent again. Any other `BackendError` also ends the ticket's wait.
"""


class Listener(Protocol):
    """Where a back end reports, on the event loop."""

    def deliver(self, reports: Callable[[Any], None], news: object) -> None:
        """Call `reports(news)`, and then resume the tasks that it woke. It saves them a turn of the loop, and is for
        the top of one of the loop's own callbacks, where the back end can stand any call."""

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError) -> None:
        """One result for each step, or one error for all. Owed for each batch, unless its connection ends."""

    def sighted(self, batch: Batch, sighting: Sighting) -> None:
        """Comes just before the batch is answered. A batch of withdrawals needs one only if a ticket was missing."""

    def doubt(self, lane: Hashable) -> None:
        """The lane's record has changed, or may have."""

    def pushed(self, number: int, result: Result) -> None:
        """News of a ticket that answers no step, and so says nothing of its lease."""

    def changed(self, unsure: Iterable[Hashable] = ()) -> None:
        """A connection has come or gone. Lanes in `unsure` may have missed a push, though theirs has not."""

    def failed(self, error: BackendError, lanes: Iterable[Hashable] = (None,)) -> None:
        """Waiting will not bring these lanes a connection: their server refuses, or has never been reached."""

    def crashed(self, bug: Exception) -> None:
        """The back end's own code has failed."""


@dataclass(frozen=True, slots=True)
class Settings:
    lease: float
    namespace: str
    label: str
    owner: str  # 20 hexadecimal digits, for this client on this event loop alone
    memory: dict[object, Any] = field(default_factory=dict)  # what its client has learned of the server, on any loop
    password: Callable[[], Awaitable[str]] | None = None  # asked for each new connection, in place of the target's


class Backend(ABC):
    """The storage of one client on one event loop. What to send, when, and what it means is decided for it."""

    batch_size = 200  # so that no batch stalls the server
    early = 32  # so many steps are sent without waiting for the loop's turn to end
    pipelines = True  # there is no risk in sending a batch before the last is answered
    recalls = True  # a ticket that was GONE to its withdrawal may still be renewed, to reclaim it for its stay
    weight = 1  # the plain steps that one of its own costs the client, so that fewer are under way to stall the loop
    window = 4  # with so many batches of a lane unanswered, steps wait to fill another

    def __init__(self, settings: Settings, listener: Listener) -> None:
        self.settings = settings
        self.listener = listener
        self.lease = settings.lease  # set it, before a connection is handed out, if the server decides

    def lane(self, name: str) -> Hashable:
        """Names in one lane may share a batch. A name never changes lanes, and a lane's `str` never changes."""
        return None

    @abstractmethod
    def connection(self, lane: Any) -> Hashable | None:
        """The lane's connection: a new object whenever the server may have changed. Else start one, and return None."""

    @abstractmethod
    def send(self, batch: Batch) -> None:
        """Start on the batch, without blocking. Every step admits whom the rule does, and a waiter's drops the dead."""

    def flush(self, hurried: bool) -> None:  # noqa: B027
        """No more batches come for now, so what `send` has kept back may go. If `hurried`, it must."""

    def rest(self, hurried: bool = False) -> None:  # noqa: B027
        """The client holds and awaits no lock, and its loop may now stop: if `hurried`, with answers unread."""

    @abstractmethod
    async def connect(self) -> None:
        """Return once the server has answered."""

    @abstractmethod
    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        """The live tickets of a name in queue order: all of them, or at least the first `most`."""

    @abstractmethod
    async def names(self, prefix: str) -> list[str]:
        """The names with live tickets, in any order."""

    @abstractmethod
    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        """Make these very tickets GONE to their owners, whoever they are, and tell them.

        Unless `at_once`, each keeps its place, and its entry, until it is withdrawn, as REVOKED, or expires.
        """

    def trouble(self, lane: Any) -> BackendError | None:
        """Why the lane's server is out of reach, if that is known."""
        return None

    def bequeath(self) -> object:
        """Its loop is ending, and its tickets go on with a new back end of the same settings on another loop.

        Returns what that one must `inherit`. `close` or `disown` follows, and must leave the tickets on the server.
        """
        return None

    def inherit(self, bequest: Any) -> None:  # noqa: B027
        """Called before anything else. Every ticket is then sent its step again, as on any new connection."""

    async def close(self) -> None:  # noqa: B027
        """Drop all connections and stop all work."""

    def disown(self) -> None:  # noqa: B027
        """Never touch the connections again: they are a parent process's, or a closed loop's."""


@dataclass(frozen=True, slots=True)
class Target:
    """A parsed `connect` target. `where` names it, with no password. `check` may refuse a name or a kind."""

    where: str
    open: Callable[[Settings, Listener], Backend]
    check: Callable[[str, Kind], object] | None = None
    check_all: Callable[[Sequence[str]], object] | None = None  # may refuse the names of a `lock_all` together
    has_password: bool = False  # its back end uses `Settings.password`
    check_password: Callable[[bool], object] | None = None  # told whether there is one, it may refuse that
