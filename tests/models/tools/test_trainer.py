"""transformers' Trainer."""

import json
import os

import pytest
import transformers

import dtorch_core as dt
from models.tools.jobs import (
    MESH,
    OTHER_MESH,
    ROWS,
    SIZES,
    assert_near,
    assert_same,
    assert_state_placed,
    llama,
    lora,
    slow,
    spread,
    trainer,
    weights,
)

pytest.importorskip("accelerate")
pytest.importorskip("peft")


def losses(run):
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


def mixtral(sizes, seed):
    """Its experts are saved under other keys than it has, which a resuming Trainer would pass over."""
    transformers.set_seed(seed)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    return spread(transformers.MixtralForCausalLM(config), sizes)


MODELS = {
    "full": lambda sizes, seed: spread(llama(seed, attention_dropout=0.2), sizes),
    "lora": lambda sizes, seed: lora(spread(llama(), sizes), lora_dropout=0.2),
    "mixtral": mixtral,
}


@pytest.mark.parametrize(
    "kind", ["full", pytest.param("lora", marks=slow), pytest.param("mixtral", marks=slow)]
)
def test_a_run_follows_plain_torch_and_resumes_anywhere(kind, tmp_path):
    (plain := trainer(MODELS[kind](None, 0), tmp_path / "plain", save_strategy="no")).train()
    (unbroken := trainer(MODELS[kind](MESH, 0), tmp_path / "run")).train()
    assert_near(losses(unbroken), losses(plain))
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-2", "checkpoint-4"]
    for sizes in (MESH, OTHER_MESH, None) if kind == "full" else (MESH,):
        resumed = trainer(MODELS[kind](sizes, 1), tmp_path / "run")
        resumed.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
        (assert_same if sizes == MESH else assert_near)(weights(resumed.model), weights(unbroken.model))
        if sizes:
            assert_state_placed(resumed.optimizer)


def test_other_gpus_do_not_multiply_the_batch(tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), per_device_train_batch_size=4, use_cpu=True)
    arguments._n_gpu = 2  # as on a machine with two
    assert (
        transformers.Trainer(llama(), arguments, train_dataset=ROWS).get_train_dataloader().total_batch_size
        == 8
    )
    run = transformers.Trainer(spread(llama()), arguments, train_dataset=ROWS)
    assert (run.args.n_gpu, run.get_train_dataloader().total_batch_size) == (1, 4)


@slow
def test_accumulated_and_clipped_steps_resume_bit_for_bit(tmp_path):
    options = {"gradient_accumulation_steps": 2, "max_steps": 6, "save_steps": 3, "max_grad_norm": 0.1}
    runs = [trainer(MODELS["full"]({"fsdp": 2, "tp": 2}, seed), tmp_path, **options) for seed in (0, 1)]
    runs[0].train()
    runs[1].train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(weights(runs[1].model), weights(runs[0].model))


@slow
def test_the_best_and_the_last_checkpoint_are_kept_as_in_plain_torch(tmp_path):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 2,
        "max_steps": 3,
    }
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    found = []
    for name, sizes in (("plain", None), ("ours", MESH)):
        (run := trainer(spread(llama(), sizes), folder := tmp_path / name, **options)).train()
        best = json.loads((folder / "checkpoint-3/trainer_state.json").read_text())["best_model_checkpoint"]
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
        found.append((os.path.relpath(best, folder), files, weights(run.model)))
    assert found[0][:2] == found[1][:2]
    assert found[0][0] == "checkpoint-1"
    assert_near(found[1][2], found[0][2])


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def refuses(model, name, cause, **options):
        before = weights(model)
        with pytest.raises(dt.InputError, match=cause):
            trainer(model, tmp_path / name, **options).train(resume_from_checkpoint=True)
        assert_same(weights(model), before)

    trainer(llama(), tmp_path / "full", max_steps=1).train()
    trainer(lora(llama()), tmp_path / "lora", max_steps=1).train()
    refuses(spread(llama(1, num_hidden_layers=2)), "full", "Missing key.*layers.1")
    refuses(spread(llama(1, intermediate_size=8)), "full", "size mismatch for.*down_proj")
    refuses(spread(llama(1)), "full", "optimizer.pt does not fit this SGD", optim="sgd")
    refuses(spread(llama(1)), "lora", "holds an adapter")
    refuses(spread(lora(llama(1), r=2)), "lora", "size mismatch for.*lora_A")
    refuses(
        spread(lora(llama(1), target_modules=["q_proj", "v_proj"])), "lora", "Missing.*v_proj.*Unexp.*o_proj"
    )
    os.truncate(tmp_path / "full/checkpoint-1/optimizer.pt", 100)
    refuses(spread(llama(1)), "full", "optimizer.pt is truncated")
    (tmp_path / "full/checkpoint-1/trainer_state.json").unlink()
    refuses(spread(llama(1)), "full", "no trainer_state.json")
