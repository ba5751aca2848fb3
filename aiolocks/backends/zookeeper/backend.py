"""Tickets as ephemeral sequential nodes. The lease is the session's."""

import asyncio
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Self

from ... import clock, timing
from ...core.protocol import (
    AGAIN,
    GONE,
    PLAIN,
    REVOKED,
    WITHDRAWN,
    Batch,
    Listener,
    Queued,
    Result,
    Settings,
    Ticket,
    Verb,
)
from ...errors import BackendError
from ...tickets import Entry
from . import paths
from .connection import DELETE, Channel
from .extras import Extras
from .questions import SLICE, Questions
from .queue import Node, Queue
from .room import Room
from .session import Ensemble, InSession
from .twins import Twins

MOST_LEFT = 500  # idle shared paths that are left for the server to reap, in each of its rounds


class ZooKeeperBackend(InSession):
    window = 64  # each step is a request of its own, so nothing is gained by waiting for more
    recalls = False  # it forgets a withdrawn ticket, and would place it anew

    def __init__(self, ensemble: Ensemble, settings: Settings, listener: Listener) -> None:
        super().__init__(ensemble, settings, listener)
        self._nodes: dict[Ticket, Node] = {}
        self._queues: dict[str, Queue] = {}
        self._unsure: set[Node] = set()  # not heard of on this connection
        self._to_watch: dict[Node, float] = {}  # oldest first, with the time of joining
        self._idle: dict[Queue, float] = {}
        self._left: deque[float] = deque(maxlen=MOST_LEFT)  # when the last shared paths were left to the server
        self._tidying: asyncio.TimerHandle | None = None
        self._room = Room(self, self._nodes.values())
        self._twins = Twins(self)
        self._extras = Extras(self, self._twins)
        self._questions = Questions(self, self._twins)
        self._reclaimed = False  # any node, ever

    def _path(self, name: str) -> str:
        return paths.of_name(self.ensemble.chroot, self.settings.namespace, name)

    def in_use(self) -> bool:
        return bool(self._nodes)

    def link_up(self, connection: Channel) -> None:
        self._unsure = set(self._nodes.values())
        for node in self._unsure:
            node.watched, node.asked = False, 0
        for queue in self._queues.values():
            queue.start_afresh()
        self._extras.start_afresh()
        super().link_up(connection)
        self._twins.sweep(connection)
        self._room.wait_anew()

    def reconcile(self, channel: Channel, ephemerals: list[str]) -> bool:
        # A restore brings back nodes that we have since deleted, in a session that we keep alive.
        nodes = self._nodes.values()
        known = {f"{node.queue.path}/{node.child}": node for node in nodes if node.child}
        unnamed = tuple(f"{node.queue.path}/{node.queue.prefix(node)}" for node in nodes if node.in_doubt)
        kept = known.keys() | self._extras.notes()
        ghosts = [path for path in ephemerals if path not in kept and not path.startswith(unnamed)]
        for path in ghosts:
            channel.request(DELETE, path)
        missing = (known[path] for path in known.keys() - ephemerals)
        return any(paths.place(path.rpartition("/")[2]) for path in ghosts) or any(
            not (node.leaving or node.in_doubt or node.result is GONE) for node in missing
        )

    def node_changed(self, channel: Channel, path: str, deleted: bool) -> None:
        parent, _, child = path.rpartition("/")
        if queue := self._queues.get(parent):
            queue.changed(channel, child, deleted)
        elif queue := self._queues.get(path):
            queue.path_changed(channel, deleted)

    def stirred(self, channel: Channel) -> None:
        for queue in self._queues.values():
            queue.distrust(channel)

    # Tickets

    def send(self, batch: Batch) -> None:
        channel: Channel = batch.connection
        steps = batch.steps
        if batch.record != self.root.current:
            steps = {ticket: verb for ticket, verb in steps.items() if verb in ("renew", "withdraw")}
        if batch.visit:
            self.root.visit(channel, batch.record, batch.visit)
        nodes = [self._nodes.get(ticket) or self._add(ticket) for ticket in steps]
        vouches = writes = False
        for node, verb in zip(nodes, steps.values(), strict=True):
            node.asked += 1
            vouches |= verb != "withdraw"
            writes |= self._start(channel, node, verb, batch.hurried)
        # Only a write of this very batch shows that the session lives. By its answer, any watch has spoken too.
        if vouches and not writes:
            self.confirm(channel)
        channel.after(partial(self._finish, batch, nodes, vouches, nodes))
        channel.flush()

    def _add(self, ticket: Ticket) -> Node:
        path = self._path(ticket.name)
        queue = self._queues.get(path) or self._queues.setdefault(path, Queue(self, self._twins, path))
        self._idle.pop(queue, None)
        queue.size += 1
        node = self._nodes[ticket] = Node(queue, ticket)
        return node

    def _start(self, channel: Channel, node: Node, verb: Verb, hurried: bool) -> bool:
        """Returns whether it has sent a create."""
        queue, unsure = node.queue, node in self._unsure
        self._unsure.discard(node)
        if verb == "withdraw":
            node.leaving, node.result = True, None if node.child or node.in_doubt else WITHDRAWN
            self._room.step_out(node)
        if node.in_doubt:  # else the answer to its create carries on from here
            if unsure:
                queue.find(channel, node)
        elif node.leaving:
            if node.child and node.ticket.details is PLAIN:
                queue.delete(channel, node, hurried)
            elif node.child:
                self._extras.before_leaving(channel, node, partial(queue.delete, channel, node, hurried), hurried)
        elif node.child:
            if node.ticket.details is not PLAIN:
                self._extras.store(channel, node)
            self._watch(channel, node)
            if unsure and node in queue.waiting:
                node.result = None
                channel.once(queue.refresh)
        elif self._room.take(node):
            self._create(channel, node)
            return True
        elif verb == "try":
            node.result = self._room.refusal()
        elif not isinstance(node.result, BackendError):  # else it has been refused, and has yet to hear
            node.result = Queued(0)
            self._room.hold_back(node)
        return False

    def _create(self, channel: Channel, node: Node) -> None:
        queue = node.queue
        self._unsure.discard(node)
        queue.create(channel, node, listed := queue.needs_list())
        if listed:
            channel.once(queue.refresh)
        self._to_watch[node] = clock.now()
        self._tidy_soon()

    def _finish(self, batch: Batch, nodes: list[Node], vouches: bool, awaited: list[Node]) -> None:
        """It does not wait for what later steps begin: a stream of those would hold up a renewal until too late."""
        channel: Channel = batch.connection
        if self.root.reading:
            return channel.after(partial(self._finish, batch, nodes, vouches, awaited), self.root.reading)
        steps, stale = batch.steps, batch.record != self.root.current
        if batch.reclaims or self._reclaimed:
            self._reclaim(channel, nodes, batch.reclaims and not stale)
        undone = []
        for node in awaited:
            if node.ticket.details is not PLAIN:  # it may only now have a name, or be known to be revoked
                self._extras.store(channel, node, lengthen=False)
            under_way = node.result is None or self._extras.is_awaited(node, batch.sent)
            if under_way and (not node.leaving or steps[node.ticket] == "withdraw"):
                undone.append(node)
        if undone:  # an answer has called for more requests
            channel.do_chores()
            assert channel.pending
            return channel.after(partial(self._finish, batch, nodes, vouches, undone))
        results: list[Result] = [node.result or AGAIN for node in nodes]
        for node in nodes:
            node.asked -= 1
            if steps[node.ticket] == "withdraw" and node.result in (WITHDRAWN, REVOKED, GONE):
                self._forget(channel, node)
        if vouches:
            self.vouched = batch.sent
        if len(nodes) < len(steps):
            applied = {node.ticket: result for node, result in zip(nodes, results, strict=True)}
            results = [applied.get(ticket, AGAIN) for ticket in steps]
        if batch.visit or (stale and (vouches or AGAIN in results or GONE in results)):
            self.listener.sighted(batch, self.root.sighting())
        self.listener.answered(batch, results)
        for node in self._room.admit():
            self._create(channel, node)

    def _reclaim(self, channel: Channel, nodes: list[Node], allowed: bool) -> None:
        for node in nodes:
            if node.leaving or node.revoked:
                continue
            if node.result is GONE and node.ticket.claim and allowed:
                self._reclaimed, self._to_watch[node] = True, clock.now()
                node.queue.reclaim(channel, node)
                self._tidy_soon()
            elif node.claim and type(node.result) is Queued:
                node.queue.judge(channel, node)

    def _forget(self, channel: Channel, node: Node) -> None:
        queue = node.queue
        if node.ticket.details is not PLAIN:
            self._extras.forget(channel, node)
        del self._nodes[node.ticket]
        self._room.give_back(node)
        queue.nodes.pop(node.child, None)
        self._to_watch.pop(node, None)
        queue.size -= 1
        if not queue.size:
            self._idle[queue] = clock.now()
            self._tidy_soon()

    def _watch(self, channel: Channel, node: Node) -> None:
        if node.child and not node.watched and not node.in_doubt and not node.leaving:
            node.watched = True
            node.queue.watch(channel, node.child)

    def _tidy_soon(self, delay: float = timing.TIDY) -> None:
        if self._tidying is None:
            self._tidying = self.loop.call_later(delay, self._tidy)

    def _tidy(self) -> None:
        self._tidying = None
        channel, old = self.link.connection, clock.now() - timing.TIDY
        nodes = [node for node, since in islice(self._to_watch.items(), SLICE) if since <= old]
        queues = [queue for queue, since in islice(self._idle.items(), SLICE) if since <= old]
        for node in nodes:
            del self._to_watch[node]
            if channel is not None and node.in_doubt:
                self._to_watch[node] = clock.now()
            elif channel is not None:
                self._watch(channel, node)
        self._remove(queues)
        if channel is not None and (nodes or queues):
            self.tally(channel)
        if self._to_watch or self._idle:
            self._tidy_soon(timing.FIRST_BACKOFF if SLICE in (len(nodes), len(queues)) else timing.TIDY)

    def _remove(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            del self._idle[queue], self._queues[queue.path]
            if (channel := self.link.connection) is not None:
                for path in self._unwanted(queue):
                    channel.request(DELETE, path)

    def _unwanted(self, queue: Queue) -> list[str]:
        """A shared path is left for the server to reap, since kazoo makes its own only once. But the server is slow,
        so when we make them faster, we remove those that we made."""
        if not self.shared:
            return [queue.path]
        if queue.made and (len(self._left) < MOST_LEFT or self._left[0] < clock.now() - timing.REAPING):
            self._left.append(clock.now())
            return []
        return [path for path in paths.lineage(queue.path)[::-1][: queue.made] if not self.must_stay(path)]

    # Questions

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        return await self._questions.entries(self._path(name), most)

    async def names(self, prefix: str) -> list[str]:
        return await self._questions.names(prefix)

    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        await self._questions.evict(self._path(name), entries, at_once)

    def inherit(self, former: Self) -> None:
        super().inherit(former)
        self._nodes |= former._nodes
        self._reclaimed = former._reclaimed
        self._extras.inherit(former._extras)
        for node in self._nodes.values():
            self._queues[node.queue.path], node.queue.session, node.queue.twins = node.queue, self, self._twins
            self._room.count(node)

    async def close(self) -> None:
        self._remove(list(islice(self._idle, 10 * SLICE)))  # the server reaps any more
        if self._tidying is not None:
            self._tidying.cancel()
        self._room.close()
        try:
            await super().close()
        finally:
            self._twins.close()
