"""Serving SmolLM2-135M: 16 requests at once, beside one and beside peers; and one request through HTTP.

A crowd's time is that of the whole job, prompts included, over all its new tokens. The prompts are too short
to share a page, so no turn gains from an earlier one.
"""

import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import command
import llama
import numpy as np
import torch
import transformers
from timing import Row, Timers, best, measure, measure_apart, row

import dtorch_models as dm
from models import A_TOKEN, NEW_TOKENS, OURS, PROMPT_TOKENS, SMOL, load, tp_mesh

REQUESTS = 16
CROWD, ONE, TRANSFORMERS, HTTP = f"{REQUESTS} requests at once", "one request", "`generate_batch`", "HTTP"
Texts = list[list[int]]


def some_prompts() -> Texts:
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    return [ids[100 * k :][:PROMPT_TOKENS] for k in range(REQUESTS)]


def timed(generate: Any, prompts: Texts) -> tuple[float, Any]:
    started = time.perf_counter()
    texts = generate(prompts)
    return (time.perf_counter() - started) * 1000 / (len(prompts) * NEW_TOKENS), texts


def dtorch(prompts: Texts) -> Timers:
    engine = dm.Engine(dm.from_pretrained(SMOL, tp_mesh("cpu"), dtype=torch.float32))

    def generate(prompts: Texts) -> Texts:
        replies = [engine.submit(prompt, max_tokens=NEW_TOKENS, ignore_eos=True) for prompt in prompts]
        return [[token.id for token in reply] for reply in replies]

    return {CROWD: partial(timed, generate, prompts), (CROWD, ONE): partial(timed, generate, prompts[:1])}


def continuous_batching(prompts: Texts) -> Timers:
    model = load("cpu")
    config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, do_sample=False)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=2 * REQUESTS, max_batch_tokens=512)

    def generate(prompts: Texts) -> Texts:
        outputs = model.generate_batch(prompts, config, sizes, persistent_manager=True)
        return [output.generated_tokens for output in outputs.values()]

    return {CROWD: partial(timed, generate, prompts)}


def batched(expected: Texts, context: llama.Context, prompts: Texts) -> Texts:
    """llama.cpp's greedy choices. It is fed `expected`, so that one rounding does not change later tokens."""
    context.clear()
    chosen = [context.logits_of_each(prompts, 0).argmax(1)]
    for k in range(NEW_TOKENS - 1):
        chosen.append(context.logits_of_each([[text[k]] for text in expected], PROMPT_TOKENS + k).argmax(1))
    return np.stack(chosen, 1).tolist()


def llama_cpp(file: Path, prompts: Texts, expected: Texts) -> Timers:
    contexts = llama.contexts(file, REQUESTS).items()
    return {
        (CROWD, name): partial(timed, partial(batched, expected, each), prompts) for name, each in contexts
    }


def check(name: str, output: Texts, expected: Texts) -> tuple[bool, str]:
    same = torch.tensor(output) == torch.tensor(expected[: len(output)])
    least = command.LLAMA_AGREES if name.startswith(llama.NAME) else 1
    return float(same.double().mean()) >= least, f"{int(same.sum())} of {same.numel()} tokens agree"


def crowd(rounds: int) -> list[Row]:
    prompts = some_prompts()
    ids = torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    expected = load("cpu").generate(ids, **options)[:, PROMPT_TOKENS:].tolist()
    files = llama.files(CROWD, ["float16", "bfloat16"])
    peers = {f"{llama.NAME} {kind}": (partial(llama_cpp, x, prompts, expected),) for kind, x in files.items()}
    contenders = {OURS: (partial(dtorch, prompts),), TRANSFORMERS: (partial(continuous_batching, prompts),)}
    times = measure_apart(
        contenders | peers, rounds, check=check, expected=expected, settings_of=[llama.NAME], warm_ups=1
    )[CROWD]
    against = {f"{OURS}, {ONE}": 1 / 4, TRANSFORMERS: 1} | ({best(times, llama.NAME): 1} if peers else {})
    return [row(CROWD, A_TOKEN, times, OURS, peer, most) for peer, most in against.items()]


@contextmanager
def server() -> Iterator[str]:
    """The URL of `dtorch serve`."""
    line = [*command.command_line()[:3], "serve", SMOL, "--mesh", "tp=2", "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"http://\S+/v1", log)):
                if not (more := process.stderr.readline()):
                    raise RuntimeError(f"dtorch serve did not start:\n{log}")
                log += more
            yield found[0]
        finally:
            process.terminate()


def streamed(url: str) -> tuple[float, Any]:
    """Like the command's, its time is from the first token to the last."""
    body = {"messages": [{"role": "user", "content": command.PROMPT}], "max_tokens": command.TOKENS}
    data = json.dumps(body | {"temperature": 0, "stream": True}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/chat/completions", data) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    tokens = events[1:-1]  # the first has the role, and the last the finish reason
    text = "".join(json.loads(line[6:])["choices"][0]["delta"]["content"] for _, line in tokens)
    return (tokens[-1][0] - tokens[0][0]) * 1000 / (len(tokens) - 1), text


def same_text(name: str, output: str, expected: str) -> tuple[bool, str]:
    same = output.strip() == expected.strip()
    return same, "the same text" if same else f"another text: {output!r}"


def through_http(rounds: int) -> list[Row]:
    with server() as url:
        timers = {command.COMMAND: command.command()[command.WORK], HTTP: partial(streamed, url)}
        times = measure(timers, rounds, same_text, warm_ups=0)
    work = f"One request through HTTP, {command.TOKENS} tokens"
    return [row(work, A_TOKEN, times, HTTP, command.COMMAND, 1.1)]


def run(device: str, rounds: int) -> list[Row]:
    return crowd(rounds) + through_http(rounds) if device == "cpu" else []
