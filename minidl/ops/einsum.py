"""Einstein's summation, as a chain of matrix products."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOATS, promoted, widened
from minidl.ops.gathering import gather
from minidl.ops.products import matmul
from minidl.support.errors import ArgumentError, ShapeError

Label = str | int  # A letter, or the place of one of an ellipsis's axes, counted backwards from -1.


class Factor(NamedTuple):
    """A tensor with a label for each axis."""

    x: Tensor
    labels: Sequence[Label]

    def size(self, label: Label) -> int:
        return self.x.shape[self.labels.index(label)]

    def keeping(self, wanted: Sequence[Label]) -> "Factor":
        """Return it summed over the axes that are not wanted."""
        summed = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = [label for label in self.labels if label in wanted]
        return Factor(self.x.sum(summed).astype(self.x.dtype), kept) if summed else self

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """Return the tensor with an axis for each group of labels. A label that it lacks has size 1."""
        own = [[label for label in group if label in self.labels] for group in groups]
        order = [self.labels.index(label) for label in itertools.chain(*own)]
        x = self.x if order == sorted(order) else self.x.transpose(order)
        return x.reshape([math.prod(map(self.size, group)) for group in own])


def _labels(text: str, dots: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-dots if ellipsis else 0, 0), *after]


def _parsed(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[Factor], list[Label]]:
    """Return the factors, and the labels of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text) for text in (*texts, right)):
        raise ArgumentError(f"einsum's subscripts are letters and ellipses, as in 'bij,bjk->bik', not {subscripts!r}.")
    factors = [Factor(x, _labels(text, x.ndim - len(text) + 3)) for x, text in zip(tensors, texts, strict=False)]
    if len(texts) != len(tensors) or any(x.ndim != len(labels) for x, labels in factors):
        listed = ", ".join(str(x.shape) for x in tensors)
        raise ShapeError(
            f"the subscripts {subscripts!r} need a letter for each axis of each operand, but got {listed}."
        )
    used = [label for _, labels in factors for label in labels]
    once = "".join(sorted(label for label in used if isinstance(label, str) and used.count(label) == 1))
    result = _labels(right if arrow else f"...{once}", len({label for label in used if isinstance(label, int)}))
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise ArgumentError(
            f"each letter after the arrow in {subscripts!r} must appear there once, and also before it."
        )
    return factors, result


def _sizes(subscripts: str, factors: Sequence[Factor]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in factors:
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if (size != known and 1 not in (size, known)) or size != x.shape[labels.index(label)]:
                listed = ", ".join(str(x.shape) for x, _ in factors)
                name = f"{label!r}" if isinstance(label, str) else "the ellipsis"
                raise ShapeError(f"in {subscripts!r}, {name} stands for axes of different sizes in shapes {listed}.")
            sizes[label] = known if size == 1 else size
    return sizes


def _simplified(factor: Factor, sizes: dict[Label, int]) -> Factor:
    """Return a factor with one axis for each label: the diagonal of those that repeat, and none for a broadcast."""
    x, labels = factor
    for label in dict.fromkeys(labels):
        if len(axes := [axis for axis, own in enumerate(labels) if own == label]) > 1:
            x = gather(x, axes, *[shapes.positions(x, axes[0])] * len(axes))
    kept = [label for label in dict.fromkeys(labels) if factor.size(label) == sizes[label]]
    return Factor(x.reshape([sizes[label] for label in kept]), kept)


def _product(a: Factor, b: Factor, wanted: Sequence[Label]) -> Factor:
    a, b = a.keeping([*wanted, *b.labels]), b.keeping([*wanted, *a.labels])
    stack, inner = ([n for n in a.labels if n in b.labels and (n in wanted) == kept] for kept in (True, False))
    rows, columns = ([n for n in one.labels if n not in other.labels] for one, other in ((a, b), (b, a)))
    if not inner or not (rows or columns):  # There is nothing for a matrix product to gain.
        labels = [*a.labels, *columns]
        x, y = (each.arranged(*([label] for label in labels)) for each in (a, b))
        dtype = promoted([x.dtype, y.dtype])
        terms = Factor(x.astype(widened(dtype)) * y, labels).keeping(wanted)
        return terms._replace(x=terms.x.astype(dtype))
    each = [[label] for label in stack]
    y = matmul(a.arranged(*each, rows, inner), b.arranged(*each, inner, columns))
    return Factor(y.reshape([*map(a.size, stack + rows), *map(b.size, columns)]), stack + rows + columns)


def einsum(subscripts: str, *tensors: Any, optimize: Any = None) -> Tensor:
    """Sums of products, with a letter for each axis as in NumPy: "bij,bjk->bik" multiplies stacks of matrices.

    Each pair is one matrix product, which follows `precision`. Of several, the pair with the smallest result goes
    first, whatever `optimize` says.
    """
    if not isinstance(subscripts, str):
        raise ShapeError(f"einsum takes subscripts such as 'ij,jk->ik' first, but got {type(subscripts).__name__}.")
    parts = operands(*tensors)
    if parts:  # Products mix 16-bit floats with float32 themselves.
        dtype = promoted(x.dtype for x in parts)
        parts = [x if x.dtype in FLOATS and widened(x.dtype) == widened(dtype) else x.astype(dtype) for x in parts]
    factors, result = _parsed(subscripts, parts)
    sizes = _sizes(subscripts, factors)
    factors = [_simplified(factor, sizes) for factor in factors]

    def wanted_after(pair: tuple[int, int]) -> list[Label]:
        later = {*result, *(label for n, factor in enumerate(factors) if n not in pair for label in factor.labels)}
        return [label for label in dict.fromkeys(label for n in pair for label in factors[n].labels) if label in later]

    while len(factors) > 1:
        pairs = itertools.combinations(range(len(factors)), 2)
        first, second = pair = min(pairs, key=lambda pair: math.prod(sizes[label] for label in wanted_after(pair)))
        factors[first] = _product(factors[first], factors[second], wanted_after(pair))
        del factors[second]
    return factors[0].keeping(result).arranged(*([label] for label in result))
