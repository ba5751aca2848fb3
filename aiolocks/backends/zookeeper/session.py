"""A ZooKeeper session: opened, resumed after a drop, kept alive, and begun again after expiry."""

from __future__ import annotations

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiozk import protocol

from ...background import log
from ...errors import BackendError, BackendUnavailable
from ..link import Link
from ..urls import Address
from .connection import DELETE, NO_AUTH, NO_NODE, NODE_EXISTS, SYNC, WATCH, Channel, Request, refusal

if TYPE_CHECKING:
    from .backend import ZooKeeperBackend

CREATE_CONTAINER = 19  # with the plain opcode, the container flag is ignored and the node is never reaped


@dataclass(frozen=True, slots=True)
class Ensemble:
    where: str
    hosts: list[Address]
    chroot: str
    digest: str | None = field(repr=False)
    tls: Callable[[], ssl.SSLContext] | None = field(repr=False)


class Session:
    def __init__(self, backend: ZooKeeperBackend, ensemble: Ensemble, root: str) -> None:
        self.lease = backend.lease
        self.link: Link[Channel] = Link(self, ensemble.where, len(ensemble.hosts))
        acl = (
            [protocol.AUTHED_UNRESTRICTED, protocol.WORLD_READABLE]
            if ensemble.digest
            else [protocol.UNRESTRICTED_ACCESS]
        )
        create = protocol.CreateRequest
        flags = create.EPHEMERAL_FLAG | create.SEQUENTIAL_FLAG
        self.create_ticket = Request(
            protocol.Create2Request, data=backend.settings.label.encode(), acl=acl, flags=flags
        )
        self.create_container = Request(create, CREATE_CONTAINER, data=b"", acl=acl, flags=create.CONTAINER_FLAG)
        self._create_lasting = Request(create, data=b"", acl=acl, flags=0)
        self.fence_base = 0
        self._backend = backend
        self._ensemble = ensemble
        self._root = root
        self._identity = (0, b"")
        self._dialled: tuple[Any, int]
        self._heartbeat: asyncio.TimerHandle | None = None

    async def dial(self, attempt: int) -> Channel:
        ensemble, identity = self._ensemble, self._identity
        channel = await Channel.open(ensemble.hosts[attempt % len(ensemble.hosts)], ensemble.tls and ensemble.tls())
        try:
            greeting = await channel.greet(*identity, self._backend.settings.lease)
            if greeting.timeout <= 0:
                if identity == self._identity:
                    self._identity = (0, b"")
                    self._backend.session_expired()
                raise BackendUnavailable(f"the session on {ensemble.where} has expired")
            if ensemble.digest:
                await channel.authenticate(ensemble.digest)
            created = await self._find_root(channel)
            if identity != self._identity:
                raise BackendUnavailable(f"the session on {ensemble.where} has expired")
        except BaseException:
            channel.abort()
            raise
        self._dialled = greeting, created
        return channel

    async def _find_root(self, channel: Channel) -> int:
        """Make the namespace's node if need be, watch it, and return when it was created."""
        look = WATCH, self._root
        _, answer = await channel.ask((SYNC, "/"), look)
        if answer == NO_NODE:
            *_, made, answer = await channel.ask(*((self._create_lasting, path) for path in lineage(self._root)), look)
            if answer == NO_NODE:
                raise refusal(channel.where, NO_AUTH if made in (NO_NODE, NODE_EXISTS) else int(made), self._root)
        if isinstance(answer, int):
            raise refusal(channel.where, answer, self._root)
        # The server accepts any digest; a wrong password shows only on a write.
        first = self._backend.settings.namespace and not self.link.contacted
        if first and await channel.ask((DELETE, f"{self._root}/%")) == [NO_AUTH]:
            raise refusal(channel.where, NO_AUTH, self._root)
        return int(WATCH.decode(answer).stat.created)

    def needs_link(self) -> bool:
        return self._backend.has_tickets()

    def link_up(self, connection: Channel) -> None:
        greeting, created = self._dialled
        self._identity = greeting.session_id, greeting.password
        # A fence is this plus its node's czxid, which alone would start again after an empty restart.
        self.fence_base = created << 20
        if abs((lease := greeting.timeout / 1000) - self.lease) > 0.001:
            level = logging.WARNING if lease > self.lease else logging.INFO
            log.log(level, "%s allows no lease of %g s; using %g s", self.link.where, self.lease, lease)
            self.lease = self._backend.lease = lease
            connection.watchdog.set_patience(min(connection.watchdog.patience, lease / 10))
            self._backend.on_lease_changed()
        connection.on_event = self._event
        self._beat(connection, -1)
        self._backend.resume(connection)

    def link_down(self) -> None:
        self._backend.suspend()

    def link_failed(self, error: BackendError) -> None:
        self._backend.refuse(error)

    def _event(self, path: str, deleted: bool) -> None:
        if path == self._root:
            self.link.drop("the namespace's node has changed")
        else:
            self._backend.node_changed(path, deleted)

    def _beat(self, channel: Channel, last_xid: int) -> None:
        """Keep the session alive when nothing else does."""
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        if channel is self.link.connection:
            # A follower tells the leader of our requests only now and then, and may die before it
            # does. On an ensemble (its zxids have an epoch), frequent ones keep that loss small.
            in_ensemble = channel.zxid >> 32
            if channel.xid == last_xid and (in_ensemble or not self.needs_link()):
                channel.request(SYNC, "/")
            pause = self.lease / (12 if in_ensemble and self.needs_link() else 6)
            self._heartbeat = self._backend.loop.call_later(pause, self._beat, channel, channel.xid)

    async def close(self) -> None:
        if (channel := self.link.connection) is not None:
            channel.on_lost = lambda error: None
            with suppress(TimeoutError, BackendError):
                async with asyncio.timeout(0.2):
                    await channel.end_session()
        await self.link.close()
        if self._heartbeat is not None:
            self._heartbeat.cancel()


def lineage(path: str) -> list[str]:
    """The path's ancestors from the top down, and then itself."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts) + 1)]
