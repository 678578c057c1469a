"""Lowering the small graphs that plain mode runs as fused kernels: see `core/fusing.py`."""

import functools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from minidl.codegen.fused import Fused
from minidl.compiler.graph_plan import PreparedGraph, stand_in_variable
from minidl.compiler.lowering import lower_in_place
from minidl.compiler.passes.decompose import trace_decomposition
from minidl.compiler.stand_ins.host_values import as_host_value
from minidl.compiler.subgraphs import lower_update
from minidl.core import conversion, fusing, nans, sharing
from minidl.core.device import Device
from minidl.core.dispatch import is_claimed, open_tapes, spec_of, untraced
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
_device_of = operator.attrgetter("_device")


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
    numbers: list[int]  # The positions among the plan's inputs of those that are given as floats.
    result: tree.Structure | None


class _Roles(NamedTuple):
    """Which leaves are tensors and which are Variables, and the positions of those that are neither."""

    are_tensors: list[bool]
    are_variables: list[bool]
    others: list[int]


@functools.lru_cache(maxsize=REMEMBERED_FUNCTIONS)
def _roles(types: tuple[type, ...]) -> _Roles:
    """Return the roles of leaves of these types. An optimiser's call has too many to look at one by one."""
    are_tensors, are_variables = ([issubclass(each, kind) for each in types] for kind in (Tensor, Variable))
    return _Roles(are_tensors, are_variables, [position for position, each in enumerate(are_tensors) if not each])


def _kinds(leaves: Sequence[Any]) -> list[Hashable]:
    """Return what a trace may know of each leaf. Of a Variable it also knows where that first is."""
    kinds, firsts = list[Hashable](), dict[int, int]()
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Variable):
            kinds.append((leaf._spec, firsts.setdefault(leaf._id, position)))
        else:
            kinds.append(leaf._spec if isinstance(leaf, Tensor) else _kind_of_value(leaf))
    return kinds


def _kind_of_value(leaf: Hashable) -> Hashable:
    return float if type(leaf) is float and leaf else leaf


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
    return _Lowered(PreparedGraph(graph, device), inputs, written, numbers, result_structure)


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
    leaves: Sequence[Any] = arguments
    structure, types = None, tuple(map(type, leaves))
    if not tree.leaf_types.issuperset(types):  # Taking a tree apart costs as much as a launch.
        leaves, structure = tree.flatten(arguments)
        types = tuple(map(type, leaves))
    are_tensors, are_variables, others = _roles(types)
    tensors, variables = [*compress(leaves, are_tensors)], [*compress(leaves, are_variables)]
    device = tensors[0]._device if tensors else None
    if device is None or [*map(_device_of, tensors)].count(device) < len(tensors):
        return function(*arguments)
    pick, specs = leaves.__getitem__, tuple(map(spec_of, tensors))
    # The second form says the same as the first, where no Variable comes twice.
    kinds = tuple(_kinds(leaves) if len(set(variables)) < len(variables) else map(_kind_of_value, map(pick, others)))
    key = function, structure, types, specs, kinds, device, device.revision, settings
    lowered = _functions.lowered.get(key)
    if lowered is None:
        if not (_may_fuse(device, settings) and _functions.is_worth_lowering(function, key, len(tensors))):
            return function(*arguments)
        _functions.add(key, lowered := _lowered(function, structure, _kinds(leaves), device, settings))
    tapes = open_tapes.get()
    if tapes and lowered.result is not None:
        return function(*arguments)  # Its results may need a gradient.
    written, inputs = [*map(pick, lowered.written)], [*map(pick, lowered.inputs)]
    for tape in tapes:
        for variable in written:
            tape._note_assignment(variable)
    for variable in written:
        if variable._borrowers:
            sharing.before_writing(variable)
    for position in lowered.numbers:
        inputs[position] = conversion.scalar(inputs[position], FLOAT64, device)
    outputs = lowered.plan(inputs)
    if (recorded := recording.get()) is not None:
        recorded.is_spoilt |= bool(written)
        recorded.note(lowered.plan, inputs, outputs, current_scope())
    for variable in written:
        variable._version += 1
    return None if lowered.result is None else lowered.result.unflatten(outputs)


FUSER = fusing.Fuser(_plan, _call, lower_update)
