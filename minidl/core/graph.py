"""The Graph, and the Trace that records one from ordinary op calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from minidl.core.errors import DeviceError, TraceError
from minidl.core.op import Op, Problem
from minidl.core.settings import Scope
from minidl.core.spec import Array, Spec

if TYPE_CHECKING:
    from minidl.core.device import Device
    from minidl.core.tensor import Tensor, Variable


class Value:
    """An edge of a graph. It is equal only to itself."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: Scope
    merged: tuple[Scope, ...] = ()  # of the nodes that a pass has replaced with this one

    @classmethod
    def of(cls, op: Op, inputs: tuple[Value, ...], scope: Scope) -> Node:
        """A node with fresh outputs."""
        return cls(op, inputs, tuple(map(Value, op.infer(*(value.spec for value in inputs)))), scope)

    @property
    def problem(self) -> Problem:
        return Problem(self.op, tuple(value.spec for value in self.inputs))

    @property
    def is_view(self) -> bool:
        return self.op.is_view(*(value.spec for value in self.inputs))


@dataclass
class Graph:
    """A pure function of its inputs and of the Variables as they were when it began. Nodes are in running order."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Tensor | Array] = field(default_factory=dict)
    reads: dict[Variable, Value] = field(default_factory=dict)
    writes: dict[Variable, Value] = field(default_factory=dict)
    status_word: Variable | None = None  # see core/status.py

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.writes.values()]


class Trace:
    """Records op calls into a graph, without running them."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.device: Device | None = None
        self.draws = 0  # random ops so far
        self.random_state: tuple[Tensor, Tensor] | None = None  # the seed and the counter, given at each replay
        self.host_checks: list[tuple[Value, Callable[[Array], None]]] = []  # for inputs that come as NumPy arrays
        self.examples: dict[Value, Any] = {}  # what the call that is being traced gave for each input
        self.exclusions: list[tuple[Value, Callable[[Any], bool]]] = []  # tests for inputs that it does not serve
        self.records: dict[int, Any] = {}  # what layers keep for `backward`, which must not outlive the trace
        self.outermost_layers: dict[int, Any] = {}  # those whose record for `backward` a plain call would replace
        self.wanted: list[Tensor] = []  # those whose values the function asked for, in vain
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
        "this tensor was made inside a compiled function and has no value outside it. Return it from that function."
    )


tracing: ContextVar[Trace | None] = ContextVar("trace", default=None)
