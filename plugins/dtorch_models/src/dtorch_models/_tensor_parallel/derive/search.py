"""Dry-running a model, or failing that its parts, and collecting the pairs that can be split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import nn

import dtorch_core as dt
from dtorch_models._dry_run.inputs import Inputs, guess_inputs
from dtorch_models._tensor_parallel.derive.dataflow import Dataflow, Use
from dtorch_models._tensor_parallel.derive.pairs import Pair, find_pairs
from dtorch_models._tensor_parallel.derive.restoring import restoring
from dtorch_models._tensor_parallel.derive.tracing import global_hooks_muted, twin_of


@dataclass
class Findings:
    """`failure` says why the model as a whole could not be run, if so."""

    pairs: list[Pair] = field(default_factory=list)
    uses: dict[str, Use] = field(default_factory=dict)
    failure: str | None = None


_known_runs: ContextVar[dict[str, tuple[Dataflow, list[Pair]]] | None] = ContextVar("dry_runs", default=None)


@contextmanager
def same_model() -> Iterator[None]:
    """All models planned inside are built alike, and given the same inputs, so no dry run is made twice."""
    token = _known_runs.set({})
    try:
        yield
    finally:
        _known_runs.reset(token)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class _Search:
    def __init__(self, model: nn.Module) -> None:
        self.twin, self.found = twin_of(model), Findings()
        self.weights = dict(model.named_parameters())
        self.called: set[str] = set()

    def _dry_run(self, path: str, inputs: Inputs) -> tuple[Dataflow, list[Pair]]:
        known = _known_runs.get()
        known, key = ({}, "") if known is None else (known, repr((path, inputs)))
        if key not in known:
            run = Dataflow(self.twin, path, *inputs)
            known[key] = run, find_pairs(run, self.weights)
        return known[key]

    def run(self, path: str, inputs: Inputs) -> None:
        run, pairs = self._dry_run(path, inputs)
        self.found.pairs += [pair for pair in pairs if self.found.uses.keys().isdisjoint(pair.weights)]
        self.found.uses = run.uses | self.found.uses
        self.called |= run.called

    def guess(self, path: str) -> str | None:
        """Run a module on the first inputs that it takes, or say why it took none."""
        errors = []
        try:
            for inputs in guess_inputs(self.twin.get_submodule(path), thorough=not path):
                try:
                    return self.run(path, inputs)  # type: ignore[func-returns-value]
                except Exception as error:  # a model may raise anything at inputs that do not suit it
                    errors.append(error)
        except Exception as error:  # as may a config that means something else by a familiar name
            errors.append(error)
        return _describe(errors[0]) if errors else "no inputs could be guessed"

    def guess_the_rest(self) -> None:
        """Parts that did not run, such as the vision tower of a model that was given text."""
        for path, module in self.twin.named_modules():
            if path and path not in self.called and sum(p.ndim > 1 for p in module.parameters()) > 1:
                self.guess(path)


def search(model: nn.Module, inputs: Inputs | None) -> Findings:
    if not any(parameter.ndim > 1 for parameter in model.parameters()):
        return Findings()
    with restoring(model), global_hooks_muted():
        return _search(model, inputs)


def _search(model: nn.Module, inputs: Inputs | None) -> Findings:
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
