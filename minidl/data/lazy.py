"""Arrays whose rows are read only when they are needed, and brought to one size as they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidl.data import images
from minidl.data.images import Decoding, deep
from minidl.data.images.deep import Bands, ValueRange
from minidl.data.images.masks import IGNORED
from minidl.ir.dtypes import UINT8, Array, DType
from minidl.ir.spec import Shape
from minidl.support.errors import FileError, ShapeError
from minidl.support.sizes import ceil_div

SURVEYED_FOR_RANGE = 256


@dataclass(frozen=True, eq=False)
class Lazy:
    """Stands for an array whose rows are read only when they are needed. `np.asarray` reads them all."""

    keys: Array  # There is one for each row.
    sample: Shape  # If the dtype is uint8, images are brought to this shape, as `decoding` says.
    dtype: DType = UINT8
    get: Callable[[Any], Array] | None = None  # This gives a key's row. Without it, the keys are image files.
    foreign: bool = False  # A user's own `get` may not give the same twice, or suit threads.
    decoding: Decoding = images.WHOLE

    @classmethod
    def of(cls, rows: Array | Lazy) -> Lazy:
        if isinstance(rows, Lazy):
            return rows
        return cls(np.arange(len(rows)), rows.shape[1:], rows.dtype, rows.__getitem__)

    @property
    def shape(self) -> Shape:
        return (len(self.keys), *self.sample)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Array | slice) -> Lazy:
        return replace(self, keys=self.keys[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return np.asarray(array, dtype)

    def read_into(self, out: Array) -> None:
        for key, target in zip(self.keys.tolist(), out, strict=True):
            row = self._fitted(self.get(key)) if self.get else images.decode(key, self.sample, self.decoding)
            if (row.shape, row.dtype) != (self.sample, self.dtype):
                raise ShapeError(
                    f"sample {key} is {row.dtype} of shape {row.shape}, but {self.dtype} of shape {self.sample} is "
                    "needed. Only 8-bit images may differ in size."
                )
            target[...] = row

    def _fitted(self, row: Array) -> Array:
        if self.dtype != UINT8 or not row.ndim == len(self.sample) == 3:
            return row
        row = row if row.dtype == UINT8 else self.decoding.eight_bit(Bands(row))
        return row if row.shape == self.sample else images.rescaled(row, self.sample, self.decoding)

    def extremes(self, key: Any) -> Array | None:
        """Return `deep.extremes` of a key's image, or None if it has 8 bits or cannot be read."""
        if self.get:
            values = self.get(key)
        else:
            try:
                if (bands := images.bands_of(key)) is None:
                    return None
            except FileError:  # Decoding the file will report this.
                return None
            values = bands.values
        return None if values.dtype == UINT8 else deep.extremes(values)


class LazyMasks(Lazy):
    """Masks of class numbers, (height, width). They are padded with `IGNORED` where their images are padded."""

    def _fitted(self, row: Array) -> Array:
        if row.shape == self.sample:
            return row
        mask = np.full(self.sample, IGNORED, UINT8)
        inside = mask[images.placed(row.shape, self.sample)]
        inside[...] = row[np.ix_(*map(nearest, row.shape, inside.shape))]
        return mask


def nearest(size: int, count: int) -> Array:
    """Return which of `size` pixels lies under the centre of each of `count` that cover the same length."""
    return (2 * np.arange(count) + 1) * size // (2 * count)


def evenly_spaced(keys: Any, count: int) -> Any:
    """Return at most `count` of the keys, from all over."""
    return keys[:: max(ceil_div(len(keys), count), 1)]


def value_range(inputs: Lazy) -> ValueRange | None:
    """Return the range of the values of the deep images among these, judging by some, or None if there are none."""
    keys = inputs.keys.tolist()
    if inputs.get is None:  # A few TIFFs among many photographs must not be missed.
        tiffs = [path for path in keys if path.lower().endswith((".tif", ".tiff"))]
        keys = list(dict.fromkeys(evenly_spaced(keys, SURVEYED_FOR_RANGE) + evenly_spaced(tiffs, SURVEYED_FOR_RANGE)))
    elif inputs.extremes(keys[0]) is None:
        return None
    else:
        keys = evenly_spaced(keys, SURVEYED_FOR_RANGE)
    found = [extremes for extremes in map(inputs.extremes, keys) if extremes is not None]
    return deep.common_range(found) if found else None
