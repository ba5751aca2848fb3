"""One client's claims on one name."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .claim import Claim
    from .session import Session

MOST_QUEUED = 64
MOST_UNANSWERED = 1024

_NO_OVERFLOW: OrderedDict[Claim, None] = OrderedDict()  # shared and always empty: few lines need one


class Line:
    """Keeps waiters beyond 64 out of the server's queue, so that a hand-over costs the same under any load."""

    __slots__ = (
        "deferred", "name", "overflow", "placed", "queued", "recheck", "refilling", "session", "waiting",
    )  # fmt: skip

    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.name = name
        self.placed: dict[Claim, None] = {}  # passed to the back end
        self.overflow = _NO_OVERFLOW  # not yet, and in order
        self.waiting = 0  # of those placed, how many are not granted
        self.queued = 0  # of those waiting, how many the server has told to queue
        self.deferred = -inf  # when the server last put off placing one
        self.refilling = False
        self.recheck: tuple[float, asyncio.TimerHandle] | None = None
        session.lines[name] = self
        if session.renewal.idle:
            session.renewal.start()

    def join(self, claim: Claim) -> None:
        if not self.overflow and (self.waiting < MOST_QUEUED or self._has_room(claim)):
            self._place(claim)
            return
        if self.overflow is _NO_OVERFLOW:
            self.overflow = OrderedDict()
        self.overflow[claim] = None
        if self.queued and not claim.patient:
            claim.give_up(False)

    def _has_room(self, claim: Claim) -> bool:
        # While nobody is known to queue, a crowd of readers may all be granted at once.
        return self.waiting < MOST_QUEUED or (not self.queued and self.waiting < min(claim.limit, MOST_UNANSWERED))

    def _place(self, claim: Claim) -> None:
        self.placed[claim] = None
        self.waiting += 1
        self.session.backend.place(claim)

    def blocked(self, claim: Claim, recheck: float | None) -> None:
        """The server says that `claim` must queue. Then so must every claim behind it."""
        if not self.queued:
            for other in [other for other in self.overflow if not other.patient]:
                other.give_up(False)
        if claim not in self.placed:
            return
        if not claim.busy:
            claim.busy = True
            self.queued += 1
        if recheck is not None:
            due = monotonic() + recheck
            if due < self.session.renewal.horizon and (self.recheck is None or due < self.recheck[0] - 0.002):
                self._cancel_recheck()
                self.recheck = due, self.session.loop.call_later(recheck + 0.002, self._recheck)

    def _recheck(self) -> None:
        self.recheck = None
        # All of them: any one might be granted or withdrawn, and bring no word of when to look next.
        for claim in [claim for claim in self.placed if claim.busy]:
            self.session.backend.renew(claim)

    def _cancel_recheck(self) -> None:
        if self.recheck is not None:
            self.recheck[1].cancel()

    def stop_waiting(self, claim: Claim) -> None:
        self.waiting -= 1
        if claim.busy:
            claim.busy = False
            self.queued -= 1
        if self.overflow and not self.refilling:
            # Not at once: waiters that give up together should not each be placed first.
            self.refilling = True
            self.session.loop.call_soon(self._refill)

    def _refill(self) -> None:
        self.refilling = False
        while self.overflow and self._has_room(next(iter(self.overflow))):
            self._place(self.overflow.popitem(last=False)[0])

    def remove(self, claim: Claim, was_waiting: bool) -> bool:
        """Returns whether the claim had been passed to the back end."""
        placed = claim in self.placed
        if placed:
            del self.placed[claim]
            if was_waiting:
                self.stop_waiting(claim)
        else:
            del self.overflow[claim]
        if not self.placed and not self.overflow:
            del self.session.lines[self.name]
            if self.recheck is not None:
                self._cancel_recheck()
            if self.session.orphaned:
                self.session.loop.call_soon(self.session.close_if_idle)
        return placed
