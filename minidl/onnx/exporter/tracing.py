"""A model's forward as terms, traced at three batch sizes so that what depends on the batch can be told."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from minidl.compiler.passes.decompose import decompose
from minidl.compiler.passes.prune import prune
from minidl.core.device import device as find_device
from minidl.core.dispatch import untraced
from minidl.core.movement import Reshape, Stored
from minidl.core.settings import in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.dtypes import DType
from minidl.ir.graph import Node, Value
from minidl.ir.scope import Scope
from minidl.ir.spec import Shape, Spec
from minidl.layers import Layer
from minidl.layers.dry_run import attributes_restored
from minidl.ops.random import Uniform
from minidl.support import tree
from minidl.support.errors import DTypeError, TraceError

# Primes, and no usual size of an axis. Two fix a straight line, and the third tests it.
BATCHES = (13, 37, 263)

Kind = Literal["Input", "Variable", "Constant", "Op"]


@dataclass(eq=False, repr=False)
class Term:
    """A value, with its spec and op in each trace."""

    kind: Kind
    args: list["Term"]
    specs: list[Spec]
    ops: list[Any]  # For a Variable or a constant, what holds its values.
    scope: Scope = field(default_factory=Scope)
    siblings: list["Term"] = field(default_factory=list)  # All the outputs of its op.

    @property
    def op(self) -> Any:
        return self.ops[0] if self.ops else None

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
    """One trace, with the nodes decomposed that ONNX has no operator for."""

    def __init__(self, model: Layer, specs: Sequence[Spec], batch: int, has_operator: Callable[[Node], bool]) -> None:
        trace, device = Trace(), model._placement()[0]
        trace.unrolls = True
        self.inputs = [Value(spec._replace(shape=(batch, *spec.shape[1:]))) for spec in specs]
        with untraced(), in_scope(Scope()), attributes_restored(model):
            tracing.set(trace)
            result = model(*(Tensor._traced(trace, value, device) for value in self.inputs))
        tensors = [leaf for leaf in tree.leaves_of(result) if leaf is not None]
        if not tensors or not all(isinstance(leaf, Tensor) for leaf in tensors):
            raise DTypeError(f"an exported model returns tensors, but this one returned {result!r:.80}.")
        trace.graph.outputs = [trace.read(x) if isinstance(x, Variable) else trace.value_of(x) for x in tensors]
        graph = decompose(replace(trace.graph, writes={}), trace.device or find_device("cpu"), has_operator)
        # A runtime has its own random state.
        graph.nodes = [node._replace(inputs=()) if isinstance(node.op, Uniform) else node for node in graph.nodes]
        graph = prune(graph)
        self.nodes, self.outputs, self.far_bounds = graph.nodes, graph.outputs, trace.far_bounds
        self.held: dict[Value, Any] = {value: variable for variable, value in graph.reads.items()} | graph.constants


def _refuse_bounded_batch(small: _Recording, large: _Recording) -> None:
    """Raise if a slice has a fixed bound that no traced batch reaches, on an axis that grows with the batch."""
    if fixed := {bound for bound, _ in large.far_bounds - small.far_bounds} & {bound for bound, _ in small.far_bounds}:
        raise batch_dependent(f"a slice cuts the batch at {min(fixed)}")


@contextmanager
def _in_eval_mode(model: Layer) -> Iterator[None]:
    before = [(layer, layer._training, layer._first_call) for _, layer in model._named_layers()]
    try:
        model.eval()
        yield
    finally:
        model._switch_to(before[0][1])  # A layer's own `train` may have more to undo than its mode.
        for layer, training, first_call in before:
            layer._training, layer._first_call = training, first_call


def terms_of(
    model: Layer, specs: Sequence[Spec], has_operator: Callable[[Node], bool]
) -> tuple[list[Term], list[Term], list[Term]]:
    """Return the inputs, all other terms with operands first, and the outputs."""
    with _in_eval_mode(model):
        if not all(layer._built for _, layer in model._named_layers()):
            _Recording(model, specs, BATCHES[0], has_operator)
        recordings = [_Recording(model, specs, batch, has_operator) for batch in BATCHES]
    _refuse_bounded_batch(recordings[0], recordings[-1])
    known: dict[tuple[Value, ...], Term] = {}
    terms: list[Term] = []

    def term(values: tuple[Value, ...], kind: Kind, args: list[Term], ops: list[Any]) -> Term:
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
        if isinstance(ops[0], Reshape | Stored):  # A chain of them becomes one, or none.
            args = args[0].args if isinstance(args[0].op, Reshape | Stored) else args
            if [spec.shape for spec in args[0].specs] == [value.spec.shape for value in outputs[0]]:
                known[outputs[0]] = args[0]
                continue
        siblings = [term(values, "Op", args, ops) for values in outputs]
        for each in siblings:
            each.scope, each.siblings = nodes[0].scope, siblings
    results = list(map(found, zip(*(each.outputs for each in recordings), strict=True)))
    return inputs, terms[len(inputs) :], results
