"""What each tool's saving and loading cost the controller, with the devices in processes of their own."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dtorch_core as dt
from models.tools.jobs import llama, slow, spread, trainer

accelerate = pytest.importorskip("accelerate")
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 8}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="it reads Linux's peak of memory")
def test_the_controller_never_holds_the_state(tmp_path):
    @contextmanager
    def measuring(name):
        """The kernel's own peak of resident memory, which counts mapped files too."""
        dt.synchronize()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        yield
        dt.synchronize()
        grown[name] = resident("VmHWM") - before

    dt.init("processes")
    with torch.device("meta"):
        model = llama(**SIZES)
    spread(model).to_empty(device="cpu")
    run, grown = trainer(model, tmp_path, max_steps=1, save_strategy="no"), {}
    run.train()
    with measuring("Trainer saves"):
        run._save_checkpoint(model, None)
    with measuring("Trainer loads"):
        run._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
        run._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-1"))
    with measuring("accelerate saves"):
        run.accelerator.save_state(tmp_path / "state")
    with measuring("accelerate loads"):
        run.accelerator.load_state(tmp_path / "state")
    optimizer = run.optimizer.optimizer
    with measuring("dcp saves"):
        dcp.save({"job": list(get_state_dict(model, optimizer))}, checkpoint_id=tmp_path / "dcp")
    with measuring("dcp loads"):
        dcp.load({"job": (state := list(get_state_dict(model, optimizer)))}, checkpoint_id=tmp_path / "dcp")
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    size = 3 * sum(x.nbytes for x in model.parameters())
    print(f"\nof {size / 1e6:.0f} MB:", {name: f"{each / 1e6:.0f} MB" for name, each in grown.items()})
    assert (tmp_path / "state/optimizer.bin").stat().st_size > size / 2
    assert max(grown.values()) < size / 5
