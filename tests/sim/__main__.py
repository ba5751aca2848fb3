"""Usage: python -m tests.sim FIRST [END]. One seed prints its history."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .history import summary, verdict_on

if __name__ == "__main__":
    if len(sys.argv) == 2:
        _, verdict, events = verdict_on(int(sys.argv[1]))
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
