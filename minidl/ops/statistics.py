"""The reductions that are made of sums, extremes and running products."""

import math
from typing import Any

from minidl.core import reductions, shapes
from minidl.core.conversion import as_floats, operands
from minidl.core.dispatch import untaped
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, widened
from minidl.ir.expr import Expr
from minidl.ir.spec import Shape
from minidl.ops.cumulative import cumulative_prod
from minidl.ops.manipulation import moveaxis
from minidl.ops.pointwise import square
from minidl.ops.softmax import largest, shifted_exp
from minidl.support.arguments import Axes, axis_numbers, real
from minidl.support.errors import ArgumentError, ShapeError


def _reduced_shape(x: Tensor, axis: Axes, keepdims: bool) -> Shape:
    axes = axis_numbers(axis, x.ndim)
    return tuple(1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes)


def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many values along axes are other than 0."""
    return reductions.sum(operands(x)[0].astype(BOOL), axis, keepdims=keepdims)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some value along axes is other than 0."""
    return count_nonzero(x, axis, keepdims=keepdims) > 0


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every value along axes is other than 0."""
    return count_nonzero(operands(x)[0] == 0, axis, keepdims=keepdims) == 0


def _root(x: Expr) -> Expr:
    """Return the square root with a gradient of 0 at 0, where a norm or a deviation has a corner."""
    return expr.where(x.equals(0), 0, expr.call("sqrt", x))


def std(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The square root of `var`. As in NumPy it divides by the count, where PyTorch's is that of `ddof=1`."""
    return compute(_root, reductions.var(x, axis, ddof=ddof, keepdims=keepdims, correction=correction))


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product along axes. 16-bit floats give float32, and integers and bools int64."""
    (x,) = operands(x)
    axes, shape = axis_numbers(axis, x.ndim), _reduced_shape(x, axis, keepdims)
    lines = moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    lines = lines.reshape(math.prod(shape), math.prod(x.shape[n] for n in axes))
    return cumulative_prod(lines, axis=1, dtype=dtype, include_initial=not lines.shape[1])[:, -1].reshape(shape)


def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along axes, without overflow and in at least 32 bits."""
    x = as_floats(x)
    shape = _reduced_shape(x, axis, keepdims)
    if not x.size:
        return shapes.full(shape, -math.inf, widened(x.dtype), x._device)
    top = compute(lambda top: expr.where(expr.is_finite(top), top, 0), largest(x, axis))
    total = shifted_exp(x, top).sum(axis, keepdims=True)

    def logarithm(total: Expr, top: Expr) -> Expr:  # Values that are all -inf get gradients of 0.
        return expr.where(total.equals(0), -math.inf, expr.call("log", total) + top)

    return compute(logarithm, total, top).reshape(shape)


def _scale_of(sizes: Tensor, axis: Axes, order: float) -> Tensor:
    """Return what to divide by so that no power overflows or vanishes. It cancels, and so needs no gradient."""
    safe = 2.0 ** (60 / max(abs(order), 1))

    def scale(leading: Expr) -> Expr:
        is_extreme = (leading > safe) | (leading < 1 / safe)
        return expr.where(is_extreme & (leading > 0) & expr.is_finite(leading), leading, 1)

    with untaped():
        return compute(scale, (sizes.max if order > 0 else sizes.min)(axis, keepdims=True))


def vector_norm(x: Any, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` along any axes, without overflow and in at least 32 bits.

    An `ord` of 0 counts the values other than 0, and infinity takes the largest size. Zeros have a gradient of 0.
    """
    x = as_floats(x)
    x, order = x.astype(widened(x.dtype)), ord if ord in (math.inf, -math.inf) else real("ord", ord, least=-math.inf)
    if order == 0:
        return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
    if order == 1 or (order > 0 and not x.size):
        return reductions.sum(abs(x), axis, keepdims=keepdims)
    if math.isinf(order):
        return (reductions.max if order > 0 else reductions.min)(abs(x), axis, keepdims=keepdims)
    scale = _scale_of(abs(x), axis, order)
    if order == 2:
        y = compute(_root, square(x / scale).sum(axis, keepdims=True))
    else:

        def raised(size: Expr, exponent: Expr) -> Expr:
            return expr.where(size.equals(0) & (exponent > 0), 0, expr.call("power", size, exponent))

        y = compute(raised, compute(raised, abs(x) / scale, order).sum(axis, keepdims=True), 1 / order)
    return (y * scale).reshape(_reduced_shape(x, axis, keepdims))


def norm(x: Any, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """NumPy's `linalg.norm`: by default the root of the sum of all squares, or of those along axes.

    With `ord` it is `vector_norm` along one axis. Along two it is a matrix's norm: "fro", ±1 or ±infinity.
    """
    (x,) = operands(x)
    axes = axis_numbers(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise (ShapeError if ord in (2, -2, "nuc") or len(axes) != 2 else ArgumentError)(
            f"norm has no ord={ord!r} along {len(axes)} axes. To take them as one vector, use ops.vector_norm."
        )
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    return (sums.max if ord in (1, math.inf) else sums.min)(compared).reshape(_reduced_shape(x, axes, keepdims))
