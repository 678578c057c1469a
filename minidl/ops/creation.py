"""New tensors. Each is made on `device`, or on that of the tensor `like`, or else on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.core import conversion, shapes
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.fill import Arange
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.bounds import of_dtype
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, DType, as_dtype
from minidl.ops.indexing import checked_integers, integers
from minidl.ops.manipulation import broadcast_arrays
from minidl.support.arguments import flag, integer, is_integer, one_of, real, sizes
from minidl.support.errors import ArgumentError, DTypeError
from minidl.support.sizes import ceil_div

Place = str | Device | None
Sizes = int | Sequence[int]


def home_of(device: Place, like: Any) -> Device | None:
    """Return the device that was asked for, if any was."""
    if device is not None:
        return find_device(device)
    if like is not None and not hasattr(like, "shape"):
        raise ArgumentError(f"like is a tensor whose device to use, but got {like!r}. To name one, pass device=.")
    return like._device if isinstance(like, Tensor) else None


def _or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


def counting(count: int, device: Device | None) -> Tensor:
    """Return 0, 1, 2 and so on, as int64."""
    return apply(Arange(count), device=device)[0]


def asarray(values: Any, dtype: Any = None, *, device: Place = None, like: Any = None) -> Tensor:
    """A tensor of an array, a list or a number. Unlike `md.tensor`, it leaves a tensor where it is unless told."""
    home, dtype = home_of(device, like), None if dtype is None else as_dtype(dtype)
    if isinstance(values, int) and dtype is not None and dtype in INTEGERS and not of_dtype(dtype).includes(values):
        raise DTypeError(f"{values} does not fit {dtype}. Use a wider type.")
    if not isinstance(values, Tensor):
        return conversion.placed(conversion.array_or_tensor(values, dtype), home, None)
    x = conversion.placed(values if dtype is None else Tensor.astype(values, dtype), home, None)
    return x if home is None else conversion.move(x, home)


def astype(x: Any, dtype: Any) -> Tensor:
    """`x` converted to another type."""
    return asarray(x, dtype)


def full(shape: Sizes, fill_value: Any, dtype: Any = None, *, device: Place = None, like: Any = None) -> Tensor:
    """One value in every element. A Python float gives float32, and an integer int64."""
    value = asarray(fill_value, dtype, device=device, like=like)
    return shapes.broadcast_to(value, sizes("a shape", shape))._converted(value.dtype)


def zeros(shape: Sizes, dtype: Any = None, *, device: Place = None, like: Any = None) -> Tensor:
    """Zeros, in float32 unless a type is given."""
    return shapes.full(sizes("a shape", shape), 0, _or(dtype, FLOAT32), home_of(device, like))


def ones(shape: Sizes, dtype: Any = None, *, device: Place = None, like: Any = None) -> Tensor:
    """Ones, in float32 unless a type is given."""
    return shapes.full(sizes("a shape", shape), 1, _or(dtype, FLOAT32), home_of(device, like))


def _alike(x: Any, dtype: Any, shape: Sizes | None, device: Place) -> dict[str, Any]:
    x = x if isinstance(x, Tensor) else conversion.as_array(x)
    return {"shape": x.shape if shape is None else shape, "dtype": _or(dtype, x.dtype), "device": device, "like": x}


def full_like(
    x: Any, fill_value: Any, dtype: Any = None, *, shape: Sizes | None = None, device: Place = None
) -> Tensor:
    """One value in every element, with the shape, the type and the device of `x` unless others are given."""
    return full(fill_value=fill_value, **_alike(x, dtype, shape, device))


def zeros_like(x: Any, dtype: Any = None, *, shape: Sizes | None = None, device: Place = None) -> Tensor:
    """Zeros, with the shape, the type and the device of `x` unless others are given."""
    return zeros(**_alike(x, dtype, shape, device))


def ones_like(x: Any, dtype: Any = None, *, shape: Sizes | None = None, device: Place = None) -> Tensor:
    """Ones, with the shape, the type and the device of `x` unless others are given."""
    return ones(**_alike(x, dtype, shape, device))


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Place = None,
    like: Any = None,
) -> Tensor:
    """The numbers from `start`, or from 0, up to but not including `stop`. They are int64, or float32 from floats."""
    bounds: tuple[Any, ...] = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (each.item() if isinstance(each, Tensor) else each for each in bounds)
    are_whole, home = all(map(is_integer, (start, stop, step))), home_of(device, like)
    if not are_whole:
        start, stop, step = (real("a bound or a step", each, least=-math.inf) for each in (start, stop, step))
    if not step:
        raise ArgumentError("the step of arange cannot be 0.")
    if are_whole:
        count = max(ceil_div(conversion.distance(start, stop), int(step)), 0)
    else:
        count = max(math.ceil((stop - start) / step), 0)
    dtype, steps = _or(dtype, INT64 if are_whole else FLOAT32), counting(count, home)
    if not conversion.is_open(start) and (start, step) == (0, 1):
        return steps.astype(dtype)
    exact = steps if are_whole else steps.astype(FLOAT64)
    return compute(lambda n, start, step: start + n * step, exact, start, step, dtype=dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Place = None,
    like: Any = None,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, in float32 unless a type is given."""
    home = home_of(device, like) or next((x._device for x in (start, stop) if isinstance(x, Tensor)), None)
    first, last = broadcast_arrays(*(asarray(end, FLOAT64, device=home) for end in (start, stop)))
    steps, dtype = counting(integer("num", num, least=0), home), _or(dtype, FLOAT32)

    def formula(n: expr.Expr, gaps: expr.Expr, first: expr.Expr, last: expr.Expr) -> expr.Expr:
        y = expr.where(n.equals(0), first, expr.where(n.equals(gaps), last, first + n * ((last - first) / gaps)))
        return y if dtype in FLOATS else expr.call("floor", y)

    gaps = max(num - flag("endpoint", endpoint), 1)
    return compute(formula, steps.reshape(num, *(1,) * first.ndim), gaps, first, last, dtype=dtype)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Place = None, like: Any = None
) -> Tensor:
    """A matrix of `N` rows and `M` columns, or a square one, with ones on the diagonal that is `k` above the main."""
    home, k = home_of(device, like), integer("k", k, least=-(2**62))
    rows, columns = (counting(size, home) for size in sizes("a shape", (N, N if M is None else M)))
    return compute(lambda i, j, k: (i + k).equals(j), rows[:, None], columns, k, dtype=_or(dtype, FLOAT32))


def meshgrid(*vectors: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector spread along its own axis of one grid. With "xy" the first two axes change places; with "ij" not."""
    axes = list(range(len(vectors)))
    if one_of("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    pairs = zip(conversion.operands(*vectors), axes, strict=True)
    return broadcast_arrays(*(x.reshape([x.size if n == axis else 1 for n in range(len(axes))]) for x, axis in pairs))


def one_hot(labels: Any, num_classes: int = -1, *, dtype: Any = "int64", like: Any = None) -> Tensor:
    """For each integer, a new last axis of zeros with a 1 at that place.

    Without `num_classes` it is the largest label plus 1, which a compiled function cannot know.
    """
    given = integers("one_hot's labels", labels)
    x = asarray(given, like=like)
    count = int(given.max()) + 1 if integer("num_classes", num_classes, least=-1) < 0 else num_classes
    message = f"one_hot got the label {{value}}, but {count} classes are labelled 0 to {count - 1}."
    checked = checked_integers(given, x, range(count), message)
    return compute(expr.Expr.equals, checked[..., None], counting(count, x._device), dtype=as_dtype(dtype))
