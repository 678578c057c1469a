"""A model's forward as terms, traced at three batch sizes so that what depends on the batch can be told."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.core.dispatch import open_tapes, untraced
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape, Stored
from minidl.core.op import Op
from minidl.core.settings import in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir import expr
from minidl.ir.dtypes import DType
from minidl.ir.graph import Node, Value
from minidl.ir.scope import Scope
from minidl.ir.spec import Shape, Spec
from minidl.layers import Layer
from minidl.ops.activations import WithSlope
from minidl.ops.random import Uniform
from minidl.ops.recurrent import Recur
from minidl.support import tree
from minidl.support.errors import DTypeError, TraceError

# Primes, and no usual size of an axis. Two fix a straight line, and the third tests it.
BATCHES = (13, 37, 263)


@dataclass(eq=False, repr=False)
class Term:
    """A value, with its spec and op in each trace. `kind` names the op or is "Input", "Variable" or "Constant"."""

    kind: str
    args: list["Term"]
    specs: list[Spec]
    ops: list[Any]  # or, for a Variable or a constant, what holds its values
    scope: Scope = field(default_factory=Scope)
    siblings: list["Term"] = field(default_factory=list)  # all the outputs of its op

    @property
    def op(self) -> Any:
        return self.ops[0]

    @property
    def shape(self) -> Shape:
        return self.specs[0].shape

    @property
    def dtype(self) -> DType:
        return self.specs[0].dtype


def batch_dependent(what: str) -> TraceError:
    return TraceError(
        f"{what}, so the model cannot be exported for any batch. Use ops on the whole batch, whose sizes are fixed or "
        "grow in step with it."
    )


class _Recording:
    """One trace. As a tape it hears of the composite ops that ONNX has whole, which replace their parts."""

    def __init__(self, model: Layer, specs: Sequence[Spec], batch: int) -> None:
        self.trace = Trace()
        self.inputs = [Value(spec._replace(shape=(batch, *spec.shape[1:]))) for spec in specs]
        with untraced(), in_scope(Scope()):
            tracing.set(self.trace)
            open_tapes.set((self,))
            device = model._placement()[0]
            result = model(*(Tensor._traced(self.trace, value, device) for value in self.inputs))
        tensors = [leaf for leaf in tree.leaves_of(result) if leaf is not None]
        if not tensors or not all(isinstance(leaf, Tensor) for leaf in tensors):
            raise DTypeError(f"an exported model returns tensors, but this one returned {result!r:.80}.")
        self.outputs = list(map(self._value_of, tensors))
        needed, self.nodes = set(self.outputs), []
        for node in reversed(self.trace.graph.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.difference_update(node.outputs)
                self.nodes.append(node._replace(inputs=()) if isinstance(node.op, Uniform) else node)
                needed.update(self.nodes[-1].inputs)
        self.nodes.reverse()
        graph = self.trace.graph
        self.held: dict[Value, Any] = {value: variable for variable, value in graph.reads.items()} | graph.constants

    def _value_of(self, x: Tensor) -> Value:
        return self.trace.read(x) if isinstance(x, Variable) else self.trace.value_of(x)

    def _note_assignment(self, variable: Variable) -> None:
        """An export has no step to undo."""

    def _follows(self, tensor: Tensor) -> bool:
        return False

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        if isinstance(op, Recur | WithSlope):
            kept = outputs[: 1 + op.cell.states] if isinstance(op, Recur) else outputs
            values = (tuple(map(self._value_of, each)) for each in (inputs, kept))
            self.trace.graph.nodes.append(Node(op, next(values), next(values), scope))


@contextmanager
def _in_eval_mode(model: Layer) -> Iterator[None]:
    before = [(layer, layer._training, layer._first_call) for _, layer in model._named_layers()]
    try:
        model.eval()
        yield
    finally:
        for layer, training, first_call in before:
            layer._training, layer._first_call = training, first_call


def _kind(op: Op) -> str:
    if isinstance(op, Elementwise) and len(list(expr.walk([op.formula]))) <= 16:  # as text, a long one could be vast
        return repr(op.formula)
    return "Reshape" if isinstance(op, Reshape | Stored) else type(op).__name__


def terms_of(model: Layer, specs: Sequence[Spec]) -> tuple[list[Term], list[Term], list[Term]]:
    """The inputs, all other terms with operands first, and the outputs."""
    with _in_eval_mode(model):
        if not all(layer._built for _, layer in model._named_layers()):
            _Recording(model, specs, BATCHES[0])
        recordings = [_Recording(model, specs, batch) for batch in BATCHES]
    known: dict[tuple[Value, ...], Term] = {}
    terms: list[Term] = []

    def term(values: tuple[Value, ...], kind: str, args: list[Term], ops: list[Any]) -> Term:
        known[values] = Term(kind, args, [value.spec for value in values], ops)
        terms.append(known[values])
        return terms[-1]

    def found(values: tuple[Value, ...]) -> Term:
        if values in known:
            return known[values]
        held = [recording.held.get(value) for recording, value in zip(recordings, values, strict=True)]
        if isinstance(held[0], Variable) and held[0] is held[1] is held[2]:
            return term(values, "Variable", [], held)
        if any(each is None for each in held):
            raise batch_dependent("the ops are connected differently at different batch sizes")
        return term(values, "Constant", [], list(map(np.asarray, held)))

    inputs = [term(values, "Input", [], []) for values in zip(*(each.inputs for each in recordings), strict=True)]
    if len({(len(each.outputs), *((type(n.op), len(n.inputs)) for n in each.nodes)) for each in recordings}) > 1:
        raise batch_dependent("forward runs different ops at different batch sizes")
    for nodes in zip(*(each.nodes for each in recordings), strict=True):
        args = list(map(found, zip(*(node.inputs for node in nodes), strict=True)))
        outputs, ops = list(zip(*(node.outputs for node in nodes), strict=True)), [node.op for node in nodes]
        if isinstance(ops[0], Reshape | Stored):  # a chain of them is one or none
            args = args[0].args if args[0].kind == "Reshape" else args
            if [spec.shape for spec in args[0].specs] == [value.spec.shape for value in outputs[0]]:
                known[outputs[0]] = args[0]
                continue
        siblings = [term(values, _kind(ops[0]), args, ops) for values in outputs]
        for each in siblings:
            each.scope, each.siblings = nodes[0].scope, siblings
    results = list(map(found, zip(*(each.outputs for each in recordings), strict=True)))
    return inputs, terms[len(inputs) :], results
