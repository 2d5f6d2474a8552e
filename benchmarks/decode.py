"""Time a token of SmolLM2 through transformers' own generate(): DTorch, plain torch and DTensor.

The contenders take turns within one run, so that a noisy machine slows them alike, and all must give the
same tokens. A time is that of a whole call, prompt included, over the number of new tokens.
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

import dtorch_core as dt
import dtorch_models as dm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Sunlight holds every colour, and yet on a clear day the sky above us looks blue, and the reason"
PROMPT_TOKENS, NEW_TOKENS, DEVICES = 16, 32, 2
CORES = torch.get_num_threads()

Contender = Callable[[], tuple[float, list[int]]]


def load() -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def timed(model: Any, prompt: list[int], threads: int) -> tuple[float, list[int]]:
    """Milliseconds a token, and the tokens. Reading them waits for any workers."""
    torch.set_num_threads(threads)
    ids = torch.tensor([prompt])
    started = time.perf_counter()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)[0].tolist()
    return (time.perf_counter() - started) * 1000 / NEW_TOKENS, tokens


def dtensor_rank(rank: int, store: str, prompt: list[int], pipe: Any) -> None:
    """One rank. SmolLM2's 3 KV heads do not divide by 2, so DTensor shards only the MLPs and the head."""
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=DEVICES)
    plan = {
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(load(), init_device_mesh("cpu", (DEVICES,)), plan)
    pipe.send("ready")
    while pipe.recv():
        pipe.send(timed(model, prompt, max(1, CORES // DEVICES)))
    torch.distributed.destroy_process_group()


@contextmanager
def dtensor(prompt: list[int]) -> Iterator[Contender]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes, ranks = [], []
        for rank in range(DEVICES):
            ours, theirs = context.Pipe()
            ranks.append(
                context.Process(
                    target=dtensor_rank, args=(rank, f"{folder}/store", prompt, theirs), daemon=True
                )
            )
            ranks[-1].start()
            theirs.close()  # so that a rank's death is an EOFError here, not a wait
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()

        def run() -> tuple[float, list[int]]:
            for pipe in pipes:
                pipe.send(True)
            return max(pipe.recv() for pipe in pipes)

        yield run
        for pipe in pipes:
            pipe.send(False)
        for process in ranks:
            process.join()


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    tokens = {name: run()[1] for name, run in contenders.items()}  # also the warm-up
    if len({tuple(each) for each in tokens.values()}) > 1:
        sys.exit(f"The contenders disagree: {tokens}")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        print(f"round {index + 1} of {rounds}", file=sys.stderr)
        for name, run in contenders.items():
            times[name].append(run()[0])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT)["input_ids"][:PROMPT_TOKENS]
    mesh = dt.init_device_mesh("cpu", (DEVICES,), mesh_dim_names=("tp",))
    plain, ours, theirs = load(), f"DTorch, tp={DEVICES}", f"DTensor, {DEVICES} gloo ranks"
    counts = sorted({CORES, *(2**power for power in range(CORES.bit_length()))})
    plains = {f"plain torch, {n} thread{'s' * (n > 1)}": partial(timed, plain, prompt, n) for n in counts}
    with dtensor(prompt) as run_dtensor:
        run_dtorch = partial(timed, dm.parallelize(load(), mesh), prompt, CORES)
        times = measure({ours: run_dtorch, **plains, theirs: run_dtensor}, rounds)

    print(f"{MODEL}, float32, greedy, {PROMPT_TOKENS} + {NEW_TOKENS} tokens")
    print(f"torch {torch.__version__}, {CORES} cores, {platform.machine()}, {rounds} rounds\n")
    print(f"{'ms a token':<26}{'median':>8}{'least':>8}{'most':>8}")
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:<26}{medians[name]:>8.1f}{min(values):>8.1f}{max(values):>8.1f}")
    print(f"\nDTorch is {medians[theirs] / medians[ours]:.2f} times as fast as DTensor.")
    best = min(medians[name] for name in plains)
    print(f"DTorch takes {medians[ours] / best:.2f} times plain torch's best time.")


if __name__ == "__main__":
    main()
