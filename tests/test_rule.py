"""Seeded sequences of place, withdraw and expire, compared step by step with the grant rule."""

import asyncio
import math
import random

import pytest

from .helpers import eventually


def granted(limits):
    """The rule, word for word."""
    return [all(ahead < limit for limit in limits[: ahead + 1]) for ahead in range(len(limits))]


class Model:
    def __init__(self, observer):
        self.observer = observer
        self.queue = []  # (client, limit, task)

    async def place(self, client, limit):
        lock = client.rwlock("x").read if limit == math.inf else client.semaphore("x", limit)
        self.queue.append((client, limit, asyncio.create_task(lock.acquire())))
        await self.agrees()

    async def withdraw(self, ticket):
        self.queue.remove(ticket)
        if not ticket[2].cancel():
            await ticket[2].result().release()

    async def agrees(self, seconds=3):
        limits = [limit for _, limit, _ in self.queue]

        async def matches():
            expected = granted(limits)
            done = [task.done() for _, _, task in self.queue]
            assert all(due or not entered for due, entered in zip(expected, done, strict=True)), "granted too early"
            stored = await self.observer.inspect("x")
            return done == expected and [each.limit or math.inf for each in stored.holders + stored.waiters] == limits

        await eventually(matches, seconds)

    async def wander(self, rng, clients, steps):
        for _ in range(steps):
            if self.queue and rng.random() < len(self.queue) / 12:
                await self.withdraw(rng.choice(self.queue))
                await self.agrees()
            else:
                await self.place(rng.choice(clients), rng.choice([1, 2, 2, 3, 3, 5, math.inf, math.inf, math.inf]))

    async def clear(self):
        while self.queue:
            await self.withdraw(self.queue[-1])


@pytest.mark.without("redlock")
@pytest.mark.parametrize("seed", range(3))
async def test_placing_and_withdrawing(connect, seed):
    model = Model(await connect())
    await model.wander(random.Random(seed), [await connect() for _ in range(seed + 1)], 100)
    await model.clear()


@pytest.mark.without("redlock")
@pytest.mark.parametrize("seed", range(2))
async def test_expiring(connect, seed):
    rng, model, survivor = random.Random(seed), Model(await connect()), await connect()
    for _ in range(2):
        mortal = await connect(lease=1)
        await model.wander(rng, [survivor, mortal], 20)
        # Its process dies, as far as the server can tell.
        for session in list(mortal._sessions.by_loop.values()):
            session.backend.send = lambda batch: None
            if hasattr(session.backend, "link"):
                session.backend.link.hang_up()
                session.backend.link.disown()
        doomed = [ticket for ticket in model.queue if ticket[0] is mortal]
        for ticket in reversed(doomed):
            await model.withdraw(ticket)
        await model.agrees(1 + 1 + 0.25)
    await model.clear()
