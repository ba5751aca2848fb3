"""The tickets that may share a batch, with the outbox's notes on each, and their part in a grace period."""

from collections import deque
from collections.abc import Hashable
from math import inf
from operator import attrgetter
from typing import Any, Final

from ..errors import BackendError
from ..tickets import Kind
from .grace import Grace
from .protocol import GONE, PLAIN, Batch, Queued, Result, Sighting, Ticket

UNPLACED: Final = 0
STORED: Final = 1
MISSING: Final = 2
UNWANTED: Final = 3


class Parcel(Ticket):
    __slots__ = ("epoch", "lane", "outdated", "overtaken", "owed", "parting", "patient", "phase", "sends")

    def __init__(self, name: str, number: int, kind: Kind, limit: int, patient: bool, lane: Lane) -> None:
        self.name = name
        self.number = number
        self.kind = kind
        self.limit = limit
        self.details = PLAIN
        self.patient = patient  # it will queue
        self.lane = lane
        self.phase = UNPLACED
        self.claim = self.sends = 0  # the second is 1 if it may have been placed; later, it counts withdrawals
        self.owed: float | None = None  # when its oldest unanswered step was sent
        self.epoch = -1  # in which the server last vouched for it
        self.parting = False  # it has been withdrawn, and is renewed only to store its stay again
        self.outdated = False  # its details have changed since its last renewal was sent
        self.overtaken = False  # a push, or a round of renewal, came before the answer to its placing


class Load:
    """The steps that are unanswered on one connection, which several lanes may share."""

    steps = 0


class Lane:
    """A queue of steps may list a ticket whose step is no longer called for."""

    def __init__(self, key: Hashable, memory: dict[object, Any]) -> None:
        self.key: Any = key
        self.tickets: dict[Parcel, None] = {}
        self.renewals: deque[Parcel] = deque()
        self.withdrawals: deque[Parcel] = deque()
        self.placings: deque[Parcel] = deque()
        self.connection: Hashable | None = None
        self.load = Load()
        self.epoch = 0
        self.unanswered: set[Batch] = set()
        self.in_doubt = self.visiting = False
        self.heard = self.deferred = self.paused_until = -inf
        self.gives_up_at = inf  # on a look that it wants while it has no tickets
        self.round_trip, self.distance = inf, 1.0  # the shortest on this connection, and what it makes of the limits
        self.error: BackendError | None = None  # of the last batch
        self.grace = Grace(memory, str(key))
        self._lapsed = 0.0  # the beginning of the last life in which waiters had to queue again

    def reconnect(self, connection: Hashable | None, load: Load) -> None:
        """Nothing that was sent before counts: every ticket is sent its step again."""
        self.in_doubt |= any(batch.steps for batch in self.unanswered)
        self.load.steps -= sum(len(batch.steps) for batch in self.unanswered)
        self.connection, self.load, self.unanswered, self.visiting = connection, load, set(), False
        self.round_trip, self.distance, self.epoch = inf, 1.0, self.epoch + 1
        self.grace.reconnect()
        self.renewals, self.withdrawals, self.placings = deque(), deque(), deque()
        self.resend(list(self.tickets) if connection is not None else [])

    def resend(self, tickets: list[Parcel]) -> None:
        self.renewals.extendleft(ticket for ticket in reversed(tickets) if ticket.phase == STORED)
        self.withdrawals.extendleft(ticket for ticket in reversed(tickets) if ticket.phase == UNWANTED)
        if unplaced := [ticket for ticket in tickets if ticket.phase == UNPLACED]:  # first come, first sent
            self.placings = deque(sorted([*unplaced, *self.placings], key=attrgetter("number")))

    def visit(self, now: float) -> Batch:
        """A look at the server's record. It follows every batch so far, and is answered after them."""
        settled = not any(each.claim and each.phase != UNWANTED and each.epoch != self.epoch for each in self.tickets)
        batch = Batch({}, self.key, self.connection, self.epoch, False, False, now, self.grace.text, False)
        batch.visit, self.visiting = self.grace.visit(settled), True
        self.unanswered.add(batch)
        return batch

    def sighted(self, batch: Batch, sighting: Sighting, lease: float, now: float) -> list[tuple[Parcel, Result]]:
        """News for waiters: GONE if one must queue again, and Queued if it must wait for the grace to end."""
        grace, tickets, before = self.grace, self.tickets, self.grace.stage()
        settled = batch.visit is not None and batch.visit.settled and sighting.record == batch.record
        reclaiming = not settled and any(each.claim and each.phase != UNWANTED for each in tickets)
        grace.review(sighting, lease, reclaiming, now)
        self.visiting &= not batch.visit
        self.gives_up_at = inf
        if grace.ready and len(self.unanswered) > 1 and not batch.visit:
            grace.doubt()  # the placings of those batches are refused too, and must not be overtaken
        if settled and not tickets and grace.visit_at > now:
            grace.resting = True  # it has answered the roll, and waits for nothing
        if grace.stage() != before:  # every ticket is looked for again
            for ticket in tickets:
                ticket.epoch = -1
            self.renewals.extend(ticket for ticket in tickets if ticket.phase == STORED)
        if now < grace.barred_at:
            self.deferred = now
        if grace.stored and grace.stored.lost and self._lapsed != grace.stored.began:
            self._lapsed = (
                grace.stored.began
            )  # a restored waiter may be granted beside a holder that has yet to reclaim
            return [(each, GONE) for each in tickets if each.sends and each.phase <= STORED and not each.claim]
        return [(each, Queued(0)) for each in tickets if each.phase == UNPLACED] if now >= grace.barred_at else []
