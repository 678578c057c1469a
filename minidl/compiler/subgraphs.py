"""Lowering the body of a loop or a branch, whose results go straight to buffers that the caller gives."""

from collections.abc import Sequence
from dataclasses import replace

from minidl.codegen.fused import Fused
from minidl.compiler.aliasing import storage_roots
from minidl.compiler.graph_plan import plan_of_graph, stand_in_variable
from minidl.compiler.lowering import sized
from minidl.compiler.passes.concatenation import concatenate_in_place
from minidl.compiler.passes.contract import attach_to_contractions
from minidl.compiler.passes.decompose import decompose
from minidl.compiler.passes.fusion import fuse
from minidl.compiler.passes.layouts import choose_layouts
from minidl.compiler.passes.peephole import numbers_as_data
from minidl.compiler.passes.prune import deduplicate, prune, trim_control
from minidl.compiler.passes.slice_gradients import join_unslices
from minidl.core.device import Buffer, Device
from minidl.core.dispatch import untraced
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.fusing import InPlace, Update
from minidl.core.settings import in_scope
from minidl.core.tensor import Tensor
from minidl.core.trace import Trace, tracing
from minidl.ir import expr
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec

MOST_ROOTS = 12  # Of one kernel. A step stores many values for backward, and a launch costs it more than registers do.


def _with_own_buffers(graph: Graph, olds: Sequence[Value]) -> Graph:
    """Return the graph with a copy for each output that is not all of a buffer which only it has.

    `olds` are the values that the outputs replace. The copy of one names its successor, and that of a constant any
    computed output of its shape, so that one kernel makes both.
    """
    roots, makers, nodes, outputs = storage_roots(graph), graph.makers(), list(graph.nodes), []
    free, successors = set(makers), dict(zip(olds, graph.outputs, strict=True))
    computed = [y for y in graph.outputs if y in makers and isinstance(makers[y].op, Elementwise)]
    for y in graph.outputs:
        root, is_constant = roots.get(y, y), y in makers and isinstance(makers[y].op, Fill)
        partners = [x for x in computed if x is successors.get(y) or (is_constant and x.spec.shape == y.spec.shape)]
        if root in free and root.spec.nbytes == y.spec.nbytes and not (is_constant and partners):
            free.remove(root)
        else:
            operands = (y, *partners[:1])
            nodes.append(Node.of(Elementwise(expr.arg(0, y.spec.dtype), y.spec.dtype), operands, Scope()))
            y = nodes[-1].outputs[0]
        outputs.append(y)
    return replace(graph, nodes=nodes, outputs=outputs)


def lower_update(
    update: Update, inputs: Sequence[Spec], updated: Sequence[Spec], device: Device, fixed_sizes: bool
) -> InPlace:
    """Return the launches of a function. Where it reads a result's old value, that is updated as a Variable is."""
    trace, variables = Trace(), [stand_in_variable(spec, device) for spec in updated]
    trace.graph.inputs = list(map(Value, inputs))
    with untraced(), in_scope(Scope(fixed_sizes=fixed_sizes)):
        tracing.set(trace)
        olds = [Tensor._traced(trace, trace.read(variable), device) for variable in variables]
        news = update([Tensor._traced(trace, value, device) for value in trace.graph.inputs], olds)
        trace.graph.writes = {x: trace.value_of(new) for x, new in zip(variables, news, strict=True) if x.size}
    fuses = device.supports(Fused)
    graph = trim_control(prune(deduplicate(decompose(trace.graph, device))))
    graph = choose_layouts(numbers_as_data(prune(join_unslices(graph))) if fuses else graph, moves_inputs=False)

    # As outputs, the results share kernels with what reads them. Fusion would leave writes to the end.
    written, replaced = list(graph.writes), [graph.reads[variable] for variable in graph.writes]
    graph = prune(replace(graph, outputs=list(graph.writes.values()), writes={}))
    if fuses:
        graph = attach_to_contractions(_with_own_buffers(graph, replaced), device)
        graph = fuse(concatenate_in_place(graph, device, in_a_loop=True), MOST_ROOTS)
    graph = sized(_with_own_buffers(graph, replaced), fixed_sizes)
    results = dict(zip(written, graph.outputs, strict=True))
    writes = {variable: results.pop(variable) for variable in written if variable in graph.reads}
    plan = plan_of_graph(replace(graph, outputs=list(results.values()), writes=writes), device)

    position = {variable: n for n, variable in enumerate(variables, len(inputs))}
    given, made = [*range(len(inputs)), *(position[x] for x in graph.reads)], [position[x] for x in results]
    run, constants, last = plan.routine, plan.constants, [*made, -1]

    def routine(buffers: Sequence[Buffer]) -> None:
        run([*[buffers[n] for n in given], *constants, *[buffers[n] for n in last]])

    return InPlace(routine, plan.scratch_bytes, tuple(plan.choices))
