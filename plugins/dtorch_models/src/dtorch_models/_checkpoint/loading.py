"""Building a checkpoint's model from the files' headers, and having each device read its own slices."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import torch
import transformers
from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint import diffusers_models, transformers_models
from dtorch_models._checkpoint.adapters import base_of, find_adapter
from dtorch_models._checkpoint.deferred import Deferred, NeedsValuesError
from dtorch_models._checkpoint.files import Checkpoint, is_path, read_json
from dtorch_models._checkpoint.read_operator import ReadWeightParam
from dtorch_models._checkpoint.saving import is_diffusers, weights_stem
from dtorch_models._common.dtypes import dtype_name
from dtorch_models._common.quantization import check_library_scheme

_REFUSED = ("device_map", "device_mesh", "distributed_config", "output_loading_info", "state_dict", "tp_plan")
_NEED_VALUES = ("adapter_kwargs", "gguf_file", "quantization_config", "transformers_weights")


class WeightReader:
    """Places a model's Deferred weights by having the devices read them, and shows their progress."""

    def __init__(self, model: nn.Module) -> None:
        tensors = {id(x): x for x in (*model.parameters(), *model.buffers()) if isinstance(x, Deferred)}
        self.deferred = list(tensors.values())
        total = sum(x.nbytes for x in tensors.values())
        self.bar = transformers.logging.tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True)
        self._pending: deque[tuple[dt.Future[object], int]] = deque()
        self._left = total

    def place(
        self,
        tensor: torch.Tensor,
        mesh: dt.DeviceMesh,
        placements: Sequence[dt.Placement],
    ) -> dt.Tensor:
        """A distributed tensor that the devices are filling with the weight's values."""
        if not isinstance(tensor, Deferred):
            return dt.distribute_tensor(tensor.detach(), mesh, placements)
        weight = dt.empty(tuple(tensor.shape), dtype=tensor.dtype, device_mesh=mesh, placements=placements)
        self._pending.append((dt.call(ReadWeightParam(tensor.source), weight), tensor.nbytes))
        while self._pending and self._pending[0][0].done():
            self._take()
        return weight

    def _take(self) -> None:
        future, size = self._pending.popleft()
        try:
            future.result()
        except dt.DTorchError as error:
            if isinstance(error, dt.WorkerError):  # the meta executor reads nothing, and says only that
                raise
        self.bar.update(min(size, self._left))
        self._left -= min(size, self._left)

    def wait(self) -> None:
        """Wait until all weights are in. Raises the first read's error."""
        while self._pending:
            self._take()

    def close(self) -> None:
        """End the progress bar, and drop the errors of other reads, which would surface much later."""
        self.bar.close()
        for future, _ in self._pending:
            with suppress(dt.DTorchError):
                future.result()


def _choose_class(checkpoint: Checkpoint, cls: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's class, and its config.json."""
    path = checkpoint.find("config.json")
    if path is None and checkpoint.find("model_index.json"):
        raise dt.InputError(
            f'{checkpoint} is a diffusers pipeline. Load one of its models, as with subfolder="transformer", '
            "and pass that to the pipeline's own from_pretrained."
        )
    if path is None and not options.keys() & {"config", "gguf_file"}:
        raise dt.InputError(f"{checkpoint} has no config.json")
    config = read_json(path) if path else {}
    if "_class_name" in config and "model_type" not in config:
        given = cls is not None and is_diffusers(cls)  # and no auto class
        return cls if given else diffusers_models.choose_class(checkpoint, config), config
    return transformers_models.choose_class(checkpoint, cls, options), config


def _special_format(
    checkpoint: Checkpoint, cls: Any, config: dict[str, Any], options: dict[str, Any]
) -> str | None:
    """Why the files are not just the model's weights under the usual names, if they are not."""
    for name in _NEED_VALUES:
        if options.get(name) or config.get(name):
            return f"it has a {name}"
    extra = getattr(getattr(cls, "config_class", None), "extra_files", None)
    return "it has extra files" if extra else None


def _build(checkpoint: Checkpoint, cls: Any, strict: bool, options: dict[str, Any]) -> nn.Module:
    wanted = options.get("use_safetensors") is not False
    sources = checkpoint.sources(weights_stem(cls), index_first=is_diffusers(cls)) if wanted else None
    if sources is None:
        raise NeedsValuesError("it has no safetensors files")
    build = diffusers_models.build_diffusers if is_diffusers(cls) else transformers_models.build_transformers
    model: nn.Module = build(checkpoint, cls, sources, strict, options)
    return model


def _load_whole(
    checkpoint: Checkpoint, cls: Any, strict: bool, options: dict[str, Any], special: bool
) -> nn.Module:
    """Load with the library's own loader. Name a damaged file or a wrong shape, as it does not."""
    # A packed weight has another shape by design.
    fixed = {} if special else {"ignore_mismatched_sizes": True}
    try:
        model, report = cls.from_pretrained(checkpoint.name, output_loading_info=True, **options | fixed)
    except Exception:
        if not special:
            checkpoint.check_files(weights_stem(cls))
        raise
    mismatched = () if options.get("ignore_mismatched_sizes") else report["mismatched_keys"]
    checkpoint.check_fit(cls, report["missing_keys"] if strict else (), mismatched)
    return cast(nn.Module, model)


def find_checkpoints(
    name_or_path: str | os.PathLike[str], model_class: type | None, options: dict[str, Any]
) -> tuple[Checkpoint, Checkpoint | None]:
    """Check the arguments. Returns the model's checkpoint, and that of an adapter to put on it."""
    for name in _REFUSED:
        if options.get(name):
            raise dt.InputError(
                f"from_pretrained does not take {name}: it loads files, and the mesh places them"
            )
    if not (model_class is None or hasattr(model_class, "from_pretrained")):
        raise dt.InputError(f"model_class must be a class of transformers or diffusers, not {model_class!r}")
    for key in ("dtype", "torch_dtype"):
        if isinstance(options.get(key), str):
            options[key] = dtype_name(options[key]) or options[key]
    name = os.path.expanduser(name_or_path)
    if os.path.isfile(name):
        raise dt.InputError(f"{name} is a file: give the folder that holds config.json and the weights")
    if is_path(name) and not os.path.isdir(name):
        raise dt.InputError(f"there is no folder {name}")
    checkpoint = Checkpoint(name, options)
    if (adapter := find_adapter(checkpoint)) is None:
        return checkpoint, None
    return base_of(checkpoint, adapter, options), checkpoint


def load_deferred(
    checkpoint: Checkpoint, model_class: type | None, strict: bool, options: dict[str, Any]
) -> nn.Module:
    """Build a checkpoint's model with Deferred weights. Where that cannot be done, warn and load it whole."""
    cls, config = _choose_class(checkpoint, model_class, options)
    check_library_scheme(
        options.get("quantization_config") or config.get("quantization_config"), loaded=False
    )
    special = _special_format(checkpoint, cls, config, options)
    try:
        if special:
            raise NeedsValuesError(special)
        return _build(checkpoint, cls, strict, options)
    except NeedsValuesError as reason:
        model = _load_whole(checkpoint, cls, strict, options, bool(special))
        warnings.warn(
            f"all of {checkpoint} passed through this process's memory, since {reason}", stacklevel=3
        )
        return model
