"""Tickets on one Redis primary: each batch is one call of a script."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any
from urllib.parse import quote

from hiredis import ReplyError

from ... import clock, timing
from ...core.protocol import (
    AGAIN,
    BUSY,
    DEFERRED,
    GONE,
    LOOK,
    PLAIN,
    REVOKED,
    WITHDRAWN,
    Backend,
    Batch,
    Granted,
    Listener,
    Queued,
    Result,
    Settings,
    Sighting,
    Ticket,
    Verb,
)
from ...errors import BackendError, BackendUnavailable
from ...tickets import Entry
from ..wire import Nonsense
from .connection import Resp, ignore, pack, refusal, unsubscribed
from .node import Needs, Node
from .scripts import STEPS

FOREIGN = "(another library)"
ALONE = " alone"
_WITHDRAWAL = {"withdraw"}
_NO_NEWS = b"", ()
WORDS = {0: GONE, -1: BUSY, -2: AGAIN, -3: REVOKED}  # as in batch.lua

type MakeNode = Callable[[Needs], Node]
type Hint = Callable[[Ticket, Verb], str]
type Done = Callable[[Batch, list[Result] | BackendError], None]


class Slot:
    """A lane: the names that can share a script call. That is all of them, or on a cluster those of one slot."""

    def __init__(self, home: str, node: Node | None, lone: bool) -> None:
        self.home = home  # the key of its state
        self.prefix = f"{home}:"
        self.node = node
        self.subscribed: Resp | None = None
        self.called = False  # a roll may be under way that lists us
        self.found: tuple[Resp | None, bytes | None] = None, None  # the first record on a connection, if that was new
        self._name = f"{home} {node and node.link.where}" if lone else home

    def __str__(self) -> str:
        return self._name


@dataclass(slots=True)
class Call:
    """A batch, or while its slot moves, one step of it."""

    node: Node
    wire: Resp
    batch: Batch
    steps: dict[Ticket, Verb]
    options: str
    done: Done


class RedisBackend(Backend):
    mode = "standalone"
    writes_at_once = True
    relays_pushes = False

    def __init__(
        self, make_node: MakeNode | None, settings: Settings, listener: Listener, hint: Hint | None = None
    ) -> None:
        """With `hint`, it is one of a quorum, and that gives each step's proposal for a fence."""
        super().__init__(settings, listener)
        self.shared = not settings.namespace
        # Quoting leaves no brace to end the namespace early, and no "+" to meet the shared one.
        self.prefix = f"{quote(settings.namespace, safe=':/@') or 'aiolocks:+'}:"
        self.slots: dict[str, Slot] = {}  # by their homes
        self.nodes: dict[object, Node] = {}
        self._lease_ms = str(round(self.lease * 1000))
        self._owner = f"{settings.owner}+-{self._lease_ms}"  # the script reads every client's lease off its channel
        self._signature = f":{self._owner}:{settings.label}"
        self._hint = hint
        self._evicted = AGAIN if self.shared else GONE  # when shared, the same push tells a waiter of a foreign holder
        self._options = "shared" * self.shared + " quorum" * bool(hint)
        self._present: dict[Slot, Resp] = {}  # where it is on the roll
        self._vanished = False  # a state that it knew has gone, by eviction or by a flush
        self._toucher: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._serial = 0
        self.needs = Needs(
            self.mode,
            self._owner,
            self.shared,
            self.lease,
            listener,
            settings.memory,
            self._pushed,
            self.on,
            self.home_on,
        )
        if make_node is not None:
            self.nodes[None] = make_node(self.needs)
            self._only = self.add_slot("0", self.nodes[None])

    # Routing, of which a cluster makes more

    def lane(self, name: str) -> Slot:
        return self._only

    def home(self, tag: str) -> str:
        return f"{self.prefix}{{{tag}}}"

    def home_on(self, node: Node) -> str:
        return self.home("0")

    def add_slot(self, tag: str, node: Node | None) -> Slot:
        home = self.home(tag)
        return self.slots.setdefault(home, Slot(home, node, lone=self.mode != "cluster"))

    def on(self, node: Node | None) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.node is node]

    def connection(self, lane: Slot) -> Resp | None:
        return (lane.node.link.connection or lane.node.link.get()) if lane.node else None

    async def primaries(self) -> list[Node]:
        return list(self.nodes.values())

    async def node_for(self, slot: Slot) -> Node:
        return self.nodes[None]

    def reroute(self) -> None:
        """Some slot's node is out of reach, or may no longer be its node."""

    def redirect(self, source: Node, reply: str) -> Node:
        """The node that a MOVED or ASK reply points to."""
        raise Nonsense

    # Tickets

    def send(self, batch: Batch) -> None:
        slot, wire = batch.lane, batch.connection
        if slot.subscribed is not wire:
            slot.subscribed = wire
            if self._present.get(slot, wire) is not wire:  # or a former primary would list it when it is one again
                self._leave(slot, self._present.pop(slot))
            if wire.facts.mark:  # since the handshake, another client may have met this run and begun its life
                wire.send(wire.facts.is_marked, partial(_marked, wire))
            for subscribe in wire.facts.subscribes:
                wire.send(pack((subscribe, f"{slot.home}:{self._owner}")), partial(self._subscribed, slot))
        options = " in_doubt" if batch.in_doubt else ""
        if batch.reclaims:
            options += " reclaims"
        if visit := batch.visit:
            options += " begins" * visit.begins + " settled" * visit.settled
        elif not _WITHDRAWAL.issuperset(batch.steps.values()):
            options += slot.node.guards(wire, batch.sent)
            if self._present.get(slot) is not wire and (batch.record or "renew" in batch.steps.values()):
                self._present[slot] = wire
                wire.send(pack((wire.facts.subscribes[0], self._presence(slot, wire))), partial(self._subscribed, slot))
                self._touch_later(slot)
        self._call(Call(slot.node, wire, batch, batch.steps, options, self.listener.answered))

    def rest(self, hurried: bool = False) -> None:
        """An idle client leaves the roll, since its loop may stop, and a flush would then wait for its answer."""
        while self._present:
            slot, wire = self._present.popitem()
            self._leave(slot, wire)
            if slot.called or hurried:
                slot.called = False
                wire.send(self._command(slot, [], self._owner, 0, "", " leaves", "", wire.place), ignore, now=True)

    def _leave(self, slot: Slot, wire: Resp) -> None:
        if wire.facts.unsubscribe:
            wire.send(pack((wire.facts.unsubscribe, self._presence(slot, wire))), unsubscribed, now=True)

    def _may_evict(self, slot: Slot) -> bool:
        return slot.node.policy.startswith("allkeys") if slot.node and slot.node.policy else self._vanished

    def _touch_later(self, slot: Slot) -> None:
        if self._toucher is None and self._may_evict(slot) and not self._loop.is_closed():
            self._toucher = self._loop.call_later(timing.TOUCH, self._touch)

    def _touch(self) -> None:
        """Keep the states of its tickets in use, for renewals are too rare to stop a busy cache evicting them."""
        self._toucher = None
        for slot, wire in self._present.items():
            if self._may_evict(slot):
                wire.send(pack(("HMGET", slot.home, "place")), partial(self._touched, slot))
                self._touch_later(slot)

    def _touched(self, slot: Slot, reply: object) -> None:
        if reply == [None]:
            self.listener.doubt(slot)

    def _presence(self, slot: Slot, wire: Resp) -> str:
        return f"{slot.home}@{wire.database}:{self._owner}"

    def _subscribed(self, slot: Slot, reply: object) -> None:
        if isinstance(reply, ReplyError):
            self._forget_channels(slot)

    def _forget_channels(self, slot: Slot) -> None:
        slot.subscribed = None
        self._present.pop(slot, None)

    def _call(self, call: Call) -> None:
        batch, steps, wire = call.batch, call.steps, call.wire
        keys, prefix = [], batch.lane.prefix
        words: list[str] = []
        options, detailed = call.options, False
        for ticket, verb in steps.items():
            keys.append(prefix + ticket.name)
            if ticket.details is PLAIN:
                argument = f"{ticket.number}:{ticket.limit}"
            else:
                argument, detailed = _identity(ticket), True
            if verb == "renew" and ticket.claim:
                words += "reclaim", f"{argument} {ticket.claim}"
            else:
                words += verb, argument
        if batch.visit:
            words.append(batch.visit.amendment)
        elif self._hint is not None:
            words += map(self._hint, steps, steps.values(), strict=True)
        if detailed:
            options += " detailed"
            for details in (ticket.details for ticket in steps):
                left = ceil(max(details.stays - batch.sent, 0) * 1000)
                label = self.settings.label if details.label is None else details.label
                words += label, details.note, str(left and left + 1)  # the server's time is rounded down
        command = self._command(batch.lane, keys, self._owner, batch.epoch, batch.record, options, *words, wire.place)
        wire.send(command, partial(self._replied, call, self._serial), self.writes_at_once)

    def _command(
        self, slot: Slot, keys: list[str], owner: str, epoch: int, record: str, options: str, *words: object
    ) -> bytes:
        """batch.lua names the arguments."""
        if self.shared:
            keys += [key.removeprefix(slot.prefix) for key in keys]
        if ALONE not in options:
            keys.append(slot.home)
        serial = self._serial = self._serial + 1
        caller = serial, slot.home, self._signature, owner, self._lease_ms, epoch, record, self._options + options
        return pack(("EVALSHA", STEPS.sha, len(keys), *keys) + caller + words)  # noqa: RUF005 (which is slower)

    def _replied(self, call: Call, serial: int, reply: Any) -> None:
        news = reply.pop() if type(reply) is list and len(reply) == len(call.steps) + 2 else _NO_NEWS
        if type(reply) is not list or not reply or reply.pop() != serial:
            self._failed(call, reply)
        elif news[0] or call.wire.facts.replicas or call.wire.facts.blind:
            call.node.confirm(call.wire, news[0], partial(self._report, call, reply, news))
        else:
            self._report(call, reply, news)

    def _report(self, call: Call, results: list[Any], news: Any) -> None:
        index = -1
        for verb in call.steps.values():
            result = results[index := index + 1]
            if verb == "withdraw":
                results[index] = WITHDRAWN if result > 0 else WORDS[result]
            elif type(result) is list:
                # While a slot moves, pushes may go to the node that we do not listen on.
                recheck = timing.RETRY if call.options == ALONE else result[1] / 1000
                # If another library has taken the gate, our own release admits nobody.
                behind = result[2] if len(result) == 3 and not self.shared else None
                results[index] = Queued(1 if self._hint else result[0], recheck, behind)  # a hint is no fence
            else:
                results[index] = Granted(result) if result > 0 else WORDS[result]
        if len(news) > 2:
            if call.batch.record and not news[2][0]:
                self._vanished = True
                self._touch_later(call.batch.lane)
            self.listener.sighted(call.batch, _sighting(call.wire, call.batch.lane, *news[2]))
        call.done(call.batch, results)
        if admitted := news[1]:
            for number, fence in zip(admitted[::2], admitted[1::2], strict=True):
                self.listener.pushed(number, self._news(fence))

    def _pushed(self, push: list[bytes]) -> None:
        """A script has admitted a ticket, or has other news of it: GONE or LOOK, as queue.lua calls them."""
        channel = push[1][: -len(self._owner) - 1].decode()
        if (slot := self.slots.get(channel[: channel.rindex("}") + 1])) is None:
            return None  # the handshake's channel, which this user may not leave
        if push[0] == b"sunsubscribe":  # the slot has moved
            self._forget_channels(slot)
            return self.listener.changed([slot])
        if not push[2]:
            slot.called = True
            return self.listener.doubt(slot)
        number, fence = map(int, push[2].split())
        # Our WAIT does not cover another client's write, so with replicas we make one of our own.
        doubtful = slot.subscribed is None or slot.subscribed.facts.replicas or self.relays_pushes
        self.listener.pushed(number, AGAIN if fence > 0 and doubtful else self._news(fence))

    def _news(self, fence: int) -> Result:
        return Granted(fence) if fence > 0 else LOOK if fence else self._evicted

    def _failed(self, call: Call, reply: object) -> None:
        if not isinstance(reply, ReplyError):
            raise Nonsense
        code, error, slot = str(reply).partition(" ")[0], refusal(call.wire.where, reply), call.batch.lane
        if code == "NOSCRIPT":
            call.wire.send(STEPS.load, ignore)
            return call.done(call.batch, [AGAIN] * len(call.steps))
        if code in ("ASK", "TRYAGAIN") and call.options != ALONE:
            return self._one_by_one(call)
        if code == "ASK" and (wire := (node := self.redirect(call.node, str(reply))).link.get()) is not None:
            wire.guests.add(slot)
            wire.send(pack(("ASKING",)), ignore)
            return self._call(replace(call, node=node, wire=wire))
        call.done(call.batch, error)
        if "READONLY " in str(reply):
            call.wire.abort(error)
        elif code == "MOVED":
            slot.node = self.redirect(call.node, str(reply))
        elif "non local key" in str(reply):  # it failed half way, perhaps after admitting one of ours
            self.listener.changed([slot])
        self.reroute()

    def _one_by_one(self, call: Call) -> None:
        """The slot is moving, and its keys may be on either node. Renewals and withdrawals need only
        their own key, and follow it. Placing needs the last fence too, and waits for the move to end."""
        placings = [ticket for ticket, verb in call.steps.items() if verb in ("place", "try")]
        results: dict[Ticket, Result] = dict.fromkeys(placings, DEFERRED)

        def collect(ticket: Ticket | None, batch: Batch, result: list[Result] | BackendError) -> None:
            if ticket is not None:
                results[ticket] = result if isinstance(result, BackendError) else result[0]
            if len(results) == len(call.steps):
                call.done(batch, [results[each] for each in call.steps])

        for ticket, verb in call.steps.items():
            if ticket not in results:
                self._call(replace(call, steps={ticket: verb}, options=ALONE, done=partial(collect, ticket)))
        collect(None, call.batch, [])

    # Questions

    async def connect(self) -> None:
        for node in await self.primaries():
            await node.link.ready()

    async def entries(self, name: str, most: int | None = None) -> list[Entry]:
        [(foreign, time, *tickets)] = await self._run(name, "list", [str(most or -1)])
        entries = [Entry.stored(FOREIGN, 1, 0, time / 1e6, None)] if foreign else []
        for stored, fence, note in tickets:
            ticket = stored.decode(errors="replace")
            number, limit, _, label = ticket.split(":", 3)
            limit, permits = (number[1:11], number[11:21]) if number[0] == "0" else (limit, 1)
            since = min(fence, time) / 1e6
            entries.append(Entry.stored(label, int(limit), fence, since, ticket, int(permits), note.decode()))
        return entries

    async def evict(self, name: str, entries: list[Entry], at_once: bool) -> None:
        if any(entry.key is None for entry in entries):
            raise BackendError("it is held by another library, which could not be told")
        for start in range(0, len(entries), self.batch_size):
            tickets = [entry.key for entry in entries[start : start + self.batch_size]]
            await self._run(name, "evict" if at_once else "revoke", tickets)

    async def _run(self, name: str, verb: str, arguments: list[str]) -> Any:
        """Run steps that concern no ticket of ours, following redirections for up to a lease."""
        slot, deadline = self.lane(name), clock.now() + self.lease
        words = [word for argument in arguments for word in (verb, argument)]

        async def run(wire: Resp) -> Any:
            if asking:
                wire.send(pack(("ASKING",)), ignore)
            keys = [slot.prefix + name] * len(arguments)
            reply = await wire.exchange(self._command(slot, keys, "", 0, "", options, *words, wire.place))
            if isinstance(reply, ReplyError) and str(reply).startswith("NOSCRIPT"):
                await wire.command("SCRIPT", "LOAD", STEPS.source)
            return reply

        node, asking, options = await self.node_for(slot), False, ""
        while True:
            try:
                reply = await node.link.call(run, min(deadline, clock.now() + timing.NODE_WAIT))
                if not isinstance(reply, ReplyError):
                    return reply[: len(arguments)]
                if str(reply).startswith(("ASK ", "TRYAGAIN ")) and not options:  # the slot is moving
                    options = ALONE
                    continue
                if str(reply).startswith("ASK ") and not asking:
                    node, asking = self.redirect(node, str(reply)), True
                    continue
                if "READONLY " in str(reply):
                    node.link.drop("it is no longer the primary")
                raise refusal(node.link.where, reply)
            except BackendUnavailable:
                if clock.now() >= deadline or not node.link.contacted:
                    raise
            self.reroute()
            await asyncio.sleep(timing.RETRY)
            node, asking = await self.node_for(slot), False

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

    def trouble(self, lane: Slot) -> BackendError | None:
        return (lane.node.link.error or lane.node.complaint) if lane.node else None

    async def close(self) -> None:
        self._present.clear()
        await asyncio.gather(*(node.link.close() for node in self.nodes.values()))

    def disown(self) -> None:
        self._present.clear()
        for node in self.nodes.values():
            node.link.disown()


def _identity(ticket: Ticket) -> str:
    """Its number and limit, as queue.lua describes them."""
    limit, permits = ticket.limit, ticket.details.permits
    return f"0{limit:010}{permits:010}" * (permits > 1) + f"{ticket.number}:{limit if permits == 1 else 1}"


def _marked(wire: Resp, reply: object) -> None:
    if isinstance(reply, bytes):
        wire.facts.run, wire.facts.mark = replace(wire.facts.run, unmarked=False), b""


def _sighting(
    wire: Resp, slot: Slot, record: bytes, clock: int, fence: int, written_in: bytes, awaited: int
) -> Sighting:
    run, now, slot.called = wire.facts.run, clock / 1e6, awaited > 0
    if slot.found[0] is not wire:  # whoever has amended it since has met this run too
        moved = slot.found[0] is not None and slot.found[0].where != wire.where
        new = written_in.decode() != run.id if run.id else run.unmarked or moved
        slot.found = wire, record if new else None
    new = bool(record) and record == slot.found[1]
    if wire.facts.mark and now >= run.back_by and not new:  # others take the mark to mean that a life has begun
        wire.send(wire.facts.mark, ignore)
        wire.facts.mark = b""
    return Sighting(
        record.decode(), now, fence, new, new and fence / 1e6 < run.snapshot_before, run.ended, run.back_by,
        None if new else awaited / 1000, run.id or str(run.ended), run.knew,
    )  # fmt: skip
