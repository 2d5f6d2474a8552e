"""Choosing the weights to quantize, and distributing them as the codes and scales of the quantized pack."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from typing import Literal, NamedTuple

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models import _compat
from dtorch_models._common.modules import is_transposed, output_head
from dtorch_models._common.quantization import check_library_scheme, checked_scheme, require_pack
from dtorch_models._tensor_parallel.planner import input_tables
from dtorch_models._weights.distribute import Place, Target

_FEWEST_ROWS = 32  # a smaller layer, such as a router or a classifier, saves little and loses much
_MINOR = 0.05  # weights that stay in floats are worth a warning once they are this share of the model


class _Weight(NamedTuple):
    """A weight to hold quantized, and the layers that share it. One of torchao's has no `bits`."""

    tensor: torch.Tensor
    layers: list[nn.Module]
    bits: Literal[4, 8] | None


def _is_torchao(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def _layers_of(owners: list[tuple[nn.Module, str]]) -> list[nn.Module]:
    """The layers that share a weight, if each reads it by rows in the same way. Otherwise none."""
    layers = [
        layer
        for layer, name in owners
        if name == "weight"
        and (isinstance(layer, nn.Linear | nn.Embedding) or type(layer).__name__ == "Conv1D")
        and getattr(layer, "max_norm", None) is None
    ]
    return layers if len(layers) == len(owners) and len(set(map(is_transposed, layers))) == 1 else []


class Quantization:
    """The quantized weights of one model. It is not changed until `install`.

    Attributes:
        group: The input features of a layer are best cut at multiples of this.
    """

    def __init__(self, model: nn.Module, scheme: object) -> None:
        self.group = 1
        self._weights: list[_Weight] = []
        self._made: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._owners: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            if hasattr(module, "save_pretrained"):
                check_library_scheme(getattr(getattr(module, "config", None), "quantization_config", None))
            for name, tensor in _compat.own_tensors(module).items():
                self._owners[id(tensor)].append((module, name))
        given = {name: weight for name, weight in model.named_parameters() if _is_torchao(weight)}
        if (scheme := checked_scheme(scheme)) and given:
            raise dt.InputError("torchao has already quantized this model: leave out quantize")
        if scheme:
            self._choose(model, 8 if scheme == "int8" else 4)
        elif given:
            self._adopt(given)

    def _adopt(self, weights: dict[str, nn.Parameter]) -> None:
        require_pack("a model that torchao has quantized")
        from dtorch_ops_quantized import torchao_group

        for name, weight in weights.items():
            self.group = math.lcm(self.group, torchao_group(weight))
            layers = _layers_of(self._owners[id(weight)])
            if not layers or is_transposed(layers[0]):
                raise dt.InputError(
                    f"torchao has quantized {name}, which can be distributed only as the weight of a "
                    "linear layer or an embedding"
                )
            self._weights.append(_Weight(weight, layers, None))

    def _choose(self, model: nn.Module, bits: Literal[4, 8]) -> None:
        from dtorch_ops_quantized import GROUP

        self.group, left = GROUP, {}
        vocabularies = {*input_tables(model), output_head(model)}
        for name, weight in model.named_parameters():
            if weight.ndim < 2 or not weight.is_floating_point():
                continue
            layers = _layers_of(self._owners[id(weight)]) if weight.ndim == 2 else []
            rows, width = weight.shape[::-1] if layers and is_transposed(layers[0]) else weight.shape[:2]
            of_words = not vocabularies.isdisjoint(layers)
            wanted = of_words or any(not isinstance(layer, nn.Embedding) for layer in layers)
            if wanted and rows >= _FEWEST_ROWS and width % GROUP == 0 and not isinstance(weight, dt.Tensor):
                # An error in a vocabulary goes straight into the logits.
                self._weights.append(_Weight(weight, layers, 8 if of_words else bits))
            else:
                left[name] = weight.numel()
        share = sum(left.values()) / max(1, sum(weight.numel() for weight in model.parameters()))
        if share >= _MINOR:
            largest = sorted(left, key=lambda name: -left[name])
            kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in largest))
            warnings.warn(
                f"{share:.0%} of the weights of {type(model).__name__} stay in floats, such as "
                f"{', '.join(kinds[:3])}. Only linear layers and vocabularies are quantized, if they have "
                f"{_FEWEST_ROWS} rows or more and {GROUP} divides their width",
                stacklevel=5,
            )

    def distribute(self, targets: dict[int, Target], place: Place) -> None:
        """Take the quantized weights out of `targets`, and make them one after another on their devices."""
        if not self._weights:
            return
        from dtorch_ops_quantized import from_torchao, quantize

        for tensor, layers, bits in self._weights:
            _, mesh, placements = targets.pop(id(tensor))
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if bits is None:
                    codes, scales = from_torchao(tensor, mesh, placements or ())
                else:
                    floats = place(tensor, mesh, placements or ())
                    codes, scales = quantize(floats.t() if is_transposed(layers[0]) else floats, bits)
                    del floats
                self._made.append((nn.Parameter(codes, False), nn.Parameter(scales, tensor.requires_grad)))

    def install(self) -> None:
        """Put the codes and scales in the places of the weights."""
        if not self._weights:
            return
        from dtorch_ops_quantized import set_weight

        for (_, layers, bits), (codes, scales) in zip(self._weights, self._made, strict=True):
            for layer in layers:
                set_weight(layer, codes, scales, transposed=is_transposed(layer), exact=bits is None)
