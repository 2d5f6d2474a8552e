"""With default settings the kit passes sound operators and catches every planted fault."""

import os
import re

import pytest
import torch

import dtorch_native
import dtorch_testing
from dtorch_testing import _runner
from testing import planted

EXAMPLES = int(os.environ.get("DTORCH_TEST_EXAMPLES", "9"))
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
    ),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cls", planted.SOUND, ids=lambda cls: cls.__name__)
def test_a_sound_operator_passes(register, cls, device):
    report = dtorch_testing.check_operator(register(cls), device=device, examples=EXAMPLES)
    assert report.status == "passed", str(report)
    assert report.varied == EXAMPLES
    assert report.rows_reached == report.rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cls", planted.FAULTS, ids=lambda cls: cls.__name__)
def test_a_planted_fault_is_caught_and_its_snippet_fails_alike(register, cls, device):
    if device == "cuda" and cls is planted.BadIndexMasked:
        pytest.skip("the kit gives no bad index to a GPU")
    if device == "cuda" and cls is planted.RefusesItsExample:
        pytest.skip("on CUDA the kit takes a refused example for a kernel that torch lacks")
    if cls is planted.LoweredWithoutItsRawCopy and not (device == "cpu" and dtorch_native.available()):
        pytest.skip("only the native runner lowers an operator")
    check, words = planted.FAULTS[cls]
    report = dtorch_testing.check_operator(register(cls), device=device, shrink=False)
    assert report.status == "failed"
    failure = report.failures[0]
    assert (failure.check, words in failure.problem) == (check, True), str(report)
    if check != "coverage" and cls is not planted.RefusesItsExample:
        with pytest.raises(dtorch_testing.ConformanceError, match=re.escape(words)):
            exec(failure.snippet, {})


def test_a_failure_is_small_and_shows_its_row_and_values(register):
    (failure,) = dtorch_testing.check_operator(register(planted.SoftmaxSplitOnItsOwnDim)).failures
    script = {}
    with pytest.raises(dtorch_testing.ConformanceError):
        exec(failure.snippet, script)
    assert script["inputs"][0].numel() <= 4
    assert failure.rows == ["[Shard(1)] -> [Shard(1)]"]
    assert all(word in str(failure) for word in ("row: [Shard(1)]", "got: tensor", "expected: tensor"))

    register(planted.Softmax)
    exec(failure.snippet, script)  # once the operator is mended, the same script passes


def test_shrinking_works_from_another_seed_too(register):
    (failure,) = dtorch_testing.check_operator(register(planted.ShardLocalIndex), seed=1).failures
    script = {}
    exec(failure.snippet.rpartition("\n")[0], script)
    assert script["inputs"][0].numel() <= 6


def test_a_family_reports_each_faulty_member(register, monkeypatch):
    monkeypatch.setattr(_runner, "_MAX_SHRUNK", 0)  # which is slow, and tested above

    class Family(planted.Relu):
        def describe(self):
            return self.param.value

        def kernel(self, x, shard):
            return x.cumsum(1) if self.param.value.startswith("bad") else x.relu()

        @classmethod
        def examples(cls):
            return [(planted.Param(name), [torch.randn(4, 6)]) for name in ("bad one", "good", "bad two")]

    report = dtorch_testing.check_operator(register(Family), examples=5)
    assert [failure.call for failure in report.failures] == ["bad one", "bad two"]
