"""Labelled images and tables, from files or from Python, and a loader that feeds them to a device."""

from minidl.data.dataset import Dataset, Samples
from minidl.data.images import read_image
from minidl.data.loader import Loader
from minidl.data.sources import load

__all__ = ["Dataset", "Loader", "Samples", "load", "read_image"]
