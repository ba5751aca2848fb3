import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

from .helpers import enqueue, eventually, is_free, queued, soon
from .lab.servers import HOST, free_port

pytestmark = pytest.mark.on("redis")
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
START = 20  # seconds


@pytest.fixture
def start(site, namespace, run_python):
    def start(verb, *words, url=site.url, **options):
        environment = {**os.environ, "AIOLOCKS_URL": url}
        return run_python("-m", "aiolocks", verb, "--namespace", namespace, *words, env=environment, **PIPES | options)

    return start


@pytest.fixture
def cli(start):
    async def cli(*words, given=b"", **options):
        child = await start(*words, **options)
        output, errors = await child.communicate(given)
        return child.returncode, output.decode(), errors.decode()

    return cli


def stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()


def alive(pid):
    with contextlib.suppress(OSError):
        return stat(pid)[0] != "Z"


@pytest.mark.on("sqlite", "redis", "zookeeper", "postgres")
async def test_run_passes_the_fence_the_input_the_words_and_the_status(cli, connect):
    script = 'read line; echo "$AIOLOCKS_FENCE" "$line" "$@"; exit 3'
    status, output, errors = await cli(
        "run", "x", "--", "sh", "-c", script, "sh", "$HOME;", "--", "--read", given=b"hi\n"
    )
    fence, *rest = output.split()
    assert (status, rest, errors) == (3, ["hi", "$HOME;", "--", "--read"], "")
    async with (await connect()).lock("x", timeout=0) as hold:
        assert hold.fence > int(fence) > 0


async def test_run_as_a_reader_under_a_limit_and_when_busy(cli, connect):
    async with (await connect(label="other\x1b[2J")).rwlock("x").read:
        assert (await cli("run", "--read", "x", "--", "true"))[0] == 0
        assert (await cli("run", "x", "--limit", "2", "--", "sh", "-c", "kill -9 $$"))[0] == 137
        status, _, errors = await cli("run", "--timeout", "0", "x", "--", "true")
        assert status == 75 and "other" in errors and "\x1b" not in errors


@pytest.mark.parametrize(
    "words,url,status,cause",
    [
        ("run x -- no-such-program", None, 127, "no-such-program"),
        ("run x -- /", None, 126, "Permission denied"),
        ("run x true", None, 64, "after --"),
        ("run --lease 0.1 x -- true", None, 64, "lease"),
        ("run --timeout soon x -- true", None, 64, "--timeout"),
        ("release x", None, 64, "--force"),
        ("ls a redis://:hunter2@localhost", None, 64, "unrecognized"),
        ("ls", "", 64, "AIOLOCKS_URL"),
        ("ls", "redis://:hunter2/x@localhost", 64, "invalid host or port"),
        ("ls", "redis://:hunter2@{closed}", 69, "refused"),
        ("ls", "redis://nobody:hunter2@{open}", 77, "password"),
    ],
)
async def test_errors_are_one_line(cli, site, words, url, status, cause):
    url = site.url if url is None else url.format(closed=f"{HOST}:{free_port()}", open=f"{HOST}:{site.ports[0]}")
    found, _, errors = await cli(*words.split(), url=url)
    assert found == status and errors.count("\n") == 1 and cause in errors and "hunter2" not in errors


FAMILY = "trap 'echo term' TERM; (trap '' TERM; setsid sleep 60 & echo $!); echo $$; while :; do sleep 0.05; done"


@pytest.mark.parametrize("stopped", [False, True])
async def test_on_loss_the_whole_family_is_dead_before_a_rival_enters(start, relay, connect, stopped):
    child = await start("run", "--lease", "3", "x", "--", "sh", "-c", FAMILY, url=relay.url)
    family = [int(await child.stdout.readline()) for _ in range(2)]
    assert all(map(alive, family))
    child.send_signal(signal.SIGSTOP) if stopped else relay.go_dark()
    async with (await connect()).lock("x", timeout=5):
        assert not any(map(alive, family))
    child.send_signal(signal.SIGCONT) if stopped else relay.restore()
    output, errors = await child.communicate()
    assert (child.returncode, output) == (76, b"term\n") and b"not renewed" in errors


async def test_nothing_outlives_a_killed_aiolocks(start):
    child = await start("run", "x", "--", "sh", "-c", FAMILY)
    family = [int(await child.stdout.readline()) for _ in range(2)]
    child.kill()
    await eventually(lambda: not any(map(alive, family)))


async def test_signals_are_forwarded_or_end_the_wait(start, connect):
    client = await connect()
    holder = await start("run", "x", "--", "sh", "-c", "trap 'exit 7' TERM; sleep 60 & echo $!; wait")
    job = int(await holder.stdout.readline())
    waiter = await start("run", "x", "--", "true")
    await queued(client, 1, seconds=START)
    waiter.terminate()
    assert await waiter.wait() == 128 + signal.SIGTERM
    holder.terminate()
    assert await holder.wait() == 7 and not alive(job) and await is_free(client)


COUNT_INTERRUPTS = """
import signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("read", input(), flush=True)
while not seen: time.sleep(0.01)
time.sleep(0.5)
print("interrupts", len(seen))
"""


async def test_a_terminal_shows_the_holder_and_is_the_commands(start, connect):
    ours, theirs = pty.openpty()
    screen = bytearray()
    asyncio.get_running_loop().add_reader(ours, lambda: screen.extend(os.read(ours, 1000)))
    try:
        async with (await connect(label="nightly")).lock("x"):
            terminal = dict.fromkeys(PIPES, None) | {"preexec_fn": lambda: os.login_tty(theirs)}
            child = await start("run", "x", "--", sys.executable, "-c", COUNT_INTERRUPTS, **terminal)
            await eventually(lambda: b"held by nightly" in screen, START)
        os.write(ours, b"typed\n")
        await eventually(lambda: b"read typed" in screen, START)
        os.write(ours, b"\x03")
        assert await child.wait() == 0
        await eventually(lambda: b"interrupts 1" in screen)
    finally:
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
        os.close(theirs)


async def test_ls_show_and_release(cli, connect):
    client, name = await connect(label="[red]web\x1b]0;\x07", lease=6), "a\x1b[2J\n\x9b"
    hold, other = await client.lock(name).acquire(), await client.lock("b").acquire()
    waiter = await enqueue(client, client.rwlock(name).read)
    _, listing, _ = await cli("ls")
    assert listing.splitlines()[1].split()[:3] == [r"a\x1b[2J\n\x9b", "1", "1"] and len(listing.splitlines()) == 3
    _, shown, _ = await cli("show", name)
    assert [line.split()[:2] for line in shown.splitlines()[1:]] == [["holds", "1"], ["waits", "read"]]
    assert r"[red]web\x1b]0;\x07" in shown and (listing + shown).replace("\n", "").isprintable()
    [queue] = json.loads((await cli("ls", "a", "--json"))[1])
    assert queue == json.loads((await cli("show", "--json", name))[1])
    assert (queue["name"], queue["holders"][0]["fence"], queue["waiters"][0]["limit"]) == (name, hold.fence, None)
    assert (await cli("release", "--force", name))[1].startswith("evicted 1 holder of")
    await soon(hold.wait_lost())
    later = await soon(waiter)
    assert later.fence > hold.fence and await later.release() and await other.release()
    assert await cli("show", "b") == (0, "b is free\n", "")


async def test_ls_watch(start, connect):
    child = await start("ls", "--watch", "--json")
    assert json.loads(await child.stdout.readline()) == []
    async with (await connect()).lock("x"):
        assert json.loads(await soon(child.stdout.readline()))[0]["name"] == "x"
    child.send_signal(signal.SIGINT)
    assert (await child.communicate())[1] == b""


async def test_a_quick_job_runs_once_in_its_min_hold_and_show_says_so(cli, connect):
    job = "run --timeout 0 --min-hold 600 --label nightly --limit 4 --permits 3 x -- echo ran"
    assert [(await cli(*job.split()))[:2] for _ in range(2)] == [(0, "ran\n"), (75, "")]
    header, row = (await cli("show", "x"))[1].splitlines()
    shown = dict(zip(header.split(), row.split(), strict=True))
    assert [shown[key] for key in ("STATE", "LIMIT", "PERMITS", "WAITED", "LABEL")] == [
        *("stays", "4", "3", "0:00:00", "nightly")
    ]
    assert await cli("run", "--permits", "2", "x", "--", "true") == (64, "", "aiolocks: --permits needs --limit\n")


async def test_watch_and_ping_and_times_waited_and_held(start, cli, connect):
    client = await connect()
    async with client.lock("x", label="first"):
        waiter, began = await enqueue(client, client.lock("x", label="second")), time.monotonic()
        watch = await start("watch", "x")
        assert await soon(watch.stdout.readline(), START) == b"x is held by first\n"
        assert await cli("ping") == (0, "", "")
        await asyncio.sleep(began + 1.1 - time.monotonic())
    async with await waiter:
        waited = time.monotonic() - began
        assert await soon(watch.stdout.readline()) == b"x is held by second\n"

        async def noted():
            return (await client.inspect("x")).holders[0].waited

        await eventually(noted)
        [holder] = json.loads((await cli("show", "x", "--json"))[1])["holders"]
        since, entered = (datetime.fromisoformat(holder[key]) for key in ("since", "entered"))
        assert (entered - since).total_seconds() == pytest.approx(waited, abs=0.5)


@pytest.mark.on("sqlite", "redis")
async def test_only_run_needs_posix_signals(site, run_python):
    program = """if True:
        import asyncio, signal, sys
        for name in "SIGCHLD SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGKILL SIGSTOP SIGPIPE pthread_sigmask".split():
            delattr(signal, name)
        from aiolocks.cli import main
        print(*(main(["--url", sys.argv[1], *words.split()]) for words in ("ls --json none", "run x -- true")))
    """
    output, errors = await (await run_python("-c", program, site.url, **PIPES)).communicate()
    assert (output, errors) == (b"[]\n0 64\n", b"aiolocks: run needs a system with POSIX signals\n")
