"""What PostgreSQL and MySQL share: finding the primary, making lost tables again, and reading a server's facts."""

import asyncio
from abc import ABC
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any

from ... import timing
from ...background import Patience, spawn
from ...core.protocol import Backend, Batch, Listener, Settings, Sighting
from ...errors import BackendError, BackendUnavailable
from .backend import SqlBackend
from .database import Answer, Change, Database


class Served(Database, ABC):
    kept_for = inf  # the server may have no room for another
    run_met = ""  # the server's run at the handshake
    _at_home = False  # it has seen a record here, and the server cannot have changed since
    _mending: asyncio.Task[None] | None = None
    _unmended: BackendError | None = None

    def mend(self, missing: BackendError, make: Callable[[], Awaitable[None]]) -> BackendError:
        """Make dropped tables again on this very connection, since its badge keeps others waiting for us.

        Returns what to tell the request that found them missing.
        """

        async def mend() -> None:
            try:
                await make()
                self._unmended = None
            except BackendError as error:
                self._unmended = error
            except Exception as bug:
                self.crash(bug)

        if self.link is not None and (self._mending is None or self._mending.done()):
            self._mending = spawn(mend(), "tables")
        error, self._unmended = self._unmended or BackendUnavailable(str(missing)), None
        return error

    def sighting(self, facts: dict[str, Any], pooled: bool = False) -> Sighting:
        """Since the record began, no ticket has been lost if it is `whole`, and no connection if it is the `same_run`.

        With no record, `used` says that the tables have had one.
        """
        record, now, awaited = facts["record"], facts["now"] / 1e6, facts["awaited"] or 0
        if record:
            lost, dropped = not facts["whole"], not facts["same_run"]
            returning, self._at_home = dropped, not (dropped or pooled)
        else:  # a client that is present has seen this run before, and so the others have had their time to return
            lost, dropped = bool(facts["used"]), False
            returning = not (awaited or lost or self._at_home)  # the database may have taken another's place
        return Sighting(
            record, now, facts["fence"] if record else 0, new=bool(record) and (lost or dropped), lost=lost, ended=now,
            back_by=now + timing.RETURN * returning, awaited=None if dropped else awaited, run=facts["run"],
        )  # fmt: skip


type Dial = Callable[[Settings, str | None, Callable[[], None]], Awaitable[Served]]
"""Connects to one host. It is given any password in place of the URL's, and what to call when the server answers."""


class ServerBackend(SqlBackend):
    early, window = Backend.early, 2  # the server works on one batch while we read the answer to another
    _run = ""  # of the server: the first that it met, and then the last in which it saw a record

    def __init__(self, where: str, hosts: Sequence[Dial], settings: Settings, listener: Listener) -> None:
        super().__init__(where, self._first_primary, settings, listener)
        self._hosts = hosts
        self._turns = count()

    async def _first_primary(self, settings: Settings) -> Served:
        """In order, so that clients agree. A replica is passed over, and so is a host that is silent."""
        hosts, share = self._hosts, timing.FIRST_ANSWER / len(self._hosts)
        if self.link.silence() > share:  # attempts beside a doubted connection are too short to outwait a host
            hosts = hosts[next(self._turns) % len(hosts) :]
        password = await settings.password() if settings.password else None
        whole = self.link.patience()

        async def dial(host: Dial) -> Served:
            async with Patience(share, whole) as patience:
                return await host(settings, password, patience.renew)

        for host in hosts[:-1]:
            with suppress(OSError, BackendUnavailable):
                return await dial(host)
        return await dial(hosts[-1])

    def link_up(self, connection: Database) -> None:
        super().link_up(connection)
        assert isinstance(connection, Served)
        self._run = self._run or connection.run_met

    def _stepped(self, batch: Batch, change: Change, keys: list[str], rows: Answer) -> None:
        if (seen := change.sighting) is not None and seen.run != self._run:
            change.sighting = replace(seen, knew=1)
            if seen.record and not seen.new:
                self._run = seen.run
        super()._stepped(batch, change, keys, rows)
