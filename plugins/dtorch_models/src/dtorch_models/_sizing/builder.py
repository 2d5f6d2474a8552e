"""A model with no weights, from its config alone, and inputs of a chosen size for it."""

from __future__ import annotations

import copy
import inspect
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import dtorch_core as dt
from dtorch_models._checkpoint import diffusers_models, transformers_models
from dtorch_models._checkpoint.files import Checkpoint, is_path, read_json
from dtorch_models._common.limits import check_layers
from dtorch_models._compat import use_torch_attention
from dtorch_models._dry_run.inputs import guess_inputs
from dtorch_models._sizing.tensors import FakeFactories

_USUAL_SEQ = 2048
_UNBATCHED = ("img_ids", "txt_ids")


class ModelBuilder:
    """Builds a config's model on torch's meta device. Code that comes with a config is never run."""

    def __init__(self, name: str, subfolder: str, dtype: str | None) -> None:
        name = os.path.expanduser(name)
        if (is_path(name) or name.endswith(".json")) and not os.path.exists(name):
            raise dt.InputError("there is no such file or folder")
        checkpoint = Checkpoint(name, {"subfolder": subfolder or None})
        path = name if os.path.isfile(name) else checkpoint.find("config.json")
        if path is None:
            raise dt.InputError(
                "it has no config.json. For a diffusers pipeline, add --subfolder transformer"
            )
        self._config: Any = read_json(path)
        check_layers(self._config)
        if self._config.get("quantization_config"):
            warnings.warn("the config's quantization is left out of these figures", stacklevel=2)
        if "_class_name" in self._config and "model_type" not in self._config:
            self._class, own = diffusers_models.choose_class(checkpoint, self._config), None
        else:
            options: dict[str, Any] = {"trust_remote_code": False}
            with tempfile.TemporaryDirectory() as folder:  # transformers reads neither a BOM nor UTF-16
                if not Path(path).read_bytes().startswith(b"{"):
                    Path(path := os.path.join(folder, "config.json")).write_text(json.dumps(self._config))
                options["config"] = self._config = transformers.AutoConfig.from_pretrained(path, **options)
            use_torch_attention(self._config)
            self._class, own = (
                transformers_models.choose_class(checkpoint, None, options),
                self._config.dtype,
            )
        self.dtype: torch.dtype = getattr(torch, dtype) if dtype else own or torch.float32

    def _setting(self, name: str) -> int | None:
        value = (
            None if isinstance(self._config, dict) else getattr(self._config.get_text_config(), name, None)
        )
        return value if type(value) is int and value > 0 else None

    def widest(self) -> dict[str, int]:
        """The longest mesh dims that leave no device without a head or a layer, where the config tells."""
        found = {"tp": self._setting("num_attention_heads"), "pp": self._setting("num_hidden_layers")}
        return {name: size for name, size in found.items() if size}

    def length(self, asked: int | None) -> int:
        """The tokens in a row: those asked for, or else the usual number if the model takes it."""
        limit = self._setting("max_position_embeddings")
        if asked and limit and asked > limit:
            warnings.warn(f"--seq {asked} is beyond the config's {limit} positions", stacklevel=2)
        return asked or min(_USUAL_SEQ, limit or _USUAL_SEQ)

    def build(self) -> nn.Module:
        make = self._class.from_config if isinstance(self._config, dict) else self._class
        usual = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with torch.device("meta"):
                model: nn.Module = make(copy.deepcopy(self._config))
            return model.eval()
        finally:
            torch.set_default_dtype(usual)


def sized_inputs(model: nn.Module, batch: int, seq: int) -> Iterator[dict[str, torch.Tensor]]:
    """Keyword arguments that the model may take, the likeliest first. Images have the config's size."""
    names = list(inspect.signature(model.forward).parameters)
    guesses = [dict(zip(names, args, strict=False)) | kwargs for args, kwargs in guess_inputs(model)]
    # A model that also sees images gets text alone.
    if getattr(model, "main_input_name", None) == "input_ids":
        guesses.sort(key=lambda guess: not set(guess) <= {"input_ids", "decoder_input_ids"})
    for guess in guesses:
        inputs = {}
        for name, x in guess.items():
            shape = [seq, *x.shape[1:]] if name in _UNBATCHED else [batch, *x.shape[1:]]
            if name.endswith("input_ids") or (name.endswith("hidden_states") and x.ndim == 3):
                shape[1] = seq
            # Zeros are ids of any vocabulary.
            with FakeFactories():
                inputs[name] = torch.zeros(shape, dtype=x.dtype)
        yield inputs
