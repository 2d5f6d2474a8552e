"""A model's idle Decoders, kept so that a later request records nothing, and the choice of their capacity."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from dtorch_models._generation.decoder import Decoder, Signature

_SHORTEST, _FIRST_ROOM, _QUADRUPLES_BELOW = 128, 256, 2048
_MOST_DECODERS, _ALWAYS_AFFORDABLE = 4, 256 << 20


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def capacity_for(length: int, longest: int, growing: bool) -> int:
    """The cache size for a text of `length` tokens that may reach `longest`. Each costs two recordings."""
    factor = 4 if length < _QUADRUPLES_BELOW else 2
    wanted = length * factor if growing else length + _FIRST_ROOM
    return max(power_of_two(min(wanted, longest)), _SHORTEST)


class Pool:
    """A model's idle Decoders. A request takes one out, so no two requests share one."""

    def __init__(self) -> None:
        self._idle: list[Decoder] = []  # the one used last is last
        self._lock = threading.Lock()

    def idle(self) -> list[Decoder]:
        with self._lock:
            return self._idle[:]

    def take(self, signature: Signature, least: int, most: int) -> Decoder | None:
        """Take the largest Decoder that has this signature and a capacity in this range."""
        with self._lock:
            # After model.to(dtype), recordings would keep the old weights alive.
            self._idle = [x for x in self._idle if x.signature.states[0].dtype == signature.states[0].dtype]
            fitting = [x for x in self._idle if least <= x.capacity <= most and x.signature == signature]
            found = max(fitting, key=lambda x: x.capacity, default=None)
            if found is not None:
                self._idle.remove(found)
            return found

    def give_back(self, decoder: Decoder, weights: Iterable[torch.Tensor]) -> None:
        """Keep a Decoder. The oldest go, until the idle caches take at most 256 MiB or half the weights."""
        with self._lock:
            kept, budget = [*self._idle, decoder][-_MOST_DECODERS:], _ALWAYS_AFFORDABLE
            if sum(x.nbytes for x in kept) > budget:
                budget = max(budget, sum(weight.nbytes for weight in weights) // 2)
            if decoder.nbytes <= budget:
                while sum(x.nbytes for x in kept) > budget:
                    del kept[0]
                self._idle = kept


class PoolOwner:
    """What a model holds. A copy of it has an empty Pool.

    A capture guards all the state that its step can reach. Only `pool()` reaches the Pool, so other requests
    come and go without outdating a recording.
    """

    def __init__(self) -> None:
        pool = Pool()
        self.pool: Callable[[], Pool] = lambda: pool

    def __reduce__(self) -> tuple[type[PoolOwner], tuple[()]]:
        return PoolOwner, ()
