"""Dry-running a model, or failing that its parts, and collecting the pairs that can be split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import nn

import dtorch_core as dt
from dtorch_core import extend
from dtorch_models._common.modules import Arguments
from dtorch_models._dry_run.inputs import guess_inputs
from dtorch_models._dry_run.libraries import LIBRARIES
from dtorch_models._tensor_parallel.derive.dataflow import Dataflow, WeightUse
from dtorch_models._tensor_parallel.derive.pairs import Pair, find_pairs
from dtorch_models._tensor_parallel.derive.tracing import global_hooks_muted, weightless_copy


@dataclass
class Findings:
    """The pairs and uses of weights that dry runs found. `failure` says why the whole model did not run."""

    pairs: list[Pair] = field(default_factory=list)
    uses: dict[str, WeightUse] = field(default_factory=dict)
    failure: str | None = None


_known_runs: ContextVar[dict[str, tuple[Dataflow, list[Pair]]] | None] = ContextVar("dry_runs", default=None)


@contextmanager
def sharing_dry_runs() -> Iterator[None]:
    """Reuse dry runs between the plans made inside, whose models and inputs must all be alike."""
    token = _known_runs.set({})
    try:
        yield
    finally:
        _known_runs.reset(token)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class _Search:
    def __init__(self, model: nn.Module) -> None:
        self.copy, self.found = weightless_copy(model), Findings()
        self.weights = dict(model.named_parameters())
        self.called: set[str] = set()

    def _dry_run(self, path: str, inputs: Arguments) -> tuple[Dataflow, list[Pair]]:
        known = _known_runs.get()
        known, key = ({}, "") if known is None else (known, repr((path, inputs)))
        if key not in known:
            run = Dataflow(self.copy, path, *inputs)
            known[key] = run, find_pairs(run, self.weights)
        return known[key]

    def run(self, path: str, inputs: Arguments) -> None:
        run, pairs = self._dry_run(path, inputs)
        self.found.pairs += [pair for pair in pairs if self.found.uses.keys().isdisjoint(pair.weights)]
        self.found.uses = run.uses | self.found.uses
        self.called |= run.called

    def guess(self, path: str) -> str | None:
        """Run a module on the first inputs that it takes, or say why it took none."""
        errors = []
        try:
            for inputs in guess_inputs(self.copy.get_submodule(path), thorough=not path):
                try:
                    return self.run(path, inputs)  # type: ignore[func-returns-value]
                except Exception as error:  # a model may raise anything at inputs that do not suit it
                    errors.append(error)
        except Exception as error:  # as may a config that means something else by a familiar name
            errors.append(error)
        return _describe(errors[0]) if errors else "no inputs could be guessed"

    def guess_the_rest(self) -> None:
        """Dry-run the parts that did not run yet, such as the vision tower of a model given text."""
        for path, module in self.copy.named_modules():
            if path and path not in self.called and sum(p.ndim > 1 for p in module.parameters()) > 1:
                self.guess(path)


def search(model: nn.Module, inputs: Arguments | None) -> Findings:
    """Dry-run a model on these inputs, or on guessed ones, and collect the pairs that can be split."""
    if not any(parameter.ndim > 1 for parameter in model.parameters()):
        return Findings()
    state = extend.PythonState([model], LIBRARIES)
    try:
        with global_hooks_muted():
            return _search(model, inputs)
    finally:
        state.undo()


def _search(model: nn.Module, inputs: Arguments | None) -> Findings:
    try:
        state = _Search(model)
    except Exception as error:  # an attribute may refuse to be copied
        return Findings(failure=f"it cannot be copied: {_describe(error)}")
    if inputs is None:
        state.found.failure = state.guess("")
    else:
        try:
            state.run("", inputs)
        except Exception as error:
            raise dt.InputError(
                f"the dry run of {type(model).__name__} on example_inputs failed with {_describe(error)}"
            ) from error
    state.guess_the_rest()
    return state.found
