"""Logs and telemetry. They run the application's code, so they follow a change of state and cannot break it."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ..core.machine import Notice
from ..core.states import LiveTicket
from ..observers import log

if TYPE_CHECKING:  # not lazy, or whatever lists a module's members would need OpenTelemetry
    from .telemetry import Telemetry


class Reports:
    def __init__(self, where: str) -> None:
        self.telemetry: Telemetry | None = None
        self.where = where
        self._scheme = where.partition(":")[0]
        self.find_telemetry()

    def find_telemetry(self) -> None:
        if self.telemetry is None and "opentelemetry" in sys.modules:
            with suppress(Exception):
                from .telemetry import Telemetry

                self.telemetry = Telemetry.if_configured(self._scheme)

    def waiting(self, name: str, kind: str) -> Callable[[str | BaseException], None] | None:
        """Returns what to call with the wait's outcome."""
        with suppress(Exception):
            return self.telemetry.waiting(name, kind) if self.telemetry else None
        return None

    def ended(self, notices: list[tuple[Notice, LiveTicket]], quietly: bool) -> None:
        for notice, ticket in notices:
            if notice == "left" and self.telemetry is not None and ticket.entered is not None:
                with suppress(Exception):
                    self.telemetry.held(ticket.kind, ticket.since - ticket.entered)
            elif notice == "lost" and ticket.entered is not None and not quietly:
                log(logging.WARNING, "lock %r was lost: %s", ticket.name, ticket.reason)
                if self.telemetry is not None:
                    with suppress(Exception):
                        self.telemetry.lost(ticket.kind)
