"""A holder that pauses past its lease wakes up and writes; the database refuses it by its fence.

Usage: AIOLOCKS_URL=redis://localhost python examples/fenced_write.py
"""

import asyncio
import os
import sqlite3
import threading

import aiolocks

locks = aiolocks.connect(os.environ["AIOLOCKS_URL"], lease=1)
database = sqlite3.connect(":memory:", check_same_thread=False)
database.executescript("CREATE TABLE report (author, fence); INSERT INTO report VALUES ('nobody', 0)")
overtaken = threading.Event()


def write(author, fence):
    stored = database.execute("UPDATE report SET author = ?, fence = ? WHERE fence <= ?", (author, fence, fence))
    print(f"{author}'s write was {'stored' if stored.rowcount else 'refused'}")


async def successor():
    async with locks.lock("report") as hold:
        write("the successor", hold.fence)
    overtaken.set()


async def sleeper():
    try:
        async with locks.lock("report") as hold:
            threading.Thread(target=asyncio.run, args=[successor()]).start()
            overtaken.wait()  # blocks this loop, as a suspended machine or a long collection would
            write("the sleeper", hold.fence)
    except aiolocks.LockLost as loss:
        print(loss)


if __name__ == "__main__":
    asyncio.run(sleeper())
