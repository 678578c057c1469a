"""Fusion: elementwise ops, with the reductions, pooling and indexing around them, become few kernels.

No rule here knows of any layer. The steps, each in a module of its own:

1. `storage` chooses the values to materialise, that is, to write to memory. Every other elementwise value is computed
   inside the kernels that use it. A materialised value, or a reduction, is a *root*.
2. `stages` joins a reduction with the roots that use its result along the same rows, as a softmax or a norm does.
3. `grouping` puts the remaining roots of one shape into one kernel, if they are ready together and share an operand.
4. `masks` stores the masks that kernels pass to each other as bits.
5. `batches` lets kernels that do the same to different tensors share a launch.

Two further passes enlarge those kernels on a GPU: `column_sums` and `products`.
"""

from dataclasses import replace

from minidl.compiler.passes.fusion.batches import batched
from minidl.compiler.passes.fusion.column_sums import join_column_sums
from minidl.compiler.passes.fusion.dataflow import Dataflow
from minidl.compiler.passes.fusion.grouping import MOST_ROOTS, partitioned, related_roots
from minidl.compiler.passes.fusion.masks import pack_masks, separate_masks
from minidl.compiler.passes.fusion.products import absorb_products
from minidl.compiler.passes.fusion.stages import with_staged_kernels
from minidl.compiler.passes.fusion.storage import nodes_to_materialise
from minidl.compiler.passes.ordering import Pending, in_running_order
from minidl.compiler.passes.prune import deduplicate, prune
from minidl.ir.graph import Graph

__all__ = ["absorb_products", "fuse", "join_column_sums"]


def fuse(graph: Graph, most_roots: int = MOST_ROOTS, overwrites_rows: bool = False) -> Graph:
    """Return the graph with all the nodes that a nest can hold replaced by fused nodes."""
    flow = Dataflow(deduplicate(separate_masks(graph)))
    stored, exposed = nodes_to_materialise(flow), set(map(flow.base, flow.required))
    flow, stored = with_staged_kernels(flow, stored, large_first=overwrites_rows)
    levels, used = flow.levels(stored), {*flow.graph.results, *flow.users}
    kernels = [
        Pending(flow.fused_node(roots, stored, used), roots[0], levels[roots[0]])
        for related in related_roots(flow, stored, levels)
        for roots in partitioned(flow, related, stored, most_roots)
    ]
    fused = [*(each.node for each in kernels), *(flow.nodes[n] for n in flow.unfused)]
    exposed.update(base for node in fused for value in node.inputs if (base := flow.base(value)) is not value)
    views = [n for n in flow.views if flow.base(flow.nodes[n].outputs[0]) in exposed]
    others = [Pending(flow.nodes[n], n) for n in (*flow.unfused, *views)]
    packed = pack_masks([*others, *kernels], exposed)
    nodes = in_running_order([*packed[: len(others)], *batched(packed[len(others) :])])
    return prune(replace(flow.graph, nodes=nodes))
