"""The task that renews all of a session's tickets every third of the lease."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from .background import Chore

if TYPE_CHECKING:
    from .session import Session

SLICE = 200  # tickets renewed between pauses, so that a round stalls neither the loop nor the server


class Renewal:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._chore = Chore(self._run, "renewal")
        self._last_round = 0.0
        self.idle = True
        self.horizon = 0.0  # the next round is over by then; what ends sooner needs a timer of its own
        session.backend.on_lease_changed = self._chore.restart

    def start(self) -> None:
        self.idle = False
        self._begin_round()
        self._chore.start()

    async def stop(self) -> None:
        await self._chore.stop()

    def _begin_round(self) -> None:
        self._last_round = monotonic()
        self.horizon = self._last_round + self._session.backend.lease * (1 / 3 + 1 / 12)

    async def _run(self) -> None:
        session = self._session
        while not self.idle:
            await asyncio.sleep(self._last_round + session.backend.lease / 3 - monotonic())
            self._begin_round()
            session.find_telemetry()
            renewed = 0
            for line in list(session.lines.values()):
                for claim in list(line.placed):
                    claim.renew()
                    renewed += 1
                    if renewed % SLICE == 0:
                        await asyncio.sleep(0.001)
            self.idle = not session.lines
