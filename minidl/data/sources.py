"""From what a user names as data to a data set."""

import os
from dataclasses import replace
from pathlib import Path

from minidl.core.arguments import integer
from minidl.core.errors import ArgumentError
from minidl.data import fashion_mnist
from minidl.data.dataset import Dataset
from minidl.data.idx_folder import read_folder


def load(source: str | os.PathLike[str] | None = None, seed: int = 0) -> Dataset:
    """A folder of IDX files, "fashion-mnist", or by default the slice of Fashion-MNIST that comes with minidl.

    `seed` decides which samples are held out where the source does not.
    """
    seed = integer("a seed", seed, least=0)
    if source is None:
        return replace(read_folder(fashion_mnist.SLICE_FOLDER, seed), origin="minidl's slice of Fashion-MNIST")
    if not isinstance(source, str | os.PathLike) or not str(source) or "\0" in str(source):
        raise ArgumentError(f"the data is a folder of IDX files or 'fashion-mnist', but got {source!r:.80}.")
    return read_folder(fashion_mnist.folder() if source == "fashion-mnist" else Path(source), seed)
