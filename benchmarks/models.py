"""The language models that several groups time, and their work."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from timing import Timer, device_count

import dtorch_core as dt

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PLAIN, OURS = "plain torch", "DTorch"
PROMPT_TOKENS, NEW_TOKENS = 16, 32
A_TOKEN = "ms a token"

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def smol_config(**changes: Any) -> transformers.LlamaConfig:
    sizes = {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    return transformers.LlamaConfig(**sizes | changes, tie_word_embeddings=True, pad_token_id=2)


def load(device: str, name: str = SMOL, dtype: torch.dtype = torch.float32) -> Any:
    """A GPU machine may have no network, so there the weights are random."""
    if device == "cpu":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    torch.manual_seed(0)
    config = smol_config() if name == SMOL else transformers.GPT2Config()
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device, dtype)


def tp_mesh(device: str, size: int | None = None) -> dt.DeviceMesh:
    return dt.init_device_mesh(device, (size or device_count(device),), mesh_dim_names=("tp",))


def random_tokens(length: int, device: str, batch: int = 1) -> torch.Tensor:
    return torch.randint(100, 20_000, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)


def generating(
    generate: Callable[..., Any], ids: torch.Tensor, tokens: int = NEW_TOKENS, **options: Any
) -> Timer:
    """The milliseconds of a whole call, prompt included, over the new tokens of a row; and those tokens."""

    def run() -> tuple[float, Any]:
        torch.manual_seed(0)
        started = time.perf_counter()
        output = generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options).tolist()
        taken = time.perf_counter() - started
        new = [row[ids.shape[1] :] for row in output]
        if len(new[0]) < tokens:
            raise RuntimeError(f"the text ended after {len(new[0])} of {tokens} tokens: use another prompt")
        return taken * 1000 / tokens, new

    return run
