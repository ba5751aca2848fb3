"""What some of this client's tickets store beside their nodes: a note, and a twin.

A note has a node of its own. The ticket's data is the label to every release, and a change of it is a revocation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil, inf

from ... import clock, timing
from ...core.protocol import GONE
from . import paths
from .connection import (
    BAD_VERSION,
    CHILDREN,
    DATA,
    DELETE,
    NO_NODE,
    NODE_EXISTS,
    Answer,
    Channel,
    Guarded,
    children_of,
    refusal,
    write,
)
from .page import Page
from .queue import Node, Queue
from .session import EPHEMERAL, LASTING, InSession
from .twins import Twins

ROOM = 100_000  # bytes for the paths of notes, on top of room.py's, so that no note keeps a ticket waiting

type Twinned = list[tuple[Node, Callable[[], None]]]  # each with what to call once others can know of its twin


def note_path(root: str, place: paths.Place) -> str:
    return f"{root}/%{place.id}"


@dataclass(slots=True)
class _Sent:
    note_at: str = ""
    note: str = ""
    twin_of: str = ""  # the child that the newest twin was made for
    stays: float = -inf  # as that twin has it
    card: str | None = None  # the note on its card, or None if the twin has not been sent on this connection
    made: float = -inf  # when the newest twin of that child that others can know of was begun


class Extras:
    def __init__(self, session: InSession, twins: Twins) -> None:
        self._session = session
        self._twins = twins
        self._sent: dict[Node, _Sent] = {}
        self._free = ROOM
        self.busy: dict[Node, list[Callable[[], None]]] = {}  # its twin is on its way, and these wait for that
        self._unannounced: dict[Queue, Twinned] = {}  # a queue that is being listed, and the twins made in it since

    def inherit(self, former: Extras) -> None:
        self._sent, self._free = former._sent, former._free

    def start_afresh(self) -> None:
        """On a new connection, nothing is known to be stored."""
        self.busy.clear()
        self._unannounced.clear()
        for sent in self._sent.values():
            sent.note, sent.card, sent.made = "", None, -inf

    def notes(self) -> set[str]:
        return {sent.note_at for sent in self._sent.values()}

    def is_awaited(self, node: Node, since: float) -> bool:
        """A step waits for no twin later than its own, since re-entries may call for them without end."""
        return node in self.busy and (node.leaving or self._sent[node].made < since)

    def store(self, channel: Channel, node: Node, lengthen: bool = True) -> None:
        """Send whatever the server lacks of the ticket's details. A longer stay is sent only to `lengthen` it."""
        stays = node.ticket.details.stays > clock.now() and not node.revoked
        if node.leaving and not stays:
            for twin in node.twins:
                self._twins.remove(channel, twin)
            node.twins = ()
        elif node.child and not node.in_doubt and (stays or node.ticket.details.note):
            sent = self._sent.get(node) or self._sent.setdefault(node, _Sent())
            if not node.leaving:
                self._store_note(channel, node, sent)
            if stays:
                self._store_twin(channel, node, sent, lengthen)

    def before_leaving(self, channel: Channel, node: Node, leave: Callable[[], None], hurried: bool) -> None:
        """Waiters must be able to know of a twin before its ticket goes."""
        self.store(channel, node)
        if node in self.busy:
            root = self._session.root
            if not hurried or (root.is_outdated() and not node.may_stay):
                return self.busy[node].append(leave)
            if not node.may_stay:
                root.stir(channel, root.page)
        leave()

    def forget(self, channel: Channel, node: Node) -> None:
        if (sent := self._sent.pop(node, None)) is not None:
            self._remove_note(channel, sent)

    def _remove_note(self, channel: Channel, sent: _Sent) -> None:
        if sent.note_at:
            channel.request(DELETE, sent.note_at)
            self._free += _size(sent.note_at)
            sent.note_at = sent.note = ""

    def _store_note(self, channel: Channel, node: Node, sent: _Sent) -> None:
        note, path = node.ticket.details.note, note_path(self._session.root.path, node.place)
        if note and path != sent.note_at:  # a reclaimed ticket has another id
            self._remove_note(channel, sent)
            if _size(path) <= self._free:
                sent.note_at, self._free = path, self._free - _size(path)
        if sent.note_at and note != sent.note:
            if not sent.note:
                channel.request(self._session.creation(note.encode(), EPHEMERAL), path)
            channel.request(write(note.encode()), path)
            sent.note = note

    def _store_twin(self, channel: Channel, node: Node, sent: _Sent, lengthen: bool) -> None:
        details = node.ticket.details
        overstay = sent.stays - details.stays
        if sent.twin_of != node.child or (lengthen and overstay < 0) or (node.leaving and overstay > timing.OVERSTAY):
            node.twins = (*node.twins, _new_twin(node))
            sent.made = sent.made if sent.twin_of == node.child else -inf
            sent.twin_of, sent.stays, sent.card = node.child, details.stays, None
        if sent.card is None:
            label = self._session.settings.label if details.label is None else details.label
            create = Guarded(self._session.creation(label.encode(), LASTING), node.twins[-1])
            waiting = self.busy[node] = [*self.busy.get(node, ())]
            done = partial(self._done, node, node.child, clock.now(), sent, waiting)
            made = partial(self._made, channel, node, node.child, node.twins[-1], done)
            channel.request(create, f"{node.queue.path}/{node.child}", made)
        if sent.card != details.note:
            self._twins.write_card(channel, node.twins[-1], details.note, new=sent.card is None)
            sent.card = details.note

    def _made(
        self, channel: Channel, node: Node, child: str, twin: str, done: Callable[[], None], answer: Answer
    ) -> None:
        code = Guarded.error(answer)
        if code or twin not in node.twins:
            self._twins.examine(channel, [twin])  # an earlier try may have made it; if not, its card goes
        elif stay := paths.stay_of(twin.rpartition("/")[2]):
            self._twins.expect(twin, stay.span / 1000)
        if code in (0, NODE_EXISTS):
            while twin in node.twins[1:]:
                self._twins.remove(channel, node.twins[0])
                node.twins = node.twins[1:]
            if node.queue in self._unannounced:
                return self._unannounced[node.queue].append((node, done))
            return self._list(channel, node.queue, [(node, done)])
        if code == BAD_VERSION:
            node.queue.revoke(node)
        elif node.child == child and not node.leaving:
            node.queue.decide(node, GONE if code == NO_NODE else refusal(channel.where, code, node.queue.path))
        done()

    def _list(self, channel: Channel, queue: Queue, twinned: Twinned) -> None:
        self._unannounced[queue] = []
        looks = [(CHILDREN, queue.path), (DATA, self._session.root.path)]
        channel.gather(looks, partial(self._announce, channel, queue, twinned))

    def _announce(self, channel: Channel, queue: Queue, twinned: Twinned, listed: Answer, root: Answer) -> None:
        """A client that listed the queue before a twin joined it would enter when the ticket goes. It does not if it
        can tell from the ticket's name that it may stay, which earlier releases cannot."""

        def announced() -> None:
            for _, done in twinned:
                done()

        if later := self._unannounced.pop(queue):
            self._list(channel, queue, later)
        unnamed, children = not all(node.may_stay for node, _ in twinned), children_of(listed)
        suspects = filter(None, map(paths.place, children if unnamed else paths.unusual(children)))
        others = (each for each in suspects if each.child not in queue.nodes)
        unaware = any(
            paths.is_of_an_earlier_release(each.child) or (each.revocable and not each.stay and unnamed)
            for each in others
        )
        if unaware and isinstance(root, bytes) and self._session.root.stir(channel, Page.read(root)):
            channel.after(announced)
        else:
            announced()

    def _done(self, node: Node, child: str, begun: float, sent: _Sent, waiting: list[Callable[[], None]]) -> None:
        if child == sent.twin_of:
            sent.made = max(sent.made, begun)
        if self.busy.get(node) is waiting:  # else a newer twin is on its way
            for leave in self.busy.pop(node):
                leave()


def _new_twin(node: Node) -> str:
    """Its span counts from its making, so an earlier twin of the same span cannot stand for it."""
    least = max(ceil(1000 * (node.ticket.details.stays - clock.now() + timing.SLACK)), 1)
    names = (paths.twin_of(node.child, paths.Stay(span, node.fence, node.created)) for span in count(least))
    return next(path for name in names if (path := f"{node.queue.path}/{name}") not in node.twins)


def _size(path: str) -> int:
    return 4 + len(path.encode())
