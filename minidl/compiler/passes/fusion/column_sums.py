"""Joining sums across rows to the staged kernel that has their terms at hand.

A norm's backward reduces each row for the gradient of its input, and each column for those of its weight and of the
bias before it. Fusion gives those separate kernels, which read the same tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from minidl.codegen.fused import ColumnSums, Fused, Member, is_staged, numbered, specs_within
from minidl.codegen.stages import staging_of
from minidl.compiler.passes.ordering import Pending, can_merge, in_running_order
from minidl.core.device import Device, offered_choice
from minidl.core.elementwise import Elementwise
from minidl.core.reductions import Reduce
from minidl.ir.dtypes import FLOATS, widened
from minidl.ir.graph import Graph, Node
from minidl.ir.operation import Problem

FARTHEST = 16  # Nodes between the two kernels. Joining distant ones would hold their operands for longer.


def join_column_sums(graph: Graph, device: Device) -> Graph:
    """Return the graph with each kernel of column sums joined to a staged one, where the device can run the two."""
    if not device.supports(ColumnSums):
        return graph
    nodes, readers = graph.nodes, graph.users()
    joined: dict[int, Node] = {}
    last = -1  # Each kernel is made of nodes after all those of the one before, so that the two make no cycle.
    for position, node in enumerate(nodes):
        if position <= last or not is_staged(node.problem):
            continue
        sharing = sorted({n for value in (*node.inputs, *node.outputs) for n in readers[value] if n > last})
        partners = [n for n in sharing if abs(n - position) <= FARTHEST and _sums_columns_of(nodes[n], node)]
        for count in range(len(partners), 0, -1):
            members = sorted([position, *partners[:count]])
            whole = _joined(node, [nodes[n] for n in partners[:count]])
            totals = {value for n in partners[:count] for value in nodes[n].outputs}
            if can_merge(nodes, members, withheld=totals) and _runs(whole, device):
                joined |= dict.fromkeys(members, whole)
                last = members[-1]
                break
    pending = {node.outputs: Pending(node, n) for n, node in ((n, joined.get(n, old)) for n, old in enumerate(nodes))}
    return replace(graph, nodes=in_running_order(list(pending.values()))) if joined else graph


def _sums_columns_of(node: Node, staged: Node) -> bool:
    """Return whether a node only sums across a staged kernel's rows, and reads nothing large that that one lacks."""
    if not isinstance(node.op, Fused) or is_staged(node.problem):
        return False
    staging, inputs = staging_of(staged.problem), node.problem.inputs
    assert staging is not None
    across = {axis for axis, size in enumerate(staging.shape) if size > 1 and axis not in staging.reduced}
    makers = {number: member for member, outputs in numbered(node.op, inputs) for number in outputs}
    for op, (operand, *_) in map(makers.__getitem__, node.op.outputs):
        terms = specs_within(node.op, inputs)[operand]
        if not (isinstance(op, Reduce) and op.kind == "sum" and op.dtype in FLOATS and terms.shape == staging.shape):
            return False
        if {axis for axis in op.axes if terms.shape[axis] > 1} != across:
            return False
    unshared = set(node.inputs).difference(staged.inputs, staged.outputs)
    return all(2 * value.spec.size <= math.prod(staging.shape) for value in unshared)


def _joined(staged: Node, partners: Sequence[Node]) -> Node:
    """Return one node that gives a staged kernel's outputs, and then those of the kernels of sums."""
    assert isinstance(staged.op, Fused)
    parts = [staged, *partners]
    inputs = tuple(dict.fromkeys(x for part in parts for x in part.inputs if x not in staged.outputs))
    numbers, count = {value: number for number, value in enumerate(inputs)}, len(inputs)
    members, outputs, sums = list[Member](), list[int](), list[Reduce]()
    for part in parts:
        assert isinstance(part.op, Fused)
        specs, renumbered = specs_within(part.op, part.problem.inputs), [numbers[value] for value in part.inputs]
        totals: dict[int, Reduce] = {}
        for (op, operands), results in numbered(part.op, part.problem.inputs):
            if part is not staged and isinstance(op, Reduce):  # Its terms take its place.
                totals[results[0]], op = op, Elementwise.copying(specs[operands[0]].dtype, widened(op.dtype))
            members.append(Member(op, tuple(renumbered[number] for number in operands)))
            renumbered += range(count, count := count + len(results))
        outputs += [renumbered[number] for number in part.op.outputs]
        sums += [totals[number] for number in part.op.outputs if number in totals]
        numbers |= {value: renumbered[number] for value, number in zip(part.outputs, part.op.outputs, strict=True)}
    packed = frozenset(numbers[value] for value in staged.outputs if value.spec.bits)
    op = ColumnSums(Fused(tuple(members), tuple(outputs), packed), tuple(sums))
    scopes = tuple(scope for part in parts for scope in part.scopes)
    return Node(op, inputs, tuple(value for part in parts for value in part.outputs), staged.scope, scopes)


def _runs(node: Node, device: Device) -> bool:
    assert isinstance(node.op, ColumnSums)
    if staging_of(Problem(node.op.by_rows, node.problem.inputs)) is None:
        return False
    if offered_choice(device, node.problem, node.scope) is None:
        return False
    return node.problem.outputs == tuple(value.spec for value in node.outputs)
