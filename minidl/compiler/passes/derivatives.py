"""Saving an activation's derivative for backward, in place of its input.

GELU and its derivative share most of their work. After a product, the epilogue stores the activation and its input,
and the gradient does that work again. With the derivative stored instead, in the same memory, the gradient is one
multiplication. This is for the CPU, where such a function takes as long as a hundred terms of the product.
"""

from dataclasses import replace

from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, Value


def _parts_in(formula: Expr, operand: Expr) -> set[Expr]:
    """Return the largest parts of a formula that depend on one operand and on no other."""
    operands: dict[Expr, set[Expr]] = {}
    for node in expr.nodes_of(formula):
        operands[node] = {node} if node.op == "arg" else set().union(*map(operands.__getitem__, node.args))
    mixed = (node for node in operands if operands[node] > {operand})
    return {part for node in mixed for part in node.args if operands[part] == {operand}}


def _split(x: Value, activation: Node, gradient: Node) -> tuple[Node, Node] | None:
    """Return the node of the derivative at `x`, and the gradient's node that reads it, if that saves costly work."""
    if not isinstance(activation.op, Elementwise) or not isinstance(gradient.op, Elementwise):
        return None
    if activation.inputs != (x,) or gradient.inputs.count(x) > 1 or gradient.outputs[0].spec.shape != x.spec.shape:
        return None
    dtype, operand = x.spec.dtype, expr.arg(gradient.inputs.index(x), x.spec.dtype)
    parts = _parts_in(gradient.op.formula, operand)
    if len(parts) != 1 or (part := parts.pop()).dtype != dtype:
        return None
    formula, _ = expr.compact(part)
    shared = set(expr.nodes_of(formula)).intersection(expr.nodes_of(activation.op.formula))
    if not any(node.op in expr.TRANSCENDENTALS for node in shared):
        return None
    derivative = Node(Elementwise(formula, dtype), (x,), (Value(x.spec),), activation.scope)
    rest = replace(gradient.op, formula=expr.substitute(gradient.op.formula, {part: operand}))
    return derivative, gradient.reading({x: derivative.outputs[0]})._replace(op=rest)


def save_derivatives(graph: Graph, device: Device) -> Graph:
    """Return the graph with the derivative of each costly activation of a product computed beside that activation."""
    if not device.on_host:
        return graph
    users, nodes, results = graph.users(), [[node] for node in graph.nodes], set(graph.results)
    products: set[Value] = set()  # These are products, and what follows from one in a single chain, such as a bias.
    for node in graph.nodes:
        follows = any(x in products and len(users[x]) == 1 for x in node.inputs)
        if node.op.contraction or (follows and isinstance(node.op, Elementwise | Reshape)):
            products.add(x := node.outputs[0])
            if len(users[x]) == 2 and x not in results and x.spec.dtype in (FLOAT32, FLOAT64) and x.spec.is_dense:
                forward, backward = (nodes[position] for position in users[x])
                if found := _split(x, forward[-1], backward[-1]):
                    forward.insert(0, found[0])
                    backward[-1] = found[1]
    return replace(graph, nodes=[node for each in nodes for node in each])
