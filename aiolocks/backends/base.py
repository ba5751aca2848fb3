"""What a back end must do: store tickets, and report what becomes of them."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BackendError
from ..tickets import Entry, Ticket

GONE = "its ticket is gone from the server: forced free, expired or deleted"


@dataclass(frozen=True, slots=True)
class Settings:
    lease: float
    namespace: str
    label: str


class Backend(ABC):
    """The storage of one client on one event loop.

    `place`, `renew` and `withdraw` are plain calls, so no cancellation can come between a decision
    and its request. They neither block nor raise. The back end repeats each across reconnections
    until the server has answered, and reports to the ticket.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.owner = secrets.token_hex(10)
        self.lease = settings.lease
        self.on_lease_changed: Callable[[], None] = lambda: None
        self.generation = 0  # rises whenever a connection drops: the server may have changed since

    @abstractmethod
    def place(self, ticket: Ticket) -> None:
        """Put the ticket at the back of its queue, once."""

    @abstractmethod
    def renew(self, ticket: Ticket) -> None:
        """Extend the ticket's lease, pass over dead tickets ahead of it, and report its state."""

    @abstractmethod
    def withdraw(self, ticket: Ticket) -> None:
        """Remove the ticket, in whatever state it is, and admit those whom that admits."""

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
    async def evict(self, name: str, entries: list[Entry]) -> None:
        """Remove these very tickets, whoever owns them."""

    @abstractmethod
    def trouble(self, name: str) -> BackendError | None:
        """Why this name's server is out of reach, if it is known to be."""

    @abstractmethod
    async def close(self) -> None:
        """Drop all connections and stop all work, without waiting for the server."""

    @abstractmethod
    def disown(self) -> None:
        """Never touch the connections again: they are a parent process's, or a closed loop's."""


@dataclass(frozen=True, slots=True)
class Target:
    """A parsed `connect` target. `where` names it, with no password."""

    where: str
    open: Callable[[Settings], Backend]
    check_name: Callable[[str], object] | None = None
    mutex_only: bool = False
