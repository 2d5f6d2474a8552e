import pytest

from dtorch_core._tensor import aliasing
from random_programs import run_programs


@pytest.mark.parametrize(("executor", "seed"), [("threads", 0), ("inline", 1)])
def test_random_programs_match_plain_torch(executor, seed):
    counts = run_programs(executor, 15, seed)
    assert counts["steps"] > 500
    assert counts["refused by both"] + counts["refused by DTorch alone"] < counts["steps"] / 10


def test_the_programs_find_a_lost_write(monkeypatch):
    monkeypatch.setattr(aliasing, "assign", lambda rt, target, *rest: target)
    with pytest.raises(AssertionError, match="not\n"):
        run_programs("inline", 200, shrink=False)
