"""This client's nodes under one lock's path, and what it knows of the others there."""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate, filterfalse, takewhile
from math import inf
from operator import attrgetter

from ... import timing
from ...core.protocol import AGAIN, GONE, REVOKED, WITHDRAWN, Granted, Queued, Result, Ticket
from ...errors import BackendError
from . import page, paths
from .connection import (
    BAD_VERSION,
    CHILDREN,
    DATA,
    DELETE,
    DELETE_UNTOUCHED,
    NO_NODE,
    NODE_EXISTS,
    STAT,
    WATCH,
    Answer,
    Channel,
    Guarded,
    Request,
    children_of,
    data_of,
    refusal,
    stat_of,
    write,
)
from .paths import Place
from .session import TICKET, InSession
from .twins import Twins
from .view import View, granted

MOST_SHARED = 12_000  # tickets under a shared path: Curator cannot read a list of children that is over 1 MiB
HEAVY = 4  # how many of those a ticket counts as if its name is longer, or it may have a twin
LONG = 128  # tickets, from which a queue costs more to list than its front does to post and to read
MOST_POSTED = 256  # holders; a larger crowd is listed instead
MOST_LOOKS = 4  # in a row at the front, each of which led to a ticket that had gone, before the queue is listed

UNLISTED = View([])  # nothing can join it, so all may share it
_PLACE = attrgetter("place")
NOWHERE = Place(paths.LAST_SEQUENCE, "", 1, 1)


class Node:
    """A ticket's node. It has no `child` name until the server has said what that is."""

    __slots__ = (
        "asked", "child", "claim", "created", "fence", "in_doubt", "leaving", "may_stay", "place", "queue", "result",
        "revoked", "room", "ticket", "twins", "watched",
    )  # fmt: skip

    def __init__(self, queue: Queue, ticket: Ticket) -> None:
        self.queue = queue
        self.ticket = ticket
        self.child = ""
        self.place = NOWHERE
        self.may_stay = ticket.details.stays > -inf  # its name says so
        self.twins: tuple[str, ...] = ()  # the paths of those that it may have, the newest last
        self.fence = 0
        self.claim = 0  # the fence, if it has been reclaimed
        self.created = 0  # when it was first placed, in the server's ms
        self.revoked = False  # it is GONE for good, though it keeps its place until it is withdrawn
        self.room = 0  # the bytes that are set aside for it
        self.in_doubt = False  # a create has been sent and not answered
        self.leaving = self.watched = False
        self.result: Result | None = None  # None while requests are out that will decide it
        self.asked = 0  # how many batches wait for that


class Queue:
    """A grant read from an old view is safe. So the children are listed only when the view lacks our first waiter, or
    when there is no cheaper way to learn that what it has ahead of that one has gone."""

    __slots__ = (
        "blocked", "examining", "exists", "last", "listing", "looks", "made", "nodes", "path", "path_watched", "roots",
        "session", "size", "streak", "twins", "view", "waiting", "watches",
    )  # fmt: skip

    def __init__(self, session: InSession, twins: Twins, path: str) -> None:
        self.session = session
        self.twins = twins
        self.path = path
        self.roots = session.other_roots(path)
        self.exists = session.shared  # a guess, put right by a failed create
        self.made = 0  # how many of the path's last segments we created
        self.size = 0  # of our tickets
        self.nodes: dict[str, Node] = {}  # by child name
        self.waiting: dict[Node, None] = {}  # with a child name, and not granted
        self.start_afresh()

    def start_afresh(self) -> None:
        """On a new connection."""
        self.view = UNLISTED
        self.blocked = False  # the view has our first waiter, and keeps it out
        self.watches: set[str] | None = None  # other clients' children
        self.listing = self.examining = 0  # the lists, and the looks at twins, that are unanswered
        self.looks = 0
        self.last = NOWHERE.sequence  # of our newest node
        self.streak = False  # that was our only one, and nobody had joined since the one before
        self.path_watched = False  # so it cannot be made anew, with the same sequences, before we hear of it

    def needs_list(self) -> bool:
        """Along with a create. Behind a waiter of ours there is no hurry, and in a streak the sequence may tell all."""
        empty = self.path_watched and self.view is not UNLISTED and not self.view.after(0)
        return not (self.blocked or (self.streak and self.size == 1 and empty))

    def prefix(self, node: Node) -> str:
        return paths.child_prefix(self.session.settings.owner, node.ticket, node.claim, node.may_stay)

    def decide(self, node: Node, result: Result) -> None:
        node.result = result
        if type(result) is not Queued:
            self.waiting.pop(node, None)
            self.blocked &= bool(self.waiting)
        if not node.asked:
            root = self.session.root
            self.session.listener.pushed(node.ticket.number, AGAIN if root.reading or root.unseen else result)

    def create(self, channel: Channel, node: Node, listed: bool = False) -> None:
        """`listed` says that the children will be listed next."""
        session = self.session
        refusals: list[Answer] = []
        if not self.exists:
            self.exists = True
            for path in paths.lineage(self.path)[session.base.count("/") :]:
                create = session.create_lasting if session.must_stay(path) else session.create_container
                channel.request(create, path, refusals.append)
        node.in_doubt, node.result = True, None
        created = partial(self._created, channel, node, refusals, listed)
        label = node.ticket.details.label
        create = session.create_ticket if label is None else session.creation(label.encode(), TICKET)
        self._with_roots(channel, create, self.prefix(node), created)
        if self.streak and not self.path_watched:
            channel.request(WATCH, self.path, self._watching_path)

    def _watching_path(self, answer: Answer) -> None:
        self.path_watched = isinstance(answer, bytes)

    def path_changed(self, channel: Channel, deleted: bool) -> None:
        self.path_watched = self.streak = False
        if deleted or not self.waiting:
            self.distrust(channel)

    def _with_roots(self, channel: Channel, request: Request, child: str, then: Callable[..., None]) -> None:
        """Make a request, and after it read what else the child's fence depends on."""
        if not self.roots:
            return channel.request(request, f"{self.path}/{child}", then)
        channel.gather([(request, f"{self.path}/{child}"), *((DATA, root) for root in self.roots)], then)

    def _created(
        self, channel: Channel, node: Node, parents: list[Answer], listed: bool, answer: Answer, *roots: Answer
    ) -> None:
        if parents:
            self.made = max(self.made, sum(isinstance(each, bytes) for each in parents))
        if isinstance(answer, bytes):
            return self._adopt(channel, node, data_of(answer).decode()[len(self.path) + 1 :], listed, answer, roots)
        node.in_doubt = False
        denied = [code for code in parents if isinstance(code, int) and code not in (NO_NODE, NODE_EXISTS)]
        if node.leaving:
            self.decide(node, WITHDRAWN)
        elif answer == NO_NODE and not (denied and parents[-1] in (NO_NODE, denied[-1])):
            self.exists = False
            self.create(channel, node)
        else:
            self.exists = self.session.shared
            self.decide(node, refusal(channel.where, denied[-1] if denied else answer, self.path))

    def _adopt(
        self, channel: Channel, node: Node, child: str, listed: bool, answer: bytes, roots: tuple[Answer, ...]
    ) -> None:
        root, stat = self.session.root, stat_of(answer)
        if root.reading:  # its base may have been raised
            return root.when_read.append(partial(self._adopt, channel, node, child, False, answer, roots))
        node.in_doubt, node.child, node.created = False, child, node.created or stat.ctime
        if node.claim or roots:
            others = [page.Page.read(each) for each in roots if isinstance(each, bytes)]
            node.fence = node.claim or page.fence(stat.czxid, [root.page, *others])
        else:
            node.fence = root.page.base(stat.czxid) + stat.czxid
        self.nodes[child], node.place = node, paths.place(child) or NOWHERE
        if node.leaving:
            return self.delete(channel, node)
        if node.place.sequence >= paths.LAST_SEQUENCE:
            return self._renew_counter(channel, node)
        # A shared path may last for ever, and so would a watch on it.
        self.streak = node.place.sequence == self.last + 1 and self.size == 1 and not self.session.shared
        self.waiting[node], self.last = None, node.place.sequence
        if listed:
            return
        self.view.extend(node.place)
        if self.session.shared and node.place not in self.view:  # the path may be at its limit
            return channel.once(self.refresh)
        self._evaluate(channel)

    def _renew_counter(self, channel: Channel, node: Node) -> None:
        """A spent counter orders nothing. So nobody joins, the queue drains, and its path is made anew."""

        def tried(answer: Answer) -> None:
            del self.nodes[node.child]
            node.child, node.in_doubt = "", False
            if node.leaving:
                self.decide(node, WITHDRAWN)
            elif isinstance(answer, bytes) or answer == NO_NODE:
                self.create(channel, node)
            else:  # its renewal will try again
                self.decide(node, Queued(0, random.uniform(timing.RETRY, timing.LONGEST_BACKOFF)))

        node.in_doubt = True
        channel.request(DELETE, f"{self.path}/{node.child}")
        channel.request(DELETE, self.path, tried)

    def find(self, channel: Channel, node: Node) -> None:
        """Look for a node whose create went unanswered on an earlier connection."""

        def listed(children: list[str]) -> None:
            child = next((each for each in children if each.startswith(prefix)), None)
            if child is None:
                return self._created(channel, node, [], False, NO_NODE)
            self._with_roots(channel, STAT, child, partial(found, child))

        def found(child: str, answer: Answer, *roots: Answer) -> None:
            if isinstance(answer, int):
                return self._created(channel, node, [], False, answer)
            self._adopt(channel, node, child, False, answer, roots)

        self.nodes.pop(node.child, None)
        node.child, prefix = "", self.prefix(node)
        self._list(channel, listed, node)

    def reclaim(self, channel: Channel, node: Node) -> None:
        """Make a holder's missing node again. It joins the back, so if it is Queued, it must be judged."""
        self.nodes.pop(node.child, None)
        node.child, node.claim, node.watched = "", node.ticket.claim, False
        self.create(channel, node)

    def judge(self, channel: Channel, node: Node) -> None:
        """It was granted behind every node that is older than its first. So only younger ones can leave it no room."""

        def listed(children: list[str]) -> None:
            places = list(view := View(children))
            ahead = list(takewhile(lambda place: place.child != node.child, places))
            if len(ahead) == len(places):
                return self.revoke(node)
            stats = [(STAT, f"{self.path}/{place.child}") for place in places[: len(ahead) + 1]]
            channel.gather(stats, partial(seen, view, ahead))

        def is_younger(view: View, place: Place, answer: Answer) -> bool:
            if isinstance(answer, int):
                return answer != NO_NODE or view.may_stay(place)
            return (place.stay.since if place.stay else stat_of(answer).ctime) > node.created

        def seen(view: View, ahead: list[Place], *answers: Answer) -> None:
            younger = [place for place, answer in zip(ahead, answers, strict=False) if is_younger(view, place, answer)]
            if granted([*younger, node.place]) <= len(younger):
                self.revoke(node)
            elif node in self.waiting:
                self.decide(node, Granted(node.fence))

        node.result = None
        self._list(channel, listed, node)

    def revoke(self, node: Node) -> None:
        node.revoked = True
        if not node.leaving:
            self.decide(node, GONE)

    def delete(self, channel: Channel, node: Node, hurried: bool = False) -> None:
        """By version, to learn whether it was revoked. If `hurried`, there may be no chance to act on that."""

        def deleted(answer: Answer) -> None:
            if answer == BAD_VERSION:
                node.revoked = True
                return channel.request(DELETE, path, deleted)
            if isinstance(answer, int) and answer != NO_NODE:
                return self.decide(node, refusal(channel.where, answer, self.path))
            self.decide(node, GONE if answer == NO_NODE else REVOKED if node.revoked else WITHDRAWN)
            if self.waiting and node.place in self.view:  # it was kept there for its twin
                self._drop(channel, node.place, may_stay=True)

        path = f"{self.path}/{node.child}"
        self.waiting.pop(node, None)
        self.blocked &= bool(self.waiting)
        channel.request(DELETE if node.revoked else DELETE_UNTOUCHED, path, deleted)
        if hurried and not node.revoked:
            channel.request(DELETE, path)
        if not node.twins:
            self.view.remove(node.place)
        if self.waiting:
            self._evaluate(channel)

    def _list(self, channel: Channel, then: Callable[[list[str]], None], *nodes: Node) -> None:
        def answered(answer: Answer) -> None:
            if isinstance(answer, bytes) or answer == NO_NODE:
                return then(children_of(answer))
            self._refuse(channel, answer, *nodes)

        channel.request(CHILDREN, self.path, answered)

    def _refuse(self, channel: Channel, code: int, *nodes: Node) -> None:
        for node in [*nodes, *self.waiting]:
            self.decide(node, refusal(channel.where, code, self.path))

    def refresh(self, channel: Channel) -> None:
        self.listing += 1
        channel.request(CHILDREN, self.path, partial(self._listed, channel))

    def _listed(self, channel: Channel, answer: Answer) -> None:
        self.listing, self.looks = self.listing - 1, 0
        if isinstance(answer, int) and answer != NO_NODE:
            return self._refuse(channel, answer)
        view = self.view = View(children_of(answer))
        if self.session.shared:
            self._refuse_the_excess(view)
        elif not all(each.revocable for each in view.unusual):
            self.session.root.met_released(channel)
        twins = {f"{self.path}/{each.child}": each for each in view.unusual if each.stay}
        for node in list(self.nodes.values()):
            if not node.leaving and not node.in_doubt:
                if node.place not in view:
                    self.decide(node, GONE)
            elif not node.twins:
                view.remove(node.place)
        if twins and (doubtful := [path for path in twins if not self.twins.stands(path)]):
            self.examining += 1
            self.twins.examine(channel, doubtful, partial(self._examined, channel, twins))
        self._evaluate(channel)

    def _refuse_the_excess(self, view: View) -> None:
        if HEAVY * view.listed > MOST_SHARED:
            places = list(view)
            weights = (HEAVY if view.may_stay(each) or each.stay or each.permits > 1 else 1 for each in places)
            for place, total in zip(places, accumulate(weights), strict=True):
                if total > MOST_SHARED and (late := self.nodes.get(place.child)) and late in self.waiting:
                    limit = f"the limit of {MOST_SHARED:,} tickets on a shared path"
                    self.decide(late, BackendError(f"{self.path} is at {limit}"))

    def _examined(self, channel: Channel, twins: dict[str, Place], over: set[str]) -> None:
        self.examining -= 1
        for path in over:
            self.view.remove(twins[path])
        self._evaluate(channel)

    def _evaluate(self, channel: Channel, watch: bool = True) -> bool:
        """Tell our waiters what is new to them, and watch what holds up the first. Returns whether it is blocked."""
        view, entered = self.view, False
        if not (blockers := self._blockers()) and (entered := self._admit(channel)):
            blockers = self._blockers()
        if not self.waiting:
            self.waiting.clear()
            alone = self.path_watched and entered and not view.after(1)
            self.view, self.blocked = view if alone else UNLISTED, False
            return False
        self.blocked = bool(blockers)
        if not self.blocked:
            if not self.listing:
                channel.once(self.refresh)
            return False
        # Whatever keeps the first out keeps the rest out, listed or not. But a twin may turn out to be over.
        untold = [] if self.examining else [node for node in self.waiting if node.result is None]
        by_sequence = {node.place.sequence: node for node in self.waiting} if untold else {}
        for node in untold:
            ahead = by_sequence.get(node.place.sequence - 1) or self.nodes.get(view.ahead_of(node.place))
            self.decide(node, Queued(node.fence, behind=ahead.ticket.number if ahead else None))
        if watch:
            watches = self.watches = self.watches or set()
            for child in filterfalse(watches.__contains__, blockers):
                if child not in self.nodes:  # our own are watched in any case
                    watches.add(child)
                    self.watch(channel, child)
        return True

    def _blockers(self) -> list[str]:
        return self.view.blockers(min(map(_PLACE, self.waiting))) if self.waiting else []

    def _admit(self, channel: Channel) -> bool:
        """Returns whether any of our waiters is granted."""
        front = self.view.front() if self.waiting else []
        entering = [node for node in filter(None, map(self.nodes.get, front)) if node in self.waiting]
        for node in entering:
            self.decide(node, Granted(node.fence))
        if entering and 2 * self.view.listed >= LONG:  # others may have seen it longer
            self._post(channel, entering[-1], len(front))
        return bool(entering)

    def _post(self, channel: Channel, node: Node, holders: int) -> None:
        """Tell those behind what is left at the front. A shared path's data is not ours to write."""
        if not self.session.shared and self.view.after(holders) not in self.nodes and holders <= MOST_POSTED:
            # While our node is there, the path has not been made anew, with the same sequences.
            channel.request(Guarded(write(self.view.poster(holders)), self.path), f"{self.path}/{node.child}")

    def _look(self, channel: Channel) -> None:
        """A ticket ahead has gone. The view still keeps us out, but may have others that have gone unwatched."""

        def read(answer: Answer) -> None:
            if isinstance(answer, bytes):
                self.view.heed(data_of(answer))
            self._evaluate(channel)

        if not self.blocked:
            return
        self.looks += 1
        if self.session.shared or self.view.listed < LONG or self.looks > MOST_LOOKS:
            self.refresh(channel)
        else:
            channel.request(DATA, self.path, read)

    def watch(self, channel: Channel, child: str) -> None:
        def answered(answer: Answer) -> None:
            if answer == NO_NODE:
                self._gone(channel, child)
            elif isinstance(answer, int):
                self._refuse(channel, answer)
            elif (node := self.nodes.get(child)) and not node.revoked and stat_of(answer).version:
                self.revoke(node)

        channel.request(WATCH, f"{self.path}/{child}", answered)

    def changed(self, channel: Channel, child: str, deleted: bool) -> None:
        if deleted:
            self.looks = 0
            self._gone(channel, child)
        elif not ((node := self.nodes.get(child)) and node.leaving):
            self.watch(channel, child)

    def _gone(self, channel: Channel, child: str) -> None:
        if (node := self.nodes.get(child)) is not None:
            if node.leaving:
                return
            self.decide(node, GONE)
        if self.watches is not None:
            self.watches.discard(child)
        if (place := paths.place(child) or NOWHERE) in self.view:
            self._drop(channel, place, self.view.may_stay(place) or bool(node and node.twins))

    def _drop(self, channel: Channel, place: Place, may_stay: bool) -> None:
        if may_stay:
            self.view.leave(place)
        else:
            self.view.remove(place)
        waiting = len(self.waiting)
        if self._evaluate(channel, watch=False):
            if len(self.waiting) == waiting:
                channel.once(self._look)
            else:
                self._evaluate(channel)

    def distrust(self, channel: Channel) -> None:
        """The view may lack a twin, or be of a path that has gone."""
        self.view, self.blocked = UNLISTED, False
        if self.waiting:
            channel.once(self.refresh)
