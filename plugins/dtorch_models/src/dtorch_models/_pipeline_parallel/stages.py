"""Cutting a model into stages. Only names and shapes are read. A poor cut costs sends, never the answer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import nn

from dtorch_core import extend

_LISTS = (nn.ModuleList, nn.Sequential)
_MINOR = 0.1  # a stack with less than this share of the heaviest one's weights, such as a head, stays whole
# Modules are not always registered in the order in which they run.
_RUNS_LATE = re.compile(r"final|ln_f|norm_f|_out$|head|classifier")
_RUNS_EARLY = re.compile(r"embed|rotary|rope|^pos|^rel")


@dataclass
class Partition:
    """Where a model's modules run.

    Attributes:
        stages: The stage of every module.
        units: The modules whose inputs are sent to their stage: the blocks, and the layers around them.
        stacks: Each module that runs a list of blocks, with those blocks.
    """

    stages: dict[nn.Module, int] = field(default_factory=dict)
    units: list[nn.Module] = field(default_factory=list)
    stacks: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)


def _tensors(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _parameters(modules: Iterable[nn.Module]) -> Iterable[nn.Parameter]:
    return {id(p): p for module in modules for p in module.parameters()}.values()


def _size(modules: Iterable[nn.Module]) -> int:
    """The number of weights in these modules. A tied one counts once."""
    return sum(p.numel() for p in _parameters(modules))


def _seconds(weights: Iterable[torch.Tensor]) -> float:
    """The time of one token, for which a linear layer reads each weight, multiplies and adds."""
    model = extend.CostModel()
    return sum(model.compute_seconds(2 * weight.numel(), weight.nbytes) for weight in weights)


def _weighted(module: nn.Module) -> list[nn.Module]:
    """The children that have weights."""
    return [child for child in module.children() if _size([child])]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The module, or if it is mostly one run of like layers, as a ResNet's stage is, those and the rest."""
    children = _weighted(module)
    if isinstance(module, nn.ModuleList):
        return [block for child in children for block in _blocks(child)]
    if isinstance(module, nn.Sequential) and len(children) > 1 and len(set(map(type, children))) == 1:
        return [block for child in children for block in _blocks(child)]
    runs = [(name, child) for name, child in module.named_children() if isinstance(child, _LISTS)]
    if len(runs) == 1 and "expert" not in runs[0][0]:
        run = runs[0][1]
        layers = _weighted(run)
        if len(layers) > 1 and len(set(map(type, layers))) == 1 and _size([run]) >= 0.7 * _size([module]):
            return [block for child in children for block in (layers if child is run else [child])]
    return [module]


def _find_stacks(module: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The outermost modules that run a list of layers, with those layers."""
    children = _weighted(module)
    if isinstance(module, nn.Sequential) and len(children) > 1:
        return {module: [block for child in children for block in _blocks(child)]}
    lists = [child for child in children if isinstance(child, nn.ModuleList) and len(_blocks(child)) > 1]
    if (lists and _size(lists) >= _MINOR * _size([module])) or lists == children != []:
        first, last = children.index(lists[0]), children.index(lists[-1])
        return {module: [block for child in children[first : last + 1] for block in _blocks(child)]}
    found = {owner: blocks for child in children for owner, blocks in _find_stacks(child).items()}
    if lists and _size(lists) >= sum(map(_size, found.values())):  # a few small layers by a large embedding
        return {module: [block for child in lists for block in _blocks(child)]}
    return found


def _stacks(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The stacks that are spread over the stages: all but those much lighter than the heaviest."""
    found = _find_stacks(model)
    if not found:
        while len(children := _weighted(model)) == 1:
            model = children[0]
        found = {model: [block for child in children for block in _blocks(child)]}
    heaviest = max(map(_size, found.values()))
    return {
        owner: list(dict.fromkeys(blocks))
        for owner, blocks in found.items()
        if blocks and _size(blocks) >= _MINOR * heaviest
    }


def balance(costs: Sequence[float], loads: Sequence[float]) -> list[int]:
    """The stage of each block, in order, that makes the stages most even. They start with `loads`."""
    before, least = np.array([0, *accumulate(costs)], float), int(len(costs) >= len(loads))
    ends = np.arange(len(before))
    spans, allowed = before[:, None] - before, ends[:, None] - ends >= least  # by end, then by start
    spread, starts = np.where(ends, np.inf, 0), []  # by the number of blocks placed
    for load in loads:
        options = np.where(allowed, spread + (load + spans) ** 2, np.inf)
        starts.append(len(costs) - options[:, ::-1].argmin(1))  # of equals, the one that fills earlier stages
        spread = options.min(1)
    placed, end = [0] * len(costs), len(costs)
    for stage in reversed(range(len(loads))):
        start = int(starts[stage][end])
        placed[start:end], end = [stage] * (end - start), start
    return placed


class _OuterLayers:
    """Puts the layers outside the blocks on the first stage or the last."""

    def __init__(self, partition: Partition, last: int) -> None:
        self.partition, self.last = partition, last
        self.blocks = {block for blocks in partition.stacks.values() for block in blocks}
        self.placed: dict[torch.Tensor, int] = {}

    def holds_blocks(self, module: nn.Module) -> bool:
        return any(inner in self.blocks for inner in module.modules())

    def place_around_blocks(self, module: nn.Module) -> None:
        self.place_own(module, 0)
        after = False
        for name, child in module.named_children():
            if self.holds_blocks(child):
                after = True
                if child not in self.blocks:
                    self.place_around_blocks(child)
            else:
                early = _RUNS_EARLY.search(name) or not _size([child])
                self.place(child, self.last if _RUNS_LATE.search(name) or (after and not early) else 0)

    def place_own(self, module: nn.Module, stage: int) -> None:
        """Put a module and its own tensors on a stage, without its children."""
        self.partition.stages.setdefault(module, stage)
        for tensor in _tensors(module, False):
            self.placed.setdefault(tensor, stage)

    def place(self, module: nn.Module, stage: int) -> None:
        """Put a module on a stage, or on that of a weight that it is tied to, which then exists once."""
        if module in self.partition.stages:
            return
        tensors = _tensors(module)
        tied = [tensor for tensor in tensors if self.placed.get(tensor, stage) != stage]
        if tied and not next(module.children(), None):
            stage = self.placed[max(tied, key=torch.numel)]
        elif tied or type(module).forward is nn.Module.forward:
            for child in module.children():
                self.place(child, stage)
            self.place_own(
                module, next((self.placed[x] for x in _tensors(module, False) if x in self.placed), stage)
            )
            return
        for inner in module.modules():
            self.place_own(inner, stage)
        if tensors:
            self.partition.units.append(module)


def partition_model(model: nn.Module, count: int) -> Partition:
    """Cut a model into `count` stages. Each stack is spread over all, as an encoder and a decoder are."""
    partition = Partition(stacks=_stacks(model))
    outer = _OuterLayers(partition, count - 1)
    outer.place_around_blocks(model)
    loads = [0.0] * count
    for tensor, stage in outer.placed.items():
        if isinstance(tensor, nn.Parameter):
            loads[stage] += _seconds([tensor])
    totals = [_seconds(_parameters(blocks)) for blocks in partition.stacks.values()]
    for index, blocks in enumerate(partition.stacks.values()):
        costs = [_seconds(block.parameters()) for block in blocks]
        share = totals[index] / sum(totals[index:])  # of the unevenness so far, for this stack to make up
        for block, cost, stage in zip(blocks, costs, balance(costs, [share * x for x in loads]), strict=True):
            loads[stage] += cost
            partition.units.append(block)
            for inner in block.modules():
                partition.stages.setdefault(inner, stage)
    partition.units = list(dict.fromkeys(partition.units))
    return partition
