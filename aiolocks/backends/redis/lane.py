"""The tickets that can share a script call: all of them, or on a cluster those of one slot."""

from __future__ import annotations

from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from hiredis import ReplyError

from ...errors import BackendError, BackendUnavailable
from ...tickets import Ticket
from ..base import GONE
from .connection import QUEUE, Resp, ignore, pack, refusal

if TYPE_CHECKING:
    from .backend import RedisBackend
    from .node import Node

BUSY, LATER, EVICTING = -1, -2, -3  # as in queue.lua

EARLY_BATCH = 32  # sent without waiting for the loop's turn to end, so that the server works meanwhile
MOST_BATCH = 200
MOST_CALLS = 4
RETRY = 0.02  # seconds
MOST_DEFERRED = 4.5  # seconds for which "not yet" counts as an answer


class Lane:
    """A ticket in `dirty` is sent whatever step its state calls for at that moment. So a retry
    is only a ticket marked again, and can never undo a later step."""

    def __init__(self, backend: RedisBackend, tag: str, node: Node | None) -> None:
        self.backend = backend
        self.home = f"{backend.prefix}{{{tag}}}"
        self.key_prefix = f"{self.home}:"
        self.node = node
        self.tickets: dict[int, Ticket] = {}
        self.dirty: dict[Ticket, None] = {}
        self.subscribed: Resp | None = None
        self.error: BackendError | None = None
        self._overtaken: set[Ticket] = set()  # pushed to before their placing was reported
        self._calls = self._serial = 0
        self._scheduled = self._paused = False
        self._in_doubt = False  # a batch went unanswered, and may yet arrive
        self._deferred = (0.0, 0.0)  # the first and the last "not yet" of a run of them

    def mark(self, ticket: Ticket) -> None:
        self.dirty[ticket] = None
        if len(self.dirty) == EARLY_BATCH or (len(self.tickets) == 1 and not self._calls):
            self.flush()
        elif not self._scheduled:
            self._scheduled = True
            self.backend.loop.call_soon(self._flush_scheduled)

    def resend_all(self) -> None:
        self.dirty = dict.fromkeys(self.tickets.values())
        self.flush()

    def move_to(self, node: Node) -> None:
        if node is not self.node:
            self.node = node
            self.backend.generation += 1
            self.resend_all()

    def refuse(self, tickets: list[Ticket], error: BackendError) -> None:
        for ticket in tickets:
            ticket.refused(error)

    def _flush_scheduled(self) -> None:
        self._scheduled = False
        self.flush()

    def flush(self) -> None:
        node = self.node
        while self.dirty and self._calls < MOST_CALLS and not self._paused:
            if node is None or (wire := node.link.connection) is None:
                if node is not None:
                    node.link.want()
                return self.backend.reroute()
            if self.subscribed is not wire:
                self.subscribed = wire
                wire.send(pack(("SSUBSCRIBE", self.key_prefix + self.backend.owner)), self._subscription_answered)
            if len(self.dirty) <= MOST_BATCH:
                batch = list(self.dirty)
                self.dirty.clear()
            else:
                batch = list(islice(self.dirty, MOST_BATCH))
                for ticket in batch:
                    del self.dirty[ticket]
            self._send(node, wire, batch, "r" * self._in_doubt)

    def _subscription_answered(self, reply: object) -> None:
        if isinstance(reply, ReplyError):
            self.subscribed = None

    def command(self, node: Node, names: list[str], steps: list[str], flags: str, owner: str) -> bytes:
        backend, prefix = self.backend, self.key_prefix
        keys = [prefix + name for name in names]
        if backend.shared:
            keys += names
        if flags != "a":
            keys.append(self.home)
        self._serial += 1
        return pack((
            "EVALSHA", QUEUE.sha, len(keys), *keys, self._serial, len(names), flags + backend.flags, self.home,
            backend.signature, owner, backend.lease_ms, backend.generation, node.facts.opens, *steps,
        ))  # fmt: skip

    def _send(self, node: Node, wire: Resp, batch: list[Ticket], flags: str) -> None:
        backend, sent = self.backend, monotonic()
        names, steps = [], []
        vouches = False
        for ticket in batch:
            ticket.sends += 1
            verb = "w" if ticket.leaving else "r" if ticket.fence else "p" if ticket.patient else "t"
            names.append(ticket.name)
            steps.append(f"{verb}{ticket.number}:{ticket.limit}")
            vouches = vouches or verb != "w"
        if vouches and flags != "a":
            flags += node.guards(sent)
        command = self.command(
            node, names, steps + backend.hints(batch) if backend.quorum else steps, flags, backend.owner
        )
        self._calls += 1
        now = not wire.pending or len(backend.lanes) == 1  # on a cluster, the calls of many lanes share a write
        wire.send(command, partial(self._answered, node, wire, batch, steps, flags, self._serial, sent), now)

    def _answered(
        self, node: Node, wire: Resp, batch: list[Ticket], steps: list[str], flags: str, serial: int, sent: float,
        reply: Any,
    ) -> None:  # fmt: skip
        try:
            if isinstance(reply, BackendError):
                self._in_doubt = True
                self._retry(batch, 0)
            elif isinstance(reply, ReplyError):
                self._failed(node, wire, batch, flags, reply)
            elif reply[0] != serial:
                raise ValueError("the reply is to another request")
            else:
                self.error = None
                if "r" in flags:
                    self._in_doubt = False
                if len(reply) == 3 and not node.facts.replicas and not node.facts.blind:
                    self._report(node, batch, steps, flags == "a", sent, reply)
                else:
                    report = partial(self._report, node, batch, steps, flags == "a", sent, reply)
                    node.confirm(wire, reply[3] if len(reply) > 3 else b"", report)
        finally:
            self._calls -= 1
        if self.dirty:
            self.flush()

    def _report(self, node: Node, batch: list[Ticket], steps: list[str], moving: bool, sent: float, reply: Any) -> None:
        tickets = self.tickets
        later = []
        for ticket, step, result in zip(batch, steps, reply[1], strict=True):
            if step[0] == "w":
                if tickets.pop(ticket.number, None) is not None:
                    self.dirty.pop(ticket, None)
                    ticket.withdrawn(not result and ticket.sends == 1)
            elif ticket.leaving:
                continue
            elif type(result) is list:
                ticket.fence = result[0]
                # If another library has taken the gate, our own release admits nobody.
                if len(result) == 3 and not self.backend.shared and (ahead := tickets.get(result[2])):
                    ahead.followed_by(ticket)
                # While a slot moves, pushes may go to the node that we do not listen on.
                ticket.queued(sent, RETRY if moving else result[1] / 1000)
            elif result > 0:
                ticket.fence = result
                self.backend.has_placed = True
                ticket.granted(sent)
            elif result == LATER:
                later.append(ticket)
            elif result == BUSY:
                ticket.sends = 0  # nothing is stored
                ticket.queued(sent)
            elif result == EVICTING:
                ticket.refused(_evicting(node))
            else:
                ticket.gone(GONE)
        if later:
            self._defer(later)
        if admitted := reply[2]:
            for number, fence in zip(admitted[::2], admitted[1::2], strict=True):
                self.pushed(number, fence, confirmed=True)
        if self._overtaken:
            for ticket in [ticket for ticket in self._overtaken if ticket.fence or ticket.leaving]:
                self._overtaken.remove(ticket)
                self.pushed(ticket.number, 0)

    def pushed(self, number: int, fence: int, confirmed: bool = False) -> None:
        """A script has admitted this ticket, or if `fence` is 0 has other news of it, such as an eviction."""
        ticket = self.tickets.get(number)
        if ticket is None or ticket.leaving:
            return
        if not ticket.fence:  # the answer to its placing is still on its way here
            self._overtaken.add(ticket)
        elif fence and (confirmed or not (self.node and self.node.facts.replicas)):
            ticket.fence = fence
            ticket.admitted()
        else:  # our WAIT does not cover another client's write, so make one of our own
            self.mark(ticket)

    def _failed(self, node: Node, wire: Resp, batch: list[Ticket], flags: str, reply: ReplyError) -> None:
        code, _, detail = str(reply).partition(" ")
        self.error = refusal(wire.where, reply)
        if code == "NOSCRIPT":
            wire.send(QUEUE.load, ignore)
            self._retry(batch, 0)
        elif code == "READONLY":
            wire.abort(self.error)
            self._retry(batch, 0)
        elif code == "MOVED":
            self._retry(batch, RETRY / 10)
            self.move_to(self.backend.redirect(node, str(reply)))
            self.backend.reroute(force=True)
        elif code in ("ASK", "TRYAGAIN") or "non local key" in detail:
            self._split(node, wire, batch, flags, reply)
        else:
            if not isinstance(self.error, BackendUnavailable):
                self.refuse(batch, self.error)
            self.backend.reroute(force=True)
            self._retry(batch, min(0.1, self.backend.lease / 24))

    def _split(self, node: Node, wire: Resp, batch: list[Ticket], flags: str, reply: ReplyError) -> None:
        """The slot is moving, and its keys may be on either node. Renewals and withdrawals need only
        their own key, and go one by one. Placing needs the last fence too, and waits for the move to end."""
        code = str(reply).partition(" ")[0]
        if code not in ("ASK", "TRYAGAIN"):  # it failed half way, perhaps after admitting one of ours
            return self._retry(list(self.tickets.values()), RETRY)
        if "a" in flags:
            target = self.backend.redirect(node, str(reply)) if code == "ASK" else None
            if target is None or (other := target.link.connection) is None:
                if target is not None:
                    target.link.want()
                return self._retry(batch, RETRY)
            node, wire = target, other
        placed = [ticket for ticket in batch if ticket.number in self.tickets and (ticket.fence or ticket.leaving)]
        for ticket in placed:
            if "a" in flags:
                wire.send(pack(("ASKING",)), ignore)
            self._send(node, wire, [ticket], "a")
        if unplaced := [ticket for ticket in batch if not (ticket.fence or ticket.leaving)]:
            self._defer(unplaced)

    def _defer(self, tickets: list[Ticket]) -> None:
        now = monotonic()
        first, last = self._deferred
        self._deferred = (first if now - last < 1 else now), now
        if now - self._deferred[0] < MOST_DEFERRED:
            for ticket in tickets:
                ticket.deferred()
        self._retry(tickets, RETRY)

    def _retry(self, tickets: list[Ticket], delay: float) -> None:
        self.dirty.update((ticket, None) for ticket in tickets if ticket.number in self.tickets)
        if not self._paused:
            self._paused = True
            self.backend.loop.call_later(delay, self._resume)

    def _resume(self) -> None:
        self._paused = False
        self.dirty = dict.fromkeys(sorted(self.dirty, key=lambda ticket: ticket.number))  # first come, first sent
        self.flush()


def _evicting(node: Node) -> BackendError:
    return BackendError(
        f"{node.endpoint} has evicted keys within the last lease (maxmemory-policy {node.facts.policy}), perhaps a"
        " holder's; set maxmemory-policy to noeviction, or give the server more memory"
    )
