"""Quantized weights on GPUs, against plain torch on the same values in floats."""

import pytest
import torch

import dtorch_models as dm
from on_cuda import NEEDS_GPU, assert_close, cuda_mesh, llama, whole

dq = pytest.importorskip("dtorch_ops_quantized")
pytestmark = NEEDS_GPU


@pytest.mark.parametrize(("scheme", "dtype"), [("int8", torch.float32), ("int4", torch.bfloat16)])
@torch.no_grad()
def test_a_quantized_llama_gives_the_logits_of_its_rounded_weights(scheme, dtype):
    plain, model = (llama(dtype, num_hidden_layers=1) for _ in range(2))
    dm.parallelize(model, cuda_mesh(tp=2), quantize=scheme)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_codes"):
            weight, rounded = plain.get_submodule(name).weight, whole(layer.weight.dequantize())
            assert 0 < (rounded - weight.cpu()).float().std() < weight.float().std().item() / 10
            weight.copy_(rounded)
    ids = torch.randint(1, 256, (2, 5), device="cuda")
    assert_close(model(ids).logits, plain(ids).logits)
