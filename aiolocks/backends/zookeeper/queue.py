"""This client's nodes under one lock's path, and what it knows of the others there."""

from __future__ import annotations

import random
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from aiozk.protocol.primitives import Long, UString

from ...background import log
from ...tickets import Ticket, count_granted
from ..base import GONE
from . import paths
from .connection import CHILDREN, DELETE, NO_NODE, NODE_EXISTS, STAT, WATCH, Answer, Channel, refusal
from .session import lineage

if TYPE_CHECKING:
    from .backend import ZooKeeperBackend


class Node:
    """A ticket's node. It has no `child` name until the server has said what that is."""

    __slots__ = ("child", "confirmed", "granted", "in_doubt", "queue", "ticket", "watched")

    def __init__(self, queue: Queue, ticket: Ticket) -> None:
        self.queue = queue
        self.ticket = ticket
        self.child = ""
        self.in_doubt = False  # a create has been sent and not answered
        self.granted: bool | None = None
        self.watched = False
        self.confirmed = 0.0

    @property
    def prefix(self) -> str:
        return paths.child_prefix(self.queue.backend.owner, self.ticket)

    def report(self) -> None:
        if self.granted is not None and not self.ticket.leaving:
            (self.ticket.granted if self.granted else self.ticket.queued)(self.confirmed)


class Queue:
    """New tickets only ever join the back, so an old list of children overstates what is ahead of
    ours. A grant read from it is safe, and it need only be fetched again when it grants nothing."""

    __slots__ = (
        "backend",
        "blocked",
        "exists",
        "last",
        "nodes",
        "path",
        "reporting",
        "spent",
        "view",
        "waiting",
        "watches",
    )

    def __init__(self, backend: ZooKeeperBackend, path: str) -> None:
        self.backend = backend
        self.path = path
        self.exists = backend.shared  # a guess, put right by a failed create
        self.nodes: dict[str, Node] = {}  # by child name
        self.waiting: dict[Node, None] = {}  # not granted, with or without a child name
        self.view: dict[str, int] = {}  # child name to limit, in queue order
        self.last = -1  # the highest sequence that the view accounts for
        self.blocked = False  # the view has one of ours waiting
        self.reporting = False
        self.watches: set[str] | None = None  # other clients' children
        self.spent: list[Node] | None = None  # waiting for a new sequence counter

    def create(self, channel: Channel, node: Node) -> None:
        backend = self.backend
        if self.spent:
            return self.spent.append(node)
        listed = not self.blocked  # behind a waiter of our own there is no hurry
        if listed:
            backend.list_soon(self)
        refusals: list[Answer] = []
        if not self.exists:
            self.exists = True
            for path in lineage(self.path)[backend.depth :]:
                channel.request(backend.session.create_container, path, refusals.append)
        node.in_doubt = True
        created = partial(self._created, channel, node, monotonic(), refusals, listed)
        channel.request(backend.session.create_ticket, f"{self.path}/{node.prefix}", created)

    def _created(
        self, channel: Channel, node: Node, sent: float, parents: list[Answer], listed: bool, answer: Answer
    ) -> None:
        node.in_doubt = False
        if isinstance(answer, bytes):
            path, offset = UString.parse(answer, 0)
            return self._adopt(channel, node, path[len(self.path) + 1 :], Long.parse(answer, offset)[0], sent, listed)
        if node.ticket.leaving:
            return self.backend.forget(node)
        denied = [code for code in parents if isinstance(code, int) and code not in (NO_NODE, NODE_EXISTS)]
        if answer == NO_NODE and not (denied and parents[-1] in (NO_NODE, denied[-1])):
            self.exists = False
            self.create(channel, node)
        else:
            self.exists = self.backend.shared
            node.ticket.refused(refusal(channel.where, denied[-1] if denied else answer, self.path))

    def _adopt(self, channel: Channel, node: Node, child: str, czxid: int, sent: float, listed: bool) -> None:
        node.child = child
        self.nodes[child] = node
        if node.ticket.leaving:
            return self.delete(channel, node)
        place = paths.place(child)
        if place is None or place.sequence >= paths.LAST_SEQUENCE:
            return self._renew_counter(channel, node, sent)
        node.confirmed = sent
        node.ticket.fence = self.backend.session.fence_base + czxid
        self.backend.watch_soon(node)
        if listed:
            return
        if self.blocked and place.sequence == self.last + 1:  # nobody has joined in between
            self.last, self.view[child] = place.sequence, place.limit
            self._evaluate(channel)
        else:
            self.backend.list_soon(self)

    def _renew_counter(self, channel: Channel, node: Node, sent: float) -> None:
        """A spent counter orders nothing. So nobody joins, the queue drains, and its path is made anew."""

        def removed(answer: Answer) -> None:
            del self.nodes[node.child]
            node.child, node.in_doubt = "", False
            if node.ticket.leaving:
                self.backend.forget(node)
            if not self.spent:
                self.spent = []
                channel.request(DELETE, self.path, tried)
            self.spent.append(node)

        def tried(answer: Answer) -> None:
            drained = isinstance(answer, bytes) or answer == NO_NODE
            for each in () if drained else list(self.spent or ()):
                if not each.ticket.leaving:
                    each.ticket.queued(sent)
            self.backend.loop.call_later(0 if drained else random.uniform(0.02, 0.2), again)

        def again() -> None:
            if channel.error is None:
                spent, self.spent = self.spent or [], None
                for each in spent:
                    if not each.ticket.leaving:
                        self.create(channel, each)

        node.in_doubt = True
        channel.request(DELETE, f"{self.path}/{node.child}", removed)

    def delete(self, channel: Channel, node: Node) -> None:
        node.ticket.sends += 1
        channel.request(DELETE, f"{self.path}/{node.child}", partial(self._deleted, channel, node))
        if self.view.pop(node.child, None) and self.waiting:
            self._evaluate(channel)

    def _deleted(self, channel: Channel, node: Node, answer: Answer) -> None:
        if isinstance(answer, int) and answer != NO_NODE:
            log.error("a ticket stays until its client closes: %s", refusal(channel.where, answer, self.path))
        self.backend.forget(node, answer == NO_NODE and node.ticket.sends == 1)

    def refresh(self, channel: Channel) -> None:
        channel.request(CHILDREN, self.path, partial(self._listed, channel))

    def _listed(self, channel: Channel, answer: Answer) -> None:
        children = self._children(channel, answer)
        if children is None:
            return
        leaving = {child for child, node in self.nodes.items() if node.ticket.leaving}
        places = paths.places(children)
        self.view = {child: limit for _, child, limit in places if child not in leaving}
        self.last = places[-1].sequence if places else -1
        for child, node in list(self.nodes.items()):
            if child not in self.view and not node.ticket.leaving and not node.in_doubt:
                node.ticket.gone(GONE)
        self._evaluate(channel)

    def _children(self, channel: Channel, answer: Answer) -> list[str] | None:
        if isinstance(answer, bytes):
            return list(CHILDREN.decode(answer).children)
        if answer == NO_NODE:
            return []
        for node in list(self.waiting):
            node.ticket.refused(refusal(channel.where, answer, self.path))
        return None

    def _evaluate(self, channel: Channel, watch: bool = True) -> bool:
        """Report what the view grants, and watch what holds up the next. Returns whether any waits."""
        if self.reporting:  # a report has led to a withdrawal; the call below looks again
            return self.blocked
        self.reporting = True
        try:
            size, first = -1, None
            while size != len(self.view):
                size = len(self.view)
                first = self._report()
        finally:
            self.reporting = False
        self.blocked = first is not None
        if not self.waiting:  # and the next to wait will list the children
            self.waiting.clear()
            self.view.clear()
        elif first is not None and watch:
            for child in self._blockers(first.child):
                self._watch(channel, child)
        return self.blocked

    def _report(self) -> Node | None:
        """Tell our waiters what is new to them. Returns the first that must go on waiting."""
        order = list(self.view)
        granted = set(order[: count_granted(self.view.values())])
        first = None
        for node in list(self.waiting):
            if node.child in self.view and not node.in_doubt and not node.ticket.leaving:
                if node.granted is not (node.child in granted):
                    node.granted = node.child in granted
                    if node.granted:
                        del self.waiting[node]
                    elif ahead := self.nodes.get(order[order.index(node.child) - 1]):
                        ahead.ticket.followed_by(node.ticket)
                    node.report()
                if not node.granted and (first is None or node.child[-10:] < first.child[-10:]):
                    first = node
        return first

    def _blockers(self, child: str) -> list[str]:
        """The tickets ahead of `child`, one of which must go before it can be granted."""
        order = list(self.view)
        ahead = order[: order.index(child)]
        tightest = min(reversed([*ahead, child]), key=self.view.__getitem__)
        limit = self.view[tightest]
        if tightest == child:
            return ahead[-limit:]
        return [tightest] if limit == 1 else [tightest, *ahead[-limit:]]

    def _watch(self, channel: Channel, child: str) -> None:
        if self.watches is None:
            self.watches = set()
        if child not in self.watches and child not in self.nodes:  # our own are watched in any case
            self.watches.add(child)
            self.send_watch(channel, child)

    def send_watch(self, channel: Channel, child: str) -> None:
        def answered(answer: Answer) -> None:
            if answer == NO_NODE:
                self.changed(channel, child, True)
            elif isinstance(answer, int):
                self._children(channel, answer)

        channel.request(WATCH, f"{self.path}/{child}", answered)

    def changed(self, channel: Channel, child: str, deleted: bool) -> None:
        node = self.nodes.get(child)
        if node is not None and node.ticket.leaving:
            return
        if not deleted:
            return self.send_watch(channel, child)
        if self.watches is not None:
            self.watches.discard(child)
        self.view.pop(child, None)
        if node is not None:
            node.ticket.gone(GONE)
        waiting = len(self.waiting)
        if self._evaluate(channel, watch=False):
            if len(self.waiting) == waiting:
                self.backend.list_soon(self)
            else:
                self._evaluate(channel)

    def resume(self, channel: Channel, nodes: list[Node]) -> None:
        """After a handshake: find the nodes whose creates went unanswered, and finish what was begun."""

        def listed(answer: Answer) -> None:
            children = self._children(channel, answer) or []
            by_prefix = {child[: paths.UNIQUE]: child for child in children}
            for node in doubtful:
                child = by_prefix.get(node.prefix[: paths.UNIQUE])
                if child is None:
                    self._created(channel, node, sent, [], False, NO_NODE)
                else:
                    channel.request(STAT, f"{self.path}/{child}", partial(found, node, child))
            self.refresh(channel)

        def found(node: Node, child: str, answer: Answer) -> None:
            if isinstance(answer, int):
                return self._created(channel, node, sent, [], False, answer)
            node.in_doubt = False
            self._adopt(channel, node, child, Long.parse(answer, 0)[0], sent, False)

        sent = monotonic()
        doubtful = [node for node in nodes if node.in_doubt]
        for node in doubtful:
            self.nodes.pop(node.child, None)
            node.child = ""
        if doubtful:
            channel.request(CHILDREN, self.path, listed)
        elif self.waiting:
            self.backend.list_soon(self)
        for node in nodes:
            if node.child and node.ticket.leaving:
                self.delete(channel, node)
            elif not node.child and not node.in_doubt:
                self.create(channel, node)
