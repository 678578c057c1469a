"""The reference device: a short, obvious NumPy solver for every op. Every faster solver is tested against it."""

import numpy as np

from minidl.devices.base import HostDevice
from minidl.devices.reference.contraction import WithEpilogue
from minidl.devices.reference.convolution import Im2col, TapByTap
from minidl.devices.reference.functions import NumpyFunctions
from minidl.tuning.solver import Solver


def numpy_solvers() -> list[Solver]:
    """Return new NumPy solvers for every primitive op, best first."""
    plain = [Im2col(), TapByTap(), NumpyFunctions()]
    return [*plain, *map(WithEpilogue, plain)]


def open_device(index: int) -> HostDevice:
    return HostDevice("reference", "plain NumPy, for checking results", f"NumPy {np.__version__}", numpy_solvers())
