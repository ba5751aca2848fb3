"""One client's tickets on one name."""

from collections import OrderedDict
from math import inf

from .states import LiveTicket

MOST_QUEUED = 64
MOST_UNANSWERED = 1024


class Line:
    """Keeps waiters beyond 64 out of the server's queue, so that a hand-over costs the same under any load."""

    __slots__ = ("lined", "lookouts", "moved", "noted", "placed", "queued", "waiting")

    def __init__(self) -> None:
        self.placed: dict[LiveTicket, None] = {}
        self.lined: OrderedDict[LiveTicket, None] | None = None  # not placed yet, in order; few lines have any
        self.waiting = 0  # of those placed, how many are not granted
        self.queued = 0  # of those waiting, how many the server has told to queue
        self.moved = -inf  # when one was last granted
        self.noted: LiveTicket | None = None  # the last waiter to be noted as patient
        self.lookouts: dict[int, LiveTicket] | None = None  # waiters that have had cause to look again, by number

    def has_room(self, ticket: LiveTicket) -> bool:
        # While nobody is known to queue, a crowd of readers may all be granted at once.
        return self.waiting < MOST_QUEUED or (not self.queued and self.waiting < min(ticket.limit, MOST_UNANSWERED))
