"""A small training job, which each tool runs on plain torch and on a mesh."""

import copy
import os

import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import dtorch_core as dt
import dtorch_models as dm
from pipelined import named_mesh

BATCHES = torch.randint(3, 32, (4, 4, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in BATCHES.flatten(0, 1)]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.2, "tie_word_embeddings": True}
MESH, OTHER_MESH = {"fsdp": 2}, {"tp": 3}
slow = pytest.mark.skipif(os.environ.get("DTORCH_TEST_MODELS") != "all", reason="`make test-tools` runs it")


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes))


def tokenizer():
    letters = {letter: k for k, letter in enumerate(["<unk>", "<eos>", *"abcdefghijklmnopqrstuvwxyz "])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", pad_token="<unk>")


def spread(model, sizes=MESH):
    """The model on a mesh, or as it is if `sizes` is None."""
    return model if sizes is None else dm.parallelize(model, named_mesh(**sizes))


def lora(model, **options):
    import peft

    options = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def adamw(model, **options):
    """A large eps keeps Adam from magnifying the rounding of a gradient near zero."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, **options)


def train(model, optimizer, batches=BATCHES):
    losses = []
    for ids in batches:
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def trainer(model, folder, **changes):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "use_cpu": True}
    options |= {"per_device_train_batch_size": 4, "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(str(folder), **options | changes)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:4])


def weights(model):
    return copy.deepcopy(dm.full_state_dict(model))


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def assert_state_placed(optimizer):
    assert optimizer.state
    for weight, state in optimizer.state.items():
        assert isinstance(weight, dt.Tensor)
        assert state["exp_avg"].placements == state["exp_avg_sq"].placements == weight.placements
