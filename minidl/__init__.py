"""minidl: a small, fast deep-learning framework built from Layer, Tensor and Device."""

import importlib
from typing import TYPE_CHECKING

from minidl import data, distributed, layers, models, ops, optim, training
from minidl.compiler.function import compile
from minidl.core.conversion import from_dlpack, tensor
from minidl.core.device import Device, available_devices, device
from minidl.core.errors import MinidlError
from minidl.core.random import seed
from minidl.core.settings import settings
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.layers.calling import record
from minidl.layers.checking import check_gradients
from minidl.training.saving import load, save

__version__ = "0.1.0"

__all__ = [
    "Device",
    "MinidlError",
    "Tape",
    "Tensor",
    "Variable",
    "available_devices",
    "check_gradients",
    "compile",
    "data",
    "device",
    "distributed",
    "from_dlpack",
    "layers",
    "load",
    "models",
    "ops",
    "optim",
    "record",
    "save",
    "seed",
    "settings",
    "tensor",
    "training",
]

if not TYPE_CHECKING:  # which would take it to mean that the package has every attribute

    def __getattr__(name):
        if name == "onnx":  # an extra, and slow to import
            return importlib.import_module("minidl.onnx")
        raise AttributeError(f"module 'minidl' has no attribute {name!r}")
