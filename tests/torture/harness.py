"""Runs clients against one site through rounds of faults."""

import array
import asyncio
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import aiolocks

from ..lab import sites
from ..lab.install import ROOT
from ..lab.relay import Relay
from . import faults
from .checker import Verdict, check
from .client import NAMES

LEASE = 1.0
CLIENTS = 4
# A lease and a second for the dead, a ZooKeeper tick, and a second for somebody to choose each name.
RECOVERY = LEASE + 1 + 0.25 + 1
SERVER_RECOVERY = RECOVERY + 3  # and an election, or the pause after an empty restart


class Process:
    lease = LEASE

    def __init__(self, site, relay, folder, seed, bug):
        self.relay, self.starts = relay, 0
        self.options = {"url": (relay or site).url, "folder": str(folder), "lease": LEASE, "bug": bug}
        self.options["mutex_only"] = site.name == "redlock"
        self.seed = seed
        self.start()

    def start(self):
        self.starts += 1
        options = json.dumps({**self.options, "seed": f"{self.seed} {self.starts}"})
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.torture.client", options],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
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
            recent = [fault for fault in self.faults if fault[0] <= violation.moment][-CLIENTS:]
            lines += [f"  broken: {violation.promise}", *(f"    {event}" for event in violation.events[:6])]
            lines += [f"    after {what} {began:.4f} to {ended:.4f}" for began, ended, what in recent]
        return "\n".join(lines)


def torture(name, seed, count, bug=None, only=None, rest=0.2):
    """Inject at least `count` faults, of those named in `only` if given, resting between rounds."""
    rng, injected, calms = random.Random(f"{name} {seed}"), [], []

    def inject(fault, victim, fault_seed):
        began, whom = monotonic(), f" of {victim.process.pid}" if isinstance(victim, Process) else ""
        fault(random.Random(fault_seed), victim)
        injected.append((began, monotonic(), fault.__name__ + whom))

    def calm(seconds):
        calms.append((now := monotonic(), seconds))
        while min(array.array("d", (folder / "entered").read_bytes())) < now:
            if monotonic() > now + seconds:
                return False
            time.sleep(0.02)
        time.sleep(rest)
        return True

    with contextlib.ExitStack() as stack:
        site = stack.enter_context(sites.running(name, **({"replicas": 1} if name == "cluster" else {})))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "entered").write_bytes(bytes(8 * len(NAMES)))
        clients = []
        for index in range(CLIENTS):
            relay = stack.enter_context(Relay(site)) if site.ports and index % 2 else None
            clients.append(Process(site, relay, folder, f"{seed} {index}", bug))
            stack.callback(clients[-1].kill)
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        of_servers = [] if only else rng.sample(faults.OF_SERVERS[name], len(faults.OF_SERVERS[name]))
        moving = calm(SERVER_RECOVERY)
        while moving and len(injected) < count:
            if of_servers and len(calms) % 6 == 2:
                of_servers.append(of_servers.pop(0))
                inject(of_servers[-1], site, rng.random())
                moving = calm(SERVER_RECOVERY)
                continue
            plan = []
            for client in rng.sample(clients, rng.randint(2, CLIENTS)):
                possible = faults.OF_PROCESSES + faults.OF_LINKS * 2 * bool(client.relay)
                if possible := [fault for fault in possible if not only or fault.__name__ in only]:
                    plan.append((rng.choice(possible), client, rng.random()))
            list(pool.map(lambda each: inject(*each), plan))
            moving = calm(RECOVERY)
        time.sleep(LEASE + 0.25)  # for the tickets of the last to be killed
        for client in clients:
            client.process.terminate()
            client.expect(b"idle\n")
        left_behind = asyncio.run(_left_behind(site.url, folder.name))
        return Run(name, seed, injected, check(folder, NAMES, calms, left_behind))


async def _left_behind(url, namespace):
    """What stands on the server while the clients are idle but open, well before it could expire."""
    async with aiolocks.connect(url, namespace=namespace) as client:
        await asyncio.sleep(LEASE / 4)
        return [await client.inspect(name) for name in await client.names()]
