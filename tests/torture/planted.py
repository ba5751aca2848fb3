"""Bugs planted in the client processes, to show that the checker can fail."""

import math

from aiolocks import claim
from aiolocks.backends.sql.database import SQL


def release_ignores_its_owner():
    SQL["sqlite_drop"] = SQL["sqlite_drop"].replace("ticket = $3", "(ticket = $3 OR granted)")


def validity_is_not_checked():
    claim.VALID = 1e6
    claim.FRESH = math.inf


def retry_places_a_second_ticket():
    from aiolocks.backends.zookeeper.queue import Queue

    def resume(queue, channel, nodes, original=Queue.resume):
        for node in nodes:
            node.in_doubt = False
        original(queue, channel, nodes)

    Queue.resume = resume


def fence_restarts():
    last = "(SELECT coalesce(max(fence), $4 * 0) + 1 FROM aiolocks_tickets WHERE namespace = $1 AND name = $2)"
    SQL["sqlite_put"] = SQL["sqlite_put"].replace("$4", last)


# The site and the faults that bring each out, and the promise that it breaks.
BUGS = {
    "owner": ("sqlite", release_ignores_its_owner, ["step_clock"], "exclusion"),
    "validity": ("redis", validity_is_not_checked, ["stop"], "exclusion"),
    "retry": ("zookeeper", retry_places_a_second_ticket, ["lose_reply"], "progress"),
    "fence": ("sqlite", fence_restarts, ["step_clock"], "fences"),
}
