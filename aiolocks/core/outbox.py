"""What to send to a back end, in what order, and what to send again."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from .. import timing
from ..errors import BackendError, BackendUnavailable
from .lane import MISSING, STORED, UNPLACED, UNWANTED, Lane, Load, Parcel
from .protocol import (
    AGAIN,
    BUSY,
    DEFERRED,
    GONE,
    LOOK,
    REVOKED,
    WITHDRAWN,
    Backend,
    Batch,
    Granted,
    Queued,
    Result,
    Sighting,
)

# Steps unanswered on one connection, beyond which no more of a sort are sent. A renewal waits behind
# whatever has gone before it, and a client places nothing more while it can barely renew what it has.
# The limits grow with the round trip, since a distant server needs more under way to keep it busy.
MOST_FOR_PLACING = 600
MOST_FOR_WITHDRAWING = 800  # if hurried, for each second of the lease
MOST_FOR_RENEWING = 1200

_NONE: deque[Parcel] = deque()


class Outbox[P: Parcel]:
    """A ticket is sent the step that its phase calls for at that moment, so no retry can undo a later step."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lanes: dict[Hashable, Lane] = {}
        self.pending: dict[Lane, None] = {}  # those with something to send
        self.fresh = 0  # steps added since the last were taken
        self.resume_at = inf  # when the first pause ends
        self._remarked: tuple[Lane | None, object, float] = None, None, -inf
        self._loads: WeakValueDictionary[Hashable, Load] = WeakValueDictionary()  # by connection

    def lane(self, key: Hashable) -> Lane:
        return self.lanes.get(key) or self.lanes.setdefault(key, Lane(key, self.backend.settings.memory))

    def adopt(self, ticket: P, key: Hashable) -> None:
        """Take it over from another outbox, whose connections have ended."""
        lane, former = self.lane(key), ticket.lane
        lane.grace, lane.epoch = former.grace, former.epoch
        lane.in_doubt = former.in_doubt or bool(former.unanswered)
        ticket.lane, ticket.epoch, lane.tickets[ticket], self.pending[lane] = lane, -1, None, None

    def place(self, ticket: P) -> None:
        lane = ticket.lane
        lane.tickets[ticket] = self.pending[lane] = None
        lane.placings.append(ticket)
        self.fresh += 1

    def renew(self, ticket: P) -> None:
        if ticket.phase == STORED:
            ticket.lane.renewals.appendleft(ticket)
            self.pending[ticket.lane] = None

    def update(self, ticket: P) -> None:
        """For changes that nobody waits for, and so may come in a stream: they go last, and one at a time."""
        if not ticket.outdated and ticket.owed is None:
            ticket.lane.renewals.append(ticket)
            self.pending[ticket.lane] = None
        ticket.outdated = True

    def renew_all(self) -> None:
        for lane in self.lanes.values():
            if lane.tickets:
                lane.renewals.extend(lane.tickets)
                self.pending[lane] = None
            if len(lane.renewals) > 2 * len(lane.tickets):  # earlier rounds have yet to go
                lane.renewals = deque(dict.fromkeys(lane.renewals))

    def withdraw(self, ticket: P) -> bool:
        """Returns whether that takes a step, which it does if the server may have the ticket."""
        lane, sends = ticket.lane, ticket.sends
        if ticket.phase != STORED:
            ticket.claim = 0  # it has nothing to take back
        ticket.phase, ticket.sends = UNWANTED, 0
        if not sends:
            lane.tickets.pop(ticket, None)
            return False
        lane.withdrawals.append(ticket)
        self.pending[lane] = None
        self.fresh += 1
        return True

    def has_backlog(self) -> bool:
        """Whether to send every withdrawal now could hold up a renewal for more than a small part of the lease."""
        most = MOST_FOR_WITHDRAWING * max(1, self.backend.lease / 4) / self.backend.weight
        return any(lane.load.steps + len(lane.withdrawals) >= most for lane in self.pending)

    def unbroken(self, ticket: P) -> bool:
        """Whether the server has vouched for it on a connection that still stands, and so cannot have restarted."""
        lane = ticket.lane
        vouched = ticket.epoch == lane.epoch and not lane.grace.closed
        return vouched and self.backend.connection(lane.key) is lane.connection

    def changed(self, unsure: Iterable[Hashable]) -> None:
        doubted, busy = set(unsure), any(lane.tickets for lane in self.lanes.values())
        for key, lane in self.lanes.items():
            # A client that has tickets anywhere may be on the roll of every lane that it has used.
            listed = lane.tickets or not lane.grace.resting or (busy and lane.connection is not None)
            if listed and (self.backend.connection(key) is not lane.connection or key in doubted):
                lane.reconnect(None, Load())
                self.pending[lane] = None
                if not lane.tickets:
                    lane.grace.doubt()

    def doubt(self, key: Hashable, missed: bool = False) -> None:
        if (lane := self.lanes.get(key)) is not None:
            lane.grace.doubt(missed)
            self.pending[lane] = None

    def take(self, now: float, hurried: bool = False) -> list[Batch]:
        """The batches to send now. If `hurried`, withdrawals wait for neither a pause nor a fuller batch."""
        batches: list[Batch] = []
        lanes, self.pending, self.fresh, self.resume_at = self.pending, {}, 0, inf
        for lane in lanes:
            grace = lane.grace
            if not lane.tickets and not grace.resting:  # a roll may be waiting for it, so it tries for a while
                lane.gives_up_at = min(lane.gives_up_at, now + timing.ROLL_CALL)
                if self._is_due(lane, lane.gives_up_at, now):
                    grace.resting, lane.gives_up_at = True, inf
            wanted = lane.tickets or not grace.resting
            connection = self.backend.connection(lane.key) if wanted else None
            if connection is None or connection is not lane.connection:
                lane.reconnect(connection, self._loads.setdefault(connection, Load()))
            looks = (now >= grace.visit_at or not grace.ready) and connection is not None and not lane.visiting
            if looks and self._is_due(lane, max(grace.visit_at, lane.paused_until), now):
                batches.append(lane.visit(now))
            while lane.placings or lane.withdrawals or lane.renewals:
                if (batch := self._fill(lane, hurried and bool(lane.withdrawals), now)) is None:
                    self.pending[lane] = None
                    break
                if batch.steps:
                    batches.append(batch)
                    lane.unanswered.add(batch)
                    lane.load.steps += len(batch.steps)
        return batches

    def _is_due(self, lane: Lane, when: float, now: float) -> bool:
        if now < when:
            self.resume_at, self.pending[lane] = min(self.resume_at, when), None
        return now >= when

    def _fill(self, lane: Lane, hurry: bool, now: float) -> Batch | None:
        """The next batch, or None if it must wait."""
        size, renewals, withdrawals, placings = self.backend.batch_size, lane.renewals, lane.withdrawals, lane.placings
        if now < lane.paused_until and not hurry and not self._is_due(lane, lane.paused_until, now):
            return None
        if lane.load.steps or not lane.grace.ready:
            load = lane.load.steps / lane.distance * (1 if hurry else self.backend.weight)
            if load >= MOST_FOR_PLACING or not lane.grace.ready:
                renewals, placings = renewals if load < MOST_FOR_RENEWING else _NONE, _NONE
                if not renewals and load >= MOST_FOR_WITHDRAWING * (self.backend.lease if hurry else 1):
                    return None
            ready = len(renewals) + len(withdrawals) + len(placings)
            full = len(lane.unanswered) - lane.visiting >= self.backend.window
            if not ready or (ready < size and full and not hurry):
                return None
            if ready < size and full:  # on a slow server, placings that rode along would time out and hurry yet more
                placings = _NONE
        steps: dict[Any, Any] = {}
        if renewals:
            room = size - min(len(withdrawals), size // 4)  # a long round must not hold up every release
            while renewals and len(steps) < room:
                if (ticket := renewals.popleft()).phase == STORED:
                    steps[ticket], ticket.owed, ticket.outdated = "renew", ticket.owed or now, False
                elif ticket.sends:
                    ticket.overtaken = True  # or a slow placing could run out before the next round
        while withdrawals and len(steps) < size:
            if (ticket := withdrawals.popleft()) in lane.tickets:
                steps[ticket] = "withdraw"
                ticket.sends += 1
        while placings and len(steps) < size:
            if (ticket := placings.popleft()).phase == UNPLACED:
                steps[ticket], ticket.owed, ticket.sends = "place" if ticket.patient else "try", ticket.owed or now, 1
        grace = lane.grace
        return Batch(
            steps, lane.key, lane.connection, lane.epoch, lane.in_doubt, hurry, now, grace.text, grace.reclaims
        )

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError, now: float) -> list[tuple[P, Result]]:
        """The results that are news. A withdrawal's is GONE only if the ticket had certainly gone before it."""
        if (lane := self.lanes.get(batch.lane)) is None or batch not in lane.unanswered:
            return []
        steps: dict[P, Any] = batch.steps  # type: ignore[assignment]
        lane.unanswered.remove(batch)
        lane.load.steps -= len(steps)
        if batch.visit:
            return self._visited(lane, results, now)
        if isinstance(results, BackendError):
            lane.error, lane.in_doubt, results = results, True, [results] * len(steps)
        else:
            lane.error, lane.heard = None, now
            if now - batch.sent < lane.round_trip:
                lane.round_trip = now - batch.sent
                lane.distance = min(1 + lane.round_trip / timing.NEAR, 12)
        news: list[tuple[P, Result]] = []
        again: list[Parcel] = []
        grace, index = lane.grace, -1
        for ticket, verb in steps.items():
            result = results[index := index + 1]
            if verb == "withdraw" and (result is WITHDRAWN or result is GONE or result is REVOKED):
                if result is GONE and self._stay_is_lost(ticket, now):
                    ticket.phase, ticket.parting, ticket.epoch = STORED, True, -1
                    self._reclaim(ticket)
                    continue
                del lane.tickets[ticket]
                if result is GONE and (ticket.sends != 1 or grace.sheltered):
                    result = WITHDRAWN
            elif ticket.phase == UNWANTED and verb != "withdraw":
                continue
            elif result is GONE and ticket.claim and grace.may_reclaim_after(batch):
                self._reclaim(ticket)
                continue
            elif ticket.parting and verb == "renew" and (result is GONE or isinstance(result, Granted | Queued)):
                ticket.phase = UNWANTED
                again.append(ticket)
                continue
            elif type(result) is Granted or type(result) is Queued:
                ticket.owed, ticket.epoch = None, batch.epoch
                if ticket.phase == UNPLACED:
                    ticket.phase = STORED
                    if ticket.overtaken:
                        self.renew(ticket)
                    if result.fence > grace.highest:
                        grace.highest = result.fence
                elif ticket.outdated:
                    ticket.outdated = False
                    self.update(ticket)
                if grace.closed and not ticket.claim:
                    result = Queued(result.fence)
            elif result is GONE:
                ticket.phase, ticket.epoch = MISSING, -1
                if grace.sheltered and not grace.reclaims:  # a waiter's ticket is evidence too
                    self.doubt(lane.key, missed=True)
            elif result is BUSY:
                ticket.phase, ticket.sends = MISSING, 0
            else:
                again.append(ticket)
                if result is not AGAIN:
                    lane.paused_until = now + (timing.REFUSED if type(result) is BackendError else timing.RETRY)
                elif verb == "withdraw":
                    ticket.sends -= 1
                elif batch.record != grace.text or not grace.ready:
                    ticket.owed = None
                if result is DEFERRED:
                    lane.deferred = now
                if not isinstance(result, BackendError) or isinstance(result, BackendUnavailable):
                    continue
            news.append((ticket, result))
        if again:
            lane.resend(again)
            self.pending[lane] = None
        elif batch.in_doubt:
            lane.in_doubt = False
        return news

    def _reclaim(self, ticket: P) -> None:
        self.renew(ticket) if ticket.lane.grace.reclaims else self.doubt(ticket.lane.key, missed=True)

    def _stay_is_lost(self, ticket: P, now: float) -> bool:
        """Whether a holder that its withdrawal did not find must be taken back, once, and then withdrawn again."""
        owed = ticket.claim > 0 and ticket.details.stays > now and not ticket.parting
        return owed and ticket.lane.grace.sheltered and self.backend.recalls

    def _visited(self, lane: Lane, results: object, now: float) -> list[Any]:
        lane.error = results if isinstance(results, BackendError) else None
        lane.heard = lane.heard if lane.error else now
        if lane.visiting:  # it brought no sighting
            lane.visiting, lane.paused_until = False, now + (timing.REFUSED if lane.error else timing.RETRY)
            self.doubt(lane.key)
        if lane.error is None or isinstance(lane.error, BackendUnavailable):
            return []
        return [(ticket, lane.error) for ticket in lane.tickets if ticket.phase == UNPLACED]

    def pushed(self, ticket: P, result: Result) -> bool:
        """Whether a push is news as it stands. If it cannot be taken so, the ticket is renewed to find out."""
        lane = ticket.lane
        if ticket.phase == UNPLACED:
            ticket.overtaken = True
        elif result is AGAIN or result is LOOK or ticket.parting or ticket.epoch != lane.epoch or lane.grace.closed:
            self.renew(ticket)
        elif ticket.phase == STORED:
            ticket.phase = MISSING if result is GONE else STORED
            return True
        return False

    def sighted(self, batch: Batch, sighting: Sighting, now: float) -> list[Any]:
        if (lane := self.lanes.get(batch.lane)) is None or batch not in lane.unanswered:
            return []
        self.pending[lane] = None
        return lane.sighted(batch, sighting, self.backend.lease, now)

    def remark(self, key: Hashable, now: float) -> tuple[bool, float] | None:
        """What to log of a grace, once for all lanes: whether tickets were lost, and the seconds that are left."""
        lane, (last, stage, quiet_until) = self.lane(key), self._remarked
        if not (record := lane.grace.stored) or not record.closed:
            return None
        lost = record.lost or now >= lane.grace.barred_at  # a roll call that drags on is as bad for waiters
        if stage == (record.began, lost):
            return None
        if (lane is not last and now < quiet_until) or not lane.tickets or lane.grace.left <= timing.FIRST_BACKOFF:
            return None
        self._remarked = lane, (record.began, lost), now + self.backend.lease * lost
        return lost, lane.grace.left
