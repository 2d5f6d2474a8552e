"""A decode step with fixed shapes, captured together with the state that it advances by itself."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models import _compat
from dtorch_models._generation.cache import Cursor, Form, fixed_cache, put
from dtorch_models._generation.greedy import Chooser, Rules
from dtorch_models._generation.inputs import Names, StepInputs


@dataclass(frozen=True)
class Signature:
    """All that a Decoder's recordings depend on, but for its capacity and the model's own state.

    The keys and values in `states` have no tokens. `constants` are the leaves of a tree, with Forms for
    tensors. `window` is the sliding window that all layers share, if they do.
    """

    names: Names
    states: tuple[Form, ...]
    cross: tuple[Form, ...]
    tokens: Form
    mask_dtype: torch.dtype
    positions: Form | None
    constants: tuple[object, ...]
    tree: Any
    logits: Form
    window: int | None
    compile: bool

    @classmethod
    def of(
        cls,
        inputs: StepInputs,
        states: list[dt.Tensor],
        cross: list[dt.Tensor],
        logits: Form,
        window: int | None,
        compile: bool,
    ) -> Signature:
        first = states[0].device_mesh
        leaves, tree = _compat.tree_flatten(inputs.constants)
        return cls(
            names=inputs.names,
            states=tuple([Form.of(x, first, whole=2).resized(2, 0) for x in states]),
            cross=tuple([Form.of(x, first, whole=2) for x in cross]),
            tokens=Form.of(inputs.tokens.long(), first),
            mask_dtype=inputs.mask.dtype,
            positions=None if inputs.positions is None else Form.of(inputs.positions, first),
            constants=tuple([Form.of(x, first) if isinstance(x, torch.Tensor) else x for x in leaves]),
            tree=tree,
            logits=logits,
            window=window,
            compile=compile,
        )


class Step:
    """The distributed state of one request, and the functions that advance it by a token."""

    def __init__(self, model: nn.Module, signature: Signature, capacity: int) -> None:
        self._model, self._names, self._window = model, signature.names, signature.window
        rows, first = signature.tokens.shape[0], signature.tokens.mesh
        self.states = [form.resized(2, capacity).zeros() for form in signature.states]
        self.cross = [form.zeros() for form in signature.cross]
        self.cursor = Cursor([form.mesh for form in signature.states])
        self.tokens = signature.tokens.zeros()
        self.positions = None if signature.positions is None else signature.positions.zeros()
        self.mask = dt.zeros(rows, capacity, dtype=signature.mask_dtype, device_mesh=first)
        self.constants = [x.zeros() if isinstance(x, Form) else x for x in signature.constants]
        self.chooser = Chooser(rows, signature.logits.shape[1], capacity, signature.logits.mesh)
        self._arguments = _compat.tree_unflatten(self.constants, signature.tree)
        self._arguments[self._names.cache] = fixed_cache(self.states, self.cross, self.cursor)

    def decode_step(self) -> torch.Tensor:
        """Run the model on `tokens`, and return its logits."""
        names = self._names
        mask: torch.Tensor = self.mask
        if self._window is not None:  # some models leave it to a growing cache to forget
            oldest = self.cursor.counts[self.mask.device_mesh] - self._window
            mask = mask.masked_fill(torch.arange(mask.shape[1], device=mask.device) <= oldest, 0)
        arguments = self._arguments | {names.tokens: self.tokens, names.mask: mask, "return_dict": True}
        if self.positions is not None:
            arguments[names.positions] = self.positions
        logits: torch.Tensor = self._model(**arguments).logits
        self.cursor.advance()
        if self.positions is not None:
            self.positions.add_(1)
        return logits[:, -1]

    def greedy_step(self, bans: bool, penalty: float | None) -> None:
        """Run the model on `tokens`, and replace them by the likeliest next ones."""
        put(self.tokens, self.chooser.choose(self.decode_step(), bans, penalty))


class Decoder:
    """A Step and its recordings. It serves one request at a time."""

    def __init__(self, model: nn.Module, signature: Signature, capacity: int) -> None:
        self.signature, self.capacity = signature, capacity
        self.step = Step(model, signature, capacity)
        # Dropout over the whole cache would draw other numbers than over the text alone.
        self._decode_step = dt.capture(self.step.decode_step, compile=signature.compile, random=False)
        self._greedy_step = dt.capture(self.step.greedy_step, compile=signature.compile, random=False)
        self.nbytes = sum(x.nbytes for x in self.step.states + self.step.cross)
        self.replayed = False  # whether the last step ran no Python
        self._model, self._used, self._leaves_no_mark = model, False, False

    def load(self, inputs: StepInputs, states: list[dt.Tensor], cross: list[dt.Tensor]) -> None:
        """Take over a request. `states` end with its last token, and each is dropped once it is copied."""
        _silence_capture()
        step, length = self.step, inputs.length
        for target in step.states:
            source = states.pop(0)
            if self._used:  # attention may read hidden places, where an earlier text may have left a NaN
                target.zero_()
            put(target.narrow(2, length - source.shape[2], source.shape[2]), source)
        self._used, self.replayed = True, False
        for target, source in zip(step.cross, cross, strict=True):
            put(target, source)
        step.cursor.set(length)
        step.tokens.copy_(inputs.tokens)
        step.mask.copy_(torch.nn.functional.pad(inputs.mask, (0, self.capacity - length - 1), value=1))
        if step.positions is not None and inputs.positions is not None:
            step.positions.copy_(inputs.positions)
        for constant, value in zip(step.constants, _compat.tree_leaves(inputs.constants), strict=True):
            if isinstance(constant, dt.Tensor):
                put(constant, value)

    def decode_step(self) -> torch.Tensor:
        before = self._decode_step.replays
        logits = self._decode_step()
        self.replayed = self._decode_step.replays > before
        return logits

    def greedy_steps(self, rules: Rules, most: int) -> int:
        """Start up to `most` steps, and return how many.

        Steps may turn out to be past the end of the text. So there are several only once a replay has been
        seen to leave no mark on the model, and one that runs Python is the last.
        """
        step, before = self._greedy_step, self._greedy_step.replays
        marks = None if self._leaves_no_mark else _marks(self._model)
        with extend.one_batch():
            for count in range(1, (most if self._leaves_no_mark else 1) + 1):
                step(bool(rules.bans), rules.penalty)
                self.replayed = step.replays == before + count
                if not self.replayed:
                    break
        self._leaves_no_mark = self.replayed and (marks is None or marks == _marks(self._model))
        return count


def _silence_capture() -> None:
    """The user asked for no capture, so only a trace says why the calls in this module make none.

    Adding a filter again would make Python repeat the warnings that it shows only once.
    """
    if not any(getattr(module, "pattern", None) == __name__ for _, _, _, module, _ in warnings.filters[:1]):
        warnings.filterwarnings("ignore", "dt.capture ", module=__name__)


def _marks(model: nn.Module) -> list[object]:
    """The state of torch's generator, and how often each of the model's tensors has been written."""
    attributes = [x for module in model.modules() for x in vars(module).values() if torch.is_tensor(x)]
    tensors = [*model.parameters(), *model.buffers(), *attributes]
    return [_compat.state_bytes(torch.get_rng_state()), *map(_compat.write_count, tensors)]
