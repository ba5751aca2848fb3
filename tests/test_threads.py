"""What only `with` has: signals at any instruction, fork, gevent, and the worker's thread."""

import asyncio
import contextlib
import contextvars
import dis
import gc
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync

import aiolocks
from aiolocks import timing

from .lab.install import ROOT
from .lab.servers import wait_until

pytestmark = pytest.mark.sampled(3)
on_each_kind_of_server = pytest.mark.on("sqlite", "redis", "zookeeper", "postgres")


@pytest.fixture
def open_blocking(site, namespace):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(aiolocks.connect(site.url, namespace=namespace, **options))


def is_free(client, name="x", timeout=3):
    with contextlib.suppress(aiolocks.LockTimeout), client.lock(name, timeout=timeout):
        return True
    return False


def python(code, site, namespace, *more):
    command = [sys.executable, "-c", code, site.url, namespace, *map(str, more)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


def test_a_thread_re_enters_and_keeps_its_lock_while_it_computes(open_blocking):
    client, rival = open_blocking(lease=1), open_blocking()
    with client.lock("x") as hold:
        with client.lock("x") as inner:
            assert inner is hold is client.lock("x").current()
        end = time.monotonic() + 2.2
        while time.monotonic() < end:
            hold.check()
        assert not is_free(rival, timeout=0)
    assert client.lock("x").current() is None and is_free(rival)


def test_a_loss_shows_in_the_hold_and_at_the_end_of_the_block(open_blocking):
    client = open_blocking()
    with pytest.raises(aiolocks.LockLost, match="max_hold"), client.lock("x", max_hold=0.05) as hold:
        wait_until(lambda: hold.lost, "the loss", 3)
    with pytest.raises(KeyError), client.lock("x", max_hold=0.05) as hold:
        wait_until(lambda: hold.lost, "the loss", 3)
        raise KeyError
    assert is_free(client, timeout=0)


@pytest.mark.on("memory")
async def test_blocking_calls_are_refused_on_a_running_loop(site):
    client = aiolocks.connect(site.url)
    for blocking in (client.lock("x").__enter__, client.__enter__, client.locked("x")(lambda: None)):
        with pytest.raises(RuntimeError, match="async with"):
            blocking()
    with pytest.raises(RuntimeError, match="aclose"):
        client.close()


@pytest.mark.on("memory", "redis")
@pytest.mark.parametrize("form", ["with", "exit stack"])
@pytest.mark.parametrize("busy", [False, True])
def test_an_exception_at_any_point_strands_nothing(open_blocking, form, busy):
    class Interrupt(BaseException):
        pass

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        ours = event == "opcode" and "aiolocks/" in frame.f_code.co_filename.removeprefix(str(ROOT))
        if ours and frame.f_code.co_code[frame.f_lasti] in instructions and not next(countdown):
            raise Interrupt
        return trace

    def use():
        with lock if form == "with" else contextlib.ExitStack() as stack:
            form == "with" or stack.enter_context(lock)

    instructions = {dis.opmap[name] for name in ("LOAD_FAST", "LOAD_GLOBAL", "STORE_FAST", "RETURN_VALUE", "POP_TOP")}
    client, rival = open_blocking(), open_blocking()
    lock, errors = client.lock("x", timeout=0.01 if busy else 3), []
    for moment in itertools.count():
        countdown = itertools.count(-moment)
        with rival.lock("x", timeout=3) if busy else contextlib.nullcontext():
            try:
                sys.settrace(trace)
                use()
            except Interrupt as error:
                errors += [error] * (form == "with")  # whose traceback keeps every frame
                continue
            except aiolocks.LockTimeout:
                assert busy
            finally:
                sys.settrace(None)
                if form == "exit stack":  # it keeps the exit in a cycle with the exception
                    gc.collect()
                assert busy or is_free(rival)
        break
    assert moment > 50 and is_free(rival)


@pytest.mark.on("memory")
def test_a_pools_thread_does_not_re_enter_a_block_that_it_left_open_for_another_request(open_blocking):
    def dependency():
        with client.lock("x", timeout=0.05):
            yield

    client, first, second = open_blocking(), dependency(), dependency()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, next, first).result()
        with pytest.raises(aiolocks.LockTimeout):
            pool.submit(contextvars.copy_context().run, next, second).result()
    assert next(first, "ended") == "ended" and is_free(client, timeout=0)


@pytest.mark.on("memory")
def test_a_block_may_be_entered_and_ended_by_hand(open_blocking):
    client = open_blocking()
    lock = client.semaphore("x", 2)
    first, second = lock.__enter__(), lock.__enter__()
    gc.collect()
    lock.__exit__(None, None, None)
    assert lock.current() is first and first.fence < second.fence
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.__exit__, None, None, None).result()
    assert is_free(client, timeout=0)
    with pytest.raises(RuntimeError, match="no block open"):
        lock.__exit__(None, None, None)


@pytest.mark.on("memory")
def test_locked_takes_plain_functions_and_refuses_those_that_run_later(open_blocking):
    client = open_blocking()

    @client.locked("order:{number}")
    def pay(number: int, *, note: str = "") -> bool:
        """Pays."""
        return client.lock("order:7").current() is not None

    async def later():
        pass

    async def stream():
        yield

    assert pay(7) is True and pay.__doc__ == "Pays." and pay.__annotations__["return"] is bool
    for function in (lambda: (yield), stream, contextlib.contextmanager(lambda: (yield))):
        with pytest.raises(TypeError, match="generator"):
            client.locked("x")(function)
    with pytest.raises(TypeError, match="returns a coroutine"):
        client.locked("x")(lambda: later())()


@pytest.mark.on("memory")
async def test_a_thread_that_waits_for_the_block_that_spawned_it_is_warned_about(connect, caplog, monkeypatch):
    monkeypatch.setattr(timing, "CHILD_WARNING", 0.02)
    client = await connect()
    asyncio.current_task().set_name("parent")
    async with client.lock("x"):
        assert not await asyncio.to_thread(is_free, client, timeout=0.3)
    [warning] = caplog.messages
    assert warning.startswith("thread 'asyncio_") and "task 'parent'" in warning


@pytest.mark.parametrize("run", [lambda call: asyncio.run(call()), lambda call: async_to_sync(call)()])
def test_a_hold_outlives_its_loop_until_it_is_released_collected_or_closed(open_blocking, run):
    client, rival = open_blocking(lease=1), open_blocking()
    holds = {name: run(client.lock(name).acquire) for name in "abc"}
    time.sleep(1.3)
    assert not any(hold.lost or is_free(rival, name, timeout=0) for name, hold in holds.items())
    assert run(holds["a"].release) and is_free(rival, "a", timeout=0)
    with pytest.warns(ResourceWarning, match="released now"):
        del holds["b"]
        gc.collect()
    assert is_free(rival, "b", timeout=0.5)
    client.close()
    assert holds["c"].lost and is_free(rival, "c", timeout=0)


@pytest.mark.on("sqlite", "redis", "redlock", "zookeeper", "postgres")
def test_a_hold_that_has_outlived_its_loop_is_told_of_a_loss(open_blocking):
    client = open_blocking(lease=2)
    hold = asyncio.run(client.lock("x").acquire())
    assert asyncio.run(asyncio.wait_for(open_blocking().force_release("x"), 3)) == 1 and hold.lost


@pytest.mark.on("redis", "zookeeper", "postgres")
def test_threads_share_one_connection(relay, namespace):
    with aiolocks.connect(relay.url, namespace=namespace) as client, ThreadPoolExecutor(20) as pool:
        assert all(pool.map(lambda number: is_free(client, str(number % 3), 10), range(100)))
    assert max(relay.peak.values()) <= 2  # the second is dialled if the server is slow


THREADS = """
import asyncio, sys, threading, aiolocks
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2])

async def main():
    await (await client.lock("x").acquire()).release()

asyncio.run(main())
client.close()
assert threading.active_count() == 1
with client, client.lock("x"):
    [worker] = set(threading.enumerate()) - {threading.current_thread()}
worker.join(3)
assert not worker.is_alive()
"""


@pytest.mark.on("redis")
def test_a_thread_is_started_only_for_blocking_calls_and_ends_with_the_client(site, namespace):
    python(THREADS, site, namespace)


EXIT = """
import asyncio, sys, threading, time, aiolocks
client = aiolocks.connect(sys.argv[1].replace("127.0.0.1", "localhost"), namespace=sys.argv[2])

def after_the_main_thread():
    threading.main_thread().join()
    client.lock("by hand").__enter__()
    print(time.monotonic())

hold = asyncio.run(client.lock("kept").acquire())
threading.Thread(target=after_the_main_thread).start()
"""


@on_each_kind_of_server
def test_a_normal_exit_frees_the_locks_promptly(site, namespace, open_blocking):
    last_act = float(python(EXIT, site, namespace))
    assert time.monotonic() - last_act < 2
    assert asyncio.run(open_blocking().names()) == []


COUNTING = """
client, counter = aiolocks.connect(sys.argv[1], namespace=sys.argv[2], lease=2), pathlib.Path(sys.argv[3])

def count():
    for _ in range(10):
        with client.lock("x"), client.lock("x"):
            value = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(value + 1))
"""
FORKING = f"""
import os, pathlib, sys, time, warnings, aiolocks
{COUNTING}
warnings.simplefilter("ignore", DeprecationWarning)
children = []
try:
    with client.lock("parent's") as hold:
        while len(children) < 3 and (pid := os.fork()):
            children.append(pid)
        count()
        if pid:
            assert [os.waitpid(each, 0)[1] for each in children] == [0] * 3
            time.sleep(2)
except aiolocks.LockLost as loss:
    assert not pid and "parent process" in loss.reason
else:
    assert pid
"""
GREENLETS = f"""
import sys
if sys.argv[4] == "imported first":
    import aiolocks
from gevent import monkey
monkey.patch_all()
import asyncio, pathlib, time, aiolocks, gevent
{COUNTING}
gevent.joinall([gevent.spawn(count) for _ in range(4)], raise_error=True)
with client.lock("x"):
    waiter = gevent.spawn(count)
    gevent.sleep(0.05)
    waiter.kill()
    end = time.monotonic() + 2.2
    while time.monotonic() < end:
        assert asyncio._get_running_loop() is None
with client.lock("x", timeout=0.5):
    pass
"""


@on_each_kind_of_server
@pytest.mark.parametrize(
    "program,when",
    [(FORKING, "fork"), (GREENLETS, "patched first"), (GREENLETS, "imported first")],
    ids=["fork", "gevent", "gevent late"],
)
def test_forked_children_and_greenlets_are_owners_of_their_own(site, namespace, tmp_path, program, when):
    (counter := tmp_path / "counter").write_text("0")
    python(program, site, namespace, counter, when)
    assert counter.read_text() == "40"


PRELUDE = """
import asyncio, contextlib, gc, os, signal, sys, threading, time, aiolocks
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2])

def rows(name="x"):
    with client.lock(name):
        yield
"""
PROGRAMS = {
    "a generator is collected on the worker's thread": """
gc.disable()
cycle = [rows()]
cycle.append(cycle), next(cycle[0])
del cycle
aiolocks.runtime.worker.loop().call_soon_threadsafe(gc.collect)
while client.lock("x").held():
    time.sleep(0.01)
with client.lock("x", timeout=3):
    pass
""",
    "a signal handler takes a lock at any point of another's entry": """
def handler(frame, event, argument):
    if "aiolocks/runtime" in frame.f_code.co_filename:
        with client.lock("handler's"):
            return handler

sys.settrace(handler)
with client.lock("x"):
    pass
sys.settrace(None)
""",
    "a thread that stands still at any point of its entry or exit holds up no other": """
def pause(frame, event, argument):
    if "aiolocks/runtime" in frame.f_code.co_filename:
        (other := threading.Thread(target=list, args=[rows("other's")])).start()
        other.join()
        return pause

sys.settrace(pause)
list(rows())
sys.settrace(None)
""",
    "a generator is left in its block at exit": "next(left := rows())",
    "an exit stack is left open at exit": """
stack = contextlib.ExitStack()
stack.enter_context(client.lock("x"))
""",
    "daemon threads try again at exit": """
def work(name):
    while True:
        with contextlib.suppress(aiolocks.LockError), client.lock(name) as hold:
            entered.set()
            while not hold.lost:
                time.sleep(0.001)

entered = threading.Event()
for name in "xxy":
    threading.Thread(target=work, args=[name], daemon=True).start()
entered.wait()
""",
    "an entry fails, and the worker ends with it": """
client.close()
for _ in range(300):
    with contextlib.suppress(aiolocks.ClientClosed):
        next(rows())
""",
    "the worker's loop cannot be made": """
import resource
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
sys.unraisablehook = lambda details: None  # asyncio's own, about the half-made loop
try:
    next(rows())
except OSError:
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    list(rows())
else:
    sys.exit("it entered")
""",
}


@pytest.mark.on("sqlite", "redis")
@pytest.mark.parametrize("when", PROGRAMS)
def test_nothing_hangs_or_is_stranded(site, namespace, open_blocking, when):
    python(PRELUDE + PROGRAMS[when], site, namespace)
    assert asyncio.run(open_blocking().names()) == []


INTERRUPTED = """
with client.lock("warm"):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.setswitchinterval(1)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    next(rows())
except KeyboardInterrupt:
    os._exit(0)
"""


@on_each_kind_of_server
def test_an_interrupted_wait_is_withdrawn_even_if_the_process_ends_as_multiprocessings_do(
    site, namespace, open_blocking
):
    client = open_blocking()
    with client.lock("x"):
        python(PRELUDE + INTERRUPTED, site, namespace)
    assert is_free(client)


CUT_SHORT = """
from aiolocks.runtime.gate import ThreadGate

def interrupt(gate):
    ThreadGate.wait = wait
    if moment == "granted":
        wait(gate)
    else:
        time.sleep(0)
    raise KeyboardInterrupt

wait, moment = ThreadGate.wait, sys.argv[3]
# A client's only ticket is withdrawn sooner.
threading.Thread(target=lambda: (next(kept := rows("another")), time.sleep(60)), daemon=True).start()
while not client.lock("another").held():
    time.sleep(0.001)
sys.setswitchinterval(1)
try:
    ThreadGate.wait = wait if moment == "leaving" else interrupt
    with client.lock("x"):
        ThreadGate.wait = interrupt
except KeyboardInterrupt:
    [session] = client._sessions.by_loop.values()
    os._exit(len(session.machine.tickets) - 1)
"""


@on_each_kind_of_server
@pytest.mark.parametrize("moment", ["asking", "granted", "leaving"])
def test_an_interrupted_thread_waits_until_its_withdrawal_is_answered(site, namespace, open_blocking, moment):
    python(PRELUDE + CUT_SHORT, site, namespace, moment)
    assert is_free(open_blocking())


EXITING_PASSWORD = """
import logging

async def password():
    sys.exit("no password is set")

logging.disable()
with client.lock("x"), contextlib.suppress(aiolocks.BackendUnavailable):
    signal.alarm(10)
    with aiolocks.connect(sys.argv[1], password=password).lock("y", timeout=0.05):
        sys.exit("it entered")
"""


@pytest.mark.on("redis")
def test_a_password_function_that_exits_does_not_stop_the_worker(site, namespace, open_blocking):
    python(PRELUDE + EXITING_PASSWORD, site, namespace)
    assert is_free(open_blocking())


@pytest.mark.on("memory")
def test_no_finalizer_runs_in_the_caller_where_it_would_swallow_a_signal(open_blocking):
    def trace(frame, event, argument):
        called.add(frame.f_code.co_name)

    lock, called = open_blocking().lock("x"), set()
    gc.collect()
    sys.settrace(trace)
    try:
        for _ in range(200):
            with lock:
                time.sleep(0)
    finally:
        sys.settrace(None)
    assert "_exit" in called and called.isdisjoint({"_remove", "__del__"})


IMPORTS = """
client = aiolocks.connect(sys.argv[1].replace("127.0.0.1", "localhost"), namespace=sys.argv[2])
before = set(sys.modules)
with client:
    list(rows())
print(*set(sys.modules) - before)
"""


@on_each_kind_of_server
def test_the_worker_imports_nothing_for_a_fork_to_catch_half_done(site, namespace):
    assert python(PRELUDE + IMPORTS, site, namespace).split() == []


GEVENT_FIRST = """
from gevent import monkey
monkey.patch_all()
import os, sys, time, aiolocks
client, counts = aiolocks.connect(sys.argv[1].replace("127.0.0.1", "localhost"), namespace=sys.argv[2]), []
for _ in range(10):
    with client, client.lock("x"):
        pass
    time.sleep(0.05)
    counts.append((len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))))
assert all(min(each[5:]) <= max(each[:2]) for each in zip(*counts)), counts
"""


@on_each_kind_of_server
def test_under_gevent_a_lock_may_be_the_first_wait_and_an_ended_worker_leaves_nothing(site, namespace):
    python(GEVENT_FIRST, site, namespace)


GEVENT_LAST = """
import sys, aiolocks
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2])
from gevent import monkey
monkey.patch_all(ssl=False)  # which is too late for that, and would say so
with client.lock("x", timeout=3):
    pass
"""


@pytest.mark.on("sqlite", "redis")
def test_gevent_may_patch_after_the_client_is_made_as_under_gunicorns_preload(site, namespace):
    python(GEVENT_LAST, site, namespace)


CHILD_KEEPS = """
import asyncio, multiprocessing, sys, aiolocks
client, holds = aiolocks.connect(sys.argv[1], namespace=sys.argv[2]), []
keep = lambda: holds.append(asyncio.run(client.lock("x").acquire()))
child = multiprocessing.get_context("fork").Process(target=keep)
child.start(), child.join()
with client.lock("x", timeout=3):
    assert child.exitcode == 0
"""


@pytest.mark.on("sqlite", "redis")
def test_a_child_of_multiprocessing_frees_what_it_holds_as_it_exits(site, namespace):
    python(CHILD_KEEPS, site, namespace)


GREENLETS_ANSWERED = """
from gevent import monkey
monkey.patch_all()
import sys, aiolocks, gevent
client = aiolocks.connect(sys.argv[1], namespace=sys.argv[2])

def work(name):
    for _ in range(5):
        with client.lock(name):
            pass

def refuse(*details):
    print("the worker scheduled a callback on the application's hub", file=sys.stderr)
    schedule(*details)

class Watched:  # those callbacks race with the hub's count of its watchers, which then raises LoopExit
    def __getattr__(self, name):
        return refuse if name == "run_callback_threadsafe" else getattr(loop, name)

loop = gevent.get_hub().loop
schedule, gevent.get_hub().loop = loop.run_callback_threadsafe, Watched()
gevent.joinall([gevent.spawn(work, str(number)) for number in range(20)], raise_error=True)
"""


@pytest.mark.on("redis")
def test_under_gevent_the_worker_leaves_the_applications_hub_alone(site, namespace):
    python(GREENLETS_ANSWERED, site, namespace)


@pytest.mark.on("memory")
def test_an_exit_that_was_looked_up_for_one_block_does_not_end_the_next(open_blocking):
    client, exits = open_blocking(), []
    for name in "ab":
        lock = client.lock(name)
        hold = lock.__enter__()
        exits.append(lock.__exit__)
    exits.pop(0)(None, None, None)
    assert is_free(client, "a")
    hold.check()
    exits.pop()(None, None, None)


TYPED = """
from collections.abc import Coroutine
from typing import Any, assert_type
import aiolocks

client = aiolocks.connect("memory://")

@client.locked("{number}")
def plain(number: int, *, note: str = "") -> bytes:
    with client, client.lock("x") as hold:
        assert_type(hold, aiolocks.Hold)
        return b""

@client.locked("{number}")
async def awaited(number: int) -> str:
    return ""

assert_type(plain(1, note=""), bytes)
later = assert_type(awaited(number=1), Coroutine[Any, Any, str])
plain("1")  # type: ignore[arg-type]
plain(1, other="")  # type: ignore[call-arg]
later = awaited("1")  # type: ignore[arg-type]
"""


@pytest.mark.heavy
def test_locked_keeps_a_functions_types(tmp_path):
    (path := tmp_path / "typed.py").write_text(TYPED)
    run = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
