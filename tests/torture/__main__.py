import argparse
import random
import sys

from ..lab.install import CONDA, newer_redis
from .faults import OF_SERVERS
from .harness import torture

parser = argparse.ArgumentParser(prog="python -m tests.torture")
available = [name for name in OF_SERVERS if name not in CONDA or newer_redis(name)]
parser.add_argument("--sites", nargs="+", choices=available, default=available)
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--faults", type=int, default=95, help="for each site")
options = parser.parse_args()

print(
    f"Seed {options.seed}.\n\n| site | holds | losses reported | faults | violations |\n| --- |{' ---: |' * 4}",
    flush=True,
)
rows, failures = [], []
for name in options.sites:
    run = torture(name, options.seed, options.faults, rest=1.5)
    rows.append([run.verdict.holds, run.verdict.losses, len(run.faults), len(run.verdict.violations)])
    print(f"| {name} | {' | '.join(f'{figure:,}' for figure in rows[-1])} |", flush=True)
    failures += [run.explain()] * bool(run.verdict.violations)
print(f"| all | {' | '.join(f'{sum(column):,}' for column in zip(*rows, strict=True))} |")
sys.exit("\n".join(failures) or None)
