"""A ZooKeeper session: opened, resumed after a drop, kept alive, and begun again after expiry."""

import asyncio
import logging
import os
import secrets
import ssl
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Self

from aiozk import protocol

from ... import clock, timing
from ...core.protocol import Listener, Settings
from ...errors import BackendError, BackendUnavailable
from ...observers import log
from ..link import Linked
from ..urls import Address
from . import paths
from .connection import (
    CHILDREN,
    DATA,
    DELETE,
    EPHEMERALS,
    NO_AUTH,
    NO_NODE,
    NODE_EXISTS,
    STAT,
    SYNC,
    TOUCH,
    UNIMPLEMENTED,
    WATCH,
    Answer,
    Channel,
    Request,
    Stat,
    children_of,
    data_of,
    refusal,
    stat_of,
)
from .page import Page
from .root import Arrival, Root

CREATE_CONTAINER = 19  # with the plain opcode, the container flag is ignored and the node is never reaped
LASTING, EPHEMERAL = 0, protocol.CreateRequest.EPHEMERAL_FLAG
TICKET = EPHEMERAL | protocol.CreateRequest.SEQUENTIAL_FLAG
RUNS = "aiolocks%run"  # no namespace is encoded so


@dataclass(frozen=True, slots=True)
class Ensemble:
    where: str
    hosts: list[Address]
    chroot: str
    user: str | None
    password: str | None = field(repr=False)
    tls: Callable[[], ssl.SSLContext] | None = field(repr=False)


class InSession(Linked[Channel]):
    """The half of the back end that knows nothing of tickets."""

    def __init__(self, ensemble: Ensemble, settings: Settings, listener: Listener) -> None:
        super().__init__(settings, listener, ensemble.where, len(ensemble.hosts))
        self.loop = asyncio.get_running_loop()
        self.shared = not settings.namespace
        self.root = Root(f"{ensemble.chroot}/{paths.encode(settings.namespace or paths.SHARED_ROOT)}")
        self._nowhere = f"{self.root.path}/%"  # no name is encoded so
        self._runs = f"{ensemble.chroot}/{RUNS}"
        self._tally: int | None = None  # that node's version, as last seen
        self.base = ensemble.chroot if self.shared else self.root.path
        guarded = [protocol.AUTHED_UNRESTRICTED, protocol.WORLD_READABLE]
        acl, create = guarded if ensemble.user else [protocol.UNRESTRICTED_ACCESS], protocol.CreateRequest
        self._acl = acl
        self.create_ticket = self.creation(settings.label.encode(), TICKET)
        self.create_container = Request(create, CREATE_CONTAINER, data=b"", acl=acl, flags=create.CONTAINER_FLAG)
        self.create_lasting = self.creation(b"", LASTING)
        self.create_passing = self.creation(b"", EPHEMERAL)
        self.ensemble = ensemble
        self.vouched = -inf  # when the last request that the session is known to have outlived was sent
        self._identity, self._pid = (0, b""), os.getpid()
        self._alone = self._cut_short = False
        self._lists_ephemerals = True
        self._heartbeat: asyncio.TimerHandle | None = None

    def creation(self, data: bytes, flags: int) -> Request:
        return Request(
            protocol.Create2Request if flags else protocol.CreateRequest, data=data, acl=self._acl, flags=flags
        )

    def other_roots(self, path: str) -> list[str]:
        return paths.other_roots(self.ensemble.chroot, path) if self.shared else []

    def must_stay(self, path: str) -> bool:
        """Whether it would be taken for a chroot's root, so that fences would fall if it went."""
        return self.shared and path.endswith(f"/{paths.SHARED_ROOT}")

    @abstractmethod
    def in_use(self) -> bool:
        """Whether the session has any node."""

    @abstractmethod
    def node_changed(self, channel: Channel, path: str, deleted: bool) -> None:
        """A watch has fired."""

    @abstractmethod
    def stirred(self, channel: Channel) -> None:
        """The namespace's node has been written, perhaps to say that a twin has joined a queue unannounced."""

    @abstractmethod
    def reconcile(self, channel: Channel, ephemerals: list[str]) -> bool:
        """Remove the session's nodes that are no tickets of ours. Returns whether it has too many or too few."""

    async def dial(self, attempt: int) -> Channel:
        ensemble, identity = self.ensemble, self._identity
        address = ensemble.hosts[attempt % len(ensemble.hosts)]
        password = await self.settings.password() if self.settings.password else ensemble.password
        probed = await self._probe(address) if identity[0] and self._alone else 0
        channel = await Channel.open(address, ensemble.tls and ensemble.tls())
        with channel.handshake():
            channel.greeting = await channel.greet(*identity, self.settings.lease)
            if channel.greeting.timeout > 0:
                if ensemble.user:
                    await channel.authenticate(f"{ensemble.user}:{password}")
                channel.arrival = await self._arrive(channel, bool(identity[0]), probed)
                if identity != self._identity:
                    raise BackendUnavailable(f"the session on {ensemble.where} has expired")
                return channel
        channel.abort()
        if not identity[0]:
            raise BackendUnavailable(f"{ensemble.where} gives no session")
        if identity == self._identity:
            self._identity = (0, b"")
            self._cut_short = clock.now() < self.vouched + timing.VALID * self.lease
        return await self.dial(attempt)  # at once, since a holder has little time in which to speak up

    async def _probe(self, address: Address) -> int:
        """The id of a new session, which is closed at once."""
        channel = await Channel.open(address, self.ensemble.tls and self.ensemble.tls())
        try:
            greeting = await channel.greet(0, b"", self.settings.lease)
            with suppress(BackendUnavailable):  # the server hangs up as it answers
                await channel.reply_to(channel.end_session)
            return int(greeting.session_id)
        finally:
            channel.abort()

    async def _arrive(self, channel: Channel, resumed: bool, probed: int) -> Arrival:
        """Watch the namespace's node, and find out which run of the server this is."""
        look, began = (WATCH, self.root.path), clock.now()
        # The write brings the zxid into the leader's epoch. Also, a wrong password shows only on a write.
        _, wrote, config, found = await channel.ask(
            (SYNC, "/"), (DELETE, self._nowhere), (DATA, "/zookeeper/config"), look
        )
        if wrote == NO_AUTH and not self.shared and not self.link.contacted:
            raise refusal(channel.where, NO_AUTH, self.root.path)
        zxid = channel.zxid - 1 - 2 * bool(probed) - (not resumed)  # less our own transactions
        # A server numbers its sessions from the time of its start, shifted by 16 bits. When they overflow, that looks
        # like a restart that has lost nothing, which does no harm.
        alone = not data_of(config) if isinstance(config, bytes) else not channel.zxid >> 32
        run = f"{(probed or channel.greeting.session_id) >> 16:x}" if alone else f"epoch{channel.zxid >> 32}"
        if found == NO_NODE:
            create = self.creation(Page(Stat(0, 0, 0, 0, 0, 0), run=run).data(), LASTING)
            above = [(self.create_lasting, path) for path in paths.lineage(self.ensemble.chroot)]
            *_, made, found = await channel.ask(*above, (create, self.root.path), look)
            if found == NO_NODE:
                raise refusal(channel.where, NO_AUTH if made in (NO_NODE, NODE_EXISTS) else int(made), self.root.path)
        if isinstance(found, int):
            raise refusal(channel.where, found, self.root.path)
        ephemerals: list[list[str]] = []
        if resumed and self._lists_ephemerals:
            channel.request(EPHEMERALS, "/", partial(self._listed, ephemerals))
        first_seen, offset, tally = await self._note_run(channel, run)
        return Arrival(
            Page.read(found), run, alone, zxid, first_seen, offset, tally, next(iter(ephemerals), None), began
        )

    async def _note_run(self, channel: Channel, run: str) -> tuple[float, float, int | None]:
        """When the run was first seen in this chroot, how far the server's clock is ahead of ours, and the tally."""
        runs, passing = self._runs, self._nowhere + secrets.token_hex(8)
        *_, counted, noted, listed, stamped, _ = await channel.ask(
            (self.create_lasting, runs),
            (self.create_lasting, f"{runs}/{run}"),
            (STAT, runs),
            (STAT, f"{runs}/{run}"),
            (CHILDREN, runs),
            (self.create_passing, passing),
            (DELETE, passing),
        )
        for earlier in set(children_of(listed)) - {run}:
            channel.request(DELETE, f"{runs}/{earlier}")
        now = stat_of(stamped).ctime / 1000 if isinstance(stamped, bytes) else time.time()
        first_seen = min(now, stat_of(noted).ctime / 1000) if isinstance(noted, bytes) else now
        return first_seen, now - clock.now(), stat_of(counted).version if isinstance(counted, bytes) else None

    def _listed(self, found: list[list[str]], answer: Answer) -> None:
        self._lists_ephemerals = answer != UNIMPLEMENTED  # before 3.6; such a server also hangs up
        if isinstance(answer, bytes):
            found.append(children_of(answer))

    def link_up(self, connection: Channel) -> None:
        greeting, arrival = connection.greeting, connection.arrival
        self._identity, self._alone = (greeting.session_id, greeting.password), arrival.alone
        differs = arrival.ephemerals is not None and self.reconcile(connection, arrival.ephemerals)
        if self._tally is not None and arrival.tally is not None:
            differs |= 0 < (self._tally - arrival.tally) % 2**32 < 2**31  # it has gone back; a version wraps round
        self.root.arrive(connection, arrival, differs or self._cut_short)
        self.vouched, self._cut_short, self._tally = arrival.began, False, arrival.tally
        if round(self.lease * 1000) != greeting.timeout:
            lease, level = greeting.timeout / 1000, logging.INFO
            message = "%s allows no lease of %g s; using %g s"
            level = logging.WARNING if lease > self.lease else level
            self.loop.call_soon(log, level, message, self.link.where, self.lease, lease)
            self.lease = lease
        connection.on_event = lambda path, deleted: self._event(connection, path, deleted)
        for event in connection.early:
            connection.on_event(*event)
        self._beat(connection, -1)

    def confirm(self, channel: Channel) -> None:
        """Make a write that changes nothing. Though it fails, it is answered only once a quorum has logged it."""
        channel.request(DELETE, self._nowhere)

    def tally(self, channel: Channel) -> None:
        """Leave a mark of recent work, which a restore will be seen to lack. An ensemble's zxids would not show it."""
        channel.request(TOUCH, self._runs, self._tallied)

    def _tallied(self, answer: Answer) -> None:
        if isinstance(answer, bytes):
            self._tally = stat_of(answer).version

    def _event(self, channel: Channel, path: str, deleted: bool) -> None:
        if path != self.root.path:
            return self.node_changed(channel, path, deleted)
        if deleted:
            return self.link.drop("the namespace's node has gone")
        self.root.changed(channel, partial(self.listener.doubt, None))
        self.stirred(channel)

    def _beat(self, channel: Channel, last_xid: int) -> None:
        """Keep the session alive when nothing else does."""
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        if channel is self.link.connection:
            # A follower tells the leader of our requests only now and then, and may die before it
            # does. On an ensemble (its zxids have an epoch), frequent ones keep that loss small.
            in_ensemble = channel.zxid >> 32
            if channel.xid == last_xid and (in_ensemble or not self.in_use()):
                channel.request(SYNC, "/", partial(self._beaten, clock.now()))
                channel.request(STAT, self._runs, self._tallied)
            pause = timing.HEARTBEAT * self.lease / (2 if in_ensemble and self.in_use() else 1)
            self._heartbeat = self.loop.call_later(pause, self._beat, channel, channel.xid)

    def _beaten(self, sent: float, answer: Answer) -> None:
        self.vouched = sent

    def bequeath(self) -> Self:
        self._pid = 0  # the session is no longer ours to end
        return self

    def inherit(self, former: Self) -> None:
        self._identity, self._alone, self._tally = former._identity, former._alone, former._tally
        self.root, self.vouched = former.root, former.vouched

    async def close(self) -> None:
        if (channel := self.link.connection) is not None and self._pid:
            channel.link = None
            with suppress(TimeoutError, BackendError):
                async with asyncio.timeout(timing.FAREWELL):
                    await channel.reply_to(channel.end_session)
        await super().close()
        if self._heartbeat is not None:
            self._heartbeat.cancel()

    def disown(self) -> None:
        # The name of a node whose create is unanswered will never be read, so only the session's end removes it.
        if self.link.connection is not None and self._pid == os.getpid():
            with suppress(RuntimeError):  # uvloop has closed the socket with the loop
                self.link.connection.end_session(lambda reply: None)
        super().disown()
