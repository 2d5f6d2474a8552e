"""A kernel's error on its way between processes. It travels as JSON, since peers may be unauthenticated."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from dtorch_core._errors import WorkerError, worker_error
from dtorch_core._execution.communicator import Communicator

REPORT_BYTES = 256 * 1024
_REMEMBERED = 1024


def write_report(name: str, error: WorkerError, longest: int = 20_000) -> bytes:
    """`name` is the same on all devices that fail in one node. Each text is cut to `longest` characters."""
    cause = error.__cause__ or error
    plain = all(type(each) in (int, bool, str) and len(str(each)) < longest for each in cause.args)
    fields = {
        "name": name[:longest],
        "message": str(error)[:longest],
        "classes": [[cls.__module__, cls.__qualname__] for cls in type(cause).__mro__],
        "args": cause.args[:8] if plain else [str(cause)[:longest]],
        "notes": [str(note)[-longest:] for note in getattr(cause, "__notes__", [])[-4:]],
    }
    report = json.dumps(fields).encode()
    return report if len(report) <= REPORT_BYTES else write_report(name, error, longest // 2)


def report_of(error: WorkerError) -> bytes:
    found: bytes | None = vars(error).get("report")
    return found or write_report(str(error), error)


def arrived_error(report: bytes) -> WorkerError:
    """A worker only passes a peer's report on."""
    error = WorkerError("a peer's kernel failed")
    vars(error)["report"] = report
    return error


def _cause(fields: dict[str, Any]) -> BaseException | None:
    """An exception of the nearest class that is loaded here. Nothing is imported, and no `__init__` runs."""
    for module, name in fields["classes"]:
        with suppress(KeyError, TypeError):
            cls: Any = reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])
            if isinstance(cls, type) and issubclass(cls, BaseException):
                for base in cls.__mro__:
                    if base.__module__ == "builtins" and issubclass(base, BaseException):
                        cause: BaseException = base.__new__(cls)
                        cause.args, cause.__notes__ = tuple(fields["args"]), list(map(str, fields["notes"]))
                        return cause
    return None


class ErrorLog:
    """The controller's side of the workers' reports: it gives the errors that `threads` would raise."""

    def __init__(self) -> None:
        self._known: dict[str, WorkerError] = {}
        self._unseen = Communicator()

    def error(self, report: bytes) -> WorkerError:
        """The error to deliver to a future. Reports of one failure give one error."""
        try:
            fields = json.loads(report)
            name, error = str(fields["name"]), worker_error(str(fields["message"]), _cause(fields))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return WorkerError("a kernel failed on a worker, whose report is malformed")
        if len(self._known) >= _REMEMBERED:
            self._known = dict(list(self._known.items())[_REMEMBERED // 2 :])
        return self._known.setdefault(name, error)

    def add(self, report: bytes) -> None:
        """Note a failure that a worker has announced."""
        error = self.error(report)
        self._unseen.keep(id(error), error)

    def raise_unseen(self) -> None:
        """For `Executor.synchronize`: raise the first failure that no read has raised."""
        self._unseen.raise_unseen()
