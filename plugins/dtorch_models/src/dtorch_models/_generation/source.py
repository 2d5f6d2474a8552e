"""Padding the text that an encoder has read, so that a few recordings serve sources of every length."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

import dtorch_core as dt
from dtorch_models._generation.inputs import StepInputs, plain
from dtorch_models._generation.pool import power_of_two

_SHORTEST = 32


def pad_source(
    model: PreTrainedModel, inputs: StepInputs, cross: list[dt.Tensor]
) -> tuple[StepInputs, list[dt.Tensor]]:
    """The inputs and the cross-attention cache, longer by some masked tokens if the model takes a mask."""
    encoded, mask = inputs.constants.get("encoder_outputs"), inputs.constants.get("attention_mask")
    if not cross or model.main_input_name != "input_ids" or list(encoded or ()) != ["last_hidden_state"]:
        return inputs, cross
    assert encoded is not None
    states = encoded["last_hidden_state"]
    rows, length = states.shape[:2]
    mask = torch.ones(rows, length, dtype=torch.int64, device=states.device) if mask is None else plain(mask)
    alike = mask.shape == (rows, length) and all(x.shape[2] == length for x in cross)
    if not alike or not mask.any(1).all():  # a row with no token may attend to all that are masked
        return inputs, cross
    extra = max(power_of_two(length), _SHORTEST) - length
    padded = {
        "attention_mask": pad(mask, (0, extra)),
        "encoder_outputs": type(encoded)(last_hidden_state=pad(states, (0, 0, 0, extra))),
    }
    cross = [cast(dt.Tensor, pad(x, (0, 0, 0, extra))) for x in cross]
    return replace(inputs, constants=dict(sorted((inputs.constants | padded).items()))), cross
