"""Runs a command for `aiolocks run`, and outlives it long enough to stop all that the command started.

Usage: keeper.py FD GRACE COMMAND... Each order read from FD is a number: the negative of a signal to
forward, or else the moment until which the command may run. Its end means that aiolocks was killed.
All stay in one process group, so the terminal is theirs.
"""

import ctypes
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ORDER = struct.Struct("d")
LOST = 76
ENDING = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
FORWARDED = (*ENDING, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def parents() -> dict[int, int]:
    if sys.platform != "linux":
        lister = subprocess.Popen(["ps", "-axo", "pid=,ppid="], stdout=subprocess.PIPE)
        numbers = list(map(int, lister.communicate()[0].split()))
        return {pid: parent for pid, parent in zip(numbers[::2], numbers[1::2], strict=True) if pid != lister.pid}
    found = {}
    for status in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            found[int(status.name)] = int((status / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return found


def signal_descendants(number: int) -> bool:
    """Returns whether there were any."""
    known, family, reached = parents(), [os.getpid()], False
    for elder in family:
        family += [pid for pid, parent in known.items() if parent == elder]
    for pid in family[1:]:
        with suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def stop_descendants(grace: float) -> None:
    deadline = time.monotonic() + grace
    if grace and signal_descendants(signal.SIGTERM):
        while time.monotonic() < deadline and signal_descendants(0):
            time.sleep(0.01)
    while signal_descendants(signal.SIGKILL):
        time.sleep(0.005)


def main(orders: int, grace: float, command: list[str]) -> None:
    heard: dict[int, float] = {}
    for each in FORWARDED:
        if signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, lambda number, frame: heard.update({number: time.monotonic()}))
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon is still a descendant
    os.set_inheritable(orders, False)
    try:
        child = subprocess.Popen(command, close_fds=False, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL))
    except OSError as error:
        print(f"aiolocks: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    ending, asked_to_end = threading.Lock(), threading.Event()

    def reap() -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == child.pid:
                    threading.Thread(target=finish, args=[os.waitstatus_to_exitcode(status)]).start()

    def finish(code: int) -> None:
        with ending:
            if asked_to_end.is_set() or heard.keys() & ENDING:  # a shell goes without waiting for its jobs
                stop_descendants(grace)
            os._exit(code if code >= 0 else 128 - code)

    threading.Thread(target=reap, daemon=True).start()
    deadline, order = None, b""
    while select.select([orders], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
        if not (order := os.read(orders, ORDER.size)):
            break
        [value] = ORDER.unpack(order)
        if value > 0:
            deadline = value
        elif time.monotonic() - heard.get(number := int(-value), -1) > 0.5:
            # One that came here too went to the whole group, as Ctrl-C does, and the command has it.
            if number in ENDING:
                asked_to_end.set()
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)
    with ending:
        stop_descendants(grace if order else 0)
        os._exit(LOST)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
