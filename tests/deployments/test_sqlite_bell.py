"""A SQLite waiter is woken through a pipe, and polls only as a safety net."""

import asyncio
import os
import stat
import tempfile
from pathlib import Path

import pytest

from aiolocks import timing
from aiolocks.backends.sql import bell

from ..helpers import enqueue, eventually, is_free, soon
from .test_sqlite import entered, leaves, path, start, unshare, url  # noqa: F401
from .test_sqlite_users import GROUP, USER

# ruff: noqa: F811


@pytest.fixture
def no_polls(monkeypatch):
    monkeypatch.setattr(timing, "SAFETY_POLL", 600)


def bells(path):
    return list(path.parent.glob("*-bell-*"))


async def listening(path, observer, lock):
    """A waiter that has hung its bell, and made the one poll that follows."""
    waiter = await enqueue(observer, lock)
    await eventually(lambda: bells(path))
    await asyncio.sleep(0.1)
    return waiter


@pytest.mark.parametrize("holder", ["by a symbolic link", "in a container"])
async def test_a_release_wakes_the_waiter(path, url, tmp_path, start, open_client, no_polls, holder):
    (tmp_path / "link").symlink_to(path)
    under = unshare("--net", "--ipc", "--mount") if holder == "in a container" else ()
    await entered(child := await start(under=under, url=url if under else f"sqlite:///{tmp_path}/link"))
    client = open_client(url)
    waiter = await listening(path, client, client.lock("x"))
    await leaves(child)
    assert await (await soon(waiter)).release()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
async def test_another_user_wakes_the_waiter(run_python, open_client, tmp_path, no_polls):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "locks.db")).touch()
        for each, mode in (folder, 0o770), (path, 0o660):
            os.chown(each, -1, GROUP)
            os.chmod(each, mode)
        arguments = f"sqlite:///{path}", f"sqlite:///{tmp_path}/own.db", 4001, 0o077
        child = await run_python("-c", USER, *arguments, stdin=asyncio.subprocess.PIPE)
        assert await soon(child.stdout.readline(), 10) == b"True\n"
        async with open_client(f"sqlite:///{path}", namespace="aiolocks") as client:
            waiter = await listening(path, client, client.lock("x"))
            assert stat.S_IMODE(bells(path)[0].stat().st_mode) == 0o660
            child.stdin.close()
            assert await (await soon(waiter)).release()
        assert not bells(path)


async def test_the_next_client_removes_a_dead_waiters_bell_and_a_live_one_its_own(path, url, start, open_client):
    client = open_client(url)
    async with client.lock("x"):
        child = await start()
        [dead] = await eventually(lambda: bells(path), 10)
        child.kill()
        await child.wait()
        waiter = await enqueue(client, client.lock("x"))
        await eventually(lambda: len(bells(path)) == 2)
        (plain := path.with_name(f"locks.db-bell-{'0' * 20}")).touch()
        await open_client(url).names()
        assert len(bells(path)) == 2 and not dead.exists()
        plain.unlink()
        waiter.cancel()
        await eventually(lambda: not bells(path), 10)


async def test_a_grant_that_was_not_rung_is_found_and_polls_then_quicken(path, url, open_client, monkeypatch):
    monkeypatch.setattr(bell, "ring", lambda file, grants: None)  # as in a client of the first release
    holder, client = open_client(url), open_client(url)
    for turn in range(3):
        async with holder.lock("x"):
            waiter = await listening(path, holder, client.lock("x"))
            monkeypatch.setattr(timing, "SAFETY_POLL", 600 if turn else timing.SAFETY_POLL)
        assert await (await soon(waiter)).release()


async def test_a_waiter_polls_where_no_pipe_can_be_made(url, open_client, monkeypatch, no_polls):
    def refuse(path, mode):
        raise PermissionError

    monkeypatch.setattr(os, "mkfifo", refuse)
    holder = open_client(url)
    async with holder.lock("x"):
        waiter = await enqueue(holder, open_client(url).lock("x"))
    assert await (await soon(waiter)).release() and await is_free(holder)


async def test_a_waiter_is_told_when_a_min_hold_will_end(path, url, open_client, no_polls):
    holder, client = open_client(url), open_client(url)
    hold = await holder.lock("x", min_hold=0.8).acquire()
    waiter = await listening(path, client, client.lock("x"))
    await hold.release()
    assert await (await soon(waiter)).release()
