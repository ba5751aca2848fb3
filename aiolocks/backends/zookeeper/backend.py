"""Tickets as ephemeral sequential nodes. The lease is the session's."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from time import monotonic
from typing import Any

from ...errors import BackendError
from ...tickets import Entry, Ticket
from ..base import Backend, Settings
from . import paths
from .connection import CHILDREN, DATA, DELETE, NO_AUTH, NO_NODE, SYNC, Answer, Channel, Request, refusal
from .queue import Node, Queue
from .session import Ensemble, Session

TICK = 0.1  # seconds after which a node is watched, and an idle path removed: quick cycles pay for neither
SLICE = 200  # requests made in one turn of the loop by work that has no bound of its own


class ZooKeeperBackend(Backend):
    def __init__(self, ensemble: Ensemble, settings: Settings) -> None:
        super().__init__(settings)
        self.shared = not settings.namespace
        root = f"{ensemble.chroot}/{paths.encode(settings.namespace or 'aiolocks')}"
        self._base = ensemble.chroot if self.shared else root
        self.depth = self._base.count("/")
        self.session = Session(self, ensemble, root)
        self._link = self.session.link
        self._nodes: dict[Ticket, Node] = {}
        self._queues: dict[str, Queue] = {}
        self._to_list: dict[Queue, None] = {}
        self._to_confirm: list[Node] = []
        self._to_watch: dict[Node, float] = {}  # oldest first, with the time of joining
        self._idle: dict[Queue, float] = {}
        self._scheduled = False
        self._ticker: asyncio.TimerHandle | None = None

    def _path(self, name: str) -> str:
        return self._base + (paths.as_path(name) if self.shared else f"/{paths.encode(name)}")

    # Tickets

    def place(self, ticket: Ticket) -> None:
        path = self._path(ticket.name)
        queue = self._queues.get(path) or self._queues.setdefault(path, Queue(self, path))
        self._idle.pop(queue, None)
        node = self._nodes[ticket] = Node(queue, ticket)
        queue.waiting[node] = None
        if (channel := self._link.connection) is not None:
            queue.create(channel, node)
        else:
            self._link.want()

    def renew(self, ticket: Ticket) -> None:
        """A watch on the node would have spoken by the time that the session is confirmed."""
        node = self._nodes.get(ticket)
        if node is not None and ticket.fence and (channel := self._link.connection) is not None:
            self._schedule()
            if not node.watched:
                self._watch(channel, node)
            self._to_confirm.append(node)

    def withdraw(self, ticket: Ticket) -> None:
        node = self._nodes.get(ticket)
        if node is None:
            ticket.withdrawn()
        elif not node.in_doubt:  # else the answer to its create brings it back here
            if not node.child:
                self.forget(node)
            elif (channel := self._link.connection) is not None:
                node.queue.delete(channel, node)

    def forget(self, node: Node, missing: bool = False) -> None:
        queue = node.queue
        del self._nodes[node.ticket]
        queue.nodes.pop(node.child, None)
        queue.waiting.pop(node, None)
        queue.blocked &= bool(queue.waiting)
        self._to_watch.pop(node, None)
        if not queue.nodes and not queue.waiting:
            self._idle[queue] = monotonic()
            self._tick_soon()
        if node.ticket.leaving:
            node.ticket.withdrawn(missing)

    # Work that many tickets share

    def list_soon(self, queue: Queue) -> None:
        self._schedule()
        self._to_list[queue] = None

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._send_shared)

    def _send_shared(self) -> None:
        queues, self._to_list = self._to_list, {}
        nodes, self._to_confirm = self._to_confirm, []
        self._scheduled = False
        if (channel := self._link.connection) is None:
            return
        for queue in queues:
            queue.refresh(channel)
        sent = monotonic()

        def confirmed(answer: Answer) -> None:
            for node in nodes if isinstance(answer, bytes) else ():
                node.confirmed = sent
                node.report()

        if nodes:
            channel.request(SYNC, "/", confirmed)

    def watch_soon(self, node: Node) -> None:
        self._to_watch[node] = monotonic()
        self._tick_soon()

    def _watch(self, channel: Channel, node: Node) -> None:
        node.watched = True
        self._to_watch.pop(node, None)
        node.queue.send_watch(channel, node.child)

    def _tick_soon(self, delay: float = TICK) -> None:
        if self._ticker is None:
            self._ticker = self.loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        channel, old = self._link.connection, monotonic() - TICK
        nodes = [node for node, since in islice(self._to_watch.items(), SLICE) if since <= old]
        queues = [queue for queue, since in islice(self._idle.items(), SLICE) if since <= old]
        for node in nodes:
            del self._to_watch[node]
            if channel is not None:
                self._watch(channel, node)
        self._remove(queues)
        if self._to_watch or self._idle:
            self._tick_soon(0.005 if SLICE in (len(nodes), len(queues)) else TICK)

    def _remove(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            del self._idle[queue], self._queues[queue.path]
            # A shared path is left for the server to reap: kazoo makes its own only once.
            if (channel := self._link.connection) is not None and not self.shared:
                channel.request(DELETE, queue.path)

    # What the session reports

    def has_tickets(self) -> bool:
        return bool(self._nodes)

    def node_changed(self, path: str, deleted: bool) -> None:
        parent, _, child = path.rpartition("/")
        if (queue := self._queues.get(parent)) and (channel := self._link.connection):
            queue.changed(channel, child, deleted)

    def suspend(self) -> None:
        self._to_confirm.clear()
        for queue in self._queues.values():
            queue.view, queue.blocked, queue.watches, queue.spent = {}, False, None, None
        for node in self._nodes.values():
            node.watched = False

    def resume(self, channel: Channel) -> None:
        by_queue: defaultdict[Queue, list[Node]] = defaultdict(list)
        for node in self._nodes.values():
            by_queue[node.queue].append(node)
        for queue, nodes in by_queue.items():
            queue.resume(channel, nodes)
        for ticket, node in list(self._nodes.items()):
            if node.child and not ticket.leaving:
                self.renew(ticket)

    def session_expired(self) -> None:
        for ticket, node in list(self._nodes.items()):
            if node.child or node.in_doubt:
                self.forget(node)
                if not ticket.leaving:
                    ticket.gone("its ZooKeeper session has expired")

    def refuse(self, error: BackendError) -> None:
        for ticket in list(self._nodes):
            ticket.refused(error)

    # Questions

    async def connect(self) -> None:
        await self._link.ready()

    async def _ask(self, request: Request, wanted: list[str], skip: int = NO_NODE) -> dict[str, Any]:
        """One request for each path. The decoded answers, for those that exist."""
        found = {}
        for start in range(0, len(wanted), SLICE):
            part = wanted[start : start + SLICE]
            requests = [(SYNC, "/"), *((request, path) for path in part)]
            _, *answers = await self._link.call(lambda channel: channel.ask(*requests))  # noqa: B023
            for path, answer in zip(part, answers, strict=True):
                if isinstance(answer, bytes):
                    found[path] = request.decode(answer)
                elif answer not in (NO_NODE, skip):
                    raise refusal(self._link.where, answer, path)
        return found

    async def _children(self, wanted: list[str], skip: int = NO_NODE) -> dict[str, list[str]]:
        answers = await self._ask(CHILDREN, wanted, skip)
        return {path: answer.children for path, answer in answers.items()}

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        path = self._path(name)
        places = paths.places((await self._children([path])).get(path, []))
        entries: list[Entry] = []
        while places and (most is None or len(entries) < most):
            limits = {f"{path}/{place.child}": place.limit for place in places[:most]}
            del places[:most]
            for child, node in (await self._ask(DATA, list(limits))).items():
                label = (node.data or b"").decode(errors="replace")
                fence = self.session.fence_base + node.stat.created_zxid
                entries.append(Entry.stored(label, limits[child], fence, node.stat.created / 1000, child))
        return entries

    async def names(self, prefix: str) -> list[str]:
        if self.shared:
            return await self._shared_names(prefix)
        children = (await self._children([self._base])).get(self._base, [])
        names = {
            f"{self._base}/{child}": name for child in children if (name := paths.decode(child)).startswith(prefix)
        }
        return [names[path] for path, tickets in (await self._children(list(names))).items() if tickets]

    async def _shared_names(self, prefix: str) -> list[str]:
        relative = bool(prefix) and not prefix.startswith("/")
        wanted = self._base + "/" * (not prefix.startswith("/")) + prefix
        level, names = [self._base or "/"], []
        while level:
            listed, level = await self._children(level, NO_AUTH), []
            for path, children in listed.items():
                if path.startswith(wanted) and paths.places(children):
                    names.append(path[len(self._base) + relative :])
                below = [f"{path.rstrip('/')}/{child}" for child in children if not paths.place(child)]
                level += [each for each in below if each.startswith(wanted) or wanted.startswith(f"{each}/")]
        return names

    async def evict(self, name: str, entries: list[Entry]) -> None:
        await self._ask(DELETE, [entry._key for entry in entries])

    def trouble(self, name: str) -> BackendError | None:
        return self._link.error

    async def close(self) -> None:
        self._remove(list(islice(self._idle, 10 * SLICE)))  # the server reaps any more
        if self._ticker is not None:
            self._ticker.cancel()
        await self.session.close()

    def disown(self) -> None:
        self._link.disown()
