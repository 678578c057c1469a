"""Labelled images, from IDX files or by name."""

from minidl.data.dataset import Dataset, Samples
from minidl.data.idx import read_idx
from minidl.data.sources import load

__all__ = ["Dataset", "Samples", "load", "read_idx"]
