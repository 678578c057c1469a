"""Masks: a condition gets a node of its own, so that it can be stored as bits in place of its operands."""

import functools
from collections.abc import Container, Sequence
from dataclasses import replace

from minidl.codegen.fused import Fused, is_staged, reduced_values
from minidl.codegen.index import counters_of
from minidl.codegen.nest import nest_of
from minidl.codegen.stages import staging_of
from minidl.compiler.passes.fusion.traffic import packs_as_bits
from minidl.compiler.passes.ordering import Pending
from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, DType
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.spec import Spec, broadcast


@functools.lru_cache(maxsize=1024)
def _separable(formula: Expr) -> list[Expr]:
    """Return the conditions that depend on only some of the operands, such as ReLU's gradient has."""
    operands = len(expr.compact(formula)[1])
    conditions = dict.fromkeys(part.args[0] for part in expr.walk([formula]) if part.op == "where")
    return [c for c in conditions if c.op not in ("arg", "cast") and 0 < len(expr.compact(c)[1]) < operands]


def _with_one_condition(formula: Expr) -> Expr:
    """Return a formula that chooses one value under either of two conditions, as ReLU6's gradient does, with one."""
    if formula.op != "where" or (inner := formula.args[2]).op != "where" or inner.args[1] is not formula.args[1]:
        return formula
    return _with_one_condition(expr.where(formula.args[0] | inner.args[0], *inner.args[1:]))


def separate_masks(graph: Graph) -> Graph:
    """Return the graph with the separable conditions of its formulas computed by nodes of their own."""
    return graph.rewritten(_with_separate_masks)


def _with_separate_masks(node: Node) -> list[Node] | None:
    if not isinstance(node.op, Elementwise) or node.outputs[0].size <= 1:
        return None
    whole, result = _with_one_condition(node.op.formula), node.outputs[0].spec
    conditions = [
        condition
        for condition in _separable(whole)
        if broadcast(*[node.inputs[n].spec.shape for n in expr.compact(condition)[1]]) == result.shape
    ]
    if not conditions:
        return None

    def computing(formula: Expr, dtype: DType, operands: Sequence[Value]) -> Node:
        """Return a node with a formula, and with only those operands that it uses."""
        compact, used = expr.compact(formula)
        return Node.of(Elementwise(compact, dtype), tuple([operands[n] for n in used]), node.scope, result.order)

    masks = [computing(condition, BOOL, node.inputs) for condition in conditions]
    operands = [*node.inputs, *[mask.outputs[0] for mask in masks]]
    rest = computing(_reading_masks(whole, len(node.inputs), *conditions), result.dtype, operands)
    return [*masks, node._replace(op=rest.op, inputs=rest.inputs)]


@functools.lru_cache(maxsize=1024)
def _reading_masks(formula: Expr, first: int, *conditions: Expr) -> Expr:
    """Return a formula that takes these conditions as its operands from the position `first` on."""
    return expr.substitute(formula, {each: expr.arg(n, BOOL) for n, each in enumerate(conditions, first)})


def pack_masks(pending: Sequence[Pending], exposed: Container[Value]) -> list[Pending]:
    """Return the nodes with the masks that fused kernels write stored as bits, except those that are `exposed`."""
    kernels = [each.node for each in pending if isinstance(each.node.op, Fused)]
    fixed_sizes = any(node.scope.fixed_sizes for node in kernels)
    masks = (value for node in kernels for value in _packable(node, fixed_sizes) if value not in exposed)
    bits = {value: Value(value.spec._replace(bits=True)) for value in masks}

    def packed(node: Node) -> Node:
        if not isinstance(node.op, Fused) or bits.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        numbers = frozenset(
            number for number, value in zip(node.op.outputs, node.outputs, strict=True) if value in bits
        )
        inputs, outputs = (tuple(bits.get(value, value) for value in values) for values in (node.inputs, node.outputs))
        return node._replace(op=replace(node.op, packed=numbers), inputs=inputs, outputs=outputs)

    return [each._replace(node=packed(each.node)) for each in pending]


def _packable(kernel: Node, fixed_sizes: bool) -> list[Value]:
    """Return the masks that a kernel writes at each point of its own loop."""
    assert isinstance(kernel.op, Fused)
    outputs = zip(kernel.op.outputs, kernel.outputs, strict=True)
    masks = {n: value for n, value in outputs if packs_as_bits(value.spec, fixed_sizes)}
    if not masks:
        return []
    if is_staged(kernel.problem) and (staging := staging_of(kernel.problem)):
        order = nest_of(kernel.problem).order
        in_step = [number for number in masks if staging.points[number] == counters_of(staging.shape)]
        return [masks[number] for number in in_step if masks[number].spec == Spec.dense(staging.shape, BOOL, order)]
    reduced = reduced_values(kernel.op, kernel.problem.inputs)
    return [value for number, value in masks.items() if number not in reduced]
