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

from .planted import BUGS

NAMES = [f"n{number}" for number in range(12)]
TASKS = 12


class Client(logging.Handler):
    def __init__(self, url, folder, seed, lease, mutex_only):
        super().__init__(logging.ERROR)
        self.locks = aiolocks.connect(url, lease=lease, namespace=os.path.basename(folder))
        self.lease, self.mutex_only = lease, mutex_only
        self.rng = random.Random(seed)
        self.ids = (f"{os.getpid()}.{number}" for number in itertools.count())
        self.log = os.open(f"{folder}/{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        with open(f"{folder}/entered", "r+b") as file:
            self.entered = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")  # by name, for the harness's pace

    def record(self, *event):
        os.write(self.log, f"{json.dumps(event)}\n".encode())

    def emit(self, record):
        self.record("bug", monotonic(), self.format(record))

    def choose(self):
        rng = self.rng
        name = rng.choice(NAMES)
        options = {"timeout": rng.choice([None, None, None, 0, rng.uniform(0, 0.05), self.lease])}
        options |= {"cancel_on_loss": rng.random() < 0.8, "max_hold": 0.002 if rng.random() < 0.01 else None}
        kinds = ["mutex"] * 3 + ["all"] + ([] if self.mutex_only else ["write", "read", "read", "read", 2, 3, 5])
        kind = rng.choice(kinds)
        if kind == "all":
            return self.locks.lock_all(rng.sample(NAMES, 2), **options), 1
        if kind == "mutex":
            return self.locks.lock(name, **options), 1
        if kind in ("read", "write"):
            return getattr(self.locks.rwlock(name, **options), kind), UNLIMITED if kind == "read" else 1
        return self.locks.semaphore(name, kind, **options), kind

    async def turn(self):
        (lock, limit), rng, who = self.choose(), self.rng, next(self.ids)
        valid = left = lost = None
        try:
            async with lock if rng.random() < 0.8 else await lock.acquire() as hold:
                self.record("enter", entered := monotonic(), who, limit, hold.fences)
                try:
                    for pause in [0.02] * rng.randrange(10) if rng.random() < 0.002 else [0, rng.choice([0, 0, 0.001])]:
                        left = monotonic()
                        valid = valid if hold.lost else left
                        await asyncio.sleep(pause)
                finally:
                    left = monotonic()
                    valid = valid if (lost := hold.lost) else left
                    for name in hold.fences if valid else ():
                        self.entered[NAMES.index(name)] = max(entered, self.entered[NAMES.index(name)])
        except BaseException as error:
            outcome = type(error).__name__
            if isinstance(error, aiolocks.BackendUnavailable):
                await asyncio.sleep(0.02)
            elif not isinstance(error, aiolocks.LockTimeout | aiolocks.LockLost):
                raise
        else:
            outcome = "ok"
        finally:
            if left is not None:
                self.record("exit", left, who, valid, lost, outcome)

    async def turns(self):
        while True:
            await self.turn()

    async def work(self):
        while True:
            delay = self.rng.uniform(0, 0.1) if self.rng.random() < 0.8 else self.rng.uniform(0, 2 * self.lease)
            if self.rng.random() < 0.5:
                with anyio.move_on_after(delay):
                    await self.turns()
            else:
                try:
                    async with asyncio.timeout(delay):
                        await self.turns()
                except TimeoutError:
                    pass
            if asyncio.current_task().cancelling():  # anyio lets its own cancellation stand for ours
                return

    def step_wall_clock(self, real=time.time_ns):
        step = self.rng.choice([-3600, 3600]) * 10**9
        time.time_ns = lambda: real() + step
        time.time = lambda: time.time_ns() / 1e9

    async def run(self):
        stop = asyncio.Event()
        logging.root.addHandler(self)
        signal.signal(signal.SIGUSR1, lambda *_: time.sleep(self.rng.uniform(0.3, 1.5) * self.lease))
        signal.signal(signal.SIGUSR2, lambda *_: self.step_wall_clock())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        print("ready", flush=True)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.work()) for _ in range(TASKS)]
            await stop.wait()
            for task in tasks:
                task.cancel()
        print("idle", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if bug := options.pop("bug"):
        BUGS[bug][1]()
    asyncio.run(Client(**options).run())
