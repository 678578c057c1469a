"""`x[index]` by NumPy's rules, and `x.at[index]`, which gives a new tensor with those elements changed.

An index is taken in two steps. Its integers and slices give a view, and its arrays then gather from that. Under a
trace, an update of a few rows takes them out, updates them, and puts them back by `Overwrite`, which can run in place.
"""

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from minidl.core import shapes
from minidl.core.conversion import array_or_tensor, distance, is_open
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute, is_number, primitive
from minidl.core.movement import Unslice
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, Array
from minidl.ir.spec import Shape, broadcast
from minidl.ops.creation import asarray, counting
from minidl.ops.gathering import gather, overwritten, scatter, taken
from minidl.ops.indexing import beside, integers, positions_along
from minidl.ops.manipulation import moveaxis
from minidl.ops.pointwise import finite_in_float16, where
from minidl.ops.searching import deciding_a_shape
from minidl.support.arguments import is_integer
from minidl.support.errors import DTypeError, ShapeError

FEW = 8  # Rows are updated apart from the rest if the axis has at least this many for each,
LARGE_TENSOR = 2**18  # the tensor has this many bytes, a pass over which takes longer than the further launches,
LARGE_MATRIX = 2**12  # and that axis with those after it has this many, which is worth a task on the CPU.
NO_BOUND = 2**31 - 1  # A slice that ends here or later means "to the end".
_BASIC = (int, slice, NoneType, EllipsisType)


class _Index(NamedTuple):
    """An index, as a basic one and the arrays that then index its view."""

    basic: tuple[Any, ...]
    arrays: dict[int, Tensor | Array]  # By the view's axis. A mask covers as many axes as it has.
    in_front: bool  # Whether the arrays' axes come first in the result, as they do if anything lies between them.


def _as_array(item: Any) -> Tensor | Array | None:
    """Return a part of an index as integers or bools, or None if it is basic."""
    if is_integer(item) or not (
        isinstance(item, list | tuple | range | bool | np.ndarray) or hasattr(item, "__array__")
    ):
        return None
    array = array_or_tensor(item)
    return array if array.dtype == BOOL else integers("indices", item)


def _parsed(x: Tensor, key: Any) -> _Index:
    items = key if isinstance(key, tuple) else (key,)
    given = list(map(_as_array, items))
    spans = [
        array.ndim if array is not None and array.dtype == BOOL else int(item is not None and item is not Ellipsis)
        for item, array in zip(items, given, strict=True)
    ]
    if sum(spans) > x.ndim:
        raise ShapeError(f"the index takes {sum(spans)} axes, which is too many for shape {x.shape}.")
    basic, arrays, axis = list[Any](), {}, 0
    for item, array, span in zip(items, given, spans, strict=True):
        if array is None:
            basic.append(item)
            axis += x.ndim - sum(spans) if item is Ellipsis else not is_integer(item)
        else:  # A mask of no dimensions adds an axis, and picks its one entry or none.
            arrays[axis] = array if span else array.reshape(1)
            basic += [slice(None)] * span or [None]
            axis += span or 1
    advanced = [n for n, array in enumerate(given) if array is not None or is_integer(items[n])]
    return _Index(tuple(basic), arrays, bool(arrays) and advanced[-1] - advanced[0] >= len(advanced))


def _check_mask(mask: Tensor | Array, view: Tensor, axis: int) -> None:
    if mask.shape != (sizes := view.shape[axis : axis + mask.ndim]):
        raise ShapeError(f"a mask of shape {mask.shape} cannot index axes of sizes {sizes}.")


class _Picks(NamedTuple):
    """The operands of a `Gather` from a view, and how its result becomes that of the index."""

    axes: Sequence[int]
    indices: Sequence[Tensor]  # Each is flattened along the first of the axes.
    picked: Shape  # The shape that the arrays broadcast to.
    others: Shape  # The sizes of the view's other axes.
    place: int  # How many of those come before the picked axes in the result.

    @classmethod
    def of(cls, view: Tensor, index: _Index) -> "_Picks":
        positions: dict[int, Tensor] = {}
        for first, array in index.arrays.items():
            parts: Sequence[Any] = [array]
            if array.dtype == BOOL:
                _check_mask(array, view, first)
                parts = np.nonzero(deciding_a_shape("x[mask]", array))
            positions |= {axis: positions_along(view, part, axis) for axis, part in enumerate(parts, first)}
        axes, picked = list(positions), broadcast(*(each.shape for each in positions.values()))
        flat = [math.prod(picked) if axis == axes[0] else 1 for axis in range(view.ndim)]
        indices = [shapes.broadcast_to(each, picked).reshape(flat) for each in positions.values()]
        others = tuple(size for axis, size in enumerate(view.shape) if axis not in axes)
        return cls(axes, indices, picked, others, 0 if index.in_front else axes[0])

    def shape_with(self, picked: Shape, place: int) -> Shape:
        return (*self.others[:place], *picked, *self.others[place:])

    def _moved(self, x: Tensor, source: int, target: int) -> Tensor:
        return moveaxis(x, *(range(start, start + len(self.picked)) for start in (source, target)))

    def result(self, gathered: Tensor) -> Tensor:
        return self._moved(gathered.reshape(self.shape_with(self.picked, self.axes[0])), self.axes[0], self.place)

    def as_gathered(self, values: Tensor) -> Tensor:
        """Return values for the index's result in the shape of the `Gather`'s."""
        spread = _spread(values, self.shape_with(self.picked, self.place))
        others = iter(self.others)
        shape = [size if axis in self.axes else next(others) for axis, size in enumerate(self.indices[0].shape)]
        return self._moved(spread, self.place, self.axes[0]).reshape(shape)


def _spread(values: Tensor, shape: Shape) -> Tensor:
    extra = max(values.ndim - len(shape), 0)
    sizes = zip(values.shape[::-1], shape[::-1] + (1,) * extra, strict=False)
    if any(own not in (1, size) for own, size in sizes):
        raise ShapeError(f"values of shape {values.shape} do not broadcast to the shape {shape} of the index's result.")
    return shapes.broadcast_to(values.reshape(values.shape[extra:]), shape)


def _parts(x: Tensor, key: Any) -> Iterator[tuple[int, Any, int]]:
    """Yield each part of an index that takes one axis, with its place in the index and that axis.

    An index with a mask, or with too many parts, yields nothing.
    """
    items = key if isinstance(key, tuple) else (key,)
    has_mask = any((array := _as_array(item)) is not None and array.dtype == BOOL for item in items)
    skipped, axis = x.ndim - sum(item is not None and item is not ... for item in items), 0
    if has_mask or skipped < 0 or sum(item is ... for item in items) > 1:
        return
    for place, item in enumerate(items):
        if item is not None and item is not ...:
            yield place, item, axis
        axis += skipped if item is ... else item is not None


def _replaced(key: Any, place: int, item: Any) -> tuple[Any, ...]:
    items = key if isinstance(key, tuple) else (key,)
    return (*items[:place], item, *items[place + 1 :])


class _Rows(NamedTuple):
    """What one part of an index reaches along its axis."""

    positions: Tensor  # A vector of int64.
    item: Any  # The part that gives the same result from these rows alone.
    places: Tensor  # Where the rows are written back. Of those with one position, all but one are outside the axis.


def _run(x: Tensor, item: Any, start: Any, count: int, step: int = 1) -> _Rows:
    """Return the rows of an integer or a slice."""
    positions = compute(lambda n, step, start: start + n * step, counting(count, x._device), step, start)
    return _Rows(positions, slice(None) if type(item) is slice else 0, positions)


def _open_rows(x: Tensor, item: Any, axis: int) -> _Rows | None:
    """Return the rows of a compiled function's `t` or `t : t + n`, which then serves any `t` in the axis."""
    ends = (item.start, item.stop) if type(item) is slice and item.step is None else (item,)
    if not all(is_open(end) and is_integer(end) for end in ends):
        return None
    start, count = ends[0], distance(*ends) if len(ends) == 2 else 1
    return _run(x, item, start, count) if count > 0 and 0 <= start <= x.shape[axis] - count else None


def _few_rows(x: Tensor, item: Any, axis: int) -> _Rows | None:
    """Return the rows that one part of an index reaches, if updating them alone saves a pass over a large tensor."""
    size, array = x.shape[axis], _as_array(item)
    matrix_bytes = math.prod(x.shape[axis:]) * x.dtype.itemsize
    if x._spec.layout != "native" or x._spec.nbytes < LARGE_TENSOR or matrix_bytes < LARGE_MATRIX:
        return None
    if array is None:
        if not isinstance(x, Variable):  # A fixed part of any other tensor is updated by a formula, which fuses.
            return None
        picked = shapes.basic_index(x, (slice(None),) * axis + (item,))[0][axis]
        return _run(x, item, picked.start, len(picked), picked.step) if 0 < len(picked) * FEW <= size else None
    if not 0 < array.size * FEW <= size or array.size**2 > x.size:
        return None
    positions = positions_along(x, array, axis).reshape(-1)
    if not array.ndim:
        return _Rows(positions, 0, positions)
    firsts = (positions[:, None] == positions).argmax(1)  # The first row with a position takes all its updates.
    places = where(firsts == counting(array.size, x._device), positions, size)
    return _Rows(positions, firsts.reshape(array.shape), places)


def _note_far_bounds(x: Tensor, key: Any) -> None:
    """Tell an export of the bounds that lie beyond their axis. They leave no mark, but would cut a larger batch."""
    if (trace := tracing.get()) is not None and trace.unrolls:
        for _, item, axis in _parts(x, key):
            bounds = (
                [abs(int(end)) for end in (item.start, item.stop) if is_integer(end)] if type(item) is slice else []
            )
            trace.far_bounds.update((bound, x.shape[axis]) for bound in bounds if x.shape[axis] < bound < NO_BOUND)


def subscript(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`."""
    _note_far_bounds(x, key)
    for place, item, axis in _parts(x, key) if tracing.get() is not None else ():
        if rows := _open_rows(x, item, axis):
            x, key = taken(x, rows.positions, axis), _replaced(key, place, rows.item)
    for item in key if type(key) is tuple else (key,):
        if type(item) not in _BASIC:
            break
    else:
        return shapes.index(x, key)
    index = _parsed(x, key)
    view = shapes.index(beside(x, index.arrays.values()), index.basic)
    if not index.arrays:
        return view
    picks = _Picks.of(view, index)
    return picks.result(gather(view, picks.axes, *picks.indices))


def _combined(combine: str, old: Tensor, new: Tensor) -> Tensor:
    return new if combine == "set" else primitive(combine, old, new).astype(old.dtype)


def _updated_view(view: Tensor, index: _Index, values: Tensor, combine: str) -> Tensor:
    if not index.arrays:
        return _combined(combine, view, _spread(values, view.shape))
    (first, mask), *more = index.arrays.items()
    if mask.dtype == BOOL and not more:
        _check_mask(mask, view, first)
        before, after = view.shape[:first], view.shape[first + mask.ndim :]
        shape = (1, *before, *after) if index.in_front else (*before, 1, *after)
        counted = (0 if index.in_front else first) - len(shape)  # The axis along which the result has the picks.
        if values.ndim < -counted or values.shape[counted] == 1:  # Then it does not matter how many there are.
            new = _spread(values, shape).reshape(*before, *(1,) * mask.ndim, *after)
            return where(mask.reshape(mask.shape + (1,) * len(after)), _combined(combine, view, new), view)
    picks = _Picks.of(view, index)
    return scatter(view, picks.axes, picks.indices, picks.as_gathered(values), combine)


class At:
    """What `x.at[index]` gives. Each method returns a new tensor, from values that broadcast to `x[index]`."""

    def __init__(self, x: Tensor, key: Any = ()) -> None:
        self._x, self._key = x, key

    __iter__ = None  # Python would otherwise index it for ever.

    def __getitem__(self, key: Any) -> "At":
        return At(self._x, key)

    def _updated(self, values: Any, combine: str) -> Tensor:
        index, dtype = _parsed(self._x, self._key), self._x.dtype
        own = array_or_tensor(values).dtype
        if own in FLOATS and dtype not in FLOATS and combine != "set":
            raise DTypeError(f"a tensor of {dtype} cannot hold what {own} values make of it. Try x.astype('{own}').")
        x = beside(self._x, [values, *index.arrays.values()])
        if dtype == FLOAT16 and combine == "set" and is_number(values):
            values = compute(finite_in_float16, asarray(values, FLOAT32, like=x))
        _note_far_bounds(x, self._key)
        trace = tracing.get()
        for place, item, axis in _parts(x, self._key) if trace is not None and not trace.unrolls else ():
            if rows := _open_rows(x, item, axis) or _few_rows(x, item, axis):
                part = At(taken(x, rows.positions, axis), _replaced(self._key, place, rows.item))
                return overwritten(x, part._updated(values, combine), rows.places, axis)
        ranges, _ = shapes.basic_index(x, index.basic)
        new = _updated_view(shapes.index(x, index.basic), index, asarray(values, dtype, like=x), combine)
        if ranges == tuple(map(range, x.shape)):
            return shapes.snapshot(new.reshape(x.shape))
        placing, sizes = Unslice(ranges, x.shape), tuple(map(len, ranges))
        (inside,) = apply(placing, shapes.full(sizes, True, BOOL, x._device))
        return compute(expr.where, inside, apply(placing, new.reshape(sizes))[0], x, masks=True)

    def get(self) -> Tensor:
        """`x[index]`."""
        return subscript(self._x, self._key)

    def set(self, values: Any) -> Tensor:
        """`x` with the values at the index. Where that names an element twice, the last value stays."""
        return self._updated(values, "set")

    def add(self, values: Any) -> Tensor:
        """`x` with the values added at the index. Where that names an element twice, both are added."""
        return self._updated(values, "add")

    def multiply(self, values: Any) -> Tensor:
        """`x` multiplied by the values at the index."""
        return self._updated(values, "multiply")

    def max(self, values: Any) -> Tensor:
        """`x` raised to the values at the index, where they are larger. Values that tie share the gradient."""
        return self._updated(values, "maximum")

    def min(self, values: Any) -> Tensor:
        """`x` lowered to the values at the index, where they are smaller. Values that tie share the gradient."""
        return self._updated(values, "minimum")
