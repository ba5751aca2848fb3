import json

import pytest

from .checker import check
from .harness import torture
from .planted import BUGS


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["sqlite", "redis", "cluster", "redlock", "zookeeper", "postgres"])
def test_a_short_slice(name):
    run = torture(name, seed=1, count=7)
    assert not run.verdict.violations, run.explain()
    assert run.verdict.holds > 500


@pytest.mark.heavy
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    name, _, faults, promise = BUGS[bug]
    run = torture(name, seed=1, count=3 if faults == ["step_clock"] else 16, bug=bug, only=faults)
    assert promise in {violation.promise for violation in run.verdict.violations}, run.explain()
    assert "seed 1" in run.explain()


def test_an_unreported_loss_an_error_and_a_leftover_are_caught(tmp_path):
    events = [["enter", 1, "a", 1, {"x": 1}], ["exit", 2, "a", 1.5, True, "ok"], ["bug", 3, "a traceback"]]
    (tmp_path / "1.log").write_text("\n".join(map(json.dumps, events)))
    promises = [violation.promise for violation in check(tmp_path, ["x"], [], ["x"]).violations]
    assert promises == ["loss is reported", "no errors", "nothing is left"]
