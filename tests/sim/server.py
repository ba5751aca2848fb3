"""A server that keeps queues as the real ones do, a network to it, and the back end that speaks over that."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from math import inf
from unittest import mock

import aiolocks
from aiolocks import backends
from aiolocks.backends import Connection, Granted, Linked, Queued, Target, Word
from aiolocks.backends.watchdog import Watchdog

GRACE = 1.9  # seconds for which it places nothing after an empty restart


@dataclass(slots=True, eq=False)
class Row:
    backend: object
    ticket: object
    fence: int
    expires: float
    granted: bool = False


def count_due(rows):
    """The rule, word for word."""
    limits = [row.ticket.limit for row in rows]
    return next((ahead for ahead in range(len(rows)) if any(ahead >= each for each in limits[: ahead + 1])), len(rows))


class Server:
    def __init__(self, world, lease=None, step_time=0.0, reply_delay=0.0):
        """It may impose a `lease`, take time over each step, and let pushes overtake replies."""
        self.world, self.lease, self.step_time, self.reply_delay = world, lease, step_time, reply_delay
        self.queues = defaultdict(list)
        self.links = []
        self.pipes = {}  # the newest of each back end
        self.epochs = defaultdict(int)
        self.dropped = {}  # tickets that it forgot or evicted: when, and which of the two
        self.fence = 0
        self.down_until = self.busy_until = self.opens = -inf

    def client(self, link, **options):
        self.links.append(link)
        target = Target("sim://", partial(SimBackend, self, link))
        with mock.patch.object(backends, "_registered", lambda scheme: lambda url, namespace: target):
            return aiolocks.connect("sim://", **{"label": "sim", **options})

    def live(self, name):
        return [row for row in self.queues[name] if row.expires > self.world.now]

    def restart(self, seconds, empty):
        self.down_until = self.world.now + seconds
        for link in self.links:
            link.reset()
        if empty:
            self.dropped |= {row.ticket: (self.world.now, "forgot") for rows in self.queues.values() for row in rows}
            self.queues.clear()
            self.opens = self.down_until + GRACE

    def receive(self, pipe, request, steps):
        self.busy_until = max(self.busy_until, self.world.now) + steps * self.step_time
        self.world.at(self.busy_until, self._serve, pipe, request, self.down_until)

    def _serve(self, pipe, request, life):
        if life == self.down_until and self.world.now >= life:
            self.world.after(self.reply_delay, pipe.to_client, pipe.replied, request())

    def apply(self, backend, steps, epoch, in_doubt):
        if in_doubt:
            self.epochs[backend] = max(self.epochs[backend], epoch)
        if epoch < self.epochs[backend]:
            return aiolocks.BackendUnavailable("this batch is from a dropped connection")
        return [self._step(backend, ticket, verb) for ticket, verb in steps]

    def _step(self, backend, ticket, verb):
        now, rows = self.world.now, self._settle(ticket.name)
        row = next((row for row in rows if row.ticket is ticket), None)
        if verb == "withdraw":
            self._settle(ticket.name, without=[row])
            return Word.WITHDRAWN if row else Word.GONE
        if row is None:
            if verb == "renew" or now < self.opens:
                return Word.GONE if verb == "renew" else Word.DEFERRED
            self.fence += 1
            self.dropped.pop(ticket, None)
            rows.append(row := Row(backend, ticket, self.fence, 0))
            row.granted = count_due(rows) == len(rows)
            if verb == "try" and not row.granted:
                rows.pop()
                return Word.BUSY
        row.expires = now + backend.lease
        if row.granted:
            return Granted(row.fence)
        ahead = rows[rows.index(row) - 1]
        soonest = min(each.expires for each in rows)
        return Queued(row.fence, soonest - now, ahead.ticket.number if ahead.backend is backend else None)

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
        return [aiolocks.Entry.stored("sim", row.ticket.limit, row.fence, 0, row) for row in self._settle(name)]

    def evict(self, name, rows):
        for row in rows:
            self.dropped[row.ticket] = self.world.now, "evicted"
            self._push(row, Word.AGAIN)
        self._settle(name, without=rows)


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
        self.dead = False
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
        self.dead = True
        arrives = max(self.world.now, self.network.dark_until["back"]) + self.network.latency
        self.world.at(arrives, self.loop.call_soon, self.abort, aiolocks.BackendUnavailable("reset"))

    def shut(self):
        self.network.pipes.remove(self)
        if self.link is not None:
            self.backend.drops.append(self.world.now)


class SimBackend(Linked):
    def __init__(self, server, network, settings, listener):
        super().__init__(settings, listener, "sim://")
        self.server, self.network = server, network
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

    def send(self, batch):
        def answered(results):
            for (ticket, _), result in zip(steps, results, strict=True) if isinstance(results, list) else ():
                too_late = ticket.entered is not None and pipe.loop.clock() > self.trusted[ticket]
                if isinstance(result, Granted | Queued) and not too_late:
                    self.trusted[ticket] = sent + 5 / 6 * self.lease
            self.listener.answered(batch, results)

        pipe, steps = batch.connection, list(batch.steps.items())
        sent = pipe.loop.clock()
        pipe.request(partial(self.server.apply, self, steps, batch.epoch, batch.in_doubt), answered, len(steps))

    async def _ask(self, question, *arguments):
        return await self.link.call(lambda pipe: pipe.reply_to(partial(pipe.request, partial(question, *arguments))))

    async def entries(self, name, most=None):
        return await self._ask(self.server.entries, name)

    async def names(self, prefix):
        return await self._ask(
            lambda: [name for name in list(self.server.queues) if self.server.live(name) and name.startswith(prefix)]
        )

    async def evict(self, name, entries):
        await self._ask(self.server.evict, name, [entry.key for entry in entries])
