"""Concatenations that copy nothing, as each part is written where it belongs, and that share what they have in common.

A network that keeps appending to a list of features concatenates ever longer prefixes of that list. All of those become
views of one buffer, and their statistics are put together from those of the parts, which are taken once.
"""

from collections.abc import Iterator
from dataclasses import replace

from minidl.codegen.fused import REDUCTIONS, Joined
from minidl.codegen.nest import ELEMENT_OPS
from minidl.compiler.passes.fusion.traffic import LAUNCH_BYTES
from minidl.compiler.passes.prune import prune
from minidl.core.device import Device, offered_choice
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Concatenate, Reshape, Stored, Transpose
from minidl.core.reductions import Moments
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.layout import Strides, reshaped_strides
from minidl.ir.spec import ALIGNMENT, Spec


def _parts(graph: Graph) -> dict[Value, tuple[Value, ...]]:
    """Return the parts of each concatenation. If it begins with all those of an earlier one, that stands for them."""
    leaves: dict[Value, tuple[int, tuple[Value, ...]]] = {}  # A concatenation's axis, and its parts as they were given.
    groups: dict[Value, tuple[int, tuple[Value, ...]]] = {}  # The same for the groups that a long one is made in.
    users = graph.users()
    for node in graph.nodes:
        if isinstance(node.op, Stored) and (group := node.inputs[0]) in leaves:
            groups[node.outputs[0]] = leaves[group] if len(users[group]) > 1 else leaves.pop(group)
        elif isinstance(node.op, Concatenate) and node.scope.settings.allows_fusion and node.outputs[0].spec.size:
            axis = node.op.axis
            ungrouped = (groups[x][1] if x in groups and groups[x][0] == axis else (x,) for x in node.inputs)
            leaves[node.outputs[0]] = axis, tuple(x for each in ungrouped for x in each)
    parts, latest = {}, dict[tuple[int, Value], Value]()
    for value, (axis, own) in leaves.items():
        earlier = latest.get((axis, own[0]))
        prefix = leaves[earlier][1] if earlier else ()
        continues = earlier is not None and len(prefix) < len(own) and own[: len(prefix)] == prefix
        parts[value] = (earlier, *own[len(prefix) :]) if earlier and continues else own
        latest[axis, own[0]] = value
    return parts


def share_statistics(graph: Graph) -> Graph:
    """Return the graph with the moments of each concatenation made of its parts', if some of those are known."""
    parts, makers, nodes = _parts(graph), graph.makers(), list[Node]()
    known: dict[tuple[Moments, Value], tuple[Value, ...]] = {}

    def moments_of(part: Value, op: Moments, like: Node) -> tuple[Value, ...]:
        if (op, part) not in known:
            nodes.append(Node.of(op, (part,), like.scope))
            known[op, part] = nodes[-1].outputs
        return known[op, part]

    for node in graph.nodes:
        op, replacements = node.op, [node]
        if isinstance(op, Moments):
            (x,) = node.inputs
            if any((op, part) in known for part in parts.get(x, ())):
                join = makers[x].op
                if isinstance(join, Concatenate) and join.axis not in op.axes:
                    pieces = zip(*[moments_of(part, op, node) for part in parts[x]], strict=True)
                    joins = [Node.of(join, each, node.scope) for each in pieces]
                    if joins[0].outputs[0].spec == node.outputs[0].spec:
                        replacements = [n._replace(outputs=(y,)) for n, y in zip(joins, node.outputs, strict=True)]
            known.setdefault((op, x), node.outputs)
        nodes += replacements
    return replace(graph, nodes=nodes)


def _is_fusable(node: Node) -> bool:
    return isinstance(node.op, (*ELEMENT_OPS, *REDUCTIONS)) and node.scope.settings.allows_fusion


def _is_copy(node: Node) -> bool:
    dtype = node.outputs[0].spec.dtype
    is_identity = isinstance(node.op, Elementwise) and node.op == Elementwise.copying(dtype, dtype, node.op.order)
    return is_identity and node.inputs[0].spec.dtype == dtype


def _copy(source: Value, target: Value, like: Node) -> Node:
    """Return the node that copies a value into one that may have gaps."""
    spec = target.spec
    op = Elementwise.copying(spec.dtype, spec.dtype, spec.order)
    return Node(op if spec.is_dense else replace(op, output_strides=(spec.strides,)), (source,), (target,), like.scope)


def _strides_before(view: Node, strides: Strides) -> Strides | None:
    """Return the strides that the operand of a transpose or a reshape needs for the view to have these."""
    if isinstance(view.op, Transpose):
        return tuple(strides[view.op.axes.index(axis)] for axis in range(len(strides)))
    return reshaped_strides(view.outputs[0].spec.shape, strides, view.inputs[0].spec.shape)


class _Placing:
    """The pass over one graph. `replacements` has what stands in the place of a node, by that node's first output."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.graph, self.device, self.parts = graph, device, _parts(graph)
        self.makers, self.users, self.results = graph.makers(), graph.users(), set(graph.results)
        self.replacements: dict[Value, list[Node]] = {}
        self.placed: set[Value] = set()  # These have their place in a concatenation, so no other can give them one.

    def _readers(self, value: Value) -> list[Node]:
        return [self.graph.nodes[position] for position in self.users[value]]

    def _must_be_stored(self, value: Value) -> bool:
        """Whether something that fusion cannot hold reads a value, or a view of it."""
        pending = [value]
        while pending:
            readers = self._readers(value := pending.pop())
            if value in self.results or not all(map(_is_fusable, readers)):
                return True
            pending += [node.outputs[0] for node in readers if node.is_view]
        return False

    def _is_computed_with(self, value: Value) -> bool:
        return any(not (node.is_view or isinstance(node.op, Concatenate)) for node in self._readers(value))

    def _has_like_parts(self, value: Value) -> bool:
        parts = self.parts[value]
        is_computed = all(part in self.makers and isinstance(self.makers[part].op, Elementwise) for part in parts)
        return is_computed and len({part.spec.shape for part in parts}) == 1

    def _axis(self, value: Value) -> int:
        op = self.makers[value].op
        assert isinstance(op, Concatenate)
        return op.axis

    def _starts(self, value: Value, strides: Strides) -> Iterator[tuple[Value, int]]:
        """Yield each part of a concatenation, with how many bytes into it that starts."""
        axis, start = self._axis(value), 0
        for part in self.parts[value]:
            yield part, start * strides[axis] * value.spec.dtype.itemsize
            start += part.spec.shape[axis]

    def _nested(self, top: Value, strides: Strides) -> list[Value] | None:
        """Return a concatenation and those inside it, or None if a part would start where no buffer can."""
        found, seen = [top], {top}
        for value in found:
            for part, start in self._starts(value, strides):
                if start % ALIGNMENT:
                    return None
                if part in self.parts and part not in self.placed and part not in seen:
                    found.append(part)
                    seen.add(part)
        return found

    def place(self, top: Value, in_a_loop: bool) -> None:
        """Build a concatenation in place, if it grows by steps, or else if it is large and would be stored anyway."""
        readers, whole = self._readers(top), top
        if len(readers) == 1 and _is_copy(readers[0]) and top not in self.results:
            whole = readers[0].outputs[0]  # The concatenation is wanted in another order.
        if whole in self.placed or (nested := self._nested(top, whole.spec.strides)) is None:
            return
        is_large = whole.spec.nbytes >= LAUNCH_BYTES * len(self.parts[top])
        grows = sum(map(self._is_computed_with, nested[1:])) > 1
        if not (grows or ((is_large or (in_a_loop and self._has_like_parts(top))) and self._must_be_stored(whole))):
            return
        strides = whole.spec.strides
        homes = {value: Value(Spec.strided(value.spec.shape, value.spec.dtype, strides)) for value in nested[1:]}
        homes[top], unplaced = whole, set(nested[1:])
        self.placed.update(nested, [whole])
        for value in nested:
            node, nodes, inputs = self.makers[value], list[Node](), []
            for part in self.parts[value]:
                inputs.append(homes[part] if part in unplaced else self._written(part, strides, node, nodes))
                unplaced.discard(part)
            joined = Joined(homes[value].spec, tuple(start for _, start in self._starts(value, strides)))
            nodes.append(Node(joined, tuple(inputs), (homes[value],), node.scope))
            # Fusion reads a prefix where it lies, and stores this copy only for a reader that needs it without gaps.
            self.replacements[value] = nodes if value is top else [*nodes, _copy(homes[value], value, node)]
        if whole is not top:
            self.replacements[whole] = []

    def _written(self, part: Value, strides: Strides, like: Node, nodes: list[Node]) -> Value:
        """Return a value with the part's elements at these strides. Any copy that it takes is added to `nodes`."""
        if direct := self._written_directly(part, strides):
            return direct
        nodes.append(_copy(part, Value(Spec.strided(part.spec.shape, part.spec.dtype, strides)), like))
        return nodes[-1].outputs[0]

    def _written_directly(self, value: Value, strides: Strides | None) -> Value | None:
        """Have the node that computes a part write it at these strides, if it can. Return what it then writes."""
        while strides is not None and (node := self.makers.get(value)) and node.is_view:
            if not isinstance(node.op, Transpose | Reshape):
                return None
            value, strides = node.inputs[0], _strides_before(node, strides)
        if strides is None or node is None or value in self.placed or value in self.results or value in self.parts:
            return None
        spec = Spec.strided(value.spec.shape, value.spec.dtype, strides)
        if spec == value.spec:
            self.placed.add(value)
            return value
        is_aligned = all(strides[axis] * spec.dtype.itemsize % ALIGNMENT == 0 for axis in spec.moving_axes[:-1])
        if _is_fusable(node) or self._must_be_stored(value) or spec.in_order(spec.order) != value.spec:
            return None  # Fusion joins a copy to its producer, and a library needs the value without gaps anyway.
        if not is_aligned or strides[spec.moving_axes[-1]] != 1:
            return None
        maker, *copies = self.replacements.get(node.outputs[0], [node])
        slot, home = node.outputs.index(value), Value(spec)
        outputs = (*maker.outputs[:slot], home, *maker.outputs[slot + 1 :])
        output_strides = tuple(None if y.spec.is_dense else y.spec.strides for y in outputs)
        maker = maker._replace(op=replace(node.op, output_strides=output_strides), outputs=outputs)
        if offered_choice(self.device, maker.problem, maker.scope) is None:
            return None
        self.placed.add(value)
        self.replacements[node.outputs[0]] = [maker, *copies, _copy(home, value, node)]
        return home


def concatenate_in_place(graph: Graph, device: Device, in_a_loop: bool = False) -> Graph:
    """Return the graph with a `Joined` for each concatenation that gains from being built in place.

    `in_a_loop` adds small ones whose parts one kernel can compute side by side, such as the gradients of gates.
    """
    if not any(isinstance(node.op, Concatenate) for node in graph.nodes):
        return graph
    graph = prune(share_statistics(graph))
    placing = _Placing(graph, device)
    for value in reversed(placing.parts):
        if value not in placing.placed:
            placing.place(value, in_a_loop)
    return prune(graph.rewritten(lambda node: placing.replacements.get(node.outputs[0])))
