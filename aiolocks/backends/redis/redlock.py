"""Mutexes on a majority of independent Redis servers."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import replace
from math import inf
from statistics import mode
from time import monotonic
from typing import Any, TypeVar, cast

from ...background import spawn
from ...errors import BackendError, BackendUnavailable
from ...tickets import Entry, Ticket
from ..base import Backend, Settings
from .backend import RedisBackend
from .node import Node

T = TypeVar("T")

VOTES = 1024  # a vote's number is its ticket's times this, plus a count of its replacements
HOLD_BACK = 0.01  # seconds
STALL = 0.02  # seconds that a split vote, or a slow server, is first given


class Server(RedisBackend):
    quorum = True

    def hints(self, batch: list[Ticket]) -> list[str]:
        """The fence that a placed vote must record; else a moment, to queue by and to propose as the next fence."""
        ballots = [(vote.fence and not vote.leaving, cast(Vote, vote).ballot) for vote in batch]
        return [str((ballot.fence if placed else ballot.moment) or "") for placed, ballot in ballots]


class Vote(Ticket):
    """A ticket's place on one server."""

    __slots__ = ("ballot", "confirmed", "error", "heard", "recheck", "server", "won")

    def __init__(self, ballot: Ballot, server: Server) -> None:
        ticket = ballot.ticket
        self.name, self.kind, self.limit, self.patient = ticket.name, ticket.kind, 1, ticket.patient
        ballot.cast += 1
        self.number = ticket.number * VOTES + ballot.cast % VOTES
        self.fence = self.sends = 0
        self.leaving = self.won = False
        self.ballot = ballot
        self.server = server
        self.confirmed = self.heard = -inf
        self.recheck = inf
        self.error: BackendError | None = None
        server.place(self)

    @property
    def turned_away(self) -> bool:
        """Its server has answered, but not stored it."""
        return not self.fence and (self.confirmed > -inf or self.error is not None)

    def leave(self) -> None:
        if not self.leaving:
            self.leaving, self.won = True, False
            self.server.withdraw(self)

    def granted(self, sent: float) -> None:
        self.confirmed = self.heard = sent
        self.admitted()

    def admitted(self) -> None:
        self.won, self.error, self.recheck = True, None, inf
        self.ballot.tally()

    def queued(self, sent: float, recheck: float | None = None) -> None:
        self.confirmed = self.heard = sent
        self.won, self.error = False, None
        self.recheck = inf if recheck is None else monotonic() + recheck
        self.ballot.tally()

    def deferred(self) -> None:
        self.heard = monotonic()
        if self.ballot.majority_heard():
            self.ballot.ticket.deferred()

    def gone(self, reason: str) -> None:
        self.leave()
        self.ballot.lost_vote(reason)

    def refused(self, error: BackendError) -> None:
        self.error = error
        if not self.leaving and sum(vote.error is not None for vote in self.ballot.votes) > self.ballot.spare:
            self.ballot.ticket.refused(error)

    def withdrawn(self, missing: bool = False) -> None:
        self.ballot.withdrawn(self, missing)


class Ballot:
    """A ticket's votes. It is granted once a majority has granted it and recorded its fence.

    Its fence is the highest that a majority gave. The next holder's majority shares a server with
    the one that recorded it, and that server gives a higher one. Waiters queue in the same order
    everywhere, so a vote splits only in a race; then each side yields, and the first in order wins.
    """

    def __init__(self, backend: RedlockBackend, ticket: Ticket, moment: int) -> None:
        self.backend = backend
        self.ticket = ticket
        self.majority = backend.majority
        self.spare = len(backend.servers) - backend.majority
        self.moment = moment
        self.fence = self.cast = 0
        self.asked = monotonic()
        self.held = False
        self.reported = -inf
        self.stalls = 0
        self.timer: asyncio.TimerHandle | None = None
        self.owed: set[Vote] = set()
        self.answers: list[bool] = []
        self.votes = [Vote(self, server) for server in backend.servers]

    def majority_heard(self) -> bool:
        return sum(vote.heard >= self.asked for vote in self.votes) >= self.majority

    def renew(self) -> None:
        self.asked = monotonic()
        self._replace(lambda vote: vote.leaving or vote.turned_away)
        for vote in self.votes:
            vote.server.renew(vote)

    def tally(self) -> None:
        if self.ticket.leaving:
            return
        won = [vote for vote in self.votes if vote.won]
        if not self.held:
            if won and self.timer is None:
                pause = min(STALL * 2 ** min(self.stalls, 5), 0.5) * random.uniform(0.75, 1.25)
                self.timer = self.backend.loop.call_later(pause, self._stalled)
            # An old grant may have lapsed, and another holder come and gone, with a higher fence.
            for vote in [vote for vote in won if monotonic() - vote.confirmed > self.backend.lease / 2]:
                won.remove(vote)
                vote.server.renew(vote)
            if len(won) < self.majority:
                return self._report_queued(len(won))
            if not self.fence:
                self.fence = max(vote.fence for vote in won)
                behind = [vote for vote in won if vote.fence != self.fence]
                self.backend.saw(self.fence, exact=bool(behind))
                for vote in behind:
                    vote.server.renew(vote)
            won = [vote for vote in won if vote.fence == self.fence]  # it gave this fence, or recorded it
        if len(won) >= self.majority:
            sent = sorted(vote.confirmed for vote in won)[-self.majority]
            if sent > self.reported:
                self.held, self.reported, self.ticket.fence = True, sent, self.fence
                self._stop_timer()
                self.ticket.granted(sent)

    def _report_queued(self, wins: int) -> None:
        answers = sorted(vote.confirmed for vote in self.votes if vote.confirmed >= self.asked)
        if len(answers) < self.majority:
            return
        if len(answers) - wins > self.spare or self.stalls:
            recheck = min(vote.recheck for vote in self.votes if vote.confirmed >= self.asked)
            self.ticket.queued(answers[-self.majority], None if recheck == inf else recheck - monotonic())

    def _stalled(self) -> None:
        self.timer = None
        self.stalls += 1
        self.fence = 0
        wins = sum(vote.won for vote in self.votes)
        if wins < self.majority:
            self._report_queued(wins)
            if not self.ticket.leaving and any(vote.confirmed > -inf and not vote.won for vote in self.votes):
                self._replace(lambda vote: vote.won)
        self.tally()

    def lost_vote(self, reason: str) -> None:
        # A holder takes a lost vote again only at its next renewal, or it could outrun an eviction.
        if not self.held:
            self.fence = 0
            self._replace(lambda vote: vote.leaving)
        elif sum(vote.won for vote in self.votes) < self.majority:
            self.ticket.gone(reason)

    def _replace(self, which: Callable[[Vote], bool]) -> None:
        for index, vote in enumerate(self.votes):
            if which(vote):
                vote.leave()
                self.votes[index] = Vote(self, vote.server)

    def _stop_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def withdraw(self) -> None:
        self._stop_timer()
        self.moment = self.backend.now()
        self.owed = {vote for vote in self.votes if vote.sends and not vote.leaving}
        if not self.owed:
            self.ticket.withdrawn()
        for vote in self.votes:
            vote.leave()

    def withdrawn(self, vote: Vote, missing: bool) -> None:
        if vote in self.owed:
            self.owed.remove(vote)
            self.answers.append(missing)
            if not self.owed or self.answers.count(False) >= self.majority or sum(self.answers) > self.spare:
                self.owed.clear()  # the slower servers are still asked, but not waited for
                self.ticket.withdrawn(sum(self.answers) > self.spare)


class RedlockBackend(Backend):
    def __init__(self, settings: Settings, nodes: list[Callable[[RedisBackend], Node]]) -> None:
        super().__init__(settings)
        self.servers = [Server(settings, make_node) for make_node in nodes]
        for server in self.servers:
            server.owner, server.signature = self.servers[0].owner, self.servers[0].signature
        self.majority = len(nodes) // 2 + 1
        self._ballots: dict[Ticket, Ballot] = {}
        self._tickets: Counter[str] = Counter()  # by name
        self._held_back: dict[Ticket, int] = {}  # with the moment at which each came
        self._epoch = max(time.time_ns() // 1000, 10**15) - int(
            monotonic() * 1e6
        )  # only until a server has told the time

    def saw(self, fence: int, exact: bool) -> None:
        """A fence was given just now: by a server's clock if `exact`, else perhaps a little behind it."""
        epoch = fence - int(monotonic() * 1e6)
        self._epoch = epoch if exact else max(epoch, self._epoch)

    def now(self) -> int:
        """Roughly the servers' time. It orders waiters and proposes fences, and no promise rests on it."""
        return self._epoch + int(monotonic() * 1e6)

    def place(self, ticket: Ticket) -> None:
        self._tickets[ticket.name] += 1
        if self._tickets[ticket.name] == 1 or not ticket.patient:
            self._ballots[ticket] = Ballot(self, ticket, self.now())
            return
        # It cannot enter before the ticket of ours ahead has gone, so it can travel with that withdrawal.
        if not self._held_back:
            self.loop.call_later(HOLD_BACK, self._place_held_back)
        self._held_back[ticket] = self.now()

    def _place_held_back(self) -> None:
        held_back, self._held_back = self._held_back, {}
        for ticket, moment in held_back.items():
            self._ballots[ticket] = Ballot(self, ticket, moment)

    def renew(self, ticket: Ticket) -> None:
        if ticket in self._ballots:
            self._ballots[ticket].renew()

    def withdraw(self, ticket: Ticket) -> None:
        self._tickets[ticket.name] -= 1
        if not self._tickets[ticket.name]:
            del self._tickets[ticket.name]
        if self._held_back.pop(ticket, None):
            return ticket.withdrawn()
        self._place_held_back()
        self._ballots.pop(ticket).withdraw()

    async def _poll(self, question: Callable[[Server], Coroutine[Any, Any, T]]) -> dict[Server, T]:
        """The answers of a majority, and of those that follow it closely."""
        answers: dict[Server, T] = {}
        errors: list[BackendError] = []

        async def ask(server: Server) -> None:
            try:
                answers[server] = await question(server)
            except BackendError as error:
                errors.append(error)

        pending = {spawn(ask(server), "question") for server in self.servers}
        try:
            while pending and len(answers) < self.majority and len(errors) <= len(self.servers) - self.majority:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            if len(answers) < self.majority:
                raise next((error for error in errors if type(error) is BackendError), self._no_majority(errors))
            if pending:
                await asyncio.wait(pending, timeout=2 * STALL)
            return answers
        finally:
            for task in pending:
                task.cancel()

    def _no_majority(self, errors: list[BackendError]) -> BackendUnavailable:
        return BackendUnavailable(f"no majority of {len(self.servers)} servers: {'; '.join(map(str, errors))}")

    async def connect(self) -> None:
        await self._poll(lambda server: server.connect())

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        votes: defaultdict[object, list[tuple[int, Server, Entry]]] = defaultdict(list)
        for server, entries in (await self._poll(lambda server: server.entries(name, most))).items():
            for rank, entry in enumerate(entries):
                number, _, owner, _ = (entry._key or "0:::").split(":", 3)
                votes[owner, int(number) // VOTES].append((rank, server, entry))
        merged = []
        for places in votes.values():
            if len(places) >= self.majority:
                places.sort(key=lambda place: (place[0], place[2].fence))
                rank, _, entry = places[self.majority - 1]
                fence = mode(each.fence for _, _, each in places)  # a holder's is on a majority
                merged.append((rank, replace(entry, fence=fence, _key={server: each for _, server, each in places})))
        return [entry for _, entry in sorted(merged, key=lambda each: (each[0], each[1].fence))]

    async def names(self, prefix: str) -> list[str]:
        return list(set().union(*(await self._poll(lambda server: server.names(prefix))).values()))

    async def evict(self, name: str, entries: list[Entry]) -> None:
        await self._poll(
            lambda server: server.evict(name, [each._key[server] for each in entries if server in each._key])
        )

    def trouble(self, name: str) -> BackendError | None:
        errors = [error for server in self.servers if (error := server.trouble(name))]
        return self._no_majority(errors) if errors else None

    async def close(self) -> None:
        # Withdrawals that a majority has answered may still be on their way to the rest.
        for _ in range(10):
            if any(
                lane.tickets and not server.trouble("") for server in self.servers for lane in server.lanes.values()
            ):
                await asyncio.sleep(0.01)
        await asyncio.gather(*(server.close() for server in self.servers))

    def disown(self) -> None:
        for server in self.servers:
            server.disown()
