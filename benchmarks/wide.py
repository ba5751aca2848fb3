"""Every kind of lock, every interface and other shapes of load, on each back end."""

import asyncio
import time
from functools import partial

import aiolocks
from tests.lab.relay import Relay

from .contenders import OURS, PEERS, Contender, ours
from .workloads import FAN, HOT, SOLO, Workload, measure

CROWD = Workload("crowd", 1, 1000)


def survey(site, seconds):
    def cell(workload, url=site.url, contender=None, **options):
        contender = contender or Contender("aiolocks", partial(ours, **options))
        return f"{measure(contender, url, workload, seconds).rate:,.0f}"

    figures = {}
    for kind in ("mutex", "write", "read", "semaphore", "lock_all"):
        refused = site.name == "redlock" and kind not in ("mutex", "lock_all")
        title = {"lock_all": "lock_all of 2", "semaphore": "semaphore of 1"}.get(kind, kind)
        figures[f"fan, {title}"] = "" if refused else cell(FAN, kind=kind)
    for interface in ("acquire", "try_acquire"):
        figures[f"fan, {interface}()"] = cell(FAN, interface=interface)
    figures |= asyncio.run(_in_one_process(site, seconds))
    figures["1,000 tasks, each its own name"] = cell(CROWD)
    peer = site.name in PEERS and PEERS[site.name][0]
    for title, contender in (("", OURS), (", first peer", peer)):
        for workload in (SOLO, HOT):
            key = f"{workload.name}, 1 ms away{title}"
            figures[key] = ""
            if site.ports and peer:
                with Relay(site) as relay:
                    relay.lag = 0.0005
                    figures[key] = cell(workload, relay.url, contender)
    return figures


async def rate(cycle, tasks, seconds, each=1):
    end = time.perf_counter() + seconds

    async def repeat(number):
        count = 0
        while time.perf_counter() < end:
            await cycle(number)
            count += each
        return count

    began = time.perf_counter()
    counts = await asyncio.gather(*map(repeat, range(tasks)))
    return f"{sum(counts) / (time.perf_counter() - began):,.0f}"


async def through(lock, number=None):
    async with lock:
        await asyncio.sleep(0)


async def _in_one_process(site, seconds):
    async with aiolocks.connect(site.url) as client:

        @client.locked("name{number}")
        async def decorated(number):
            pass

        figures = {"fan, decorator": await rate(decorated, 64, seconds)}
        for size in (100, 10_000):
            lock = client.lock_all(map(str, range(size)))
            figures[f"lock_all of {size:,}, in names"] = await rate(partial(through, lock), 1, seconds, size)
        while await client.names():  # an exit waits less than a second for its withdrawals
            await asyncio.sleep(0.1)
        await asyncio.sleep(3 * (site.name == "zookeeper"))  # while it removes the idle paths
        for title, make in {
            "200 tasks on a semaphore of 20": lambda: client.semaphore("x", 20),
            "2,000 readers of one name": lambda: client.rwlock("x").read,
        }.items():
            tasks = int(title.split()[0].replace(",", ""))
            figures[title] = "" if site.name == "redlock" else await rate(partial(through, make()), tasks, seconds)
        return figures
