"""Joining the gradients of many slices of one tensor.

A loop that reads `x[t]` at each step gives `x` the sum of one padded tensor for each step, so its work and its code
grow with the square of the number of steps. Pieces that do not overlap are concatenated instead.
"""

import functools
import heapq
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Unslice, joined
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, DType, widened
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ir.spec import Spec

FEWEST_PIECES = 5  # Fewer are summed in one kernel as they are, unless they fill the tensor.

_Piece = tuple[range, Value]  # A slice's gradient, and where it lies along one axis.


def join_unslices(graph: Graph) -> Graph:
    """Return the graph with each sum of many padded slices replaced by a sum of few concatenations."""
    if not any(isinstance(node.op, Unslice) for node in graph.nodes):
        return graph
    makers = {node.outputs[0]: node for node in graph.nodes if isinstance(node.op, Unslice) or _is_sum(node)}
    uses = Counter([*graph.results, *(value for node in graph.nodes for value in node.inputs)])
    sums = {value: node for value, node in makers.items() if not isinstance(node.op, Unslice)}
    # A partial sum is an addition that only another sum reads.
    partial = {x for node in sums.values() for x in node.inputs if x in sums and uses[x] == 1 and sums[x].inputs[1:]}

    def rewritten(node: Node) -> list[Node] | None:
        if node.outputs[0] not in sums or node.outputs[0] in partial:
            return None
        terms, pending = [], list(node.inputs)
        while pending:
            if (value := pending.pop()) in partial:
                pending += sums[value].inputs
            else:
                terms.append(value)
        return _Sum(node, makers).of(terms) if len(terms) > 1 else None

    return graph.rewritten(rewritten)


def _is_sum(node: Node) -> bool:
    """Return whether a node adds two floats of its own shape, or converts one, as ends a sum that was kept wide."""
    if not isinstance(node.op, Elementwise) or len(node.inputs) > 2:
        return False
    (shape, dtype), specs = node.outputs[0].spec[:2], node.problem.inputs
    alike = dtype in FLOATS and all(x.shape == shape and widened(x.dtype) == widened(dtype) for x in specs)
    return alike and bool(specs) and node.op.formula is _total_of(specs)


def _total_of(terms: Sequence[Spec]) -> expr.Expr:
    return functools.reduce(operator.add, [expr.arg(position, x.dtype) for position, x in enumerate(terms)])


class _Sum:
    """The nodes that take the place of the last addition of a sum."""

    def __init__(self, last: Node, makers: dict[Value, Node]) -> None:
        self.last, self.makers, self.spec = last, makers, last.outputs[0].spec
        self.nodes = NodeList(last.scope)

    def of(self, terms: list[Value]) -> list[Node]:
        """Return the nodes that give the sum of these terms."""
        for axis in range(len(self.spec.shape)):
            terms = self._joined_along(axis, terms)
        if not self.nodes:
            return [self.last]
        total = terms[0]
        for left, term in enumerate(terms[1:], 2 - len(terms)):
            dtype = widened(self.spec.dtype) if left else self.spec.dtype
            total = self.nodes.add(Elementwise(_total_of([total.spec, term.spec]), dtype), total, term)
        if total.spec.dtype != self.spec.dtype:
            total = self.nodes.add(Elementwise.copying(total.spec.dtype, self.spec.dtype), total)
        assert self.nodes[-1].outputs == (total,)
        return [*self.nodes[:-1], self.nodes[-1]._replace(outputs=self.last.outputs)]

    def _joined_along(self, axis: int, terms: list[Value]) -> list[Value]:
        """Return terms with the same sum, in which padded slices that differ only along one axis are joined."""
        alike: dict[tuple[tuple[range, ...], DType], list[tuple[range, Value]]] = defaultdict(list)
        found = []
        for term in terms:
            op = self.makers[term].op if term in self.makers else None
            if isinstance(op, Unslice) and op.ranges[axis].step == 1 and op.ranges[axis]:
                alike[op.ranges[:axis] + op.ranges[axis + 1 :], term.spec.dtype].append((op.ranges[axis], term))
            else:
                found.append(term)
        for (others, _), placed in alike.items():
            for layer in _without_overlaps(placed):
                has_no_gaps = len(layer) > 1 and sum(len(at) for at, _ in layer) == self.spec.shape[axis]
                if len(layer) < FEWEST_PIECES and not has_no_gaps:
                    found += [term for _, term in layer]
                    continue
                whole = self._concatenated(axis, [(at, self.makers[term].inputs[0]) for at, term in layer])
                ranges = (*others[:axis], range(layer[0][0].start, layer[-1][0].stop), *others[axis:])
                fills = ranges == tuple(map(range, self.spec.shape))
                found.append(whole if fills else self.nodes.add(Unslice(ranges, self.spec.shape), whole))
        return found

    def _concatenated(self, axis: int, pieces: Sequence[_Piece]) -> Value:
        """Return the pieces side by side, with zeros in the gaps."""
        parts, end, dtype = [], pieces[0][0].start, pieces[0][1].spec.dtype
        for at, piece in pieces:
            if at.start > end:
                gap = (*piece.spec.shape[:axis], at.start - end, *piece.spec.shape[axis + 1 :])
                parts.append(self.nodes.add(Fill(gap, expr.const(0, dtype), dtype)))
            parts.append(piece)
            end = at.stop
        return joined(parts, axis, self.nodes.add)


def _without_overlaps(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Return the pieces dealt into as few layers as can be, each in order along the axis with no two overlapping."""
    layers: list[list[_Piece]] = []
    ends: list[tuple[int, int]] = []  # A heap of where each layer ends, with its number.
    for at, piece in sorted(pieces, key=lambda each: each[0].start):
        number = heapq.heappop(ends)[1] if ends and ends[0][0] <= at.start else len(layers)
        if number == len(layers):
            layers.append([])
        layers[number].append((at, piece))
        heapq.heappush(ends, (at.stop, number))
    return layers
