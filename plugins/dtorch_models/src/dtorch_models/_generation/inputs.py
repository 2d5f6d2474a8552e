"""The arguments of a model's forward at one decode step, sorted by how they change from step to step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

import dtorch_core as dt
from dtorch_models._compat import tree_leaves
from dtorch_models._generation.refusal import Uncapturable

_SCALARS = (bool, int, float, str, type(None))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, dt.Tensor) else tensor


def read(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The plain value on `device`. One for the CPU passes through no GPU of this process."""
    if isinstance(tensor, dt.Tensor):
        tensor = tensor.full_tensor_async(on_cpu=device.type == "cpu").result()
    return tensor.to(device)


@dataclass(frozen=True)
class Names:
    """What a model's forward calls the arguments that change at each step."""

    tokens: str
    positions: str
    mask: str
    cache: str

    @classmethod
    def of(cls, model: PreTrainedModel, arguments: Mapping[str, Any]) -> Names:
        caches = [name for name, value in arguments.items() if isinstance(value, Cache)]
        if len(caches) != 1:
            raise Uncapturable("the model is given no KV cache")
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        return cls(f"{prefix}input_ids", f"{prefix}position_ids", f"{prefix}attention_mask", caches[0])


@dataclass(frozen=True)
class StepInputs:
    """The arguments of a model's forward at one decode step.

    `length` tokens are in the cache, and the plain `mask` covers them and the new one.

    `positions` grow by one at each step, and `constants`, such as an encoder's output, stay as they are.
    """

    names: Names
    length: int
    tokens: torch.Tensor
    positions: torch.Tensor | None
    mask: torch.Tensor
    constants: dict[str, Any]

    @classmethod
    def of(cls, model: PreTrainedModel, arguments: Mapping[str, Any]) -> StepInputs:
        """From what `prepare_inputs_for_generation` returned."""
        names, constants = Names.of(model, arguments), dict(arguments)
        length = int(constants.pop(names.cache).get_seq_length())
        tokens, positions, mask = (
            constants.pop(k, None) for k in (names.tokens, names.positions, names.mask)
        )
        if not isinstance(tokens, torch.Tensor) or tokens.shape[1:] != (1,):
            raise Uncapturable("the model is not given one token a step")
        if mask is None:
            mask = torch.ones(len(tokens), length + 1, dtype=torch.int64, device=tokens.device)
        if not isinstance(mask, torch.Tensor) or mask.shape != (len(tokens), length + 1):
            raise Uncapturable("the attention mask does not have one column for each token")
        for name, value in constants.items():
            if name == "cache_position" or not all(
                isinstance(x, (torch.Tensor, *_SCALARS)) for x in tree_leaves(value)
            ):
                raise Uncapturable(f"the model's argument {name} may change from step to step")
        positions = None if positions is None else plain(positions)
        return cls(names, length, plain(tokens), positions, plain(mask), constants)

    def advanced(self, steps: int, tokens: torch.Tensor) -> StepInputs:
        """The inputs so many steps later, as a captured step makes them for itself."""
        return replace(
            self,
            length=self.length + steps,
            tokens=tokens,
            positions=None if self.positions is None else self.positions + steps,
            mask=torch.nn.functional.pad(self.mask, (0, steps), value=1),
        )

    def equals(self, other: StepInputs) -> bool:
        ours, theirs = (tree_leaves([x.tokens, x.positions, x.mask, x.constants]) for x in (self, other))
        alike = (self.names, self.length, list(self.constants)) == (
            other.names,
            other.length,
            list(other.constants),
        )
        return alike and len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(a: object, b: object) -> bool:
    if a is not b and isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(plain(a), plain(b))
    return a is b or (type(a) is type(b) and a == b)
