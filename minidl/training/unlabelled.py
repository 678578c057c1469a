"""From whatever a user wants predictions for to samples."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import arrays, image_files, images, table
from minidl.data.dataset import Samples
from minidl.data.formats import npz
from minidl.data.lazy import Lazy
from minidl.ir.dtypes import INT64, Array
from minidl.ir.spec import Shape
from minidl.support.errors import FileError, ShapeError
from minidl.training.description import Description


def holds_rows(path: str | os.PathLike[str]) -> bool:
    """Return whether a file's name is that of many samples, and not of one image."""
    return table.is_table(path) or Path(path).suffix.lower() in (".npy", ".npz")


def unlabelled(given: Any, description: Description) -> Samples:
    """Return a sample for each input, whose label means nothing."""
    if isinstance(given, str | os.PathLike) and holds_rows(given):
        return _in_file(Path(given), description)
    if table.is_frame(given) and description.columns:
        return table.read_table(given, replace(description.reading(), labelled=False, group=None)).training
    inputs = _inputs(given, description.preparation.shape)
    return Samples(inputs, np.zeros(len(inputs), INT64))


def _in_file(path: Path, description: Description) -> Samples:
    """Return the samples in a table, an NPY file or an NPZ file."""
    if not path.is_file():
        raise FileError(f"there is no file {path}. Check its path.")
    reading = replace(description.reading(), labelled=False, group=None)
    if path.suffix.lower() == ".npz":
        found = npz.read_npz(path, reading)
        return found.held_out or found.training
    if path.suffix.lower() == ".npy":
        try:  # A mapped file cannot claim more than it holds, and cannot be a pickle.
            array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise FileError(f"{path} is no array of numbers ({error}). Write it with numpy.save.") from None
        return unlabelled(array, description)
    if not description.columns:
        raise FileError(f"this model was not trained on a table's columns, so it cannot take {path}.")
    return table.read_table(path, reading).training


def _inputs(given: Any, shape: Shape) -> Array | Lazy:
    """Return paths, Pillow's images or an array as inputs. `shape` is that of one sample as the model takes it."""
    if isinstance(given, str | os.PathLike) or images.is_pillows(given):
        given = [given]
    elif isinstance(given, np.ndarray) and given.dtype.kind in "OU":
        given = given.tolist()
    if isinstance(given, list | tuple) and given:
        if all(isinstance(each, str | os.PathLike) for each in given):
            return image_files.image_files(list(map(os.fspath, given)))
        if all(map(images.is_pillows, given)):
            return arrays.pictures(given)
    try:
        array = np.asarray(given)
    except ValueError:
        raise ShapeError("the samples to be predicted differ in shape. Give each in a call of its own.") from None
    # One colour image could pass for several grey ones.
    colours_last = array.ndim == len(shape) == 3 and array.shape[2] in (3, 4) and array.shape[1:] != shape[1:]
    if colours_last or (array.shape == shape and len(array) > 1):
        raise ShapeError(f"an array of shape {array.shape} seems to be one sample, not several. Put it in a list.")
    return arrays.as_inputs(array, "what is to be predicted", finite=False)
