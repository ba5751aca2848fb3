"""Tickets spread over a Redis Cluster."""

import asyncio
from binascii import crc32
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from itertools import count
from time import monotonic

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ...errors import BackendError, BackendUnavailable
from ..base import Settings
from ..link import Link
from ..urls import Address
from .backend import RedisBackend
from .connection import Endpoint, Resp
from .lane import Lane
from .node import Node

TAGS = 64  # names share this many slots, each with one fence counter; part of the stored format
SURVEY = 0.1  # seconds between looks at the slot map while a node is out of reach


@cache
def _tags_by_slot() -> dict[int, str]:
    tags: dict[int, str] = {}
    for number in count():
        tags.setdefault(key_slot(b"%d" % number), str(number))
        if len(tags) == REDIS_CLUSTER_HASH_SLOTS:
            break
    return tags


class ClusterBackend(RedisBackend):
    """It owns a link of its own, which fetches the slot map from one node after another."""

    mode = "cluster"

    def __init__(self, settings: Settings, seeds: list[Endpoint], remap: Callable[[Address], Address] | None) -> None:
        super().__init__(settings, None)
        self._seeds = seeds
        self._remap = remap
        self._ranges: list[tuple[int, int, Node]] = []
        self._known = list(seeds)
        self._scout: Link[Resp] = Link(self, f"the cluster at {','.join(map(str, seeds))}", len(seeds))
        self._surveyed = 0.0
        self._stale = True
        self._timer: asyncio.TimerHandle | None = None

    def lane(self, name: str) -> Lane:
        key = name.encode()
        # A shared name is a key itself, and its queue must lie in that key's slot.
        tag = _tags_by_slot()[key_slot(key)] if self.shared else str(crc32(key) % TAGS)
        return self.lanes.get(tag) or self.add_lane(tag, self._owner_of(tag))

    def _owner_of(self, tag: str) -> Node | None:
        slot = key_slot(tag.encode())
        index = bisect_right(self._ranges, slot, key=lambda each: each[0]) - 1
        return self._ranges[index][2] if index >= 0 and slot <= self._ranges[index][1] else None

    def _node_at(self, host: str, port: int, source: Address | str) -> Node:
        address = (host if host not in ("", "?") else source[0], port)
        address = self._remap(address) if self._remap else address
        if address not in self.nodes:
            node = self.nodes[address] = Node(self, self._seeds[0].at(address))
            node.link.contacted = True  # the cluster has answered, and may yet replace a dead node
        return self.nodes[address]

    def redirect(self, source: Node, reply: str) -> Node:
        host, _, port = reply.split()[2].rpartition(":")
        return self._node_at(host, int(port), source.endpoint.address)

    def reroute(self, force: bool = False) -> None:
        self._stale |= force
        if self._timer is None:
            self._timer = self.loop.call_later(self._surveyed + SURVEY - monotonic(), self._survey)

    def _survey(self) -> None:
        self._timer = None
        self._scout.want()

    async def primaries(self) -> list[Node]:
        await self._scout.reach()
        return list(dict.fromkeys(node for _, _, node in self._ranges))

    async def node_for(self, lane: Lane) -> Node:
        if lane.node is None or lane.node.link.error is not None:
            await self._scout.reach()
        if lane.node is None:
            raise BackendUnavailable(f"no node of {self._scout.where} serves the lock's slot")
        return lane.node

    async def connect(self) -> None:
        """One primary is enough: while another fails over, the names on the rest still work."""
        errors: list[BackendError] = []
        for node in await self.primaries():
            try:
                await node.link.ready(monotonic() + 1)
            except BackendUnavailable as error:
                errors.append(error)
                if len(errors) == 4:
                    break
            else:
                return
        raise errors[0]

    def trouble(self, name: str) -> BackendError | None:
        return super().trouble(name) or (None if self.lane(name).node else self._scout.error)

    async def close(self) -> None:
        await asyncio.gather(self._scout.close(), super().close())

    def disown(self) -> None:
        self._scout.disown()
        super().disown()

    # As the scout's owner

    async def dial(self, attempt: int) -> Resp:
        endpoint = self._known[attempt % len(self._known)]
        wire = await endpoint.open()
        try:
            if wire.hello[b"mode"] != b"cluster":
                raise BackendError(f"{endpoint} is not part of a cluster; connect with redis://")
            slots = await wire.command("CLUSTER", "SLOTS")
            if not slots:
                raise BackendUnavailable(f"{endpoint} knows of no assigned slots")
        except BaseException:
            wire.abort()
            raise
        shards = [
            (low, high, [self._node_at((host or b"").decode(), port, endpoint.address) for host, port, *_ in members])
            for low, high, *members in sorted(slots, key=lambda each: each[0])
        ]
        self._ranges = [(low, high, nodes[0]) for low, high, nodes in shards]
        listed = {node.endpoint.address: node.endpoint for _, _, nodes in shards for node in nodes}
        self._known = list(({seed.address: seed for seed in self._seeds} | listed).values())
        return wire

    def needs_link(self) -> bool:
        return self._stale or any(
            lane.tickets and (lane.node is None or lane.node.link.error is not None) for lane in self.lanes.values()
        )

    def link_up(self, connection: Resp) -> None:
        self._surveyed, self._stale = monotonic(), False
        for tag, lane in self.lanes.items():
            if (node := self._owner_of(tag)) is not None:
                lane.move_to(node)
        self._scout.hang_up()  # the next survey asks another node
        if self.needs_link():
            self.reroute()

    def link_down(self) -> None:
        """It never stays up."""

    def link_failed(self, error: BackendError) -> None:
        self._stale = False
        for lane in self.lanes.values():
            if lane.node is None:
                lane.refuse(list(lane.tickets.values()), error)
