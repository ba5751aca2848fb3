"""The clocks. Nobody can set them, and tools that freeze `time.monotonic` in users' tests leave them alone."""

import sys
import time
from functools import partial

# `now` counts a suspend, since the server's leases run on while this machine sleeps. `uptime` need not.
if sys.platform == "linux":
    now, uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME), partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    uptime = partial(time.monotonic)
    now = partial(time.clock_gettime, time.CLOCK_MONOTONIC) if sys.platform == "darwin" else uptime
