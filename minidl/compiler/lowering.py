"""Lowering: the passes that turn a trace into kernels, in their order."""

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
from minidl.compiler.passes.sliced_losses import take_losses_of_all_rows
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
    graph = _laid_out(_simplified(sized(graph, fixed_sizes), device), device)
    graph, filling = keep_derived(graph)

    def scheduled(graph: Graph, filler: Schedule | None) -> Schedule:
        if device.supports(Fused):
            graph = concatenate_in_place(graph, device)
            graph = sized(fuse(graph, overwrites_rows=device.overwrites_rows), fixed_sizes)
            graph = join_column_sums(graph, device)
            graph = absorb_products(graph, device)
        return Schedule.of(sized(graph, fixed_sizes), device, filler, will_run)

    return scheduled(graph, scheduled(filling, None) if filling.writes else None)


def _simplified(graph: Graph, device: Device) -> Graph:
    """Return a trace with less work, and with only ops that the device runs. Its layouts are still provisional."""
    graph = normalise_from_narrow_inputs(graph, device)
    graph = take_losses_of_all_rows(graph)
    graph = keep_rows_that_count(graph, device)
    graph = merge_sibling_gradients(graph)
    graph = decompose(graph, device)
    graph = cast_before_transposing(graph)
    graph = guard_writes(graph, device)
    graph = trim_control(prune(deduplicate(graph)))
    if device.supports(Fused):
        graph = skip_strided_zeros(graph)
        graph = sum_before_reshaping(graph)
        graph = prune(join_unslices(graph))
        graph = align_products(graph, device)
    return graph


def _laid_out(graph: Graph, device: Device) -> Graph:
    """Return the graph with its final layouts, and its products and convolutions in their final forms."""
    graph = choose_layouts(graph)
    graph = hoist_collectives(graph)
    graph = fold_convolutions(graph)
    graph = save_derivatives(graph, device)
    return attach_to_contractions(graph, device)


def lower_in_place(graph: Graph, device: Device) -> Graph:
    """Return a graph of plain mode's as fused kernels. Its inputs stay as they lie, and it keeps nothing for later."""
    graph = trim_control(deduplicate(end_with_writes(decompose(graph, device))))
    graph = lay_out_in_place(numbers_as_data(prune(join_unslices(graph))))
    graph = attach_to_contractions(graph, device)
    return fuse(graph) if sum(not (node.op.contraction or node.is_view) for node in graph.nodes) > 1 else graph
