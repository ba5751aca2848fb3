"""A RESP3 connection that carries scripts and their pushes together."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import hiredis
from hiredis import PushNotification, ReplyError

from ... import clock, timing
from ...errors import BackendError, BackendUnavailable
from ..wire import Nonsense, Wire

pack: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command

# Redis 6 puts where it happened before an error from within a script.
PASSING = re.compile(
    "(^|: -)(LOADING|BUSY|CLUSTERDOWN|MASTERDOWN|TRYAGAIN|READONLY|NOREPLICAS|UNBLOCKED|MOVED|ASK|NOSCRIPT) "
    "|max number of clients|non local key|cluster is down"
)
MAX_UNPARSED = 256 * 2**20


def ignore(reply: object) -> None:
    """For a request whose failure the next one will show."""


def unsubscribed(reply: object) -> None:
    """For the one request whose reply is a push that may also come unasked."""


def refusal(where: str, reply: ReplyError | str) -> BackendError:
    return (BackendUnavailable if PASSING.search(str(reply)) else BackendError)(f"{where} refuses: {reply}")


@dataclass(frozen=True, slots=True)
class Run:
    """A primary's process. The times are those of `Sighting`."""

    id: str  # without INFO, empty
    ended: float
    back_by: float
    knew: bool = (
        False  # this client met another in its place, whose data it has taken over neither as a replica nor from a log
    )
    snapshot_before: float = 0  # what was last written before this came from a snapshot, which may be old
    unmarked: bool = False  # without INFO, a sign that it is new
    client: int = 0  # without INFO, the id of our last connection to it


class Facts:
    """What a handshake with a primary learned. A change in any of it takes a new connection."""

    blind = False  # the script does not look at the replicas
    may_wait = True
    subscribes: tuple[str, ...] = ()  # the commands to hear news by; the first also puts it on a roll
    unsubscribe = ""  # the command that takes it off, if it may
    mark = b""  # the request that marks the server as met, until it is sent
    is_marked = b""  # the request that asks again whether another client has done so
    run: Run
    digest = b""  # of its replicas, as guards.lua words it, less the last word
    acknowledging = 0  # that word
    replicas = 0  # how many must acknowledge


class Resp(Wire):
    kept_for = timing.KEPT

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self.on_push: Callable[[list[bytes]], None] = ignore
        self.hello: dict[bytes, Any] = {}
        self.database = 0
        self.place = ""  # "<the run's id>/<database>"
        self.facts = Facts()
        self.guests: set[object] = set()  # lanes of other connections that have sent steps here
        self.short_since = inf  # when the first of the WAITs that too few replicas have answered was sent
        self._reader = hiredis.Reader()

    def silence(self) -> float:
        return max(super().silence(), clock.now() - self.short_since)

    def take_over(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer  # which closes its transport when it is collected
        self.connection_made(writer.transport)
        writer.transport.set_protocol(self)

    def receive(self, data: bytes) -> None:
        reader = self._reader
        reader.feed(data)
        while reader.has_data() and self.error is None:
            try:
                reply = reader.gets()
            except (hiredis.ProtocolError, MemoryError, TypeError) as cause:  # the last two, of absurd arrays and maps
                raise Nonsense from cause
            if reply is False:
                if reader.len() > MAX_UNPARSED:
                    raise Nonsense
                return
            if type(reply) is PushNotification and not self._was_asked_for(reply[:1]):
                self.on_push(reply)
            else:
                self.answer(reply)

    def _was_asked_for(self, kind: list[bytes]) -> bool:
        if kind == [b"sunsubscribe"]:  # a slot that moves sends it too
            return bool(self.pending) and (self.link is None or self.pending[0] is unsubscribed)
        return kind in ([b"ssubscribe"], [b"subscribe"], [b"unsubscribe"])

    def shut(self) -> None:
        super().shut()
        if self.link is not None and self.guests:
            self.link.listener.changed(self.guests)

    async def command(self, *parts: object) -> Any:
        reply = await self.exchange(pack(parts))
        if isinstance(reply, ReplyError):
            raise refusal(self.where, reply)
        return reply
