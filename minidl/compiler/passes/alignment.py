"""Padding the rows of large 16-bit products that are no multiple of 16 bytes, which a GPU's fastest kernels need.

A vocabulary of 50,257 would otherwise make a language model's head several times slower. The work that follows such a
product is done on the padded rows too, so a loss and its gradient need no pass over memory to add or remove padding.
"""

import math
from dataclasses import replace

from minidl.compiler.passes.prune import prune
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange
from minidl.core.movement import Reshape, Slice, Transpose, Unslice
from minidl.core.reductions import Reduce
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, HALVES, INT64, widened
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ir.scope import Scope
from minidl.ir.spec import Shape
from minidl.ops.products import Matmul, UsedLines
from minidl.support.sizes import round_up

PIECE, LINE = 8, 64  # The elements in 16 bytes, and in a line of the cache, to which rows that need it are padded.
# A product that is smaller or thinner than this spends its time on memory, and a padded copy would only add to that.
FEWEST_OPERATIONS, SHORTEST_SIDE = 2**32, 256
_NEUTRAL = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def _odd_sizes(node: Node) -> set[int]:
    """Return the lengths of the rows that keep a product from the fastest kernels, if padding them would pay."""
    if not isinstance(node.op, Matmul) or not node.scope.settings.allows_fusion:
        return set()
    a, b, y = specs = [value.spec for value in (*node.inputs, *node.outputs)]
    if a.dtype not in HALVES or len(y.shape) != 2 or min(*a.shape, *b.shape) < SHORTEST_SIDE:
        return set()
    rows = {spec.shape[spec.order[-1]] for spec in specs}
    return {size for size in rows if size % PIECE and node.problem.operations >= FEWEST_OPERATIONS}


class _Padding:
    """The pass over one graph. `wide` has the values that exist with longer rows, whose ends may hold anything."""

    def __init__(self, graph: Graph) -> None:
        self.makers, self.new = graph.makers(), NodeList(Scope())
        self.wide: dict[Value, Value] = {}
        self.renamed: dict[Value, Value] = {}
        self._filled: dict[tuple[Value, Shape, float], Value] = {}

    def filled(self, x: Value, shape: Shape, filling: float = 0.0) -> Value:
        """Return a value padded to a shape. Only one that is `wide` can have another filling than zeros."""
        if (x, shape, filling) not in self._filled:
            self._filled[x, shape, filling] = self._fill(x, shape, filling)
        return self._filled[x, shape, filling]

    def _fill(self, x: Value, shape: Shape, filling: float) -> Value:
        new, maker, dtype = self.new, self.makers.get(x), x.spec.dtype
        if x.spec.shape == shape:
            return self.renamed.get(x, x)
        if maker and isinstance(maker.op, Arange):  # Positions meet no product, so they need no zeros.
            return new.add(Arange(shape[0]))
        if maker and isinstance(maker.op, Reshape) and shape[:-1] == x.spec.shape[:-1]:
            (source,) = maker.inputs
            if source.spec.shape[-1:] == x.spec.shape[-1:]:  # The kernel that computes the source can fill it too.
                return new.add(Reshape(shape), self.filled(source, (*source.spec.shape[:-1], shape[-1]), filling))
        if x in self.wide and self.wide[x].spec.shape == shape:
            formula = expr.where(expr.arg(1, INT64) < x.spec.shape[-1], expr.arg(0, widened(dtype)), filling)
            return new.add(Elementwise(formula, dtype), self.wide[x], new.add(Arange(shape[-1])))
        if maker and maker.op == Transpose((1, 0)):  # A matrix and its transpose share one padded copy.
            return new.add(maker.op, self.filled(maker.inputs[0], shape[::-1]))
        return new.add(Unslice(tuple(map(range, x.spec.shape)), shape), self.renamed.get(x, x))

    def product(self, node: Node, sizes: set[int]) -> Value:
        shapes = (tuple(round_up(n, LINE) if n in sizes else n for n in x.spec.shape) for x in node.inputs)
        return self.new.add(node.op, *map(self.filled, node.inputs, shapes))

    def used_lines(self, node: Node) -> Value:
        """Add a `UsedLines` on the padded operands that its product will take."""
        assert isinstance(node.op, UsedLines)
        x_shape, g_shape = (self.wide.get(x, x).spec.shape for x in node.inputs)
        if node.op.axis == 1:
            columns = max(x_shape[1], g_shape[1])
            x_shape, g_shape = (x_shape[0], columns), (g_shape[0], columns)
        result = self.new.add(node.op, *map(self.filled, node.inputs, (x_shape, g_shape)))
        self._filled[node.outputs[0], x_shape, 0.0] = result
        return result

    def on_wide_rows(self, node: Node) -> Value | None:
        """Add a node that reads a wide value as one on the wide rows, if it can be, and return its result."""
        op, y, x = node.op, node.outputs[0].spec, next(x for x in node.inputs if x in self.wide)
        length, shape = x.spec.shape[-1], self.wide[x].spec.shape
        if isinstance(op, Reshape) and y.shape[-1:] == (length,):
            return self.new.add(replace(op, shape=(*y.shape[:-1], shape[-1])), self.wide[x])
        if isinstance(op, Reduce) and x.spec.dtype in FLOATS:
            return self.new.add(op, self.filled(x, shape, _NEUTRAL[op.kind]))
        if not isinstance(op, Elementwise) or y.shape != x.spec.shape or y.order[-1] != len(shape) - 1:
            return None

        def operand(x: Value) -> Value:
            has_rows = x.spec.shape[-1:] == (length,)
            return self.wide.get(x) or self.filled(x, (*x.spec.shape[:-1], shape[-1]) if has_rows else x.spec.shape)

        return self.new.add(op, *map(operand, node.inputs))

    def add(self, node: Node) -> None:
        self.new.scope, result, goes_on = node.scope, None, not isinstance(node.op, Reduce)
        if sizes := _odd_sizes(node):
            # A weight's gradient has a transposed first operand. The optimiser takes it, and its state is not padded.
            result, goes_on = self.product(node, sizes), node.inputs[0].spec.order == (0, 1)
        elif not self.wide.keys().isdisjoint(node.inputs):
            result = self.used_lines(node) if isinstance(node.op, UsedLines) else self.on_wide_rows(node)
        if result is None:
            self.new.append(node.reading(self.renamed))
            return
        (y,), shape = node.outputs, result.spec.shape
        is_padded = shape != y.spec.shape
        self.renamed[y] = self.new.add(Slice(tuple(map(range, y.spec.shape))), result) if is_padded else result
        if goes_on and is_padded and shape[:-1] == y.spec.shape[:-1]:
            self.wide[y] = result


def align_products(graph: Graph, device: Device) -> Graph:
    """Return the graph with the operands of a GPU's large products padded with zeros, and their results sliced."""
    if not device.asynchronous or not any(map(_odd_sizes, graph.nodes)):
        return graph
    padding = _Padding(graph)
    for node in graph.nodes:
        padding.add(node)
    return prune(graph.with_nodes(padding.new, padding.renamed))
