"""`parallelize` keeps the user's objects, and places what comes later. The oracle is plain torch."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from pipelined import named_mesh

peft = pytest.importorskip("peft")

from models.user_programs import (  # noqa: E402
    IDS,
    Marked,
    Program,
    check,
    plain,
    template,
)

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
TRAIN, SPREAD = ("train", 4, "call", "step"), ("parallelize",)
PROGRAMS = {
    "optimizer made before": [("make_optimizer", "adamw"), SPREAD, TRAIN, TRAIN],
    "optimizer with state": [("make_optimizer", "fused"), TRAIN, SPREAD, TRAIN],
    "gradient from before": [("train", 4, "call", "nothing"), SPREAD, TRAIN],
    "class and attribute": [("mark", 1), SPREAD, ("cast", torch.float64), TRAIN, ("copy", "deepcopy")],
    "hooks": [("hook", "gradient", 1), ("hook", "accumulated", 2), SPREAD, TRAIN, ("unhook", 0), TRAIN],
    "ties": [("tie", "data", 0), ("tie", "transpose", 9), SPREAD, ("write", 0), TRAIN],
    "tied state assigned": [("tie", "object", 0), SPREAD, ("save",), ("load", True, False), TRAIN],
    "state from another mesh": [TRAIN, ("save",), SPREAD, TRAIN, ("load", False, True), TRAIN],
    "merged adapter": [("tie", "object", 0), SPREAD, ("adapt", 6), TRAIN, ("merge",), ("generate", 1)],
    "pickled and distributed again": [SPREAD, TRAIN, ("copy", "pickle"), TRAIN],
}


def llama():
    return copy.deepcopy(template("llama")).eval()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))


def lora(model, *targets, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def alike(program, **sizes):
    """`program(spread)` must return the same whether or not `spread` parallelizes."""
    expected = plain(program(lambda model: model))
    actual = plain(program(lambda model: dm.parallelize(model, named_mesh(**sizes))))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "dim"), [(name, dim) for name in PROGRAMS for dim in ("tp", "dp", "pp")])
def test_a_program_runs_as_on_plain_torch(name, dim):
    assert check(Program("llama", {dim: 2}, [*PROGRAMS[name], ("finish",)]))


def test_an_adapter_is_merged_into_a_model_with_tied_embeddings():
    assert check(Program("gpt2", {"tp": 2}, [SPREAD, ("adapt", 34), ("merge",), ("finish",)]))


def test_an_ordinary_parameter_is_exactly_a_distributed_tensor():
    model = mlp()
    model[0].bias = Marked(model[0].bias.data)
    model.register_buffer("count", torch.zeros(2))
    before = [*model.parameters(), model.count]
    dm.parallelize(model, named_mesh(tp=2))
    assert list(map(id, before)) == list(map(id, [*model.parameters(), model.count]))
    assert type(model[0].weight) is type(model.count) is dt.Tensor
    assert isinstance(model[0].weight, nn.Parameter) and not isinstance(model.count, nn.Parameter)
    assert isinstance(model[0].bias, Marked) and model[0].bias.local_shapes == [(16,)] * 2
    assert isinstance(copy.deepcopy(model)[0].bias, Marked)


def test_optimizer_state_from_before_is_sharded():
    optimizer = torch.optim.AdamW((model := mlp()).parameters())
    model(X).sum().backward()
    optimizer.step()
    dm.parallelize(model, named_mesh(tp=2))
    with dt.strict(fallbacks=False):
        optimizer.step()
    assert all(optimizer.state[x]["exp_avg"].placements == x.placements for x in model.parameters())


def test_a_graph_from_before_still_reaches_the_parameters():
    def program(spread):
        (model := mlp())[0].weight.register_hook(lambda grad: grad / 2)
        loss = model(X).square().sum()
        spread(model)
        loss.backward()
        return [x.grad for x in model.parameters()]

    alike(program, tp=2)


def test_views_of_one_storage_stay_tied():
    def program(spread):
        model = mlp()
        model[2].bias = nn.Parameter(model[0].weight.data[3])
        model.register_buffer("bits", model[0].weight.data[2:5].view(torch.int16))
        model.corner, model.live = [model[0].weight.data[:2, 1:3]], model[2].weight.t()
        spread(model)
        with torch.no_grad():
            model[0].weight.mul_(2)
            model[2].weight.add_(1)
        (model(X).sum() + model.live.square().sum()).backward()
        return model[2].bias, model.bits, model.corner, model.live, [x.grad for x in model.parameters()]

    alike(program, tp=2)


def test_slices_of_one_storage_that_do_not_overlap_are_sharded():
    model, flat = mlp(), torch.randn(512)
    model[0].weight.data, model[2].weight.data = flat[:256].view(32, 8), flat[256:].view(8, 32)
    assert dm.parallelize(model, named_mesh(tp=2))[2].weight.local_shapes == [(8, 16)] * 2


def test_two_models_may_share_a_layer():
    def program(spread):
        first, second = mlp(), mlp()
        second[0] = first[0]
        spread(first)(X).sum().backward()
        spread(second)(X).sum().backward()
        return first[0].weight.grad

    alike(program, dp=2, tp=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer_trains():
    def program(spread):
        model = mlp()
        model[2] = torch.jit.script(model[2])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        spread(model)(X).sum().backward()
        optimizer.step()
        return model(X)

    alike(program, dp=2)


def test_an_error_leaves_every_tensor_plain():
    model = mlp()
    model[2].register_buffer("sparse", torch.eye(2).to_sparse())
    with pytest.raises(dt.InputError):
        dm.parallelize(model, named_mesh(dp=2))
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    assert type(model(X)) is torch.Tensor
    with pytest.raises(dt.InputError, match="lazy layers"):
        dm.parallelize(nn.LazyLinear(2), named_mesh(dp=2))


def test_a_deleted_model_is_freed_at_once():
    model = dm.parallelize(mlp(), named_mesh(dp=2))
    model(X).sum().backward()
    gc.disable()
    try:
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_loaded_weights_are_not_initialised_again(tmp_path):
    llama().save_pretrained(tmp_path)
    model = dm.parallelize(transformers.LlamaForCausalLM.from_pretrained(tmp_path), named_mesh(tp=2))
    model.apply(model._init_weights)
    torch.testing.assert_close(dm.full_state_dict(model), dict(llama().state_dict()))


@pytest.mark.parametrize("before", [True, False])
def test_few_kv_heads_are_invisible(before):
    def program(spread):
        model, seen = llama(), []
        model = spread(lora(model, "k_proj", "v_proj")) if before else lora(spread(model), "k_proj", "v_proj")
        attention = model.get_base_model().model.layers[0].self_attn
        attention.k_proj.register_forward_hook(lambda module, args, output: seen.append(output))
        output = model(IDS, labels=IDS)
        output.loss.backward()
        grads = [x.grad for x in model.parameters() if x.requires_grad]
        return seen, grads, output.past_key_values.layers[0].keys, attention.num_key_value_groups

    alike(program, tp=4)


def test_a_prefix_of_few_kv_heads_fits():
    def program(spread):
        torch.manual_seed(0)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(spread(llama()), config)(input_ids=IDS).logits

    alike(program, tp=4)


def test_a_new_adapter_is_cut_like_its_layer_and_can_be_saved(tmp_path):
    model = lora(dm.parallelize(llama(), named_mesh(tp=2)), "q_proj", "o_proj")
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"]))
    attention = model.get_base_model().model.layers[0].self_attn
    for name in ("default", "second"):
        assert attention.q_proj.lora_B[name].weight.local_shapes == [(8, 2)] * 2
        assert attention.o_proj.lora_A[name].weight.local_shapes == [(2, 8)] * 2
    with dt.strict(fallbacks=False):
        logits = model(IDS).logits
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(plain(logits), peft.PeftModel.from_pretrained(llama(), tmp_path)(IDS).logits)


@pytest.mark.parametrize("mean", [False, True])
def test_a_resized_table_stays_sharded(mean):
    def program(spread):
        model = spread(llama())
        torch.manual_seed(0)
        for weight in (model.resize_token_embeddings(24, mean_resizing=mean).weight, model.lm_head.weight):
            assert not isinstance(model.model.norm.weight, dt.Tensor) or weight.local_shapes == [(12, 16)] * 2
        return model(IDS + 6).logits

    alike(program, tp=2)


def test_replacements_take_the_placements_and_hooks_of_their_place():
    model = dm.parallelize(mlp(), named_mesh(tp=2, pp=2))
    stage = model[2].weight.device_mesh
    model[2], model[0].weight = nn.Linear(32, 3), nn.Parameter(torch.ones(32, 8))
    assert model[0].weight.local_shapes == [(16, 8)] * 2
    assert (model[2].weight.local_shapes, model[2].weight.device_mesh) == ([(3, 16)] * 2, stage)
    with dt.strict():
        assert model(X).placements == (dt.Replicate(),)


def test_a_table_that_is_grown_by_hand_is_sharded_and_keeps_its_views():
    table = dm.parallelize(llama(), named_mesh(tp=2)).get_input_embeddings()
    grown = table.weight.new_zeros(24, 16)
    last = grown[20:]
    table.weight = nn.Parameter(grown)
    assert table.weight.local_shapes == [(12, 16)] * 2
    last.fill_(1)
    assert table(torch.tensor([19, 20])).sum(1).tolist() == [0, 16]
    with pytest.raises(dt.PlacementError, match="cannot move a view"):
        last.redistribute_([dt.Replicate()])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", [None, {"dp": 2, "tp": 2}, {"pp": 2}])
def test_a_loaded_state_takes_the_placements(assign, source):
    def build(seed):
        torch.manual_seed(seed)
        model = copy.deepcopy(template("qwen3"))
        model.register_buffer("kept", torch.randn(3))
        return model.apply(lambda x: x.reset_parameters() if isinstance(x, nn.Linear) else None)

    model, other = dm.parallelize(build(0), named_mesh(tp=2)), build(1)
    before = [(x.device_mesh, x.placements) for x in model.state_dict().values()]
    model.load_state_dict(
        (dm.parallelize(other, named_mesh(**source)) if source else other).state_dict(), assign=assign
    )
    assert [(x.device_mesh, x.placements) for x in model.state_dict().values()] == before
    assert model.lm_head.weight.is_set_to(model.model.embed_tokens.weight)
    torch.testing.assert_close(dm.full_state_dict(model), dict(build(1).state_dict()))


ENTRIES = {
    "forward": lambda model: model.forward(IDS)[0],
    "backbone": lambda model: model.model(IDS)[0],
    "inner forward": lambda model: model.model.forward(input_ids=IDS)[0],
    "layer": lambda model: model.model.layers[0].mlp(torch.ones(4, 3, 16)),
    "wrapper": lambda model: lora(model, "q_proj", task_type="CAUSAL_LM").generate(
        input_ids=IDS, max_new_tokens=2
    ),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_dp_shards_the_batch_however_the_model_is_entered(entry):
    model, seen = dm.parallelize(llama(), named_mesh(dp=2)), []
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
    torch.testing.assert_close(plain(ENTRIES[entry](model)), ENTRIES[entry](llama()))
    assert {shape[0] for x in seen for shape in x.local_shapes} == {2}


def test_dp_shards_for_the_forward_of_a_single_layer():
    layer = dm.parallelize(nn.Linear(8, 2), named_mesh(dp=2))
    for each in (layer, copy.deepcopy(layer)):
        assert each.forward(X).local_shapes == [(2, 2)] * 2


def test_dp_carries_a_write_to_the_input_back():
    def program(spread):
        spread(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 2)))(x := X.clone())
        return x

    alike(program, dp=2)


def test_dp_still_shards_after_ctrl_c():
    def interrupt(module, args):
        raise KeyboardInterrupt

    model = dm.parallelize(mlp(), named_mesh(dp=2))
    with model[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    assert model[0](X).local_shapes == [(2, 32)] * 2


def test_a_parameter_that_comes_later_leaves_its_old_memory_as_with_module_to():
    plain, outside = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)), torch.ones(32, 8)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    for each in (plain, model):
        each[0].weight = nn.Parameter(outside)
    plain.to(torch.float64)
    outside.mul_(2)
    assert torch.equal(model[0].weight.full_tensor().double(), plain[0].weight)
    assert torch.equal(plain[0].weight, torch.ones(32, 8))

    shared = dt.distribute_tensor(outside, model[0].weight.device_mesh, model[0].weight.placements)
    model[0].weight = nn.Parameter(shared)
    shared.mul_(2)
    assert torch.equal(model[0].weight.full_tensor(), 2 * outside)
