"""A block ties a hold to its owner. Only a subclass knows what an owner is, and how to stop one."""

import logging
import sys
from asyncio import Task, TimerHandle
from collections.abc import Hashable
from contextvars import Context, ContextVar
from math import inf
from types import FrameType
from typing import Any

from .. import clock, timing
from ..core.states import HELD, LiveTicket
from ..errors import LockLost
from ..observers import log
from .deadlocks import Amend, Nested
from .session import Session

innermost: ContextVar[Block | None] = ContextVar("aiolocks_block", default=None)
"""The last block that this owner entered, or that its parent was in when it was spawned."""


def loss_of(tickets: tuple[LiveTicket, ...]) -> LockLost | None:
    """Reads the clock; any thread may ask."""
    now = clock.now()
    for ticket in tickets:
        if (reason := ticket.why_lost(now)) is not None:
            return LockLost(reason, name=ticket.name)
    return None


def asker() -> FrameType:
    """The frame that is looking up the calling descriptor, past the helpers through which an exit stack does that."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in ("_descriptor_get", "_lookup_special") and frame.f_back is not None:
        frame = frame.f_back
    return frame


class Block:
    """A ticket is withdrawn when the last block on it has given up its share."""

    __slots__ = ("hold", "is_open", "outer", "owner", "session", "shares", "tickets", "warned")

    interruptible = False

    def interrupt(self) -> None:
        """Stop the body, if that can be done. It is called on the session's loop, perhaps more than once."""
        raise NotImplementedError

    def open(self, owner: Hashable, session: Session, tickets: tuple[LiveTicket, ...], hold: Any) -> None:
        self.owner = owner
        self.session = session
        self.tickets = tickets
        self.hold = hold
        self.is_open = self.shares = True
        self.warned = tickets[0] in session.blocks  # a re-entry tells a child nothing new
        self.outer = innermost.get()
        innermost.set(self)
        for ticket in tickets:
            session.blocks.setdefault(ticket, []).append(self)
            session.owned.setdefault((owner, ticket.name), []).append(ticket)
            if ticket.state is not HELD and ticket.interrupts:  # lost on its way here
                self.interrupt()

    def close(self, hurried: bool) -> None:
        self.is_open = False
        session, unshared = self.session, []
        for ticket in self.tickets:
            if len(owned := session.owned.pop(key := (self.owner, ticket.name))) > 1:
                owned.remove(ticket)
                session.owned[key] = owned
            if len(blocks := session.blocks.pop(ticket)) > 1:
                blocks.remove(self)
                session.blocks[ticket] = blocks
                if blocks[0].shares or is_shared(session, ticket):
                    session.valid(ticket)
                    continue
            unshared.append(ticket)
        if unshared:
            session.withdraw(unshared, hurried)
        while self.outer is not None and not self.outer.is_open:
            self.outer = self.outer.outer
        if innermost.get() is self:
            innermost.set(self.outer)
        # Contexts that were copied inside the block keep the block itself alive.
        del self.hold, self.session, self.tickets, self.owner


def is_shared(session: Session, ticket: LiveTicket) -> bool:
    return any(block.shares for block in session.blocks.get(ticket, ()))


def blocks_of(owner: Hashable) -> list[Block]:
    """Its open blocks, with any client. Call it in the owner's context."""
    blocks, block = [], innermost.get()
    while block is not None:
        if getattr(block, "owner", block) is owner:  # it may be closing elsewhere
            blocks.append(block)
        block = block.outer
    return blocks


def nesting(session: Session, owner: Hashable, taken: list[LiveTicket] | None) -> Nested | None:
    """What the owner holds while it waits: its blocks, and the names that a `lock_all` has `taken` so far."""
    blocks = blocks_of(owner)

    def owned() -> list[tuple[Amend, LiveTicket]]:
        near = [each for each in blocks if each.is_open and each.shares and each.session.scope == session.scope]
        found = [(each.session.amend, ticket) for each in near for ticket in each.tickets]
        return found + [(session.amend, ticket) for ticket in taken or () if ticket.state is HELD]

    def limited() -> bool:
        tickets = (ticket for each in blocks if each.is_open and each.interruptible for ticket in each.tickets)
        return any(ticket.interrupts and ticket.max_hold_at < inf and ticket.state is HELD for ticket in tickets)

    return Nested(owned, limited) if blocks or taken is not None else None


def warn_if_spawned_inside(session: Session, names: tuple[str, ...], owner: Hashable) -> TimerHandle | None:
    """A wait for the block that spawned the waiter is a deadlock if that block awaits it, which we cannot know."""

    def warn(block: Block, parent: object, name: str) -> None:
        if block.is_open and not block.warned:
            block.warned = True
            message = "%s has waited %g s for lock %r, held by the block of %s that spawned it; %s"
            advice = "if that block awaits it, they are deadlocked"
            log(logging.WARNING, message, _title(owner), timing.CHILD_WARNING, name, _title(parent), advice)

    block = innermost.get()
    while block is not None:
        theirs, parent = getattr(block, "session", None), getattr(block, "owner", owner)  # it may be closing elsewhere
        near = theirs and theirs.home is session.home
        for name in names if near and parent is not owner and not block.warned else ():
            if theirs and (parent, name) in theirs.owned:
                # A cancelled timer stays in the loop for a while, and would keep its context, with the block.
                return session.loop.call_later(timing.CHILD_WARNING, warn, block, parent, name, context=Context())
        block = block.outer
    return None


def _title(owner: Any) -> str:
    return f"task {owner.get_name()!r}" if isinstance(owner, Task) else str(owner)
