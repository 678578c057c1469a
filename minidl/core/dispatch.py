"""`apply`, the one place where an op is checked, run or recorded, and noted for backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from minidl.core.device import Buffer, Device
from minidl.core.device import device as find_device
from minidl.core.fill import Fill
from minidl.core.op import Composite, Op
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.bounds import hull
from minidl.ir.dtypes import FLOAT32
from minidl.ir.expr import const
from minidl.ir.graph import Node, Value
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import LOW_PRECISION, Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError, DeviceMemoryError


class Listener(Protocol):
    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None: ...

    def _note_assignment(self, variable: Variable) -> None: ...

    def _follows(self, tensor: Tensor) -> bool: ...


open_tapes: ContextVar[tuple[Listener, ...]] = ContextVar("tapes", default=())


@contextmanager
def untaped() -> Iterator[None]:
    token = open_tapes.set(())
    try:
        yield
    finally:
        open_tapes.reset(token)


@contextmanager
def untraced() -> Iterator[None]:
    """Ops inside really run, and no tape sees them."""
    token = tracing.set(None)
    try:
        with untaped():
            yield
    finally:
        tracing.reset(token)


def common_device(inputs: Sequence[Tensor]) -> Device | None:
    """The one device of the inputs. While tracing, stand-ins for NumPy arrays and numbers have none."""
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


def apply(op: Op, *inputs: Tensor, device: Device | None = None) -> tuple[Tensor, ...]:
    """Run an op, or record it if a trace is open. `device` is for ops without inputs."""
    scope = current_scope()
    device = common_device(inputs) or device
    if op.contraction:
        inputs = tuple(_for_contraction(tensor, scope) for tensor in inputs)
    if isinstance(op, Composite):
        with untaped():
            outputs = op.forward(*inputs)
    else:
        problem = Problem(op, tuple([tensor._spec for tensor in inputs]))
        specs = problem.outputs
        trace = tracing.get()
        if inputs and not all(spec.size for spec in problem.inputs):
            # Whatever is made from nothing is a sum of no terms, or is itself empty. No solver meets this case.
            zeros = (Fill(spec.shape, const(0, spec.dtype), spec.dtype) for spec in specs)
            outputs = tuple(apply(fill, device=device)[0] for fill in zeros)
        elif trace is None:
            outputs = _run(problem, inputs, specs, device or find_device("cpu"), scope)
            if inputs and inputs[0]._bounds is not None:
                _pass_bounds_on(op, inputs, outputs[0])
        else:
            outputs = _record(trace, op, inputs, specs, device, scope)
    for tape in open_tapes.get():
        tape._note(op, inputs, outputs, scope)
    return outputs


def _pass_bounds_on(op: Op, inputs: Sequence[Tensor], output: Tensor) -> None:
    known = hull(inputs[position]._bounds for position in op.copies(*[x._spec for x in inputs]))
    if known is not None:
        output._bounds = known if output.dtype == inputs[0].dtype else known.cast(output.dtype)


def _for_contraction(tensor: Tensor, scope: Scope) -> Tensor:
    dtype = LOW_PRECISION.get(scope.settings.precision, FLOAT32) if tensor.dtype == FLOAT32 else tensor.dtype
    return tensor if tensor._spec == Spec(tensor.shape, dtype) else tensor._converted(dtype)


def _run(
    problem: Problem, inputs: Sequence[Tensor], specs: Sequence[Spec], device: Device, scope: Scope
) -> tuple[Tensor, ...]:
    sources = [tensor._storage for tensor in inputs]
    targets: list[Buffer]
    if not problem.op.is_view(*problem.inputs):
        choice = device.choose(problem, scope) if any(spec.size for spec in specs) else None
        targets = [device.allocate(spec.nbytes) for spec in specs]
        if choice is not None:
            with device.exclusive:
                choice, workspace = _with_workspace(choice, device, scope)
                device.bind(choice, sources, targets, workspace)()
            if scope.log is not None:
                scope.log.note(choice, scope, device)
    elif isinstance(inputs[0], Variable):  # a Tensor never changes, so it cannot share a Variable's buffer
        targets = [device.allocate(specs[0].nbytes)]
        device.copy(targets[0], sources[0])
    else:
        targets = sources[:1]
    return tuple([Tensor(spec, device, buffer) for spec, buffer in zip(specs, targets, strict=True)])


def _with_workspace(choice: Choice, device: Device, scope: Scope) -> tuple[Choice, Buffer]:
    """Where memory is short a convolution takes a leaner algorithm, unless its bits must be the same in every run."""
    try:
        return choice, device.allocate(choice.workspace_bytes)
    except DeviceMemoryError:
        if choice.problem.op.direction is None or scope.settings.deterministic or not choice.workspace_bytes:
            raise
    leaner = scope._replace(settings=scope.settings.short_of_memory(choice.workspace_bytes))
    return _with_workspace(device.choose(choice.problem, leaner), device, leaner)


def _record(
    trace: Trace, op: Op, inputs: Sequence[Tensor], specs: Sequence[Spec], device: Device | None, scope: Scope
) -> tuple[Tensor, ...]:
    if device is not None:
        trace.place(device)
    values = tuple([trace.read(x) if isinstance(x, Variable) else trace.value_of(x) for x in inputs])
    node = Node(op, values, tuple(map(Value, specs)), scope)
    trace.graph.nodes.append(node)
    number = bool(inputs) and all(tensor._number for tensor in inputs)
    return tuple([Tensor._traced(trace, value, device, number) for value in node.outputs])
