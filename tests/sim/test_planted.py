"""Each guard in the safety argument is taken out in turn, and the simulator must notice."""

import inspect
import sys
import textwrap
from functools import partial

import pytest

import aiolocks
from aiolocks.core.grace import Grace
from aiolocks.core.lane import Lane
from aiolocks.core.machine import Machine
from aiolocks.core.outbox import Outbox
from aiolocks.locks import Lock
from aiolocks.runtime.session import Session
from aiolocks.runtime.tasks import TaskBlock

from . import test_forgetting as forgetting
from . import test_scenarios as scenarios
from .history import History
from .world import Process, Violation

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

SEEDS = 3000
LIKELY = [1831, 313]  # these are tried first, since few others bring out the rarest bugs
HEARS, STRANDED = "the holder hears", "nothing is stranded"
RESTORE = forgetting.test_a_server_that_knows_of_a_restore_waits_for_a_holder_that_is_cut_off
RESTORED_WAITER = forgetting.test_a_restored_waiter_does_not_enter_beside_a_holder_that_reclaims

# The method, the text of its guard, what takes its place, and the promise or the scenario that then fails.
BUGS = {
    "holders are never renewed": (Machine.tick, "self.outbox.renew_all()", "pass", "blips are invisible"),
    "bodies are not interrupted": (TaskBlock._cancel, 'self.owner.cancel("the lock was lost")', "False", HEARS),
    "a hold has no deadline": (
        Machine._meet_deadlines,
        "self._meet_holders_deadlines(ticket, now) if self.valid(ticket, now) else inf",
        "inf",
        HEARS,
    ),
    "a whole lease is trusted": (Machine.answered, "timing.VALID", "1", HEARS),
    "validity counts from the reply": (Machine.answered, "valid_until = batch.sent +", "valid_until = now +", HEARS),
    "a late confirmation revives": (
        Machine.answered,
        "self.valid(ticket, now)",
        "True",
        scenarios.test_a_confirmation_that_is_read_too_late_revives_nothing,
    ),
    "a renewal lifts max_hold": (Machine.answered, "valid_until < ticket.max_hold_at", "True", HEARS),
    "an exit does not read the clock": (
        Machine.withdraw,
        "self.valid(ticket, now)",
        "ticket.state is HELD",
        scenarios.test_a_body_that_blocks_its_loop_past_its_time_never_succeeds,
    ),
    "a lost ticket goes at once": (
        Machine._lose,
        "each.since = now",
        "each.since = -inf; self.deadlines.look(each, now)",
        "exclusion",
    ),
    "an old confirmation admits": (
        Machine._admit,
        "timing.FRESH",
        "inf",
        scenarios.test_a_waiter_that_was_paused_enters_only_on_a_fresh_confirmation,
    ),
    "entry does not read the clock": (Machine.enter, "not self.valid(ticket, now)", "False", "no dead grant"),
    "a hand-over ignores a restart": (Machine._may_hand_over, "self.outbox.unbroken(ticket)", "True", "no dead grant"),
    "a tighter heir is handed the lock": (Machine._must_queue, "ticket.fits_for(ahead)", "True", "exclusion"),
    "a waiter hands over": (
        Machine.withdraw,
        "if self.valid(ticket, now)",
        "if self.valid(ticket, now) or ticket.state < HELD",
        "exclusion",
    ),
    "a cancelled wait is not withdrawn": (Lock._take, "session.withdraw(tickets, hurried=True)", "pass", STRANDED),
    "an unanswered placing is not withdrawn": (Outbox.withdraw, "if not sends:", "if ticket.epoch < 0:", STRANDED),
    "a withdrawal is sent only once": (Lane.resend, "ticket.phase == UNWANTED", "False", STRANDED),
    "an old connection is not shut out": (
        Lane.reconnect,
        "any(batch.steps for batch in self.unanswered)",
        "False",
        STRANDED,
    ),
    "a repeated withdrawal counts as a loss": (Outbox.answered, "ticket.sends != 1", "False", "blips are invisible"),
    "a push that overtakes is dropped": (Outbox.pushed, "ticket.overtaken = True", "pass", "woken by push"),
    "nobody relieves a lookout": (
        Machine._stop_waiting,
        "> ticket.number",
        "< 0",
        scenarios.test_a_lookout_that_gives_up_is_relieved,
    ),
    "the dead wait for a renewal": (Machine._must_queue, "now + result.recheck", "inf", "woken by push"),
    "an evicted predecessor is ignored": (
        Machine._was_missing,
        "last.heir is not None",
        "False",
        scenarios.test_an_heir_is_told_of_an_eviction_that_met_its_predecessor,
    ),
    "a revocation is passed on": (
        Machine._was_missing,
        "(late or result is GONE)",
        "True",
        scenarios.test_an_heir_is_spared_a_revocation_that_meant_its_predecessor,
    ),
    "a blocked heir hands over": (
        Machine._may_hand_over,
        "timing.POSTPONED_TOO_LONG",
        "inf",
        scenarios.test_an_heir_is_told_of_an_eviction_that_met_its_predecessor,
    ),
    "renewals wait behind a burst": (
        Outbox._fill,
        "MOST_FOR_PLACING",
        "inf",
        scenarios.test_more_holds_than_the_server_can_renew_just_wait,
    ),
    "nobody answers the roll": (Grace.review, "(seen.awaited or 0)", "0", "exclusion"),
    "a restart is not waited out": (Grace._testify, "_longest(leases, lease)", "0", partial(RESTORE, False)),
    "a server's own doubt is ignored": (Grace.review, "seen.lost or", "", partial(RESTORE, False)),
    "a rival does not bear witness": (
        Grace._testify,
        "self.highest if known else 0",
        "0",
        forgetting.test_a_rival_that_saw_a_lost_fence_waits_for_a_holder_that_is_cut_off,
    ),
    "a holder does not bear witness": (
        Grace._testify,
        "self._missed or",
        "",
        forgetting.test_a_holder_whose_ticket_expired_in_older_data_reclaims_it,
    ),
    "clients get no time to return": (
        Grace.review,
        "seen.back_by",
        "0",
        forgetting.test_a_new_rival_gives_a_distant_holder_time_to_tell_of_a_promotion,
    ),
    "a second restart ends the grace": (Grace.review, "before and before.closed", "False", partial(RESTORE, True)),
    "a holder reclaims after another has entered": (
        Grace.review,
        "intact=False",
        "intact=wanted.intact",
        forgetting.test_a_holder_that_nobody_knew_of_is_told_though_its_rival_has_left,
    ),
    "a holder answers the roll before it has reclaimed": (
        Lane.visit,
        "not any(",
        "True or any(",
        forgetting.test_a_holder_answers_the_roll_only_once_it_has_reclaimed_everything,
    ),
    "a restored waiter keeps its place": (
        Lane.sighted,
        "grace.stored and grace.stored.lost and",
        "False and",
        partial(RESTORED_WAITER, True),
    ),
    "a waiter enters during a grace": (
        Outbox.answered,
        "grace.closed and not ticket.claim",
        "False",
        partial(RESTORED_WAITER, False),
    ),
    "an exception's withdrawal waits": (
        Session._hurry,
        "self._flush()",
        "pass",
        partial(scenarios.test_a_block_that_raises_keeps_nobody_waiting_though_its_loop_stops, 5),
    ),
}


def plant(monkeypatch, method, guard, replacement):
    module, source = sys.modules[method.__module__], textwrap.dedent(inspect.getsource(method))
    assert source.count(guard) == 1
    exec(source.replace(guard, replacement), vars(module), scope := {})
    monkeypatch.setattr(getattr(module, method.__qualname__.split(".")[0]), method.__name__, scope[method.__name__])


def broken_promises():
    for seed in [*LIKELY, *range(SEEDS)]:
        try:
            History(seed).run()
        except Violation as violation:
            yield violation.promise


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, catcher = BUGS[bug]
    plant(monkeypatch, *change)
    if callable(catcher):
        with pytest.raises((AssertionError, aiolocks.LockLost, pytest.fail.Exception)):
            catcher()
    else:
        assert catcher in broken_promises()


def test_a_clock_that_ignores_a_suspend_is_caught(monkeypatch):
    monkeypatch.setattr(Process, "reading", Process.time)
    assert HEARS in broken_promises()
