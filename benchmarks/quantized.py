"""Decoding SmolLM2-135M on int8 and int4 weights, beside llama.cpp's Q8_0 and Q4_0, and what each loses.

A time starts at the first token. A loss is the Kullback-Leibler divergence from float32's distribution of the
next token, as a mean over quantized.txt.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llama
import numpy as np
import products
import torch
import transformers
from command import PROMPT
from timing import Row, Timer, Timers, best, measure_apart, row

import dtorch_models as dm
from models import A_TOKEN, OURS, SMOL, load, tp_mesh

DECODE, LOSS, TOKENS = "decode", "loss", 100
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}


def loss(logits: Callable[[], torch.Tensor], expected: np.ndarray) -> Timer:
    """In thousandths of a nat. It is worked out once, since it does not vary."""

    @cache
    def run() -> tuple[float, Any]:
        found, wanted = logits().log_softmax(-1), torch.from_numpy(expected)
        return 1000 * torch.kl_div(found, wanted, log_target=True).sum(-1).mean().item(), None

    return run


def decoding(engine: dm.Engine, prompt: list[int]) -> tuple[float, Any]:
    """On the engine of `dtorch generate`. Its tokens come in bursts, so a request for one is subtracted."""

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        assert len(list(engine.submit(prompt, max_tokens=tokens, ignore_eos=True))) == tokens
        return time.perf_counter() - started

    return (seconds(TOKENS) - seconds(1)) * 1000 / (TOKENS - 1), None


def dtorch(prompt: list[int], text: list[int], expected: np.ndarray) -> Timers:
    timers: Timers = {}
    for scheme in PEERS:
        model = dm.from_pretrained(SMOL, tp_mesh("cpu"), dtype=torch.float32, quantize=scheme)
        timers[DECODE, scheme] = partial(decoding, dm.Engine(model), prompt)
        timers[LOSS, scheme] = loss(
            lambda model=model: model(torch.tensor([text])).logits[0].full_tensor(), expected
        )
    return timers


def llama_cpp(files: dict[str, Path], prompt: list[int], text: list[int], expected: np.ndarray) -> Timers:
    timers: Timers = {}
    for kind, file in files.items():
        for name, context in llama.contexts(file).items():
            timers[DECODE, f"{kind}, {name}"] = lambda context=context: (
                llama.decoding(prompt, text[:TOKENS], context)[0],
                None,
            )
            timers[LOSS, f"{kind}, {name}"] = loss(
                lambda context=context: torch.from_numpy(context.all_logits(text)), expected
            )
    return timers


def run(device: str, rounds: int) -> list[Row]:
    if device != "cpu":
        return []
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = tokenizer.encode(Path(__file__).with_suffix(".txt").read_text(encoding="utf-8"))
    with torch.no_grad():
        work = prompt, text, load("cpu")(torch.tensor([text])).logits[0].log_softmax(-1).numpy()
    limits, files = products.contenders(DECODE, ["int8"]), llama.files(DECODE, list(PEERS.values()))
    peers = {llama.NAME: (partial(llama_cpp, files, *work),)} if files else {}
    settings = [f"{llama.NAME}, {kind}" for kind in files]
    contenders = {OURS: (partial(dtorch, *work),)} | peers | limits
    found = measure_apart(contenders, rounds, settings_of=settings, warm_ups=1)
    times, losses, rows = found[DECODE], found[LOSS], []
    for scheme, kind in PEERS.items():
        ours, title = f"{OURS}, {scheme}", f"Decode in {scheme}, {TOKENS} tokens"
        if limits and scheme == "int8":
            rows.append(row(title, A_TOKEN, times, ours, f"{products.NAME}, int8", 1.8))
        peer, most = (best(times, f"{llama.NAME}, {kind}"), 1) if peers else (ours, None)
        rows.append(row(title, A_TOKEN, times, ours, peer, most))
        rows.append(row(f"Divergence of {scheme} from float32", "millinats", losses, ours, peer, most))
    return rows
