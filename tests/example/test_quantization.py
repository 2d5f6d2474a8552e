"""Operators that we did not write: three of torchao's."""

import pytest
import torch

import dtorch_core as dt
import dtorch_testing


@pytest.fixture
def quantization():
    """The module, whose operators are registered for this test only."""
    pytest.importorskip("torchao")
    factory = dt.OperatorFactory.default()
    saved = dict(vars(factory))
    from dtorch_ops_example import quantization

    for cls in (quantization.ChooseQParams, quantization.Quantize, quantization.Dequantize):
        dt.register(cls)
    yield quantization
    vars(factory).update(saved)


@pytest.mark.parametrize("name", ["ChooseQParams", "Quantize", "Dequantize"])
def test_they_pass_the_kit(quantization, name):
    report = dtorch_testing.check_operator(getattr(quantization, name), examples=15)
    assert (report.status, report.rows_reached) == ("passed", 2), str(report)


def test_the_kit_finds_that_the_bare_rule_is_wrong_without_keepdim(quantization, monkeypatch):
    monkeypatch.delattr(quantization.ChooseQParams, "placement_signature")
    (failure,) = dtorch_testing.check_operator(quantization.ChooseQParams, shrink=False).failures
    assert "('keepdim', False)" in failure.falsifying


@pytest.mark.parametrize("placement", [dt.Shard(0), dt.Shard(1, block=8)], ids=repr)
def test_a_weight_is_quantized_where_it_lies(quantization, mesh, placement):
    def round_trip(x):
        ops = torch.ops.torchao
        qparams = ops.choose_qparams_affine(x, "ASYMMETRIC", [1, 8], torch.int8, keepdim=True)
        codes = ops.quantize_affine(x, [1, 8], *qparams, torch.int8)
        return ops.dequantize_affine(codes, [1, 8], *qparams, torch.int8)

    weight = torch.randn(5, 24)
    sharded = dt.distribute_tensor(weight, mesh, [placement])
    with dt.strict(fallbacks=False):
        result = round_trip(sharded)
    assert torch.equal(result.full_tensor(), round_trip(weight))
