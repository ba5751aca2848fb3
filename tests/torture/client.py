"""One client process: a seeded mix of locks, timeouts and cancellations, recorded as it goes.

SIGUSR1 blocks its loop, SIGUSR2 steps its wall clock, and SIGTERM ends the work but not the client.
"""

import asyncio
import itertools
import json
import logging
import mmap
import os
import random
import signal
import sys
import time
from time import monotonic

import anyio

import aiolocks
from aiolocks.tickets import UNLIMITED

from .checker import BEAT, LEASE, STALL
from .planted import BUGS

# Long holds have names of their own, so that the others keep changing hands and soon show a stranded ticket.
BRISK = [f"brisk{number}" for number in range(12)]
SLOW = [f"slow{number}" for number in range(4)]
NAMES = BRISK + SLOW
TASKS = 12  # on the brisk names
TURNS = 3  # of the loop: for an overdue timer to fire, cancel a body, and have the cancellation delivered


class Client(logging.Handler):
    def __init__(self, url, folder, seed, mutex_only):
        super().__init__(logging.ERROR)
        self.locks = aiolocks.connect(url, lease=LEASE, namespace=os.path.basename(folder))
        self.kinds = ["mutex"] * 3 + ["all"] + ([] if mutex_only else ["write", "read", "read", "read", 2, 3, 5])
        self.seed, self.rng = seed, random.Random(seed)
        self.ids = (f"{os.getpid()}.{number}" for number in itertools.count())
        self.log = os.open(f"{folder}/{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        with open(f"{folder}/ran", "r+b") as file:
            self.ran = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")  # by name, for the harness's pace

    def record(self, *event):
        os.write(self.log, f"{json.dumps(event)}\n".encode())

    def emit(self, record):
        self.record("bug", monotonic(), self.format(record))

    def choose(self, rng, names, **options):
        """A lock of any kind on the first of two names, or on both, and its limit."""
        kind = rng.choice(self.kinds)
        if kind == "all":
            return self.locks.lock_all(names, **options), 1
        if kind == "mutex":
            return self.locks.lock(names[0], **options), 1
        if kind in ("read", "write"):
            return getattr(self.locks.rwlock(names[0], **options), kind), UNLIMITED if kind == "read" else 1
        return self.locks.semaphore(names[0], kind, **options), kind

    def step(self, who, hold, must_check):
        moment = monotonic()  # before the check, so that a stall after it is not held against the library
        if must_check:
            hold.check()
        self.record("step", moment, who, lost := hold.lost)
        for name in hold.fences:
            if name in NAMES and not lost:
                self.ran[NAMES.index(name)] = moment

    async def turn(self, rng, names, pauses, timeout, max_hold):
        """Take a lock, and take a step on entry and after each pause."""
        who, must_check = next(self.ids), rng.random() < 0.2
        lock, limit = self.choose(rng, names, timeout=timeout, max_hold=max_hold, cancel_on_loss=not must_check)
        entered = left = lost = failure = None
        try:
            async with lock if rng.random() < 0.8 else await lock.acquire() as hold:
                entered = monotonic()
                self.record("enter", who, limit, hold.fences)
                try:
                    self.step(who, hold, must_check)
                    for pause in pauses:
                        await asyncio.sleep(pause)
                        self.step(who, hold, must_check)
                finally:
                    left, lost = monotonic(), hold.lost
        except BaseException as error:
            failure = error
            if not isinstance(error, aiolocks.LockTimeout | aiolocks.LockLost | aiolocks.BackendUnavailable):
                raise
        finally:
            ended = monotonic()
            if entered is not None:
                self.record("exit", left, who, lost, "ok" if failure is None else type(failure).__name__)
            if lost or isinstance(failure, aiolocks.LockLost):
                self.record("loss", who, entered or ended, left or ended, ended, max_hold, repr(failure))
        if isinstance(failure, aiolocks.BackendUnavailable):
            await asyncio.sleep(BEAT)

    async def slow_turns(self, name):
        """Every client keeps asking for every slow name, so a long hold always has rivals."""
        rng = random.Random(f"{self.seed} {name}")
        names = [name, f"{name}+"]  # the second is free whenever the first is, so lock_all keeps no name idle
        while True:
            leases = rng.uniform(2, 4) if rng.random() < 0.7 else rng.uniform(0, 1)
            max_hold = rng.uniform(0.3, 2) * LEASE if rng.random() < 0.15 else None
            await self.turn(rng, names, [BEAT] * int(leases * LEASE / BEAT), rng.choice([None, None, LEASE]), max_hold)

    async def brisk_turns(self):
        rng = self.rng
        while True:
            pauses = [BEAT] * rng.randrange(10) if rng.random() < 0.002 else [0, rng.choice([0, 0, 0.001])]
            timeout = rng.choice([None, None, None, 0, rng.uniform(0, 0.05), LEASE])
            await self.turn(rng, rng.sample(BRISK, 2), pauses, timeout, 0.002 if rng.random() < 0.01 else None)

    async def work(self):
        while True:
            delay = self.rng.uniform(0, 0.1) if self.rng.random() < 0.8 else self.rng.uniform(0, 2 * LEASE)
            if self.rng.random() < 0.5:
                with anyio.move_on_after(delay):
                    await self.brisk_turns()
            else:
                try:
                    async with asyncio.timeout(delay):
                        await self.brisk_turns()
                except TimeoutError:
                    pass
            if asyncio.current_task().cancelling():  # anyio lets its own cancellation stand for ours
                return

    async def watch_for_stalls(self):
        """Record each time that this loop stood still, whether a fault or a busy machine stopped it."""
        woke = monotonic()
        while True:
            await asyncio.sleep(BEAT)
            began, woke = woke, monotonic()
            if woke - began > STALL:
                for _ in range(TURNS):
                    await asyncio.sleep(0)
                self.record("stall", began, woke, monotonic())

    def step_wall_clock(self, real=time.time_ns):
        step = self.rng.choice([-3600, 3600]) * 10**9
        time.time_ns = lambda: real() + step
        time.time = lambda: time.time_ns() / 1e9

    async def run(self):
        stop = asyncio.Event()
        logging.root.addHandler(self)
        signal.signal(signal.SIGUSR1, lambda *_: time.sleep(self.rng.uniform(0.3, 1.5) * LEASE))
        signal.signal(signal.SIGUSR2, lambda *_: self.step_wall_clock())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        print("ready", flush=True)
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(self.watch_for_stalls())
            tasks = [group.create_task(self.slow_turns(name)) for name in SLOW]
            tasks += [group.create_task(self.work()) for _ in range(TASKS)]
            await stop.wait()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            print("idle", flush=True)
            await asyncio.to_thread(sys.stdin.read)
            watcher.cancel()


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if bug := options.pop("bug"):
        BUGS[bug].plant()
    asyncio.run(Client(**options).run())
