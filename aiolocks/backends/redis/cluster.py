"""Tickets spread over a Redis Cluster."""

import asyncio
from binascii import crc32
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from itertools import count
from math import inf

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ... import clock, timing
from ...core.protocol import Listener, Settings
from ...errors import BackendError, BackendUnavailable
from ..link import Link
from ..urls import Address
from .backend import RedisBackend, Slot
from .connection import Resp
from .endpoint import Endpoint
from .node import Node

type Remap = Callable[[Address], Address] | None

TAGS = 64  # names share this many slots, each with one fence counter; part of the stored format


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
    writes_at_once = False  # the calls of many slots share a write
    relays_pushes = True  # those of every node, even of a primary that has yet to learn that it has been replaced
    early = 1000  # a few steps would be spread over as many calls

    def __init__(self, seeds: list[Endpoint], remap: Remap, settings: Settings, listener: Listener) -> None:
        super().__init__(None, settings, listener)
        self._seeds = seeds
        self._remap = remap
        self._by_tag: dict[str, Slot] = {}
        self._ranges: list[tuple[int, int, Node]] = []
        self._known = list(seeds)
        self._scout: Link[Resp] = Link(self, f"the cluster at {','.join(map(str, seeds))}", len(seeds))
        self._surveyed = -inf
        self._timer: asyncio.TimerHandle | None = None

    def lane(self, name: str) -> Slot:
        key = name.encode()
        # A shared name is a key itself, and its queue must lie in that key's slot.
        tag = _tags_by_slot()[key_slot(key)] if self.shared else str(crc32(key) % TAGS)
        return self._by_tag.get(tag) or self._by_tag.setdefault(tag, self.add_slot(tag, self._owner_of(tag)))

    def connection(self, lane: Slot) -> Resp | None:
        if lane.node is None or lane.node.link.error is not None:
            self.reroute()
        return super().connection(lane)

    def flush(self, hurried: bool) -> None:
        for node in self.nodes.values():
            if node.link.connection is not None:
                node.link.connection.flush()

    def _owner_of(self, tag: str) -> Node | None:
        slot = key_slot(tag.encode())
        index = bisect_right(self._ranges, slot, key=lambda each: each[0]) - 1
        return self._ranges[index][2] if index >= 0 and slot <= self._ranges[index][1] else None

    def home_on(self, node: Node) -> str:
        return self.home(next((tag for tag in map(str, range(TAGS)) if self._owner_of(tag) is node), "0"))

    def _node_at(self, host: str, port: int, source: Address | str) -> Node:
        address = (host if host not in ("", "?") else source[0], port)
        address = self._remap(address) if self._remap else address
        if address not in self.nodes:
            node = self.nodes[address] = Node(self.needs, self._seeds[0].at(address))
            node.link.contacted = True  # the cluster has answered, and may yet replace a dead node
        return self.nodes[address]

    def redirect(self, source: Node, reply: str) -> Node:
        host, _, port = reply.split()[2].rpartition(":")
        return self._node_at(host, int(port), source.endpoint.address)

    def reroute(self) -> None:
        if (pause := self._surveyed + timing.SURVEY - clock.now()) <= 0:
            self._scout.get()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(pause, self._survey)

    def _survey(self) -> None:
        self._timer = None
        self._scout.get()

    async def primaries(self) -> list[Node]:
        await self._scout.reach()
        return list(dict.fromkeys(node for _, _, node in self._ranges))

    async def node_for(self, slot: Slot) -> Node:
        if slot.node is None or slot.node.link.error is not None:
            await self._scout.reach()
        if slot.node is None:
            raise BackendUnavailable(f"no node of {self._scout.where} serves the lock's slot")
        return slot.node

    async def connect(self) -> None:
        """One primary is enough: while another fails over, the names on the rest still work."""
        errors: list[BackendError] = []
        for node in await self.primaries():
            try:
                await node.link.ready(clock.now() + timing.FIRST_ANSWER / 4)
            except BackendUnavailable as error:
                errors.append(error)
                if len(errors) == 4:
                    break
            else:
                return
        raise errors[0]

    def trouble(self, lane: Slot) -> BackendError | None:
        return super().trouble(lane) if lane.node else self._scout.error

    async def close(self) -> None:
        await asyncio.gather(self._scout.close(), super().close())

    def disown(self) -> None:
        self._scout.disown()
        super().disown()

    # As the scout's dialler

    async def dial(self, attempt: int) -> Resp:
        endpoint = self._known[attempt % len(self._known)]
        wire = await endpoint.open()
        with wire.handshake():
            if wire.hello[b"mode"] != b"cluster":
                raise BackendError(f"{endpoint} is not part of a cluster; connect with redis://")
            slots = await wire.command("CLUSTER", "SLOTS")
            if not slots:
                raise BackendUnavailable(f"{endpoint} knows of no assigned slots")
        shards = [
            (low, high, [self._node_at((host or b"").decode(), port, endpoint.address) for host, port, *_ in members])
            for low, high, *members in sorted(slots, key=lambda each: each[0])
        ]
        self._ranges = [(low, high, nodes[0]) for low, high, nodes in shards]
        listed = {node.endpoint.address: node.endpoint for _, _, nodes in shards for node in nodes}
        self._known = list(({seed.address: seed for seed in self._seeds} | listed).values())
        return wire

    def link_up(self, connection: Resp) -> None:
        self._surveyed = clock.now()
        for tag, slot in self._by_tag.items():
            slot.node = self._owner_of(tag) or slot.node
        self._scout.hang_up()  # the next survey asks another node

    def lanes(self) -> list[Slot]:
        return self.on(None)
