"""When to look at each ticket. Too early does no harm, so a deadline that recedes costs nothing."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf

from .states import LiveTicket

MOST_LOOKS = 500  # at one go, so that the loop is not stalled


class Deadlines:
    """Most tickets are gone before any deadline but their caller's own could come. So a new one is only
    put among the `young`, and joins the heap if it is still there at `young_until`."""

    def __init__(self, tickets: dict[int, LiveTicket]) -> None:
        self.due = self.young_until = inf
        self.young: dict[LiveTicket, None] = {}
        self._tickets = tickets
        self.heap: list[tuple[float, int]] = []  # an entry counts only if it is its ticket's `look_at`

    def by(self, when: float) -> None:
        self.due = min(self.due, when)

    def look(self, ticket: LiveTicket, when: float) -> None:
        if when < ticket.look_at and (when < self.young_until or ticket not in self.young):
            ticket.look_at = when
            heappush(self.heap, (when, ticket.number))
            if when < self.due:
                self.due = when
            if len(self.heap) > 4 * len(self._tickets) + 200:
                self.heap[:] = [(each.look_at, each.number) for each in self._tickets.values() if each.look_at < inf]
                heapify(self.heap)

    def passed(self, now: float) -> Iterator[LiveTicket]:
        """The tickets to look at now, each of which then needs its next `look`."""
        if now >= self.young_until:
            young, self.young, self.young_until = self.young, {}, inf
            for each in young:
                self.look(each, now)
        heap, left = self.heap, MOST_LOOKS
        while heap and heap[0][0] <= now and (left := left - 1):
            when, number = heappop(heap)
            if (ticket := self._tickets.get(number)) is not None and ticket.look_at == when:
                ticket.look_at = inf
                yield ticket
        self.due = min(max(now, heap[0][0]) if heap else inf, self.young_until)
