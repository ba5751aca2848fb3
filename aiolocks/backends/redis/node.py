"""One primary: the handshake, and the rule that nothing counts until its replicas have it."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from ... import clock, timing
from ...core.protocol import Listener
from ...errors import BackendError, BackendUnavailable
from ..link import Link
from .connection import PASSING, Resp, Run, pack
from .endpoint import Endpoint
from .probe import Findings, probe
from .scripts import marker

EMPTY_LOG = 128  # bytes: an append-only file with no data is shorter


@dataclass(frozen=True, slots=True)
class Needs:
    """What a back end asks of each of its primaries."""

    mode: str
    owner: str
    shared: bool
    lease: float
    listener: Listener
    memory: dict[object, Any]
    on_push: Callable[[list[bytes]], None]
    lanes: Callable[[Node], Iterable[Hashable]]
    home: Callable[[Node], str]  # of a slot that it should serve


class Node:
    must_wait = False  # it is refused if it has no WAIT

    def __init__(self, needs: Needs, endpoint: Endpoint, where: str | None = None) -> None:
        self.lease, self.listener = needs.lease, needs.listener
        self.endpoint = endpoint
        self.link: Link[Resp] = Link(self, where or str(endpoint))
        self.complaint: BackendError | None = None  # why its replies do not count, though it answers
        self.policy = ""  # of eviction, if it can be seen
        self._needs = needs
        self._shortfall: tuple[tuple[str, bytes], int] | None = None  # when a replica was late, and how many were not
        self._unconfirmed: list[Callable[[], None]] = []
        self._waiting = False
        self._counted = self._looked = -inf

    async def dial(self, attempt: int) -> Resp:
        wire = await (await self.locate()).open()
        with wire.handshake():
            if patience := self.link.patience():
                patience.renew()
            await self._learn(wire)
            await self.vouch(wire)
        return wire

    async def locate(self) -> Endpoint:
        return self.endpoint

    async def vouch(self, wire: Resp) -> None:
        """Raise unless this is the one primary."""

    async def _learn(self, wire: Resp) -> None:
        needs, facts = self._needs, wire.facts
        mode = wire.hello[b"mode"].decode()
        if mode != needs.mode:
            scheme = {"cluster": "redis+cluster", "sentinel": "redis+sentinel"}.get(mode, "redis")
            raise BackendError(f"{wire.where} runs in {mode} mode; connect with {scheme}://")
        if wire.hello[b"role"] != b"master":
            raise BackendUnavailable(f"{wire.where} is a read-only replica; locks need the primary")
        # Until it has written, Redis 7.2 and later tell a connection of stalled replicas too.
        stalled = self._shortfall is not None and await wire.exchange(pack(("WAIT", 0, 0))) != 0
        found = await probe(wire, needs.home(self), needs.owner, needs.shared)
        info = dict(re.findall(r"(\w+):(.*)\r", found.report))
        self.policy = info.get("maxmemory_policy", "")
        last, met_at = needs.memory.get((Node, self.link.where), (None, -inf))
        if not info.keys() >= {"run_id", "uptime_in_seconds"}:
            facts.run = await self._marked_run(wire, found, last)
        elif last and last.id == info["run_id"]:
            facts.run = last
        else:
            facts.run = self._new_run(info, found.now, last, met_at)
        await self._count_replicas(wire, found, info, stalled)

    async def _count_replicas(self, wire: Resp, found: Findings, info: dict[str, str], stalled: bool) -> None:
        """One that is still loading is listed as online, but has acknowledged nothing, and is not waited for."""
        facts, online = wire.facts, found.report.count("state=online")
        facts.acknowledging = online - found.report.count("state=online,offset=0,")
        facts.blind, count = not found.scripts_see_replicas, 0
        if "connected_slaves" not in info:
            count = await wire.exchange(pack(("WAIT", 99, 30)))
        elif online or facts.blind or self.must_wait:  # perhaps there has been nothing to acknowledge until now
            count = await wire.exchange(pack(("WAIT", online * (online > facts.acknowledging), 30)))
            count = 0 if isinstance(count, int) and not found.wrote else count
        if not isinstance(count, int):
            if PASSING.search(str(count)) or "replica instances" in str(count):
                raise BackendUnavailable(f"{wire.where} refuses: {count}")
            if self.must_wait:
                raise BackendError(f"{wire.where} lacks or denies WAIT, which locks need under Sentinel ({count})")
            facts.blind, facts.may_wait = True, False
            return
        if not facts.blind:
            facts.digest = f"{online} {int(info['sync_full']) + int(info['sync_partial_ok'])}".encode()
        facts.replicas, self._counted = max(count, facts.acknowledging), clock.now()
        if self._shortfall and self._shortfall[0] == (wire.where, facts.digest):
            known = facts.replicas if "connected_slaves" in info else max(facts.replicas, int(stalled))
            facts.replicas = min(known, max(1, self._shortfall[1]))

    async def _marked_run(self, wire: Resp, found: Findings, last: Run | None) -> Run:
        mark, now = marker(found.process), found.now
        wire.facts.is_marked = pack(("EVALSHA", mark.sha, *found.keys))
        unmarked = not isinstance(await wire.exchange(wire.facts.is_marked), bytes)
        client, wire.facts.mark = wire.hello[b"id"], mark.load * unmarked
        same = last and not unmarked and client > last.client  # ids rise while a server runs
        return Run(
            "", last.ended if last and same else now, now + timing.RETURN * unmarked, bool(last and not same),
            unmarked=unmarked, client=client,
        )  # fmt: skip

    def _new_run(self, info: dict[str, str], now: float, last: Run | None, met_at: float) -> Run:
        uptime = int(info["uptime_in_seconds"])
        promoted = info.get("second_repl_offset", "-1") != "-1" and info.get("total_net_repl_input_bytes") != "0"
        logged, had_data = info.get("aof_enabled", "0") != "0", int(info.get("aof_base_size", 0)) > EMPTY_LOG
        has_keys = any(re.fullmatch(r"db\d+", field) for field in info)  # all that Redis 6 shows of a snapshot
        loaded = int(info.get("rdb_last_load_keys_loaded", has_keys)) > 0 and not promoted
        started = int(now) - uptime  # to the second, and before its data was loaded
        back_by = started + timing.RESTART_GRACE + timing.CLUSTER_START * (self._needs.mode == "cluster")
        if promoted or ((loaded or logged) and uptime < max(self.lease, timing.LOADING)):  # it may only now be serving
            back_by = max(back_by, now + timing.RETURN)
        took_over = promoted or clock.now() - max(met_at, self._looked) < uptime - 1  # it ran beside the last one
        return Run(
            info["run_id"], now if took_over else min(started + 1, now), back_by,
            knew=bool(last) and not promoted and not had_data, snapshot_before=(started + 1) * (loaded and not logged),
        )  # fmt: skip

    def link_up(self, connection: Resp) -> None:
        self._unconfirmed, self._waiting, self._looked = [], False, clock.now() - timing.INFO_STANDS
        self._needs.memory[Node, self.link.where] = connection.facts.run, clock.now()
        connection.on_push, connection.place = self._needs.on_push, f"{connection.facts.run.id}/{connection.database}"

    def lanes(self) -> Iterable[Hashable]:
        return self._needs.lanes(self)

    def guards(self, wire: Resp, now: float) -> str:
        """The option for a batch that places or renews, if it must look at the replicas."""
        if now - self._looked < timing.INFO_STANDS or wire.facts.blind:
            return ""
        self._looked = now
        return " info"

    def confirm(self, wire: Resp, digest: bytes, report: Callable[[], None]) -> None:
        """Call `report` once every replica has what `wire` has written so far.

        One is not enough: while Sentinel promotes the first replica, the second still follows the
        old primary. If one falls behind, a new handshake decides how many to go on with, unless it
        catches up first.
        """
        facts = wire.facts
        if digest:
            digest, _, acknowledging = digest.rpartition(b" ")
            if digest != facts.digest:
                return self.link.drop("its replicas have changed")
            if int(acknowledging) > facts.acknowledging:  # one has finished loading
                facts.replicas = facts.acknowledging = int(acknowledging)
        if facts.replicas:
            self._unconfirmed.append(report)
            self._wait(wire)
        else:
            self.complaint = None
            report()
        if facts.blind and facts.may_wait and clock.now() - self._counted > timing.RECOUNT:
            self._counted = clock.now()
            wire.send(pack(("WAIT", facts.replicas + 1, 5)), partial(_recounted, wire))

    def _wait(self, wire: Resp) -> None:
        # WAIT stalls the commands behind it, so only one is out at a time.
        if not self._waiting and self._unconfirmed:
            self._waiting = True
            reports, self._unconfirmed = self._unconfirmed, []
            command = pack(("WAIT", wire.facts.replicas, int(wire.watchdog.patience * 1000)))
            wire.send(command, partial(self._waited, wire, reports), now=True)

    def _waited(self, wire: Resp, reports: list[Callable[[], None]], count: Any) -> None:
        self._waiting, facts = False, wire.facts
        if not isinstance(count, int):
            return self.link.drop(str(count))
        if count < facts.replicas:
            self._shortfall = (wire.where, facts.digest), count
            self.complaint = BackendUnavailable(
                f"only {count} of the {facts.replicas} replicas of {wire.where} acknowledged a write"
            )
            wire.short_since = min(wire.short_since, clock.now() - wire.watchdog.patience)
            self._unconfirmed[:0] = reports
            self._wait(wire)
            return wire.doubt(self.complaint)
        self.complaint = None
        if count > facts.replicas or wire.short_since < inf:
            facts.replicas, self._shortfall, wire.short_since = count, None, inf
        self._wait(wire)
        for report in reports:
            report()


def _recounted(wire: Resp, count: Any) -> None:
    if isinstance(count, int):
        wire.facts.replicas = max(wire.facts.replicas, count)
