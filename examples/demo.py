"""Four processes take turns at one counter, first with no lock and then with one.

Usage: python examples/demo.py [URL]. With no URL, the lock is in a temporary SQLite file.
"""

import asyncio
import multiprocessing
import sys
import tempfile
from contextlib import nullcontext

import aiolocks

PROCESSES, TURNS = 4, 4


async def add(url, number, counter, together):
    async with aiolocks.connect(url, label=f"process {number}") as locks:
        for locked in (False, True):
            await asyncio.to_thread(together.wait)
            for _ in range(TURNS):
                async with locks.lock("demo") if locked else nullcontext() as hold:
                    value = counter[locked]
                    await asyncio.sleep(0.05)
                    counter[locked] = value + 1
                    if hold:
                        print(f"process {number} counts {value + 1:2}  (fence {hold.fence})", flush=True)


def work(*arguments):
    asyncio.run(add(*arguments))


async def greet(url):
    async with aiolocks.connect(url) as locks:
        print(f"{PROCESSES} processes share a lock through {locks!r}", flush=True)


def main(url):
    try:
        asyncio.run(greet(url))
    except (aiolocks.LockError, ValueError) as error:
        sys.exit(str(error))
    context = multiprocessing.get_context("spawn")
    counter, together = context.RawArray("i", 2), context.Barrier(PROCESSES, timeout=30)
    workers = [context.Process(target=work, args=(url, n + 1, counter, together)) for n in range(PROCESSES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(f"Of {PROCESSES * TURNS} updates, {counter[False]} survived with no lock and {counter[True]} with it.")
    sys.exit(counter[True] != PROCESSES * TURNS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{folder}/locks.db")
