"""Tracing an imported model, to find parts that do not fit and to learn whether it takes any batch size."""

import itertools
import math
from contextlib import suppress
from typing import Any

import numpy as np

from minidl.core.device import device as find_device
from minidl.core.dispatch import untraced
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Value
from minidl.ir.spec import Spec
from minidl.onnx.importer.plan import Plan
from minidl.onnx.importer.running import Pass, Values
from minidl.onnx.importer.steps import Step
from minidl.onnx.operators.sequences import TensorList
from minidl.onnx.operators.table import DynamicError
from minidl.support.errors import ArgumentError, MinidlError, ShapeError


def _other_batch(batch: int) -> int:
    """Return a batch size to compare with the file's own. It is a prime, so that no other sizes multiply to it."""
    return 103 if batch == 101 else 101


def examine(plan: Plan, variables: dict[str, Variable]) -> None:
    """Trace a model, and lift the batch size that its exporter fixed if every value grows in step with another."""
    shapes = [each.shape for each in plan.inputs if each.shape and None not in each.shape[1:]]
    if not plan.compiles or not shapes or len(shapes) < len(plan.inputs):
        return
    try:
        values = _traced_values(plan, variables, [(shape[0] or 1, *shape[1:]) for shape in shapes])
    except DynamicError:
        plan.compiles = False
        return
    except (ShapeError, ArgumentError):
        if all(shape[0] for shape in shapes):
            raise
        return  # The model may need an open axis to be longer, as one that takes its 5 best rows does.
    batch = shapes[0][0]
    has_lists = any(isinstance(value, TensorList) for value in values.values())
    if batch is None or has_lists or any(shape[0] != batch for shape in shapes):
        return
    with suppress(MinidlError):
        for step in plan.steps:
            _leave_batch_open(step, plan.constants, values, batch)
        others = _traced_values(plan, variables, [(_other_batch(batch), *shape[1:]) for shape in shapes])
        outputs_follow = all(others[y].shape == (_other_batch(batch), *values[y].shape[1:]) for y in plan.outputs)
        steps_follow = all(_follows(step, values, others, batch) for step in plan.steps)
        if outputs_follow and steps_follow and _keeps_samples_apart(plan, values, others, batch):
            for n, shape in enumerate(shapes):
                plan.inputs[n] = plan.inputs[n]._replace(shape=(None, *shape[1:]))


def _traced_values(plan: Plan, variables: dict[str, Variable], shapes: list[Any]) -> Values:
    trace, run = Trace(), Pass(plan.constants | variables, find_device("cpu"), None, False)
    for each, shape in zip(plan.inputs, shapes, strict=True):
        run.values[each.name] = Tensor._traced(trace, Value(Spec(shape, each.dtype)), run.device)
    with untraced():
        tracing.set(trace)
        for step in plan.steps:
            run.take(step)
    return run.values


def _leave_batch_open(step: Step, constants: Values, values: Values, batch: int) -> None:
    """Where a step is given a shape that begins with the batch size, as its operand's does, have it keep that axis."""
    keyword = {"Reshape": "shape", "Resize": "sizes"}.get(step.op_type)
    if keyword not in step.named or "axes" in step.attributes or step.named[keyword] not in constants:
        return
    target = constants[step.named[keyword]].tolist()
    if 0 in target or target[:1] != [batch] or values[step.operands[0]].shape[:1] != (batch,):
        return
    step.named = {}
    if step.op_type == "Reshape":
        step.attributes = {"shape": [0, *target[1:]]}
    else:
        step.attributes |= {"sizes": target[1:], "axes": range(1, len(target))}


def _follows(step: Step, values: Values, others: Values, batch: int) -> bool:
    """Whether a step does for the other batch what it does for the file's own."""
    if all(others[x].shape == values[x].shape for x in step.values_read):
        return True
    if step.subgraphs:  # Their own steps may hold the batch size in any way.
        return False
    if step.op_type.startswith("Gather"):  # Positions among the samples were worked out for the file's batch.
        x, axis = step.operands[0], step.attributes.get("axis", step.attributes.get("batch_dims", 0))
        if others[x].shape[axis] != values[x].shape[axis]:
            return False
    if step.op_type.startswith("Scatter") and others[step.operands[1]].shape == values[step.operands[1]].shape:
        return False
    return all(others[y].size * batch == values[y].size * _other_batch(batch) for y in step.outputs)


def _keeps_samples_apart(plan: Plan, values: Values, others: Values, batch: int) -> bool:
    """Whether each row of the outputs comes from its own sample, which the sizes alone do not show.

    A reshape may join the batch to other axes, so a value's growing axis runs through the samples one or more times.
    """

    def growing_axis(name: str) -> int:
        sizes = itertools.zip_longest(values[name].shape, others[name].shape)
        return [own == other for own, other in sizes].index(False)

    runs = {each.name: 1 for each in plan.inputs}
    for step in plan.steps:
        if not (grown := [x for x in step.values_read if x in runs]):
            continue
        x, count = grown[0], runs[grown[0]]
        if any(
            runs[each] != count or _works_along(step, growing_axis(each), others[each].ndim, others) for each in grown
        ):
            return False
        if step.op_type in ("Reshape", "Flatten"):
            y = step.outputs[0]
            before, after = (math.prod(others[each].shape[: growing_axis(each)]) for each in (x, y))
            count, rest = divmod(count * before, after or 1)
            if rest or not count or others[y].shape[growing_axis(y)] % (count * _other_batch(batch)):
                return False
        runs |= {y: count for y in step.outputs if others[y].shape != values[y].shape}
    return all(runs.get(y, 1) == 1 for y in plan.outputs)


def _works_along(step: Step, axis: int, rank: int, values: Values) -> bool:
    """Whether a step mixes or reorders the values along this axis of an operand."""
    given = step.attributes | {key: values[name] for key, name in step.named.items()}
    if step.op_type == "Tile":
        return bool(given["repeats"][axis] != 1)
    if step.op_type == "Slice":
        steps = zip(given.get("axes", range(rank)), given.get("steps", ()), strict=False)
        return any(along % rank == axis and size != 1 for along, size in steps)
    if "axis" not in given or step.op_type.startswith(("Flatten", "Gather", "Scatter", "Quantize", "Dequantize")):
        return False
    first = np.reshape(given["axis"], ()) % rank
    takes_the_rest = step.op_type in ("LayerNormalization", "RMSNormalization") or given.get("opset", 13) < 13
    return bool(first <= axis if takes_the_rest else first == axis)
