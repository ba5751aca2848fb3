"""Tells a connection that has gone dark from one that is only idle."""

import asyncio
from collections.abc import Callable

from .. import timing


class Watchdog:
    """Calls `on_dark` when requests have been out, with no sign of life, for two to three `patience`s.

    Checks are counted, not timed, so that a blocked loop is not taken for a dark network.
    """

    __slots__ = ("_awaits_reply", "_loop", "_on_dark", "_timer", "patience", "quiet")

    def __init__(self, awaits_reply: Callable[[], object], on_dark: Callable[[], None]) -> None:
        self.patience = timing.HANDSHAKE_PATIENCE
        self.quiet = 0  # checks since the last sign of life; its owner sets it back
        self._awaits_reply = awaits_reply
        self._on_dark = on_dark
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """A request is going out on an idle connection."""
        self.quiet = 0
        if self._timer is None and not self._loop.is_closed():
            self._timer = self._loop.call_later(self.patience, self._check)

    def set_patience(self, seconds: float) -> None:
        self.patience = seconds
        self.stop()
        self.start()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if self._awaits_reply():
            self.quiet += 1
            if self.quiet >= 3:
                self._on_dark()
            else:
                self._timer = self._loop.call_later(self.patience, self._check)
