"""The `jit` engine's convolutions and matrix products."""

from minidl.devices.cpu.convolution.solver import Convolutions
from minidl.devices.cpu.isa import Isa
from minidl.tuning.solver import Solver


def solvers(isa: Isa) -> list[Solver]:
    return [Convolutions(isa)]
