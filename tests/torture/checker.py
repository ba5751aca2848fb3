"""Reads what the clients and the harness recorded, and says which promises were broken."""

import json
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class Hold:
    who: str
    name: str
    limit: int
    fence: int
    entered: float
    valid: float  # the last moment at which its holder had reason to trust it
    outcome: str

    def __str__(self):
        span = f"{self.entered:.4f} to {self.valid:.4f}"
        return f"{self.who} held {self.name} {span}, limit {self.limit}, fence {self.fence}: {self.outcome}"


@dataclass
class Violation:
    promise: str
    moment: float
    events: list


@dataclass
class Verdict:
    holds: int
    losses: int
    violations: list


def check(folder, names, calms, left_behind):
    """`calms` are (moment, seconds): all was mended then, and each name must be entered within that long."""
    by_name, violations, entries, holds, losses = defaultdict(list), [], {}, 0, 0
    for log in folder.glob("*.log"):
        for kind, moment, who, *details in map(json.loads, log.read_text().splitlines()):
            if kind == "bug":
                violations.append(Violation("no errors", moment, [who]))
            elif kind == "enter":
                entries[who] = moment, *details
                holds += 1
            else:
                (entered, limit, fences), (valid, lost, outcome) = entries.pop(who), details
                losses += outcome == "LockLost"
                if lost and outcome == "ok":
                    violations.append(
                        Violation("loss is reported", moment, [f"{who} was lost, and its block succeeded"])
                    )
                if valid is not None:
                    for name, fence in fences.items():
                        by_name[name].append(Hold(who, name, limit, fence, entered, valid, outcome))
    for name in names:
        ordered = sorted(by_name[name], key=lambda hold: hold.entered)
        violations += [*_exclusion(ordered), *_fences(ordered), *_progress(name, ordered, calms)]
    if left_behind:
        violations.append(Violation("nothing is left", float("inf"), left_behind))
    return Verdict(holds, losses, sorted(violations, key=lambda violation: violation.moment))


def _exclusion(holds):
    """By the grant rule, those inside at any moment are no more than the least of their limits."""
    inside = []
    for hold in holds:
        inside = [other for other in inside if other.valid > hold.entered] + [hold]
        if len(inside) > min(other.limit for other in inside):
            yield Violation("exclusion", hold.entered, inside)


def _fences(holds):
    highest = last_exclusive = None
    for hold in holds:
        floor = highest if hold.limit == 1 else last_exclusive
        if floor is not None and hold.fence <= floor.fence:
            yield Violation("fences", hold.entered, [floor, hold])
        if highest is None or hold.fence > highest.fence:
            highest = hold
        if hold.limit == 1:
            last_exclusive = hold


def _progress(name, holds, calms):
    for moment, seconds in calms:
        index = bisect_left(holds, moment, key=lambda hold: hold.entered)
        if index == len(holds) or holds[index].entered > moment + seconds:
            late = f"nobody entered {name} within {seconds:g} s of {moment:.4f}"
            yield Violation("progress", moment, [late, *holds[max(0, index - 1) : index + 1]])
