"""The states of a ticket in its client, and the moves between them. Only `Machine` makes a move."""

from dataclasses import replace
from enum import Enum, IntEnum, auto
from math import inf
from typing import Any

from .. import timing
from ..errors import LockError
from ..notes import Note
from ..tickets import Kind
from .lane import Lane, Parcel


class State(IntEnum):
    """Those below HELD are a waiter's, and those above LOST follow a withdrawal."""

    LINED = auto()  # in the local line
    PLACED = auto()  # with the outbox; the server has yet to say
    QUEUED = auto()  # behind other tickets, or until a grace ends
    HELD = auto()
    LOST = auto()  # its holder has been told, and has a moment to stop
    HANDED = auto()  # its heir is in, so its withdrawal may wait to share a batch
    LEAVING = auto()
    ENDED = auto()


LINED, PLACED, QUEUED, HELD, LOST, HANDED, LEAVING, ENDED = State


def _move(to: State, *states: State) -> dict[State, State]:
    return dict.fromkeys(states, to)


# Each move is a table from the state before to the state after, so an illegal one raises.
PLACE = _move(PLACED, LINED)
QUEUE = _move(QUEUED, PLACED)
ADMIT = _move(HELD, PLACED, QUEUED)
LOSE = _move(LOST, HELD)
HAND_OVER = _move(HANDED, HELD)
LEAVE = _move(LEAVING, PLACED, QUEUED, HELD, LOST, HANDED)
END = _move(ENDED, LINED, PLACED, QUEUED, LEAVING)


class Refusal(Enum):
    """Why a wait ended with no grant."""

    BUSY = auto()  # the server said that it must queue, and its time is up
    BACKLOG = auto()  # its time is up, and the server has been answering those ahead of it in the outbox
    SILENCE = auto()
    LAPSE = auto()  # the server has dropped it, so the caller queues again
    CLOSED = auto()


class LiveTicket(Parcel):
    __slots__ = (
        "confirmed", "entered", "excused", "fence", "group", "heir", "interrupts", "kept", "look_at", "max_hold_at",
        "nested", "queued_at", "reason", "recheck_at", "refusal", "settled", "since", "state", "timeout_at",
        "valid_until",
    )  # fmt: skip

    def __init__(
        self, name: str, number: int, kind: Kind, limit: int, patient: bool, lane: Lane, timeout_at: float, now: float
    ) -> None:
        Parcel.__init__(self, name, number, kind, limit, patient, lane)
        self.state = LINED
        self.since = now  # when it was asked for, or once it is past HELD, when it last moved
        self.look_at = inf  # no deadline of its state is earlier
        self.fence = 0

        self.timeout_at = timeout_at  # -inf for a try
        self.recheck_at = self.queued_at = inf  # the second is inf again once it has noted how long it waited
        self.nested = False  # it waits while its owner holds others
        self.excused = -inf  # until when silence is put down to a stall of our own
        self.refusal: Refusal | LockError | None = None

        self.confirmed = self.valid_until = -inf  # the first is when the last confirmed step was sent
        self.max_hold_at = inf
        self.entered: float | None = None
        self.interrupts = self.kept = False  # a loss stops the bodies of its blocks; it outlives its loop
        self.group: tuple[LiveTicket, ...] = ()  # those that are lost with it
        self.heir: LiveTicket | None = None  # directly behind it; once it has left, only if that took over
        self.reason: str | None = None  # why it was lost
        self.settled = False  # nobody need wait for its withdrawal any longer

    def fits_for(self, other: LiveTicket) -> bool:
        """Whether it has room wherever the other has."""
        return self.limit >= other.limit and self.details.permits <= other.details.permits

    def amend(self, **changes: Any) -> bool:
        """Set fields of its note. Returns whether that has changed it."""
        before = Note.read(self.details.note)
        if changed := (note := before._replace(**changes)) != before:
            self.details = replace(self.details, note=str(note))
        return changed

    def waited(self) -> float:
        """For how long it queued before its entry, if that was long and is yet to be noted."""
        waited = (self.entered or -inf) - self.queued_at
        return round(waited, 3) if waited >= timing.LONG_WAIT else 0

    def why_lost(self, now: float) -> str | None:
        """Any thread may ask. The answer is kept, so that no late confirmation revives a hold that was seen lost."""
        if self.state is HELD and self.reason is None and now >= self.valid_until:
            if self.entered is not None and self.valid_until == self.max_hold_at:
                self.reason = f"held for longer than max_hold ({self.max_hold_at - self.entered:.4g} s)"
            else:
                self.reason = "its lease was not renewed in time: no answer from the server, or a blocked loop"
        return self.reason
