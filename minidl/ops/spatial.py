"""The arguments and shapes of ops that slide a window over any number of spatial axes.

Their input is (batch, channels, *spatial): signals have one spatial axis, images two and volumes three. `rank` is that
number throughout.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import numpy as np

from minidl.core.tensor import Tensor
from minidl.ir.spec import Shape
from minidl.support.arguments import Pair, are_plain_integers, integer
from minidl.support.errors import ArgumentError, ShapeError

PerAxis = int | Sequence[int]  # One number stands for every spatial axis.
Padding = tuple[Pair, ...]  # Each spatial axis has its (before, after).
PaddingLike = PerAxis | Sequence[Sequence[int]] | str

_P = ParamSpec("_P")
_NAMES = {1: ("signal", "length"), 2: ("image", "height, width"), 3: ("volume", "depth, height, width")}


def for_rank(general: Callable[Concatenate[int, _P], Tensor], rank: int, name: str, doc: str) -> Callable[_P, Tensor]:
    """Return a public function such as `conv2d`, from one that takes the number of spatial axes first."""

    def function(*arguments: _P.args, **options: _P.kwargs) -> Tensor:
        return general(rank, *arguments, **options)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    function.__signature__ = inspect.signature(functools.partial(general, rank))  # type: ignore[attr-defined]
    return function


def sample_name(rank: int) -> str:
    """Return what messages call one sample, such as "image"."""
    return _NAMES[rank][0] if rank in _NAMES else "input"


def axis_names(rank: int) -> str:
    """Return what messages call the spatial axes, such as "height, width"."""
    return _NAMES[rank][1] if rank in _NAMES else f"{rank} spatial axes"


def require_rank(shape: Shape, rank: int) -> None:
    """Raise unless a shape is a batch of samples with channels and this many spatial axes."""
    if len(shape) == rank + 2:
        return
    name, hint = sample_name(rank), ""
    if len(shape) == rank + 1:
        hint = f" For one {name} try x[None], and for {'grey images' if rank == 2 else 'one channel'} x[:, None]."
    if len(shape) == 3 and rank == 2:
        hint += " For signals use Convolution1D, or a kernel size such as (3,)."
    raise ShapeError(f"{name}s are (batch, channels, {axis_names(rank)}), but got shape {shape}.{hint}")


def rank_of(shape: Shape) -> int:
    """Return the number of spatial axes of an input, which must have at least one."""
    if len(shape) < 3:
        raise ShapeError(
            f"images are (batch, channels, height, width), but got shape {shape}. "
            "Signals have one axis after the channels, and volumes three."
        )
    return len(shape) - 2


def channel_shape(shape: Shape) -> Shape:
    """Return the shape of one value for each channel, which broadcasts against an input of this shape."""
    return 1, shape[1], *(1,) * (len(shape) - 2)


def rank_given_by(*settings: Any) -> int | None:
    """Return the length of the first setting that lists its axes, or None if each is one number."""
    return next((len(setting) for setting in settings if isinstance(setting, tuple | list) and setting), None)


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """Return a setting for each spatial axis, from one number or a sequence of them."""
    if are_plain_integers(value, least) and len(value) == rank:
        return tuple(value)
    listed = value if isinstance(value, tuple | list) else (value,) * rank
    if len(listed) != rank:
        raise ArgumentError(f"{name} must be one number or one for each of ({axis_names(rank)}), but got {value!r}.")
    return tuple(integer(name, each, least) for each in listed)


def _edges(padding: Any) -> Pair:
    if are_plain_integers(padding, 0) and len(padding) == 2:
        return padding[0], padding[1]
    listed = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(listed) != 2:
        raise ArgumentError(f"an axis is padded by a number or a (before, after) pair, but got {padding!r}.")
    return integer("padding", listed[0], 0), integer("padding", listed[1], 0)


def parse_padding(padding: Any, rank: int) -> Padding | None:
    """Return the padding at both ends of each spatial axis, or None for "same"."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise ArgumentError(
                f"padding is a number, a number or a pair for each axis, or 'same', but got {padding!r}."
            )
        return None if padding.lower() == "same" else ((0, 0),) * rank
    if not isinstance(padding, tuple | list):
        return (_edges(padding),) * rank
    if rank == 1 and len(padding) == 2 and rank_given_by(*padding) is None:  # A signal's pair needs no tuple around it.
        return (_edges(padding),)
    if len(padding) != rank:
        raise ArgumentError(
            f"padding must be one number, or a number or a (before, after) pair for each of ({axis_names(rank)}), "
            f"but got {padding!r}."
        )
    return tuple(map(_edges, padding))


@functools.lru_cache(maxsize=1024)
def windows_cover(size: int, count: int, taps: int, stride: int, before: int, dilation: int = 1) -> bool:
    """Whether `count` windows read every cell of an axis. The first starts `before` cells ahead of the axis."""
    if dilation == 1 and taps >= stride:
        return (count - 1) * stride + taps - before >= size
    if count * taps < size:
        return False
    read = np.zeros(size, bool)
    for first in range(-before, taps * dilation - before, dilation):
        read[first if first >= 0 else first % stride : max(first + count * stride - stride + 1, 0) : stride] = True
    return bool(read.all())
