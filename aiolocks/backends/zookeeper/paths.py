"""Names as paths, and tickets as the node names that Curator and kazoo understand."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from ...core.protocol import Ticket
from ...tickets import UNLIMITED, Kind

SHARED_ROOT = "aiolocks"  # stands in for the namespace's node where there is no namespace
LAST_SEQUENCE = 2**31 - 1  # the server's counter sticks here, or goes negative

_FIXED_BYTES = 4 + 1 + 40 + 11  # a length, a slash, the id, and a sequence that may have a sign
_MARKERS = {"mutex": "lock-", "write": "__WRIT__", "read": "__READ__"}
_TICKET = re.compile(
    r"(?:-twin(\d+),(\d+),(\d+))?(?:-([1-9]\d*)of(\d+))?(?:-limit(\d+))?"
    r"(?:-lock-|-?(?:__lock__|__WRIT__|(__READ__|__rlock__)))(-?\d+)$"
)
# Where Curator and earlier releases have a hyphen, a letter tells if it is reclaimed (r, s) and if it may stay (w, s).
_OURS = re.compile(r"_c_[0-9a-f]{8}(?:[vw]|[rs]([0-9a-f]{16}))")
_MARKED = r"lock-|__READ__|__WRIT__|limit[0-9]+-lock-|[1-9][0-9]*of[0-9]+-limit1-lock-"
_UNUSUAL = re.compile(rf"\n(?!_c_[0-9a-f]{{8}}[vw].{{27}}-(?:{_MARKED})[0-9]{{10}}\n)(.+)")
_LETTER, ID = 11, 39  # where that letter is, and where the id ends
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\U0010ffff]|/\.{0,2}(/|$)")


class Stay(NamedTuple):
    """What a twin's name tells. Times are in ms."""

    span: int  # from the twin's creation
    fence: int
    since: int  # when its ticket was placed


class Place(NamedTuple):
    """A ticket, or a ticket's twin, in a list of children. Places sort in queue order, a twin after its ticket."""

    sequence: int
    child: str
    limit: int
    permits: int
    revocable: bool = False  # its owner takes a change of its data to mean that it must go
    claim: int = 0  # the fence that it was reclaimed with, or 0
    may_stay: bool = False  # when it goes, a twin may be left in its place
    stay: Stay | None = None  # if it is a twin

    @property
    def id(self) -> str:
        """What a ticket shares with its twins alone."""
        return self.child[:ID] if self.revocable else self.child


def encode(name: str) -> str:
    """Any text as one path segment."""
    return name.replace(".", "%2E") if name in (".", "..") else quote(name, safe=":@,=+")


decode = unquote


def as_path(name: str) -> str:
    """A name that is meant as a path."""
    path = name if name.startswith("/") else f"/{name}"
    if _FORBIDDEN.search(path):
        raise ValueError(
            f"{name!r} is not a ZooKeeper path: it has an empty, '.' or '..' segment, or a character"
            " that ZooKeeper forbids"
        )
    return path


@lru_cache(maxsize=256)
def of_name(chroot: str, namespace: str, name: str) -> str:
    return f"{chroot}/{encode(namespace)}/{encode(name)}" if namespace else chroot + as_path(name)


def _marker(kind: Kind, limit: int, permits: int) -> str:
    """Other libraries see a semaphore's ticket as a mutex. So do earlier releases, if it takes several permits."""
    return _MARKERS.get(kind) or (f"{permits}of{limit}-limit1-lock-" if permits > 1 else f"limit{limit}-lock-")


def size(path: str, kind: Kind, limit: int, permits: int = 1) -> int:
    """The bytes that a ticket under this path takes in a list of paths."""
    return len(path.encode()) + len(_marker(kind, limit, permits)) + _FIXED_BYTES


def other_roots(chroot: str, path: str) -> list[str]:
    """Those of the other chroots through which a shared path can be reached."""
    return [f"{above}/{SHARED_ROOT}" for above in ["", *lineage(path)[:-1]] if above != chroot]


def child_prefix(owner: str, ticket: Ticket, claim: int, may_stay: bool) -> str:
    """All of a node's name but its sequence. Neither a claim nor a stay makes it longer."""
    marker = _marker(ticket.kind, ticket.limit, ticket.details.permits)
    if claim:
        return f"_c_{owner[:8]}{'rs'[may_stay]}{claim:016x}{owner[8:19]}-{marker}"
    return f"_c_{owner[:8]}{'vw'[may_stay]}{owner[8:12]}-{owner[12:16]}-{owner[16:]}-{ticket.number:012x}-{marker}"


def twin_of(child: str, stay: Stay) -> str:
    """It ends as its ticket's name does, so every library takes it for a ticket in the same place."""
    return f"{child[:ID]}-twin{stay.span},{stay.fence},{stay.since}{child[ID:]}"


@lru_cache(maxsize=512)  # the front of a busy queue is read again and again
def place(child: str) -> Place | None:
    ours = _OURS.match(child)
    if (found := _TICKET.search(child, ID if ours else 0)) is None:
        return None
    span, fence, since, permits, whole, share, reader, sequence = found.groups()
    position = min(int(sequence), LAST_SEQUENCE) if sequence[0] != "-" else LAST_SEQUENCE
    limit = UNLIMITED if reader else int(whole or share or 1) or 1
    if ours is None:
        return Place(position, child, limit, int(permits or 1))
    stay = Stay(int(span), int(fence), int(since)) if span else None
    may_stay = child[_LETTER] in "ws" and not stay
    return Place(position, child, limit, int(permits or 1), True, int(ours[1] or "0", 16), may_stay, stay)


def stay_of(child: str) -> Stay | None:
    """Its stay, if it is a twin."""
    found = place(child) if child.startswith("-twin", ID) else None
    return found.stay if found else None


def is_of_an_earlier_release(child: str) -> bool:
    """Its id ends in the ticket's number, where Curator's is random."""
    return bool(re.match(r"_c_[0-9a-f-]{24}0000[0-9a-f]{8}-", child)) and not _OURS.match(child)


def unusual(children: list[str]) -> list[str]:
    """All but the plain tickets of this release, whose names end in a sequence of ten digits."""
    return _UNUSUAL.findall("\n".join(["", *children, ""]))


def places(children: Iterable[str]) -> list[Place]:
    return sorted(filter(None, map(place, children)))


def lineage(path: str) -> list[str]:
    """The path's ancestors from the top down, and then itself."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts) + 1)]
