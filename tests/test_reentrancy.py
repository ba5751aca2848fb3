"""The rules for a task that asks for a name that it is already in a block on."""

import asyncio
import contextlib

import pytest

import aiolocks

from .helpers import forever, soon

LOCKS = {
    "mutex": lambda client: client.lock("x"),
    "write": lambda client: client.rwlock("x").write,
    "read": lambda client: client.rwlock("x").read,
    "permit": lambda client: client.semaphore("x", 2),
    "all": lambda client: client.lock_all(["x"]),
}
RULES = {
    "mutex": {"mutex": "again", "write": "again", "read": "again", "all": "again", "permit": "deadlock"},
    "write": {"mutex": "again", "write": "again", "read": "again", "all": "again", "permit": "deadlock"},
    "read": {"mutex": "deadlock", "write": "deadlock", "read": "again", "all": "deadlock", "permit": "another"},
    "permit": {"mutex": "deadlock", "write": "deadlock", "read": "again", "all": "deadlock", "permit": "another"},
}


@pytest.mark.without("redlock")
async def test_every_kind_inside_every_kind(connect):
    client = await connect()

    async def outcome(outer, inner):
        async with LOCKS[outer](client) as first:
            try:
                async with LOCKS[inner](client) as second:
                    return "again" if second is first else "another"
            except aiolocks.Deadlock as error:
                assert error.name == "x"
                return "deadlock"

    assert {outer: {inner: await soon(outcome(outer, inner)) for inner in LOCKS} for outer in RULES} == RULES


async def test_re_entry_makes_no_round_trip(connect, relay):
    client = await connect(relay)
    async with client.lock("x") as outer:
        relay.go_dark()
        async with asyncio.timeout(0), client.lock("x") as inner:
            assert inner is outer
        relay.restore()


@pytest.mark.without("permit")
async def test_the_ticket_stays_until_its_last_block_ends_in_any_order(connect, make):
    client = await connect()
    first, second = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
    await first.enter_async_context(make(client, "x"))
    await second.enter_async_context(make(client, "x", max_hold=0.001))
    await first.aclose()
    await asyncio.sleep(0.01)
    assert await client.lock("x").is_locked()
    await second.aclose()
    assert not await client.lock("x").is_locked()


@pytest.mark.without("permit")
async def test_acquire_never_re_enters(connect, make):
    lock = make(await connect(), "x")
    async with lock:
        with pytest.raises(aiolocks.Deadlock):
            await lock.acquire()
        assert await lock.try_acquire() is None
    hold = await lock.acquire()
    with pytest.raises(aiolocks.LockTimeout):
        await lock.acquire(timeout=0.05)
    await hold.release()


async def test_lock_all_re_enters_only_as_a_whole(connect):
    client = await connect()
    outer = contextlib.AsyncExitStack()
    whole = await outer.enter_async_context(client.lock_all(["a", "b"]))
    with pytest.raises(aiolocks.Deadlock):
        async with client.lock_all(["b", "c"]):
            pass
    async with client.lock_all(["b", "a"]) as again:
        assert again is whole
    async with client.lock("b") as part:
        assert part.fence == whole.fences["b"]
        await outer.aclose()
        assert await client.names() == ["b"]
    assert await client.names() == []


@pytest.mark.on("memory")
async def test_a_loss_ends_every_block_on_the_ticket(connect):
    client = await connect()
    with pytest.raises(aiolocks.LockLost):
        async with client.lock("x", max_hold=0.01), client.lock("x"):
            await forever()
    assert asyncio.current_task().cancelling() == 0
    with pytest.raises(aiolocks.LockLost):
        async with client.lock("x", max_hold=0.01, cancel_on_loss=False) as hold:
            await hold.wait_lost()
            async with client.lock("x"):
                pytest.fail("it re-entered a lost lock")


@pytest.mark.on("memory")
async def test_exits_by_hand_in_a_stranger_task_end_nothing_early_and_all_in_the_end(connect):
    client = await connect()
    lock = client.rwlock("x").read
    for _ in range(2):
        await asyncio.create_task(lock.__aenter__())
    for left in (2, 0):
        await lock.__aexit__(None, None, None)
        assert len((await client.inspect("x")).holders) == left
    with pytest.raises(RuntimeError, match="no block"):
        await lock.__aexit__(None, None, None)


@pytest.mark.on("memory")
async def test_an_abandoned_generators_block_strands_nothing(connect):
    lock = (await connect()).lock("x")

    async def rows():
        async with lock:
            yield

    await anext(generator := rows())
    async with lock as hold:
        await asyncio.ensure_future(generator.aclose())
        hold.check()
    assert not await lock.is_locked()


@pytest.mark.on("memory")
async def test_a_lone_permit_inside_a_read_is_a_deadlock(connect):
    client = await connect()
    with pytest.raises(aiolocks.Deadlock):
        async with client.rwlock("x").read, client.semaphore("x", 1):
            pass
