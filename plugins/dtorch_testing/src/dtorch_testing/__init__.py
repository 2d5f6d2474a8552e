"""The conformance kit: it checks that an operator on any placements gives what one device gives."""

from dtorch_testing import strategies
from dtorch_testing._api import Check, check_call, checks, example
from dtorch_testing._call import Call
from dtorch_testing._errors import ConformanceError
from dtorch_testing._executors.contract import ExecutorCheck, executor_checks
from dtorch_testing._report import Failure, Report
from dtorch_testing._runner import check_operator
from dtorch_testing._suggest import Suggestion, suggest_rows

__all__ = [
    "Call",
    "Check",
    "ConformanceError",
    "ExecutorCheck",
    "Failure",
    "Report",
    "Suggestion",
    "check_call",
    "check_operator",
    "checks",
    "example",
    "executor_checks",
    "strategies",
    "suggest_rows",
]
