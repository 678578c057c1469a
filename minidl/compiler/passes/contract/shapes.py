"""Which nodes an epilogue can hold, going by how their values lie, and what they become before a reshape."""

from dataclasses import replace

from minidl.codegen.fused import REDUCTIONS
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape
from minidl.core.reductions import Moments, Reduce
from minidl.ir.graph import Node, Value
from minidl.ir.spec import Spec


def lies_like(a: Spec, b: Spec) -> bool:
    """Whether two specs differ at most in their types."""
    return a.shape == b.shape and a.layout == b.layout and a.bits == b.bits


def shape_before_reshape(operand: Spec, reshaped: Spec, result: Spec) -> tuple[int, ...] | None:
    """Return the shape in which an operand broadcasts to `result` as it does to `reshaped`, if a view can have it."""
    if lies_like(operand, reshaped):
        return result.shape
    along_last_axis = operand.shape[-1:] == reshaped.shape[-1:] == result.shape[-1:] == (operand.size,)
    return () if operand.size == 1 else (operand.size,) if along_last_axis and operand.is_dense else None


def reduction_before_reshape(node: Node, result: Spec) -> Reduce | Moments | None:
    """Return the reduction of `result` that gives what a node's does of it, perhaps reshaped, if there is one."""
    assert isinstance(node.op, REDUCTIONS)
    shape = node.inputs[0].spec.shape
    if shape == result.shape:
        return node.op
    keeps_columns = shape[-1:] == result.shape[-1:] and node.op.axes == tuple(range(len(shape) - 1))
    return replace(node.op, axes=tuple(range(len(result.shape) - 1))) if keeps_columns else None


def is_in_step(node: Node, inside: set[Value], result: Spec) -> bool:
    """Whether each element of a node's output lies where the element of the core's result that it comes from does."""
    output = node.outputs[0].spec
    if isinstance(node.op, Reshape):
        return node.is_view and result.layout == output.layout == "native" and node.inputs[0] in inside
    if not isinstance(node.op, Elementwise):
        return False
    own, others = ([x.spec for x in node.inputs if (x in inside) == wanted] for wanted in (True, False))
    in_step = all(lies_like(spec, output) for spec in own)
    reshaped = output.shape != result.shape
    return in_step and not (reshaped and any(shape_before_reshape(x, output, result) is None for x in others))
