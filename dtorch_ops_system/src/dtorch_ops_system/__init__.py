"""NVTX ranges, memory statistics, timelines and drawings for DTorch."""

from collections.abc import Sequence

import dtorch_core as dt
from dtorch_ops_system import nvtx
from dtorch_ops_system._devices import empty_cache, memory_stats, sync
from dtorch_ops_system._drawing import visualize
from dtorch_ops_system._operators import OPERATORS
from dtorch_ops_system._timeline import save_timeline

__all__ = ["empty_cache", "memory_stats", "nvtx", "save_timeline", "sync", "visualize"]


@dt.hookimpl
def dtorch_operators() -> Sequence[type[dt.Operator]]:
    """Register the operators behind ranges, marks, memory statistics and `sync`."""
    return OPERATORS
