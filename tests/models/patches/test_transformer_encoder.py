"""A default `nn.TransformerEncoder` in evaluation, on which torch would nest a padded batch."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
PADDING = torch.arange(5) >= torch.tensor([[3], [5], [1], [4]])


def compare(plain, names, *args, micro_batches=1, **kwargs):
    mesh = dt.init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)
    model = dm.parallelize(copy.deepcopy(plain.eval()), mesh, micro_batches=micro_batches)
    with torch.no_grad():
        expected = plain(*args, **kwargs)
        for each in (model, copy.deepcopy(model)):
            assert_close(each(*args, **kwargs).full_tensor(), expected, equal_nan=True)


def encoder(**options):
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, **options)


@pytest.mark.parametrize("names", [("tp",), ("dp",), ("pp",), ("dp", "tp", "pp")])
def test_padded_tokens_are_unread_and_leave_as_in_torch(names):
    plain, x = encoder(), torch.randn(4, 5, 16).masked_fill(PADDING[..., None], math.nan)
    compare(plain, names, x, src_key_padding_mask=PADDING)


def sends(plain, padding, micro_batches):
    with dt.trace() as trace:
        x = torch.randn(4, 5, 16)
        compare(plain, ("pp",), x, src_key_padding_mask=padding, micro_batches=micro_batches)
    unsplit = [record for record in trace.fallbacks if "micro-batches" in record.reason]
    return sum(record.kind == "send" for record in trace.collectives), bool(unsplit)


@pytest.mark.parametrize("padding", [PADDING, PADDING.flip(1)])
def test_micro_batches_are_used_without_the_mask_check(padding):
    plain = encoder(mask_check=False)
    whole, _ = sends(plain, padding, 1)
    assert whole and sends(plain, padding, 2) == (2 * whole, False)


def test_the_mask_check_keeps_the_batch_whole():
    """One row that is padded at its start decides how all rows are treated."""
    padding = torch.cat([PADDING[:3], PADDING[3:].flip(1)])
    whole, _ = sends(encoder(), padding, 1)
    with pytest.warns(UserWarning, match="runs without micro-batches, since it reads values"):
        assert sends(encoder(), padding, 2) == (whole, True)


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"norm": nn.LayerNorm(16)}, PADDING * -2.0),
        ({}, PADDING.flip(1)),
        ({"mask_check": False}, PADDING.flip(1)),
        ({"enable_nested_tensor": False}, PADDING),
    ],
)
def test_other_masks_and_options(options, padding):
    compare(encoder(**options), ("dp", "tp"), torch.randn(4, 5, 16), src_key_padding_mask=padding)


def test_a_decoder_that_reads_the_padded_memory():
    torch.manual_seed(0)
    plain = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    compare(plain, ("tp",), torch.randn(4, 5, 16), torch.randn(4, 3, 16), src_key_padding_mask=PADDING)
