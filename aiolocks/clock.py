"""The clocks. Nobody can set them, and tools that freeze `time.monotonic` in users' tests leave them alone."""

import sys
import time
from functools import partial

if sys.platform == "linux":

    def now() -> float:
        """Seconds, counting a suspend, since the server's leases run on while this machine sleeps."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    uptime = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    uptime = partial(time.monotonic)
    now = partial(time.clock_gettime, time.CLOCK_MONOTONIC) if sys.platform == "darwin" else uptime
