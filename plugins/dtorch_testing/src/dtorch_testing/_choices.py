"""Where cases get their choices: from a seed, or from a failure that is being shrunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


class Choices:
    """`below(n)` gives an integer from 0 to n - 1. Shrinking heads for 0, so the simplest option is first."""

    def __init__(self, below: Callable[[int], int]) -> None:
        self.below = below

    def pick(self, options: Sequence[_T]) -> _T:
        return options[self.below(len(options))] if len(options) > 1 else options[0]

    def one_in(self, n: int) -> bool:
        return self.below(n) == n - 1
