"""The demo on a throwaway Redis and a throwaway ZooKeeper."""

import subprocess
import sys

from . import sites
from .install import ROOT

for name in ("redis", "zookeeper"):
    with sites.running(name) as site:
        subprocess.run([sys.executable, ROOT / "examples/demo.py", site.url], check=True)
