"""An example pack: an operator of its own, a wrapped `torch.library` operator, and an observer."""

import dtorch_core as dt
from dtorch_ops_example._counter import count_calls, dtorch_batch_submitted
from dtorch_ops_example._decay import Decay, DecayParam, decay
from dtorch_ops_example._row_dot import RowDot, row_dot

__all__ = ["Decay", "DecayParam", "RowDot", "count_calls", "decay", "dtorch_batch_submitted", "row_dot"]


@dt.hookimpl
def dtorch_operators() -> list[type[dt.Operator]]:
    return [Decay, RowDot]
