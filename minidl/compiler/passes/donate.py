"""Writing a large elementwise result over an operand that nothing reads afterwards, as a loss does with its logits."""

from minidl.codegen.fused import Fused, is_staged
from minidl.codegen.index import counters_of, simplified
from minidl.codegen.nest import nest_of
from minidl.compiler.passes.commit import may_overwrite, positions_by_root, storage_roots
from minidl.ir.expr import walk
from minidl.ir.graph import Graph, Node, Value

LARGE_VALUE = 2**28  # Bytes. One that is smaller seldom decides a step's peak.


def _ends_in_step(node: Node, new: Value, readers: list[int]) -> bool:
    """Return whether a staged kernel's last pass only stores `new`, and it reads these inputs only where it stores."""
    nest = nest_of(node.problem)
    results = nest.body(counters_of(nest.shape))
    *earlier, last = (result for result in results if result.kind != "row")
    if last.outputs != (node.outputs.index(new),) or earlier[-1].stage == last.stage:
        return False
    offset, parts = last.offset_in(node.problem.outputs), walk(result.value for result in results)
    reads = [part for part in parts if part.op in ("load", "gather") and part.value.slot in readers]
    are_whole = all(node.inputs[slot].spec.size == new.spec.size for slot in readers)
    return are_whole and all(read.op == "load" and simplified(read.value.offset) == offset for read in reads)


def with_donated_buffers(graph: Graph, staged_too: bool) -> dict[Value, Value]:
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
        *others, new = sorted(node.outputs, key=lambda value: value.spec.size)
        has_a_place = new in written or new in roots
        if not isinstance(node.op, Fused) or has_a_place or new.spec.nbytes < LARGE_VALUE:
            continue
        for old, readers in positions_by_root(node, roots).items():
            fits = (old.spec.size, old.spec.nbytes) == (new.spec.size, new.spec.nbytes)
            if not (fits and old in givers and last_read[old] == position):
                continue
            if is_staged(node.problem):
                is_safe = staged_too and _ends_in_step(node, new, readers)
            else:
                is_safe = not others and may_overwrite(node, old, new, readers)
            if is_safe:
                owners[new] = owners.get(old, old)
                break
    return owners | {view: owners.get(root, root) for view, root in roots.items()}
