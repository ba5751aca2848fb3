"""One ticket's votes on Redlock's servers."""

import asyncio
import random
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from typing import Any, cast

from ... import clock, timing
from ...core.lane import MISSING, UNWANTED, Lane, Parcel
from ...core.outbox import Outbox
from ...core.protocol import (
    AGAIN,
    BUSY,
    DEFERRED,
    GONE,
    WITHDRAWN,
    Batch,
    Granted,
    Listener,
    Queued,
    Result,
    Settings,
    Sighting,
    Ticket,
    Verb,
)
from ...errors import BackendError, BackendUnavailable
from ...observers import log_grace
from .backend import MakeNode, RedisBackend

VOTES = 1024  # a vote's number is its ticket's times this, plus a count of its replacements
UNDECIDED = BackendUnavailable("no majority of the servers has answered")


class Electorate:
    """The servers, each a plain Redis back end and a lane of one outbox. It passes what they say to the ballots."""

    def __init__(self, nodes: list[MakeNode], settings: Settings, listener: Listener) -> None:
        servers = [RedisBackend(make_node, settings, self, _hint) for make_node in nodes]
        self.servers = {server.lane(""): server for server in servers}
        self.outbox: Outbox[Vote] = Outbox(servers[0])  # which finds any server's connection from its lane
        self.lanes = [self.outbox.lane(key) for key in self.servers]
        self.lease, self.listener = settings.lease, listener
        self.majority = len(nodes) // 2 + 1
        self.spare = len(nodes) - self.majority
        self.votes: dict[int, Vote] = {}  # those that have not been withdrawn, by number
        self.loop = asyncio.get_running_loop()
        self._sending: asyncio.Handle | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self._failing: set[Hashable] = set()  # the lanes whose servers refuse, or have never been reached
        self._offset = max(time.time_ns() // 1000, 10**15) - int(clock.now() * 1e6)  # until a server has told the time

    def send_soon(self) -> None:
        if self.outbox.pending and self._sending is None:
            self._sending = self.loop.call_soon(self._send_scheduled)

    def _send_scheduled(self) -> None:
        self._sending = None
        self.send()

    def send(self, hurried: bool = False) -> None:
        for batch in self.outbox.take(now := clock.now(), hurried):
            self.servers[batch.lane].send(batch)
        if self.outbox.resume_at < inf:
            if self._resuming is not None:
                self._resuming.cancel()
            self._resuming = self.loop.call_later(self.outbox.resume_at - now, self.send)

    def deliver(self, reports: Callable[[Any], None], news: object) -> None:
        self.listener.deliver(reports, news)

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError) -> None:
        for vote, result in self.outbox.answered(batch, results, clock.now()):
            vote.ballot.hear(vote, result, batch.sent)
        if self.outbox.lanes[batch.lane].deferred >= batch.sent:
            for each in batch.steps:
                cast(Vote, each).ballot.deferred()
        self.send_soon()

    def sighted(self, batch: Batch, sighting: Sighting) -> None:
        for vote, result in self.outbox.sighted(batch, sighting, clock.now()):
            vote.ballot.hear(vote, result, batch.sent)
        if (lane := self.outbox.lanes[batch.lane]).deferred >= batch.sent and lane.grace.closed:
            for each in list(lane.tickets):
                cast(Vote, each).ballot.deferred()
        if remark := self.outbox.remark(batch.lane, clock.now()):
            self.loop.call_soon(log_grace, batch.lane.node.link.where, *remark)

    def doubt(self, lane: Hashable) -> None:
        self.outbox.doubt(lane)
        self.send_soon()

    def pushed(self, number: int, result: Result) -> None:
        if (vote := self.votes.get(number)) is not None and self.outbox.pushed(vote, result):
            vote.ballot.hear(vote, result)
        self.send_soon()

    def changed(self, unsure: Iterable[Hashable] = ()) -> None:
        self._failing -= {key for key, server in self.servers.items() if server.trouble(key) is None}
        self.outbox.changed(unsure)
        self.send_soon()

    def failed(self, error: BackendError, lanes: Iterable[Hashable] = ()) -> None:
        self._failing.update(lanes)
        if len(self._failing) > self.spare:
            self.listener.failed(error)

    def crashed(self, bug: Exception) -> None:
        self.listener.crashed(bug)

    def moment(self) -> str:
        """Roughly the servers' time. It orders waiters and proposes fences, and no promise rests on it."""
        return str(self._offset + int(clock.now() * 1e6))

    def saw(self, fence: int, exact: bool) -> None:
        """A fence was given just now: by a server's clock if `exact`, else perhaps a little behind it."""
        offset = fence - int(clock.now() * 1e6)
        self._offset = offset if exact else max(offset, self._offset)


class Vote(Parcel):
    """A ticket's place on one server."""

    __slots__ = ("ballot", "confirmed", "error", "fence", "recheck_at", "won")

    def __init__(self, ballot: Ballot, lane: Lane) -> None:
        ticket, ballot.cast = ballot.ticket, ballot.cast + 1
        Parcel.__init__(
            self, ticket.name, ticket.number * VOTES + ballot.cast % VOTES, "mutex", 1, ballot.patient, lane
        )
        self.ballot, self.fence, self.won = ballot, 0, False
        self.details = ticket.details
        self.confirmed, self.recheck_at = -inf, inf
        self.error: BackendError | None = None
        ballot.all.votes[self.number] = self
        ballot.all.outbox.place(self)

    def leave(self) -> bool:
        """Returns whether its server will answer that."""
        self.won, electorate = False, self.ballot.all
        return electorate.votes.pop(self.number, None) is not None and electorate.outbox.withdraw(self)


def _hint(vote: Any, verb: Verb) -> str:
    """The fence that a placed vote must record; else a moment, to queue by and to propose as the next fence."""
    ballot: Ballot = vote.ballot
    return str(ballot.fence or "") if verb == "renew" else ballot.moment


class Ballot:
    """It is granted once a majority has granted it and recorded its fence.

    Its fence is the highest that a majority gave. The next holder's majority shares a server with
    the one that recorded it, and that server gives a higher one. Waiters queue in the same order
    everywhere, so a vote splits only in a race; then each side yields, and the first in order wins.
    """

    def __init__(self, electorate: Electorate, ticket: Ticket, patient: bool, moment: str) -> None:
        self.all, self.ticket, self.patient, self.moment = electorate, ticket, patient, moment
        self.asked: list[Batch] = []  # its steps that have yet to be answered
        self.votes: list[Vote] = []
        self.former: list[Vote] = []  # those that it held with, and has lost
        self.fence = self.stalls = self.cast = 0
        self.told = -inf  # when the last step that has been answered was sent
        self.held = self.leaving = self.opposed = False
        self.timer: asyncio.TimerHandle | None = None
        self.owed: set[Vote] = set()
        self.missing = 0

    def ask(self, batch: Batch) -> None:
        """Place it, or renew it and try again for the votes that it lacks."""
        self.asked.append(batch)
        self._replace(lambda vote: vote.phase >= MISSING or (not vote.fence and vote.confirmed > -inf))
        for vote in self.votes:
            vote.details = self.ticket.details
            self.all.outbox.renew(vote)
            vote.overtaken = True  # if its placing is under way, the answer to that cannot vouch for this step
        self.votes = self.votes or [Vote(self, lane) for lane in self.all.lanes]

    def withdraw(self, batch: Batch) -> None:
        for earlier in self.asked:
            self.all.listener.answered(earlier, UNDECIDED)
        self.asked, self.leaving, self.moment = [batch], True, self.all.moment()
        self._stop_timer()
        for vote in self.former:
            vote.leave()
        for vote in self.votes:
            vote.details = self.ticket.details
        self.owed = {vote for vote in self.votes if vote.leave()}
        self._count_withdrawals()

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
        if type(result) is Granted or type(result) is Queued or result is BUSY:
            if result is BUSY:  # it is not stored and so is never renewed: this answers every step until now
                sent = clock.now()
            if sent > vote.confirmed:
                vote.confirmed = sent
            if type(result) is Granted:
                vote.won, vote.error, vote.fence, vote.recheck_at = True, None, result.fence, inf
            else:
                fence, recheck = (result.fence, result.recheck) if type(result) is Queued else (0, inf)
                vote.won, vote.error, vote.fence, vote.recheck_at = False, None, fence, clock.now() + recheck
                self.opposed = True
            if self.asked or not self.held:
                self._tally()
        elif isinstance(result, BackendError):
            vote.error = result
            if not self.leaving and sum(each.error is not None for each in self.votes) > self.all.spare:
                self._answer(result)
        elif vote.phase != UNWANTED:
            self._lost(vote)
        elif vote in self.owed:
            self.owed.remove(vote)
            self.missing += result is not WITHDRAWN
            self._count_withdrawals()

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
            if len(won) < majority and not self.opposed:
                return  # the rest have yet to answer
            if won and (len(won) < majority or self.fence):
                self._expect_stall()
            # An old grant may have lapsed, and another holder come and gone, with a higher fence.
            for vote in [vote for vote in won if clock.now() - vote.confirmed > self.all.lease / 2]:
                won.remove(vote)
                self._expect_stall()
                self.all.outbox.renew(vote)
            if len(won) < majority:
                return self._report_queued(len(won))
            if not self.fence:
                self.fence = max(vote.fence for vote in won)
                behind = [vote for vote in won if vote.fence != self.fence]
                self.all.saw(self.fence, exact=bool(behind))
                for vote in behind:
                    self._expect_stall()
                    self.all.outbox.renew(vote)
            won = [vote for vote in won if vote.fence == self.fence]  # it gave this fence, or recorded it
        if len(won) >= majority:
            news, self.held = not self.held, True
            self._stop_timer()
            for vote in won:
                vote.claim = self.fence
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

    def _expect_stall(self) -> None:
        if self.timer is None:
            pause = min(timing.STRAGGLE * 2 ** min(self.stalls, 5), timing.LONGEST_STRAGGLE)
            self.timer = self.all.loop.call_later(pause * random.uniform(0.75, 1.25), self._stalled)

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
        vote.won = False
        if not self.held:
            self.fence = 0
            self._replace(lambda each: each is vote)
        elif sum(each.won for each in self.votes) < self.all.majority and not self._answer(GONE):
            self.all.listener.pushed(self.ticket.number, GONE)

    def _count_withdrawals(self) -> None:
        if len(self.owed) <= self.all.spare:  # the slower servers are still asked, but may be dead
            self.owed.clear()
            self._answer(GONE if self.missing > self.all.spare else WITHDRAWN)

    def _replace(self, which: Callable[[Vote], bool]) -> None:
        for index, vote in enumerate(self.votes):
            if which(vote):
                # If it was revoked, it must keep its place until the holder has stopped.
                self.former.append(vote) if vote.claim else vote.leave()
                self.votes[index] = Vote(self, vote.lane)

    def _stop_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
