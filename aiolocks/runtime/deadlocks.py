"""Ends deadlocks. An owner that waits long while it holds other locks says so in their notes, and reads others'."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import inf

from .. import clock, timing
from ..background import Chore
from ..core.cycles import Cycle, Graph
from ..core.states import HELD, LINED, LiveTicket
from ..errors import Deadlock, LockError
from ..notes import Note, Wait
from ..tickets import Queue
from .questions import Questions

MOST_READ = 32  # names at once, since other requests wait behind them

type Amend = Callable[..., None]  # changes fields of the note on one of a session's tickets


@dataclass(slots=True, eq=False)
class Nested:
    """A wait, and what its owner cannot release until it ends."""

    owned: Callable[[], Sequence[tuple[Amend, LiveTicket]]]
    limited: Callable[[], bool]  # a `max_hold` will stop its owner
    id: str = ""
    victim: str = ""
    told: Sequence[tuple[Amend, LiveTicket]] = ()
    cycle: Cycle | None = None  # that it was last seen in, timeouts or not


class Deadlocks:
    def __init__(self, questions: Questions, owner: str, amend: Amend, refuse: Callable[..., None]) -> None:
        self.nested: dict[LiveTicket, Nested] = {}
        self._questions = questions
        self._owner = owner
        self._amend = amend
        self._refuse = refuse
        self._stalled: dict[LiveTicket, Nested] = {}
        self._pause = 0.0
        self._chore = Chore(self._watch, "deadlocks")

    def stalled(self, ticket: LiveTicket) -> None:
        if (nested := self.nested.get(ticket)) is not None and ticket not in self._stalled:
            nested.id = f"{time.time():016.3f}:{self._owner}:{ticket.number}"
            self._stalled[ticket], self._pause = nested, timing.FIRST_CYCLE_LOOK
            self._tell(ticket, nested)
            self._chore.start()

    def ended(self, ticket: LiveTicket) -> None:
        del self.nested[ticket]
        if (nested := self._stalled.pop(ticket, None)) is not None:
            for amend, each in nested.told:
                amend(each, awaits=None, timed=False, victim="")

    async def stop(self) -> None:
        await self._chore.stop()

    def _tell(self, ticket: LiveTicket, nested: Nested) -> None:
        timed = ticket.timeout_at < inf or nested.limited()
        wait = Wait(nested.id, ticket.name, ticket.limit, ticket.details.permits, ticket.state is LINED)
        self._amend(ticket, wait=nested.id, patient=not timed)
        nested.told = nested.owned()
        for amend, each in nested.told:
            amend(each, awaits=wait, timed=timed or each.max_hold_at < inf, victim=nested.victim)

    async def _watch(self) -> None:
        took = 0.0  # so that with very many waits, looking takes half of the time at most
        while self._stalled:
            pause, self._pause = self._pause, min(2 * self._pause, timing.LAST_CYCLE_LOOK)
            await asyncio.sleep(max(pause, took))
            began = clock.now()
            with suppress(LockError):  # the waiters meet it too
                self._judge(await self._read())
            took = min(clock.now() - began, timing.LONG_WAIT)

    def _judge(self, queues: dict[str, Queue]) -> None:
        fatal = Graph(queues, overlook_timed=False).cycles()
        timed = any(ticket.timeout_at < inf for ticket in self._stalled)
        named = Graph(queues, overlook_timed=True).cycles() if timed else {}
        for ticket, nested in [(ticket, nested) for ticket, nested in self._stalled.items() if ticket.state < HELD]:
            cycle, before = fatal.get(nested.id), nested.victim
            nested.cycle, nested.victim = named.get(nested.id), cycle.victim if cycle else ""
            placed = ticket.state is not LINED and not Note.read(ticket.details.note).wait  # since it was noted
            if cycle and cycle.victim == nested.id and cycle.agreed:
                self._refuse(ticket, Deadlock(f"deadlock: {cycle.words}"))
            elif nested.victim != before or placed:
                self._tell(ticket, nested)
                self._pause = timing.FIRST_CYCLE_LOOK

    async def _read(self) -> dict[str, Queue]:
        """The queues that our waits lead to, if they lead back to one of ours. Until then, only holders are read."""
        awaited: dict[str, list[Wait]] = {}
        fresh = {ticket.name for ticket in self._stalled}
        while fresh:
            found = await _each(self._questions.holders, fresh)
            for name, holders in found.items():
                awaited[name] = [wait for each in holders if (wait := Note.read(each.note).awaits)]
            fresh = {wait.name for name in found for wait in awaited[name]} - awaited.keys()
        ours = {nested.id for nested in self._stalled.values()}
        if not any(wait.id in ours for waits in awaited.values() for wait in waits):
            return {}
        return await _each(self._questions.queue, [name for name, waits in awaited.items() if waits])


async def _each[T](read: Callable[[str], Awaitable[T]], names: Iterable[str]) -> dict[str, T]:
    found: dict[str, T] = {}
    rest = iter(names)
    while some := list(islice(rest, MOST_READ)):
        found |= zip(some, await asyncio.gather(*map(read, some)), strict=True)
    return found
