"""Taking a cross-entropy of all the logits, where a model gives it most of their rows, as in `logits[:, :-1]`.

The other rows get a label that is ignored. One kernel can then read the logits and write their whole gradient, which
would otherwise be computed apart from the loss, and padded with zeros.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from minidl.compiler.passes.thin_slices import THIN
from minidl.core.backprop import Backward
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Reshape, Slice, Transpose, Unslice
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, INT64, DType
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ir.operation import Operation
from minidl.ops.losses import CrossEntropy, WeightedCrossEntropy

_LOSSES = (CrossEntropy, WeightedCrossEntropy)


class _Way(NamedTuple):
    """How a value is made from the result of `source` by views and casts alone. Each list is in running order."""

    source: Node | None
    views: list[Node]
    casts: list[DType]

    @classmethod
    def to(cls, value: Value, makers: Mapping[Value, Node]) -> "_Way":
        views, casts = list[Node](), list[DType]()
        while (node := makers.get(value)) and len(node.inputs) == 1:
            x, y = node.inputs[0].spec, value.spec
            if isinstance(node.op, Elementwise) and node.op.formula is Elementwise.copying(x.dtype, y.dtype).formula:
                casts.append(y.dtype)
            elif type(node.op) not in (Reshape, Transpose):
                break
            elif node.op != Reshape(x.shape):
                views.append(node)
            value = node.inputs[0]
        return cls(node, views[::-1], casts[::-1])

    def inverses(self, classes: int) -> Iterator[Operation]:
        """Yield the views that undo its own, for a tensor with this many classes."""
        for op, (x,), *_ in reversed(self.views):
            if isinstance(op, Transpose):
                yield Transpose(tuple(map(op.axes.index, range(len(op.axes)))))
            else:
                yield Reshape((*x.spec.shape[:-1], classes))

    def class_axis(self) -> int | None:
        """Return the source's axis that becomes axis 1. It is None if a reshape changes it, or has it not last."""
        axis = 1
        for op, (x,), (y,), *_ in reversed(self.views):
            if isinstance(op, Transpose):
                axis = op.axes[axis]
            elif axis == len(y.spec.shape) - 1 and x.spec.shape[-1:] == y.spec.shape[-1:]:
                axis = len(x.spec.shape) - 1
            else:
                return None
        return axis

    def cast(self, value: Value, new: NodeList) -> Value:
        for dtype in self.casts:
            value = new.add(Elementwise.copying(value.spec.dtype, dtype), value)
        return value


class _SlicedLoss(NamedTuple):
    """A loss on some rows of `logits`, and the nodes from its backward to the gradient of all the rows."""

    logits: Value
    to_loss: _Way
    loss: Node
    backward: Node
    to_padding: _Way
    padding: Node

    @classmethod
    def ending_in(cls, padding: Node, makers: Mapping[Value, Node], losses: list[Node]) -> "_SlicedLoss | None":
        if not isinstance(padding.op, Unslice):
            return None
        backward = (to_padding := _Way.to(padding.inputs[0], makers)).source
        if backward is None or not isinstance(op := backward.op, Backward) or any(op.has_grad[1:] + op.needs_grad[1:]):
            return None
        loss = next((x for x in losses if x.op == op.forward and x.inputs == backward.inputs[: len(x.inputs)]), None)
        if loss is None or (cut := (to_loss := _Way.to(loss.inputs[0], makers)).source) is None:
            return None
        if cut.op != Slice(padding.op.ranges) or (whole := cut.inputs[0].spec).shape != padding.op.shape:
            return None
        takes_rows = to_loss.class_axis() == len(whole.shape) - 1 == whole.order[-1]
        if (
            not takes_rows
            or padding.op.ranges[-1] != range(whole.shape[-1])
            or THIN * cut.outputs[0].size <= whole.size
        ):
            return None
        is_undone = [node.op for node in to_padding.views] == list(to_loss.inverses(whole.shape[-1]))
        return cls(cut.inputs[0], to_loss, loss, backward, to_padding, padding) if is_undone else None

    @property
    def _rows(self) -> Unslice:
        """The padding, for a tensor with one value for each row."""
        assert isinstance(self.padding.op, Unslice)
        return Unslice((*self.padding.op.ranges[:-1], range(1)), (*self.padding.op.shape[:-1], 1))

    def _padded(self, value: Value, new: NodeList) -> Value:
        """Return a value of the labels' shape as a column, with zeros in the rows that were left out."""
        for op in (*self.to_loss.inverses(1), self._rows):
            value = new.add(op, value)
        return new.add(Reshape((value.size, 1)), value)

    def _unpadded(self, column: Value, new: NodeList) -> Value:
        value = new.add(Slice(self._rows.ranges), new.add(Reshape(self._rows.shape), column))
        for op, *_ in self.to_loss.views:
            value = new.add(Reshape((*op.shape[:-1], 1)) if isinstance(op, Reshape) else op, value)
        return value

    def rewritten(self) -> tuple[NodeList, NodeList]:
        """Return the nodes that give the loss, and those that give the gradient. Each list ends with that result."""
        op, (_, labels, *weights), scope = self.loss.op, self.loss.inputs, self.loss.scope
        assert isinstance(op, _LOSSES) and isinstance(self.backward.op, Backward)
        first, second = NodeList(scope), NodeList(self.backward.scope)
        is_kept = self._padded(first.add(Fill(labels.spec.shape, expr.const(True, BOOL), BOOL)), first)
        or_ignored = Elementwise(expr.where(expr.arg(0, BOOL), expr.arg(1, INT64), op.ignore_index), INT64)
        labels = first.add(or_ignored, is_kept, self._padded(labels, first))
        logits = first.add(Reshape((labels.size, self.logits.spec.shape[-1])), self.logits)
        inputs, op = (self.to_loss.cast(logits, first), labels, *weights), replace(op, masks=True)
        loss, seed = first.add(op, *inputs), self.backward.inputs[-1]
        saved = [(*inputs, *first[-1].outputs)[position] for position in self.backward.op.saved]
        if op.reduction == "none":
            self._unpadded(loss, first)
            seed = self._padded(seed, second)
        backward = replace(self.backward.op, forward=op, specs=tuple(x.spec for x in inputs))
        second.add(Reshape(self.logits.spec.shape), self.to_padding.cast(second.add(backward, *saved, seed), second))
        return first, second


def take_losses_of_all_rows(graph: Graph) -> Graph:
    """Return the graph with each cross-entropy of a wide slice, and its gradient, taken of the whole tensor."""
    if not (losses := [node for node in graph.nodes if isinstance(node.op, _LOSSES)]):
        return graph
    makers, added = graph.makers(), dict[Value, NodeList]()  # The new nodes, by the value that they stand for.
    for node in graph.nodes:
        if (found := _SlicedLoss.ending_in(node, makers, losses)) and found.loss.outputs[0] not in added:
            added[found.loss.outputs[0]], added[node.outputs[0]] = found.rewritten()
    nodes, renamed = [], dict[Value, Value]()
    for node in graph.nodes:  # The old nodes stay for whatever else reads them, and are otherwise pruned.
        nodes.append(node.reading(renamed))
        if new := added.get(node.outputs[0]):
            nodes += [each.reading(renamed) for each in new]
            renamed[node.outputs[0]] = new[-1].outputs[0]
    return graph.with_nodes(nodes, renamed) if added else graph
