"""One primary: the handshake, and the rule that nothing counts until its replicas have it."""

from __future__ import annotations

import re
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...errors import BackendError, BackendUnavailable
from ..link import Link
from .connection import HELLO, QUEUE, Endpoint, Resp, ignore, pack

if TYPE_CHECKING:
    from .backend import RedisBackend
    from .lane import Lane

RESTART_GRACE = 1900  # ms from the whole second in which a server started
CLUSTER_START = 2000  # ms for which a restarted cluster node refuses writes by itself
LOOK = 0.02  # seconds for which one INFO stands, on a server that does not evict
RECOUNT = 5.0  # seconds between looks for new replicas, without INFO


class Facts:
    """What a handshake learned. A change in any of it takes a new connection."""

    blind = False  # INFO is denied
    opens = 0  # the server's time, in ms, before which it places no ticket
    opens_here = 0.0  # by when that has passed, on our clock
    policy = ""  # its maxmemory-policy, if it may evict or ever has
    digest = b""  # of its replicas and its policy, as queue.lua words it
    replicas = 0  # how many must acknowledge


class Node:
    def __init__(self, backend: RedisBackend, endpoint: Endpoint, where: str | None = None) -> None:
        self.backend = backend
        self.lease = backend.lease
        self.endpoint = endpoint
        self.link: Link[Resp] = Link(self, where or str(endpoint))
        self.facts = Facts()
        self.complaint: BackendError | None = None  # why its replies do not count, though it answers
        self._learned: tuple[Resp, Facts] | None = None
        self._shortfall: tuple[object, int] | None = None  # when last a replica was late, and how many were not
        self._unconfirmed: list[Callable[[], None]] = []
        self._waiting = False
        self._counted = self._looked = 0.0

    async def dial(self, attempt: int) -> Resp:
        wire = await (await self.locate()).open()
        try:
            facts = await self._learn(wire)
            await self.vouch(wire, facts)
        except BaseException:
            wire.abort()
            raise
        self._learned = wire, facts
        return wire

    async def locate(self) -> Endpoint:
        return self.endpoint

    async def vouch(self, wire: Resp, facts: Facts) -> None:
        """Raise unless this is the one primary."""

    async def _learn(self, wire: Resp) -> Facts:
        backend, facts = self.backend, Facts()
        mode = wire.hello[b"mode"].decode()
        if mode != backend.mode:
            scheme = {"cluster": "redis+cluster", "sentinel": "redis+sentinel"}.get(mode, "redis")
            raise BackendError(f"{wire.where} runs in {mode} mode; connect with {scheme}://")
        if wire.hello[b"role"] != b"master":
            raise BackendUnavailable(f"{wire.where} is a read-only replica; locks need the primary")
        wire.send(QUEUE.load, ignore)
        await wire.command("SCRIPT", "LOAD", HELLO.source)
        sample = f"{backend.prefix}{{0}}"
        missing, report = await wire.command(
            "EVALSHA", HELLO.sha, 0, sample, f"{sample}:{backend.owner}", backend.flags[:1]
        )
        if missing:
            raise BackendError(
                f"the user on {wire.where} has no permission for {b', '.join(missing).decode().upper()}"
                f" on keys ~{backend.prefix}* and channels &{backend.prefix}*"
            )
        if report:
            info = dict(re.findall(r"(\w+):(.*)\r", report.decode(errors="replace")))
            clock = int(info["server_time_usec"]) // 1000
            started = clock // 1000 - int(info["uptime_in_seconds"])
            facts.opens = started * 1000 + RESTART_GRACE + CLUSTER_START * (mode == "cluster")
            facts.opens_here = monotonic() + (facts.opens - clock) / 1000
            policy = info["maxmemory_policy"]
            if info["evicted_keys"] != "0" or (policy != "noeviction" and info["maxmemory"] != "0"):
                facts.policy = policy
            facts.replicas = report.count(b"state=online")
            joined = int(info["sync_full"]) + int(info["sync_partial_ok"])
            facts.digest = f"{facts.replicas} {joined} {facts.policy}".encode()
        else:
            facts.blind = True
            # Having written nothing, we are told of every replica; but by 7.0, only of those that keep up.
            facts.replicas = await wire.command("WAIT", 99, 30)
            self._counted = monotonic()
        if self._shortfall and self._shortfall[0] == (wire.where, facts.digest):
            facts.replicas = min(facts.replicas, max(1, self._shortfall[1]))
        return facts

    def lanes(self) -> list[Lane]:
        return [lane for lane in self.backend.lanes.values() if lane.node is self]

    def needs_link(self) -> bool:
        return any(lane.tickets for lane in self.lanes())

    def link_up(self, connection: Resp) -> None:
        assert self._learned is not None and self._learned[0] is connection
        self.facts, self._looked = self._learned[1], 0.0
        connection.on_push = self.backend.pushed
        for lane in self.lanes():
            lane.resend_all()

    def link_down(self) -> None:
        self.backend.generation += 1
        self._unconfirmed.clear()
        self._waiting = False
        self.backend.reroute()

    def link_failed(self, error: BackendError) -> None:
        for lane in self.lanes():
            lane.refuse(list(lane.tickets.values()), error)

    def guards(self, now: float) -> str:
        """The flag for the guards that a batch must pass before it places or renews."""
        facts = self.facts
        if facts.blind:
            return "b"
        if now - self._looked < LOOK and not facts.policy and now > facts.opens_here:
            return ""
        self._looked = now
        return "it" if self.backend.has_placed else "i"

    def confirm(self, wire: Resp, digest: bytes, report: Callable[[], None]) -> None:
        """Call `report` once every replica has what `wire` has written so far.

        One is not enough: while Sentinel promotes the first replica, the second still follows the
        old primary. If one falls behind, the next handshake decides how many to go on with.
        """
        facts = self.facts
        if digest and digest != facts.digest:
            return self.link.drop("its replicas or its memory settings have changed")
        if facts.replicas:
            self._unconfirmed.append(report)
            self._wait(wire)
        else:
            self.complaint = None
            report()
        if facts.blind and monotonic() - self._counted > RECOUNT:
            self._counted = monotonic()
            wire.send(pack(("WAIT", facts.replicas + 1, 5)), lambda count: self._recounted(wire, count))

    def _wait(self, wire: Resp) -> None:
        # WAIT stalls the commands behind it, so only one is out at a time.
        if not self._waiting and self._unconfirmed:
            self._waiting = True
            reports, self._unconfirmed = self._unconfirmed, []
            command = pack(("WAIT", self.facts.replicas, int(wire.watchdog.patience * 1000)))
            wire.send(command, lambda count: self._waited(wire, count, reports), now=True)

    def _waited(self, wire: Resp, count: Any, reports: list[Callable[[], None]]) -> None:
        if wire is not self.link.connection:
            return
        self._waiting = False
        if not isinstance(count, int):
            return self.link.drop(str(count))
        if count < self.facts.replicas:
            self._shortfall = (wire.where, self.facts.digest), count
            self.complaint = BackendUnavailable(
                f"only {count} of the {self.facts.replicas} replicas of {wire.where} acknowledged a write"
            )
            return wire.abort(self.complaint)
        self.complaint = None
        if count > self.facts.replicas:
            self.facts.replicas, self._shortfall = count, None
        self._wait(wire)
        for report in reports:
            report()

    def _recounted(self, wire: Resp, count: Any) -> None:
        if wire is self.link.connection and isinstance(count, int):
            self.facts.replicas = max(self.facts.replicas, count)
