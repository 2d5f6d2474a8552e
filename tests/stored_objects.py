"""The objects in `stored/*.zip`. The pickles name the classes here, so those must not move or change.

An archive is written once, by the release that it is named after. With that release installed:

    cd tests && python -c "import stored_objects; stored_objects.write('stored/6dabb63.zip')"
"""

import io
import pickle
import zipfile
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import dtorch_core as dt
import dtorch_models as dm

IDS = torch.arange(16).view(4, 4) % 7

# The mesh, the number of KV heads and the number of micro-batches.
MODELS = {
    "tp": ({"tp": 2}, 2, 1),
    "tp with one KV head": ({"tp": 2}, 1, 1),
    "dp": ({"dp": 2}, 2, 1),
    "pp": ({"pp": 2}, 2, 1),
    "pp with micro-batches": ({"pp": 2}, 2, 2),
    "ulysses": ({"ulysses": 2}, 2, 1),
    "ring": ({"ring": 2}, 2, 1),
    "dp, pp and tp": ({"dp": 2, "pp": 2, "tp": 2}, 1, 2),
}


class Block(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.num_key_value_groups = 4 // kv_heads
        self.q, self.k, self.v, self.o = (nn.Linear(8, n, False) for n in (8, 2 * kv_heads, 2 * kv_heads, 8))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = (each.repeat_interleave(self.num_key_value_groups, 1) for each in (k, v))
        return x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.embedding = nn.Embedding(8, 8)
        self.layers = nn.ModuleList([Block(kv_heads), Block(kv_heads)])
        self.handle = self.layers[0].o.register_forward_hook(double)
        with torch.no_grad():  # not random, as torch's generator may change
            for k, weight in enumerate(self.parameters()):
                weight.copy_((torch.arange(weight.numel()) * 1.7 + k).sin().view_as(weight) / 2)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return x

    def save_pretrained(self, folder, state_dict=None):
        torch.save(state_dict or self.state_dict(), f"{folder}/weights.pt")


def double(module, args, output):
    return 2 * output


def mesh_of(dims):
    return dt.init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))


def distributed(name):
    dims, kv_heads, micro_batches = MODELS[name]
    return dm.parallelize(Model(kv_heads), mesh_of(dims), example_inputs=IDS, micro_batches=micro_batches)


def values():
    """Objects that equal their pickles."""
    mesh = mesh_of({"pp": 2, "tp": 2})
    uneven = dt.distribute_tensor(torch.ones(5), mesh, [dt.Shard(0), dt.Shard(0)])
    return {
        "meshes": [mesh, mesh.stages("pp"), mesh.devices],
        "placements": [dt.Replicate(), dt.Partial("max"), dt.Shard(1, sizes=[1, 2]), uneven.placements],
        "styles": [
            dm.ColumnParallel(units=2, groups=3, gather=True),
            dm.RowParallel(dim=0),
            dm.EmbeddingParallel(),
            dm.Replicated(),
        ],
        "plan": dm.tensor_parallel_plan(Model(2), 2, example_inputs=IDS),
        "records": [
            dt.TensorMeta.of(IDS),
            dt.Ranges.span(1, 3),
            dt.MemoryStats(1, 2, 3, 4),
            dt.Span("mm", dt.Stream(dt.Device("cpu", 0), "compute"), 1, 2),
        ],
    }


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model(IDS).square().mean().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "state": optimizer.state_dict()}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def write(path):
    import diffusers

    pipeline = diffusers.DiffusionPipeline()
    pipeline.transformer = Model(2)
    dm.parallelize(pipeline, mesh_of({"tp": 2}), example_inputs=IDS)
    others = {
        "values": values(),
        "denoiser": pipeline.transformer,
        "block": distributed("tp with one KV head").layers[1],
        "plan with one KV head": dm.tensor_parallel_plan(Model(1), 2, example_inputs=IDS),
        "captured": dt.capture(partial(double, None, None)),
        "divergence": dm.Divergence("q", 0, 1, "words", IDS, None),
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in MODELS:
            archive.writestr(f"{name}.pt", saved(distributed(name)))
        archive.writestr("trained.pt", saved(trained(distributed("tp"))))
        for name, value in others.items():
            archive.writestr(f"{name}.pickle", pickle.dumps(value))
