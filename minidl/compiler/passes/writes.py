"""How a step's assignments reach their Variables: last, unless a check has failed, and in place where that is safe."""

import functools
from dataclasses import replace

from minidl.compiler.aliasing import may_overwrite, positions_by_root, storage_roots
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.status import word_in
from minidl.ir import expr
from minidl.ir.dtypes import INT64
from minidl.ir.graph import Graph, Node, Value, needed_for
from minidl.ir.scope import Scope
from minidl.ops.gathering import Overwrite


def _copy_of(value: Value) -> Node:
    return Node.of(Elementwise.copying(value.spec.dtype, value.spec.dtype), (value,), Scope())


def guard_writes(graph: Graph, device: Device) -> Graph:
    """Return the graph with a final node for each write, which keeps the old value if the status word is set."""
    writes = {variable: value for variable, value in graph.writes.items() if variable.size}
    if not writes:
        return replace(graph, writes=writes)
    word = word_in(graph, device)
    reads = {word: Value(word._spec)} | graph.reads
    status = writes.get(word, reads[word])
    nodes, guarded = _guard_overwrites(graph, status)
    for variable, value in writes.items():
        if variable is not word and (reads[variable], value) not in guarded:
            old, new = (expr.arg(position, variable.dtype) for position in (1, 2))
            keep_or_take = Elementwise(expr.where(expr.arg(0, INT64), old, new), variable.dtype)
            nodes.append(Node.of(keep_or_take, (status, reads[variable], value), Scope()))
            writes[variable] = nodes[-1].outputs[0]
    return replace(graph, nodes=nodes, reads=reads, writes=writes)


def end_with_writes(graph: Graph) -> Graph:
    """Return the graph with a final node for each write, but no status word, as plain mode needs none.

    Fusion runs those nodes last, and batches them. Each names the old value, so that no two count as equal.
    """
    if not graph.writes:
        return graph
    nodes, writes = list(graph.nodes), {}
    for variable, value in graph.writes.items():
        if variable.size:
            take = Elementwise(expr.arg(1, variable.dtype), variable.dtype)
            nodes.append(Node.of(take, (graph.reads[variable], value), Scope()))
            writes[variable] = nodes[-1].outputs[0]
    return replace(graph, nodes=nodes, writes=writes)


def _guard_overwrites(graph: Graph, status: Value) -> tuple[list[Node], set[tuple[Value, Value]]]:
    """Return the nodes with each write of a few rows guarded where it stands, and those writes' old and new values.

    A final node would pass over the whole Variable. So the checks run first, and a failure moves the rows out of range.
    """
    changes = {(graph.reads[variable], value) for variable, value in graph.writes.items()}
    found = [node for node in graph.nodes if isinstance(node.op, Overwrite)]
    guarded = changes & {(node.inputs[0], node.outputs[0]) for node in found}
    if not guarded:
        return list(graph.nodes), guarded
    nodes, _ = needed_for([status], graph.nodes)
    checking = {node.outputs[0] for node in nodes}
    guarded = {(old, new) for old, new in guarded if new not in checking}
    for node in (node for node in graph.nodes if node.outputs[0] not in checking):
        if isinstance(node.op, Overwrite) and (node.inputs[0], node.outputs[0]) in guarded:
            x, rows, start = node.inputs
            moved = expr.where(expr.arg(0, INT64), x.spec.shape[node.op.axis], expr.arg(1, INT64))
            nodes.append(Node.of(Elementwise(moved, INT64), (status, start), Scope()))
            node = node._replace(inputs=(x, rows, nodes[-1].outputs[0]))
        nodes.append(node)
    return nodes, guarded


def order_writes(graph: Graph) -> Graph:
    """Return a graph in which each written value can be computed straight into its Variable's buffer.

    That holds as it stands when its node comes after every other reader of the old value, and reads that only at the
    element that it writes. Any other is computed elsewhere and copied at the end.
    """
    roots, nodes, outputs = storage_roots(graph), list(graph.nodes), list(graph.outputs)
    overwritten = {graph.reads[variable] for variable in graph.writes}
    for position, value in enumerate(outputs):
        if roots.get(value, value) in overwritten:
            nodes.append(_copy_of(value))
            outputs[position] = nodes[-1].outputs[0]
    launches = [(n, node) for n, node in enumerate(nodes) if not node.is_view]
    last_read = {roots.get(value, value): n for n, node in launches for value in node.inputs}
    made_at = {value: n for n, node in launches for value in node.outputs}
    writes, readers = {}, functools.cache(lambda n: positions_by_root(nodes[n], roots))
    for variable, value in graph.writes.items():
        old, made = graph.reads[variable], made_at.pop(value, -1)
        if made < 0 or last_read.get(old, -1) > made or not may_overwrite(nodes[made], old, value, readers(made)[old]):
            nodes.append(_copy_of(value))
            value = nodes[-1].outputs[0]
        writes[variable] = value
    return replace(graph, nodes=nodes, outputs=outputs, writes=writes)
