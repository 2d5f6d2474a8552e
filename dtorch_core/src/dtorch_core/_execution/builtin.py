"""The core's executors, offered as any pack would offer its own."""

from collections.abc import Callable, Mapping

from dtorch_core._execution.executor import Executor
from dtorch_core._execution.inline import InlineExecutor
from dtorch_core._execution.meta import MetaExecutor
from dtorch_core._execution.threads import ThreadsExecutor
from dtorch_core.hookspecs import hookimpl


@hookimpl
def dtorch_executors() -> Mapping[str, Callable[..., Executor]]:
    return {"threads": ThreadsExecutor, "inline": InlineExecutor, "meta": MetaExecutor}
