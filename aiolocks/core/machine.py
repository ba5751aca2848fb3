"""Every change in the state of a client's tickets.

Each call is given the time and runs to its end, so no cancellation can cut a step in two. What others must
hear of is left in `woken` and `notices`, what must be sent in the outbox, and when to call `tick` in `deadlines`.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import inf
from typing import Any, Literal

from .. import timing
from ..errors import BackendError, LockError
from ..tickets import Kind
from .deadlines import Deadlines
from .lane import STORED
from .line import Line
from .outbox import Outbox
from .protocol import (
    BUSY,
    GONE,
    LOOK,
    REVOKED,
    WILL_STAY,
    Backend,
    Batch,
    Details,
    Granted,
    Queued,
    Result,
    Sighting,
    Word,
)
from .states import (
    ADMIT,
    END,
    ENDED,
    HAND_OVER,
    HANDED,
    HELD,
    LEAVE,
    LEAVING,
    LINED,
    LOSE,
    LOST,
    PLACE,
    PLACED,
    QUEUE,
    QUEUED,
    LiveTicket,
    Refusal,
)

type Notice = Literal["lost", "left", "stalled"]

GONE_REASON = "its ticket is gone from the server: forced free, expired or deleted"


class Machine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.outbox: Outbox[LiveTicket] = Outbox(backend)
        self.tickets: dict[int, LiveTicket] = {}  # all that have not ended, by number
        self.lines: dict[str, Line] = {}
        self.notices: list[tuple[Notice, LiveTicket]] = []
        self.woken: deque[LiveTicket] = deque()  # its wait has ended, or it is settled
        self.observed = False  # anybody cares to hear "left"
        self.to_refill: dict[Line, None] = {}
        self.deadlines = Deadlines(self.tickets)
        self.round_at = inf  # of renewal
        self.staying: dict[LiveTicket, tuple[float, float]] = {}  # when each was asked to, and must be confirmed by
        self._handed: list[LiveTicket] = []
        self._last_number = 0
        self._woke = -inf  # when our process last came out of a stall

    # What callers ask for

    def ask(
        self, name: str, kind: Kind, limit: int, details: Details, timeout_at: float, patient: bool, now: float
    ) -> LiveTicket:
        """Begin a wait. When the ticket is next in `woken`, it has been granted or has a `refusal`."""
        number = self._last_number = self._last_number + 1
        patient = patient and timeout_at > now
        lane, deadlines = self.outbox.lane(self.backend.lane(name)), self.deadlines
        ticket = self.tickets[number] = LiveTicket(name, number, kind, limit, patient, lane, timeout_at, now)
        ticket.details, deadlines.young[ticket] = details, None
        if deadlines.young_until == inf:
            deadlines.young_until = now + timing.YOUNG
            deadlines.by(deadlines.young_until)
            self._renew_in_time(now)
        if timeout_at < inf and timeout_at > -inf:
            ticket.timeout_at = max(timeout_at, now)
            self.deadlines.look(ticket, ticket.timeout_at)
        if (line := self.lines.get(name)) is None:
            line = self.lines[name] = Line()
        elif line.lined or not line.has_room(ticket):
            line.lined = line.lined or OrderedDict()
            line.lined[ticket] = None
            if line.queued and not patient:
                self.refuse(ticket, Refusal.BUSY, now)
            return ticket
        self._place(ticket, line)
        return ticket

    def _place(self, ticket: LiveTicket, line: Line) -> None:
        ticket.state = PLACE[ticket.state]
        line.placed[ticket] = None
        line.waiting += 1
        self.outbox.place(ticket)

    def _stop_waiting(self, ticket: LiveTicket, line: Line) -> None:
        line.waiting -= 1
        if ticket.state is QUEUED:
            line.queued -= 1
        if line.lookouts and line.lookouts.pop(ticket.number, None) and min(line.lookouts, default=0) > ticket.number:
            holders = len(line.placed) - line.waiting  # a crowd may have been admitted, so ever more of it look at once
            for number in sorted(line.lookouts)[: 2 * holders or 1]:
                self.outbox.renew(line.lookouts[number])
        if line.lined:  # not at once: waiters that give up together should not each be placed first
            self.to_refill[line] = None

    def _look_again(self, ticket: LiveTicket) -> None:
        """Whatever keeps a waiter out keeps out those behind it. So only the first looks, and the next when it goes."""
        line = self.lines[ticket.name]
        lookouts = line.lookouts = line.lookouts or {}
        lookouts[ticket.number] = ticket
        if min(lookouts) == ticket.number:
            self.outbox.renew(ticket)

    def amend(self, ticket: LiveTicket, changes: dict[str, Any], now: float) -> None:
        """Change fields of its note, if it is on the server."""
        if (ticket.state is QUEUED or ticket.state is HELD) and ticket.amend(**changes):
            self.outbox.renew(ticket)

    def stay(self, tickets: Iterable[LiveTicket], min_hold: float, now: float) -> None:
        """Have the server keep these holders for so long. One not yet entered is woken once that is stored."""
        for ticket in (each for each in tickets if each.state is HELD):
            until, before = now + min_hold, ticket.details.stays
            if ticket.entered is None:
                until += timing.STAY_SLACK + min(ticket.lane.round_trip, timing.LAST_ANSWER)
                tried = ticket.timeout_at == -inf
                by = now + timing.FIRST_ANSWER if tried else max(ticket.timeout_at, now) + timing.LAST_ANSWER
                self.staying[ticket] = now, by
                self.deadlines.look(ticket, by)
            elif ticket.entered < now:  # a re-entry never shortens it
                until = max(until, before)
            ticket.amend(lease=self.backend.lease)
            ticket.details = replace(ticket.details, stays=until)
            if until > before:
                self.outbox.renew(ticket) if before <= WILL_STAY else self.outbox.update(ticket)

    def enter(
        self, tickets: tuple[LiveTicket, ...], min_hold: float, max_hold: float, interrupts: bool, now: float
    ) -> bool:
        """Begin a hold on these granted tickets, unless one is no longer valid."""
        for ticket in tickets:
            if not self.valid(ticket, now):
                return False
        for ticket in tickets:
            ticket.entered, ticket.interrupts, ticket.group = now, interrupts, tickets
            if max_hold < inf:
                ticket.max_hold_at = now + max_hold
                ticket.valid_until = min(ticket.valid_until, ticket.max_hold_at)
                self.deadlines.look(ticket, ticket.valid_until)
            if now - ticket.queued_at >= timing.LONG_WAIT:
                self.deadlines.look(ticket, now + timing.SETTLED_IN)
        if min_hold:
            self.stay(tickets, min_hold, now)
        return True

    def valid(self, ticket: LiveTicket, now: float) -> bool:
        """Whether it is held now. If it has just run out, it is lost."""
        if ticket.state is not HELD:
            return False
        if ticket.reason is None and now < ticket.valid_until:
            return True
        self._lose(ticket, ticket.why_lost(now) or "", now)
        return False

    def withdraw(self, ticket: LiveTicket, now: float) -> None:
        """The one release path, from any state. Release, timeout, cancellation, loss and close all end here."""
        if ticket.state > LOST:
            return
        heir = ticket.heir if self.valid(ticket, now) else None
        if ticket.details.stays >= WILL_STAY:
            heir = None
            self._leave_to_stay(ticket)
        ticket.heir, ticket.group, ticket.since = None, (), now
        if (line := self.lines[ticket.name]).lined and ticket.state is LINED:
            del line.lined[ticket]
        else:
            del line.placed[ticket]
            if ticket.state < HELD:
                self._stop_waiting(ticket, line)
        if not line.placed and not line.lined:
            del self.lines[ticket.name]
        if self.observed and ticket.entered is not None:
            self.notices.append(("left", ticket))
        if heir is not None and self._may_hand_over(ticket, heir, now) and self._admit(heir, now):
            ticket.heir, ticket.claim = heir, 0
            # Otherwise the withdrawal may admit others too.
            if heir.limit == ticket.limit and heir.details.permits == ticket.details.permits:
                ticket.state = HAND_OVER[ticket.state]
                if not self._handed:
                    self.deadlines.look(ticket, now + timing.POSTPONE)
                return self._handed.append(ticket)
        if self._handed:
            self.send_handed(now)
        if self.outbox.withdraw(ticket):
            ticket.state = LEAVE[ticket.state]
            if ticket not in self.deadlines.young:
                self.deadlines.look(ticket, now + timing.RELEASE_WAIT)
        else:
            self._end(ticket)

    def _leave_to_stay(self, ticket: LiveTicket) -> None:
        """The server keeps it for the rest of its `min_hold`, unless it was never entered."""
        self.staying.pop(ticket, None)
        if ticket.entered is None:
            ticket.details = replace(ticket.details, stays=WILL_STAY)
        else:
            ticket.amend(left=True, **({"waited": waited} if (waited := ticket.waited()) else {}))

    def _may_hand_over(self, ticket: LiveTicket, heir: LiveTicket, now: float) -> bool:
        """The heir takes this ticket's place, and needs no more room, so the rule grants it unasked."""
        if self._handed and now > self._handed[0].since + timing.POSTPONED_TOO_LONG:
            return False  # this holder must wait to hear whether it was evicted in its predecessor's name
        return heir.state is QUEUED and heir.epoch == ticket.epoch and self.outbox.unbroken(ticket)

    def send_handed(self, now: float) -> None:
        for ticket in self._handed:
            ticket.state = LEAVE[ticket.state]
            self.outbox.withdraw(ticket)
            self.deadlines.look(ticket, ticket.since + timing.RELEASE_WAIT)
        self._handed.clear()

    def close(self, reason: str, tickets: list[LiveTicket], now: float) -> None:
        """Refuse the waiters and tell the holders."""
        for ticket in tickets:
            self.refuse(ticket, Refusal.CLOSED, now)
            self._lose(ticket, reason, now)

    def move(self, backend: Backend, now: float) -> None:
        """Go on with another back end."""
        self.send_handed(now)
        self.backend, self.outbox = backend, Outbox(backend)
        for ticket in self.tickets.values():
            self.outbox.adopt(ticket, backend.lane(ticket.name))
        self._renew_in_time(now)

    def has_let_go(self, now: float) -> bool:
        """Whether every ticket is leaving, and none has a `min_hold` to store again should the server have lost it."""
        return not self.lines and all(ticket.details.stays <= now for ticket in self.tickets.values())

    def is_idle(self) -> bool:
        """Whether the server is owed nothing: no withdrawal, and no answer to a roll call."""
        return not self.tickets and all(lane.grace.resting for lane in self.outbox.lanes.values())

    def abandon(self, reason: str) -> None:
        """End every ticket with no word to the server. It relies on no invariant, for one may be broken."""
        for ticket in self.tickets.values():
            if ticket.state is HELD:
                ticket.reason = reason
            ticket.state, ticket.settled = ENDED, True
        self.woken.extend(self.tickets.values())
        self.tickets, self.lines, self.to_refill, self.staying, self._handed = {}, {}, {}, {}, []
        self.outbox, self.deadlines = Outbox(self.backend), Deadlines(self.tickets)

    def batches(self, now: float, hurried: bool = False) -> list[Batch]:
        """What to send now."""
        while self.to_refill:
            line = self.to_refill.popitem()[0]
            while line.lined and line.has_room(next(iter(line.lined))):
                self._place(line.lined.popitem(last=False)[0], line)
        if self._handed and hurried:
            self.send_handed(now)
        batches = self.outbox.take(now, hurried)
        if self.outbox.pending:
            self.deadlines.by(self.outbox.resume_at)
        return batches

    # What the back end reports

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError, now: float) -> None:
        valid_until = batch.sent + timing.VALID * self.backend.lease
        for ticket, result in self.outbox.answered(batch, results, now):
            if ticket.state is LEAVING:
                if result is GONE or result is REVOKED:
                    self._was_missing(ticket, result, now)
                if type(result) is Word:
                    self._end(ticket)
                continue
            confirms = (type(result) is Granted or type(result) is Queued) and batch.sent > ticket.confirmed
            if confirms and (ticket.state < HELD or self.valid(ticket, now)):  # too late, it revives nothing
                ticket.confirmed, ticket.excused = batch.sent, -inf
                ticket.valid_until = valid_until if valid_until < ticket.max_hold_at else ticket.max_hold_at
                if ticket not in self.deadlines.young:  # for the server may have shortened the lease
                    self.deadlines.look(ticket, valid_until)
                if ticket in self.staying and batch.sent >= self.staying[ticket][0]:
                    self._wake_stayer(ticket)
            self._hear(ticket, result, now)

    def _wake_stayer(self, ticket: LiveTicket) -> None:
        if self.staying.pop(ticket, None):
            self.woken.append(ticket)

    def pushed(self, number: int, result: Result, now: float) -> None:
        if (ticket := self.tickets.get(number)) is None:
            return
        if result is LOOK and ticket.state is QUEUED and ticket.phase == STORED:
            self._look_again(ticket)
        elif self.outbox.pushed(ticket, result):
            self._hear(ticket, result, now)

    def sighted(self, batch: Batch, sighting: Sighting, now: float) -> None:
        for ticket, result in self.outbox.sighted(batch, sighting, now):
            if ticket.state is PLACED or result is GONE:
                self._hear(ticket, result, now)

    def doubt(self, lane: Hashable, now: float) -> None:
        self.outbox.doubt(lane)

    def changed(self, unsure: Iterable[Hashable], now: float) -> None:
        self.outbox.changed(unsure)
        if self.tickets:
            self._renew_in_time(now)

    def failed(self, error: BackendError, lanes: Iterable[Hashable], now: float) -> None:
        keys = set(lanes)
        for ticket in [ticket for ticket in self.tickets.values() if ticket.lane.key in keys]:
            self.refuse(ticket, error, now)  # a holder stays valid for as long as it was promised

    def _hear(self, ticket: LiveTicket, result: Result, now: float) -> None:
        if ticket.state >= HELD:  # one that was handed its lock is Queued until the server sees the release
            if result is GONE:
                self._lose(ticket, GONE_REASON, now)
        elif type(result) is Granted:
            ticket.fence = result.fence or ticket.fence
            if not self._admit(ticket, now):
                self.outbox.renew(ticket)
        elif type(result) is Queued or result is BUSY:
            self._must_queue(ticket, result, now)
        else:
            self.refuse(ticket, result if isinstance(result, BackendError) else Refusal.LAPSE, now)

    def _admit(self, ticket: LiveTicket, now: float) -> bool:
        """Nobody enters on an old confirmation: the ticket may have expired since, or be about to."""
        if now - ticket.confirmed > timing.FRESH * self.backend.lease:
            return False
        self._stop_waiting(ticket, line := self.lines[ticket.name])
        ticket.state, ticket.claim, line.moved = ADMIT[ticket.state], ticket.fence, now
        self.woken.append(ticket)
        return True

    def _must_queue(self, ticket: LiveTicket, result: Result, now: float) -> None:
        line = self.lines[ticket.name]
        if line.lined and not line.queued:  # then so must every ticket behind it
            for other in [other for other in line.lined if not other.patient]:
                self.refuse(other, Refusal.BUSY, now)
        if type(result) is not Queued or not ticket.patient:
            return self.refuse(ticket, Refusal.BUSY, now)
        if ticket.state is PLACED:
            ticket.state, ticket.queued_at = QUEUE[ticket.state], now
            line.queued += 1
            self.deadlines.look(ticket, now + timing.LONG_WAIT)
        ticket.fence, ticket.recheck_at = result.fence or ticket.fence, now + result.recheck + timing.SLACK
        self.deadlines.look(ticket, ticket.recheck_at)
        ahead = self.tickets.get(result.behind or 0)
        if ahead is not None and ahead.state <= HELD and ticket.fits_for(ahead) and ticket.details.stays < WILL_STAY:
            ahead.heir = ticket

    def refuse(self, ticket: LiveTicket, refusal: Refusal | LockError, now: float) -> None:
        if ticket.state < HELD:
            ticket.refusal = refusal
            self.woken.append(ticket)
            self.withdraw(ticket, now)

    def _lose(self, ticket: LiveTicket, reason: str, now: float) -> None:
        for each in (ticket.group or (ticket,)) if ticket.state is HELD else ():
            if each.state is HELD:
                each.reason = reason if each is ticket else f"lost with {ticket.name!r}: {reason}"
                each.since = now
                each.state = LOSE[each.state]
                self.deadlines.look(each, now + (1 - timing.VALID) * self.backend.lease)
                self.notices.append(("lost", each))
                self._wake_stayer(each)

    def _was_missing(self, ticket: LiveTicket, result: Word, now: float) -> None:
        """Whoever evicted it meant the holder, who by then may have been its heir, or that one's.

        But a revocation waits for the withdrawal. If that was prompt, the holder that it meant has let go.
        """
        last, late = ticket, now > ticket.since + ticket.lane.round_trip + timing.POSTPONED_TOO_LONG
        while last.heir is not None and last.state > LOST and (late or result is GONE):
            last = last.heir
        self._lose(last, GONE_REASON, now)
        spared = late and ticket.limit == 1  # nobody but its heir can have entered beside it
        for each in [last] if spared else [ticket, last]:
            if each.state is LEAVING and each.entered is not None and each.reason is None and not each.settled:
                each.reason = "its ticket was gone from the server by the time of its release"
                self.notices.append(("lost", each))

    def _end(self, ticket: LiveTicket) -> None:
        ticket.state = END[ticket.state]
        ticket.heir, ticket.settled = None, True
        self.woken.append(ticket)
        del self.tickets[ticket.number]
        self.deadlines.young.pop(ticket, None)
        if not self.tickets:
            self.deadlines.heap.clear()

    # Time

    def tick(self, now: float) -> None:
        if now - self.deadlines.due > timing.STALL:
            self._woke = now
        for ticket in self.deadlines.passed(now):
            self.deadlines.look(ticket, self._meet_deadlines(ticket, now))
        if now >= self.round_at:
            self.outbox.renew_all()
            self.round_at = inf
        if self.tickets or self.deadlines.young_until < inf:
            self._renew_in_time(now)

    def _renew_in_time(self, now: float) -> None:
        self.round_at = min(self.round_at, now + timing.RENEWAL * self.backend.lease)
        self.deadlines.by(self.round_at)

    def _meet_deadlines(self, ticket: LiveTicket, now: float) -> float:
        """Do what has fallen due in the ticket's state, and return its next deadline."""
        if ticket.state < HELD:
            return min(self._meet_waiters_deadlines(ticket, now), self._note_a_stall(ticket, now))
        if ticket.state is HELD:
            return self._meet_holders_deadlines(ticket, now) if self.valid(ticket, now) else inf
        if ticket.state is LOST:  # the ticket outlasts the notice, so that the body can stop before anyone enters
            if now < (end := ticket.since + (1 - timing.VALID) * self.backend.lease):
                return end
            self.withdraw(ticket, now)
        elif ticket.state is HANDED:
            self.send_handed(now)
        elif now < (end := ticket.since + timing.RELEASE_WAIT):
            return end
        elif not ticket.settled:
            ticket.settled = True
            self.woken.append(ticket)
        return inf

    def _meet_holders_deadlines(self, ticket: LiveTicket, now: float) -> float:
        due = inf
        if ticket in self.staying:
            if now >= (due := self._excuse(ticket, self.staying[ticket][1], now)):
                ticket.refusal, due = Refusal.SILENCE, inf
                self._wake_stayer(ticket)
        elif (waited := ticket.waited()) and now >= (due := ticket.queued_at + waited + timing.SETTLED_IN):
            ticket.queued_at = due = inf
            self.amend(ticket, {"waited": waited}, now)
        return min(due, ticket.valid_until)

    def _note_a_stall(self, ticket: LiveTicket, now: float) -> float:
        """A waiter in a queue that stands still may be in a deadlock, or may be what others in one wait behind."""
        patient = ticket.state is QUEUED and ticket.timeout_at == inf and not ticket.details.note
        if not (patient or (ticket.nested and ticket.patient and ticket.state in (LINED, QUEUED))):
            return inf  # one that only waits for the server's answer is in no cycle
        line = self.lines[ticket.name]
        if now < (due := max(ticket.since, line.moved) + timing.LONG_WAIT):
            return due
        if ticket.nested:
            self.notices.append(("stalled", ticket))
            return inf
        ahead = line.noted
        if ahead and ahead.state is QUEUED and ahead.number < ticket.number and ticket.fits_for(ahead):
            return now + timing.LONG_WAIT  # whatever keeps this one out keeps that one out
        line.noted = ticket
        ticket.amend(patient=True)
        if ticket.kind != "mutex":  # which seldom has readers ahead, so its note waits for the next renewal
            self.outbox.renew(ticket)
        return inf

    def _excuse(self, ticket: LiveTicket, end: float, now: float) -> float:
        if now >= end and ticket.excused == -inf:
            ticket.excused = self._woke + timing.EXCUSE  # only once, or a lagging loop would never time out
        return max(end, ticket.excused)

    def _meet_waiters_deadlines(self, ticket: LiveTicket, now: float) -> float:
        if now >= ticket.recheck_at:
            ticket.recheck_at = inf
            self._look_again(ticket)
        if now >= ticket.timeout_at:
            ticket.patient = False  # the first answer decides: a free lock is never reported busy
            if self.lines[ticket.name].queued and ticket.timeout_at > -inf:
                self.refuse(ticket, Refusal.BUSY, now)
                return inf
        # Until its own step is sent, an answer to any other shows that the server is there.
        heard = min(ticket.lane.heard, ticket.owed or inf)
        deferred = min(ticket.lane.deferred, ticket.since + timing.MOST_DEFERRED)
        contact, lease = max(ticket.since, heard, deferred), self.backend.lease
        if ticket.timeout_at == -inf:
            end = contact + min(lease, timing.FIRST_ANSWER)
        else:
            end = min(contact + lease, max(ticket.timeout_at, deferred) + timing.LAST_ANSWER)
        if now < (end := self._excuse(ticket, end, now)):
            ahead = [each for each in (ticket.timeout_at, ticket.valid_until) if each > now]  # it may be granted
            return min(end, ticket.recheck_at, *ahead)
        backlog = ticket.timeout_at > -inf and heard > ticket.timeout_at
        self.refuse(ticket, Refusal.BACKLOG if backlog else Refusal.SILENCE, now)
        return inf
