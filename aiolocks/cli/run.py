"""`run`: a command under a lock."""

import asyncio
import os
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from time import monotonic

from .. import clock, timing
from ..client import Client
from ..errors import LockError
from ..hold import Hold
from ..locks import Lock
from . import keeper as keeping
from .look import held_by
from .text import say


class _Signals:
    """Before the command starts, a signal ends the wait. After, it is the command's."""

    def __init__(self) -> None:
        self.orders: int | None = None
        self.received = 0
        self._task = asyncio.current_task()
        for number in keeping.FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command inherits
                asyncio.get_running_loop().add_signal_handler(number, self._handle, number)

    def send(self, order: float) -> None:
        if self.orders is not None:
            with suppress(BrokenPipeError, BlockingIOError):  # the command has ended, or is stopped
                os.write(self.orders, keeping.ORDER.pack(order))

    def _handle(self, number: int) -> None:
        if self.orders is not None:
            self.send(-number)
        elif self._task is not None:
            self.received = number
            self._task.cancel()


async def run(client: Client, options: Namespace) -> int:
    if options.read:
        lock = client.rwlock(options.name, timeout=options.timeout, cancel_on_loss=False).read
    elif options.limit is not None:
        lock = client.semaphore(options.name, options.limit, timeout=options.timeout, cancel_on_loss=False)
    else:
        lock = client.lock(options.name, timeout=options.timeout, cancel_on_loss=False)
    signals = _Signals()
    try:
        async with await _acquire(client, lock) as hold:
            return await _supervise(hold, options.command, signals)
    except asyncio.CancelledError:
        if not signals.received:
            raise
        return 128 + signals.received


async def _acquire(client: Client, lock: Lock) -> Hold:
    async def report() -> None:
        shown = ""
        await asyncio.sleep(0.3)
        while sys.stderr.isatty():
            with suppress(LockError):
                if (holders := held_by(await client.inspect(lock.name))) and holders != shown:
                    say(f"waiting for {lock.name!r}, held by {(shown := holders)}")
            await asyncio.sleep(1)

    reporter = asyncio.create_task(report())
    try:
        return await lock.acquire()
    finally:
        reporter.cancel()


async def _supervise(hold: Hold, command: list[str], signals: _Signals) -> int:
    lease = hold._session.backend.lease
    theirs, ours = os.pipe()
    os.set_inheritable(theirs, True)
    os.set_blocking(ours, False)
    grace = timing.CLEAN_UP * lease
    # Started with no await, so that a signal finds either no command or a way to it.
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", keeping.__file__, str(theirs), str(grace), *command],
        env={**os.environ, "AIOLOCKS_FENCE": str(hold.fence)},
        close_fds=False,
    )
    signals.orders = ours
    os.close(theirs)

    async def vouch() -> None:
        """The keeper goes by the clock, so the command is stopped in time even if this process is."""
        while not hold.lost:
            signals.send(monotonic() - clock.now() + hold._tickets[0].valid_until + lease / 40)
            with suppress(TimeoutError):
                async with asyncio.timeout(lease / 50):
                    await hold.wait_lost()
        signals.send(monotonic())

    vouching = asyncio.create_task(vouch())
    status = await asyncio.to_thread(keeper.wait)
    vouching.cancel()
    return status if status >= 0 else 128 - status
