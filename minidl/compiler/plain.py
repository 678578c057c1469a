"""Lowering the small graphs that plain mode runs as fused kernels: see `core/fusing.py`."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.codegen.fused import Fused
from minidl.compiler.graph_plan import plan_of_graph, stand_in_variable
from minidl.compiler.lowering import lower_in_place
from minidl.compiler.passes.decompose import trace_decomposition
from minidl.compiler.stand_ins.host_values import as_host_value
from minidl.compiler.subgraphs import lower_update
from minidl.core import conversion, fusing, nans, sharing
from minidl.core.device import Device
from minidl.core.dispatch import is_claimed, open_tapes, untraced
from minidl.core.op import Op
from minidl.core.plan import Plan
from minidl.core.recording import recording
from minidl.core.settings import current_scope, in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.dtypes import FLOAT64
from minidl.ir.graph import Value
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope, Settings
from minidl.ir.spec import Spec
from minidl.support import tree
from minidl.support.context import without_collecting

REMEMBERED_FUNCTIONS = 512  # This counts each kind of arguments.
WORTH_LOWERING = 2**28  # Operations. A smaller problem goes to any solver that takes it, as that is ready sooner.
# A call with more tensors than this takes long to lower, which is wasted if it never comes again, as when another set
# of parameters has gradients at each step. So after a function's first few, such a call is lowered when it recurs.
MANY_TENSORS, LOWERED_AT_ONCE = 32, 8


def _may_fuse(device: Device, settings: Settings) -> bool:
    return settings.compile and settings.allows_fusion and device.supports(Fused)


def _plan(problem: Problem, device: Device, scope: Scope) -> Plan | None:
    op = problem.op
    assert isinstance(op, Op)
    if op.runs_users_code or not op.runs_fused or not _may_fuse(device, scope.settings):
        return None
    if is_claimed(problem.as_taken(), device, scope, would_fuse=problem.operations > WORTH_LOWERING):
        return None
    graph = trace_decomposition(problem, scope.settings, device)
    if scope.engine is not None:
        graph.nodes = [node._replace(scope=node.scope._replace(engine=scope.engine)) for node in graph.nodes]
    with without_collecting():
        return plan_of_graph(lower_in_place(graph, device), device)


class _Lowered(NamedTuple):
    """A function's launches for one kind of arguments."""

    plan: Plan
    inputs: list[int]  # The positions among the arguments' leaves of the plan's inputs,
    written: list[int]  # and of the Variables that it writes.
    numbers: list[int]  # The positions among the plan's inputs of those that are given as floats.
    result: tree.Structure | None


def _kinds(leaves: Sequence[Any]) -> tuple[tuple[Hashable, ...], Device | None]:
    """Return what a trace may know of each leaf, and the device of the tensors if they all have the same.

    Of a Variable it also knows where that first is, as it may be passed twice.
    """
    kinds: list[Hashable] = []
    firsts: dict[int, int] = {}
    device = None
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            kinds.append(float if type(leaf) is float and leaf else leaf)
            continue
        if leaf._device is not device:
            if device is not None:
                return (), None
            device = leaf._device
        kinds.append(
            (leaf._spec, firsts.setdefault(leaf._id, len(kinds))) if isinstance(leaf, Variable) else leaf._spec
        )
    return tuple(kinds), device


def _lowered(
    function: Callable[..., Any],
    structure: tree.Structure | None,
    kinds: Sequence[Any],
    device: Device,
    settings: Settings,
) -> _Lowered:
    trace, leaves = Trace(), list(kinds)
    inputs, variables = list[int](), dict[Variable, int]()
    for position, kind in enumerate(kinds):
        if type(kind) is tuple:
            spec, first = kind
            leaves[position] = stand_in_variable(spec, device) if first == position else leaves[first]
            variables[leaves[position]] = first
        elif kind is float:
            inputs.append(position)
            trace.graph.inputs.append(value := Value(Spec((), FLOAT64)))
            leaves[position] = as_host_value(Tensor._traced(trace, value, None, number=True))
        elif type(kind) is Spec:
            inputs.append(position)
            trace.graph.inputs.append(value := Value(kind))
            leaves[position] = Tensor._traced(trace, value, device)
    with untraced(), in_scope(Scope(settings)):
        tracing.set(trace)
        result = function(*(leaves if structure is None else structure.unflatten(leaves)))
        outputs, result_structure = ([], None) if result is None else tree.flatten(result)
        trace.graph.outputs = [trace.read(y) if isinstance(y, Variable) else trace.value_of(y) for y in outputs]
    assert not trace.draws and trace.graph.reads.keys() <= variables.keys(), "it uses more than its arguments"
    graph = lower_in_place(trace.graph, device)
    numbers = [number for number, position in enumerate(inputs) if kinds[position] is float]
    inputs += [variables[variable] for variable in graph.reads]
    written = [variables[variable] for variable in graph.writes]
    return _Lowered(plan_of_graph(graph, device), inputs, written, numbers, result_structure)


@dataclass
class _Call:
    """What is known of the calls of a function with one kind of arguments."""

    lowered: _Lowered | None = None
    was_seen: bool = False


@functools.lru_cache(maxsize=REMEMBERED_FUNCTIONS)
def _known_call(*key: Hashable) -> _Call:
    return _Call()


_large_calls: Counter[Hashable] = Counter()  # How many kinds of them each function has had.


def _is_worth_lowering(function: Hashable, call: _Call, leaves: Sequence[Any]) -> bool:
    if call.was_seen or sum(isinstance(leaf, Tensor) for leaf in leaves) <= MANY_TENSORS:
        return True
    call.was_seen = True
    _large_calls[function] += 1
    return _large_calls[function] <= LOWERED_AT_ONCE


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    scope = current_scope()
    if scope.settings.debug_nans:  # These functions deal with overflows, whose NaNs they drop.
        with nans.unchecked():
            return _call(function, arguments)
    is_flat = tree.leaf_types.issuperset(map(type, arguments))  # Taking a tree apart costs as much as a launch.
    leaves, structure = (arguments, None) if is_flat else tree.flatten(arguments)
    kinds, device = _kinds(leaves)
    if device is None:
        return function(*arguments)
    call = _known_call(function, structure, kinds, tuple(map(type, leaves)), device, device.revision, scope.settings)
    if call.lowered is None:
        if not (_may_fuse(device, scope.settings) and _is_worth_lowering(function, call, leaves)):
            return function(*arguments)
        with without_collecting():
            call.lowered = _lowered(function, structure, kinds, device, scope.settings)
    if call.lowered.result is not None and open_tapes.get():
        return function(*arguments)  # Its results may need a gradient.
    return _run(call.lowered, leaves, scope)


def _run(lowered: _Lowered, leaves: Sequence[Any], scope: Scope) -> Any:
    plan, pick, tapes = lowered.plan, leaves.__getitem__, open_tapes.get()
    written, inputs = [*map(pick, lowered.written)], [*map(pick, lowered.inputs)]
    for variable in written:
        for tape in tapes:
            tape._note_assignment(variable)
        if variable._borrowers:
            sharing.before_writing(variable)
    for position in lowered.numbers:
        inputs[position] = conversion.scalar(inputs[position], FLOAT64, plan.device)
    outputs = plan(inputs, scope)
    if (recorded := recording.get()) is not None:
        recorded.is_spoilt |= bool(written)
        recorded.note(plan, inputs, outputs, scope)
    for variable in written:
        variable._version += 1
    return None if lowered.result is None else lowered.result.unflatten(outputs)


FUSER = fusing.Fuser(_plan, _call, lower_update)
