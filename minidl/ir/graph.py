"""The Graph: operations, and the values that flow between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minidl.ir.dtypes import Array
from minidl.ir.operation import Operation, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec

# A graph only carries these, for `core` and the compiler, and never looks inside them.
AnyVariable = Any
AnyTensor = Any


class Value:
    """An edge of a graph. It is equal only to itself."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class Node(NamedTuple):
    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: Scope
    merged: tuple[Scope, ...] = ()  # of the nodes that a pass has replaced with this one

    @classmethod
    def of(cls, op: Operation, inputs: tuple[Value, ...], scope: Scope) -> Node:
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
    constants: dict[Value, AnyTensor | Array] = field(default_factory=dict)
    reads: dict[AnyVariable, Value] = field(default_factory=dict)
    writes: dict[AnyVariable, Value] = field(default_factory=dict)
    status_word: AnyVariable | None = None  # see core/status.py

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.writes.values()]
