"""What the SQL back end needs of a database connection."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from ...core.protocol import Sighting, Visit
from ...errors import BackendError, BackendUnavailable
from ..link import Connection

FORMAT = 1
REVOKED = "!"

type Row = Sequence[Any]
type Keys = dict[str, bytes]  # each ticket's id, and its name
type Answer = list[Row] | BackendError | None  # None if nothing was done, and it is worth asking again at once
type Done = Callable[[Answer], None]


def read(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


_sections = re.split(r"^-- name: (\w+)\n", read("statements.sql"), flags=re.MULTILINE)
SQL = {name: text.strip() for name, text in zip(_sections[1::2], _sections[2::2], strict=True)}


def check_format(where: str, version: int | None) -> None:
    if version != FORMAT:
        raise BackendError(
            f"the tables in {where} have format version {version}, and this aiolocks reads version {FORMAT};"
            " a newer format needs an upgrade of aiolocks"
        )


class Extra(NamedTuple):
    """A ticket's details, as they are stored."""

    label: bytes  # its own, or else its client's
    limit: int
    permits: int
    note: bytes
    stay: int  # microseconds from now, or 0: at least this long if it is kept, and just this long if it is dropped


@dataclass(slots=True)
class Change:
    """A batch, sorted by verb."""

    owner: str  # empty for an eviction
    epoch: int
    in_doubt: bool
    hurried: bool
    drop: Keys
    keep: Keys
    put: Keys
    limits: list[int]  # of `put`. Here and in `claims` it is limit // permits, for older clients count tickets
    record: str = ""
    reclaims: bool = False  # holders may take their tickets back under that record
    stays: bool = False  # some ticket has a `min_hold`
    claims: dict[str, tuple[int, int]] = field(default_factory=dict)  # of `keep`, to store if missing: fence and limit
    extras: dict[str, Extra] = field(default_factory=dict)  # of those with details; of `drop`, only if it stays
    visit: Visit | None = None
    revokes: bool = False  # an eviction leaves each ticket in its place, with REVOKED before its id
    sighting: Sighting | None = None  # set by the database before it answers, where one is due

    def left_to_stay(self) -> set[bytes]:
        """The names on which a withdrawn ticket stays, so that their waiters must look again."""
        return {self.drop[key] for key in self.extras if key in self.drop}


def eviction(keys: Keys, revokes: bool = False) -> Change:
    return Change("", 0, False, False, keys, {}, {}, [], revokes=revokes)


class Database(Connection, ABC):
    """Its requests are applied in order, and are safe to repeat. Each calls `done`, unless the connection ends."""

    on_push: Callable[[str, int], None]  # a ticket and its fence, or 0 if it should be renewed to hear the news
    polls: bool  # no pushes come

    @abstractmethod
    def step(self, change: Change, done: Done) -> None:
        """Apply a change, drop the dead from the queues that its tickets wait in, and admit by the grant rule.

        Gives (ticket, fence, granted, the ticket ahead, microseconds until one may expire) for
        each ticket of the change that was found, and for others of the owner's that were admitted.
        A dropped ticket that stays may end sooner than its waiters were told, so they are nudged.
        """

    @abstractmethod
    def fetch(self, statement: str, values: Sequence[object], done: Done) -> None:
        """Run `names`, or `entries`, which gives (label, limit, fence, since, ticket, permits, note)."""

    @abstractmethod
    def granted(self, keys: Keys, done: Done) -> None:
        """Gives (ticket, fence) for each of these tickets that is granted, and (ticket, 0) for each that is nudged."""

    @abstractmethod
    def sweep(self, done: Done) -> None:
        """Delete expired rows, which nothing else would if their names are never used again."""

    @abstractmethod
    async def changed(self, queued: Keys, quiet: float) -> None:
        """Return when it is worth polling again, or `queued` is empty. No grant has come for `quiet` seconds."""

    async def ask(self, request: Callable[..., None], *arguments: object) -> list[Row]:
        answer: Answer = await self.reply_to(partial(request, *arguments))
        if answer is None or isinstance(answer, BackendError):
            raise answer or BackendUnavailable("the database is too busy")
        return answer
