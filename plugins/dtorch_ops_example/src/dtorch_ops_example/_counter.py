"""An observer: counting the calls that go to the devices."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import dtorch_core as dt
from dtorch_core import extend

_open: dict[int, Counter[str]] = {}


@dt.hookimpl
def dtorch_batch_submitted(batch: extend.Batch) -> None:
    for counts in list(_open.values()):
        counts.update(node.operator.op_type for node in batch.nodes)


@contextmanager
def count_calls() -> Iterator[Counter[str]]:
    """Count the calls made inside, by `op_type`. The counts are complete once the block has ended."""
    counts: Counter[str] = Counter()
    dt.synchronize()
    _open[id(counts)] = counts
    try:
        yield counts
        dt.synchronize()
    finally:
        del _open[id(counts)]
