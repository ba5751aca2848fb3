"""Scripted histories at the default lease, which would take minutes of real time."""

import asyncio
import contextlib
import logging

import pytest

import aiolocks
from aiolocks import clock
from aiolocks.backends.watchdog import Watchdog
from aiolocks.core.machine import Machine
from aiolocks.runtime import blocks

from ..helpers import forever
from ..lab.worker import KINDS
from .server import Link, Server
from .world import Process, Violation, World

every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


class Stage:
    """A server, and the process in which the scenario runs."""

    def __init__(self, **server):
        self.world = World(0)
        self.server, self.process = Server(self.world, **server), Process(self.world)
        self.link = Link(self.world)

    def ours(self, **options):
        """A client on the link that the scenario disturbs."""
        return self.server.client(self.link, **options)

    def theirs(self, **options):
        return self.server.client(Link(self.world), **options)

    def elsewhere(self, work):
        return Process(self.world).create_task(work)

    def play(self, scenario, **options):
        self.world.run(scenario(), self.process, 10_000, **options)


async def stay(lock, times):
    """Holds the lock until it is lost, and notes when the body began and ended."""
    with contextlib.suppress(aiolocks.LockLost):
        async with lock:
            times.append(asyncio.get_running_loop().world.now)
            try:
                await forever()
            finally:
                times.append(asyncio.get_running_loop().world.now)


@every_kind
def test_a_hold_outlives_many_leases_and_a_killed_holder_is_replaced(make):
    async def scenario():
        holder = stage.elsewhere(stay(make(stage.ours(), "x"), times := []))
        await asyncio.sleep(1)
        waiter = asyncio.create_task(make(stage.theirs(), "x").acquire())
        await asyncio.sleep(600)
        assert len(times) == 1 and not waiter.done()
        holder.get_loop().stop_for(1e9)
        async with asyncio.timeout(30.1):
            assert await (await waiter).release()

    (stage := Stage()).play(scenario)


def test_a_lookout_that_gives_up_is_relieved():
    async def scenario():
        hold, lock = await stage.theirs().lock("x", min_hold=3).acquire(), stage.ours().lock("x")
        first, second = asyncio.create_task(lock.acquire()), asyncio.create_task(lock.acquire())
        await asyncio.sleep(1)
        await hold.release()
        await asyncio.sleep(1)
        first.cancel()
        await asyncio.sleep(1.1)
        assert second.done() and await second.result().release()

    (stage := Stage()).play(scenario)


@every_kind
@pytest.mark.parametrize("deliver", [True, False])
@pytest.mark.parametrize("start", [0.1, 5, 9.9, 10.0005])
def test_a_blip_of_almost_a_third_of_the_lease_disturbs_nobody(make, deliver, start):
    async def scenario():
        client = stage.ours()
        hold = await make(client, "x").acquire()
        waiter = asyncio.create_task(make(client, "x").acquire())
        await asyncio.sleep(start)
        stage.link.go_dark(9.99, deliver=deliver)
        await asyncio.sleep(90)
        assert not waiter.done() and await hold.release() and await (await waiter).release()

    (stage := Stage()).play(scenario)


@every_kind
def test_a_holder_in_the_dark_is_stopped_a_sixth_of_a_lease_before_its_rival_enters(make):
    async def scenario():
        holder = asyncio.create_task(stay(make(stage.ours(), "x"), times := []))
        await asyncio.sleep(11)
        stage.link.go_dark(100)
        async with make(stage.theirs(), "x"):
            assert holder.done() and times[1] == pytest.approx(35, abs=0.01)
            assert stage.world.now == pytest.approx(40, abs=0.01)

    (stage := Stage()).play(scenario)


@pytest.mark.parametrize("kernel_alarm", [True, False])
def test_a_holder_is_stopped_as_its_machine_wakes(kernel_alarm):
    async def scenario():
        holder = stage.elsewhere(stay(stage.ours().lock("x"), times := []))
        await asyncio.sleep(1)
        stage.link.go_dark(1000)
        holder.get_loop().stop_for(100, suspended=True)
        await asyncio.sleep(100.3)
        assert len(times) == 2

    (stage := Stage()).play(scenario, kernel_alarm=kernel_alarm)


def test_a_round_of_renewal_that_passes_an_unanswered_placing_is_made_up(monkeypatch):
    async def scenario():
        client = stage.ours()
        await client.lock("sets the rounds at 10, 20 and 30 s").acquire()
        await asyncio.sleep(4)
        stage.link.go_dark(17, ways=("back",))
        hold = await client.lock("x").acquire()
        assert stage.world.now == pytest.approx(21, abs=0.1)
        await asyncio.sleep(60)
        assert await hold.release()

    monkeypatch.setattr(Watchdog, "silence", lambda self: 0)  # as on a slow server that answers other requests
    (stage := Stage()).play(scenario)


def test_a_confirmation_that_is_read_too_late_revives_nothing():
    async def scenario():
        hold = await stage.ours().lock("x").acquire()
        stage.link.latency = 0.1
        await asyncio.sleep(10.05)  # the renewal is on its way
        stage.process.stop_for(16)
        await asyncio.sleep(20)
        assert not await hold.release()

    (stage := Stage()).play(scenario)


def test_a_body_that_blocks_its_loop_past_its_time_never_succeeds():
    async def scenario():
        with pytest.raises(aiolocks.LockLost, match="not renewed"):
            async with stage.ours().lock("x"):
                stage.process.offset += 26

    (stage := Stage()).play(scenario)


def test_a_waiter_hears_of_an_outage_after_a_lease_but_not_of_its_own_pause():
    async def scenario():
        async with stage.theirs(lease=3600).lock("x"):
            waiter = stage.elsewhere(stage.ours().lock("x").acquire())
            await asyncio.sleep(1)
            waiter.get_loop().stop_for(100)
            await asyncio.sleep(200)
            assert not waiter.done()
            stage.link.go_dark(1000)
            await asyncio.sleep(19.9)
            assert not waiter.done()
            await asyncio.sleep(10.2)
            assert isinstance(waiter.exception(), aiolocks.BackendUnavailable)

    (stage := Stage()).play(scenario)


@pytest.mark.parametrize("lag,most", [(0, 1.01), (0.12, 1.7), (0.4, 4.5)])
def test_a_timeout_is_kept_in_an_outage_on_a_lagging_loop(lag, most):
    async def scenario():
        client = await stage.ours().__aenter__()
        stage.link.go_dark(1000)
        stage.process.lag, began = lag, clock.now()
        with pytest.raises(aiolocks.BackendUnavailable):
            await client.lock("x").acquire(timeout=0.5)
        assert 0.5 <= clock.now() - began < most

    (stage := Stage()).play(scenario)


def test_a_loop_blocked_at_first_use_does_not_blame_the_server():
    async def scenario():
        client = stage.ours()
        taking, asking = asyncio.create_task(client.lock("x").try_acquire()), asyncio.create_task(client.names("y"))
        await asyncio.sleep(0.0001)
        stage.process.stop_for(60)
        assert await (await taking).release() and await asking == []

    (stage := Stage()).play(scenario)


@pytest.mark.parametrize("lease", [1, 40])
def test_max_hold_is_on_time_whatever_lease_the_server_imposes(lease):
    async def scenario():
        await stay(stage.ours(lease=4).lock("x", max_hold=0.5), times := [])
        assert times[1] - times[0] == pytest.approx(0.5, abs=0.001)

    (stage := Stage(lease=lease)).play(scenario)


def test_more_holds_than_the_server_can_renew_just_wait():
    async def scenario():
        async def take(name):
            async with client.lock(name):
                await asyncio.sleep(8)

        client, stage.link.latency = stage.ours(lease=8), 0.005
        async with client.lock("x"):
            await asyncio.gather(*(take(str(number)) for number in range(9000)))

    (stage := Stage(step_time=0.001)).play(scenario)


def test_cancellations_do_not_swamp_a_server_whose_commits_are_slow():
    async def give_up(lock, seconds):
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds), lock:
                    await forever()

    async def scenario():
        client = stage.ours(lease=2)
        async with client.lock("x"):
            tasks = [asyncio.create_task(give_up(client.lock(str(each)), 0.03 + each / 300)) for each in range(12)]
            await asyncio.sleep(5)
            for task in tasks:
                task.cancel()

    (stage := Stage(batch_time=0.02)).play(scenario)


def test_a_timeout_behind_a_backlog_does_not_blame_the_server():
    async def scenario():
        client = await stage.ours().__aenter__()
        crowd = asyncio.gather(*(client.lock(str(number)).try_acquire() for number in range(6000)))
        await asyncio.sleep(0)
        with pytest.raises(aiolocks.LockTimeout, match="other requests"):
            await client.lock("x").acquire(timeout=1)
        assert all(await asyncio.gather(*(hold.release() for hold in await crowd)))

    (stage := Stage(step_time=0.001)).play(scenario)


@pytest.mark.parametrize("others", [0, 5])
def test_a_block_that_raises_keeps_nobody_waiting_though_its_loop_stops(others):
    async def fail():
        client = stage.ours()
        with contextlib.suppress(KeyError):
            async with client.lock("x"):
                for number in range(others):  # each has a request under way
                    busy.append(asyncio.create_task(stay(client.lock(str(number)), [])))
                    await asyncio.sleep(0.00001)
                raise KeyError
        asyncio.get_running_loop().stop_for(1e9)

    async def scenario():
        stage.elsewhere(fail())
        await asyncio.sleep(0.1)
        assert not await stage.theirs().lock("x").is_locked()

    busy = []
    (stage := Stage()).play(scenario)


def test_an_heir_is_told_of_an_eviction_that_met_its_predecessor():
    async def turn(client, seconds, blocks=0):
        async with client.lock("x"):
            asyncio.get_running_loop().stop_for(blocks)
            await asyncio.sleep(seconds)

    async def three():
        client = stage.ours()
        turns = turn(client, 1), turn(client, 0, blocks=5), turn(client, 0)
        return [type(each) for each in await asyncio.gather(*turns, return_exceptions=True)]

    async def scenario():
        outcomes = stage.elsewhere(three())
        await asyncio.sleep(2)
        assert await stage.theirs().force_release("x") == 1
        await asyncio.sleep(10)
        assert outcomes.result() == [type(None), aiolocks.LockLost, type(None)]

    (stage := Stage()).play(scenario)


def test_a_waiter_that_was_paused_enters_only_on_a_fresh_confirmation():
    async def take():
        async with stage.ours().lock("x"):
            stage.link.go_dark(9)
            await asyncio.sleep(10)

    async def scenario():
        hold = await stage.theirs().lock("x").acquire()
        waiter = stage.elsewhere(take())
        await asyncio.sleep(1)
        waiter.get_loop().stop_for(22)
        await hold.release()
        await asyncio.sleep(40)
        assert waiter.result() is None

    (stage := Stage()).play(scenario)


def test_an_heir_is_spared_a_revocation_that_meant_its_predecessor():
    async def turn(client, fences):
        async with client.lock("x") as hold:
            fences.append(hold.fence)
            await asyncio.sleep(1.002)

    async def scenario():
        client, operator, fences = stage.ours(), stage.theirs(), []
        await operator.names()
        turns = [asyncio.create_task(turn(client, fences)) for _ in range(2)]
        while not fences:
            await asyncio.sleep(0.0001)
        await asyncio.sleep(1.0005)  # so that the revocation and the hand-over cross
        assert await operator.force_release("x", fence=fences[0]) == 1
        assert (await asyncio.gather(*turns, return_exceptions=True))[1] is None

    (stage := Stage()).play(scenario)


def test_a_slow_handshake_does_not_slow_the_way_out_of_a_later_blip():
    async def scenario():
        stage.server.busy_until = 0.9
        async with (client := stage.ours(lease=1)).lock("x"):
            for _ in range(3):
                await client.names()
            await asyncio.sleep(2)
            stage.link.go_dark(0.1, deliver=False)
            await asyncio.sleep(2)

    (stage := Stage()).play(scenario)


def test_a_child_task_queues_and_one_warning_names_both(monkeypatch):
    async def take(start=None):
        await (start.wait() if start else asyncio.sleep(0))
        async with client.lock("x"):
            pass

    async def scenario():
        asyncio.current_task().set_name("parent")
        tasks = [asyncio.create_task(take(stranger := asyncio.Event()), name="stranger")]
        async with client.lock("x"):
            stranger.set()
            async with client.lock("y"):
                tasks += [asyncio.create_task(take(), name="child") for _ in range(2)]
            await asyncio.sleep(4.9)
            assert not warnings
            await asyncio.sleep(60)
        await asyncio.gather(*tasks)

    warnings, client = [], (stage := Stage()).ours()
    monkeypatch.setattr(blocks, "log", lambda level, message, *values: warnings.append((level, message % values)))
    stage.play(scenario)
    [(level, warning)] = warnings
    assert level == logging.WARNING and "'child'" in warning and "'parent'" in warning and "'x'" in warning


def test_an_error_in_the_log_fails_a_history(monkeypatch):
    monkeypatch.setattr(Machine, "answered", lambda *details: {}["planted"])
    stage = Stage()
    with pytest.raises(Violation, match="no errors.*planted"):
        stage.play(stage.ours().lock("x").acquire)
