"""What loading and saving a real checkpoint cost each process. `make test-models` runs this."""

import os
import threading
from contextlib import contextmanager

import psutil
import pytest
import torch
import transformers

import dtorch_core as dt
from dtorch_models import from_pretrained
from pipelined import named_mesh

NAME = "HuggingFaceTB/SmolLM2-360M"


@contextmanager
def growth():
    """The most by which each process's private memory grew, sampled. The controller comes first."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before, done = [each.memory_full_info().uss for each in processes], threading.Event()
    grown = [0] * len(processes)

    def sample():
        now = [each.memory_full_info().uss - old for each, old in zip(processes, before, strict=True)]
        grown[:] = map(max, grown, now)

    def watch():
        while not done.wait(0.01):
            sample()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield grown
    finally:
        done.set()
        watcher.join()
    sample()


@pytest.mark.skipif(os.environ.get("DTORCH_TEST_MODELS") != "all", reason="it downloads 720 MB")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_process_grows_by_more_than_two_fifths_of_the_model(dtype, tmp_path):
    dt.init("processes")
    mesh = named_mesh(tp=4)
    dt.zeros(4, device_mesh=mesh).tolist()  # the workers are up
    with growth() as loading:
        model = from_pretrained(NAME, mesh, dtype=dtype)
    with growth() as saving:
        model.save_pretrained(tmp_path)
    size = sum(p.nbytes for p in model.parameters())
    stored = 2 * model.num_parameters()  # the checkpoint's bfloat16, which CPU devices keep
    for name, grown in (("loading", loading), ("saving", saving)):
        print(f"\n{name} {size / 1e6:.0f} MB:", *[f"{each / size:.0%}" for each in grown])
    assert max(loading + saving) <= 0.4 * size
    assert sum(each > 0.15 * stored for each in loading[1:]) == 4

    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).state_dict()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(again, plain, rtol=0, atol=0)
