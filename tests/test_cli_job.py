"""Whatever ends a job of `aiolocks run`, and whatever it inherits, the lock goes only after the job has."""

# ruff: noqa: F811

import asyncio
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGCHLD, SIGCONT, SIGHUP, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1
from types import SimpleNamespace

import pytest

from aiolocks.cli import keeper

from .helpers import eventually, is_free, soon
from .test_cli import START, alive, cli, start, stat  # noqa: F401

pytestmark = [pytest.mark.on("redis"), pytest.mark.skipif(sys.platform != "linux", reason="orphans cannot be found")]
# A child and a daemon, which only KILL ends.
CHILDREN = "(trap '' TERM HUP USR1; sleep 60 & a=$!; setsid sleep 60 & echo $a $!) 2>&-; echo $$"


def parent(pid):
    return int(stat(pid)[1])


@pytest.fixture
def ended_later():
    births = {}  # by which a process is told from a later one with its id
    yield lambda *pids: births.update({pid: stat(pid)[19] for pid in pids})
    for pid, birth in births.items():
        with suppress(ProcessLookupError, FileNotFoundError):
            if stat(pid)[19] == birth:
                os.kill(pid, SIGKILL)


@pytest.fixture
def job(start, ended_later):
    async def job(trap=":", then="read line", lease="1", **options):
        script = f"{trap}; {CHILDREN}; {then}"
        run = await start("run", "--lease", lease, "x", "--", "sh", "-c", script, process_group=0, **options)
        children = list(map(int, (await soon(run.stdout.readline(), START)).split()))
        shell, keepers = int(await run.stdout.readline()), []
        while (elder := parent(keepers[-1] if keepers else shell)) != run.pid:
            keepers.append(elder)
        ended_later(*children, shell, *keepers)
        return SimpleNamespace(run=run, shell=shell, keepers=keepers, children=children)

    return job


@pytest.fixture
def rival(connect):
    async def rival(job):
        async with (await connect()).lock("x", timeout=10):
            assert not any(map(alive, [job.shell, *job.children]))

    return rival


async def status(run):
    await eventually(lambda: run.returncode is not None, START)  # `wait` would wait for the job's pipes too
    return run.returncode


@pytest.mark.parametrize(
    "target,number,trap,expected",
    [
        ("run", SIGHUP, ":", 128 + SIGHUP),
        ("run", SIGUSR1, "trap 'exit 0' USR1", 0),
        ("group", SIGHUP, "trap 'exit 0' HUP", 0),
        ("shell", SIGKILL, ":", 128 + SIGKILL),
        ("shell", SIGUSR1, "trap 'exit 1' USR1", 1),
    ],
)
async def test_a_signal_that_ends_the_shell_ends_its_children(job, rival, target, number, trap, expected):
    job = await job(trap, "sleep 60 & wait")
    os.kill({"run": job.run.pid, "group": -job.run.pid, "shell": job.shell}[target], number)
    await rival(job)
    assert await status(job.run) == expected


async def test_a_command_that_succeeds_may_leave_a_server_behind(job, connect):
    job = await job()
    job.run.stdin.write(b"\n")
    assert await status(job.run) == 0
    assert all(map(alive, job.children)) and await is_free(await connect())


@pytest.mark.parametrize("victims", ["inner", "outer", "inner outer", "run inner", "run outer", "group"])
async def test_whoever_is_left_ends_the_job(job, rival, victims):
    job = await job()
    pids = {"run": job.run.pid, "group": -job.run.pid, "inner": job.keepers[0], "outer": job.keepers[-1]}
    for number in SIGSTOP, SIGKILL:  # so that none acts on another's death
        for victim in victims.split():
            with suppress(ProcessLookupError):
                os.kill(pids[victim], number)
    await rival(job)
    assert await status(job.run) in (-SIGKILL, 128 + SIGKILL)


async def test_a_kill_by_name_would_miss_the_keepers(job):
    for pid in (await job()).keepers:
        names = Path(f"/proc/{pid}/cmdline").read_text() + Path(f"/proc/{pid}/comm").read_text()
        assert not any(word in names for word in ("aiolocks", "python", "sleep"))


async def test_a_crashed_keeper_costs_nothing_that_is_not_the_jobs(job, rival, ended_later):
    def start_a_bystander():  # as `tee log & exec aiolocks run` does
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.posix_spawnp(
            "sleep", ["sleep", "60"], os.environ, file_actions=[(os.POSIX_SPAWN_CLOSE, each) for each in range(256)]
        )

    job = await job(preexec_fn=start_a_bystander)
    listed = Path(f"/proc/{job.run.pid}/task/{job.run.pid}/children").read_text()
    [bystander] = set(map(int, listed.split())) - set(job.keepers)
    ended_later(bystander)
    os.kill(job.keepers[-1], SIGSEGV)
    await rival(job)
    assert await status(job.run) == 128 + SIGSEGV and alive(bystander)


@pytest.mark.parametrize("number", [SIGTSTP, SIGSTOP])
async def test_a_suspended_job_is_ended_before_its_lock_goes(job, rival, number):
    job = await job(lease="2")
    os.killpg(job.run.pid, number)
    await rival(job)
    os.killpg(job.run.pid, SIGCONT)
    assert await status(job.run) == 76


async def test_on_loss_aiolocks_does_the_work_of_stopped_keepers(job, rival, relay):
    job = await job(lease="2", url=relay.url)
    for pid in job.keepers:
        os.kill(pid, SIGSTOP)
    relay.go_dark()
    await rival(job)
    assert await status(job.run) == 76


async def test_a_keeper_that_starts_too_late_runs_nothing(run_python):
    (outer, to_outer), (inner, to_inner) = pipes = os.pipe(), os.pipe()
    os.write(to_outer, keeper.ORDER.pack(0, time.monotonic() + 60))
    os.write(to_inner, keeper.ORDER.pack(0, time.monotonic()))
    late = await run_python("-I", keeper.__file__, outer, inner, 1, "no-such-program", pass_fds=[outer, inner])
    assert await status(late) == 76
    for each in sum(pipes, ()):
        os.close(each)


@pytest.mark.skipif(os.getuid() != 0, reason="it needs a second user")
async def test_the_lock_is_kept_for_a_process_that_may_not_be_signalled(start, connect, ended_later):
    def drop_the_right_to_kill():
        keeper.prctl(24, 5)  # PR_CAPBSET_DROP, CAP_KILL

    other = "import os, time; os.setuid(65534); print(os.getpid(), flush=True); time.sleep(60)"
    words = "sh", "-c", '"$0" -c "$1" & wait', sys.executable, other
    run = await start("run", "--lease", "2", "x", "--", *words, preexec_fn=drop_the_right_to_kill)
    ended_later(pid := int(await soon(run.stdout.readline(), START)))
    run.terminate()
    await asyncio.sleep(0.5)
    assert (await (await connect()).inspect("x")).holders and alive(pid)
    os.kill(pid, SIGKILL)
    assert await status(run) == 128 + SIGTERM


def ignore_all():
    for number in signal.valid_signals() - {SIGKILL, SIGSTOP}:
        signal.signal(number, signal.SIG_IGN)


def block_all():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def take_the_low_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
    for each in range(3, 1100):
        os.dup2(0, each)


@pytest.mark.parametrize(
    "inherit",
    [lambda: signal.signal(SIGCHLD, signal.SIG_IGN), ignore_all, block_all, take_the_low_descriptors],
    ids=["SIGCHLD", "ignored", "blocked", "descriptors"],
)
async def test_the_status_comes_through_whatever_is_inherited(start, connect, inherit):
    script = "import subprocess; exit(subprocess.call(['sh', '-c', 'sleep 0.1; exit 3']))"
    run = await start("run", "x", "--", sys.executable, "-c", script, preexec_fn=inherit, close_fds=False)
    assert await status(run) == 3 and await is_free(await connect())


async def test_a_signal_that_was_blocked_is_forwarded_and_one_that_was_ignored_is_not(job, rival):
    job = await job(preexec_fn=lambda: (block_all(), signal.signal(SIGHUP, signal.SIG_IGN)))
    os.killpg(job.run.pid, SIGHUP)
    job.run.terminate()
    await rival(job)
    assert await status(job.run) == 128 + SIGTERM


async def test_closed_standard_streams(start, cli, connect):
    run = await start(
        "run", "x", "--", "sh", "-c", "cat && echo && echo >&2 && exit 3", preexec_fn=lambda: os.closerange(0, 3)
    )
    assert await status(run) == 3
    async with (await connect()).lock("x", timeout=0):
        assert await cli("run", "--timeout", "0.5", "x", "--", "true", preexec_fn=lambda: os.close(2)) == (75, "", "")


async def test_the_status_survives_a_broken_standard_error(start, connect):
    theirs, ours = os.pipe()
    os.close(theirs)
    with open(ours, "wb") as broken:
        assert await status(await start("run", "x", "--", "no-such-program", stderr=broken)) == 127
        async with (await connect()).lock("x"):
            assert await status(await start("run", "--timeout", "0", "x", "--", "true", stderr=broken)) == 75
