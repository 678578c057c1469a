"""Lowering the small graphs that plain mode runs as fused kernels: see `core/fusing.py`."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from minidl.codegen.fused import Fused
from minidl.compiler.lowering import lower_in_place
from minidl.compiler.passes.decompose import trace_decomposition
from minidl.compiler.prepared_graph import PreparedGraph, stand_in_variable
from minidl.compiler.stand_ins import as_host_value
from minidl.compiler.subgraphs import lower_update
from minidl.core import conversion, fusing, nans, sharing
from minidl.core.device import Device
from minidl.core.dispatch import is_claimed, open_tapes, untraced
from minidl.core.op import Op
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
from minidl.support.forks import Lock

REMEMBERED_FUNCTIONS = 512  # This counts each kind of arguments.
WORTH_LOWERING = 2**28  # Operations. A smaller problem goes to any solver that takes it, as that is ready sooner.
# A call with more tensors than this takes long to lower, which is wasted if it never comes again, as when another set
# of parameters has gradients at each step. So after a function's first few, such a call is lowered when it recurs.
MANY_TENSORS, LOWERED_AT_ONCE, AWAITED_CALLS = 32, 8, 64


def _may_fuse(device: Device, settings: Settings) -> bool:
    return settings.compile and settings.allows_fusion and device.supports(Fused)


def _plan(problem: Problem, device: Device, scope: Scope) -> fusing.Plan | None:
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
        return PreparedGraph(lower_in_place(graph, device), device)


class _Lowered(NamedTuple):
    """A function's launches for one kind of arguments."""

    plan: PreparedGraph
    inputs: list[int]  # The positions among the arguments' leaves of the plan's inputs,
    written: list[int]  # and of the Variables that it writes.
    result: tree.Structure | None


def _survey(leaves: Sequence[Any]) -> tuple[tuple[Hashable, ...], list[Tensor]]:
    """Return what a trace may know of each leaf, and the tensors. Of a Variable it also knows where that first is."""
    kinds: list[Hashable] = []
    tensors, firsts = list[Tensor](), dict[int, int]()
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            kinds.append(
                (leaf._spec, firsts.setdefault(leaf._id, position)) if isinstance(leaf, Variable) else leaf._spec
            )
        else:
            kinds.append(float if type(leaf) is float and leaf else leaf)
    return tuple(kinds), tensors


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
    inputs += [variables[variable] for variable in graph.reads]
    written = [variables[variable] for variable in graph.writes]
    return _Lowered(PreparedGraph(graph, device), inputs, written, result_structure)


class _Functions:
    """The functions that have been lowered. When it is full, the oldest goes."""

    def __init__(self) -> None:
        self.lowered: dict[Hashable, _Lowered] = {}
        self._large_calls: dict[Hashable, deque[int]] = defaultdict(functools.partial(deque, maxlen=AWAITED_CALLS))
        self._adding = Lock()

    def is_worth_lowering(self, function: Hashable, key: Hashable, tensors: int) -> bool:
        if tensors <= MANY_TENSORS:
            return True
        with self._adding:
            earlier = self._large_calls[function]
            is_worth_it = len(earlier) < LOWERED_AT_ONCE or hash(key) in earlier
            earlier.append(hash(key))
        return is_worth_it

    def add(self, key: Hashable, lowered: _Lowered) -> None:
        with self._adding:
            self.lowered[key] = lowered
            if len(self.lowered) > REMEMBERED_FUNCTIONS:
                del self.lowered[next(iter(self.lowered))]


_functions = _Functions()


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    settings = current_scope().settings
    if settings.debug_nans:  # These functions deal with overflows, whose NaNs they drop.
        with nans.unchecked():
            return _call(function, arguments)
    is_flat = tree.leaf_types.issuperset(map(type, arguments))  # Taking a tree apart costs as much as a launch.
    leaves, structure = (arguments, None) if is_flat else tree.flatten(arguments)
    kinds, tensors = _survey(leaves)
    device = tensors[0]._device if tensors else None
    if device is None or [x for x in tensors if x._device is not device]:
        return function(*arguments)
    key = function, structure, kinds, device, device.revision, settings
    lowered = _functions.lowered.get(key)
    if lowered is None:
        if not (_may_fuse(device, settings) and _functions.is_worth_lowering(function, key, len(tensors))):
            return function(*arguments)
        _functions.add(key, lowered := _lowered(function, structure, kinds, device, settings))
    tapes = open_tapes.get()
    if tapes and lowered.result is not None:
        return function(*arguments)  # Its results may need a gradient.
    written = [leaves[position] for position in lowered.written]
    for variable in written:
        for tape in tapes:
            tape._note_assignment(variable)
        if variable._borrowers:
            sharing.before_writing(variable)
    inputs = [leaves[position] for position in lowered.inputs]
    inputs = [conversion.scalar(x, FLOAT64, device) if type(x) is float else x for x in inputs]
    outputs = lowered.plan(inputs)
    if (recorded := recording.get()) is not None:
        recorded.is_spoilt |= bool(written)
        recorded.note(lowered.plan, inputs, outputs, current_scope())
    for variable in written:
        variable._version += 1
    return None if lowered.result is None else lowered.result.unflatten(outputs)


FUSER = fusing.Fuser(_plan, _call, lower_update)
