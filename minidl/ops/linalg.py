"""Triangles and diagonals of matrices, and the products that have names of their own."""

import string
from typing import Any

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ops.creation import counting, eye
from minidl.ops.einsum import einsum
from minidl.ops.gathering import gather
from minidl.ops.manipulation import moveaxis, ravel, stack, unstack
from minidl.ops.pointwise import where
from minidl.support.arguments import axis_numbers, integer, is_integer
from minidl.support.errors import ShapeError


def _offset(k: int) -> int:
    return integer("the offset of a diagonal", k, least=-(2**62))


def _triangle(x: Any, k: int, upper: bool) -> Tensor:
    (x,) = operands(x)
    if x.ndim < 2:
        raise ShapeError(f"a triangle is part of a matrix, or of a stack of them, but got shape {x.shape}.")
    rows, columns = shapes.positions(x, x.ndim - 2), shapes.positions(x, x.ndim - 1)
    is_kept = compute(lambda i, j, k: j - i >= k if upper else j - i <= k, rows, columns, _offset(k))
    return where(is_kept, x, False)


def tril(x: Any, k: int = 0) -> Tensor:
    """Matrices with zeros above the diagonal that is `k` above the main one."""
    return _triangle(x, k, upper=False)


def triu(x: Any, k: int = 0) -> Tensor:
    """Matrices with zeros below the diagonal that is `k` above the main one."""
    return _triangle(x, k, upper=True)


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal of the matrices along two axes, which is `offset` above the main one, as a new last axis."""
    matrices, offset = moveaxis(x, (axis1, axis2), (-2, -1)), _offset(offset)
    matrices = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    *outer, rows, columns = matrices.shape
    places = counting(min(rows, columns), matrices._device).reshape(*(1 for _ in outer), min(rows, columns), 1)
    return gather(matrices, (len(outer), len(outer) + 1), places, places)[..., 0]


def diag(x: Any, k: int = 0) -> Tensor:
    """A matrix's diagonal that is `k` above the main one, or the square matrix that has a vector there."""
    (x,) = operands(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, but got shape {x.shape}. For stacks, use ops.diagonal.")
    gap = shapes.full((abs(_offset(k)),), 0, x.dtype, x._device)
    row = shapes.concatenate([gap, x] if k > 0 else [x, gap])
    return compute(lambda on, x: expr.where(on, x, 0), eye(row.size, k=k, dtype=bool, like=x), row, dtype=x.dtype)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def outer(a: Any, b: Any) -> Tensor:
    """Each value of `a` times each of `b`, as a matrix."""
    return einsum("i,j", *map(ravel, operands(a, b)))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` of `a` and the first of `b`, or over a pair of lists of axes."""
    a, b = operands(a, b)
    pair = (range(-axes, 0), range(integer("axes", axes, least=0))) if is_integer(axes) else axes
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ShapeError(f"axes is a number, or the axes of each operand as a pair, but got {axes!r}.")
    of_a, of_b = axis_numbers(pair[0], a.ndim), axis_numbers(pair[1], b.ndim)
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ShapeError(f"axes {of_a} of shape {a.shape} and axes {of_b} of shape {b.shape} differ in size.")
    letters = sorted(string.ascii_letters)  # The result has the letters that appear once, in this order.
    second = [letters[of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis] for axis in range(b.ndim)]
    return einsum(f"{''.join(letters[: a.ndim])},{''.join(second)}", a, b)


def dot(a: Any, b: Any) -> Tensor:
    """NumPy's `dot`: the sum of products over the last axis of `a` and the last but one, or the only one, of `b`."""
    a, b = operands(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


def _as_vectors(a: Any, b: Any, axis: int) -> list[Tensor]:
    vectors = [moveaxis(x, axis, -1) for x in operands(a, b)]
    if len({x.shape[-1] for x in vectors}) > 1:
        raise ShapeError(
            f"the vectors along axis {axis} have {vectors[0].shape[-1]} and {vectors[1].shape[-1]} values."
        )
    return vectors


def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis. The other axes broadcast."""
    return einsum("...i,...i", *_as_vectors(x1, x2, axis))


def cross(a: Any, b: Any, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three values along an axis. The other axes broadcast."""
    vectors = _as_vectors(a, b, axis)
    if vectors[0].shape[-1] != 3:
        raise ShapeError(f"a cross product takes vectors of 3 values, but axis {axis} has {vectors[0].shape[-1]}.")
    u, v = (unstack(x, axis=-1) for x in vectors)
    parts = [compute(lambda p, q, r, s: p * q - r * s, u[n - 2], v[n - 1], u[n - 1], v[n - 2]) for n in range(3)]
    return stack(parts, axis)
