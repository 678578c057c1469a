"""The sum of the squares of many tensors, which gives the norm of gradients and shows an overflow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, DType
from minidl.ir.expr import Expr
from minidl.ir.layout import Order
from minidl.ir.spec import Spec

MOST_TENSORS = 250  # Their addresses and sizes fit in 4 KiB, which any GPU's kernels take as arguments.


def _balanced_sum(terms: list[Tensor]) -> Tensor:
    """The sum, taken in pairs, as a chain would be as deep as the model."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) & ~1 :]
    return terms[0]


def _square(x: Expr) -> Expr:
    return x.cast(FLOAT64) * x.cast(FLOAT64)


@dataclass(frozen=True)
class SumOfSquares(Op):
    """From up to `MOST_TENSORS` tensors of one type, each dense in any order, to one float64."""

    family = "reduce"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec((), FLOAT64),)

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        return None if inputs[position].is_dense else inputs[position].order

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [_balanced_sum([compute(_square, x, dtype=FLOAT64).sum() for x in inputs])]


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum in float64, which holds the square of any narrower float. There is at least one tensor."""
    by_type: dict[DType, list[Tensor]] = defaultdict(list)
    for x in tensors:
        if x.size:
            by_type[x.dtype].append(x)
    groups = [alike[n : n + MOST_TENSORS] for alike in by_type.values() for n in range(0, len(alike), MOST_TENSORS)]
    sums = [apply(SumOfSquares(), *group)[0] for group in groups]
    return _balanced_sum(sums) if sums else shapes.full((), 0, FLOAT64, tensors[0]._device)
