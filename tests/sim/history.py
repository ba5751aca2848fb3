"""One seed, one history: a few clients take locks of every kind while faults hit them and the server."""

import asyncio
import contextlib
from collections import Counter
from math import inf

import aiolocks
from aiolocks.tickets import UNLIMITED

from .judge import Body, Judge
from .server import Link, Server
from .world import Process, Violation, World

NAMES = ["a", "b", "c"]


class Member:
    """A process, with its client and its network."""

    def __init__(self, history):
        rng = history.world.rng
        self.process = Process(history.world, rate=rng.uniform(0.99, 1.01))
        self.name = self.process.name
        self.link = Link(history.world, min(history.lease, 4) * rng.choice([0.0001, 0.001, 0.004]))
        self.client = history.server.client(self.link, lease=history.asked_lease)
        self.dead = self.closed = False
        self.tasks = []


class History:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.rng = rng = world.rng
        self.lease = rng.choice([1, 3, 30, 30])
        self.asked_lease = rng.choice([self.lease] * 4 + [1, 60])  # a server may impose its own
        self.server = Server(world, self.lease, reply_delay=rng.choice([0, 0, 0.003]))
        self.judge = Judge(world, self.server, self.lease)
        self.names = NAMES[: rng.randint(1, 3)]
        self.members = [Member(self) for _ in range(rng.randint(2, 3))]
        self.snapshots = [self.server.snapshot()]
        self.span = 3 * self.lease  # in which faults begin

    def run(self):
        kernel_alarm = self.lease > 1 or self.rng.random() < 0.5
        self.world.run(self._main(), Process(self.world), 200 * self.lease + 100, kernel_alarm)
        return self

    async def _main(self):
        world, rng = self.world, self.rng
        await self._on_each(lambda member: member.client.__aenter__())
        for _ in range(rng.randint(0, 5)):
            world.after(rng.uniform(0, self.span), self._inject, rng.choice(self.members), rng.choice(FAULTS))
        world.after(0, self._patrol)
        await self._on_each(self._work)
        await asyncio.sleep(max([0, *(end - world.now for _, _, end in self.judge.faults if end < inf)]))
        await asyncio.sleep(self.lease / 2 + 2)
        for name in self.names:
            for row in self.server.live(name):
                member = next(each for each in self.members if each.link is row.backend.network)
                if not (
                    row.restored or member.dead or member.closed or self.judge.troubles(member, self.lease / 2 + 2)
                ):
                    world.fail("nothing is stranded", f"{member.name} is idle, with a ticket on {name}")

    async def _on_each(self, work):
        tasks = {member: member.process.create_task(work(member)) for member in self.members}
        while not all(task.done() or member.dead for member, task in tasks.items()):
            await asyncio.sleep(self.lease / 10)
        for task in tasks.values():
            if task.done():
                task.result()

    def _patrol(self):
        self.judge.patrol(self.members)
        self.snapshots = [*self.snapshots[-5:], self.server.snapshot()]
        self.world.after(max(1, self.lease / 12), self._patrol)

    # The work

    async def _work(self, member):
        await asyncio.gather(*(self._turns(member) for _ in range(self.rng.randint(1, 3))))

    async def _turns(self, member):
        rng, end = self.rng, self.world.now + self.span
        for _ in range(8):
            if member.closed or self.world.now > end:
                return
            patience = rng.choice([None] * 5 + [rng.uniform(0, 4 * member.link.latency), rng.uniform(0, self.lease)])
            with contextlib.suppress(TimeoutError, KeyError, aiolocks.ClientClosed):
                async with asyncio.timeout(patience):
                    await self._turn(member)
            await asyncio.sleep(rng.choice([0, 0, rng.uniform(0, self.lease / 2)]))

    def _choose(self, client, **options):
        name, kind = self.rng.choice(self.names), self.rng.choice(["mutex", "mutex", "mutex", "read", "all", 2, 3])
        if kind == "mutex":
            return client.lock(name, **options), 1
        if kind == "all":
            return client.lock_all(self.names[:2], **options), 1
        if kind == "read":
            return client.rwlock(name, **options).read, UNLIMITED
        return client.semaphore(name, kind, **options), kind

    async def _turn(self, member):
        rng, judge, lease, body = self.rng, self.judge, self.lease, None
        timeout = rng.choice([None, None, None, None, 0, rng.uniform(0, lease)])
        max_hold = rng.uniform(0.01, 1) * lease if rng.random() < 0.1 else None
        interruptible = rng.random() < 0.85
        lock, limit = self._choose(member.client, timeout=timeout, max_hold=max_hold, cancel_on_loss=interruptible)
        began = self.world.now
        try:
            async with lock as hold:
                body = Body(member, hold, limit, interruptible, member.process.clock() + (max_hold or inf))
                await self._body(body)
            judge.ended(body, lost=False)
        except aiolocks.LockLost:
            judge.ended(body, lost=True)
        except (aiolocks.LockTimeout, aiolocks.BackendUnavailable) as error:
            waited = self.world.now - began
            troubles = judge.troubles(member, waited + lease + 5)
            if isinstance(error, aiolocks.BackendUnavailable) and (
                not troubles or (timeout is None and len(troubles) == 1 and troubles[0] < lease / 3)
            ):
                self.world.fail("blips are invisible", f"{member.name} heard {error}")
            prompt = member.process.stopped_until < began and self.server.down_until + 2 < began
            if timeout and prompt and waited > 1.02 * timeout + 1.5 + 8 * lease / 100:
                self.world.fail("timeouts are kept", f"{member.name} waited {waited:.3f} s for {timeout:.3f}")

    async def _body(self, body):
        rng, lease = self.rng, self.lease
        self.judge.enter(body)
        try:
            for _ in range(rng.choice([0, 1, 1, 1, 3, 12])):
                await asyncio.sleep(rng.choice([0, 0.001, lease / 4]))
                self.judge.work(body)
                if not body.interruptible:
                    body.hold.check()
            if rng.random() < 0.1:
                raise KeyError
        except asyncio.CancelledError:
            body.cancelled = True
            if body.hold.lost:
                await asyncio.sleep(lease / 30)  # clean-up takes time
            raise
        finally:
            if not self.world.over:
                self.judge.leave(body)

    # The faults. Each returns how long it lasts.

    def _inject(self, member, fault):
        of_server = fault in (restart, forget, flush, restore, promote, stall)
        if not member.dead and member.process.stopped_until < self.world.now:
            seconds = self.lease * self.rng.choice([self.rng.uniform(0, 0.3), self.rng.uniform(0.3, 1.6)])
            seconds = fault(self, member, seconds)
            self.judge.faults.append((None if of_server else member, self.world.now, self.world.now + seconds))
            self.world.note("server" if of_server else member.name, fault.__name__, seconds)


def go_dark(history, member, seconds):
    ways = history.rng.choice([("out", "back"), ("out",), ("back",)])
    member.link.go_dark(seconds, ways, deliver=history.rng.random() < 0.6)
    return seconds


def reset(history, member, seconds):
    member.link.reset()
    return 0


def trap(history, member, seconds):
    member.link.trap = history.rng.choice(["reply", "request"])
    return 0


def pause(history, member, seconds):
    member.process.stop_for(seconds)
    return seconds


def suspend(history, member, seconds):
    member.process.stop_for(seconds, suspended=True)
    return seconds


def lag(history, member, seconds):
    member.process.lag = min(history.lease, 10) / 100
    history.world.after(seconds, setattr, member.process, "lag", 0.0)
    return seconds


def kill(history, member, seconds):
    member.dead = True
    member.process.stop_for(inf)
    return 0


def close(history, member, seconds):
    member.closed = member.closed or history.world.now
    member.process.create_task(member.client.aclose())
    return 0


def force(history, member, seconds):
    async def force():
        with contextlib.suppress(aiolocks.LockError):
            history.judge.forced[name] = inf
            await member.client.force_release(name, at_once=history.rng.random() < 0.3)
        history.judge.forced[name] = history.world.now

    name = history.rng.choice(history.names)
    member.process.create_task(force())
    return 0


def restart(history, member, seconds):
    history.server.restart(seconds)
    return seconds


def flush(history, member, seconds):
    history.server.flush()
    return 0


def forget(history, member, seconds):
    history.server.forget()
    return restart(history, member, seconds)


def restore(history, member, seconds, known=True):
    history.server.forget(history.snapshots.pop(history.rng.randrange(len(history.snapshots))))
    history.snapshots = [history.server.snapshot()]
    history.server.restart(seconds, restored=known)
    return seconds


def promote(history, member, seconds):
    history.judge.promotions.append(history.world.now)
    return restore(history, member, seconds, known=False)


def stall(history, member, seconds):
    history.server.busy_until = max(history.server.busy_until, history.world.now + seconds)
    return seconds


FAULTS = [go_dark, go_dark, reset, trap, trap, pause, suspend, lag, kill, close, force, restart, stall]
FAULTS += [flush, forget, restore, promote]


def verdict_on(seed):
    history, verdict = History(seed), None
    try:
        history.run()
    except Violation as violation:
        verdict = f"seed {seed}: {violation}"
    figures = {"holds": history.judge.holds, "losses": history.judge.losses, "faults": len(history.judge.faults)}
    return Counter(histories=1, violations=bool(verdict), **figures), verdict, history.world.history


def summary(seed):
    return verdict_on(seed)[:2]
