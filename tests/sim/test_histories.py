from collections import Counter

import pytest

from .history import History, verdict_on

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("first", range(0, 1000, 500))
def test_no_history_breaks_a_promise(first):
    total = Counter()
    for seed in range(first, first + 500):
        figures, verdict, _ = verdict_on(seed)
        assert verdict is None
        total += figures
    assert total["holds"] > 5000 and total["losses"] > 100


def test_one_seed_gives_one_history():
    histories = [[History(seed).run().world.history for seed in range(50)] for _ in range(2)]
    assert histories[0] == histories[1] and len(set(map(tuple, histories[0]))) == 50
