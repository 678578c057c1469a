"""Which values share a buffer: views, the parts of a concatenation, and results that are written over an operand."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minidl.codegen.fused import Batch, Fused, Joined, is_staged
from minidl.codegen.index import counters_of, simplified
from minidl.codegen.nest import nest_of
from minidl.ir.expr import walk
from minidl.ir.graph import Graph, Node, Value
from minidl.ops.gathering import Overwrite

LARGE_VALUE = 2**28  # Bytes. A smaller result gets a buffer of its own, as it seldom decides a step's peak.


class Home(NamedTuple):
    """The value in whose buffer another lies, and how many bytes into it."""

    root: Value
    start: int


def homes_of(graph: Graph) -> dict[Value, Home]:
    """Return the home of each view, and of each part of a `Joined`."""
    homes: dict[Value, Home] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Joined):
            root, start = homes.get(node.outputs[0], (node.outputs[0], 0))
            homes |= {part: Home(root, start + own) for part, own in zip(node.inputs, node.op.starts, strict=True)}
    for node in graph.nodes:
        if node.is_view and not isinstance(node.op, Joined):
            root, start = homes.get(node.inputs[0], (node.inputs[0], 0))
            homes[node.outputs[0]] = Home(root, start + node.op.view_start(*node.problem.inputs))
    return homes


def storage_roots(graph: Graph) -> dict[Value, Value]:
    """Return, for each value that has no buffer of its own, the value in whose buffer it lies."""
    return {value: home.root for value, home in homes_of(graph).items()}


def positions_by_root(node: Node, roots: Mapping[Value, Value]) -> dict[Value, list[int]]:
    """Return the positions of a node's inputs, by the value in whose buffer they lie."""
    positions = defaultdict(list)
    for position, value in enumerate(node.inputs):
        positions[roots.get(value, value)].append(position)
    return positions


def may_overwrite(node: Node, old: Value, new: Value, readers: Sequence[int]) -> bool:
    """Return whether a node can write `new` over `old`, which it reads as its inputs at the positions `readers`."""
    parts = node.op.parts if isinstance(node.op, Batch) else (node.problem,)  # These run side by side.
    own_part = node.outputs.index(new) * len(parts) // len(node.outputs)
    op, specs = parts[own_part]
    slots = [position - own_part * len(specs) for position in readers]
    if not all(0 <= slot < len(specs) for slot in slots):
        return False
    # A slice or a broadcast of the old value has its elements at other offsets.
    whole = all(specs[slot].is_dense and specs[slot].size == old.spec.size for slot in slots)
    return whole and all(op.reads_in_step(slot, *specs) for slot in slots)


def _last_stage_may_overwrite(node: Node, new: Value, readers: Sequence[int]) -> bool:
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


def with_donated_buffers(graph: Graph, roots: Mapping[Value, Value], staged_too: bool) -> dict[Value, Value]:
    """Return `roots` with each large fused result in the buffer of an operand that nothing reads afterwards.

    An `Overwrite` of any size takes such a buffer too, and then touches only its rows.
    """
    kept, last_read = set(graph.results), dict[Value, int]()
    launches = [node for node in graph.nodes if not node.is_view]
    for position, node in enumerate(launches):
        last_read.update(dict.fromkeys((roots.get(x, x) for x in node.inputs), position))
        if node.op.contraction or node.op.collective:  # It may still be running beside later launches.
            kept.update(node.inputs)
    donors = {y for node in launches for y in node.outputs} - {roots.get(value, value) for value in kept}
    owners, written = dict[Value, Value](), set(graph.writes.values())
    for position, node in enumerate(launches):
        *others, new = sorted(node.outputs, key=lambda value: value.spec.size)
        has_a_place = new in written or new in roots
        gains = isinstance(node.op, Overwrite) or (isinstance(node.op, Fused) and new.spec.nbytes >= LARGE_VALUE)
        if has_a_place or not gains:
            continue
        for old, readers in positions_by_root(node, roots).items():
            fits = (old.spec.size, old.spec.nbytes) == (new.spec.size, new.spec.nbytes)
            if not (fits and old in donors and last_read[old] == position):
                continue
            if is_staged(node.problem):
                is_safe = staged_too and _last_stage_may_overwrite(node, new, readers)
            else:
                is_safe = not others and may_overwrite(node, old, new, readers)
            if is_safe:
                owners[new] = owners.get(old, old)
                break
    return owners | {view: owners.get(root, root) for view, root in roots.items()}
