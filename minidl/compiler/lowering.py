"""The passes, in order."""

from dataclasses import replace

from minidl.codegen.fused import Fused
from minidl.compiler.passes.alignment import align_products
from minidl.compiler.passes.concatenation import concatenate_in_place
from minidl.compiler.passes.contract import attach_to_contractions
from minidl.compiler.passes.decompose import decompose
from minidl.compiler.passes.derivatives import save_derivatives
from minidl.compiler.passes.derived import keep_derived
from minidl.compiler.passes.fold import fold_convolutions
from minidl.compiler.passes.fusion import absorb_products, fuse, join_column_sums
from minidl.compiler.passes.layouts import choose_layouts, lay_out_in_place
from minidl.compiler.passes.narrow_norms import normalise_from_narrow_inputs
from minidl.compiler.passes.ordering import hoist_collectives
from minidl.compiler.passes.peephole import (
    cast_before_transposing,
    numbers_as_data,
    skip_strided_zeros,
    sum_before_reshaping,
)
from minidl.compiler.passes.prune import deduplicate, prune, trim_control
from minidl.compiler.passes.sibling_layers import merge_sibling_gradients
from minidl.compiler.passes.slice_gradients import join_unslices
from minidl.compiler.passes.thin_slices import keep_rows_that_count
from minidl.compiler.passes.writes import end_with_writes, guard_writes
from minidl.compiler.schedule import Schedule
from minidl.core.device import Device
from minidl.ir.graph import Graph


def sized(graph: Graph, fixed_sizes: bool) -> Graph:
    """Return the graph with every node's scope saying whether sizes are fixed. Passes add nodes with new scopes."""
    if not fixed_sizes:
        return graph
    nodes = [x if x.scope.fixed_sizes else x._replace(scope=x.scope._replace(fixed_sizes=True)) for x in graph.nodes]
    return replace(graph, nodes=nodes)


def lower(graph: Graph, device: Device, will_run: bool, fixed_sizes: bool) -> Schedule:
    """Return a trace's fastest schedule. If it `will_run`, the device may begin to compile its kernels meanwhile.

    With `fixed_sizes` its kernels are written for its very shapes, and otherwise they serve others too.
    """
    # Which shapes a function met first is history, and bits that must repeat may not depend on that.
    fixed_sizes = fixed_sizes and not any(node.scope.settings.deterministic for node in graph.nodes)
    graph = normalise_from_narrow_inputs(sized(graph, fixed_sizes), device)
    graph = merge_sibling_gradients(keep_rows_that_count(graph, device))
    graph = cast_before_transposing(decompose(graph, device))
    graph = trim_control(prune(deduplicate(guard_writes(graph, device))))
    if device.supports(Fused):
        graph = align_products(prune(join_unslices(sum_before_reshaping(skip_strided_zeros(graph)))), device)
    graph = hoist_collectives(choose_layouts(graph))
    graph = attach_to_contractions(save_derivatives(fold_convolutions(graph), device), device)
    graph, filling = keep_derived(graph)

    def scheduled(graph: Graph, filler: Schedule | None) -> Schedule:
        if device.supports(Fused):
            graph = fuse(concatenate_in_place(graph, device), overwrites_rows=device.overwrites_rows)
            graph = absorb_products(join_column_sums(sized(graph, fixed_sizes), device), device)
        return Schedule.of(sized(graph, fixed_sizes), device, filler, will_run)

    return scheduled(graph, scheduled(filling, None) if filling.writes else None)


def lower_in_place(graph: Graph, device: Device) -> Graph:
    """Return a graph of plain mode's as fused kernels. Its inputs stay as they lie, and it keeps nothing for later."""
    graph = trim_control(deduplicate(end_with_writes(decompose(graph, device))))
    graph = lay_out_in_place(numbers_as_data(prune(join_unslices(graph))))
    graph = attach_to_contractions(graph, device)
    return fuse(graph) if sum(not (node.op.contraction or node.is_view) for node in graph.nodes) > 1 else graph
