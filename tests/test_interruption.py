"""A loss reaches whoever is really inside, as `LockLost`, and never stands in for a cancellation."""

import asyncio
import contextlib
import threading
import time

import pytest

import aiolocks

from .helpers import emptied, eventually, forever, queued, soon


async def handle_a_task_groups_failure():
    async def fail():
        raise ValueError

    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())


async def wait_after_a_handled_failure(hold):
    await handle_a_task_groups_failure()
    await forever()


async def check_when_stopped(hold):
    try:
        await forever()
    finally:
        hold.check()


async def check_in_a_child(hold):
    async with asyncio.TaskGroup() as group:
        group.create_task(check_when_stopped(hold))


async def check_in_a_grandchild(hold):
    async with asyncio.TaskGroup() as group:
        group.create_task(check_in_a_child(hold))


async def lead_twice(client, first_term):
    """A task that leads until a loss, stands again, and returns whether its fence rose."""
    fences = []

    async def work(hold):
        fences.append(hold.fence)
        if len(fences) == 1:
            await first_term(hold)
        return fences[0] < fences[-1]

    leader = asyncio.create_task(client.run_as_leader("x", work))
    await eventually(lambda: fences)
    return leader


@pytest.mark.parametrize("first_term", [wait_after_a_handled_failure, check_in_a_child, check_in_a_grandchild])
async def test_a_leader_that_uses_task_groups_stands_again(connect, first_term):
    client, operator = await connect(lease=2), await connect()
    leader = await lead_twice(client, first_term)
    assert await soon(operator.force_release("x")) == 1
    await soon(asyncio.wait([leader]))
    assert not leader.cancelled() and leader.result()


@pytest.mark.on("memory")
@pytest.mark.parametrize("lost", [False, True])
async def test_a_task_group_that_is_cancelled_ends_a_block_in_its_body_quietly(connect, lost):
    client = await connect()
    async with asyncio.TaskGroup() as group, client.lock("x", max_hold=0.05 if lost else None) as hold:
        time.sleep(0.06)
        assert hold.lost == lost
        group.cancel()
        await forever()
    assert not asyncio.current_task().cancelling()
    await emptied(client)


async def test_a_leader_stands_again_when_a_childs_check_is_first_to_see_the_loss(connect):
    async def overrun(hold):
        time.sleep(1)
        hold.check()

    async def first_term(hold):
        async with asyncio.TaskGroup() as group:
            group.create_task(overrun(hold))

    assert await soon(await lead_twice(await connect(lease=1), first_term))


@pytest.mark.on("memory")
async def test_a_leaders_own_error_beside_a_loss_is_raised(connect):
    async def fail_when_stopped():
        try:
            await forever()
        finally:
            raise ValueError("mine")

    async def first_term(hold):
        async with asyncio.TaskGroup() as group:
            group.create_task(check_when_stopped(hold))
            group.create_task(fail_when_stopped())

    client = await connect(lease=2)
    leader = await lead_twice(client, first_term)
    await soon(client.force_release("x"))
    with pytest.raises(ExceptionGroup) as caught:
        await soon(leader)
    assert caught.group_contains(ValueError, match="mine")


async def test_a_block_that_handled_a_task_groups_failure_gets_lock_lost(connect, make):
    client = await connect()

    async def run():
        async with make(client, "x", max_hold=0.1) as hold:
            await wait_after_a_handled_failure(hold)

    await soon(asyncio.wait([task := asyncio.create_task(run())]))
    assert not task.cancelled() and isinstance(task.exception(), aiolocks.LockLost)
    await emptied(client)


@pytest.mark.on("memory", "redis")
@pytest.mark.parametrize("handled", [False, True], ids=["plain", "after a handled failure"])
@pytest.mark.parametrize("when", ["before", "in the same turn", "as it is told", "after"])
async def test_a_cancellation_that_coincides_with_a_loss_is_not_swallowed(connect, when, handled):
    client, holds, stopping = await connect(), [], asyncio.Event()

    async def run():
        async with client.lock("x", max_hold=0.2) as hold:
            if handled:
                await handle_a_task_groups_failure()
            holds.append(hold)
            try:
                await forever()
            finally:
                stopping.set()
                if when in ("before", "after"):
                    await forever()  # a clean-up that the second of the two cuts short

    task = asyncio.create_task(run())
    [hold] = await eventually(lambda: holds)
    if when == "in the same turn":
        time.sleep(0.2)
    elif when != "before":
        await soon(stopping.wait() if when == "after" else hold.wait_lost())
    accepted = task.cancel()
    await soon(asyncio.wait([task]))
    assert hold.lost
    # The block may have ended before `wait_lost` returned, and then there was nothing to cancel.
    assert task.cancelled() if accepted else when == "as it is told" and isinstance(task.exception(), aiolocks.LockLost)
    await emptied(client)


@pytest.mark.on("memory")
async def test_a_leader_that_is_cancelled_as_it_loses_does_not_stand_again(connect):
    stopping = asyncio.Event()

    async def first_term(hold):
        try:
            await wait_after_a_handled_failure(hold)
        finally:
            stopping.set()
            await forever()

    client = await connect(lease=2)
    leader = await lead_twice(client, first_term)
    forcing = asyncio.create_task(client.force_release("x"))
    await soon(stopping.wait())
    leader.cancel()
    await soon(asyncio.wait([leader, forcing]))
    assert leader.cancelled()
    await emptied(client)


async def test_force_release_just_after_a_local_hand_over_tells_an_heir_that_blocks_its_loop(
    connect, site, namespace, make
):
    client = await connect(lease=3)
    connected, entered, forced = threading.Event(), threading.Event(), threading.Event()

    async def operate():
        async with aiolocks.connect(site.url, namespace=namespace) as operator:
            connected.set()
            assert await asyncio.to_thread(entered.wait, 10)
            count = await operator.force_release("x")
            forced.set()
            return count

    async def inherit():
        async with make(client, "x"):
            entered.set()
            forced.wait(0.5)  # too short for the lease to run out
            await forever()

    operator = asyncio.create_task(asyncio.to_thread(asyncio.run, operate()))
    await eventually(connected.is_set)
    predecessor = await make(client, "x").acquire()
    heir = asyncio.create_task(inherit())
    await queued(client, 1)
    await predecessor.release()
    with pytest.raises(aiolocks.LockLost):
        await soon(heir)
    assert await soon(operator) == 1
    await emptied(client)
