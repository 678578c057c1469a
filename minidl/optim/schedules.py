"""Learning-rate schedules. Each is a function of the step count, computed on the device as part of the step."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from minidl.core.conversion import tensor
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64, FLOATS
from minidl.ops import maximum, where
from minidl.optim.groups import Schedule
from minidl.support.arguments import integer, real


class _Schedule:
    def __call__(self, step: Any) -> Any:
        """The rate after `step` steps: a tensor for a tensor, and a float for a number."""
        if not isinstance(step, Tensor):
            return self._at(tensor(step, dtype=FLOAT64)).item()
        return self._at(step if step.dtype in FLOATS else step.astype(FLOAT64))

    def _at(self, step: Tensor) -> Tensor:
        raise NotImplementedError


def _cosine(start: expr.Expr, end: expr.Expr, taken: expr.Expr, length: expr.Expr) -> expr.Expr:
    progress = expr.where(taken >= length, 1.0, taken / length)
    return end + (start - end) / 2 * (1 + expr.call("cos", math.pi * progress))


@dataclass(frozen=True)
class StepDecay(_Schedule):
    """Starts at `lr`, and multiplies it by `gamma` after every `step_size` steps."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        real("lr", self.lr)
        integer("step_size", self.step_size)
        real("gamma", self.gamma)

    def _at(self, step: Tensor) -> Tensor:
        return self.lr * self.gamma ** (step // self.step_size)


@dataclass(frozen=True)
class ExponentialDecay(_Schedule):
    """Starts at `lr`, and multiplies it by `gamma` after every step."""

    lr: float
    gamma: float

    def __post_init__(self) -> None:
        real("lr", self.lr)
        real("gamma", self.gamma)

    def _at(self, step: Tensor) -> Tensor:
        return self.lr * self.gamma**step


@dataclass(frozen=True)
class CosineDecay(_Schedule):
    """Half a cosine from `lr` down to `final_lr`, which it reaches after `total_steps` and then keeps."""

    lr: float
    total_steps: int
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        real("lr", self.lr)
        integer("total_steps", self.total_steps)
        real("final_lr", self.final_lr)

    def _at(self, step: Tensor) -> Tensor:
        return compute(_cosine, self.lr, self.final_lr, step, self.total_steps)


@dataclass(frozen=True)
class WarmUp(_Schedule):
    """A straight rise over `steps` from `start_factor` of the first rate. Then `lr`, a rate or a schedule, begins."""

    lr: float | Schedule
    steps: int
    _: KW_ONLY
    start_factor: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr) or isinstance(self.lr, type):
            real("lr", self.lr)
        integer("steps", self.steps, least=0)
        real("start_factor", self.start_factor, most=1)

    def _at(self, step: Tensor) -> Tensor:
        rate = self.lr(maximum(step - self.steps, 0)) if callable(self.lr) else self.lr
        rising = self.start_factor + (1 - self.start_factor) * step / max(self.steps, 1)
        return where(step < self.steps, rising, 1) * rate


@dataclass(frozen=True)
class OneCycle(_Schedule):
    """Half a cosine up to `max_lr` over the first `pct_start` of the steps, and half a cosine down, as in PyTorch.

    It starts at `max_lr / div_factor`, ends `final_div_factor` times lower than that, and then stays there.
    """

    max_lr: float
    total_steps: int
    _: KW_ONLY
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        real("max_lr", self.max_lr)
        integer("total_steps", self.total_steps)
        real("pct_start", self.pct_start, most=1)
        real("div_factor", self.div_factor, least=1)
        real("final_div_factor", self.final_div_factor, least=1e-12)

    def _at(self, step: Tensor) -> Tensor:
        def rate(*terms: expr.Expr) -> expr.Expr:
            step, first, top, last, peak, end = terms
            return expr.where(
                step <= peak, _cosine(first, top, step, peak), _cosine(top, last, step - peak, end - peak)
            )

        first = self.max_lr / self.div_factor
        rates = (first, self.max_lr, first / self.final_div_factor)
        return compute(rate, step, *rates, self.pct_start * self.total_steps - 1, self.total_steps - 1)
