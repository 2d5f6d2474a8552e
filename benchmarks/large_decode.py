"""Greedy decoding on one GPU, with a Llama of 1.2 billion random weights in bfloat16.

A time is that of a long call less a short one, over the tokens between, which leaves the prompt out.
"""

import copy
import time
from typing import Any

import torch
import transformers
from timing import Row, Timer, measure, row

import dtorch_models as dm
from models import A_TOKEN, OURS, PLAIN, PROMPT_TOKENS, tp_mesh

SIZES = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
FEW, MANY = 16, 112
READING = "reading the weights once"


def decoding(model: Any, ids: torch.Tensor) -> Timer:
    def generate(count: int) -> tuple[float, list[int]]:
        started = time.perf_counter()
        (tokens,) = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count).tolist()
        return time.perf_counter() - started, tokens

    def run() -> tuple[float, Any]:
        (short, _), (long, tokens) = generate(FEW), generate(MANY)
        return (long - short) * 1000 / (MANY - FEW), tokens

    return run


def reading(model: Any) -> Timer:
    weights = torch.cat([weight.flatten() for weight in model.parameters()])

    def run() -> tuple[float, Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        weights.sum()  # so that the GPU is busy while the timed call is launched
        start.record()
        weights.sum()
        end.record()
        end.synchronize()
        return start.elapsed_time(end), None

    return run


@torch.no_grad()
def run(device: str, rounds: int) -> list[Row]:
    if device != "cuda":
        return []
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, pad_token_id=0, eos_token_id=None)
    with torch.device(device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(1, config.vocab_size, (1, PROMPT_TOKENS))
    model = dm.parallelize(copy.deepcopy(plain), tp_mesh(device, 1))

    def check(name: str, tokens: list[int], expected: list[int]) -> tuple[bool, str]:
        """Random weights give near ties, which rounding may decide, so each token is judged after its own."""
        text = torch.tensor([tokens], device=device)
        logits = plain(text).logits[0, PROMPT_TOKENS - 1 : -1].float()
        behind = logits.amax(1) - logits.gather(1, text[0, PROMPT_TOKENS:, None])[:, 0]
        good = int((behind <= 0.25 * logits.std(1)).sum())
        return good == MANY, f"{good} of {MANY} tokens are plain torch's best, within rounding"

    timers = {PLAIN: decoding(plain, ids), OURS: decoding(model, ids), READING: reading(plain)}
    times, work = measure(timers, rounds, check, warm_ups=1), "Captured decode, a 1B Llama"
    return [row(work, A_TOKEN, times, OURS, PLAIN, 1 / 3), row(work, A_TOKEN, times, OURS, READING, 1.5)]
