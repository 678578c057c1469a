"""Giving a condition a node of its own, so that it can be stored as a mask in place of what it is computed from."""

import functools
from dataclasses import replace

from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import BOOL
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, Value


@functools.lru_cache(maxsize=1024)
def _separable(formula: Expr) -> list[Expr]:
    """The conditions that depend on only some of the operands, such as ReLU's gradient has."""
    operands = len(expr.compact(formula)[1])
    conditions = dict.fromkeys(part.args[0] for part in expr.walk([formula]) if part.op == "where")
    return [c for c in conditions if c.op not in ("arg", "cast") and 0 < len(expr.compact(c)[1]) < operands]


def separate_masks(graph: Graph) -> Graph:
    nodes: list[Node] = []

    def on_used(formula: Expr, operands: list[Value]) -> tuple[Expr, tuple[Value, ...]]:
        compact, used = expr.compact(formula)
        return compact, tuple(operands[position] for position in used)

    for node in graph.nodes:
        if isinstance(node.op, Elementwise) and node.outputs[0].spec.size > 1:
            operands, masks = list(node.inputs), {}
            for condition in _separable(node.op.formula):
                formula, inputs = on_used(condition, operands)
                mask = Node.of(Elementwise(formula, BOOL), inputs, node.scope)
                if mask.outputs[0].spec.shape == node.outputs[0].spec.shape:
                    masks[condition] = expr.arg(len(operands), BOOL)
                    operands += mask.outputs
                    nodes.append(mask)
            if masks:
                formula, inputs = on_used(expr.substitute(node.op.formula, masks), operands)
                node = node._replace(op=Elementwise(formula, node.op.dtype), inputs=inputs)
        nodes.append(node)
    return replace(graph, nodes=nodes)
