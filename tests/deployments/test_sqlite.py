"""The ways in which a SQLite file forgets, and clocks that disagree."""

import asyncio
import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

import aiolocks
from aiolocks import timing
from aiolocks.backends import Settings
from aiolocks.backends.sql import file as file_module
from aiolocks.backends.sql import marks, rows
from aiolocks.backends.sql.database import Change
from aiolocks.core.protocol import Visit

from ..helpers import Contention, Holder, enqueue, eventually, is_free, soon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="marks need Linux")

# Says "in <fence>", and holds until its input ends.
HOLD = """
import asyncio, os, sys, time
url, namespace, lease, offset, forks = sys.argv[1:]
real = time.clock_gettime
time.clock_gettime = lambda clock: real(clock) + float(offset)
import aiolocks

async def main():
    async with aiolocks.connect(url, namespace=namespace, lease=float(lease)) as client, client.lock("x") as hold:
        if forks == "True" and not os.fork():
            sys.stdin.read()
            os._exit(0)
        print("in", hold.fence, flush=True)
        await asyncio.to_thread(sys.stdin.read)
        hold.check()

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder/locks.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
async def start(url, namespace):
    children = []

    async def start(lease=30, offset=0, forks=False, under=(), url=url):
        command = [*under, sys.executable, "-c", HOLD, url, namespace, lease, offset, forks]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(await asyncio.create_subprocess_exec(*map(str, command), **pipes))
        return children[-1]

    yield start
    for child in children:
        child.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.communicate()


async def entered(child):
    return int((await soon(child.stdout.readline(), 10)).split()[1])


async def leaves(child):
    child.stdin.close()
    assert await soon(child.wait()) == 0, await child.stderr.read()


def unshare(*options):
    command = ["unshare", "--user", "--map-root-user", *options]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no such namespace")
    return command


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def copy(source, target):
    with contextlib.closing(sqlite3.connect(source)) as one, contextlib.closing(sqlite3.connect(target)) as other:
        one.backup(other)


def delete(path, *suffixes):
    for suffix in suffixes or ["", "-wal", "-shm"]:
        path.with_name(path.name + suffix).unlink(missing_ok=True)


FAULTS = {
    "all deleted": lambda path, backup: delete(path),
    "the file deleted": lambda path, backup: delete(path, ""),
    "the logs deleted": lambda path, backup: delete(path, "-wal", "-shm"),
    "-wal deleted": lambda path, backup: delete(path, "-wal"),
    "-shm deleted": lambda path, backup: delete(path, "-shm"),
    "the folder deleted": lambda path, backup: (shutil.rmtree(path.parent), path.parent.mkdir()),
    "all replaced": lambda path, backup: (delete(path), backup.replace(path)),
    "the file replaced": lambda path, backup: backup.replace(path),
    "restored in place": lambda path, backup: copy(backup, path),
}


@pytest.fixture
async def backup(path, url, tmp_path):
    async with aiolocks.connect(url) as client:
        assert await is_free(client)
        copy(path, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_holder_keeps_its_lock_from_a_newcomer(path, url, backup, start, open_client, fault):
    fence = await entered(holder := await start())
    FAULTS[fault](path, backup)
    rival = open_client(url)
    taking = asyncio.create_task(rival.lock("x").acquire())
    assert await is_free(rival, "another")
    assert [each.fence for each in (await rival.inspect("x")).holders] == [fence] and not taking.done()
    await leaves(holder)
    assert (await soon(taking)).fence > fence
    assert query(path, "PRAGMA integrity_check") == [("ok",)]
    await rival.aclose()
    await eventually(lambda: os.listdir(path.parent) == ["locks.db"])


@pytest.mark.parametrize("fault", FAULTS)
async def test_busy_clients_never_overlap(path, url, backup, open_client, fault):
    async with Contention([open_client(url) for _ in range(3)], hold=0.002) as contention:
        FAULTS[fault](path, backup)
        await asyncio.sleep(0.3)
    assert contention.losses == 0


async def test_a_folder_that_is_missing_for_a_moment_is_an_outage(path, url, open_client):
    client = open_client(url)
    assert await is_free(client)
    shutil.rmtree(path.parent)
    with pytest.raises(aiolocks.BackendUnavailable, match="unable to open"):
        await client.lock("x", timeout=0.1).acquire()
    waiter = asyncio.create_task(client.lock("x").acquire())
    await asyncio.sleep(0.2)
    path.parent.mkdir()
    assert await (await soon(waiter)).release()


async def test_a_withdrawal_outwaits_a_busy_file_though_the_loop_has_stopped(path, url, open_client):
    async def job():
        async with client.lock("x"):
            other.execute("BEGIN IMMEDIATE")

    client, runner = open_client(url), asyncio.Runner()
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as other:
        await asyncio.to_thread(runner.run, job())
        await asyncio.sleep(3 * timing.BUSY_LIMIT)
    assert await is_free(open_client(url))
    await asyncio.to_thread(runner.close)


@pytest.mark.parametrize("fault", ["all deleted", "restored in place"])
async def test_a_stopped_holder_is_given_its_lease(path, url, backup, start, open_client, fault):
    fence = await entered(holder := await start(lease=1.5))
    holder.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    FAULTS[fault](path, backup)
    assert (await soon(open_client(url).lock("x").acquire())).fence > fence
    assert time.monotonic() - began > 1.5


async def test_a_newcomer_opens_no_second_log_and_says_why(path, url, start, open_client):
    await entered(holder := await start())
    holder.send_signal(signal.SIGSTOP)
    delete(path, "-wal", "-shm")
    with pytest.raises(aiolocks.BackendUnavailable, match="-wal or -shm file was deleted"):
        await open_client(url).lock("x").acquire(timeout=0.2)
    assert os.listdir(path.parent) == ["locks.db"]
    holder.kill()
    assert await is_free(open_client(url))


async def test_a_backup_with_the_holders_ticket_long_expired_admits_nobody(path, url, tmp_path, open_client):
    holder = await Holder.of(open_client(url, lease=1).lock("x"))
    waiter = await enqueue(open_client(url), open_client(url).lock("x"))
    copy(path, tmp_path / "backup")
    await asyncio.sleep(1.1)
    copy(tmp_path / "backup", path)
    rival = open_client(url)
    assert await rival.lock("x").try_acquire() is None and await is_free(rival, "another")
    assert not waiter.done() and not holder.hold.lost
    holder.task.cancel()
    assert await (await soon(waiter)).release()


async def test_a_file_deleted_in_the_middle_of_a_step_grants_nothing(path, url, start, open_client, monkeypatch):
    client, add, loop = open_client(url), marks.Marks.add, asyncio.get_running_loop()
    assert await is_free(client)

    async def overtake():
        delete(path)
        await entered(await start())

    def late(*arguments):
        monkeypatch.undo()
        asyncio.run_coroutine_threadsafe(overtake(), loop).result()
        add(*arguments)

    monkeypatch.setattr(marks.Marks, "add", late)
    assert await client.lock("x").try_acquire() is None


async def test_a_holder_stays_on_the_roll_while_it_steps_in_a_deleted_file(path, url, open_client, monkeypatch):
    monkeypatch.setattr(timing, "HOLDERS_LOOK", 30)
    client, rival, add, loop = open_client(url), open_client(url), marks.Marks.add, asyncio.get_running_loop()
    verify = file_module.File.verify

    async def is_barred():
        with pytest.raises(aiolocks.LockTimeout):
            await rival.lock("x").acquire(timeout=0.3)

    def late_add(*arguments):
        monkeypatch.undo()
        asyncio.run_coroutine_threadsafe(is_barred(), loop).result()  # which takes the new file past this serial
        add(*arguments)
        monkeypatch.setattr(file_module.File, "verify", late_verify)

    def late_verify(file):
        monkeypatch.undo()
        asyncio.run_coroutine_threadsafe(is_barred(), loop).result()
        verify(file)

    async with client.lock("x"):
        delete(path)
        await is_barred()
        monkeypatch.setattr(marks.Marks, "add", late_add)
        assert await is_free(client, "another")


def test_an_amendment_is_void_if_the_record_has_gone_missing_again(path):
    file = file_module.File(str(path), 30)
    steps = rows.Rows(file, Settings(30, "n", "", "me"))

    def visit(amendment):
        change = Change("me", 0, False, False, {}, {}, {}, [], visit=Visit(amendment, bool(amendment), False))
        file.run(lambda: steps.step(change))
        return change.sighting.record

    assert visit("") == ""
    delete(path)
    assert [visit("open"), visit("open")] == ["", "open"]
    file.end()


@pytest.mark.parametrize("fault", ["all deleted", "the file deleted", "the folder deleted"])
async def test_deleting_between_tests_is_quick_beside_a_kept_client(path, url, open_client, fault):
    kept, idle, began = open_client(url), open_client(url), time.monotonic()
    for _ in range(5):
        assert await is_free(idle)
        FAULTS[fault](path, None)
        assert await is_free(open_client(url))
        FAULTS[fault](path, None)
        assert await is_free(kept)
    assert time.monotonic() - began < 2


async def test_a_forked_child_does_not_keep_a_dead_holder_on_the_roll(path, url, start, open_client):
    await entered(holder := await start(forks=True))
    holder.kill()
    delete(path)
    assert await is_free(open_client(url))


async def test_fences_rise_past_a_deletion_though_the_wall_clock_went_back(path, url, start, open_client, monkeypatch):
    fence = await entered(holder := await start())
    monkeypatch.setattr(rows.time, "time_ns", lambda: 10**9)
    delete(path)
    assert await is_free(rival := open_client(url), "another")
    await leaves(holder)
    assert (await rival.lock("x").acquire()).fence > fence


async def test_with_no_marks_a_holder_that_notices_keeps_its_lock(path, url, open_client, monkeypatch):
    monkeypatch.setattr(marks.Marks, "move", lambda *arguments: None)
    holder = await Holder.of((client := open_client(url, lease=1)).lock("x"))
    delete(path)
    await eventually(client.names)
    assert await is_free(rival := open_client(url), "another")
    assert await rival.lock("x").try_acquire() is None and not holder.hold.lost


async def test_a_hard_link_is_refused_and_a_symbolic_link_shares(path, url, tmp_path, open_client):
    async with open_client(url).lock("x"):
        (tmp_path / "soft").symlink_to(path)
        assert await open_client(f"sqlite:///{tmp_path}/soft").lock("x").try_acquire() is None
        (tmp_path / "hard").hardlink_to(path)
        with pytest.raises(aiolocks.BackendError, match="hard links"):
            await open_client(f"sqlite:///{tmp_path}/hard").lock("x").try_acquire()
    assert not (tmp_path / "hard-wal").exists()


async def test_a_newcomer_by_the_real_path_waits_for_a_holder_by_a_link_whose_folder_was_deleted(
    path, url, tmp_path, open_client
):
    (tmp_path / "link").symlink_to("folder")
    hold = await open_client(f"sqlite:///{tmp_path}/link/locks.db").lock("x").acquire()
    FAULTS["the folder deleted"](path, None)
    assert await open_client(url).lock("x").try_acquire() is None and await hold.release()


async def test_a_holder_follows_a_symbolic_link_to_another_folder(path, tmp_path, open_client):
    (link := tmp_path / "current").symlink_to(path.parent)
    async with open_client(url := f"sqlite:///{link}/locks.db").lock("x"):
        link.unlink()
        link.symlink_to(tmp_path)
        assert await is_free(rival := open_client(url), "another")
        assert await rival.lock("x").try_acquire() is None


async def test_a_mounted_file_is_refused_and_a_mounted_folder_shares(path, url, tmp_path, start, open_client):
    def mounting(source, target):
        return [*unshare("--mount"), "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"', source, target]

    assert await is_free(client := open_client(url))
    (other := tmp_path / "other folder").mkdir()
    (other / "locks.db").touch()
    child = await start(under=mounting(path, other / "locks.db"), url=f"sqlite:///{other}/locks.db")
    assert b"is a mount point" in await soon(child.stderr.read(), 10)
    await entered(await start(under=mounting(path.parent, other), url=f"sqlite:///{other}/locks.db"))
    delete(path)
    assert await is_free(client, "another") and await client.lock("x").try_acquire() is None


@pytest.mark.parametrize("first", ["ours", "theirs"])
@pytest.mark.parametrize("offset", [-0.015, -20, 7200, "namespace"])
async def test_an_offset_clock_is_harmless(url, start, open_client, offset, first):
    clock = {"under": unshare("--time", "--monotonic=7200")} if offset == "namespace" else {"offset": offset}
    client = open_client(url, lease=2)

    async def waiters():
        assert await is_free(client, "another")  # which keeps the file's time just ahead of a lagging clock
        return (await client.inspect("x")).waiters

    if first == "ours":
        async with client.lock("x") as hold:
            child = await start(lease=2, **clock)
            await eventually(waiters, 10)
        assert await entered(child) > hold.fence
    else:
        await entered(child := await start(lease=2, **clock))
    assert await client.lock("x").try_acquire() is None
    await leaves(child)
    assert await is_free(client)


@pytest.mark.parametrize("uptime", [-5, 3600], ids=["shorter", "longer"])
async def test_locking_starts_at_once_after_a_reboot(path, url, start, open_client, monkeypatch, uptime):
    fence = await entered(holder := await start())
    holder.kill()
    await holder.wait()
    query(path, f"UPDATE aiolocks_clock SET boot = 'the last', latest = latest + {uptime * 10**6}")
    query(path, f"UPDATE aiolocks_tickets SET expires = expires + {uptime * 10**6}")
    monkeypatch.setattr(rows.time, "time_ns", lambda: 10**9)
    (starting := marks.Marks(30)).move(str(path), str(path), "/")  # another process, about to open the file
    assert (await open_client(url).lock("x").try_acquire()).fence > fence
    starting.close()
    assert await is_free(open_client(url), "another")


async def test_another_boot_id_beside_a_live_holder_is_no_reboot(url, start, open_client, monkeypatch):
    await entered(holder := await start())
    monkeypatch.setattr(file_module, "boot", lambda: "a container's own")
    assert await open_client(url).lock("x").try_acquire() is None
    await leaves(holder)


@pytest.mark.parametrize("booted,ahead", [("'the last'", 0), ("NULL", 0), ("NULL", 3600)])
async def test_an_older_clients_ticket_is_never_taken_for_void(path, url, backup, open_client, booted, ahead):
    now = round((time.monotonic() + ahead) * 1e6)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as older:
        older.execute(f"UPDATE aiolocks_clock SET boot = {booted}, latest = {now}")
        values = b"n", b"x", now + 30 * 10**6, b""
        older.execute("INSERT INTO aiolocks_tickets VALUES (?, ?, 'old:1', 1, 1, true, 1, ?, ?)", values)
        with pytest.raises(aiolocks.BackendError, match="clock is behind") if ahead else contextlib.nullcontext():
            assert await open_client(url, namespace="n").lock("x").try_acquire() is None
        assert query(path, "SELECT ticket FROM aiolocks_tickets") == [("old:1",)]


async def test_a_forced_holder_hears_soon_and_keeps_its_place_until_it_has_left(url, open_client):
    admin, order, inside = open_client(url), [], asyncio.Event()

    async def hold():
        with pytest.raises(aiolocks.LockLost):
            async with open_client(url).lock("x"):
                try:
                    inside.set()
                    await asyncio.sleep(30)
                finally:
                    await asyncio.sleep(0.2)
                    order.append("left")

    holding = asyncio.create_task(hold())
    await inside.wait()
    waiter = await enqueue(admin, open_client(url).lock("x"))
    waiter.add_done_callback(lambda task: order.append("entered"))
    assert await soon(asyncio.gather(admin.force_release("x"), admin.force_release("x"))) == [1, 1]
    await soon(asyncio.gather(holding, waiter))
    assert order == ["left", "entered"]


async def test_the_clients_of_one_process_never_find_the_file_busy(url, open_client, monkeypatch):
    monkeypatch.setattr(timing, "BUSY_LIMIT", 30)
    clients, clashes = [open_client(url, lease=60) for _ in range(8)], []
    for client in clients:
        assert await is_free(client)
    monkeypatch.setattr(file_module, "_is_busy", lambda error: not clashes.append(error))
    for _ in range(10):
        assert all(await asyncio.gather(*(is_free(client, str(at)) for at, client in enumerate(clients))))
    assert not clashes
