"""Time one step of an unmodified diffusion transformer: plain torch against DTorch on each mesh.

On the CPU it is a small FLUX at 1,024 image tokens, on 2 threads or 2 devices. On CUDA it is an SD3 of
the size of SD3 Medium at 4,096, on one GPU, and on two if there are two. Weights are random.

The contenders take turns within one run, and all must give plain torch's output. A time includes reading
that output, and the Python time ends when the call returns. A peak is a device's weights plus the most that
the step holds there. On the CPU both sides count the storages that calls return, and no scratch memory.
"""

import copy
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from timing import Row, best, row, summary
from torch.overrides import TorchFunctionMode

import dtorch_core as dt
import dtorch_models as dm
from dtorch_ops_system import memory_stats

THREADS = 2
MESHES = ("tp", "ulysses", "ring")
SD3_SIZES = {"layers": 24, "heads": 24, "side": 128, "text": 333}


def small_flux() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    side, text = 32, 128
    model = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=4,
        num_attention_heads=8,
        attention_head_dim=64,
        axes_dims_rope=(8, 28, 28),
        joint_attention_dim=512,
    )
    places = torch.arange(side, dtype=torch.float32)
    return model, {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, text, 512),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), places, places),
        "txt_ids": torch.zeros(text, 3),
    }


def medium_sd3() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """With a batch of 2, as under classifier-free guidance."""
    layers, heads, side, text = SD3_SIZES.values()
    with torch.device("cuda"):
        model = diffusers.SD3Transformer2DModel(
            num_layers=layers,
            num_attention_heads=heads,
            caption_projection_dim=64 * heads,
            pos_embed_max_size=side * 3 // 2,
        )
    inputs = {
        "hidden_states": torch.randn(2, 16, side, side),
        "encoder_hidden_states": torch.randn(2, text, 4096),
        "pooled_projections": torch.randn(2, 2048),
        "timestep": torch.full((2,), 500.0),
    }
    return model.to("cuda", torch.bfloat16), {
        name: x.to("cuda", torch.bfloat16) for name, x in inputs.items()
    }


class PeakCounter(TorchFunctionMode):
    """Counts plain CPU tensors as `memory_stats` counts a device's: each new storage, until it is freed."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.seen = weakref.WeakSet(x.untyped_storage() for x in existing)
        self.now = self.peak = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


@dataclass
class Contender:
    name: str
    model: torch.nn.Module
    forward: Callable[..., Any]
    inputs: dict[str, torch.Tensor]
    mesh: dt.DeviceMesh | None = None

    def step(self) -> tuple[float, float, torch.Tensor]:
        """Milliseconds in all, milliseconds until the call returned, and the output."""
        started = time.perf_counter()
        (output,) = self.forward(**self.inputs, return_dict=False)
        returned = time.perf_counter()
        output = (output.full_tensor() if self.mesh else output).cpu()
        return (time.perf_counter() - started) * 1000, (returned - started) * 1000, output

    def peaks(self) -> list[int]:
        """Bytes on each device. What the other contenders hold there is left out."""
        weights: list[Any] = [*self.model.parameters(), *self.model.buffers()]
        if self.mesh:
            before = memory_stats(self.mesh, reset_peak=True)
            self.step()
            return [
                sum(torch.Size(x.local_shapes[k]).numel() * x.itemsize for x in weights)
                + (after.peak_allocated - before[k].allocated)
                for k, after in enumerate(memory_stats(self.mesh))
            ]
        if weights[0].is_cuda:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            self.step()
            growth = torch.cuda.max_memory_allocated() - held
        else:
            with PeakCounter([*weights, *self.inputs.values()]) as counter:
                self.step()
            growth = counter.peak
        return [sum(x.nbytes for x in weights) + growth]


def contenders(device: str) -> list[Contender]:
    torch.manual_seed(0)
    model, inputs = small_flux() if device == "cpu" else medium_sd3()
    name = f"plain torch, {THREADS} threads" if device == "cpu" else "plain torch"
    found = [Contender(name, model.eval(), model, inputs)]
    meshes = [] if device == "cpu" else [("tp", 1)]
    meshes += [(dim, 2) for dim in MESHES if device == "cpu" or torch.cuda.device_count() > 1]
    for dim, size in meshes:
        mesh = dt.init_device_mesh(device, (size,), mesh_dim_names=(dim,))
        spread = dm.parallelize(copy.deepcopy(model), mesh)
        for note, forward in (("", spread), (", captured", dt.capture(spread))):
            found.append(Contender(f"DTorch, {dim}={size}{note}", spread, forward, inputs, mesh))
    return found


@torch.no_grad()
def run(device: str, rounds: int) -> list[Row]:
    if device == "cpu":
        torch.set_num_threads(THREADS)
    everyone, expected = contenders(device), None
    firsts, peaks = {}, {}
    for contender in everyone:
        print(f"warming up {contender.name}", file=sys.stderr)
        firsts[contender.name], _, output = contender.step()
        expected = output.float() if expected is None else expected
        contender.step()  # a captured step is replayed from its third call
        peaks[contender.name] = contender.peaks()
        error = float((contender.step()[2] - expected).norm() / expected.norm())
        if not error < (1e-4 if output.dtype == torch.float32 else 5e-2):
            raise RuntimeError(f"{contender.name} differs from plain torch by {error:.1e} of its output")
    turns = [{each.name: each.step()[:2] for each in everyone} for _ in range(rounds)]
    whole, python = ({name: summary([turn[name][k] for turn in turns]) for name in peaks} for k in (0, 1))
    for name, first in firsts.items():
        whole[name]["first_s"] = first / 1000
    memory = {name: summary([max(held) / 1e6]) for name, held in peaks.items()}
    memory |= {
        f"{name}, both devices": summary([sum(held) / 1e6]) for name, held in peaks.items() if held[1:]
    }
    work, plain = "FLUX step" if device == "cpu" else "SD3 step", everyone[0].name
    ours = best(whole, "DTorch" if device == "cpu" else "DTorch, tp=1")
    rows = [
        row(
            f"{work}, {ours.removeprefix('DTorch, ')}",
            "ms",
            whole,
            ours,
            plain,
            1 if device == "cpu" else 1 / 1.1,
        ),
        row(f"{work}, a device's peak", "MB", memory, ours, plain, 1),
    ]
    return rows if device == "cpu" else [*rows, row(f"{work}, Python time", "ms", python, ours, plain, 1 / 3)]
