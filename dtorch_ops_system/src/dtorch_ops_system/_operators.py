"""Operators with no tensors. Each device runs them in program order, between its kernels."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

import dtorch_core as dt


class _SystemOperator(dt.Operator):
    """An operator with no inputs and no outputs, which runs for its effect or its answer."""

    side_effects = True
    _example_fields: ClassVar[tuple[str, ...]] = ()

    def infer_output_size(self) -> int:
        return 0

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        return []

    def check_input(self) -> None:
        if self.inputs:
            raise dt.InputError(f"{self.op_type} takes no tensors")

    @classmethod
    def examples(cls) -> Iterable[tuple[dt.OpParam, Sequence[torch.Tensor | None]]]:
        yield cls.param_type(*cls._example_fields), []


@dataclass(frozen=True)
class LabelParam(dt.OpParam):
    text: str


class PushParam(LabelParam):
    pass


class PopParam(LabelParam):
    """The name of the range that ends, by which a timeline pairs the pop with its push."""


class MarkParam(LabelParam):
    pass


class _Annotation(_SystemOperator):
    """An NVTX call on CUDA. On a CPU it does nothing, and a timeline shows it by its span."""

    answers = False
    _example_fields = ("step",)

    def describe(self) -> str:
        return str(self.param.text)


class RangePush(_Annotation):
    op_type = "system::range_push"
    param_type = PushParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        if shard.device.type == "cuda":
            torch.cuda.nvtx.range_push(self.param.text)


class RangePop(_Annotation):
    op_type = "system::range_pop"
    param_type = PopParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        if shard.device.type == "cuda":
            torch.cuda.nvtx.range_pop()


class Mark(_Annotation):
    op_type = "system::mark"
    param_type = MarkParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        if shard.device.type == "cuda":
            torch.cuda.nvtx.mark(self.param.text)


@dataclass(frozen=True)
class MemoryStatsParam(dt.OpParam):
    reset_peak: bool = False


class ReadMemoryStats(_SystemOperator):
    op_type = "system::memory_stats"
    param_type = MemoryStatsParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> dt.MemoryStats | None:
        memory: dt.DeviceMemory | None = shard.memory
        return None if memory is None else memory.stats(self.param.reset_peak)


@dataclass(frozen=True)
class EmptyCacheParam(dt.OpParam):
    pass


class EmptyCache(_SystemOperator):
    op_type = "system::empty_cache"
    param_type = EmptyCacheParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        if shard.device.type == "cuda":
            with torch.cuda.device(shard.device):
                torch.cuda.empty_cache()
        elif shard.device.type == "cpu" and sys.platform == "linux":
            trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
            if trim:
                trim(ctypes.c_size_t(0))


@dataclass(frozen=True)
class SyncParam(dt.OpParam):
    pass


class Sync(_SystemOperator):
    op_type = "system::sync"
    param_type = SyncParam

    def compute(self, inputs: Sequence[torch.Tensor], shard: dt.ShardInfo) -> None:
        """Do nothing. A device answers only once both its streams have reached this call."""


OPERATORS = [RangePush, RangePop, Mark, ReadMemoryStats, EmptyCache, Sync]
