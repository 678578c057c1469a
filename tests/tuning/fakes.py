"""A solver and a device whose speed, workspace and faults the test dictates. A new FakeDevice is like a new process."""

import ctypes

from minidl.devices.base import HostDevice, as_array
from minidl.devices.reference.convolution import TapByTap
from minidl.devices.reference.functions import NumpyFunctions
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope, Settings
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.support.errors import DeviceMemoryError
from minidl.tuning.solver import Candidate, Solver

MIB = 2**20
HUGE, MEDIUM, NONE = Candidate("huge", 7 * 2**30, 1.0), Candidate("medium", 8 * MIB, 3.0), Candidate("none", 0, 2.0)


class Fake(Solver):
    """A launch returns its candidate's configuration, which the device takes as its time. Its name gives its fault."""

    ops = (ConvForward,)

    def __init__(self, *offered, engine="cudnn", refusal=None):
        self.offered, self.engine, self.reason = offered, engine, refusal

    def refusal(self, problem, context):
        return self.reason

    def candidates(self, problem, context):
        return iter(self.offered)

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        convolve, fault = TapByTap().bind(problem, context, candidate, inputs, outputs, workspace), candidate.algorithm
        x, y = as_array(inputs[0], problem.inputs[0]), as_array(outputs[0], problem.outputs[0])

        def launch():
            last = y[-1, -1, -1, -1]
            convolve()
            if fault == "wrong in one cell":
                y[-1, -1, -1, -1] += 0.01 * abs(y).max()
            elif fault == "skips a cell":
                y[-1, -1, -1, -1] = last
            elif fault == "spoils its input":
                x[...] = 0
            elif fault == "overruns its output":
                ctypes.memset(outputs[0].address + outputs[0].nbytes, 0, 1)
            elif fault == "underruns its workspace":
                ctypes.memset(workspace.address - 1, 0, 1)
            elif fault == "raises":
                raise RuntimeError("no such kernel")
            return candidate.configuration

        return launch


def problem(width=8, geometry=Geometry(), dtype=FLOAT32, filters=1):  # noqa: B008
    return Problem(ConvForward(geometry), (Spec((1, 1, 4, width), dtype), Spec((filters, 1, 1, 1), dtype)))


class FakeDevice(HostDevice):
    def __init__(self, *solvers, hardware="no hardware", libraries="no libraries", memory=64 * MIB):
        super().__init__("fake", hardware, libraries, [*(solvers or [Fake(HUGE, MEDIUM, NONE)]), NumpyFunctions()])
        self.largest_allocation = self.timings = 0
        self.memory = memory

    def allocate(self, nbytes):
        self.largest_allocation = max(self.largest_allocation, nbytes)
        if nbytes > self.memory:
            raise DeviceMemoryError("too large")
        return super().allocate(nbytes)

    def time_each(self, launches):
        self.timings += 1
        return [launch() for launch in launches]

    def pick(self, width=8, engine=None, of=None, **settings):
        return self.choose(of or problem(width), Scope(Settings(**settings), engine=engine))

    def tune(self, limit=None, **options):
        return self.pick(prefer="autotune", workspace_byte_limit=limit, **options)
