"""Giving `parallelize` a diffusers pipeline, which is no module: its denoisers are what gets distributed."""

from __future__ import annotations

import sys

from torch import nn

import dtorch_core as dt
from dtorch_models._common.modules import map_outputs

_DENOISERS = ("transformer", "transformer_2", "unet")


def denoisers_of(model: object) -> list[nn.Module]:
    """The denoisers of a diffusers pipeline, and none of anything else."""
    diffusers = sys.modules.get("diffusers")
    if isinstance(model, nn.Module) or not (diffusers and isinstance(model, diffusers.DiffusionPipeline)):
        return []
    found = [part for name in _DENOISERS if isinstance(part := getattr(model, name, None), nn.Module)]
    if not found:
        raise dt.InputError(
            f"{type(model).__name__} has no {' or '.join(_DENOISERS)}: parallelize one of its models"
        )
    return list(dict.fromkeys(found))


def plain_outputs(module: nn.Module, args: object, output: object) -> object:
    """A forward hook that gathers outputs, so the scheduler and the VAE run once and not on each device."""
    return map_outputs(dt.Tensor.full_tensor, output)
