"""Runs clients against one site through rounds of faults."""

import array
import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException

import aiolocks

from ..lab import sites
from ..lab.install import ROOT
from ..lab.relay import Relay
from . import faults
from .checker import BEAT, EVERYONE, LEASE, STALL, Outage, Verdict, check
from .client import NAMES

CLIENTS = 4
# A lease and a second for the dead, a ZooKeeper tick, and a second for somebody to choose each name.
RECOVERY = LEASE + 1 + 0.25 + 1
SERVER_RECOVERY = RECOVERY + 3  # and an election, or the pause after an empty restart


class Process:
    def __init__(self, site, relay, folder, seed, bug):
        self.relay, self.starts = relay, 0
        self.options = {"url": (relay or site).url, "folder": str(folder), "bug": bug}
        self.options["mutex_only"] = site.name == "redlock"
        self.seed = seed
        self.launch()

    def launch(self):
        self.starts += 1
        options = json.dumps({**self.options, "seed": f"{self.seed} {self.starts}"})
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.torture.client", options],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def start(self):
        self.launch()
        self.expect(b"ready\n")

    def expect(self, line):
        if self.process.stdout.readline() != line:
            raise RuntimeError("a client has crashed")

    def kill(self):
        self.process.kill()
        self.process.communicate()


@dataclass
class Run:
    site: str
    seed: int
    faults: list  # (began, ended, what)
    verdict: Verdict

    def explain(self):
        lines = [f"{self.site}, seed {self.seed}: {len(self.verdict.violations)} violations"]
        for violation in self.verdict.violations[:3]:
            recent = [fault for fault in self.faults if fault[0] <= violation.moment][-CLIENTS - 1 :]
            lines += [f"  broken: {violation.promise}", *(f"    {event}" for event in violation.events[:6])]
            lines += [f"    after {what} {began:.4f} to {ended:.4f}" for began, ended, what in recent]
        return "\n".join(lines)


@contextlib.contextmanager
def _watching(outages, probes):
    """Record each time that a probe is slow. One that returns nothing has measured nothing."""

    def watch(probe):
        woke = monotonic()
        while not done.wait(BEAT):
            began, measured, woke = woke, probe(), monotonic()
            if measured and woke - began > STALL:
                outages.append(Outage(began, woke))

    done = threading.Event()
    with ThreadPoolExecutor(len(probes)) as pool:
        watchers = [pool.submit(watch, probe) for probe in probes]
        try:
            yield
        finally:
            done.set()
        for watcher in watchers:
            watcher.result()


def _probes(site, stack):
    """Of this process, which carries the relays; of the disk, which a commit waits for; and of an ensemble's members,
    which on few cores can take most of a lease over a write."""

    def sync(file):
        os.pwrite(file.fileno(), b".", 0)
        os.fsync(file.fileno())
        return True

    def write(member):
        with contextlib.suppress(KazooException):
            return member.connected and member.set("/", b"")

    yield lambda: True
    if site.name in ("sqlite", "postgres", "pgbouncer", "mariadb", "mysql"):
        yield partial(sync, stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    for server in site.servers if site.name == "ensemble" else ():
        member = KazooClient(server.url.partition("//")[2], connection_retry={"max_tries": -1, "backoff": 1})
        member.logger.setLevel(logging.ERROR)
        member.start()
        stack.callback(member.close)
        stack.callback(member.stop)
        yield partial(write, member)


def _plans(rng, site, clients, only):
    """Each round's (fault, victim) pairs. Every second round takes the next of the servers' faults too."""
    of_servers = [] if only else rng.sample(faults.OF_SERVERS[site.name], len(faults.OF_SERVERS[site.name]))
    for of_server in itertools.cycle([each for fault in of_servers for each in (None, fault)] or [None]):
        plan = [(of_server, site)] if of_server else []
        barred = faults.DISCONNECTING if of_server in faults.EMPTYING else ()
        for client in clients if only else rng.sample(clients, rng.randint(2, CLIENTS)):
            possible = faults.OF_PROCESSES + faults.OF_LINKS * 2 * bool(client.relay)
            if possible := [fault for fault in possible if fault not in barred and (not only or fault in only)]:
                plan.append((rng.choice(possible), client))
        yield plan


def torture(name, seed, *, rounds=None, seconds=inf, rest=0.2, bug=None, only=None):
    """Inject faults for so many `rounds` or `seconds`, resting after each round.

    With `only`, every round gives one of those faults to each client that can have it.
    """
    rng, injected, outages, calms = random.Random(f"{name} {seed}"), [], [], []

    def inject(fault, victim, fault_seed):
        own = random.Random(fault_seed)
        time.sleep(own.uniform(0, 0.2) * LEASE)  # so that a round's faults begin in any order
        began, pid = monotonic(), victim.process.pid if isinstance(victim, Process) else EVERYONE
        parts = fault(own, victim)
        injected.append((began, ended := monotonic(), f"{fault.__name__} of {pid or name}"))
        if fault in faults.OUTAGES:
            for start, end in parts or [(began, ended)]:
                outages.append(Outage(start, min(end, ended), pid))

    def calm(bound):
        calms.append((now := monotonic(), bound))
        while min(array.array("d", (folder / "ran").read_bytes())) < now:
            if monotonic() > now + bound:
                return False
            time.sleep(BEAT)
        time.sleep(rest)
        return True

    with contextlib.ExitStack() as stack:
        site = stack.enter_context(sites.running(name, **({"replicas": 1} if name == "cluster" else {})))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "ran").write_bytes(bytes(8 * len(NAMES)))
        clients = []
        with _watching(outages, list(_probes(site, stack))):
            for index in range(CLIENTS):
                relay = stack.enter_context(Relay(site)) if site.ports and index % 2 else None
                clients.append(Process(site, relay, folder, f"{seed} {index}", bug))
                stack.callback(clients[-1].kill)
            for client in clients:
                client.expect(b"ready\n")
            pool = stack.enter_context(ThreadPoolExecutor(CLIENTS + 1))
            deadline, moving = monotonic() + seconds, calm(SERVER_RECOVERY)
            for plan in itertools.islice(_plans(rng, site, clients, only), rounds):
                if not moving or monotonic() > deadline:
                    break
                for injection in [pool.submit(inject, *pair, rng.random()) for pair in plan]:
                    injection.result()
                moving = calm(SERVER_RECOVERY if any(victim is site for _, victim in plan) else RECOVERY)
            if not only or faults.kill in only:
                time.sleep(LEASE + 0.25)  # for the tickets of the last to be killed
            for client in clients:
                client.process.terminate()
                client.expect(b"idle\n")
            left_behind = asyncio.run(_left_behind(site.url, folder.name))
        # A process that stands still inside a transaction keeps SQLite's file from all the others.
        verdict = check(folder, NAMES, calms, outages, left_behind, stalls_spread=name == "sqlite")
        return Run(name, seed, sorted(injected), verdict)


async def _left_behind(url, namespace):
    """What stands on the server while the clients are idle but open, well before it could expire."""
    async with aiolocks.connect(url, namespace=namespace) as client:
        await asyncio.sleep(LEASE / 4)
        return [await client.inspect(name) for name in await client.names()]
