"""One ticket's votes on Redlock's servers."""

import asyncio
import random
import time
from collections.abc import Callable
from itertools import count
from math import inf

from ... import clock, timing
from ...core.outbox import Outbox, Parcel
from ...core.protocol import AGAIN, DEFERRED, GONE, WITHDRAWN, Batch, Granted, Listener, Queued, Result, Ticket
from ...errors import BackendError, BackendUnavailable

VOTES = 1024  # a vote's number is its ticket's times this, plus a count of its replacements
UNDECIDED = BackendUnavailable("no majority of the servers has answered")


class Electorate:
    """What all of a client's ballots share."""

    def __init__(self, size: int, lease: float, listener: Listener, send_soon: Callable[[], None]) -> None:
        self.lease, self.listener, self.send_soon = lease, listener, send_soon
        self.majority = size // 2 + 1
        self.spare = size - self.majority
        self.outboxes: list[Outbox[Vote]] = []
        self.failing: set[object] = set()  # the servers that refuse, or have never been reached
        self.votes: dict[int, Vote] = {}  # those that have not been withdrawn, by number
        self._offset = max(time.time_ns() // 1000, 10**15) - int(clock.now() * 1e6)  # until a server has told the time

    def moment(self) -> int:
        """Roughly the servers' time. It orders waiters and proposes fences, and no promise rests on it."""
        return self._offset + int(clock.now() * 1e6)

    def saw(self, fence: int, exact: bool) -> None:
        """A fence was given just now: by a server's clock if `exact`, else perhaps a little behind it."""
        offset = fence - int(clock.now() * 1e6)
        self._offset = offset if exact else max(offset, self._offset)


class Vote(Parcel):
    """A ticket's place on one server."""

    __slots__ = ("ballot", "confirmed", "error", "fence", "left", "outbox", "recheck_at", "won")

    def __init__(self, ballot: "Ballot", outbox: "Outbox[Vote]") -> None:
        ticket, name = ballot.ticket, ballot.ticket.name
        number = ticket.number * VOTES + next(ballot.cast) % VOTES
        Parcel.__init__(self, name, number, ticket.kind, 1, ballot.patient, outbox.lane(name))
        self.ballot, self.outbox = ballot, outbox
        self.fence = 0
        self.left = self.won = False
        self.confirmed, self.recheck_at = -inf, inf
        self.error: BackendError | None = None
        ballot.all.votes[number] = self
        outbox.place(self)

    def leave(self) -> bool:
        """Returns whether its server will answer that."""
        if self.left:
            return False
        self.left, self.won = True, False
        del self.ballot.all.votes[self.number]
        return self.outbox.withdraw(self)


class Ballot:
    """It is granted once a majority has granted it and recorded its fence.

    Its fence is the highest that a majority gave. The next holder's majority shares a server with
    the one that recorded it, and that server gives a higher one. Waiters queue in the same order
    everywhere, so a vote splits only in a race; then each side yields, and the first in order wins.
    """

    def __init__(self, electorate: Electorate, ticket: Ticket, patient: bool, moment: int) -> None:
        self.all, self.ticket, self.patient, self.moment = electorate, ticket, patient, moment
        self.asked: list[Batch] = []  # its steps that have yet to be answered
        self.votes: list[Vote] = []
        self.cast = count(1)
        self.fence = self.stalls = 0
        self.told = -inf  # when the last step that has been answered was sent
        self.held = self.leaving = False
        self.timer: asyncio.TimerHandle | None = None
        self.owed: set[Vote] = set()
        self.missing: list[bool] = []

    def ask(self, batch: Batch) -> None:
        """Place it, or renew it and try again for the votes that it lacks."""
        self.asked.append(batch)
        self._replace(lambda vote: vote.left or (not vote.fence and vote.confirmed > -inf))
        for vote in self.votes:
            vote.outbox.renew(vote)
        self.votes = self.votes or [Vote(self, outbox) for outbox in self.all.outboxes]

    def withdraw(self, batch: Batch) -> None:
        for earlier in self.asked:
            self.all.listener.answered(earlier, UNDECIDED)
        self.asked, self.leaving, self.moment = [batch], True, self.all.moment()
        self._stop_timer()
        self.owed = {vote for vote in self.votes if vote.leave()}
        if not self.owed:
            self._answer(WITHDRAWN)

    def _answer(self, result: Result, vouched: float = inf) -> bool:
        """Answer the steps that were sent by the time that is `vouched` for. Returns whether there were any."""
        answered = [batch for batch in self.asked if batch.sent <= vouched]
        del self.asked[: len(answered)]
        for batch in answered:
            self.told = batch.sent
            self.all.listener.answered(batch, [result])
        return bool(answered)

    def hear(self, vote: Vote, result: Result, sent: float = -inf) -> None:
        """One server's answer to a step that was `sent` then, or its push."""
        if isinstance(result, BackendError):
            vote.error = result
            if not self.leaving and sum(each.error is not None for each in self.votes) > self.all.spare:
                self._answer(result)
        elif vote.left:
            self._withdrawn(vote, result is GONE)
        elif result is GONE:
            self._lost(vote)
        else:
            vote.confirmed, vote.won, vote.error = max(sent, vote.confirmed), type(result) is Granted, None
            vote.fence = result.fence if isinstance(result, Granted | Queued) else 0
            vote.recheck_at = clock.now() + result.recheck if isinstance(result, Queued) else inf
            self._tally()

    def deferred(self) -> None:
        """Some server will place nothing yet. That is an answer, if a majority has given one."""
        if self.asked and not self.fence and not self.leaving:
            since = self.asked[0].sent
            heard = [vote for vote in self.votes if max(vote.confirmed, vote.lane.deferred) >= since]
            if len(heard) >= self.all.majority > sum(vote.lane.deferred < since for vote in self.votes):
                self._answer(DEFERRED)

    def _tally(self) -> None:
        won, majority = [vote for vote in self.votes if vote.won], self.all.majority
        if not self.held:
            if won and self.timer is None:
                pause = min(timing.STRAGGLE * 2 ** min(self.stalls, 5), timing.LONGEST_STRAGGLE)
                self.timer = asyncio.get_running_loop().call_later(pause * random.uniform(0.75, 1.25), self._stalled)
            # An old grant may have lapsed, and another holder come and gone, with a higher fence.
            for vote in [vote for vote in won if clock.now() - vote.confirmed > self.all.lease / 2]:
                won.remove(vote)
                vote.outbox.renew(vote)
            if len(won) < majority:
                return self._report_queued(len(won))
            if not self.fence:
                self.fence = max(vote.fence for vote in won)
                behind = [vote for vote in won if vote.fence != self.fence]
                self.all.saw(self.fence, exact=bool(behind))
                for vote in behind:
                    vote.outbox.renew(vote)
            won = [vote for vote in won if vote.fence == self.fence]  # it gave this fence, or recorded it
        if len(won) >= majority and (self.asked or not self.held):
            news, self.held = not self.held, True
            self._stop_timer()
            vouched = sorted(vote.confirmed for vote in won)[-majority]
            if not self._answer(Granted(self.fence), vouched) and news:
                # A push rests on the last answer, which another majority may have given.
                self.all.listener.pushed(self.ticket.number, Granted(self.fence) if vouched >= self.told else AGAIN)

    def _report_queued(self, wins: int) -> None:
        if self.asked:
            heard = [vote for vote in self.votes if vote.confirmed >= self.asked[0].sent]
            if len(heard) >= self.all.majority and (len(heard) - wins > self.all.spare or self.stalls):
                recheck = min(vote.recheck_at for vote in heard) - clock.now()
                self._answer(Queued(0, recheck), sorted(vote.confirmed for vote in heard)[-self.all.majority])
        elif (soonest := min(vote.recheck_at if vote.confirmed >= self.told else inf for vote in self.votes)) < inf:
            self.all.listener.pushed(self.ticket.number, Queued(0, soonest - clock.now()))

    def _stalled(self) -> None:
        self.timer, self.fence = None, 0
        self.stalls += 1
        if (wins := sum(vote.won for vote in self.votes)) < self.all.majority:
            self._report_queued(wins)
            if self.patient and any(vote.confirmed > -inf and not vote.won for vote in self.votes):
                self._replace(lambda vote: vote.won)
        self._tally()
        self.all.send_soon()

    def _lost(self, vote: Vote) -> None:
        # A holder takes a lost vote again only at its next renewal, or it could outrun an eviction.
        vote.leave()
        if not self.held:
            self.fence = 0
            self._replace(lambda each: each is vote)
        elif sum(each.won for each in self.votes) < self.all.majority and not self._answer(GONE):
            self.all.listener.pushed(self.ticket.number, GONE)

    def _withdrawn(self, vote: Vote, missing: bool) -> None:
        if vote in self.owed:
            self.owed.remove(vote)
            self.missing.append(missing)
            gone = sum(self.missing) > self.all.spare
            if gone or not self.owed or self.missing.count(False) >= self.all.majority:
                self.owed.clear()  # the slower servers are still asked, but not waited for
                self._answer(GONE if gone else WITHDRAWN)

    def _replace(self, which: Callable[[Vote], bool]) -> None:
        for index, vote in enumerate(self.votes):
            if which(vote):
                vote.leave()
                self.votes[index] = Vote(self, vote.outbox)

    def _stop_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
