"""Samples from Python: a pair of arrays, or any object that can be indexed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.data import images, targets
from minidl.data.counters import counters_in
from minidl.data.dataset import Reading, Samples
from minidl.data.image_files import image_files
from minidl.data.images import deep
from minidl.data.lazy import Lazy
from minidl.ir.dtypes import FLOAT32, UINT8, Array
from minidl.support.errors import ArgumentError, MinidlError

MOST_CHANNELS = 4  # An axis so short holds channels. So does a longer one, if it is shorter than the image's sides.


def channels_first(array: Array) -> Array | None:
    """Return an array as (count, channels, height, width), or None if it cannot hold images."""
    if array.ndim == 3:
        return array[:, None]
    if array.ndim != 4:
        return None
    first, middle, last = array.shape[1:]
    if first <= MOST_CHANNELS or first < min(middle, last):
        return array
    return array.transpose(0, 3, 1, 2) if last <= MOST_CHANNELS or last < min(first, middle) else None


def as_inputs(array: Array, origin: str, error: type[MinidlError] = ArgumentError, finite: bool = True) -> Array:
    """Return 8-bit images as they are, and any other numbers as float32. If `finite`, NaN and infinity are refused."""
    array = targets.unboxed(array)
    inputs = array if array.ndim == 2 else channels_first(array)
    if inputs is None or not inputs.size or inputs.dtype.kind not in "buif":
        raise error(
            f"{origin} should be numbers: (count, features), (count, height, width), or images with fewer channels "
            f"than rows and columns, before or after those two. It is {array.dtype} of shape {array.shape}."
        )
    if inputs.ndim == 4 and inputs.dtype == UINT8:
        return inputs
    with np.errstate(over="ignore"):
        inputs = inputs.astype(FLOAT32, copy=False)
    if finite and not (usable := np.isfinite(inputs).all(tuple(range(1, inputs.ndim)))).all():
        raise error(f"{origin} has NaN or infinity in row {usable.argmin()}. Fill in the value, or remove the row.")
    return inputs


def with_counters(samples: Samples, values: Any, reading: Reading) -> Samples:
    """Return the samples with their `counters`. `values` are the inputs as given, before float32 rounded them."""
    return replace(samples, counters=counters_in(values) if reading.counters is None else reading.counters)


def from_pair(
    inputs: Any, labels: Any, origin: str, reading: Reading, error: type[MinidlError] = ArgumentError
) -> Samples:
    """Return the samples in two arrays. The inputs may also be paths, Pillow's images, or a memmap, left on disk.

    `error` is the class of error to raise. Arrays from a file get FileError, and are never taken for paths.
    """
    if isinstance(inputs, list | tuple) and inputs and all(map(images.is_pillows, inputs)):
        return targets.labelled(pictures(inputs), np.asarray(labels), origin, reading, exact=True)
    try:
        array, labels = np.asanyarray(inputs), np.asarray(labels)
    except ValueError as cause:
        raise error(f"{origin} cannot be read as two arrays ({cause}). Give a list of (input, label) pairs.") from None
    if isinstance(array, np.memmap) and array.ndim > 1:  # It may be larger than the memory.
        first = as_inputs(np.asarray(array[:1]), origin, error)
        rows: Array | Lazy = Lazy(
            np.arange(len(array)), first.shape[1:], first.dtype, lambda n: _sample(array[n], f"sample {n}")
        )
    elif error is ArgumentError and array.ndim == 1 and array.size and isinstance(array[0], str | os.PathLike):
        rows = image_files(list(map(os.fspath, array.tolist())))
    else:
        rows = as_inputs(np.asarray(array), origin, error)
    try:
        samples = targets.labelled(rows, labels, origin, reading, exact=True)
    except ArgumentError as cause:
        raise error(str(cause)) from None
    return with_counters(samples, array, reading)


def _sample(given: Any, origin: str) -> Array:
    """Return one input as an array, from an array, a path or one of Pillow's images."""
    if isinstance(given, str | os.PathLike):
        return images.decode(os.fspath(given), None)
    if images.is_pillows(given) and not deep.is_deep(given):
        given = images.as_shown(given)
    return as_inputs(np.asarray(given)[None], origin)[0]  # type: ignore[no-any-return]


def from_items(items: Any, origin: str, reading: Reading) -> Samples:
    """Return the samples in a sequence of (input, label). All are read now for their labels, and again as needed."""
    labels, paths = [], []
    for number in range(len(items)):
        if not isinstance(item := items[number], tuple | list) or len(item) != 2:
            raise ArgumentError(f"item {number} of {origin} should be (input, label), but is {item!r:.80}.")
        labels.append(np.asarray(item[1]))
        if isinstance(item[0], str | os.PathLike):
            paths.append(os.fspath(item[0]))
    if not labels:
        raise ArgumentError(f"{origin} is empty. Training needs samples.")

    def get(number: int) -> Array:
        return _sample(items[number][0], f"item {number} of {origin}")

    if len(paths) == len(labels):
        inputs = image_files(paths)
    else:
        first = get(0)
        dtype = UINT8 if images.is_pillows(items[0][0]) else first.dtype  # Deep ones are scaled as files are.
        inputs = Lazy(np.arange(len(labels)), first.shape, dtype, get, foreign=True)
    if len(set(map(np.shape, labels))) > 1:
        raise ArgumentError(f"the labels of {origin} differ in shape. Give all the same shape.")
    return with_counters(targets.labelled(inputs, np.stack(labels), origin, reading, exact=True), inputs, reading)


def pictures(given: Sequence[Any]) -> Array | Lazy:
    """Return Pillow's images as inputs, which take the size of the first."""
    return from_items([(image, 0) for image in given], "the images", Reading()).inputs
