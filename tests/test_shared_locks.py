"""Several blocks on one `Lock` object or one ticket: each ends what is its own, wherever it ends."""

import asyncio
import contextlib
import gc
from unittest import mock

import pytest

import aiolocks
from aiolocks.runtime.tasks import TaskBlock

from .helpers import emptied, eventually, is_free, soon


@pytest.fixture(params=["semaphore", "read"])
async def shared(request, connect):
    """One object that admits several holders."""
    client = await connect()
    return client.semaphore("x", 3) if request.param == "semaphore" else client.rwlock("x").read


async def stream(lock):
    async with lock as hold:
        while True:
            yield hold


async def only_these_hold(observer, *holds):
    async def agreed():
        return {entry.fence for entry in (await observer.inspect("x")).holders} == {hold.fence for hold in holds}

    await eventually(agreed)
    for hold in holds:
        hold.check()


@pytest.mark.without("redlock")
@pytest.mark.parametrize("first", [0, 1], ids=["oldest first", "newest first"])
async def test_two_consumers_break_out_of_generators_inside_one_lock(connect, shared, first):
    observer, holds, enough = await connect(), {}, [asyncio.Event(), asyncio.Event()]

    async def consume(number):
        async for holds[number] in stream(shared):
            await enough[number].wait()
            break

    consumers = []
    for number in range(2):
        consumers.append(asyncio.create_task(consume(number)))
        await eventually(lambda: len(holds) == len(consumers))
    enough[first].set()
    await only_these_hold(observer, holds[1 - first])
    enough[1 - first].set()
    await soon(asyncio.gather(*consumers))
    await emptied(observer)


@pytest.mark.without("redlock")
async def test_one_task_closes_the_older_of_its_two_generators(connect):
    client = await connect()
    semaphore = client.semaphore("x", 3)
    older, newer = stream(semaphore), stream(semaphore)
    await anext(older)
    kept = await anext(newer)
    await older.aclose()
    await only_these_hold(client, kept)
    await newer.aclose()
    await emptied(client)


@pytest.mark.without("redlock")
async def test_a_task_inside_its_own_block_closes_anothers_generator(connect, shared):
    observer, generator = await connect(), stream(shared)

    async def start():
        await anext(generator)

    await asyncio.create_task(start())
    async with shared as own:
        await generator.aclose()
        await only_these_hold(observer, own)
    await emptied(observer)


@pytest.mark.without("redlock")
async def test_an_exit_stack_with_two_permits_is_closed_in_another_task(connect):
    client, stack = await connect(), contextlib.AsyncExitStack()
    semaphore = client.semaphore("x", 3)
    outer = await stack.enter_async_context(semaphore)
    stack.push_async_callback(only_these_hold, client, outer)
    await stack.enter_async_context(semaphore)
    await asyncio.create_task(stack.aclose())
    await emptied(client)


@pytest.mark.without("redlock")
async def test_a_task_inside_its_own_block_closes_anothers_exit_stack(connect, shared):
    observer, stack = await connect(), contextlib.AsyncExitStack()

    async def fill():
        for _ in range(2):
            await stack.enter_async_context(shared)

    await asyncio.create_task(fill())
    async with shared as own:
        await stack.aclose()
        await only_these_hold(observer, own)
    await emptied(observer)


@pytest.mark.without("redlock")
@pytest.mark.parametrize("first", [0, 1], ids=["oldest first", "newest first"])
async def test_the_exit_stacks_of_two_tasks_are_closed_in_a_third(connect, shared, first):
    observer, stacks = await connect(), [contextlib.AsyncExitStack(), contextlib.AsyncExitStack()]
    holds = [await asyncio.create_task(stack.enter_async_context(shared)) for stack in stacks]
    await stacks[first].aclose()
    await only_these_hold(observer, holds[1 - first])
    await stacks[1 - first].aclose()
    await emptied(observer)


@pytest.mark.without("permit")
@pytest.mark.parametrize("releases", [1, 2], ids=["once", "twice"])
async def test_release_in_a_reentered_block_leaves_the_outer_block_its_lock(connect, make, releases):
    client, rival = await connect(), await connect()
    async with make(client, "x") as outer:
        async with make(client, "x") as inner:
            answers = [await inner.release() for _ in range(releases)]
            assert await rival.lock("x").try_acquire() is None
            assert answers == [True, False][:releases]
        await only_these_hold(rival, outer)
    assert await is_free(rival)


@pytest.mark.without("redlock")
@pytest.mark.parametrize("outer_kind", ["write", "read"])
async def test_release_in_a_reentered_read_leaves_the_outer_block_its_lock(connect, outer_kind):
    client = await connect()
    async with getattr(client.rwlock("x"), outer_kind) as outer:
        async with client.rwlock("x").read as inner:
            assert await inner.release()
        await only_these_hold(client, outer)
    await emptied(client)


async def test_release_of_one_reentered_name_leaves_lock_all_whole(connect):
    client = await connect()
    async with client.lock_all(["x", "y"]) as outer:
        async with client.lock("x") as inner:
            assert await inner.release()
        assert await client.names() == ["x", "y"]
        outer.check()
    await emptied(client)


async def test_the_outer_block_may_release_after_a_reentered_one_has(connect):
    client, rival = await connect(), await connect()
    async with client.lock("x") as outer:
        async with client.lock("x") as inner:
            assert await inner.release()
        assert await outer.release()
        assert await is_free(rival)


class Wrapper:
    def __init__(self, lock):
        self.lock = lock

    async def __aenter__(self):
        return await self.lock.__aenter__()

    async def __aexit__(self, *details):
        await self.lock.__aexit__(*details)


@pytest.mark.on("memory")
@pytest.mark.parametrize("way", ["push_async_exit", "push_async_callback", "hasattr"])
async def test_a_stray_look_up_of_the_exit_ends_nobody_elses_block(connect, way):
    lock = (await connect()).rwlock("x").read

    async def read(stack):
        assert way != "hasattr" or hasattr(lock, "__aexit__")
        hold = await lock.__aenter__()
        if way == "push_async_exit":
            stack.push_async_exit(lock)
        else:
            stack.push_async_callback(Wrapper(lock).__aexit__ if way == "hasattr" else lock.__aexit__, None, None, None)
        return hold

    async def in_turn(entered, leave):
        async with contextlib.AsyncExitStack() as stack:
            entered.set_result(await read(stack))
            await leave

    loop, readers = asyncio.get_running_loop(), []
    for _ in range(3):
        entered, leave = loop.create_future(), loop.create_future()
        readers.append((asyncio.create_task(in_turn(entered, leave)), await entered, leave))
    while readers:
        task, _, leave = readers.pop(0)
        leave.set_result(None)
        await task
        for _, hold, _ in readers:
            hold.check()
    assert not await lock.is_locked()


@pytest.mark.on("memory")
async def test_a_generator_ends_its_own_block_through_a_wrapper(connect):
    client = await connect()
    lock = client.semaphore("x", 3)

    async def rows():
        async with Wrapper(lock) as hold:
            yield hold.fence

    generators = [rows() for _ in range(3)]
    fences = [await anext(each) for each in generators]
    for index in (1, 0, 0):
        await asyncio.ensure_future(generators.pop(index).aclose())
        del fences[index]
        assert [entry.fence for entry in (await client.inspect("x")).holders] == fences


async def test_a_hold_can_be_mocked():
    async with (hold := mock.create_autospec(aiolocks.Hold, instance=True)):
        pass
    hold.__aexit__.assert_awaited_once()


@pytest.mark.on("memory")
async def test_locking_hand_over_hand_keeps_no_old_blocks(connect):
    client, behind = await connect(), contextlib.AsyncExitStack()
    for number in range(500):
        await (ahead := contextlib.AsyncExitStack()).enter_async_context(client.lock(str(number)))
        await behind.aclose()
        behind = ahead
    gc.collect()
    assert sum(type(each) is TaskBlock for each in gc.get_objects()) < 100
    await behind.aclose()
