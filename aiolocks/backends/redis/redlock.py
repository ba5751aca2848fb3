"""Mutexes on a majority of independent Redis servers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from dataclasses import replace
from math import inf
from statistics import mode
from typing import Any, TypeVar, cast

from ... import clock, timing
from ...background import spawn
from ...core.outbox import Outbox
from ...core.protocol import WITHDRAWN, Backend, Batch, Listener, Result, Settings, Ticket, Verb
from ...errors import BackendError, BackendUnavailable
from ...tickets import Entry
from .backend import MakeNode, RedisBackend
from .ballot import UNDECIDED, VOTES, Ballot, Electorate, Vote

T = TypeVar("T")


def _hint(vote: Ticket, verb: Verb) -> object:
    """The fence that a placed vote must record; else a moment, to queue by and to propose as the next fence."""
    ballot = cast(Vote, vote).ballot
    return (ballot.fence or "") if verb == "renew" else ballot.moment


class Voter:
    """One server: a plain Redis back end, with an outbox of votes. It passes what it hears to their ballots."""

    def __init__(self, make_node: MakeNode, settings: Settings, electorate: Electorate) -> None:
        self.server = RedisBackend(make_node, settings, self, _hint)
        self.outbox: Outbox[Vote] = Outbox(self.server)
        self.lane = self.outbox.lane("")
        self._all = electorate
        electorate.outboxes.append(self.outbox)

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError) -> None:
        for vote, result in self.outbox.answered(batch, results, clock.now()):
            vote.ballot.hear(vote, result, batch.sent)
        if self.lane.deferred >= batch.sent:
            for each in batch.steps:
                cast(Vote, each).ballot.deferred()
        self._all.send_soon()

    def pushed(self, number: int, result: Result) -> None:
        if (vote := self._all.votes.get(number)) is not None and self.outbox.pushed(vote, result):
            vote.ballot.hear(vote, result)
        self._all.send_soon()

    def changed(self, unsure: Iterable[Hashable] = ()) -> None:
        if self.lane.key.node.link.connection is not None:
            self._all.failing.discard(self)
        self.outbox.changed(unsure)
        self._all.send_soon()

    def failed(self, error: BackendError, lanes: Iterable[Hashable] = ()) -> None:
        self._all.failing.add(self)
        if len(self._all.failing) > self._all.spare:
            self._all.listener.failed(error)

    def crashed(self, bug: Exception) -> None:
        self._all.listener.crashed(bug)


class RedlockBackend(Backend):
    batch_size = 1  # each ballot is decided in its own time

    def __init__(self, nodes: list[MakeNode], settings: Settings, listener: Listener) -> None:
        super().__init__(settings, listener)
        self._all = Electorate(len(nodes), self.lease, listener, self._send_soon)
        self._voters = [Voter(make_node, settings, self._all) for make_node in nodes]
        self._ballots: dict[Ticket, Ballot] = {}
        self._tickets: Counter[str] = Counter()  # by name
        self._held_back: dict[Ballot, Batch] = {}
        self._loop = asyncio.get_running_loop()
        self._sending: asyncio.Handle | None = None
        self._resuming: asyncio.TimerHandle | None = None

    def connection(self, lane: None) -> object:
        return self  # each voter minds its own

    def send(self, batch: Batch) -> None:
        [(ticket, verb)] = batch.steps.items()
        if verb == "withdraw":
            self._withdraw(ticket, batch)
        elif ballot := self._ballots.get(ticket):
            ballot.ask(batch)
        else:
            ballot = self._ballots[ticket] = Ballot(self._all, ticket, verb == "place", self._all.moment())
            self._tickets[ticket.name] += 1
            if self._tickets[ticket.name] == 1 or verb == "try":
                ballot.ask(batch)
            else:  # it cannot enter before the ticket of ours ahead has gone
                if not self._held_back:
                    self._loop.call_later(timing.HOLD_BACK, self._place_held_back)
                self._held_back[ballot] = batch
        if batch.hurried or len(self._ballots) == (verb != "withdraw") or self._voters[0].outbox.fresh >= self.early:
            self._send(batch.hurried)
        self._send_soon()

    def _withdraw(self, ticket: Ticket, batch: Batch) -> None:
        if (ballot := self._ballots.pop(ticket, None)) is None:
            return self.listener.answered(batch, [WITHDRAWN])
        self._tickets[ticket.name] -= 1
        if not self._tickets[ticket.name]:
            del self._tickets[ticket.name]
        if placing := self._held_back.pop(ballot, None):
            self.listener.answered(placing, UNDECIDED)
        self._place_held_back()
        ballot.withdraw(batch)

    def _place_held_back(self) -> None:
        held_back, self._held_back = self._held_back, {}
        for ballot, batch in held_back.items():
            ballot.ask(batch)
        self._send_soon()

    def _send_soon(self) -> None:
        if self._sending is None and any(voter.outbox.pending for voter in self._voters):
            self._sending = self._loop.call_soon(self._send)

    def _send(self, hurried: bool = False) -> None:
        for each in self._sending, self._resuming:
            if each is not None:
                each.cancel()
        self._sending, now = None, clock.now()
        for voter in self._voters:
            for batch in voter.outbox.take(now, hurried):
                voter.server.send(batch)
        if (resume_at := min(voter.outbox.resume_at for voter in self._voters)) < inf:
            self._resuming = self._loop.call_later(resume_at - now, self._send)

    async def _poll(self, question: Callable[[RedisBackend], Coroutine[Any, Any, T]]) -> dict[RedisBackend, T]:
        """The answers of a majority, and of those that follow it closely."""
        answers: dict[RedisBackend, T] = {}
        errors: list[BackendError] = []

        async def ask(server: RedisBackend) -> None:
            try:
                answers[server] = await question(server)
            except BackendError as error:
                errors.append(error)

        pending = {spawn(ask(voter.server), "question") for voter in self._voters}
        try:
            while pending and len(answers) < self._all.majority and len(errors) <= self._all.spare:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            if len(answers) < self._all.majority:
                raise next((error for error in errors if type(error) is BackendError), self._no_majority(errors))
            if pending:
                await asyncio.wait(pending, timeout=2 * timing.STRAGGLE)
            return answers
        finally:
            for task in pending:
                task.cancel()

    def _no_majority(self, errors: list[BackendError]) -> BackendUnavailable:
        return BackendUnavailable(f"no majority of {len(self._voters)} servers: {'; '.join(map(str, errors))}")

    async def connect(self) -> None:
        await self._poll(lambda server: server.connect())

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        votes: defaultdict[object, list[tuple[int, RedisBackend, Entry]]] = defaultdict(list)
        for server, entries in (await self._poll(lambda server: server.entries(name, most))).items():
            for rank, entry in enumerate(entries):
                number, _, owner, _ = (entry.key or "0:::").split(":", 3)
                votes[owner, int(number) // VOTES].append((rank, server, entry))
        merged = []
        for places in votes.values():
            if len(places) >= self._all.majority:
                places.sort(key=lambda place: (place[0], place[2].fence))
                rank, _, entry = places[self._all.majority - 1]
                fence = mode(each.fence for _, _, each in places)  # a holder's is on a majority
                merged.append((rank, replace(entry, fence=fence, key={server: each for _, server, each in places})))
        return [entry for _, entry in sorted(merged, key=lambda each: (each[0], each[1].fence))]

    async def names(self, prefix: str) -> list[str]:
        return list(set().union(*(await self._poll(lambda server: server.names(prefix))).values()))

    async def evict(self, name: str, entries: list[Entry]) -> None:
        await self._poll(
            lambda server: server.evict(name, [each.key[server] for each in entries if server in each.key])
        )

    def trouble(self, lane: None) -> BackendError | None:
        errors = [error for each in self._voters if (error := each.server.trouble(each.lane.key) or each.lane.error)]
        return self._no_majority(errors) if errors else None

    async def close(self) -> None:
        # Withdrawals that a majority has answered may still be on their way to the rest.
        began = clock.now()
        for lane in [voter.lane for voter in self._voters if not self._ballots]:
            while lane.tickets and lane.connection and clock.now() < max(began, lane.heard) + timing.FAREWELL:
                await asyncio.sleep(timing.GLANCE)
        await asyncio.gather(*(voter.server.close() for voter in self._voters))

    def disown(self) -> None:
        for voter in self._voters:
            voter.server.disown()
