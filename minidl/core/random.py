"""The state of the two random streams: one for ops, and one for the first values of Variables.

Both are counter-based. A draw is a pure function of the seed, the draw's number and each element's row-major position,
so it is the same on every device, eager or compiled, and the whole state is three integers on the host.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from minidl.core import conversion
from minidl.core.device import Device
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir.dtypes import INT64
from minidl.ir.graph import Value
from minidl.ir.spec import Spec
from minidl.support.arguments import integer
from minidl.support.errors import ArgumentError, TraceError
from minidl.support.forks import Lock, in_forked_child


@dataclass
class RandomState:
    """The seed, and how far each of the two streams has gone."""

    seed: int
    draws: int = 0
    initialisations: int = 0

    def advance(self, draws: int) -> tuple[int, int]:
        """The seed and the number of the next draw, after which `draws` are taken."""
        with _counting:
            self.draws += draws
            return self.seed, self.draws - draws


def _arbitrary_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def _part_from_parent() -> None:
    """Give a forked child a seed of its own, unless `md.seed` or a checkpoint chose the one that it inherits."""
    global _unchosen_seed
    if state.seed == _unchosen_seed:
        state.seed = _unchosen_seed = _arbitrary_seed()


_counting = Lock()
_unchosen_seed = _arbitrary_seed()
state = RandomState(_unchosen_seed)
in_forked_child(_part_from_parent)


def seed(n: int) -> None:
    """Restart random numbers, for ops and for new Variables alike. Without a seed, every process differs."""
    if integer("a seed", n, least=0) >= 2**63:
        raise ArgumentError(f"a seed must be below 2**63, but got {n}.")
    if tracing.get() is not None:
        raise TraceError("md.seed cannot be replayed. Call it outside the compiled function.")
    state.seed, state.draws, state.initialisations = int(n), 0, 0


def next_draw(device: Device | None, count: int = 1) -> tuple[Tensor, Tensor]:
    """The seed and the number of a new draw, or of the first of `count`, as the operands of a random op."""
    trace = tracing.get()
    if trace is None:
        key, number = state.advance(count)
        return conversion.scalar(key, INT64, device), conversion.scalar(number, INT64, device)
    if trace.random_state is None:
        trace.random_state = (
            Tensor._traced(trace, Value(Spec((), INT64)), None),
            Tensor._traced(trace, Value(Spec((), INT64)), None),
        )
    trace.draws += count
    return trace.random_state[0], trace.random_state[1] + (trace.draws - count)


def initialisation_generator() -> np.random.Generator:
    """A generator for one new Variable."""
    with _counting:
        state.initialisations += 1
        key = state.initialisations << 64 | state.seed
    return np.random.Generator(np.random.Philox(key=key))
