"""One backward pass for dense layers that read the same input, as the queries, keys and values of attention do.

Each would take two narrow products, which leave much of a GPU idle, and their input's gradient would be a sum of
several tensors. With their weights and their outputs' gradients side by side, two wide products do it all.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from minidl.compiler.passes.ordering import Pending, can_merge, in_running_order
from minidl.compiler.passes.prune import prune
from minidl.core.backprop import Backward
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Concatenate, Slice
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ir.spec import Spec
from minidl.ops.attention import Attention
from minidl.ops.dense import Linear

MOST_SIBLINGS = 4
FEWEST_ROWS = 1024  # With fewer, joining the weights after each update would take longer than is saved.


def _adds_or_casts(node: Node) -> bool:
    """Return whether a node gives the sum of its operands, in some float type."""
    if not isinstance(node.op, Elementwise) or node.op.dtype not in FLOATS:
        return False
    steps = [part.op for part in expr.walk([node.op.formula])]
    are_whole = all(x.spec.shape == node.outputs[0].spec.shape for x in node.inputs)
    return are_whole and set(steps) <= {"arg", "add", "cast"} and steps.count("add") == len(set(node.inputs)) - 1


class _Merging:
    """The pass over one graph. Nodes are known by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.makers, self.users, self.results = graph.nodes, graph.makers(), graph.users(), graph.results
        self.variables = set(graph.reads.values())
        self.merged: set[int] = set()
        self.added: list[Node] = []
        self.weight_views: dict[Value, Value] = {}  # Forward reads each weight where it lies among the joined ones.
        self.renamed: dict[Value, Value] = {}

    def _before_cast(self, value: Value) -> Value:
        maker = self.makers.get(value)
        return maker.inputs[0] if maker and len(maker.inputs) == 1 and _adds_or_casts(maker) else value

    def _sum_with(self, term: Value) -> Value:
        """Return the whole sum of which a value is a term and nothing else, or the value itself."""
        while len(self.users[term]) == 1 and term not in self.results:
            if not _adds_or_casts(user := self.nodes[self.users[term][0]]):
                break
            term = user.outputs[0]
        return term

    def _attention_behind(self, gradient: Value) -> Value | None:
        """Return the first result of the attention's backward from which a gradient comes, if no product is between."""
        while (maker := self.makers.get(gradient)) and maker.inputs and not maker.problem.operations:
            gradient = max(reversed(maker.inputs), key=lambda value: value.size)
        is_attention = maker and isinstance(maker.op, Backward) and isinstance(maker.op.forward, Attention)
        return maker.outputs[0] if maker and is_attention else None

    def family_of(self, node: Node) -> Hashable:
        """Return what a node has in common with its siblings, or None if it can have none.

        Its weight must be a cast of a Variable, so that a joined copy takes the place of one that is kept anyway.
        Joined layers drop a row of their input only if all of them do. So those that may drop any must feed one
        attention, which would take a NaN that one of them keeps to the others' gradients in any case.
        """
        op, settings = node.op, node.scope.settings
        if not isinstance(op, Backward) or not isinstance(op.forward, Linear) or not all(op.needs_grad[:2]):
            return None
        x, weight, dy = node.inputs
        outputs, features = weight.spec.shape
        is_narrow = outputs <= features and x.spec.size >= FEWEST_ROWS * features
        is_kept = weight not in self.variables and self._before_cast(weight) in self.variables
        if not (is_narrow and is_kept and settings.allows_fusion):
            return None
        attention = self._attention_behind(dy) if op.selected else None
        if op.selected and attention is None:
            return None
        dtypes = tuple(spec.dtype for spec in op.specs)
        return self._before_cast(x), self._sum_with(node.outputs[0]), op.needs_grad, dtypes, settings, attention

    def merge(self, positions: Sequence[int]) -> None:
        """Give the last sibling's input the whole gradient, and the others' zeros, which are then added to it."""
        siblings = [self.nodes[position] for position in positions]
        op, (x, *_), (dx, *_), scope, _ = siblings[-1]
        assert isinstance(op, Backward)
        new, weights = NodeList(scope), [node.inputs[1] for node in siblings]
        weight = new.add(Concatenate(0), *weights)
        dy = new.add(Concatenate(len(x.spec.shape) - 1), *(node.inputs[2] for node in siblings))
        biases = [Spec(weight.spec.shape[:1], bias.dtype) for bias in op.specs[2:]]
        self.renamed[dx] = new.add(replace(op, specs=(op.specs[0], weight.spec, *biases)), x, weight, dy)
        _, *wholes = new[-1].outputs
        edges = itertools.pairwise(itertools.accumulate((each.spec.shape[0] for each in weights), initial=0))
        for node, edge in zip(siblings, edges, strict=True):
            ranges = range(*edge), range(weight.spec.shape[1])
            self.weight_views[node.inputs[1]] = new.add(Slice(ranges), weight)
            for old, whole in zip(node.outputs[1:], wholes, strict=True):
                self.renamed[old] = new.add(Slice(ranges[: len(whole.spec.shape)]), whole)
            if node.outputs[0] is not dx:
                zeros = Fill(dx.spec.shape, expr.const(0, dx.spec.dtype), dx.spec.dtype)
                self.renamed[node.outputs[0]] = new.add(zeros)
        self.merged.update(positions)
        self.added += new


def merge_sibling_gradients(graph: Graph) -> Graph:
    """Return the graph with one backward pass for each few narrow dense layers that share their input."""
    dense = sum(isinstance(node.op, Backward) and isinstance(node.op.forward, Linear) for node in graph.nodes)
    if dense < 2:
        return graph
    merging, families = _Merging(graph := prune(graph)), defaultdict(list)
    for position, node in enumerate(graph.nodes):
        if family := merging.family_of(node):
            families[family].append(position)
    end = -1  # Families do not interleave, so that merging them makes no cycle.
    for positions in families.values():
        gradients = {value for position in positions for value in graph.nodes[position].outputs}
        is_due = 1 < len(positions) <= MOST_SIBLINGS and positions[0] > end
        if is_due and can_merge(graph.nodes, positions, withheld=gradients):
            merging.merge(positions)
            end = positions[-1]
    if not merging.merged:
        return graph
    for_old_nodes = merging.renamed | merging.weight_views
    pending = [Pending(node.reading(for_old_nodes), n) for n, node in enumerate(graph.nodes) if n not in merging.merged]
    pending += [Pending(node.reading(merging.renamed), position=-1) for node in merging.added]  # As early as they can.
    return graph.with_nodes(in_running_order(pending), merging.renamed)
