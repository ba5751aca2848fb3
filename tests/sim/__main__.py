"""Usage: python -m tests.sim FIRST [END]. One seed prints its history."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .history import History
from .world import Violation


def judge(seed):
    history, verdict = History(seed), None
    try:
        history.run()
    except Violation as violation:
        verdict = f"seed {seed}: {violation}"
    figures = {"holds": history.judge.holds, "losses": history.judge.losses, "faults": len(history.judge.faults)}
    return Counter(histories=1, violations=bool(verdict), **figures), verdict, history.world.history


def summary(seed):
    return judge(seed)[:2]


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _, verdict, events = judge(int(sys.argv[1]))
        for moment, *words in events:
            print(f"{moment:9.4f}", *words)
        sys.exit(verdict)
    total = Counter()
    with ProcessPoolExecutor() as pool:
        for figures, verdict in pool.map(summary, range(*map(int, sys.argv[1:])), chunksize=100):
            total.update(figures)
            print(verdict, flush=True) if verdict else None
    print(", ".join(f"{count:,} {what}" for what, count in total.items()))
    sys.exit(total["violations"] > 0)
