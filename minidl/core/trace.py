"""The Trace, which records a graph from ordinary op calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn
from weakref import ref

from minidl.core.device import Device
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import Array
from minidl.ir.graph import Graph, Value
from minidl.support.callers import users_line
from minidl.support.errors import DeviceError, TraceError


class Trace:
    """Records op calls into a graph, without running them."""

    name = "a compiled function"
    advice = "Return the tensor and read it outside, or use ops.where or md.cond."  # For code that reads a value.

    def __init__(self) -> None:
        self.graph = Graph()
        self.device: Device | None = None
        self.draws = 0  # How many random ops it has.
        self.random_state: tuple[Tensor, Tensor] | None = None  # The seed and the counter, given at each replay.
        self.host_checks: list[tuple[Value, Callable[[Array], None]]] = []  # Checks of inputs that are arrays.
        # A check of an array may come before anything that names the device, and must not settle on the CPU.
        self.waiting_checks: list[Tensor] = []
        self.checks_may_wait = False
        self.examples: dict[Value, Any] = {}  # What the call that is being traced gave for each input.
        self.exclusions: list[tuple[Value, Callable[[Any], bool]]] = []  # Tests for inputs that it does not serve.
        self.records: dict[int, Any] = {}  # What layers keep for `backward`, which must not outlive the trace.
        self.outermost_layers: dict[int, Any] = {}  # Those whose record for `backward` a plain call would replace.
        self.printed: list[tuple[Any, Any]] = []  # Each `md.print`, with its values.
        self.wanted: list[Tensor] = []  # The tensors whose values the function tried to read.
        self.refusals: list[TraceError] = []  # The errors that it got for those.
        self.watched: list[ref[Tensor]] | None = None  # Gains each new tensor, for ops/control/kept.py.
        self.as_float: Callable[[Tensor], Any] = lambda x: x  # Makes a traced number pose as a Python float.
        self.hook: Callable[..., None] | None = None  # The profiling hook that follows the function's code.
        self.unrolls = False  # Whether `scan` and `cond` record all their ops here, as an export needs.
        self.far_bounds: set[tuple[int, int]] = set()  # In an export, slices' bounds beyond an axis, with its size.
        self._captured: dict[int, Value] = {}

    def place(self, device: Device) -> None:
        if self.device not in (None, device):
            raise DeviceError(
                f"a compiled function runs on one device, but this one uses both {self.device} and {device}. "
                "Move its tensors and layers with to_device before the call."
            )
        self.device = device

    def read(self, variable: Variable) -> Value:
        """A Variable's value at this point of the trace."""
        if variable not in self.graph.reads:
            self.place(variable.device)
            self.graph.reads[variable] = Value(variable._spec)
        return self.graph.writes.get(variable) or self.graph.reads[variable]

    def takes_check(self, code: Tensor) -> bool:
        """Record a check in a way of this trace's own, if it has one, and return whether it has."""
        return False

    def value_of(self, tensor: Tensor) -> Value:
        if tensor._value is not None:
            if tensor._trace is not self:
                raise escaped()
            return tensor._value
        if tensor._id not in self._captured:
            self.place(tensor.device)
            self._captured[tensor._id] = Value(tensor._spec)
            self.graph.constants[self._captured[tensor._id]] = tensor
        return self._captured[tensor._id]


def escaped() -> TraceError:
    return TraceError(
        "this tensor was made while a function was traced, by md.compile, md.scan, md.cond or a model's setup, and has "
        "no value outside that. Return it from the function, or make it beforehand."
    )


tracing: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def unobserved(wanted: bool = True) -> Iterator[None]:
    """Spare a long run of minidl's own code the trace's profiling hook, under which it takes several times as long.

    The code must read nothing that a guard should watch. From Python 3.12 on, entering costs as much as two ops.
    """
    trace = tracing.get()
    if not wanted or trace is None or trace.hook is None or sys.getprofile() is not trace.hook:
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(trace.hook)


def refuse_read(tensor: Tensor) -> NoReturn:
    """Raise the error for reading values that do not exist yet, naming the user's line."""
    if (trace := tracing.get()) is None:
        raise escaped()
    trace.wanted.append(tensor)
    as_index = " To index a NumPy array by it, use ops.take." if tensor.dtype.kind == "i" else ""
    is_array = hasattr(tensor, "_shared") and not tensor._number  # Only the stand-ins for NumPy's values have that.
    as_array = " A NumPy argument is a tensor here: for np.asarray(x, dtype), write x.astype(dtype)." * is_array
    refusal = TraceError(
        f"{users_line()} reads the value of a {tensor._spec} tensor inside {trace.name}, where values do not exist "
        f"yet. {trace.advice}{as_index}{as_array}"
    )
    trace.refusals.append(refusal)
    raise refusal
