"""Computing only the rows that count, where a model reads a thin slice of a tensor, such as a class token.

The ops before such a slice that treat each row alone are run on the slice instead. In backward the slice's gradient is
padded with zeros, and the padding is put off for as long as those would stay zeros.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from minidl.compiler.passes.decompose import decompose
from minidl.compiler.passes.prune import prune
from minidl.core.backprop import Backward
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Broadcast, Slice, Unslice
from minidl.core.op import Op
from minidl.core.reductions import Mean, Reduce
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.operation import Operation
from minidl.ir.spec import Shape, Spec

THIN = 4  # A slice is thin if it has at most one in this many rows.
SMALLEST_TENSOR = 2**14  # Elements. Slices of less are not worth the kernels of another shape.


class _Cut(NamedTuple):
    """Some rows of tensors that have `size` along an axis, which counts from the end as in broadcasting."""

    axis: int
    size: int
    rows: range

    @classmethod
    def of(cls, ranges: Sequence[range], whole: Spec) -> "_Cut | None":
        """Return the cut that a slice makes, if it is thin along one axis and whole along the others."""
        axes = zip(range(-len(ranges), 0), whole.shape, ranges, strict=True)
        cuts = [cls(axis, size, rows) for axis, size, rows in axes if rows != range(size)]
        is_thin = len(cuts) == 1 and 0 < THIN * len(cuts[0].rows) <= cuts[0].size
        return cuts[0] if is_thin else None

    def fits(self, shape: Shape) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] == self.size

    def ranges(self, shape: Shape) -> tuple[range, ...]:
        return tuple(self.rows if axis == self.axis else range(size) for axis, size in enumerate(shape, -len(shape)))

    def shape(self, whole: Shape) -> Shape:
        return tuple(map(len, self.ranges(whole)))


def _by_rows(op: Operation, specs: Sequence[Spec], cut: _Cut) -> list[bool] | None:
    """Return which inputs to cut, if each row of the outputs depends on the same row of those and on no other."""
    if isinstance(op, Elementwise | Broadcast):
        found = [cut.fits(x.shape) for x in specs]
    elif isinstance(op, Reduce | Mean):
        found = [cut.fits(specs[0].shape) and cut.axis + len(specs[0].shape) not in op.axes]
    elif isinstance(op, Op) and op.has_decomposition and not op.drops_values(False, *specs):
        mixed = [op.mixed_axes(position, *specs) for position in range(len(specs))]
        pairs = zip(specs, mixed, strict=True)
        found = [axes is not None and cut.axis not in axes and cut.fits(x.shape) for x, axes in pairs]
        # What the op says nothing of is a parameter, with a value for each place along axes that it mixes.
        return found if found[0] and (mixed[0] or None not in mixed) else None
    else:
        return None
    return found if any(found) else None


def _cut_op(op: Operation, cut: _Cut) -> Operation:
    return replace(op, shape=cut.shape(op.shape)) if isinstance(op, Broadcast) else op


@functools.lru_cache(maxsize=1024)
def _stays_zero(formula: Expr, zero_arguments: frozenset[int]) -> bool:
    """Return whether a formula is 0 if these arguments are, even if the others are NaN."""
    zeros, truths = set[Expr](), set[Expr]()
    for part in expr.walk([formula]):
        are_zero = [operand in zeros for operand in part.args]
        if part.op in ("arg", "const"):
            is_zero = part.value in zero_arguments if part.op == "arg" else expr.constant_value(part) == 0
        elif part.op == "where":
            is_zero = are_zero[1] and (are_zero[2] or part.args[0] in truths)
        else:
            is_zero = all(are_zero) and part.op in ("cast", "add", "subtract", "negative", "multiply")
        zeros.update([part] * is_zero)
        truths.update([part] * (part.op == "equal" and all(are_zero)))
    return formula in zeros


class _Rewriting:
    """The nodes of a new graph. `thin` has the rows that count of those values of the old one that were cut."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.renamed: dict[Value, Value] = {}
        self.thin: dict[tuple[Value, _Cut], Value] = {}

    def add(self, op: Operation, inputs: Sequence[Value], like: Node) -> tuple[Value, ...]:
        self.nodes.append(Node.of(op, tuple([self.renamed.get(x, x) for x in inputs]), like.scope))
        return self.nodes[-1].outputs

    def add_cut(self, op: Operation, node: Node, cuts: Sequence[bool], cut: _Cut) -> tuple[Value, ...]:
        """Add an op on a node's inputs, with only the rows that count of those that `cuts` marks."""
        for x, is_cut in zip(node.inputs, cuts, strict=True):
            if is_cut and (x, cut) not in self.thin:
                (self.thin[x, cut],) = self.add(Slice(cut.ranges(x.spec.shape)), [x], node)
        return self.add(op, [self.thin[x, cut] if c else x for x, c in zip(node.inputs, cuts, strict=True)], node)


class _OnRows(NamedTuple):
    """A node as an op on the rows that are not padding: which inputs are cut, and which outputs are to be padded."""

    op: Operation
    inputs: list[bool]
    outputs: list[bool]


def _without_padding(node: Node, is_padded: list[bool], cut: _Cut) -> _OnRows | None:
    op, specs = node.op, node.problem.inputs
    if isinstance(op, Backward):
        # A gradient of 0 stays 0, and with `selected` the rule keeps whatever is in its row out of the parameters'.
        inputs = _by_rows(op.forward, op.specs, cut)
        if inputs is None or not op.selected or not all(is_padded[len(op.saved) :]):
            return None
        pairs = zip(op.specs, inputs, strict=True)
        thin = replace(op, specs=tuple(Spec(cut.shape(x.shape), x.dtype) if is_cut else x for x, is_cut in pairs))
        saved = [position >= len(inputs) or inputs[position] for position in op.saved]
        outputs = [is_cut for is_cut, needed in zip(inputs, op.needs_grad, strict=True) if needed]
        return _OnRows(thin, saved + is_padded[len(op.saved) :], outputs)
    if isinstance(op, Reduce) and op.kind == "sum":
        return _OnRows(op, [True], [cut.fits(node.outputs[0].spec.shape)])
    zeros = frozenset(position for position, padded in enumerate(is_padded) if padded)
    if isinstance(op, Broadcast) or (isinstance(op, Elementwise) and _stays_zero(op.formula, zeros)):
        return _OnRows(_cut_op(op, cut), [cut.fits(x.shape) for x in specs], [True])
    return None


def _pad_late(graph: Graph) -> Graph:
    new, padded = _Rewriting(), dict[Value, _Cut]()
    for node in graph.nodes:
        is_reached = not padded.keys().isdisjoint(node.inputs)
        cut = next(padded[x] for x in node.inputs if x in padded) if is_reached else None
        if cut is None or (found := _without_padding(node, [padded.get(x) == cut for x in node.inputs], cut)) is None:
            new.nodes.append(node.reading(new.renamed))
            if isinstance(node.op, Unslice) and (cut := _Cut.of(node.op.ranges, node.outputs[0].spec)):
                padded[node.outputs[0]], new.thin[node.outputs[0], cut] = cut, new.nodes[-1].inputs[0]
            continue
        for y, thin, pads in zip(
            node.outputs, new.add_cut(found.op, node, found.inputs, cut), found.outputs, strict=True
        ):
            new.renamed[y] = thin
            if pads:
                padded[y], new.thin[y, cut] = cut, thin
                (new.renamed[y],) = new.add(Unslice(cut.ranges(y.spec.shape), y.spec.shape), [thin], node)
    return graph.with_nodes(new.nodes, new.renamed)


def _slice_early(graph: Graph) -> Graph:
    whole, wanted = set(graph.results), dict[Value, set[_Cut]]()  # The values of which all rows are read, and some.
    plans: dict[int, tuple[_Cut, list[bool]]] = {}
    variables = set(graph.reads.values())  # What is made of these alone is kept whole between calls.
    for position, node in reversed(list(enumerate(graph.nodes))):
        cut, inputs = None, None
        if isinstance(node.op, Slice):
            cut, inputs = _Cut.of(node.op.ranges, node.inputs[0].spec), [True]
        elif whole.isdisjoint(node.outputs) and not variables.issuperset(node.inputs):
            cuts = set[_Cut]().union(*(wanted.get(y, ()) for y in node.outputs))
            cut = cuts.pop() if len(cuts) == 1 else None
            inputs = _by_rows(node.op, node.problem.inputs, cut) if cut else None
        if not (cut and inputs):
            whole.update(node.inputs)
            continue
        plans[position] = cut, inputs
        for x, is_cut in zip(node.inputs, inputs, strict=False):
            if is_cut:
                wanted.setdefault(x, set()).add(cut)
            else:
                whole.add(x)
    new = _Rewriting()
    for position, node in enumerate(graph.nodes):
        if position not in plans:
            new.nodes.append(node.reading(new.renamed))
            continue
        cut, inputs = plans[position]
        if not isinstance(node.op, Slice):
            outputs = new.add_cut(_cut_op(node.op, cut), node, inputs, cut)
            new.thin |= {(y, cut): thin for y, thin in zip(node.outputs, outputs, strict=True)}
        elif (node.inputs[0], cut) in new.thin:
            new.renamed[node.outputs[0]] = new.thin[node.inputs[0], cut]
        else:
            new.nodes.append(node.reading(new.renamed))
    return graph.with_nodes(new.nodes, new.renamed)


def keep_rows_that_count(graph: Graph, device: Device) -> Graph:
    """Return the graph with the work on either side of each thin slice done on that slice alone."""
    slices = ((node.op.ranges, node.inputs[0].spec) for node in graph.nodes if isinstance(node.op, Slice))
    if not any(whole.size >= SMALLEST_TENSOR and _Cut.of(ranges, whole) for ranges, whole in slices):
        return graph
    # A draw depends on each element's place in the whole, so it is the draw that must be cut, and not the op's input.
    graph = decompose(graph, device, stays_whole=lambda node: node.op.family != "random")
    return _slice_early(prune(_pad_late(graph)))
