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


def test_micro_batches():
    compare(encoder(), ("pp",), torch.randn(4, 5, 16), src_key_padding_mask=PADDING, micro_batches=2)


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
