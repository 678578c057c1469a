"""The Graph: operations, and the values that flow between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minidl.ir.dtypes import Array
from minidl.ir.layout import Order
from minidl.ir.operation import Operation, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec

# A graph only carries these, for `core` and the compiler, and never looks inside them.
AnyVariable = Any
AnyTensor = Any


class Value:
    """An edge of a graph. It is equal only to itself."""

    __slots__ = ("size", "spec")

    def __init__(self, spec: Spec) -> None:
        self.spec, self.size = spec, math.prod(spec.shape)


class Node(NamedTuple):
    """One call of an operation."""

    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: Scope
    merged: tuple[Scope, ...] = ()  # The scopes of the nodes that a pass has replaced with this one.

    @classmethod
    def of(cls, op: Operation, inputs: tuple[Value, ...], scope: Scope, order: Order | None = None) -> Node:
        """Return a node with fresh outputs. The first is in `order`, if one is given and the op can write it."""
        specs = tuple([value.spec for value in inputs])
        results = Problem(op, specs).outputs
        if order is not None and results[0] != results[0].in_order(order):
            op = op.writing_in(order) or op
            results = Problem(op, specs).outputs
        return cls(op, inputs, tuple(map(Value, results)), scope)

    @property
    def problem(self) -> Problem:
        return Problem(self.op, tuple([value.spec for value in self.inputs]))

    @property
    def is_view(self) -> bool:
        return self.op.may_be_view and self.op.is_view(*[value.spec for value in self.inputs])

    @property
    def needed_in_memory(self) -> list[Value]:
        """The inputs that fusion must store, and not compute inside this node's kernel."""
        if not self.op.may_need_memory:
            return []
        specs = [value.spec for value in self.inputs]
        return [value for position, value in enumerate(self.inputs) if self.op.needs_in_memory(position, *specs)]

    @property
    def scopes(self) -> tuple[Scope, ...]:
        """The scopes of all the calls that it stands for."""
        return self.merged or (self.scope,)

    def reading(self, renamed: Mapping[Value, Value]) -> Node:
        """Return the node with each input that is a key of `renamed` replaced by its value."""
        if renamed.keys().isdisjoint(self.inputs):
            return self
        op, inputs, outputs, scope, merged = self
        return Node(op, tuple(map(renamed.get, inputs, inputs)), outputs, scope, merged)


class NodeList(list[Node]):
    """New nodes that a pass writes, all in one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def add(self, op: Operation, *inputs: Value) -> Value:
        """Append a node, and return its first output."""
        self.append(Node.of(op, inputs, self.scope))
        return self[-1].outputs[0]


def needed_for(results: Iterable[Value], nodes: Sequence[Node]) -> tuple[list[Node], set[Value]]:
    """Return the nodes that some results depend on, in order, and the results with all that those nodes read."""
    needed, live = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1], needed


@dataclass(repr=False)
class Graph:
    """A pure function of its inputs and of the Variables as they were when it began. Nodes are in running order."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    constants: dict[Value, AnyTensor | Array] = field(default_factory=dict)
    reads: dict[AnyVariable, Value] = field(default_factory=dict)
    writes: dict[AnyVariable, Value] = field(default_factory=dict)
    status_word: AnyVariable | None = None  # See core/status.py.

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.writes.values()]

    def makers(self) -> dict[Value, Node]:
        """Return the node that makes each value."""
        return {value: node for node in self.nodes for value in node.outputs}

    def users(self) -> defaultdict[Value, list[int]]:
        """Return the positions of the nodes that read each value, in order and each once."""
        users = defaultdict[Value, list[int]](list)
        for position, node in enumerate(self.nodes):
            for value in node.inputs:
                if not (earlier := users[value]) or earlier[-1] != position:
                    earlier.append(position)
        return users

    def rewritten(self, rewrite: Callable[[Node], Sequence[Node] | None]) -> Graph:
        """Return the graph with each node replaced by those that `rewrite` returns for it, unless that is None."""
        nodes: list[Node] = []
        for node in self.nodes:
            nodes += (node,) if (new := rewrite(node)) is None else new
        return self.with_nodes(nodes, {})

    def with_nodes(self, nodes: Iterable[Node], renamed: Mapping[Value, Value]) -> Graph:
        """Return the graph with other nodes, in which the values of `renamed` stand for its keys among the results."""
        outputs = [renamed.get(value, value) for value in self.outputs]
        writes = {variable: renamed.get(value, value) for variable, value in self.writes.items()}
        return Graph(list(nodes), self.inputs, outputs, self.constants, self.reads, writes, self.status_word)

    def __repr__(self) -> str:
        """One node a line. Arguments are named x, Variables v, constants c, and what nodes make %."""
        sources = {"x": self.inputs, "v": self.reads.values(), "c": self.constants}
        names = {value: f"{kind}{n}" for kind, values in sources.items() for n, value in enumerate(values)}
        names |= {value: f"%{n}" for n, value in enumerate(y for node in self.nodes for y in node.outputs)}
        fates = {value: f" -> {names[self.reads[variable]]}" for variable, value in self.writes.items()}
        fates |= dict.fromkeys(self.outputs, " -> result")

        def described(value: Value) -> str:
            return f"{names[value]}: {value.spec} {value.spec.describe_layout()}"

        lines = []
        for node in self.nodes:
            outputs = ", ".join(described(value) + fates.get(value, "") for value in node.outputs)
            kind = "view " if node.is_view else ""
            lines.append(f"{outputs} = {kind}{node.op.name}({', '.join(map(described, node.inputs))})")
        return "\n".join(lines)
