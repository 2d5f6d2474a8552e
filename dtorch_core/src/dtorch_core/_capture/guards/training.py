"""What a guard adds for a backward pass, and leaves out for optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import Any

import torch

from dtorch_core import _compat
from dtorch_core._capture.guards.bytecode import is_users, names_in
from dtorch_core._capture.guards.guard import Codes, Enter, Guard
from dtorch_core._capture.guards.snapshot import Reader

STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
"""The classes whose `step` runs at every replay."""


class TrainingGuard(Guard):
    """The Guard of a captured call. The state that only the `step` of one of the STEPPERS reads is free."""

    def __init__(self, roots: Collection[Any], codes: Codes, getters: Iterable[Callable[[], object]]) -> None:
        self._runs_backward = any(code is _compat.BACKWARD_CODE for code, _ in codes.values())
        self._steppers: list[object] = []
        self._reads_options = any(
            "param_groups" in names_in(code).attributes and code.co_qualname != "Optimizer.zero_grad"
            for code, _ in codes.values()
        )
        self._lists_attributes = any(
            is_users(table) and not {"vars", "dir", "__dict__"}.isdisjoint(code.co_names)
            for code, table in codes.values()
        )
        super().__init__(roots, codes, getters)

    def _walk(self, found: list[Any]) -> None:
        if self._runs_backward:
            self._idle_fields -= _compat.BACKWARD_FIELDS
        computed: set[str] = set()
        while found:
            super()._walk(found)
            if self._users_compute or attrgetter in self._ways:
                computed.update([x for x in found if type(x) is str])
            steppers, self._steppers = self._steppers, []
            found = [x for stepper in steppers for x in self._enter_stepper(stepper, computed)]

    def _ways_into(self, kind: type) -> list[Enter]:
        if issubclass(kind, STEPPERS) and not self._lists_attributes:
            return [self._postpone]
        return super()._ways_into(kind)

    def _postpone(self, stepper: object) -> Iterable[Any]:
        self._steppers.append(stepper)
        return ()

    def _enter_stepper(self, stepper: object, computed: set[str]) -> Iterable[Any]:
        """Follow the attributes that the code names. Of the groups, `zero_grad` reads only the weights."""
        table, name = _compat.attributes_of(stepper), type(stepper).__name__
        self._instances.append(stepper)
        self._readers.append(Reader(table.__len__, f"the attributes of {name}"))
        found = self._guard_keys(table, (self._names | computed).intersection(table), name)
        groups = table.get("param_groups")
        if self._reads_options or "param_groups" in computed or type(groups) is not list:
            return found
        self._sequences.append(groups)
        weights = [x for group in groups for x in self._guard_keys(group, ["params"], f"{name}'s group")]
        return [x for x in found if x is not groups] + weights

    def _enter_class(self, kind: type) -> Iterable[Any]:
        if counter := _compat.IDLE_COUNTERS.get((str(kind.__module__), kind.__name__)):
            table = _compat.attributes_of(kind)
            return self._guard_keys(table, self._names.intersection(table) - {counter}, kind.__name__)
        return super()._enter_class(kind)

    def _enter_tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        found = [*super()._enter_tensor(tensor)]
        for read in _compat.HOOK_TABLES if self._runs_backward else ():
            found += self._read(read, "a tensor's hooks", tensor)
        return found
