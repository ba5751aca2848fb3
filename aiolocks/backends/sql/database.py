"""What the SQL back end needs of a database connection."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from ...errors import BackendError
from ..link import Connection

FORMAT = 1

Row = Sequence[Any]
Keys = dict[str, bytes]  # each ticket's id, and its name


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


@dataclass(slots=True)
class Batch:
    """Steps that share one transaction."""

    owner: str  # empty for an eviction
    generation: int
    in_doubt: bool  # an earlier batch went unanswered, and must not take effect after this one
    drop: Keys
    keep: Keys
    put: Keys
    limits: list[int]  # of `put`


def eviction(keys: Keys) -> Batch:
    return Batch("", 0, False, keys, {}, {}, [])


class Database(Connection):
    """Its methods raise only BackendError, and are safe to repeat."""

    on_push: Callable[[str, int], None]  # a ticket and its fence, or 0 if it was evicted
    polls: bool  # no pushes come

    @abstractmethod
    async def step(self, batch: Batch) -> Sequence[Row]:
        """Apply a batch, drop the dead from the queues that it touches, and admit by the grant rule.

        Returns (ticket, fence, granted, the ticket ahead, microseconds until one may expire) for
        each ticket of the batch that was found, and for others of the owner's that were admitted.
        """

    @abstractmethod
    async def fetch(self, statement: str, *values: object) -> Sequence[Row]:
        """Run one of the statements that both databases share."""

    @abstractmethod
    async def granted(self, keys: Keys) -> Sequence[Row]:
        """(ticket, fence) for those of these tickets that are granted."""

    @abstractmethod
    async def changed(self, quiet: float) -> None:
        """Return when it is worth polling again; nothing has been granted for `quiet` seconds."""

    @abstractmethod
    async def sweep(self) -> None:
        """Delete expired rows, which nothing else would if their names are never used again."""
