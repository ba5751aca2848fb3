"""A queue as it was last listed, less the tickets that are known to have gone since.

Tickets only ever join the back, so a view can only overstate what is ahead of any ticket in it. The one exception is
a twin, which takes its ticket's place; see twins.py.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import filterfalse, groupby, islice, tee
from operator import add, attrgetter, itemgetter

from ...tickets import UNLIMITED, count_granted
from . import paths
from .paths import Place

_LIMIT, _PERMITS, _WEIGHT = attrgetter("limit"), attrgetter("permits"), attrgetter("limit", "permits")
_DIGITS = 10  # of a sequence
_CHILD, _SUFFIX = itemgetter(slice(_DIGITS, None)), itemgetter(slice(-_DIGITS, None))
_ID = itemgetter(slice(paths.ID))
_POSTER = re.compile(rb"front((?: \d{1,10})+)")


def granted(places: Iterable[Place]) -> int:
    one, other = tee(places)
    return count_granted(map(_LIMIT, one), map(_PERMITS, other))


def _key(place: Place) -> str:
    """Its sequence and then its name. A long list of these is made and sorted much faster than one of pairs."""
    return f"{place.sequence:010}{place.child}"


@lru_cache(maxsize=512)
def _weigh(marker: str) -> tuple[int, int]:
    like = paths.place(f"{marker}0")
    assert like is not None
    return _WEIGHT(like)


class _Weights(dict[str, tuple[int, int]]):
    """Limits and permits, by key. Those of the usual names are read when they are first needed."""

    def __missing__(self, key: str) -> tuple[int, int]:
        weight = self[key] = _weigh(key[_DIGITS + paths.ID : -_DIGITS])
        return weight


class View:
    """It has one place for each ticket, so a twin counts only once its ticket has gone.

    A queue may be long, and have many holders. So the usual names are parsed only once for each run of like tickets.
    """

    __slots__ = ("_asked", "_blockers", "_last", "_left", "_order", "_twinned", "_weights", "listed", "unusual")

    def __init__(self, children: list[str]) -> None:
        others = paths.unusual(children)
        usual = list(filterfalse(set(others).__contains__, children)) if others else children
        order = self._order = list(map(add, map(_SUFFIX, usual), usual, strict=True))
        self.unusual = paths.places(others) if others else []
        self._twinned: set[str] = set()
        self._left: set[str] = set()  # keys of tickets that have gone, and are counted for the twins that they may have
        self._weights = _Weights()
        self._asked: tuple[Place, int, int] | None = None
        self._blockers: list[str] = []
        if self.unusual:
            if twins := {each.id for each in self.unusual if each.stay}:
                ids = [*map(_ID, usual), *(each.id for each in self.unusual if not each.stay)]
                self._twinned = twins.intersection(ids)
            self.unusual = [each for each in self.unusual if not (each.stay and each.id in self._twinned)]
            self._weights.update((_key(each), _WEIGHT(each)) for each in self.unusual)
            order += self._weights
        order.sort()
        self._last = int(order[-1][:_DIGITS]) if order else -2  # the highest sequence that it accounts for
        self.listed = len(order)

    def __iter__(self) -> Iterator[Place]:
        return filter(None, map(paths.place, map(_CHILD, self._order)))

    def __contains__(self, place: Place) -> bool:
        return self.after(self._index(place)) == place.child != ""

    def _index(self, place: Place) -> int:
        return bisect_left(self._order, _key(place))

    def may_stay(self, place: Place) -> bool:
        """Whether a twin may be left in its place when it goes."""
        return place.may_stay or place.id in self._twinned

    def after(self, count: int) -> str:
        """The child that has so many ahead of it, if there is one."""
        return _CHILD(self._order[count]) if 0 <= count < len(self._order) else ""

    def ahead_of(self, place: Place) -> str:
        """The child directly ahead, if that is known."""
        return self.after(self._index(place) - 1) if place in self else ""

    def extend(self, place: Place) -> None:
        """Add a new ticket, if nobody has joined in between."""
        if place.sequence == self._last + 1:
            self._last = place.sequence
            self._order.append(_key(place))

    def remove(self, place: Place) -> None:
        if place in self:
            self._weights.pop(self._order.pop(self._index(place)), None)

    def leave(self, place: Place) -> None:
        """It has gone, but only a list can show that no twin has taken its place. So it still counts."""
        self._left.add(_key(place))

    def _fitting(self, keys: Iterable[str]) -> int:
        """What `granted` gives for these, in one step for each run of like tickets."""
        count, taken, tightest = 0, 0, UNLIMITED
        for (limit, permits), run in groupby(map(self._weights.__getitem__, keys)):
            tightest = min(tightest, limit)
            room = max(tightest - taken, 0) // permits
            if (length := len(list(islice(run, room + 1)))) > room:
                return count + room
            count, taken = count + length, taken + length * permits
        return count

    def front(self) -> list[str]:
        """The children that are granted."""
        return list(map(_CHILD, self._order[: self._fitting(self._order) if len(self._order) > 1 else 1]))

    def blockers(self, waiter: Place) -> list[str]:
        """Tickets ahead of a waiter, as few and as near as may be, one of which must go before it can be granted.

        There are none if the view lacks it, or grants it, or would but for those that have left.
        """
        if len(self._order) < 2 or waiter not in self:
            return []
        index = self._index(waiter)
        # Those ahead can only be removed or leave, so these two counts show any change among them.
        if (asked := (waiter, index, len(self._left))) != self._asked:
            self._asked, self._blockers = asked, self._find_blockers(waiter, index)
        return self._blockers

    def _find_blockers(self, waiter: Place, index: int) -> list[str]:
        passed = self._order[index::-1]
        if self._left:
            passed = list(filterfalse(self._left.__contains__, passed))
        if (fitting := self._fitting(passed)) == len(passed):
            return []
        del passed[fitting + 1 :]
        farthest = paths.place(_CHILD(passed[-1]))
        if fitting > 1 and farthest and farthest.limit < waiter.limit:  # then fewer of the others may be needed
            passed.insert(1, passed.pop())
            del passed[self._fitting(passed) + 1 :]
        return list(map(_CHILD, passed[1:]))

    def poster(self, count: int) -> bytes:
        """It says that up to the last of so many sequences, no others are left. Once true, that stays true."""
        return b"front" + b"".join(b" %d" % int(each[:_DIGITS]) for each in self._order[:count])

    def heed(self, poster: bytes) -> None:
        if found := _POSTER.fullmatch(poster):
            left = set(map(int, found[1].split()))
            end = bisect_left(self._order, f"{max(left):010}")
            self._order[:end] = [each for each in self._order[:end] if int(each[:_DIGITS]) in left]
