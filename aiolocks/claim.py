"""A ticket's life in its client: waiting, held, perhaps lost, and withdrawn.

Everything here is a plain call on the event loop, so no cancellation can cut a step in two.
"""

from __future__ import annotations

import asyncio
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Final

from .background import log, resolve
from .errors import BackendError, LockError
from .line import Line
from .tickets import Kind, Ticket

if TYPE_CHECKING:
    from .hold import Block
    from .session import Session

WAITING: Final = 0
HELD: Final = 1
LOST: Final = 2
ENDED: Final = 3

VALID = 5 / 6  # of a lease, after the last confirmed renewal was sent
FRESH = 2 / 3  # of a lease: nobody enters on an older confirmation
FIRST_ANSWER = 4.0  # seconds that a try waits for the server
LAST_ANSWER = 0.5  # seconds that a wait outlasts its timeout if the server has yet to answer

Outcome = bool | LockError | None
"""How a wait ends: granted, busy, failed, or None if the ticket lapsed and must queue again."""


class Claim(Ticket):
    __slots__ = (
        "behind", "blocks", "busy", "cancel_on_loss", "confirmed", "deadline", "entered", "generation",
        "group", "heard", "line", "outcome", "reason", "session", "settled", "silence", "state", "timer",
        "valid_until", "watchers",
    )  # fmt: skip

    def __init__(self, session: Session, name: str, kind: Kind, limit: int, timeout: float, patient: bool) -> None:
        self.session = session
        self.name = name
        self.number = session.last_number = session.last_number + 1
        self.kind = kind
        self.limit = limit
        self.patient = patient
        self.fence = self.sends = 0
        self.leaving = False

        self.state = WAITING
        self.outcome: asyncio.Future[Outcome] = session.loop.create_future()
        self.busy = False  # the server has said that it must queue
        self.heard = monotonic()  # when the server last spoke of it
        self.silence = 0  # rounds of renewal since then
        self.confirmed = self.valid_until = -inf
        self.generation = session.backend.generation
        self.behind: Claim | None = None

        self.entered = 0.0
        self.deadline = inf  # the end of max_hold
        self.cancel_on_loss = False
        self.reason: str | None = None  # why it was lost
        self.group: tuple[Claim, ...] = ()  # the claims that are lost with it
        self.blocks: list[Block] = []
        self.watchers: set[asyncio.Future[None]] | None = None
        self.settled: asyncio.Future[None] | None = None

        self.timer: asyncio.TimerHandle | None = None
        if timeout == 0:
            self._await_answer(min(FIRST_ANSWER, session.backend.lease))
        elif timeout < inf:
            self.timer = session.loop.call_later(timeout, self._time_up)
        self.line = session.lines.get(name) or Line(session, name)
        self.line.join(self)

    # What the back end reports

    def granted(self, sent: float) -> None:
        if self.state == WAITING:
            self._confirm(sent)
            self.admitted()
        elif self.valid():  # a late confirmation never revives a hold
            self._confirm(sent)

    def queued(self, sent: float, recheck: float | None = None) -> None:
        if self.state != WAITING:
            return self.granted(sent)  # handed over here; the server has yet to see the release
        self._confirm(sent)
        if not self.patient:
            self.give_up(False)
        self.line.blocked(self, recheck)

    def admitted(self) -> None:
        if self.state != WAITING:
            return
        session = self.session
        if monotonic() - self.confirmed > FRESH * session.backend.lease:
            return session.backend.renew(self)
        self.state = HELD
        if self.timer is not None:
            self.timer.cancel()
        self.line.stop_waiting(self)
        if self.valid_until < session.renewal.horizon:
            self._watch()
        if not self.outcome.done():
            self.outcome.set_result(True)

    def followed_by(self, other: Ticket) -> None:
        if isinstance(other, Claim) and other.limit >= self.limit:
            self.behind = other

    def deferred(self) -> None:
        self.heard, self.silence = monotonic(), 0
        self.line.deferred = self.heard

    def gone(self, reason: str) -> None:
        if self.state == WAITING:
            self.give_up(None)
        else:
            self.lose(reason)

    def refused(self, error: BackendError) -> None:
        self.give_up(error)  # a holder stays valid for as long as it was promised

    def withdrawn(self, missing: bool = False) -> None:
        self.session.leaving.pop(self, None)
        if missing and self.entered and self.reason is None:
            self._note_loss("its ticket was gone from the server by the time of its release")
            if self.behind is not None and self.behind.state == HELD:
                self.session.backend.renew(self.behind)
        self.behind = None
        if self.settled is not None and not self.settled.done():
            self.settled.set_result(None)

    def _confirm(self, sent: float) -> None:
        self.heard, self.silence = monotonic(), 0
        if sent > self.confirmed:
            self.confirmed = sent
            until = sent + VALID * self.session.backend.lease
            self.valid_until = until if until < self.deadline else self.deadline

    # Waiting

    def give_up(self, outcome: Outcome) -> None:
        if self.state == WAITING:
            self.leave()
            resolve(self.outcome, outcome)

    def _time_up(self) -> None:
        if self.line.queued:
            return self.give_up(False)
        self.patient = False  # the first answer decides: a free lock is never reported busy
        self._await_answer(LAST_ANSWER)

    def _await_answer(self, delay: float) -> None:
        self.timer = self.session.loop.call_later(delay, self._unanswered, monotonic() + delay)

    def _unanswered(self, due: float) -> None:
        now = monotonic()
        # If this loop was blocked, the answer may lie unread.
        if now - self.line.deferred < LAST_ANSWER or now - due > LAST_ANSWER / 5:
            self._await_answer(LAST_ANSWER / 2)
        else:
            self.give_up(self.session.unavailable(self.name))

    def _check_contact(self) -> None:
        if self.state == WAITING and self.silence >= 2:
            error = self.session.unavailable(self.name)
            for claim in (*self.line.overflow, self):
                claim.give_up(error)

    # Holding

    def renew(self) -> None:
        """This ticket's part in a round of renewal."""
        session = self.session
        if self.state == HELD:
            if self.valid_until < session.renewal.horizon:
                self._watch()
        elif self.state == WAITING:
            # Silence is counted in rounds too, so that a paused process does not blame the server.
            self.silence += 1
            lease = session.backend.lease
            if self.silence >= 2 and self.heard + lease < session.renewal.horizon:
                session.loop.call_later(max(self.heard + lease - monotonic(), lease / 8), self._check_contact)
        else:
            return
        session.backend.renew(self)

    def limit_hold(self, max_hold: float) -> None:
        self.deadline = self.entered + max_hold
        self.valid_until = min(self.valid_until, self.deadline)
        if self.valid_until < self.session.renewal.horizon:
            self._watch()

    def _watch(self) -> None:
        """Notice the end of validity on time. Only a hold that may end before the next round needs it."""
        if self.valid() and self.valid_until < self.session.renewal.horizon:
            if self.timer is not None:
                self.timer.cancel()
            self.timer = self.session.loop.call_later(self.valid_until - monotonic(), self._watch)

    def why_lost(self) -> str | None:
        """Reads only the clock and plain fields, so any thread may ask."""
        if self.state == HELD and self.reason is None and monotonic() >= self.valid_until:
            if self.valid_until == self.deadline:
                self.reason = f"held for longer than max_hold ({self.deadline - self.entered:.4g} s)"
            else:
                self.reason = "its lease was not renewed in time: no answer from the server, or a blocked loop"
        return self.reason

    def valid(self) -> bool:
        """Whether it is held now. If it has just run out, its holders are told."""
        if self.state != HELD:
            return False
        if self.reason is None and monotonic() < self.valid_until:
            return True
        self.lose(self.why_lost() or "")
        return False

    def lose(self, reason: str) -> None:
        if self.state != HELD:
            return
        self._note_loss(reason)
        session = self.session
        for claim in self.group or (self,):
            if claim.state == HELD:
                claim.state = LOST
                claim.reason = reason if claim is self else f"lost with {self.name!r}: {reason}"
                if claim.timer is not None:
                    claim.timer.cancel()
                # The ticket outlasts the notice, so that the body can stop before anyone else enters.
                claim.timer = session.loop.call_later((1 - VALID) * session.backend.lease, claim.leave)
                claim._wake_watchers()
                if claim.cancel_on_loss:
                    for block in claim.blocks:
                        block.interrupt()

    def _note_loss(self, reason: str) -> None:
        self.reason = reason
        if self.entered and not self.session.closing:
            log.warning("lock %r was lost: %s", self.name, reason)
            if self.session.telemetry is not None:
                self.session.telemetry.lost(self.kind)

    def _wake_watchers(self) -> None:
        for watcher in self.watchers or ():
            resolve(watcher, None)

    # The one release path

    def leave(self) -> None:
        """Withdraw the ticket, in whatever state. Release, timeout, cancellation and close all end here."""
        if self.state == ENDED:
            return
        session = self.session
        was_valid = self.valid()
        was_waiting = self.state == WAITING
        self.state = ENDED
        self.group = ()
        if self.timer is not None:
            self.timer.cancel()
        if self.watchers:
            self._wake_watchers()
        if session.telemetry is not None and self.entered:
            session.telemetry.held(self.kind, monotonic() - self.entered)
        if not self.line.remove(self, was_waiting):
            return
        session.leaving[self] = None
        # The ticket directly behind takes this one's place in the queue, and its limit is no
        # tighter, so the rule grants it. It need not wait to hear that from the server.
        heir = self.behind
        if heir is not None and heir.state == WAITING and was_valid and self.generation == session.backend.generation:
            heir.admitted()
            if heir.state == HELD and heir.limit == self.limit:
                return session.withdraw_soon(self)
        if session.postponed:
            session.withdraw_postponed()
        self.withdraw()

    def withdraw(self) -> None:
        self.leaving = True
        self.session.backend.withdraw(self)
