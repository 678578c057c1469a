"""Learning-rate schedules. Each is a function of the step count, computed on the device as part of the step."""

import math
from dataclasses import dataclass
from typing import Any

from minidl.core import expr
from minidl.core.arguments import integer, real
from minidl.core.conversion import tensor
from minidl.core.elementwise import compute
from minidl.core.spec import FLOAT64
from minidl.core.tensor import Tensor


@dataclass(frozen=True)
class OneCycle:
    """Half a cosine up to `max_lr` over the first `pct_start` of the steps, and half a cosine down, as in PyTorch.

    It starts at `max_lr / div_factor`, ends `final_div_factor` times lower than that, and then stays there.
    """

    max_lr: float
    total_steps: int
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        real("max_lr", self.max_lr)
        integer("total_steps", self.total_steps)
        real("pct_start", self.pct_start, most=1)
        real("div_factor", self.div_factor, least=1)
        real("final_div_factor", self.final_div_factor, least=1e-12)

    def __call__(self, step: Any) -> Any:
        """The rate after `step` steps: a tensor for a tensor, and a float for a number."""
        if not isinstance(step, Tensor):
            return self(tensor(step, dtype=FLOAT64)).item()

        def cosine(start: expr.Expr, end: expr.Expr, taken: expr.Expr, length: expr.Expr) -> expr.Expr:
            progress = expr.where(taken >= length, 1.0, taken / length)
            return end + (start - end) / 2 * (1 + expr.call("cos", math.pi * progress))

        def rate(*terms: expr.Expr) -> expr.Expr:
            step, first, top, last, peak, end = terms
            return expr.where(step <= peak, cosine(first, top, step, peak), cosine(top, last, step - peak, end - peak))

        first = self.max_lr / self.div_factor
        rates = (first, self.max_lr, first / self.final_div_factor)
        return compute(rate, step, *rates, self.pct_start * self.total_steps - 1, self.total_steps - 1)
