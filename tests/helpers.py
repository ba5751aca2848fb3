import asyncio
import contextlib
import inspect
import itertools
import time

import aiolocks

PROMPT = 3  # seconds: far below the default lease, so what happens within it did not wait for an expiry


async def eventually(condition, seconds=PROMPT):
    deadline = time.monotonic() + seconds
    while not (result := await value if inspect.isawaitable(value := condition()) else value):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
    return result


async def queued(client, count, name="x", seconds=PROMPT):
    async def counted():
        return len((await client.inspect(name)).waiters) == count

    await eventually(counted, seconds)


async def emptied(client, seconds=PROMPT):
    async def no_names():
        return not await client.names()

    await eventually(no_names, seconds)


async def enqueue(observer, lock):
    """A task that waits for the lock, once its ticket stands in the queue."""
    before = len((await observer.inspect(lock.name)).waiters)
    task = asyncio.create_task(lock.acquire())
    await queued(observer, before + 1, lock.name)
    return task


async def soon(awaitable, seconds=PROMPT):
    async with asyncio.timeout(seconds):
        return await awaitable


async def is_free(client, name="x"):
    return await (await client.lock(name).acquire(timeout=PROMPT)).release()


async def forever():
    await asyncio.Event().wait()


def rising(values):
    return all(earlier < later for earlier, later in itertools.pairwise(values))


class Holder:
    """A task that stays in a block until the lock is lost."""

    def __init__(self, lock):
        self.hold = self.stopped = None
        self.task = asyncio.create_task(self._run(lock))

    async def _run(self, lock):
        try:
            async with lock as self.hold:
                try:
                    await forever()
                finally:
                    self.stopped = time.monotonic()
        except aiolocks.LockLost as loss:
            return loss

    @classmethod
    async def of(cls, lock):
        holder = cls(lock)
        await eventually(lambda: holder.hold or (holder.task.done() and holder.task.result()), 10)
        return holder


class Contention:
    """Tasks that take turns on some names throughout a fault, and fail on an overlap or a falling fence."""

    def __init__(self, clients, names=("x",), hold=0.01):
        self._hold = hold
        self.turns = self.losses = 0
        self._inside, self._fences = {}, dict.fromkeys(names, 0)
        self._locks = [client.lock(name) for client in clients for name in names for _ in range(2)]

    async def _contend(self, lock):
        while True:
            try:
                async with lock as hold:
                    assert lock.name not in self._inside, f"two holders of {lock.name}"
                    assert hold.fence > self._fences[lock.name], "a fence fell"
                    self._inside[lock.name], self._fences[lock.name] = hold, hold.fence
                    try:
                        await asyncio.sleep(self._hold)
                    finally:
                        del self._inside[lock.name]
                self.turns += 1
            except aiolocks.LockLost:
                self.losses += 1
            except aiolocks.BackendUnavailable:
                await asyncio.sleep(0.05)

    async def goes_on(self, seconds=15):
        fences = dict(self._fences)
        await eventually(lambda: self._check() or all(self._fences[name] > fences[name] for name in fences), seconds)
        turns = self.turns
        await eventually(lambda: self._check() or self.turns > turns + len(self._locks), seconds)

    def _check(self):
        for task in self._tasks:
            if task.done():
                task.result()

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._contend(lock)) for lock in self._locks]
        await self.goes_on()
        return self

    async def __aexit__(self, kind, *details):
        try:
            if kind is None:
                await self.goes_on()
        finally:
            for task in self._tasks:
                task.cancel()
            for task in self._tasks:
                with contextlib.suppress(asyncio.CancelledError):
                    await task
