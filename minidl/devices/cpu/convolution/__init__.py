"""The `jit` engine's convolutions."""

from minidl.devices.cpu import threads
from minidl.devices.cpu.convolution.plan import Machine
from minidl.devices.cpu.convolution.solver import Convolutions
from minidl.devices.cpu.isa import Isa
from minidl.tuning.solver import Solver


def solvers(isa: Isa) -> list[Solver]:
    return [Convolutions(Machine(isa, threads.count()))]
