import pytest

import dtorch_core as dt
import dtorch_testing
from testing import planted


def without_rows(base):
    return type("Bare", (base,), {"placement_signature": dt.Operator.placement_signature})


def rows(cls):
    return {row for suggestion in dtorch_testing.suggest_rows(cls) for row in suggestion.rows}


def test_it_recovers_the_three_rows_of_matmul_and_no_other(register):
    assert rows(register(without_rows(planted.Matmul))) == {
        "rules.add(inputs=[dt.Shard(0), dt.Replicate()], outputs=[dt.Shard(0)])",
        "rules.add(inputs=[dt.Replicate(), dt.Shard(1)], outputs=[dt.Shard(1)])",
        "rules.add(inputs=[dt.Shard(1), dt.Shard(0)], outputs=[dt.Partial()])",
    }


@pytest.mark.parametrize(
    ("base", "least"),
    [(planted.Softmax, 1), (planted.Relu, 2), (planted.Linear, 3), (planted.Amax, 2), (planted.Transpose, 3)],
)
def test_the_printed_code_gives_an_operator_that_passes(register, base, least):
    (suggestion,) = dtorch_testing.suggest_rows(register(without_rows(base)))

    class Mended(base):
        def placement_signature(self):
            rules = dt.PlacementSignature.builder()
            if self.inputs[0].ndim == 2:  # a suggestion is for its example's ranks
                exec(str(suggestion), {"rules": rules, "dt": dt})
            return rules.finish()

    report = dtorch_testing.check_operator(register(Mended), examples=15, seed=1)
    assert report.status == "passed", str(report)
    assert report.rows == len(suggestion.rows) >= least


@pytest.mark.parametrize("cls", [planted.Matmul, planted.Softmax, planted.Noise, planted.Blank])
def test_it_suggests_nothing_that_is_declared_or_cannot_be_judged(register, cls):
    assert rows(register(cls)) == set()
