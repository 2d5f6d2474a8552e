"""What the tests marked `cuda` share. They run on GPUs, and on the stand-in of tests/cuda_standin."""

import os

import pytest
import torch

import dtorch_core as dt

ON_STANDIN = "STANDIN_GPUS" in os.environ
NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def cuda_mesh(**dims):
    """A mesh in this process, folded onto the GPUs present."""
    dt.init("threads", fold=True)
    return dt.init_device_mesh("cuda", tuple(dims.values()), mesh_dim_names=tuple(dims))


def whole(x):
    return (x.full_tensor() if isinstance(x, dt.Tensor) else x).detach().cpu()


def assert_close(actual, expected):
    """Floats may differ by a part of the largest expected value. NaN is never right."""
    actual, expected = whole(actual), whole(expected)
    part = 0 if not expected.is_floating_point() else 1e-4 if expected.element_size() > 2 else 3e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=part * float(expected.abs().max()))


def assert_same_gradients(model, plain):
    """As one vector, since some gradients, such as that of a key's bias, are only rounding error."""
    pairs = [(model.get_parameter(name).grad, weight.grad) for name, weight in plain.named_parameters()]
    assert_close(*(torch.cat([whole(x).flatten() for x in side]) for side in zip(*pairs, strict=True)))


def llama(dtype=torch.float32, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | options)).to("cuda", dtype)
