"""`apply`, the one place where an op is checked, run or recorded, and noted for backward."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from minidl.core import fusing, nans, reordering
from minidl.core.device import Device, offered_choice
from minidl.core.device import device as find_device
from minidl.core.fill import Fill
from minidl.core.op import Op
from minidl.core.plan import Output, Plan, in_new_buffers, plan_cache, plan_of_choice
from minidl.core.recording import recording
from minidl.core.settings import current_scope, in_scope
from minidl.core.sharing import wastes_memory
from minidl.core.tensor import Tensor, Variable, upload
from minidl.core.trace import Trace, tracing
from minidl.ir.bounds import hull
from minidl.ir.dtypes import FLOAT32
from minidl.ir.expr import const
from minidl.ir.graph import Node, Value
from minidl.ir.layout import Order
from minidl.ir.operation import Problem
from minidl.ir.scope import LOW_PRECISION, Scope, Settings
from minidl.ir.spec import Spec
from minidl.support.context import holding
from minidl.support.errors import DeviceError, ShapeError

REMEMBERED_CALLS = 4096
REMEMBERED_PLANS = 2**14  # A transformer has some fifty for each length.
spec_of = operator.attrgetter("_spec")


class Listener(Protocol):
    """What dispatch needs of an open tape."""

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None: ...

    def _note_assignment(self, variable: Variable) -> None: ...

    def _follows(self, tensor: Tensor) -> bool: ...


open_tapes: ContextVar[tuple[Listener, ...]] = ContextVar("tapes", default=())


def untaped() -> AbstractContextManager[None]:
    """Return a context in which no tape sees the ops."""
    return holding(open_tapes, ())


@contextmanager
def untraced() -> Iterator[None]:
    """Return a context in which ops really run, and no tape sees them."""
    with holding(tracing, None), untaped():
        yield


def common_device(inputs: Sequence[Tensor]) -> Device | None:
    """Return the one device of the inputs, or None if they only stand for NumPy arrays and numbers in a trace."""
    found = None
    for tensor in inputs:
        if found is None:
            found = tensor._device
        elif tensor._device is not found and tensor._device is not None:
            raise DeviceError(
                f"the operands are on two devices, {found} and {tensor._device}. "
                f"Tensors are never moved for you: call to_device('{found}') on the tensor or the layer."
            )
    return found


def are_on_one_device(values: Sequence[Any]) -> bool:
    """Whether all are tensors on one device, as they usually are, so that none has to be converted."""
    device = values[0]._device if isinstance(values[0], Tensor) else None
    for x in values:
        if not isinstance(x, Tensor) or x._device is not device:
            return False
    return device is not None


class _CheckedCall(NamedTuple):
    """All that follows from an op and its inputs' specs."""

    problem: Problem  # Its inputs are in the layouts that the op takes.
    outputs: tuple[Spec, ...]
    needs_copies: bool  # Whether any input lies otherwise.
    is_empty: bool  # Whether any input is empty.
    view_start: int | None  # None unless the op is a view.


def _check(op: Op, inputs: tuple[Spec, ...]) -> _CheckedCall:
    problem = Problem(op, inputs).as_taken()
    outputs, is_empty = problem.outputs, any(0 in spec.shape for spec in inputs)
    start = op.view_start(*problem.inputs) if op.may_be_view and op.is_view(*problem.inputs) else None
    return _CheckedCall(problem, outputs, problem.inputs != inputs, is_empty, start)


_checked = functools.lru_cache(maxsize=REMEMBERED_CALLS)(_check)  # This is for the calls that have no plan to remember.


def apply(op: Op, *inputs: Tensor, device: Device | None = None) -> tuple[Tensor, ...]:
    """Run an op, or record it if a trace is open. `device` is for ops without inputs."""
    scope = current_scope()
    device = common_device(inputs) or device
    if op.contraction:
        inputs = for_contraction(op, inputs, scope)
    if tracing.get() is not None:
        return _apply_unplanned(op, inputs, device, scope)
    if scope.settings.debug_nans:
        return _apply_checked(op, inputs, device, scope)
    device, moves = device or find_device("cpu"), reordering.moves
    plan = _plan(op, device, device.revision, scope.settings, scope.engine, *map(spec_of, inputs))
    if plan is None:
        return _apply_unplanned(op, inputs, device, scope)
    outputs = plan(inputs, scope)
    if reordering.moves != moves and not op.collective:  # Another thread's convolution may have reordered an input.
        return apply(op, *inputs, device=device)
    if (recorded := recording.get()) is not None:
        recorded.note(plan, inputs, outputs, scope)
    if plan.copies_view:
        with untaped():
            outputs = (outputs[0]._converted(outputs[0].dtype),)
    if inputs and inputs[0]._bounds is not None:
        _pass_bounds_on(op, inputs, outputs[0])
    for tape in open_tapes.get():
        tape._note(op, inputs, outputs, scope)
    return outputs


@plan_cache(REMEMBERED_PLANS)
def _plan(op: Op, device: Device, revision: int, settings: Settings, engine: str | None, *specs: Spec) -> Plan | None:
    """Return how a plain call runs, or None if it takes other calls. The arguments are all that this depends on."""
    call, scope = _check(op, specs), current_scope()
    if call.is_empty:
        return None
    if op.has_decomposition:
        fused = None if op.collective else fusing.fuser.plan(Problem(op, specs), device, scope)
        if fused is not None or op.collective or not is_claimed(call.problem, device, scope):
            return fused
    if call.needs_copies:
        return None
    if not any(spec.size for spec in call.outputs):
        return Plan(device, len(specs), *in_new_buffers(len(specs), call.outputs))
    if call.view_start is None:
        return plan_of_choice(device.choose(call.problem, scope), device, scope)
    base, view = specs[0], call.outputs[0]
    plan = Plan(device, len(specs), [Output(view, 0, call.view_start)])
    plan.copies_view = view.size < base.size and wastes_memory(view, base.nbytes)
    return plan


def _apply_unplanned(op: Op, inputs: Sequence[Tensor], device: Device | None, scope: Scope) -> tuple[Tensor, ...]:
    """Record a call, or make it by way of other calls: a decomposition, fills, or copies of the inputs."""
    call = _checked(op, tuple(map(spec_of, inputs)))
    problem, specs, is_empty, trace = call.problem, call.outputs, call.is_empty, tracing.get()
    # A collective takes its turn among the ranks' exchanges when it is called, so its decomposition cannot wait.
    if op.has_decomposition and (is_empty or op.collective or not (trace or is_claimed(problem, device, scope))):
        if op.derives_gradient and (is_empty or device is None or not (op.runs_fused and device.supports(type(op)))):
            return decomposed(op, inputs, specs)  # The tapes note its parts, so backward need not run them again.
        with untaped():
            outputs = decomposed(op, inputs, specs)
    elif is_empty:
        # Whatever is made from nothing is a sum of no terms, or is itself empty. No solver meets this case.
        zeros = (Fill(spec.shape, const(0, spec.dtype), spec.dtype) for spec in specs)
        outputs = tuple(apply(fill, device=device)[0] for fill in zeros)
    elif trace is None:
        return apply(op, *map(_lying_as, inputs, problem.inputs), device=device)
    else:
        if op.has_decomposition and op.runs_users_code:
            with untaped():  # Nothing uses the nodes that this records, but the trace must guard what that code reads.
                decomposed(op, inputs, specs)
        outputs = _record(trace, op, inputs, specs, device, scope)
    note_on_tapes(op, inputs, outputs)
    return outputs


def _apply_checked(op: Op, inputs: Sequence[Tensor], device: Device | None, scope: Scope) -> tuple[Tensor, ...]:
    """Make a plain call, and raise if it makes a NaN."""
    with untaped(), nans.unchecked():
        outputs = apply(op, *inputs, device=device)
        scope = nans.check_call(op, inputs, outputs, scope)
    with in_scope(scope):
        note_on_tapes(op, inputs, outputs)
    return outputs


def note_on_tapes(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Tell the open tapes of a call. New tensors that were computed out of their sight so get the op's gradient."""
    for tape in open_tapes.get():
        tape._note(op, inputs, outputs, current_scope())


def is_claimed(problem: Problem, device: Device | None, scope: Scope, would_fuse: bool = False) -> bool:
    """Whether a solver of the device takes this problem whole, so that its op need not be decomposed.

    A decomposition that the compiler `would_fuse` can be quicker than the solver. One that runs op by op is not.
    """
    if device is None or not device.supports(type(problem.op)):
        return False
    choice = offered_choice(device, problem, scope)
    return choice is not None and (not would_fuse or device.beats_decomposition(choice))


def decomposed(op: Op, inputs: Sequence[Tensor], specs: Sequence[Spec]) -> tuple[Tensor, ...]:
    """Return an op's outputs by its decomposition, after checking them against the specs from its shape rule."""
    outputs = op.decompose(*inputs)
    if [(y.shape, y.dtype) for y in outputs] != [(spec.shape, spec.dtype) for spec in specs]:
        found, promised = (", ".join(map(str, each)) for each in ([y._spec for y in outputs], specs))
        raise ShapeError(f"the decomposition of {op.name} gives {found}, but its shape rule gives {promised}.")
    return tuple(outputs)


def _pass_bounds_on(op: Op, inputs: Sequence[Tensor], output: Tensor) -> None:
    """Give an output that only copies its inputs' values their bounds: see value_bounds.py."""
    known = hull(inputs[position]._bounds for position in op.copies(*[x._spec for x in inputs]))
    if known is not None:
        output._bounds = known if output.dtype == inputs[0].dtype else known.cast(output.dtype)


def for_contraction(op: Op, inputs: Sequence[Tensor], scope: Scope) -> tuple[Tensor, ...]:
    """Return the operands in the precision that the settings ask for. In plain mode, a cast also reorders."""
    narrow, operands = LOW_PRECISION.get(scope.settings.precision), list(inputs)
    for position, order, needs_cast in _operand_changes(op, narrow is not None, *map(spec_of, inputs)):
        x = inputs[position]
        if order is not None and isinstance(x, Variable):
            reordering.adopt_order(x, order, copied_now)
        if narrow is not None and needs_cast:
            operands[position] = x._converted(narrow, None if tracing.get() else order)
    return tuple(operands)


@functools.lru_cache(maxsize=REMEMBERED_CALLS)
def _operand_changes(op: Op, narrows: bool, *specs: Spec) -> list[tuple[int, Order | None, bool]]:
    """Return each operand that may have to change: its position, the order it lacks, and whether it needs a cast."""
    changes = []
    for position, spec in enumerate(specs):
        needs_cast = narrows and spec.dtype == FLOAT32
        may_adopt = spec.layout == "native" and len(spec.shape) > 2
        order = op.operand_order(position, *specs) if needs_cast or may_adopt else None
        order = None if order is None or spec.in_order(order) == spec else order
        if needs_cast or order is not None:
            changes.append((position, order, needs_cast))
    return changes


def copied_now(x: Tensor, order: Order) -> Tensor:
    """Return a copy in an order, even while a trace is open. The host makes it unless it would have to wait."""
    if not x.device.asynchronous:
        return upload(x.device.read(x._storage, x._spec), x.device, order)
    with untraced(), in_scope(Scope()):
        return x._converted(x.dtype, order)


def reordered(x: Tensor, order: Order | None) -> Tensor:
    """Return `x`, or in plain mode a copy if it is not dense in this order. A trace leaves that to the compiler."""
    return x if order is None or tracing.get() is not None else _lying_as(x, x._spec.in_order(order))


def _lying_as(x: Tensor, spec: Spec) -> Tensor:
    return x if x._spec == spec else x._converted(spec.dtype, spec.order)


def _record(
    trace: Trace, op: Op, inputs: Sequence[Tensor], specs: Sequence[Spec], device: Device | None, scope: Scope
) -> tuple[Tensor, ...]:
    """Add a call to the trace as a node, and return tensors that stand for its outputs."""
    if device is not None:
        trace.place(device)
    values = tuple([trace.read(x) if isinstance(x, Variable) else trace.value_of(x) for x in inputs])
    node = Node(op, values, tuple(map(Value, specs)), scope)
    trace.graph.nodes.append(node)
    return tuple([Tensor._traced(trace, value, device) for value in node.outputs])
