"""Scan, the loop over a sequence. Its gradient is another Scan, which runs the other way."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from minidl.core import conversion, random, shapes
from minidl.core.backprop import input_gradients, pull_back
from minidl.core.device import Device
from minidl.core.dispatch import apply, note_on_tapes, open_tapes
from minidl.core.elementwise import Elementwise, compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import in_scope
from minidl.core.subgraph import Control, Operand, Subgraph, SubgraphTrace, Values, saved_inputs, scope_for
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, INT64, widened
from minidl.ir.graph import Node, Value
from minidl.ir.spec import Spec
from minidl.ops.dense import Linear
from minidl.ops.products import Matmul
from minidl.support.context import holding

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # From the carries and rows, to new ones and results.


@dataclass(frozen=True)
class Scan(Control):
    """From (*carries, *sequences, *constants) to the last carries, and the stacks of each step's results.

    The body takes the same, with one row of each sequence, and gives the new carries and the step's results.
    """

    body: Subgraph
    carries: int
    sequences: int
    length: int
    reverse: bool

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return (self.body,)

    @property
    def dense_operands(self) -> int:
        return self.carries + self.sequences

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        lengths = [() if n < self.carries else (self.length,) for n in range(len(self.body.outputs))]
        return tuple(Spec((*n, *y.spec.shape), y.spec.dtype) for n, y in zip(lengths, self.body.outputs, strict=True))

    def saves(self, *inputs: Spec) -> Sequence[int]:
        first_stack = len(inputs) + self.carries
        return (*range(self.carries, len(inputs)), *range(first_stack, len(inputs) + len(self.body.outputs)))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return _ReverseLoop(self, call, outputs).gradients()

    def trimmed(self, used: Collection[int]) -> tuple[Scan, list[int], list[int]]:
        body, kept = self.body, set(used)
        while True:  # A carry stays if anything that stays reads it.
            needed = body.giving([body.outputs[n] for n in kept]).needed
            if kept >= (read := {n for n in range(self.carries) if body.inputs[n] in needed}):
                break
            kept |= read
        outputs, carries = sorted(kept), sum(n < self.carries for n in kept)
        inputs = outputs[:carries] + [n for n in range(self.carries, len(body.inputs)) if body.inputs[n] in needed]
        body = body.giving([body.outputs[n] for n in outputs], [body.inputs[n] for n in inputs])
        sequences = sum(n < self.dense_operands for n in inputs) - carries
        return replace(self, body=body, carries=carries, sequences=sequences), inputs, outputs


def _is_costly(node: Node) -> bool:
    """Whether a node's outputs are kept for backward, which computes all the others again from those and the carry."""
    return isinstance(node.op, Control) or node.problem.operations > 0 or _has_derivative_in_result(node)


def _has_derivative_in_result(node: Node) -> bool:
    """Whether a node is one slow function of one operand, whose derivative follows from its result."""
    if not isinstance(node.op, Elementwise) or node.op.formula.op not in ("exp", "sigmoid", "tanh"):
        return False
    formula, dtypes = node.op.formula, [x.spec.dtype for x in (*node.inputs, *node.outputs)]
    return formula.args[0].op == "arg" and dtypes == [formula.dtype] * 2


def _without_invariants(body: Subgraph, outside: dict[Value, Operand], device: Device | None) -> Subgraph:
    """Compute once, and add to `outside`, all that is computed from it alone, such as a weight's cast.

    What comes from no input at all, such as a number, stays inside, where it takes no memory.
    """
    values: Values = {x: conversion.placed(outside[x], device, None) for x in outside if x in body.needed}
    from_nothing: dict[Value, Node] = {}
    nodes = []

    def compute_outside(node: Node) -> None:
        for x in node.inputs:
            if x not in values:
                compute_outside(from_nothing[x])
        body.replay(node, values, device)

    for node in body.nodes:
        is_invariant = all(x in outside or x in from_nothing for x in node.inputs)
        if is_invariant and any(x in outside for x in node.inputs):
            compute_outside(node)
            outside |= {y: values[y] for y in node.outputs}
        else:
            nodes.append(node)
            from_nothing |= dict.fromkeys(node.outputs if is_invariant else (), node)
    outside |= {x: values[x] for x in outside if x in values}
    return Subgraph([*dict.fromkeys([*body.inputs, *outside])], nodes, body.outputs, body.hidden)


def _as_result(x: Operand, device: Device | None) -> Tensor:
    """Return an operand that a loop passes on as it is. A Variable's later values must not show in it."""
    return shapes.snapshot(conversion.placed(x, device, None))


def scan_tensors(
    step: Step, carries: Sequence[Operand], sequences: Sequence[Operand], length: int, reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the last carries, and the stacks of the results of `step`, which is called once, on stand-ins.

    The Variables that it assigns to, and the number of the next random draw, are carried too.
    """
    trace = SubgraphTrace("md.scan")
    olds, rows = list(map(trace.stand_in, carries)), [trace.stand_in(x, x.shape[1:]) for x in sequences]
    results = trace.record(lambda: [y for part in step(olds, rows) for y in part])
    outside, written, device = trace.captures(), trace.graph.writes, trace.device
    news, ys = results[: len(carries)], results[len(carries) :]
    if not length:
        empty = [shapes.full((0, *y.spec.shape), 0, y.spec.dtype, device) for y in ys]
        return [_as_result(x, device) for x in carries], empty

    carried = dict(zip(map(trace.value_of, olds), carries, strict=True))
    for variable in written:
        carried[trace.graph.reads[variable]] = outside.pop(trace.graph.reads[variable])
        news.append(trace.read(variable))
    if trace.random_state is not None:
        seed, draw = map(trace.value_of, trace.random_state)
        outside[seed], carried[draw] = random.next_draw(device, length * trace.draws)
        news.append(trace.add(Elementwise(expr.arg(0, INT64) + trace.draws, INT64), draw))
    stacks = dict(zip(map(trace.value_of, rows), sequences, strict=True))
    body = trace.subgraph([*carried, *stacks, *outside], [*news, *ys])
    body = _without_invariants(body, outside, device)

    news, ys = list(body.outputs[: len(carried)]), list(body.outputs[len(carried) :])
    # A trace may yet be differentiated, and the compiler drops whatever is kept in vain.
    keeps = open_tapes.get() or tracing.get() is not None
    kept = [*carried, *(y for node in body.nodes if _is_costly(node) for y in node.outputs)] if keeps else []
    stacked = [y for y in dict.fromkeys([*ys, *kept]) if y not in stacks]
    needed = body.giving([*news, *stacked]).needed
    read, constants = [x for x in stacks if x in needed], [x for x in outside if x in needed]
    op = Scan(body.giving([*news, *stacked], [*carried, *read, *constants]), len(carried), len(read), length, reverse)
    operands = carried | stacks | outside
    outputs = op.apply_to([operands[x] for x in op.body.inputs], device) if op.body.outputs else ()
    for variable, value in zip(written, outputs[len(carries) :], strict=False):
        trace.assign(variable, value)
    stacks |= zip(stacked, outputs[len(carried) :], strict=True)
    return list(outputs[: len(carries)]), [_as_result(stacks[y], device) for y in ys]


@dataclass(frozen=True)
class _ByInputAlone(Op):
    """A product with weights, as a step's tape knows it. The weights' gradients are taken after the loop."""

    product: Op

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Return the input's gradient. A weight that is not finite counts as 0, as it must not meet a gradient of 0.

        That does not depend on the step, and so takes one pass before the loop.
        """
        weight = compute(lambda w: expr.where(expr.is_finite(w), w, 0), call.saved[1])
        needs_grad = (True, *[False] * (len(call.specs) - 1))
        return input_gradients(self.product, Call(call.specs, {0: call.saved[0], 1: weight}, needs_grad), outputs)


@dataclass(frozen=True)
class _ByOutput(Op):
    """An elementwise function whose result was kept, as a step's tape knows it. Its operand is then not needed."""

    formula: expr.Expr

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        rule = expr.substitute(expr.gradients(self.formula, 1)[0], {self.formula: expr.arg(0, self.formula.dtype)})
        return apply(Elementwise(rule, rule.dtype), call.saved[1], outputs[0])


class _ReverseLoop:
    """The gradients of one call of a Scan.

    A step of the reverse loop differentiates the body at that step's kept values. A constant's gradient is summed in a
    carry, unless the constant is the weight of a product: then it is one product over all the steps, after the loop.
    """

    def __init__(self, op: Scan, call: Call, arriving: Gradients) -> None:
        self.op, self.body = op, op.body
        body, carries, dense = op.body, op.carries, op.dense_operands
        self.beside = next(g for g in arriving if g is not None)
        self.wanted = {x for x, needed in zip(body.inputs, call.needs_grad, strict=True) if needed}
        self.constants = saved_inputs(call, body.inputs[dense:], self.beside, dense)
        first_stack = len(call.specs) + carries
        stacks = {y: call.saved[n] for n, y in enumerate(body.outputs[carries:], first_stack)}
        for n, x in enumerate(body.inputs[carries:dense], carries):
            empty = Spec((op.length, *x.spec.shape), x.spec.dtype)
            stacks[x] = call.saved[n] if x.spec.size else shapes.zeros(empty, self.beside)
        kept = [y for node in body.nodes if _is_costly(node) and stacks.keys() >= {*node.outputs} for y in node.outputs]
        self.stacks = {x: stacks[x] for x in (*body.inputs[:dense], *kept)}

        pairs = list(zip(body.outputs, arriving, strict=True))
        # Each carry of floats: its old value, its new one, and the gradient of the last.
        self.carried = [(x, *pairs[n]) for n, x in enumerate(body.inputs[:carries]) if x.spec.dtype in FLOATS]
        self.seeds = [(y, g) for y, g in pairs[carries:] if g is not None]
        self.products = [node for node in body.nodes if self._has_constant_weights(node)]
        self.deferred = [node for node in self.products if not self.wanted.isdisjoint(node.inputs[1:])]
        others = {*body.outputs, *(x for node in body.nodes if node not in self.products for x in node.inputs)}
        self.summed = [x for x in self.constants if x in self.wanted and x in others]
        self.rows = [x for x in body.inputs[carries:dense] if x in self.wanted]

    def _has_constant_weights(self, node: Node) -> bool:
        is_product = type(node.op) is Linear or (type(node.op) is Matmul and len(node.inputs[0].spec.shape) == 2)
        is_kept = node.outputs[0] in self.stacks and node not in self.body.hidden
        return is_product and is_kept and all(x in self.constants for x in node.inputs[1:])

    def gradients(self) -> Gradients:
        op, beside = self.op, self.beside
        carries = [shapes.zeros(x.spec, beside) if g is None else g for x, _, g in self.carried]
        carries += [shapes.full(x.spec.shape, 0, widened(x.spec.dtype), beside._device) for x in self.summed]
        sequences = [*self.stacks.values(), *(g for _, g in self.seeds)]
        last, stacks = scan_tensors(self._step, carries, sequences, op.length, not op.reverse)
        found = dict(zip([*(x for x, _, _ in self.carried), *self.summed], last, strict=True))
        found |= zip(self.rows, stacks, strict=False)
        factors = stacks[len(self.rows) :]
        for node, x, g in zip(self.deferred, factors[::2], factors[1::2], strict=True):
            for weight, gradient in self._weight_gradients(node, x, g).items():
                found[weight] = found[weight] + gradient if weight in found else gradient
        return [found[x].astype(x.spec.dtype) if x in found and x in self.wanted else None for x in self.body.inputs]

    def _step(self, carries: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        """Return the new carries, the rows' gradients, and each deferred product's input and output gradient."""
        sources, count = [*self.constants, *self.stacks], len(self.carried)
        products = [node.outputs[0] for node in self.deferred]
        wanted = {*(x for x, _, _ in self.carried), *self.summed, *self.rows, *products}
        values: Values = {}

        def forward(*tensors: Tensor) -> Tensors:
            values.update(zip(sources, tensors, strict=True))
            for node in self.body.nodes:
                self._replay(node, values)
            return [values[y] for y in (*(y for _, y, _ in self.carried), *(y for y, _ in self.seeds))]

        inputs = [*self.constants.values(), *rows[: len(self.stacks)]]
        arriving = [*carries[:count], *rows[len(self.stacks) :]]
        # A later step may drop any part of a carry, so every product is guarded.
        gradients = pull_back(forward, inputs, [x in wanted for x in sources], arriving, selected=True)
        found = {x: shapes.zeros(x.spec, rows[0]) if g is None else g for x, g in zip(sources, gradients, strict=True)}
        sums = [total + found[x] for x, total in zip(self.summed, carries[count:], strict=True)]
        factors = [each for node in self.deferred for each in (values[node.inputs[0]], found[node.outputs[0]])]
        return [*(found[x] for x, _, _ in self.carried), *sums], [*(found[x] for x in self.rows), *factors]

    def _replay(self, node: Node, values: Values) -> None:
        """Apply a node again or, if its outputs were kept, only tell the step's own tape where they came from."""
        if node.outputs[0] not in self.stacks:
            self.body.replay(node, values, self.beside._device)
        elif node not in self.body.hidden:
            assert isinstance(node.op, Op)
            op = _ByInputAlone(node.op) if node in self.products else node.op
            op = _ByOutput(op.formula) if isinstance(op, Elementwise) else op
            with in_scope(scope_for(node)), holding(open_tapes, open_tapes.get()[-1:]):
                note_on_tapes(op, [values[x] for x in node.inputs], [values[y] for y in node.outputs])

    def _weight_gradients(self, node: Node, x: Tensor, g: Tensor) -> Values:
        """Return the gradients of a product's weights, from its inputs and its output's gradients at all the steps."""
        assert isinstance(node.op, Op)
        x, g = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (x, g))
        weights = [self.constants[weight] for weight in node.inputs[1:]]
        needs_grad = (False, *(weight in self.wanted for weight in node.inputs[1:]))
        call = Call(tuple(each._spec for each in (x, *weights)), {0: x, 1: weights[0]}, needs_grad, selected=True)
        with in_scope(scope_for(node)):
            gradients = input_gradients(node.op, call, [g])[1:]
        return {weight: each for weight, each in zip(node.inputs[1:], gradients, strict=True) if each is not None}
