"""A job that runs in one process at a time. Start several, and kill the one that prints.

Usage: AIOLOCKS_URL=redis://localhost python examples/singleton.py
"""

import asyncio
import os

import aiolocks


async def job(hold):
    while True:  # a loss cancels this, and the process stands again
        print(f"leading, in term {hold.fence}", flush=True)
        await asyncio.sleep(0.5)


async def main():
    async with aiolocks.connect(os.environ["AIOLOCKS_URL"], lease=2) as locks:
        await locks.run_as_leader("singleton", job)


if __name__ == "__main__":
    asyncio.run(main())
