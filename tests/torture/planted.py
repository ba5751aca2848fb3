"""Bugs planted in the client processes, to show that the checker can fail."""

import math
from collections.abc import Callable
from typing import NamedTuple

from aiolocks import timing
from aiolocks.backends.sql.database import SQL
from aiolocks.core.outbox import Outbox
from aiolocks.runtime.tasks import TaskBlock

from . import faults


def release_ignores_its_owner():
    SQL["sqlite_drop"] = SQL["sqlite_drop"].replace("ticket = $3", "(ticket = $3 OR granted)")


def validity_is_not_checked():
    timing.VALID = 1e6
    timing.FRESH = math.inf


def retry_places_a_second_ticket():
    from aiolocks.backends.zookeeper.queue import Queue

    Queue.find = Queue.create


def fence_restarts():
    last = "(SELECT coalesce(max(fence), $4 * 0) + 1 FROM aiolocks_tickets WHERE namespace = $1 AND name = $2)"
    SQL["sqlite_put"] = SQL["sqlite_put"].replace("$4", last)


def interruption_is_disabled():
    TaskBlock.interrupt = lambda block: None


def holders_are_never_renewed():
    Outbox.renew_all = lambda outbox: None


class Bug(NamedTuple):
    plant: Callable
    promise: str  # that it breaks
    site: str
    fault: Callable  # that brings it out; a step of the clock stands for none
    rounds: int


BUGS = {
    "owner": Bug(release_ignores_its_owner, "exclusion", "sqlite", faults.step_clock, 2),
    "validity": Bug(validity_is_not_checked, "exclusion", "redis", faults.freeze, 2),
    "retry": Bug(retry_places_a_second_ticket, "progress", "zookeeper", faults.lose_reply, 8),
    "fence": Bug(fence_restarts, "fences", "sqlite", faults.step_clock, 2),
    "interruption": Bug(interruption_is_disabled, "exclusion", "redis", faults.freeze, 2),
    "renewal": Bug(holders_are_never_renewed, "no needless loss", "redis", faults.step_clock, 4),
}
