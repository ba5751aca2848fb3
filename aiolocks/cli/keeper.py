"""Runs a command for `aiolocks run`, and outlives it long enough to stop all that the command started.

Usage: keeper.py FD GRACE COMMAND... Each byte read from FD is a signal to forward, or 0 for a lost
lock. Its end means that aiolocks was killed. All stay in one process group, so the terminal is theirs.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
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
    ending = threading.Lock()

    def reap() -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == child.pid and ending.acquire(blocking=False):
                    code = os.waitstatus_to_exitcode(status)
                    os._exit(code if code >= 0 else 128 - code)

    threading.Thread(target=reap, daemon=True).start()
    while (order := os.read(orders, 1)) and order[0]:
        # One that came here too went to the whole group, as Ctrl-C does, and the command has it.
        if time.monotonic() - heard.pop(order[0], -1) > 0.5:
            os.kill(child.pid, order[0])
    ending.acquire()
    deadline = time.monotonic() + grace
    if order and signal_descendants(signal.SIGTERM):
        while time.monotonic() < deadline and signal_descendants(0):
            time.sleep(0.01)
    while signal_descendants(signal.SIGKILL):
        time.sleep(0.005)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
