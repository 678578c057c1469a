"""minidl: a small, fast deep-learning framework built from Layer, Tensor and Device."""

import importlib
from typing import TYPE_CHECKING

from minidl import layers, ops, optim
from minidl.compiler.function import compile
from minidl.compiler.plain import FUSER as _FUSER
from minidl.core.conversion import from_dlpack, tensor
from minidl.core.device import Device, available_devices, device
from minidl.core.fusing import implement as _implement
from minidl.core.printing import print
from minidl.core.random import seed
from minidl.core.settings import set_default_settings, settings
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.layers.calling import record
from minidl.layers.gradient_check import check_gradients
from minidl.ops.control import cond, scan
from minidl.support import torch_names as _torch_names
from minidl.support.errors import MinidlError

_implement(_FUSER)

__version__ = "0.2.0"

__all__ = [
    "Device",
    "MinidlError",
    "Tape",
    "Tensor",
    "Variable",
    "available_devices",
    "check_gradients",
    "compile",
    "cond",
    "data",
    "device",
    "distributed",
    "from_dlpack",
    "layers",
    "load",
    "models",
    "ops",
    "optim",
    "print",
    "record",
    "save",
    "scan",
    "seed",
    "set_default_settings",
    "settings",
    "tensor",
    "training",
]

if TYPE_CHECKING:
    from minidl import data, distributed, models, training
    from minidl.training.saving import load, save
else:

    def __getattr__(name):
        """These are imported when they are first used. `onnx` is an extra, and so is not in `__all__`."""
        if name in ("data", "distributed", "models", "onnx", "training"):
            return importlib.import_module(f"minidl.{name}")
        if name in ("load", "save"):
            return getattr(importlib.import_module("minidl.training.saving"), name)
        functions = {each: f"Write md.ops.{each}" for each in ops.__all__}
        return _torch_names.module_getattr("minidl", functions | _torch_names.PACKAGE)(name)

    def __dir__():
        return sorted({*globals(), *__all__})
