"""Making a plan: a style for each weight. A poor choice costs communication, never a wrong result."""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.meshes import dim_names, dim_size
from dtorch_models._common.modules import is_layer, output_head
from dtorch_models._dry_run.inputs import ModelInputs, as_arguments
from dtorch_models._tensor_parallel.derive.kv_heads import shared_heads
from dtorch_models._tensor_parallel.derive.pairs import Pair, Segment
from dtorch_models._tensor_parallel.derive.search import Findings, search
from dtorch_models._tensor_parallel.plan import PLAN_ATTRIBUTE, Entry, TensorParallelPlan
from dtorch_models._tensor_parallel.styles import (
    ColumnParallel,
    EmbeddingParallel,
    FeatureStyle,
    Replicated,
    RowParallel,
    Style,
)

# transformers' names for styles. It gathers outputs where its even cuts would not fit, and ours may.
_KINDS: dict[str, type[FeatureStyle]] = {"colwise": ColumnParallel, "rowwise": RowParallel}
_GATHERING = ("colwise_gather_output", "colwise_rep", "rowwise_split_input", "rowwise_rep")

_WITHOUT_OPTIONS = (ColumnParallel(), ColumnParallel(gather=True), RowParallel())

_MINOR = 8  # a lone layer this many times smaller than the usual one is not worth a collective
_CHEAP_KV = 1 << 21  # elements: reading a K or V weight of this size whole takes less time than a collective


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern matches the end of a dotted name, part by part."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts[::-1], wanted[::-1]))


def _uniform(values: list[int]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else tuple(values)


class _Planner:
    """Collects the entries of a plan. A later step may replace those of an earlier one."""

    def __init__(self, model: nn.Module, devices: int) -> None:
        self.model, self.devices = model, devices
        self.weights = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.ndim > 1}
        self.owners = {name: model.get_submodule(_parent(name)) for name in self.weights}
        self.entries: dict[str, Entry] = {}

    def _joined_units(self, pair: Pair, group: int) -> int:
        """How many units must stay together for a pair's sums to be cut at multiples of `group`."""
        rows = [segment for cut in pair.rows.values() for segment in cut]
        count = math.lcm(*[group // math.gcd(group, block) for _, block in rows])
        units = [segment.units for cut in (pair.columns | pair.rows).values() for segment in cut]
        return count if all(each % count == 0 and each >= count * self.devices for each in units) else 1

    def add_pairs(self, found: Findings, group: int) -> None:
        """Give styles to the column-then-row pairs that the dry run found."""
        for pair in found.pairs:
            shared = shared_heads(pair, found.uses, self.devices)
            if not shared and pair.fewest_units == 1:
                continue
            joined = self._joined_units(pair, group)
            for (name, dim), segments in (pair.columns | pair.rows).items():
                style: Style
                if shared and name in shared.weights:
                    cheap = shared.heads == 1 or self.weights[name].numel() <= _CHEAP_KV
                    style = Replicated() if cheap and shared.weights[name] else ColumnParallel(gather=True)
                else:
                    count = shared.parts if shared else 1
                    cut = [
                        Segment(units * count // joined, block * joined // count) for units, block in segments
                    ]
                    style = self._style(ColumnParallel if (name, dim) in pair.columns else RowParallel, cut)
                    if style.split_dim(self.owners[name], self.weights[name].ndim) != dim:
                        style = replace(style, dim=dim)
                self.entries[name] = Entry(style, "derived", found.uses[name].module)

    @staticmethod
    def _style(kind: type[FeatureStyle], cut: list[Segment]) -> FeatureStyle:
        lengths = [units * block for units, block in cut]
        return kind(
            units=_uniform([units for units, _ in cut]) if any(block > 1 for _, block in cut) else None,
            groups=len(cut) if len(set(lengths)) == 1 else tuple(lengths),
        )

    def _config_styles(self) -> Iterator[tuple[str, str, Any]]:
        """Each layer that a config's plan names, with that style's name and the config."""
        for path, module in self.model.named_modules():
            config = getattr(module, "config", None)
            if hasattr(module, "base_model_prefix") and getattr(config, "base_model_tp_plan", None):
                for name, layer in module.named_modules(prefix=path):
                    for pattern, named in config.base_model_tp_plan.items():  # type: ignore[union-attr]
                        if f"{name}.weight" in self.weights and is_layer(layer) and _matches(name, pattern):
                            yield name, named, config

    def add_config(self) -> None:
        """Apply a transformers config's plan. It says which way to split, and the dry run where to cut."""
        for path, named, config in self._config_styles():
            name, kind = f"{path}.weight", _KINDS.get(named.partition("_")[0])
            known = self.entries.get(name)
            if kind is None or named not in (*_KINDS, *_GATHERING):
                continue
            if known and isinstance(known.style, kind | Replicated):
                self.entries[name] = known._replace(source="config" if named in _KINDS else known.source)
                continue
            style = ColumnParallel(gather=True) if named in _GATHERING[:2] else kind()
            heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
            length = self.weights[name].shape[style.split_dim(self.owners[name], self.weights[name].ndim)]
            attends = hasattr(self.model.get_submodule(_parent(path)), "head_dim")
            if attends and named in _KINDS and type(heads) is int and heads and length % heads == 0:
                style = replace(style, units=heads)
            self.entries[name] = Entry(style, "config", path)

    def _usual_size(self) -> int:
        """The median size of a matrix outside the vocabulary, weighted by its elements."""
        tables = {
            id(self.weights[name]) for name, owner in self.owners.items() if isinstance(owner, nn.Embedding)
        }
        tables.add(id(getattr(output_head(self.model), "weight", None)))
        sizes = sorted(
            (
                weight.numel()
                // (1 if is_layer(self.owners[name]) or weight.ndim == 2 else len(weight) or 1),
                weight.numel(),
            )
            for name, weight in self.weights.items()
            if id(weight) not in tables
        )
        totals = list(accumulate(total for _, total in sizes))
        return next(
            (size for (size, _), total in zip(sizes, totals, strict=True) if 2 * total >= totals[-1]), 0
        )

    def add_unpaired(self, found: Findings) -> None:
        """Give styles to vocabularies, and to large layers that are in no pair."""
        least = self._usual_size() / _MINOR
        tables = {n: w for n, w in self.weights.items() if isinstance(self.owners[n], nn.Embedding)}
        shapes = {table.weight.shape for table in input_tables(self.model)}
        if not shapes and tables and not hasattr(self.model, "get_input_embeddings"):
            shapes = {w.shape for w in [max(tables.values(), key=torch.numel)] if w.numel() >= least}
        vocabularies = {id(table) for table in tables.values() if table.shape in shapes}
        for name, weight in self.weights.items():
            path, owner = _parent(name), self.owners[name]
            if name in self.entries or weight is not getattr(owner, "weight", None):
                continue
            if name in tables and id(weight) in vocabularies:
                self.entries[name] = Entry(EmbeddingParallel(), "derived", path)
            elif is_layer(owner) and (id(weight) in vocabularies or weight.numel() >= least):
                use = found.uses.get(name)  # a weight that another module applies has no output to gather
                if not use or use.module == path:
                    self.entries[name] = Entry(ColumnParallel(gather=True), "derived", path)

    def unsplit_weights(self) -> list[str]:
        """The matrices that have no style, if they hold much of the model."""
        planned = {id(self.weights[name]) for name in self.entries}
        left = {
            id(weight): name
            for name, weight in self.weights.items()
            if id(weight) not in planned
            and len(weight) > 1
            and not isinstance(self.owners[name], nn.Embedding)
        }
        size = sum(self.weights[name].numel() for name in left.values())
        return list(left.values()) if size * _MINOR > sum(p.numel() for p in self.model.parameters()) else []

    def matching(self, pattern: str, style: Style) -> list[str]:
        """The weights that a pattern names, or whose layers it does. Whole parts can be replicated."""

        def names(name: str) -> Iterator[str]:
            yield name
            if isinstance(style, Replicated):
                yield from accumulate(name.split(".")[:-1], "{}.{}".format)
            elif name.endswith(".weight"):
                yield _parent(name)

        found = [name for name in self.weights if any(_matches(own, pattern) for own in names(name))]
        if not found:
            layers = [name.removesuffix(".weight") for name in self.weights]
            ends = {".".join(name.split(".")[-len(pattern.split(".")) :]) for name in layers}
            inside = [name for name in layers if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
            close = inside[:3] or difflib.get_close_matches(pattern, sorted(ends), 3) or layers[:3]
            raise dt.InputError(
                f"the plan's pattern {pattern!r} matches no layer or matrix of {type(self.model).__name__}. "
                f"{'A * does not cross a dot. ' if '*' in pattern else ''}"
                f"It has, for example: {', '.join(close) or 'none'}"
            )
        return found

    def override(self, name: str, style: Style) -> None:
        """Apply the user's style. One with no options keeps the cuts that were derived."""
        known = self.entries.get(name)
        if isinstance(style, Replicated):  # a tied weight is one tensor
            for other, weight in self.weights.items():
                if weight is self.weights[name] and other != name:
                    self.entries[other] = Entry(style, "override", _parent(other))
        elif known and type(style) is type(known.style) and style in _WITHOUT_OPTIONS:
            style = replace(style, **{k: getattr(known.style, k) for k in ("units", "groups", "dim")})
        self.entries[name] = Entry(style, "override", known.module if known else _parent(name))


def input_tables(model: nn.Module) -> Iterator[nn.Embedding]:
    """The vocabularies that a transformers model, and those inside it, look their inputs up in."""
    for module in model.modules():
        with suppress(NotImplementedError, AttributeError):  # it is not a transformers model of text
            if isinstance(table := module.get_input_embeddings(), nn.Embedding):  # type: ignore[operator]
                yield table


def _checked(overrides: object) -> Mapping[str, Style]:
    if not isinstance(overrides, Mapping):
        raise dt.InputError(f"a plan maps module patterns to styles, and is not a {type(overrides).__name__}")
    for pattern, style in overrides.items():
        if not isinstance(pattern, str) or not isinstance(style, Style):
            raise dt.InputError(
                "a plan maps module patterns to ColumnParallel(), RowParallel(), EmbeddingParallel() or "
                f"Replicated(), not {pattern!r} to {style!r}"
            )
    return overrides


def make_plan(
    model: nn.Module,
    devices: int,
    overrides: Mapping[str, Style] | None,
    example_inputs: ModelInputs | None,
    group: int = 1,
) -> TensorParallelPlan:
    """The plan for so many `tp` devices. It warns if the dry run failed, or much of the model stays whole.

    Where it can, it cuts a layer's input features at multiples of `group`, as quantized weights need.
    """
    planner, name = _Planner(model, devices), type(model).__name__
    inputs = None if example_inputs is None else as_arguments(example_inputs)
    given = _checked({} if overrides is None else overrides)
    chosen: dict[str, Style] = {}
    for pattern, style in given.items():
        exact = isinstance(given, TensorParallelPlan) and pattern in planner.weights
        chosen |= dict.fromkeys([pattern] if exact else planner.matching(pattern, style), style)
    if devices > 1:
        found = search(model, inputs)
        planner.add_pairs(found, group)
        planner.add_config()
        covered = any(entry.source == "config" for entry in planner.entries.values())
        planner.add_unpaired(found)
        guessed = {weight for weight in planner.entries if weight not in chosen}
        if found.failure and guessed and not covered:
            warnings.warn(
                f"{name} could not be dry-run as a whole ({found.failure}), so its parts were planned one by "
                "one, which may need more collectives. Pass example_inputs= for a plan from its dataflow.",
                stacklevel=4,
            )
    for weight, style in chosen.items():
        planner.override(weight, style)
    if devices > 1 and not planner.entries:
        warnings.warn(f"{name} has no layer that can be split, so tp replicates it", stacklevel=4)
    elif devices > 1 and (left := planner.unsplit_weights()):
        warnings.warn(
            f"tp replicates much of {name}, since no way was found to split {', '.join(left[:3])}"
            f"{f' and {len(left) - 3} more' if len(left) > 3 else ''}. Give them styles with plan=.",
            stacklevel=4,
        )
    entries = {weight: planner.entries[weight] for weight in planner.weights if weight in planner.entries}
    return TensorParallelPlan(devices, entries)


def tensor_parallel_plan(
    model: nn.Module,
    mesh: dt.DeviceMesh | int | None = None,
    *,
    plan: Mapping[str, Style] | None = None,
    example_inputs: ModelInputs | None = None,
) -> TensorParallelPlan:
    """The style that tensor parallelism gives each weight of a model. The model is not changed.

    Args:
        model: A plain model, whose weights may be on the meta device. Or, given alone, a distributed one.
        mesh: A mesh, or a number of `tp` devices.
        plan: As for `parallelize`.
        example_inputs: As for `parallelize`.

    Returns:
        The plan that `parallelize` would use, or that the distributed model has.
    """
    if not isinstance(model, nn.Module):
        raise dt.InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if mesh is None and plan is None and PLAN_ATTRIBUTE in vars(model):
        used: TensorParallelPlan = vars(model)[PLAN_ATTRIBUTE]
        return used
    if any(isinstance(parameter, dt.Tensor) for parameter in model.parameters()):
        raise dt.InputError("this model is already distributed: give it alone to see the plan that it has")
    if isinstance(mesh, dt.DeviceMesh):
        dim_names(mesh)
        mesh = dim_size(mesh, "tp")
    if type(mesh) is not int or mesh < 1:
        raise dt.InputError(f"expected a mesh or a number of tp devices, not {mesh!r}")
    made = make_plan(model, mesh, plan, example_inputs)
    made.placements(model)  # so that a style that does not fit is an error here too
    return made
