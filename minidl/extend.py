"""Adding a solver or a device of your own. This module is provisional: it may change between releases."""

from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Device, device, register_device
from minidl.core.settings import ENGINES
from minidl.devices.base import HostDevice, SolverDevice, as_array
from minidl.devices.reference import numpy_solvers
from minidl.ir.operation import Problem
from minidl.ops.activations import Erf, Gelu
from minidl.ops.attention import Attention
from minidl.ops.batch_norm import BatchNormInference, BatchNormTraining
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward
from minidl.ops.dense import Linear
from minidl.ops.losses import CrossEntropy
from minidl.ops.normalisation import GroupNorm, LayerNorm, RMSNorm
from minidl.ops.recurrent import Recurrence
from minidl.ops.softmax import LogSoftmax, Softmax
from minidl.support.errors import ArgumentError
from minidl.tuning.solver import Candidate, Context, Solver

__all__ = [
    "Attention",
    "Backward",
    "BatchNormInference",
    "BatchNormTraining",
    "Buffer",
    "Candidate",
    "Context",
    "ConvBackwardData",
    "ConvBackwardFilter",
    "ConvForward",
    "CrossEntropy",
    "Erf",
    "Gelu",
    "GroupNorm",
    "HostDevice",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "Problem",
    "RMSNorm",
    "Recurrence",
    "Softmax",
    "Solver",
    "SolverDevice",
    "as_array",
    "numpy_solvers",
    "register_device",
    "register_solver",
]


def register_solver(on: str | Device, solver: Solver) -> None:
    """Put a solver first in a device's ranking. Functions that are already compiled keep their choices."""
    target = device(on)
    if not isinstance(target, SolverDevice):
        raise ArgumentError(f"{target} has no solvers to add to. Derive it from SolverDevice.")
    if not (isinstance(solver, Solver) and isinstance(getattr(solver, "engine", None), str) and hasattr(solver, "ops")):
        raise ArgumentError(f"register_solver takes an instance of Solver with `engine` and `ops`, but got {solver!r}.")
    if solver.engine not in ENGINES:
        ENGINES.append(solver.engine)
    target.selector.solvers.insert(0, solver)
    target.selector.forget()
