"""Tickets on one Redis primary."""

import asyncio
import re
from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from hiredis import ReplyError

from ...errors import BackendError, BackendUnavailable
from ...tickets import Entry, Ticket
from ..base import Backend, Settings
from .connection import QUEUE, Resp, ignore, pack, refusal
from .lane import MOST_BATCH, RETRY, Lane
from .node import Node

FOREIGN = "(another library)"


class RedisBackend(Backend):
    mode = "standalone"
    quorum = False

    def __init__(self, settings: Settings, make_node: Callable[["RedisBackend"], Node] | None) -> None:
        super().__init__(settings)
        self.lease_ms = round(self.lease * 1000)
        self.owner += f"-{self.lease_ms}"  # queue.lua reads every client's lease off its channel
        self.signature = f":{self.owner}:{settings.label}"  # ends each of its tickets' members
        self.shared = not settings.namespace
        # Quoting leaves no brace to end the namespace early, and no "+" to meet the shared one.
        self.prefix = f"{quote(settings.namespace, safe=':/@') or 'aiolocks:+'}:"
        self.flags = "s" * self.shared + "q" * self.quorum
        self.has_placed = False
        self.lanes: dict[str, Lane] = {}
        self.nodes: dict[object, Node] = {}
        self._channels: dict[bytes, Lane] = {}
        if make_node is not None:
            self.nodes[None] = make_node(self)
            self._only_lane = self.add_lane("0", self.nodes[None])

    # Routing, of which a cluster makes more

    def lane(self, name: str) -> Lane:
        return self._only_lane

    def add_lane(self, tag: str, node: Node | None) -> Lane:
        lane = self.lanes[tag] = Lane(self, tag, node)
        self._channels[lane.key_prefix.encode()] = lane
        return lane

    async def primaries(self) -> list[Node]:
        return list(self.nodes.values())

    async def node_for(self, lane: Lane) -> Node:
        return self.nodes[None]

    def reroute(self, force: bool = False) -> None:
        """Some lane's node is out of reach, or may no longer be its node."""

    def redirect(self, source: Node, reply: str) -> Node:
        """The node that a MOVED or ASK reply points to."""
        raise NotImplementedError

    def hints(self, batch: list[Ticket]) -> list[str]:
        return []

    def pushed(self, push: list[bytes]) -> None:
        lane = self._channels[push[1][: -len(self.owner)]]
        if push[0] == b"smessage":
            number, fence = push[2].split()
            lane.pushed(int(number), int(fence))
        else:  # unsubscribed, because the slot has moved
            lane.subscribed = None
            lane.resend_all()

    # Tickets

    def place(self, ticket: Ticket) -> None:
        lane = self.lane(ticket.name)
        lane.tickets[ticket.number] = ticket
        lane.mark(ticket)

    def renew(self, ticket: Ticket) -> None:
        if ticket.fence:  # else its placing is under way
            self.lane(ticket.name).mark(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        lane = self.lane(ticket.name)
        if ticket.sends:
            ticket.sends = 0
            lane.mark(ticket)
        else:
            del lane.tickets[ticket.number]
            lane.dirty.pop(ticket, None)
            ticket.withdrawn()

    # Questions

    async def connect(self) -> None:
        for node in await self.primaries():
            await node.link.ready()

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        [(foreign, clock, holders, waiters)] = await self._run(name, [f"l{most or -1}"])
        entries = [Entry.stored(FOREIGN, 1, 0, clock / 1e6, None)] if foreign else []
        members = holders + waiters
        for member, score in zip(members[::2], members[1::2], strict=True):
            ticket = member[1:].decode(errors="replace")
            _, limit, _, label = ticket.split(":", 3)
            fence = abs(int(float(score)))
            entries.append(Entry.stored(label, int(limit), fence, min(fence, clock) / 1e6, ticket))
        return entries

    async def evict(self, name: str, entries: list[Entry]) -> None:
        if any(entry._key is None for entry in entries):
            raise BackendError("it is held by another library, which could not be told")
        for start in range(0, len(entries), MOST_BATCH):
            await self._run(name, [f"e{entry._key}" for entry in entries[start : start + MOST_BATCH]])

    async def _run(self, name: str, steps: list[str]) -> Any:
        """Run steps that concern no ticket of ours, following redirections for up to a lease."""
        lane, deadline = self.lane(name), monotonic() + self.lease

        async def run(wire: Resp) -> Any:
            if asking:
                wire.send(pack(("ASKING",)), ignore)
            reply = await wire.exchange(lane.command(node, [name] * len(steps), steps, "" if self.quorum else "a", ""))
            if isinstance(reply, ReplyError) and str(reply).startswith("NOSCRIPT"):
                await wire.command("SCRIPT", "LOAD", QUEUE.source)
            return reply

        node, asking = await self.node_for(lane), False
        while True:
            try:
                # In short stretches: on a cluster, another node may take over meanwhile.
                reply = await node.link.call(run, min(deadline, monotonic() + 0.25))
                if not isinstance(reply, ReplyError):
                    return reply[1]
                if str(reply).startswith("ASK ") and not asking:
                    node, asking = self.redirect(node, str(reply)), True
                    continue
                if str(reply).startswith("READONLY"):
                    node.link.drop("it is no longer the primary")
                raise refusal(node.link.where, reply)
            except BackendUnavailable:
                if monotonic() >= deadline or not node.link.contacted:
                    raise
            self.reroute(force=True)
            await asyncio.sleep(RETRY)
            node, asking = await self.node_for(lane), False

    async def names(self, prefix: str) -> list[str]:
        pattern = f"{self.prefix}{{*}}:" + re.sub(r"([][*?\\])", r"\\\1", prefix) + "*"
        found: set[bytes] = set()

        async def scan(wire: Resp) -> None:
            cursor = None
            while cursor != b"0":
                cursor, keys = await wire.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "zset")
                found.update(keys)

        for node in await self.primaries():
            await node.link.call(scan)
        names = (key.partition(b"}:")[2].decode(errors="replace") for key in found)
        return [name for name in names if name.startswith(prefix)]

    def trouble(self, name: str) -> BackendError | None:
        lane = self.lane(name)
        return (lane.node and (lane.node.link.error or lane.node.complaint)) or lane.error

    async def close(self) -> None:
        await asyncio.gather(*(node.link.close() for node in self.nodes.values()))

    def disown(self) -> None:
        for node in self.nodes.values():
            node.link.disown()
