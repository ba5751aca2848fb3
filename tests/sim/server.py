"""A server that keeps queues as the real ones do, a network to it, and the back end that speaks over that."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from unittest import mock

import aiolocks
from aiolocks import backends, timing
from aiolocks.backends import Connection, Granted, Linked, Queued, Sighting, Target, Word
from aiolocks.backends.watchdog import Watchdog


@dataclass(slots=True, eq=False)
class Row:
    backend: object
    ticket: object
    fence: int
    expires: float
    granted: bool = False
    revoked: bool = False
    restored: bool = False  # and not renewed since
    note: str = ""


def count_due(rows):
    """The rule, word for word."""
    limits, permits = [row.ticket.limit for row in rows], [row.ticket.details.permits for row in rows]
    return next((at for at in range(len(rows)) if sum(permits[: at + 1]) > min(limits[: at + 1])), len(rows))


class Server:
    def __init__(self, world, lease=None, step_time=0.0, reply_delay=0.0, batch_time=0.0):
        """It may impose a `lease`, take time over each step or batch, and let pushes overtake replies."""
        self.world, self.lease, self.step_time, self.reply_delay = world, lease, step_time, reply_delay
        self.batch_time = batch_time
        self.queues = defaultdict(list)
        self.links = []
        self.pipes = {}  # the newest of each back end
        self.owners = {}  # the back end of each ticket
        self.epochs = defaultdict(int)
        self.forgotten = {}  # tickets that it forgot, and when
        self.excused = set()  # those that were evicted at once, or whose loss nobody in reach could know of
        self.fence = 0
        self.down_until = self.busy_until = -inf
        self.record, self.roll = "", set()
        self.present = {}  # the connection of each back end that has seen a record
        self.run = self.run_of_record = 0
        self.stopped = -1000.0
        self.restored = False  # it knows that its data may be old
        self.flushed = set()  # tickets that it lost with no restart, until it has called the roll

    def client(self, link, **options):
        self.links.append(link)
        target = Target("sim://", partial(SimBackend, self, link))
        with mock.patch.object(backends, "_registered", lambda scheme: lambda url, namespace: target):
            return aiolocks.connect("sim://", **{"label": "sim", **options})

    def live(self, name):
        return [row for row in self.queues[name] if row.expires > self.world.now]

    def snapshot(self):
        queues = {name: [replace(row, restored=True) for row in rows] for name, rows in self.queues.items()}
        return queues, self.fence, self.record, self.run_of_record, set(self.roll)

    def forget(self, snapshot=({}, 0, "", 0, ())):
        self.forgotten |= {row.ticket: self.world.now for rows in self.queues.values() for row in rows}
        queues, self.fence, self.record, self.run_of_record, roll = snapshot
        self.queues, self.roll = defaultdict(list, queues), set(roll)

    def flush(self):
        self.forget()
        self.flushed |= self.forgotten.keys()

    def restart(self, seconds, restored=False):
        self.down_until, self.stopped, self.run = self.world.now + seconds, self.world.now, self.run + 1
        self.restored |= restored
        self.present.clear()
        for link in self.links:
            link.reset()

    def receive(self, pipe, request, steps):
        self.busy_until = max(self.busy_until, self.world.now) + steps * self.step_time + self.batch_time
        self.world.at(self.busy_until, self._serve, pipe, request, self.down_until)

    def _serve(self, pipe, request, life):
        if life == self.down_until and self.world.now >= life:
            self.world.after(self.reply_delay, pipe.to_client, pipe.replied, request())

    def apply(self, pipe, batch, steps):
        """A sighting if one is due, and the results."""
        backend, visit = pipe.backend, batch.visit
        if batch.in_doubt:
            self.epochs[backend] = max(self.epochs[backend], batch.epoch)
        if batch.epoch < self.epochs[backend]:
            return None, aiolocks.BackendUnavailable("this batch is from a dropped connection")
        if batch.record:
            self.present[backend] = pipe
        if visit and batch.record == self.record:
            self._visit(backend, visit)
        stale = not self.record or batch.record != self.record or self.run != self.run_of_record
        results = [self._step(backend, *step, stale, batch.reclaims and not stale) for step in steps]
        return self._sighting(backend) if stale or visit else None, results

    def _listed(self):
        """It goes on listing a client whose connection has ended unheard."""
        return {backend for backend, pipe in self.present.items() if not pipe.hung_up}

    def _visit(self, backend, visit):
        if visit.settled:
            self.roll.discard(backend)
        if visit.begins:
            self.fence, self.roll = max(self.fence, self._clock()), self._listed()
            self.run_of_record, self.restored = self.run, False
            self.excused |= {ticket for ticket in self.flushed if self.owners[ticket] not in self.roll}
            self.flushed.clear()
        if visit.amendment:
            self.record = visit.amendment
            for other in [other for other in self.present if other is not backend]:
                self.present[other].to_client(other.listener.doubt, None)

    def _clock(self):
        return round((1000 + self.world.now) * 1e6)

    def _sighting(self, backend):
        new = bool(self.record) and self.run != self.run_of_record
        awaited = max((each.lease for each in (self.roll if self.record else self._listed())), default=0)
        return Sighting(
            self.record, self.world.now, self.fence, new, new and self.restored, self.stopped,
            self.down_until + timing.RETURN, None if new else awaited, str(self.run),
            knew=backend.met not in (None, self.run),
        )  # fmt: skip

    def _step(self, backend, ticket, verb, claim, note, stay, stale, reclaims):
        now, rows = self.world.now, self._settle(ticket.name)
        row = next((row for row in rows if row.ticket is ticket), None)
        if verb == "withdraw" and row and not row.revoked and stay > 0:
            row.expires, row.note = now + stay, note
            for waiter in rows[count_due(rows) :]:
                self._push(waiter, Word.LOOK)
            return Word.WITHDRAWN
        if verb == "withdraw":
            self._settle(ticket.name, without=[row])
            return Word.GONE if not row else Word.REVOKED if row.revoked else Word.WITHDRAWN
        if verb != "renew" and stale:
            return Word.AGAIN
        if row is None and verb == "renew" and reclaims and claim:
            rows.insert(sum(each.fence < claim for each in rows), row := Row(backend, ticket, claim, 0, True))
        if (row is None and verb == "renew") or (row and row.revoked):
            return Word.GONE
        if row is None:
            self.fence += 1
            self.owners[ticket] = backend
            rows.append(row := Row(backend, ticket, self.fence, 0))
            row.granted = count_due(rows) == len(rows)
            if verb == "try" and not row.granted:
                rows.pop()
                return Word.BUSY
        row.expires, row.restored, row.note = now + max(backend.lease, stay), False, note
        self.forgotten.pop(ticket, None)
        if row.granted:
            return Granted(row.fence)
        ahead = rows[rows.index(row) - 1]
        soonest = min(each.expires for each in rows)
        ours = ahead.backend is backend and not ahead.revoked
        return Queued(row.fence, soonest - now, ahead.ticket.number if ours else None)

    def _settle(self, name, without=()):
        """Like the real ones, it drops the dead only when a step touches their queue."""
        rows = self.queues[name] = [row for row in self.live(name) if row not in without]
        for row in rows[: count_due(rows)]:
            if not row.granted:
                row.granted = True
                self._push(row, Granted(row.fence))
        return rows

    def _push(self, row, result):
        if pipe := self.pipes.get(row.backend):
            pipe.to_client(row.backend.listener.pushed, row.ticket.number, result)

    def entries(self, name):
        return [
            aiolocks.Entry.stored(
                row.backend.settings.label, row.ticket.limit, row.fence, 0, row, row.ticket.details.permits, row.note
            )
            for row in self._settle(name)
        ]

    def evict(self, name, rows, at_once):
        for row in rows:
            row.revoked = True
            if at_once:
                self.excused.add(row.ticket)
            self._push(row, Word.AGAIN)
        self._settle(name, without=rows if at_once else ())


class Link:
    """The network between one client and the server."""

    def __init__(self, world, latency=0.0005):
        self.world, self.latency = world, latency
        self.dark_until = {"out": -inf, "back": -inf}
        self.trap = None  # "reply" loses the next reply; "request" makes the next request arrive late
        self.pipes = []

    def go_dark(self, seconds, ways=("out", "back"), deliver=True):
        """Unless `deliver`, the connections that it touches stay silent for ever."""
        self.dark_until |= dict.fromkeys(ways, self.world.now + seconds)
        for pipe in self.pipes:
            pipe.dead |= not deliver

    def reset(self):
        for pipe in list(self.pipes):
            pipe.reset()


class Pipe(Connection):
    """A connection: each way, messages arrive in order or not at all."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.network, self.world = backend, backend.network, backend.network.world
        self.loop = asyncio.get_running_loop()
        self.pending = []
        self.dead = self.hung_up = False  # the second once the server knows of its end
        self.watchdog = Watchdog(lambda: self.pending, lambda: self.abort(aiolocks.BackendUnavailable("no answer")))
        self._last = {"out": 0.0, "back": 0.0}
        self.network.pipes.append(self)

    def _carry(self, way, action, *arguments):
        network = self.network
        leaves = max(self.world.now, network.dark_until[way])
        self._last[way] = max(self._last[way], leaves + network.latency * self.world.rng.uniform(0.5, 1.5))
        self.world.at(self._last[way], lambda: self.dead or action(*arguments))

    def request(self, request, on_reply, steps=1):
        if self.error is not None:
            return
        if not self.pending:
            self.watchdog.start()
        self.pending.append(on_reply)
        server, trap = self.backend.server, self.link and self.network.trap
        if trap:
            self.network.trap = None
            delay = self.network.latency if trap == "reply" else self.backend.lease * self.world.rng.uniform(0.05, 0.5)
            self.world.at(max(self._last["out"], self.world.now) + delay, server.receive, self, request, steps)
            self.reset()
        else:
            self._carry("out", server.receive, self, request, steps)

    def to_client(self, action, *arguments):
        self._carry("back", self.loop.call_soon, self._arrived, action, arguments)

    def _arrived(self, action, arguments):
        if self.error is None:
            self.watchdog.quiet = 0
            self.backend.listener.deliver(lambda news: action(*news), arguments)

    def replied(self, reply):
        self.pending.pop(0)(reply)

    def reset(self):
        self.dead = self.hung_up = True
        arrives = max(self.world.now, self.network.dark_until["back"]) + self.network.latency
        self.world.at(arrives, self.loop.call_soon, self.abort, aiolocks.BackendUnavailable("reset"))

    def shut(self):
        self.network.pipes.remove(self)
        self._carry("out", setattr, self, "hung_up", True)
        if self.link is not None:
            self.backend.drops.append(self.world.now)


class SimBackend(Linked):
    def __init__(self, server, network, settings, listener):
        super().__init__(settings, listener, "sim://")
        self.server, self.network = server, network
        self.met = None  # the first run of the server that it met
        self.drops = []  # when it saw a connection end
        self.trusted = {}  # until when each ticket may be trusted, by promise 4 and on its process's clock

    async def dial(self, attempt):
        pipe = Pipe(self)
        try:
            await asyncio.sleep(2 * self.network.latency)
            if self.server.world.now < self.server.down_until:
                raise ConnectionRefusedError
            await pipe.reply_to(partial(pipe.request, lambda: None))
        except BaseException:
            pipe.abort()
            raise
        return pipe

    def link_up(self, connection):
        self.lease = self.server.lease or self.lease
        self.server.pipes[self] = connection
        self.met = self.server.run if self.met is None else self.met

    def send(self, batch):
        def answered(reply):
            sighting, results = reply
            if sighting:
                self.listener.sighted(batch, sighting)
            for (ticket, *_), result in zip(steps, results, strict=True) if isinstance(results, list) else ():
                too_late = ticket.entered is not None and pipe.loop.clock() > self.trusted[ticket]
                if isinstance(result, Granted | Queued) and not too_late:
                    self.trusted[ticket] = sent + 5 / 6 * self.lease
            self.listener.answered(batch, results)

        pipe = batch.connection
        steps = [
            (ticket, verb, ticket.claim, ticket.details.note, ticket.details.stays - batch.sent)
            for ticket, verb in batch.steps.items()
        ]
        sent = pipe.loop.clock()
        pipe.request(partial(self.server.apply, pipe, batch, steps), answered, len(steps))

    async def _ask(self, question, *arguments):
        return await self.link.call(lambda pipe: pipe.reply_to(partial(pipe.request, partial(question, *arguments))))

    async def entries(self, name, most=None):
        return await self._ask(self.server.entries, name)

    async def names(self, prefix):
        return await self._ask(
            lambda: [name for name in list(self.server.queues) if self.server.live(name) and name.startswith(prefix)]
        )

    async def evict(self, name, entries, at_once):
        await self._ask(self.server.evict, name, [entry.key for entry in entries], at_once)
