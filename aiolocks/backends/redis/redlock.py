"""Mutexes on a majority of independent Redis servers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import replace
from statistics import mode
from typing import Any

from ... import clock, timing
from ...background import spawn
from ...core.lane import Lane
from ...core.protocol import WITHDRAWN, Backend, Batch, Listener, Settings, Ticket
from ...errors import BackendError, BackendUnavailable
from ...tickets import Entry
from .backend import MakeNode, RedisBackend
from .ballot import UNDECIDED, VOTES, Ballot, Electorate


def _owes(lane: Lane) -> bool:
    """A withdrawal, or an answer to the roll."""
    return bool(lane.connection and (lane.tickets or not lane.grace.resting))


class RedlockBackend(Backend):
    batch_size = 1  # each ballot is decided in its own time

    def __init__(self, nodes: list[MakeNode], settings: Settings, listener: Listener) -> None:
        super().__init__(settings, listener)
        self._all = Electorate(nodes, settings, listener)
        self.weight = len(nodes)
        self._ballots: dict[Ticket, Ballot] = {}
        self._tickets: Counter[str] = Counter()  # by name
        self._held_back: dict[Ballot, Batch] = {}

    def connection(self, lane: None) -> object:
        return self  # each server minds its own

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
                    self._all.loop.call_later(timing.HOLD_BACK, self._place_held_back)
                self._held_back[ballot] = batch

    def flush(self, hurried: bool) -> None:
        if self._all.outbox.pending:
            self._all.send(hurried)

    def rest(self, hurried: bool = False) -> None:
        for server in self._all.servers.values():
            server.rest(hurried)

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
        self._all.send_soon()

    async def _poll[T](self, question: Callable[[RedisBackend], Coroutine[Any, Any, T]]) -> dict[RedisBackend, T]:
        """The answers of a majority, and of those that follow it closely."""
        answers: dict[RedisBackend, T] = {}
        errors: list[BackendError] = []

        async def ask(server: RedisBackend) -> None:
            try:
                answers[server] = await question(server)
            except BackendError as error:
                errors.append(error)

        pending = {spawn(ask(server), "question") for server in self._all.servers.values()}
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
        return BackendUnavailable(f"no majority of {len(self._all.lanes)} servers: {'; '.join(map(str, errors))}")

    async def connect(self) -> None:
        await self._poll(lambda server: server.connect())

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        votes: defaultdict[object, list[tuple[int, RedisBackend, Entry]]] = defaultdict(list)
        for server, entries in (await self._poll(lambda server: server.entries(name, most))).items():
            for rank, entry in enumerate(entries):
                number, _, owner, _ = (entry.key or "0:::").split(":", 3)
                votes[owner.removeprefix("!"), int(number) // VOTES].append((rank, server, entry))
        merged = []
        for places in votes.values():
            if len(places) >= self._all.majority:
                places.sort(key=lambda place: (place[0], place[2].fence))
                rank, _, entry = places[self._all.majority - 1]
                fence = mode(each.fence for _, _, each in places)  # a holder's is on a majority
                note = mode([each.note for _, _, each in places if each.note] or [""])
                key = {server: each for _, server, each in places}
                merged.append((rank, replace(entry, fence=fence, key=key, note=note)))
        return [entry for _, entry in sorted(merged, key=lambda each: (each[0], each[1].fence))]

    async def names(self, prefix: str) -> list[str]:
        return list(set().union(*(await self._poll(lambda server: server.names(prefix))).values()))

    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        await self._poll(
            lambda server: server.evict(name, [each.key[server] for each in entries if server in each.key], at_once)
        )

    def trouble(self, lane: None) -> BackendError | None:
        errors = [self._all.servers[each.key].trouble(each.key) or each.error for each in self._all.lanes]
        return self._no_majority(list(filter(None, errors))) if any(errors) else None

    def bequeath(self) -> object:
        return self._all.lanes, self._ballots

    def inherit(self, bequest: tuple[list[Lane], dict[Ticket, Ballot]]) -> None:
        lanes, self._ballots = bequest
        self._tickets.update(ticket.name for ticket in self._ballots)
        keys = {former: lane.key for former, lane in zip(lanes, self._all.lanes, strict=True)}
        for ballot in self._ballots.values():
            ballot.all, ballot.asked, ballot.timer = self._all, [], None
            for vote in [vote for vote in ballot.votes + ballot.former if vote in vote.lane.tickets]:
                self._all.outbox.adopt(vote, keys[vote.lane])
                self._all.votes[vote.number] = vote

    async def close(self) -> None:
        # Withdrawals that a majority has answered may still be on their way to the rest.
        began = clock.now()
        for lane in () if self._ballots else self._all.lanes:
            while (
                _owes(lane)
                and clock.now() < min(max(began, lane.heard), began + timing.CLOSE_SILENCE) + timing.FAREWELL
            ):
                await asyncio.sleep(timing.GLANCE)
        await asyncio.gather(*(server.close() for server in self._all.servers.values()))

    def disown(self) -> None:
        for server in self._all.servers.values():
            server.disown()
