"""Quantized models, against plain torch on the same weights in floats."""

import copy
import io
import sys

import pytest
import torch
import transformers
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
import dtorch_ops_quantized as dq

IDS = torch.randint(3, 64, (4, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 67, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def mesh(**sizes):
    return dt.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def build(kind="llama", **changes):
    torch.manual_seed(0)
    options = SIZES | {"intermediate_size": 96, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **options | {"initializer_range": 0.1} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(bias, std=0.1)
    return model


def values(codes, scales):
    if codes.dtype == torch.uint8:
        codes = (torch.stack([codes % 16, codes // 16], -1).flatten(1).int() + 8) % 16 - 8
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def rounded_like(plain, model):
    """Round the plain model's weights in place, where and as finely as the other's are quantized."""
    for name, codes in model.named_parameters():
        if name.endswith(".weight_codes"):
            layer = plain.get_submodule(name.removesuffix(".weight_codes"))
            weight = layer.weight.data.t() if type(layer).__name__ == "Conv1D" else layer.weight.data
            expected = dq.quantize(weight, 8 if codes.dtype == torch.int8 else 4)
            assert torch.equal(codes.full_tensor(), expected[0])
            weight.copy_(values(*expected))
    return plain


def pair(scheme="int4", kind="llama", sizes=None, **changes):
    model = dm.parallelize(build(kind, **changes), mesh(**sizes or {"tp": 2}), quantize=scheme)
    return model, rounded_like(build(kind, **changes), model)


def assert_close(found, expected):
    torch.testing.assert_close(found.full_tensor(), expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("scheme", "kind", "sizes", "changes"),
    [
        ("int8", "llama", {"tp": 1}, {"tie_word_embeddings": True}),
        ("int4", "llama", {"tp": 3}, {"attention_bias": True}),  # heads of 16 are cut inside a group
        ("int4", "gpt2", {"fsdp": 2, "tp": 2}, {"n_positions": 8}),
        ("int8", "phi3", {"pp": 2, "tp": 2}, {}),
    ],
)
@torch.no_grad()
def test_a_checkpoint_loads_to_the_same_codes_on_any_mesh(tmp_path, scheme, kind, sizes, changes):
    plain = build(kind, **changes)
    plain.save_pretrained(tmp_path)
    model = dm.from_pretrained(tmp_path, mesh(**sizes), quantize=f" {scheme.upper()}")
    floats = [name for name, p in model.named_parameters() if p.ndim == 2 and name.endswith(".weight")]
    assert floats == (["transformer.wpe.weight"] if kind == "gpt2" else [])
    assert model.dtype == torch.float32 and model.lm_head.weight_codes.dtype == torch.int8
    tied = model.lm_head.weight_codes is model.get_input_embeddings().weight_codes
    assert tied == plain.config.tie_word_embeddings
    with dt.trace() as trace:
        assert_close(model(IDS).logits, rounded_like(plain, model)(IDS).logits)
    assert not trace.fallbacks
    with pytest.raises(dt.InputError, match="cannot write quantized"):
        model.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()


@torch.no_grad()
def test_decoding_is_captured_and_communicates_as_in_floats():
    model, plain = pair()
    options = {"attention_mask": torch.ones_like(IDS[:1]), "max_new_tokens": 8}
    with dt.trace() as trace:
        assert model.generate(IDS[:1], **options).tolist() == plain.generate(IDS[:1], **options).tolist()
    assert "dtorch::subgraph" in [record.op_type for record in trace.operators] and not trace.fallbacks
    assert model.model.layers[0].mlp.down_proj.weight_codes.local_shapes == [(64, 32), (64, 16)]
    with dt.strict():
        model(IDS)


@pytest.mark.parametrize(
    ("kind", "changes", "left"),
    [("llama", {"intermediate_size": 80}, "down_proj"), ("mixtral", {"num_key_value_heads": 2}, "experts")],
)
@torch.no_grad()
def test_weights_that_stay_in_floats_are_named(kind, changes, left):
    with pytest.warns(UserWarning, match=f"stay in floats, such as .*{left}"):
        model, plain = pair("int8", kind, **changes)
    assert_close(model(IDS).logits, plain(IDS).logits)


def test_lora_trains_and_the_weights_do_not(tmp_path):
    peft = pytest.importorskip("peft")
    model, plain = pair(tie_word_embeddings=True)
    with pytest.raises(dt.InputError, match="cannot be trained"):
        model(IDS, labels=IDS).loss.backward()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, plain = (peft.get_peft_model(each, config) for each in (model, plain))
    model.load_state_dict({k: v for k, v in plain.state_dict().items() if "lora" in k}, strict=False)
    for each in (model, plain):
        each(IDS, labels=IDS).loss.backward()
    layer = model.model.model.layers[0].mlp.down_proj
    assert layer.lora_A.default.weight.local_shapes == [(8, 64), (8, 32)]
    trained = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    assert trained.keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    for name, grad in trained.items():
        assert_close(model.get_parameter(name).grad, grad)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()
    with pytest.raises(dt.InputError, match="merge an adapter"):
        model.merge_and_unload()


def test_other_code_reads_a_weight_and_cannot_write_it():
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(3, 64, requires_grad=True)
    model = dm.parallelize(copy.deepcopy(plain), mesh(tp=2), quantize="int4")
    layer, expected = model[0], rounded_like(plain, model)[0]
    layer.weight.requires_grad = False
    with dt.trace() as trace:
        assert_close(x @ layer.weight.T, x @ expected.weight.T)
        assert_close(layer.weight.sum(0), expected.weight.sum(0))
    assert [fallback.name for fallback in trace.fallbacks] == ["sum"]
    assert (layer.weight.shape, layer.weight.dtype) == ((32, 64), torch.float32)
    found = torch.autograd.grad(model(x).square().sum(), [x, layer.bias])
    wanted = torch.autograd.grad(plain(x).square().sum(), [x, expected.bias])
    torch.testing.assert_close([found[0], found[1].full_tensor()], list(wanted), rtol=1e-3, atol=2e-4)
    for write in ("w.zero_()", "w[0] = 1", "w.data += 1", "w.detach()[0].t().mul_(2)", "w.data = w * 2"):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), pytest.raises(dt.InputError, match="cannot be changed"):
                exec(write, {"w": layer.weight})
    torch.save(model, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), plain(x))
    twin = copy.deepcopy(model).bfloat16()
    assert (twin[0].weight.dtype, layer.weight.dtype) == (torch.bfloat16, torch.float32)
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16


@pytest.mark.parametrize("scheme", ["rows", "int4", "asymmetric", "config"])
@torch.no_grad()
def test_torchao_weights_keep_their_values(tmp_path, scheme):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "asymmetric": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8), ao.MappingType.ASYMMETRIC),
    }.get(scheme, ao.Int8WeightOnlyConfig())
    plain = build(num_hidden_layers=1)
    if scheme == "config":
        plain.save_pretrained(tmp_path / "floats")
        options = {"quantization_config": transformers.TorchAoConfig(config)}
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", **options)
        plain.save_pretrained(tmp_path / "int8")
        with pytest.warns(UserWarning, match="passed through"):
            model = dm.from_pretrained(tmp_path / "int8", mesh(tp=2))
    else:
        ao.quantize_(plain, config)
        model = dm.parallelize(copy.deepcopy(plain), mesh(tp=2))
    codes = model.model.layers[0].mlp.down_proj.weight_codes
    assert codes.placements[0].is_shard(1)
    assert codes.dtype == (torch.uint8 if scheme == "int4" else torch.int8)
    with dt.strict():
        logits = model(IDS).logits
    torch.testing.assert_close(logits.full_tensor(), plain(IDS).logits)


def test_other_schemes_are_refused_by_name(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model := nn.Sequential(nn.Linear(32, 32)), ao.Int8DynamicActivationInt8WeightConfig())
    with pytest.raises(dt.InputError, match="Int8Tensor with quantized or scaled activations"):
        dm.parallelize(model, mesh(tp=2))
    with pytest.raises(dt.InputError, match="already quantized"):
        dm.parallelize(model, mesh(tp=2), quantize="int4")
    with pytest.raises(dt.InputError, match="gptq has quantized"):
        dm.parallelize(build(quantization_config={"quant_method": "gptq"}), mesh(tp=2))
    transformers.LlamaConfig(quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    with pytest.raises(dt.InputError, match="awq has quantized"):
        dm.from_pretrained(tmp_path, mesh(tp=2), model_class=transformers.LlamaForCausalLM)
    with pytest.raises(dt.InputError, match="int8 and int4, not 'nf4'"):
        dm.from_pretrained("unread", mesh(tp=2), quantize="nf4")


def test_without_the_pack_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dtorch_ops_quantized", None)
    with pytest.raises(dt.InputError, match="needs the pack dtorch-ops-quantized"):
        dm.from_pretrained("unread", mesh(tp=2), quantize="int8")
