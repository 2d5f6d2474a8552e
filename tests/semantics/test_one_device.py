"""On a mesh of one device, every result has plain torch's very bits, whatever the placements say."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from same_answer import P, R, S, agree, placer, whole

CALLS = {
    "pointwise": lambda x: (
        x.sin() * x + 0.1,
        F.gelu(x),
        F.silu(x.mT),
        x / 3,
        x.pow(3),
        x.lerp(x.flip(0), 0.3),
    ),
    "reductions": lambda x: (x.sum(), x.mean(0), x.var(-1), x.std(), x.norm(), x.logsumexp(0)),
    "strided": lambda x: (x[:, ::2].sum(1), x.mT.mean(), x[1:, 1:, 1:].exp(), x[:1].expand(3, -1, -1).sum(0)),
    "scans": lambda x: (x.cumsum(0), x.logcumsumexp(-1), x.sort(0), x.topk(2, 0), x.max(-1)),
    "softmax": lambda x: (x.softmax(0), x.log_softmax(-1)),
    "products": lambda x: (x @ x.mT, F.linear(x, x[0], x[1, :, 0]), torch.einsum("bij,bik->jk", x, x)),
    "norms": lambda x: (F.layer_norm(x, (37,), x[0, 0]), F.rms_norm(x, (37,)), F.group_norm(x, 3)),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "convolution": lambda x: (F.conv1d(x, x[:, :, :3]), F.interpolate(x, 50, mode="linear")),
    "losses": lambda x: (F.cross_entropy(x[0], torch.arange(9)), F.mse_loss(x, x.flip(1))),
    "dropout": lambda x: F.dropout(x, 0.3),
}
LAYOUTS = [((1,), [R]), ((1,), [S(0)]), ((1,), [P]), ((1, 1), [S(-1), S(1)])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_calls(name, dtype):
    for layout in LAYOUTS:
        agree(placer(*layout), CALLS[name], torch.randn(5, 9, 37, dtype=dtype))


@pytest.mark.parametrize("name", CALLS)
def test_gradients(name):
    def program(x):
        results = CALLS[name](x)
        results = (
            [results] if torch.is_tensor(results) else [y if torch.is_tensor(y) else y[0] for y in results]
        )
        return [torch.autograd.grad(y.sin().sum(), x, retain_graph=True) for y in results]

    for layout in LAYOUTS[1:3]:
        agree(placer(*layout), program, torch.randn(5, 9, 37).requires_grad_())


def test_a_language_model_infers_and_trains():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    plain, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (3, 7))
    mesh = dt.init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))

    def run(model):
        with torch.no_grad():
            logits = model(ids).logits
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        return whole([logits, loss, [(p, p.grad) for p in model.parameters()]])

    assert_close(run(dm.parallelize(copy.deepcopy(plain), mesh)), run(plain), rtol=0, atol=0)


def test_spectra_are_found_without_their_vectors():
    def program(x):
        return (
            torch.linalg.svdvals(x),
            torch.linalg.eigvalsh(x, "U"),
            torch.linalg.eigvals(x),
            torch.linalg.cond(x),
        )

    agree(placer((1,), [S(0)]), program, torch.randn(2, 9, 9))
    agree(placer((1,), [S(0)]), lambda x: program(x)[0].sum().backward(), torch.randn(9, 9).requires_grad_())
