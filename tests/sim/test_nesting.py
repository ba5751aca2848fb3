"""Random programs that nest locks of every kind in any order, with permits, `min_hold`, blips and deaths."""

import asyncio
import contextlib
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from math import inf
from unittest import mock

import pytest

import aiolocks
from aiolocks.core import cycles
from aiolocks.core.machine import Machine
from aiolocks.core.states import HELD, LiveTicket
from aiolocks.runtime import deadlocks
from aiolocks.tickets import UNLIMITED

from .server import Link, Server
from .test_planted import plant
from .test_scenarios import Stage
from .world import Process, Violation, World

LEASE, NAMES = 10, "abc"
ENOUGH = 200  # seconds, by when every wait that can end has


class Programs:
    """If `spare`, a waiter is only marked in place of getting `Deadlock`, and so its wait must never end."""

    def __init__(self, seed, spare):
        self.world, self.spare = World(seed), spare
        self.rng, self.server = self.world.rng, Server(self.world)
        self.inside = {name: [] for name in NAMES}  # [limit, permits, until]
        self.marked, self.figures, self.mortal = {}, Counter(), self.rng.random() < 0.3

    def run(self):
        refuse = Machine.refuse

        def mark(machine, ticket, refusal, now):
            if not (self.spare and isinstance(refusal, aiolocks.Deadlock)):
                return refuse(machine, ticket, refusal, now)
            self.marked.setdefault(ticket, (self.world.now, str(refusal)))

        wall = mock.Mock(time=lambda: self.world.now)
        with mock.patch.object(Machine, "refuse", mark), mock.patch.object(deadlocks, "time", wall):
            self.world.run(self.main(), Process(self.world), 2 * ENOUGH)
        return self.figures

    async def main(self):
        rng, tasks = self.rng, {}
        for number in range(rng.randint(1, 3)):
            process, link = Process(self.world), Link(self.world, rng.choice([0.0005, 0.02]))
            client = self.server.client(link, lease=LEASE, label=f"client{number}")
            tasks[process] = [process.create_task(self.owner(client)) for _ in range(rng.randint(1, 3))]
            self.world.after(rng.uniform(0, 20), link.go_dark, rng.choice([0, LEASE / 4]))
        if self.mortal:
            await asyncio.sleep(rng.uniform(1, 6))
            process.stop_for(inf)
            del tasks[process]
            self.died, self.dead = self.world.now, f"client{number}"
            self.inside = None  # its bodies never leave
        while self.world.now < ENOUGH and not all(task.done() for each in tasks.values() for task in each):
            await asyncio.sleep(1)
        for task in (task for each in tasks.values() for task in each):
            if task.done():
                task.result()
            elif not self.marked:
                self.world.fail("deadlocks end", "an owner still waits")
        for ticket, (when, words) in self.marked.items():
            if ticket.state >= HELD and not (self.mortal and self.ended_by_death(when, words)):
                self.world.fail("never falsely", f"the wait for {ticket.name} ended by itself")
        self.figures["marked"] = len(self.marked)

    def ended_by_death(self, when, words):
        """A death may end a true cycle. And a waiter that holds nothing passes for alive until its ticket expires."""
        return when < self.died + (LEASE + 1 if f"behind {self.dead!r}" in words else 4)

    async def owner(self, client):
        for _ in range(2):
            await asyncio.sleep(self.rng.uniform(0, 2))
            try:
                await self.nest(client, self.rng.sample(NAMES, self.rng.randint(1, 3)))
            except (aiolocks.Deadlock, aiolocks.LockTimeout, aiolocks.LockLost, aiolocks.BackendUnavailable) as error:
                self.figures[type(error).__name__] += 1

    async def nest(self, client, names):
        rng, name = self.rng, names[0]
        limit, permits = rng.choice([(1, 1), (1, 1), (UNLIMITED, 1), (3, 1), (3, 2), (3, 3)])
        rare = {"timeout": rng.uniform(0, 9), "min_hold": rng.uniform(0, 14), "max_hold": rng.uniform(14, 20)}
        options = {key: value for key, value in rare.items() if rng.random() < 0.1}
        reader = client.rwlock(name, **options).read
        async with reader if limit == UNLIMITED else client.semaphore(name, limit, permits=permits, **options):
            with self.counted(name, limit, permits, options.get("min_hold", 0)):
                await asyncio.sleep(rng.choice([0, 0.5, 0.5, 4]))
                if names[1:]:
                    await self.nest(client, names[1:])

    @contextlib.contextmanager
    def counted(self, name, limit, permits, min_hold):
        now, mine = self.world.now, [limit, permits, inf]
        if self.inside is not None:
            inside = self.inside[name] = [mine, *(each for each in self.inside[name] if each[2] > now)]
            if sum(each[1] for each in inside) > min(each[0] for each in inside):
                self.world.fail("exclusion", f"{name} has {inside}")
        try:
            yield
        finally:
            mine[2] = max(self.world.now, now + min_hold)


def both_ways(seed):
    try:
        return Programs(seed, spare=False).run() + Programs(seed, spare=True).run()
    except Violation as violation:
        violation.add_note(f"seed {seed}")
        raise


def play(seeds, each=map):
    return sum(each(both_ways, seeds), Counter())


@pytest.mark.heavy
def test_every_deadlock_ends_and_no_other_wait_does():
    figures = play([*range(40), 2692])  # the last has a cycle through a dead waiter
    assert figures["Deadlock"] > 10 and figures["marked"] > 5


def test_a_slow_server_is_no_stall():
    """Or a `lock_all` would write on every name that it has, each time that it waits for an answer."""

    async def scenario():
        async with stage.ours().lock_all(map(str, range(1500))) as hold:
            assert not any(ticket.details.note for ticket in hold._tickets)

    (stage := Stage(reply_delay=1.1)).play(scenario)


BUGS = {
    "timed waits count": (cycles.Graph._waiting, "self._overlook or not note.timed", "True", "never falsely"),
    "any waiter ahead counts": (cycles.Graph._strike_off, "note.patient or self._overlook", "True", "never falsely"),
    "no waiter ahead counts": (cycles.Graph._strike_off, "note.patient or self._overlook", "False", "deadlocks end"),
    "a heavier heir is handed the lock": (LiveTicket.fits_for, "self.details.permits <=", "0 <=", "exclusion"),
    "a holder that stays hands over": (Machine.withdraw, "    heir = None\n", "    pass\n", "exclusion"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, promise = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(Violation, match=promise):
        play([0, 6, 9, 78, *range(1000)])  # first the seeds that have caught them


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        print(dict(play(range(*map(int, sys.argv[1:])), pool.map)))
