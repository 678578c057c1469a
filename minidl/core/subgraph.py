"""Subgraphs: the functions that a loop or a branch holds, and how they are recorded and run again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from minidl.core import conversion, shapes, status
from minidl.core.device import Device
from minidl.core.dispatch import apply, note_on_tapes, open_tapes, untaped
from minidl.core.fill import Fill
from minidl.core.movement import Reshape, StopGradient
from minidl.core.op import Call, Op
from minidl.core.settings import current_scope, in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOATS, Array
from minidl.ir.graph import Node, Value, needed_for
from minidl.ir.layout import Order, row_major
from minidl.ir.operation import Operation
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.context import holding
from minidl.support.errors import TraceError

Operand = Tensor | Array  # An array stays one until it is known which device the function uses.
Values = dict[Value, Tensor]


@dataclass(frozen=True)
class _WithRule(Operation):
    """From an op's inputs, and the outputs that other ops have computed for it, to those outputs with its gradient."""

    op: Op = field(compare=False)  # It changes no value.


class Subgraph:
    """A pure function of its inputs. It equals any other that computes the same by the same ops.

    Unlike a Graph, it keeps all that a tape would have noted: which nodes were out of its sight, and users' own rules.
    """

    def __init__(
        self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value], hidden: Collection[Node]
    ) -> None:
        self.inputs, self.outputs, self.hidden = tuple(inputs), tuple(outputs), hidden
        live, self.needed = needed_for(outputs, nodes)
        self.nodes = tuple(live)
        numbers = {x: n for n, x in enumerate((*inputs, *(y for node in self.nodes for y in node.outputs)))}
        calls = [(node.op, node.scope, node in hidden, *map(numbers.get, node.inputs)) for node in live]
        self._key = tuple(x.spec[:2] for x in inputs), tuple(calls), tuple(map(numbers.get, outputs))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Subgraph) and self._key == other._key)

    def giving(self, outputs: Sequence[Value], inputs: Sequence[Value] | None = None) -> Subgraph:
        """Return the part that computes these values, perhaps from other inputs."""
        return Subgraph(self.inputs if inputs is None else inputs, self.nodes, outputs, self.hidden)

    @property
    def runs_users_code(self) -> bool:
        ops = (node.op.op if isinstance(node.op, _WithRule) else node.op for node in self.nodes)
        return any(isinstance(op, Op) and op.runs_users_code for op in ops)

    def __call__(self, inputs: Sequence[Tensor], device: Device | None) -> list[Tensor]:
        """Apply its ops again, so that any open trace and tapes see them."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            self.replay(node, values, device)
        return [values[y] for y in self.outputs]

    def replay(self, node: Node, values: Values, device: Device | None) -> None:
        """Apply one node's op to the tensors of its inputs, and add those of its outputs to `values`."""
        op, inputs = node.op, [values[x] for x in node.inputs]
        with in_scope(scope_for(node)), untaped() if node in self.hidden else nullcontext():
            if isinstance(op, _WithRule):
                with untaped():
                    outputs = [apply(StopGradient(y.shape), y)[0] for y in inputs[-len(node.outputs) :]]
                note_on_tapes(op.op, inputs[: -len(outputs)], outputs)
            elif isinstance(op, Fill) and not op.shape and op.dtype == op.constant.dtype:
                outputs = [conversion.scalar(expr.constant_value(op.constant), op.dtype, device)]
            else:
                assert isinstance(op, Op)
                outputs = list(apply(op, *inputs, device=device))
        values.update(zip(node.outputs, outputs, strict=True))


def scope_for(node: Node) -> Scope:
    """Return the current scope, with the settings under which a subgraph's node was recorded."""
    return current_scope()._replace(settings=node.scope.settings, engine=node.scope.engine)


@dataclass(frozen=True)
class Control(Op):
    """An op that holds subgraphs. No solver lists it: a device lowers those, and launches them as the op says."""

    family = "fused"

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        raise NotImplementedError

    @property
    def runs_users_code(self) -> bool:
        return any(each.runs_users_code for each in self.subgraphs)

    @property
    def dense_operands(self) -> int:
        """How many of the first inputs must be row-major. The subgraphs read the others as they lie."""
        return 0

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        return row_major(len(inputs[position].shape)) if position < self.dense_operands else None

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return True

    def trimmed(self, used: Collection[int]) -> tuple[Control, list[int], list[int]]:
        """Return the op without the work for unused outputs, and the positions of the inputs and outputs that stay."""
        raise NotImplementedError

    def apply_to(self, operands: Iterable[Operand], device: Device | None) -> tuple[Tensor, ...]:
        """Apply the op. An empty operand would make `apply` give zeros, so a number that nothing reads stands in."""
        inputs = [conversion.placed(x if x.size else np.zeros((), BOOL), device, None) for x in operands]
        scope, inner = current_scope(), (node.scope for each in self.subgraphs for node in each.nodes)
        # A tape scales the loss if it has noted any op in fp16.
        half = next((each.settings for each in inner if each.settings.precision == "fp16"), scope.settings)
        with in_scope(scope._replace(settings=half)):
            return apply(self, *inputs, device=device)


def saved_inputs(call: Call, values: Sequence[Value], beside: Tensor, first: int = 0) -> Values:
    """Return the tensors that a `Control` op was given for some of a subgraph's inputs, from a position on."""
    return {x: call.saved[n] if x.spec.size else shapes.zeros(x.spec, beside) for n, x in enumerate(values, first)}


class SubgraphTrace(Trace):
    """Records functions for a `Control` op. Whatever they take from outside becomes an input of theirs.

    It is also the only open tape meanwhile, which is how it learns what a tape would see.
    """

    advice = "To see values there, call it under md.settings(compile=False)."

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.outer, self.outer_tapes = name, tracing.get(), open_tapes.get()
        self._noted: set[Value] = set()  # The first output of each node that a tape would see.
        if outer := self.outer:
            self.device, self.hook, self.as_float = outer.device, outer.hook, outer.as_float
            self.wanted, self.refusals = outer.wanted, outer.refusals

    def stand_in(self, like: Operand, shape: Sequence[int] | None = None) -> Tensor:
        """Return a tensor for a new input."""
        device = like._device if isinstance(like, Tensor) else None
        if device is not None:
            self.place(device)
        return Tensor._traced(self, Value(Spec(tuple(like.shape if shape is None else shape), like.dtype)), device)

    def value_of(self, tensor: Tensor) -> Value:
        if isinstance(tensor, Variable):
            return self.read(tensor)
        if tensor._trace is self and tensor._value is not None:
            return tensor._value
        if tensor._id not in self._captured:
            if tensor._device is not None:
                self.place(tensor._device)
            self._captured[tensor._id] = Value(tensor._spec)
            self.graph.constants[self._captured[tensor._id]] = tensor
        return self._captured[tensor._id]

    def read(self, variable: Variable) -> Value:
        """A Variable's value at this point. No gradient passes through an assignment."""
        value = super().read(variable)
        if variable not in self.graph.writes:
            return value
        return self.add(StopGradient(variable.shape), value)

    def takes_check(self, code: Tensor) -> bool:
        """The word here only names a further result, which is reported outside. So it does not fix the device."""
        word = status.word_in(self.graph, code.device)
        self.graph.reads.setdefault(word, Value(word._spec))
        with untaped():
            earlier = Tensor._traced(self, self.read(word), code._device)
            self.graph.writes[word] = self.value_of(status.first_failure(earlier, code))
        return True

    def add(self, op: Op, *inputs: Value) -> Value:
        """Add a node that no tape sees, and return its first output."""
        self.graph.nodes.append(Node.of(op, inputs, current_scope()))
        return self.graph.nodes[-1].outputs[0]

    def record(self, function: Callable[[], Sequence[Tensor]]) -> list[Value]:
        """Call a function of the stand-ins, and return the values of its results."""
        with holding(tracing, self), holding(open_tapes, (self,)):
            results = list(map(self.value_of, function()))
        if self.printed:
            raise TraceError(f"md.print cannot be used inside {self.name}. {self.advice}")
        if any(node.op.collective for node in self.graph.nodes):
            raise TraceError(f"{self.name} cannot hold a sum over ranks. Use a Python loop, or ops.where.")
        return results

    def subgraph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Subgraph:
        """Return what has been recorded, with each value computed once."""
        renamed: dict[Value, Value] = {}
        seen: dict[tuple[object, ...], tuple[Value, ...]] = {}
        nodes, hidden = list[Node](), set[Node]()
        for node in self.graph.nodes:
            op, is_noted = node.op, node.outputs[0] in self._noted
            node = node.reading(renamed)._replace(scope=Scope(node.scope.settings, engine=node.scope.engine))
            if is_noted and type(op) is Reshape and op.shape == node.inputs[0].spec.shape:
                earlier = node.inputs
            elif isinstance(op, Control | _WithRule):  # Two that are equal may have different gradients.
                earlier = node.outputs
            else:
                earlier = seen.setdefault((op, node.inputs, node.scope, is_noted), node.outputs)
            renamed.update(zip(node.outputs, earlier, strict=True))
            if earlier is node.outputs:
                nodes.append(node)
                hidden.update(() if is_noted else [node])
        return Subgraph(inputs, nodes, [renamed.get(y, y) for y in outputs], hidden)

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        nodes = self.graph.nodes
        if outputs[0]._trace is not self:  # It really ran, as a copy between devices does.
            for tape in self.outer_tapes:
                tape._note(op, inputs, outputs, scope)
            return
        if not (nodes and nodes[-1].op is op and nodes[-1].outputs[0] is outputs[0]._value):
            operands = tuple(map(self.value_of, (*inputs, *outputs)))
            nodes.append(Node(_WithRule(op), operands, tuple(Value(y._spec) for y in outputs), scope))
            for y, value in zip(outputs, nodes[-1].outputs, strict=True):
                y._value = value
        self._noted.add(nodes[-1].outputs[0])

    def _note_assignment(self, variable: Variable) -> None:
        """The tapes outside hear of it when the op's result is assigned."""

    def _follows(self, tensor: Tensor) -> bool:
        return (tensor._trace is self and tensor.dtype in FLOATS) or any(t._follows(tensor) for t in self.outer_tapes)

    def captures(self) -> dict[Value, Operand]:
        """Return what the functions have taken from outside, with the Variables as they were before."""
        found: dict[Value, Operand] = dict(self.graph.constants)
        for variable, value in self.graph.reads.items():
            if variable is self.graph.status_word:  # The checks inside start afresh.
                found[value] = conversion.scalar(0, value.spec.dtype, self.device)
            else:  # A statistic may change before backward, which must refuse only a weight that has.
                found[value] = variable if variable.trainable else shapes.snapshot(variable)
        return found

    def assign(self, variable: Variable, value: Tensor) -> None:
        """Repeat outside an assignment that the functions have made."""
        if variable is self.graph.status_word:
            status.report(value)
        else:
            variable.assign(value)
