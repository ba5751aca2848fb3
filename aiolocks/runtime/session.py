"""A client on one event loop: it feeds the machine with events and the time, and acts on what comes out."""

import asyncio
import logging
import sys
from asyncio import Future
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .. import clock, timing
from ..background import Chore, resolve
from ..core.machine import Machine
from ..core.protocol import Batch, Details, Result, Settings, Sighting, Target
from ..core.states import HELD, LEAVING, LOST, LiveTicket
from ..errors import BackendError, ClientClosed, LockError
from ..observers import log, log_grace
from ..tickets import Kind
from . import alarm, worker
from .deadlocks import Deadlocks, Nested
from .questions import Questions
from .reports import Reports
from .wake import Wake

MOST_HURRIED = 16  # batches unanswered, beyond which a hurry waits for the loop's turn to end, so as to batch


class Session:
    def __init__(self, target: Target, settings: Settings, home: dict[Any, Session]) -> None:
        self.home = home  # its client's sessions
        self.backend = target.open(settings, self)
        self.machine = Machine(self.backend)
        self.reports = Reports(target.where)
        self.machine.observed = self.reports.telemetry is not None
        self.blocks: dict[LiveTicket, list[Any]] = {}  # the open blocks on each ticket, innermost last
        self.owned: dict[tuple[Hashable, str], list[LiveTicket]] = {}  # the tickets of each owner's open blocks
        self.watchers: dict[LiveTicket, set[Future[None]]] = {}  # woken when it is lost or released
        self.unwatch: Callable[[], None] = lambda: None  # ends its watch on the loop's end
        self.farewell: Callable[[], asyncio.TimerHandle | None] = lambda: None  # its timer for the loop's closing
        self.orphaned = self.moved = False
        self.scope = target.where, settings.namespace  # sessions with the same one see the same names
        self._target = target
        self._settle_in(asyncio.get_running_loop())

    def _settle_in(self, key: object) -> None:
        self.loop = asyncio.get_running_loop()
        self.questions = Questions(self.backend, self._target.where, partial(self._report, self.machine.send_handed))
        refuse = partial(self._report, self.machine.refuse)
        self.deadlocks = Deadlocks(self.questions, self.backend.settings.owner, self.amend, refuse)
        self.closing: LockError | None = None  # what callers are told, once it is closing
        self.ended = self._turn_coming = self._hurried = False
        self._waits: dict[LiveTicket, Wake] = {}  # for a grant, and later for the withdrawal
        self._alarm = alarm.Alarm(self._tick)
        self._key, self.home[key] = key, self
        self._lasting = worker.enter(self)  # its loop never stops, so it can rest at leisure

    # What callers ask for

    def ask(
        self, name: str, kind: Kind, limit: int, details: Details, timeout_at: float, patient: bool = True
    ) -> LiveTicket:
        if self.closing is not None:
            raise self.closing.about(name)
        ticket = self.machine.ask(name, kind, limit, details, timeout_at, patient, clock.now())
        self._act(self._turn_coming or self._lasting)  # else other tasks may be about to ask too
        return ticket

    def news_of(self, ticket: LiveTicket, nested: Nested | None = None) -> Awaitable[None]:
        if nested is not None:
            return self._nested_news_of(ticket, nested)
        wake = self._waits[ticket] = Wake(self.loop)
        return wake

    async def _nested_news_of(self, ticket: LiveTicket, nested: Nested) -> None:
        ticket.nested, self.deadlocks.nested[ticket] = True, nested
        try:
            await self.news_of(ticket)
        finally:
            self.deadlocks.ended(ticket)

    def amend(self, ticket: LiveTicket, **changes: object) -> None:
        if self.loop is asyncio._get_running_loop():  # a task may be finalized anywhere
            self._report(self.machine.amend, ticket, changes)

    def stay(self, tickets: Sequence[LiveTicket], min_hold: float) -> None:
        self._report(self.machine.stay, tickets, min_hold)

    async def stay_first(self, tickets: Sequence[LiveTicket], min_hold: float) -> LiveTicket:
        """Wait until the server has stored a `min_hold`. Returns a ticket that was refused, if any was."""
        self.stay(tickets, min_hold)
        for ticket in tickets:
            while ticket in self.machine.staying:
                await self.news_of(ticket)
            if ticket.refusal is not None:
                break
        return ticket

    def valid(self, ticket: LiveTicket) -> bool:
        if self.machine.valid(ticket, clock.now()):
            return True
        self._act()
        return False

    def enter(self, tickets: tuple[LiveTicket, ...], min_hold: float, max_hold: float, interrupts: bool) -> bool:
        entered = self.machine.enter(tickets, min_hold, max_hold, interrupts, clock.now())
        if min_hold or self.machine.deadlines.due < self._alarm.due or not entered:
            self._act()
        return entered

    def withdraw(self, tickets: Sequence[LiveTicket], hurried: bool) -> None:
        """It is `hurried` unless the caller will wait for the reply, and so keep the loop running."""
        machine, now = self.machine, clock.now()
        try:
            for ticket in tickets:
                machine.withdraw(ticket, now)
                hurried = hurried or ticket.reason is not None
        except Exception as bug:
            return self.crashed(bug)
        if hurried and (self.backend.pipelines or self._may_stop(tickets)):
            self._hurry()
        self._act(True)

    def _may_stop(self, leaving: Sequence[LiveTicket]) -> bool:
        """Whether a block has failed, or the client has no other ticket for which its loop would have to go on."""
        cancelled = isinstance(sys.exception(), asyncio.CancelledError)
        failed = not cancelled and any(ticket.entered is not None for ticket in leaving)
        return not self._lasting and (failed or not self.machine.lines)

    def _hurry(self) -> None:
        self._hurried = True
        exiting = isinstance(sys.exception(), SystemExit | KeyboardInterrupt)  # which skips the rest of the turn
        if exiting or all(len(lane.unanswered) < MOST_HURRIED for lane in self.machine.outbox.pending):
            self._flush()

    async def settle(self, tickets: Iterable[LiveTicket]) -> None:
        """Wait until the withdrawals of these tickets are answered, but for less than a second."""
        try:
            for ticket in tickets:
                awaited = ticket in self._waits and not self._waits[ticket].scheduled  # and not by a cancelled task
                if not ticket.settled and ticket.state > LOST and not awaited:
                    await self.news_of(ticket)
        except BaseException:
            self.withdraw((), hurried=True)
            raise

    def _hurry_the_late(self) -> None:
        """An exit is about to stop waiting, and its withdrawal may not have had its turn to be sent."""
        machine = self.machine
        late = any(ticket.state is LEAVING and ticket in self._waits for ticket in machine.woken)
        if late and not (machine.lines and machine.outbox.has_backlog()):
            self._hurried = True
            self._flush()

    # What the back end reports

    def deliver(self, reports: Callable[[Any], None], news: object) -> None:
        if self._turn_coming:
            return reports(news)
        self._turn_coming = True
        try:
            reports(news)
        finally:
            try:
                self._turn()
            except (SystemExit, KeyboardInterrupt) as leaving:  # a task's, which uvloop would take for a bad reply
                self.loop.call_soon(_raise, leaving)

    def answered(self, batch: Batch, results: Sequence[Result] | BackendError) -> None:
        if not self.ended:  # as `_report`, whose packing of arguments would cost a lone task 1%
            try:
                self.machine.answered(batch, results, clock.now())
                if self.machine.notices or not self._turn_coming:  # else the turn's end acts
                    self._act()
            except Exception as bug:
                self.crashed(bug)

    def sighted(self, batch: Batch, sighting: Sighting) -> None:
        self._report(self.machine.sighted, batch, sighting, act=False)  # the answer follows, and nothing may overtake
        if remark := self.machine.outbox.remark(batch.lane, clock.now()):
            self.loop.call_soon(log_grace, self.reports.where, *remark)

    def doubt(self, lane: Hashable) -> None:
        self._report(self.machine.doubt, lane)

    def pushed(self, number: int, result: Result) -> None:
        self._report(self.machine.pushed, number, result)

    def changed(self, unsure: Iterable[Hashable] = ()) -> None:
        self._report(self.machine.changed, unsure)

    def failed(self, error: BackendError, lanes: Iterable[Hashable] = (None,)) -> None:
        self._report(self.machine.failed, error, lanes)

    def _tick(self) -> None:
        if clock.now() >= self.machine.round_at:
            self.reports.find_telemetry()
            self.machine.observed |= self.reports.telemetry is not None
        self._report(self.machine.tick)
        if not self._lasting:
            self._hurry_the_late()
        if not self.machine.tickets and not self.ended:
            self.backend.rest()

    def _report(self, event: Callable[..., None], *details: object, act: bool = True) -> None:
        if not self.ended:
            try:
                event(*details, clock.now())
                if act:
                    self._act()
            except Exception as bug:
                self.crashed(bug)

    # What comes of it

    def _act(self, alone_goes: bool = False) -> None:
        """If `alone_goes`, a step with nothing to share a batch with is sent at once."""
        machine = self.machine
        if machine.outbox.fresh >= self.backend.early or (
            alone_goes and len(machine.tickets) == 1 and not machine.woken
        ):
            self._flush()
        if machine.notices:
            self._tell()
        if machine.deadlines.due < self._alarm.due and not self.ended:
            self._alarm.set(machine.deadlines.due)
        if not self._turn_coming and (machine.woken or machine.outbox.pending or machine.to_refill) and not self.ended:
            self._turn_coming = True
            self.loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Resume the tasks that have been woken, and then send what they and others have asked for."""
        machine, woken, waits = self.machine, self.machine.woken, self._waits
        # Under nest_asyncio2 a task may run the loop again, and in debug mode the loop times each task.
        apart = self.loop.get_debug() or hasattr(self.loop, "_nest_patched")
        try:
            for _ in range(len(woken)):
                if (wake := waits.pop(woken.popleft(), None)) is not None and not wake.scheduled:
                    wake.schedule() if apart else wake.context.run(wake.resume, wake)
        finally:  # a task's SystemExit comes through here
            self._turn_coming = False
            if machine.outbox.pending or machine.to_refill:
                self._flush()
            if woken or machine.deadlines.due < self._alarm.due:
                self._act()
            if not machine.tickets and not self._lasting and not self.ended:
                self.backend.rest()
            if self.orphaned:
                self.close_if_idle()

    def _flush(self) -> None:
        hurried, self._hurried = self._hurried, False
        try:
            for batch in self.machine.batches(clock.now(), hurried):
                self.backend.send(batch)
            self.backend.flush(hurried)
            if hurried and not self._lasting and self.machine.has_let_go(clock.now()):
                self.backend.rest(hurried=True)
        except Exception as bug:
            if not self.ended:  # else its loop has closed, and refuses to dial or to set a timer
                self.crashed(bug)

    def _tell(self) -> None:
        """Owners hear first. Logs and telemetry run the application's code, so they come last."""
        notices, self.machine.notices = self.machine.notices, []
        for notice, ticket in notices:
            self.deadlocks.stalled(ticket) if notice == "stalled" else self._stop_holders(ticket)
        self.reports.ended(notices, quietly=self.closing is not None)

    def _stop_holders(self, ticket: LiveTicket) -> None:
        for watcher in self.watchers.pop(ticket, ()):
            resolve(watcher, None)
        if ticket.interrupts and ticket.reason is not None:
            for block in self.blocks.get(ticket, ()):
                block.interrupt()

    # The end

    def close(self) -> None:
        """Fail the waiters and tell the holders now; withdraw and disconnect in a task."""
        if self._begin_closing(ClientClosed("the client was closed")):
            self._report(self.machine.close, "its client was closed", list(self.machine.tickets.values()))

    def close_if_idle(self) -> None:
        if not self.machine.lines and self.questions.idle():
            self.close()

    def orphan(self) -> None:
        """Its client has been collected, so it closes with its last ticket."""
        self.orphaned = True
        self.close_if_idle()

    def crashed(self, bug: Exception) -> None:
        """The state may be unsound, so everyone is stopped, and the client's next call starts a new session."""
        error = LockError(f"a bug in aiolocks or its back end: {bug!r}")
        error.__cause__ = bug
        self._begin_closing(error)
        self.closing = error
        self._abandon(str(error))
        log(logging.ERROR, "%s", error, error=bug)

    def _begin_closing(self, error: LockError) -> bool:
        if self.closing is not None:
            return False
        self.closing = error
        self.home.pop(self._key, None)
        self.questions.close(error)
        Chore(self._close, "close").start()
        return True

    async def _close(self) -> None:
        await alarm.until(lambda: not self.blocks, timing.CLOSE_NOTICE)
        self.withdraw(list(self.machine.tickets.values()), hurried=False)
        began = clock.now()
        await alarm.until(
            lambda: self.machine.is_idle() or self.silence(began) > timing.CLOSE_SILENCE,
            max(self.backend.lease, timing.CLOSE_SILENCE),  # by when the rest have expired
        )
        self._abandon("its client was closed")
        await self.deadlocks.stop()
        with suppress(Exception):  # after a crash, anything may fail
            await self.backend.close()
        self.ended = True
        self.stop_timers()
        self.unwatch()
        worker.leave(self)

    def stop_timers(self) -> None:
        self._alarm.close()
        if (timer := self.farewell()) is not None and not self.loop.is_closed():
            timer.cancel()

    def silence(self, since: float) -> float:
        """For how long the server has not answered. Any thread may ask."""
        return clock.now() - max([since, *(lane.heard for lane in list(self.machine.outbox.lanes.values()))])

    def _abandon(self, reason: str) -> None:
        self.machine.abandon(reason)
        for ticket in [*self.blocks, *self.watchers]:
            self._stop_holders(ticket)
        self._act()

    def disown(self, reason: str) -> None:
        """End every hold without a word to the server or the loop, neither of which is ours to use."""
        self.closing, self.ended = ClientClosed(reason), True
        self.home.pop(self._key, None)
        self.machine.abandon(reason)
        self.backend.disown()

    # Holds that outlive their loop

    def kept(self) -> set[LiveTicket]:
        tickets = self.machine.tickets.values() if self.closing is None else ()
        return {each for each in tickets if each.kept and each.state is HELD and each not in self.blocks}

    def shed(self, reason: str, kept: set[LiveTicket]) -> None:
        """End all other tickets, and send that at once."""
        others, now = [each for each in self.machine.tickets.values() if each not in kept], clock.now()
        self.machine.close(reason, others, now)
        self.machine.notices.clear()  # there is nobody left to tell
        for ticket in others:
            self.machine.withdraw(ticket, now)
        self._hurried = True
        self._flush()

    def leave_loop(self) -> object:
        """Returns the back end's bequest."""
        self.ended = True
        self.stop_timers()
        return self.backend.bequeath()

    def move(self, bequest: object) -> None:
        """Go on, on the running loop, until the last hold is released."""
        former, self.backend = self.backend, self._target.open(self.backend.settings, self)
        self.backend.lease = former.lease
        self.backend.inherit(bequest)
        self.machine.move(self.backend, clock.now())
        self.home.pop(self._key, None)
        self.watchers, self.moved, self.orphaned = {}, True, True
        self._settle_in(self)
        self.withdraw_dropped()

    def withdraw_dropped(self) -> None:
        self.withdraw([each for each in self.machine.tickets.values() if not each.kept], hurried=False)


def _raise(error: BaseException) -> None:
    raise error
