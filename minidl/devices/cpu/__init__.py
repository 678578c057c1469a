"""The CPU device. It runs the reference's NumPy solvers."""

import platform

import numpy as np

from minidl.devices.base import HostDevice
from minidl.devices.reference import numpy_solvers


def open_device(index: int) -> HostDevice:
    return HostDevice("cpu", f"{platform.machine()} processor", f"NumPy {np.__version__}", numpy_solvers())
