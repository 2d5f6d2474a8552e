"""Inputs for a dry run: the user's examples, or guesses from a module's signature, config and first layer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.modules import Arguments, is_transposed

ModelInputs = torch.Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
"""The inputs of one call as a user gives them: a tensor, positional arguments or keyword arguments."""

_TOKENS = 5
_MOST_MIXTURES = 25


def as_arguments(inputs: ModelInputs) -> Arguments:
    """Positional and keyword arguments, from a tensor, a tuple or a mapping."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, torch.Tensor | tuple | list):
        return ((inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)), {}
    raise dt.InputError(f"a model's inputs are a tensor, a tuple or a dict, not {type(inputs).__name__}")


def _floats(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _ids(*shape: int) -> torch.Tensor:
    return torch.full(shape, 3, device="cpu")


def _setting(config: object, names: str, default: Any = None) -> Any:
    """The first of these space-separated attributes that the config sets."""
    values = (getattr(config, name, None) for name in names.split())
    return next((value for value in values if value), default)


def _sides(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size, size)


def _transformers(
    config: Any, main: str, takes: Mapping[str, inspect.Parameter], dtype: torch.dtype
) -> Iterator[Arguments]:
    """Inputs for a transformers model of text, images or sound."""
    vision = _setting(config, "vision_config encoder", config)
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    image = _setting(vision, "num_channels", 3), *_sides(_setting(vision, "image_size", 224))
    bins = _setting(config, "num_mel_bins", 80)
    known = {
        "input_ids": _ids(1, _TOKENS),
        "pixel_values": _floats(dtype, 1, *frames, *image),
        "input_features": _floats(dtype, 1, bins, 2 * _setting(config, "max_source_positions", 50)),
        "input_values": _floats(dtype, 1, 4000),
    }
    if hasattr(config, "max_length") and hasattr(config, "frequency_stride"):  # a spectrogram
        known["input_values"] = _floats(dtype, 1, config.max_length, bins)
    known = {name: value for name, value in known.items() if name in takes}
    decodes = getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes
    extra = {"decoder_input_ids": _ids(1, _TOKENS)} if decodes else {}
    if len(known) > 1:
        yield (), known | extra
    for name in sorted(known, key=lambda name: name != main):
        yield (), {name: known[name]} | extra
    if main == "input_features":  # some models take time first
        yield (), {main: _floats(dtype, 1, 50, _setting(config, "input_feat_per_channel", bins))} | extra


def _diffusers(
    config: Any, takes: Mapping[str, inspect.Parameter], dtype: torch.dtype
) -> Iterator[Arguments]:
    """Inputs for a diffusers denoiser."""
    text = _setting(
        config, "joint_attention_dim caption_channels text_dim text_embed_dim cross_attention_dim"
    )
    known = {
        "timestep": _floats(dtype, 1),
        "encoder_hidden_states": text and _floats(dtype, 1, _TOKENS, text),
        "pooled_projections": _floats(dtype, 1, _setting(config, "pooled_projection_dim", 1)),
        "img_ids": _floats(dtype, 4, 3),
        "txt_ids": _floats(dtype, _TOKENS, 3),
        "guidance": _floats(dtype, 1) if _setting(config, "guidance_embeds") else None,
        "class_labels": _ids(1) if _setting(config, "num_embeds_ada_norm num_class_embeds") else None,
    }
    known = {name: value for name, value in known.items() if name in takes and value is not None}
    channels, sides = config.in_channels, _sides(_setting(config, "sample_size", 16))
    for shape in ((channels, 16, 16), (4, channels), (channels, 1, 16, 16), (channels, *sides)):
        yield (_floats(dtype, 1, *shape),), known


def _for_layer(layer: nn.Module, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Inputs that fit a model's first layer."""
    if isinstance(layer, nn.Embedding):
        yield _ids(1, _TOKENS)
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        for side in (32, 224, 28, 64):
            yield _floats(dtype, 1, layer.in_channels, *[side] * len(layer.kernel_size))
    else:
        weight = next(layer.parameters(False))
        width = weight.shape[0 if is_transposed(layer) else -1]
        yield _floats(dtype, 1, _TOKENS, width)
        yield _floats(dtype, 2, width)
        if not isinstance(layer, nn.Linear) and len(weight) != width:  # as in `x @ self.weight`
            yield _floats(dtype, 1, _TOKENS, len(weight))


def _companions(main: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """What may come with the main input: its like, a padding mask, a time, labels or an attention mask."""
    mask = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool, device="cpu")
    return [main, mask[:1], _floats(dtype, 1), _ids(1, _TOKENS), mask]


def guess_inputs(module: Any, thorough: bool = False) -> Iterator[Arguments]:
    """Inputs that a module may take, the likeliest first. `thorough` also tries masks, times and labels."""
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    takes, config = inspect.signature(module.forward).parameters, getattr(module, "config", None)
    if hasattr(module, "main_input_name") and config is not None:
        yield from _transformers(config, module.main_input_name, takes, dtype)
    elif isinstance(config, Mapping) and hasattr(config, "in_channels"):
        yield from _diffusers(config, takes, dtype)
    needed = [p for p in takes.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    keywords = [p.name for p in takes.values() if p.default is p.empty and p.kind == p.KEYWORD_ONLY]
    count = len(needed) or (0 if keywords else 1)

    def call(*values: torch.Tensor) -> Arguments:
        return values[:count], dict(zip(keywords, values[count:], strict=True))

    layers = [inner for inner in module.modules() if any(p.ndim > 1 for p in inner.parameters(False))]
    # A module's own matrix may be a table of positions, and its first layer the next.
    mains = [x for layer in layers[: 2 if layers[:1] == [module] else 1] for x in _for_layer(layer, dtype)]
    for main in mains:
        yield call(*[main] * (count + len(keywords)))
    for main in mains[:1] if thorough and config is None else ():
        mixtures = product(_companions(main, dtype), repeat=count + len(keywords) - 1)
        for rest in islice(mixtures, 1, _MOST_MIXTURES):
            yield call(main, *rest)
