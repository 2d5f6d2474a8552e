"""accelerate's `save_state` and `load_state`."""

import os

import pytest

import dtorch_core as dt
from models.tools.jobs import (
    BATCHES,
    MESH,
    OTHER_MESH,
    adamw,
    assert_near,
    assert_same,
    assert_state_placed,
    llama,
    slow,
    spread,
    train,
    weights,
)

accelerate = pytest.importorskip("accelerate")


def prepared(model, **project):
    config = accelerate.utils.ProjectConfiguration(**project)
    accelerator = accelerate.Accelerator(cpu=True, project_config=config)
    return accelerator, *accelerator.prepare(model, adamw(model))


@pytest.mark.parametrize("safe", [True, pytest.param(False, marks=slow)])
def test_a_state_resumes_anywhere(safe, tmp_path):
    accelerator, model, optimizer = prepared(spread(llama(attention_dropout=0.2)))
    losses = train(model, optimizer, BATCHES[:2])
    assert accelerator.save_state(str(tmp_path / "state"), safe_serialization=safe) == tmp_path / "state"
    losses += train(model, optimizer, BATCHES[2:])
    assert_near(losses, train(*prepared(llama(attention_dropout=0.2))[1:]))
    for sizes in (MESH, OTHER_MESH, None):
        accelerator, resumed, optimizer = prepared(spread(llama(1, attention_dropout=0.2), sizes))
        accelerator.load_state(tmp_path / "state")
        if sizes:
            assert_state_placed(optimizer)
        train(resumed, optimizer, BATCHES[2:])
        (assert_same if sizes == MESH else assert_near)(weights(resumed), weights(model))


@slow
def test_numbered_states_are_deleted_only_after_the_next_is_whole(tmp_path):
    naming = {"project_dir": str(tmp_path), "automatic_checkpoint_naming": True, "total_limit": 1}
    accelerator, model, optimizer = prepared(spread(llama()), **naming)
    seen = []
    accelerator.register_save_state_pre_hook(lambda *_: seen.append(os.listdir(tmp_path / "checkpoints")))
    for ids in BATCHES[:2]:
        train(model, optimizer, [ids])
        accelerator.save_state()
    assert [*seen, os.listdir(tmp_path / "checkpoints")] == [[], ["checkpoint_0"], ["checkpoint_1"]]
    accelerator, resumed, _ = prepared(spread(llama(1)), **naming)
    accelerator.load_state()
    assert_same(weights(resumed), weights(model))


def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    def refuses(model, cause):
        before = weights(model)
        with pytest.raises(dt.InputError, match=cause):
            prepared(model)[0].load_state(tmp_path)
        assert_same(weights(model), before)

    prepared(llama())[0].save_state(tmp_path)
    refuses(spread(llama(1, num_hidden_layers=2)), "model.safetensors does not fit.*Missing.*layers.1")
    refuses(spread(llama(1, tie_word_embeddings=False)), "Missing.*lm_head")
    (tmp_path / "optimizer.bin").unlink()
    refuses(spread(llama(1)), "cannot read.*optimizer.bin")
