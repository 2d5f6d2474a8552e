"""`from_pretrained`: `parallelize` for a checkpoint, with each device reading its own slices."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import dtorch_core as dt
from dtorch_models._api.parallelize import distribute_model
from dtorch_models._checkpoint.adapters import load_adapter
from dtorch_models._checkpoint.loading import WeightReader, find_checkpoints, load_deferred
from dtorch_models._common.meshes import dim_names
from dtorch_models._common.quantization import checked_scheme
from dtorch_models._dry_run.inputs import ModelInputs
from dtorch_models._pipeline_parallel.install import check_micro_batches
from dtorch_models._tensor_parallel.styles import Style


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: dt.DeviceMesh,
    *,
    model_class: type | None = None,
    strict: bool = True,
    plan: Mapping[str, Style] | None = None,
    example_inputs: ModelInputs | None = None,
    micro_batches: int = 1,
    quantize: str | None = None,
    **options: Any,
) -> Any:
    """Load a transformers or diffusers checkpoint onto a mesh, distributed as `parallelize` does it.

    Each device reads its own slices of the safetensors files, so no process holds the whole model. A
    checkpoint that cannot be read so, such as a quantized one, is loaded whole, with a warning.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder. A PEFT adapter is put on its base.
        mesh: The devices. The names of its dims choose the parallelism, as for `parallelize`.
        model_class: A model class or an auto class. By default, the class that the config names.
        strict: If false, weights that the checkpoint lacks are newly initialised, and are no error.
        plan: As for `parallelize`.
        example_inputs: As for `parallelize`.
        micro_batches: As for `parallelize`.
        quantize: As for `parallelize`. Each device quantizes its slices as it reads them.
        **options: Passed to the model's own library, as `dtype`, `revision` and `subfolder` are.

    Returns:
        The distributed model, an instance of its library's class.

    Raises:
        InputError: A file is absent or damaged, or the weights do not fit the class.
    """
    dim_names(mesh)
    check_micro_batches(mesh, micro_batches)
    quantize = checked_scheme(quantize)
    checkpoint, adapter = find_checkpoints(name_or_path, model_class, options)
    model = load_deferred(checkpoint, model_class, strict, options)
    reader = WeightReader(model)
    try:
        distribute_model(
            model,
            mesh,
            reader.place,
            plan=plan,
            example_inputs=example_inputs,
            micro_batches=micro_batches,
            quantize=quantize,
        )
        reader.wait()
    finally:
        reader.close()
    for tensor in reader.deferred:
        del tensor.source
    if adapter:
        load_adapter(model, adapter, strict)
    return model
