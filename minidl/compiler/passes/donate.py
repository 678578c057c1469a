"""Writing a large elementwise result over an operand that nothing reads afterwards, as a loss does with its logits."""

from minidl.codegen.fused import Fused
from minidl.compiler.passes.commit import may_overwrite, positions_by_root, storage_roots
from minidl.ir.graph import Graph, Value

LARGE_VALUE = 2**28  # Bytes. One that is smaller seldom decides a step's peak.


def with_donated_buffers(graph: Graph) -> dict[Value, Value]:
    """Return, for each view and each result that takes an operand's buffer, the value whose buffer it lies in."""
    roots, kept, last_read = storage_roots(graph), set(graph.results), dict[Value, int]()
    launches = [node for node in graph.nodes if not node.is_view]
    for position, node in enumerate(launches):
        last_read.update(dict.fromkeys((roots.get(x, x) for x in node.inputs), position))
        if node.op.contraction or node.op.collective:  # It may still be running beside later launches.
            kept.update(node.inputs)
    givers = {y for node in launches for y in node.outputs} - {roots.get(value, value) for value in kept}
    owners, written = dict[Value, Value](), set(graph.writes.values())
    for position, node in enumerate(launches):
        new, *others = node.outputs
        has_a_place = new in written or new in roots
        if others or not isinstance(node.op, Fused) or has_a_place or new.spec.nbytes < LARGE_VALUE:
            continue
        for old, readers in positions_by_root(node, roots).items():
            fits = (old.spec.size, old.spec.nbytes) == (new.spec.size, new.spec.nbytes)
            if fits and old in givers and last_read[old] == position and may_overwrite(node, old, new, readers):
                owners[new] = owners.get(old, old)
                break
    return owners | {view: owners.get(root, root) for view, root in roots.items()}
