"""`dtorch generate` on SmolLM2-135M for 200 tokens, beside llama.cpp, plain torch and the bare products.

The command runs in a new process each turn, and is timed from outside by when its text arrives. Like
llama.cpp's, its time starts at the first token. The times of `generate()` include the prompt.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any

import llama
import products
import torch
import transformers
from timing import Row, Timers, best, measure_apart, row

import dtorch_models as dm
from models import A_TOKEN, PLAIN, SMOL, generating, load, tp_mesh

PROMPT, TOKENS = "Write a long story about a lighthouse keeper.", 200
WORK, COMMAND, IN_PROCESS = "decode", "`dtorch generate`", "DTorch, `from_pretrained`"
LLAMA_AGREES = 0.95
"""The least share of tokens that llama.cpp must choose alike: it may round activations to 16 bits."""


def command_line(model: str = SMOL, prompt: str = PROMPT, tokens: int = TOKENS) -> list[str]:
    dtorch = [sys.executable, "-c", "from dtorch_core.cli import main; main()"]
    return [*dtorch, "generate", model, "--mesh", "tp=2", "--prompt", prompt, "--max-new-tokens", str(tokens)]


def streamed(line: list[str]) -> list[tuple[float, bytes]]:
    """Each piece of a command's output, with the time at which it came."""
    pieces = []
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors) as process:
            while piece := os.read(process.stdout.fileno(), 1 << 16):
                pieces.append((time.perf_counter(), piece))
        if process.returncode or not pieces:
            errors.seek(0)
            raise RuntimeError(f"dtorch generate exited {process.returncode}:\n{errors.read()}")
    return pieces


def command() -> Timers:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)

    def run() -> tuple[float, Any]:
        pieces = streamed(command_line())
        (started, first), (ended, _) = pieces[0], pieces[-1]
        steps = TOKENS - len(tokenizer.encode(first.decode(), add_special_tokens=False))
        return (ended - started) * 1000 / steps, b"".join(piece for _, piece in pieces).decode()

    return {WORK: run}


def plain(ids: torch.Tensor) -> Timers:
    return {WORK: generating(load("cpu").generate, ids, TOKENS)}


def in_process(ids: torch.Tensor) -> Timers:
    return {
        WORK: generating(dm.from_pretrained(SMOL, tp_mesh("cpu"), dtype=torch.float32).generate, ids, TOKENS)
    }


def check(text: str, name: str, output: Any, expected: Any) -> tuple[bool, str]:
    if name == COMMAND:
        same = output.strip() == text.strip()
        return same, "the same text" if same else f"another text: {output!r}"
    count = sum(a == b for a, b in zip(output[0], expected[0], strict=True))
    least = LLAMA_AGREES * TOKENS if name.startswith(llama.NAME) else TOKENS
    return count >= least, f"{count} of {TOKENS} tokens agree"


def run(device: str, rounds: int) -> list[Row]:
    if device != "cpu":
        return []
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    _, expected = plain(ids)[WORK]()
    decoding = partial(llama.decoding, ids[0].tolist(), expected[0])
    peers = llama.contenders(WORK, ["float32", "float16", "bfloat16"], decoding)
    limits = products.contenders(WORK, ["float32", "bfloat16"])
    contenders = {PLAIN: (partial(plain, ids),), COMMAND: (command,), IN_PROCESS: (partial(in_process, ids),)}
    times = measure_apart(
        contenders | peers | limits,
        rounds,
        check=partial(check, tokenizer.decode(expected[0], skip_special_tokens=True)),
        expected=expected,
        settings_of=list(peers),
        warm_ups=1,
    )[WORK]
    against: dict[str, float | None] = {f"{products.NAME}, bfloat16": 1.5} if limits else {}
    if peers:
        narrow = [best(times, f"{llama.NAME} {kind}") for kind in ("float16", "bfloat16")]
        against[min(narrow, key=lambda name: times[name]["median"])] = 1
    return [
        row(f"{title}, {TOKENS} tokens", A_TOKEN, times, ours, peer, most)
        for title, ours in ((COMMAND, COMMAND), ("The same through `dm.from_pretrained`", IN_PROCESS))
        for peer, most in (against or {PLAIN: None}).items()
    ]
