"""How many bytes a launch has to move, and from that, roughly how long it takes."""

from collections import Counter

from minidl.codegen.fused import Batch, Fused, numbered, specs_within
from minidl.compiler.passes.fusion.traffic import LAUNCH_BYTES
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.movement import View
from minidl.ir.graph import Node, Value
from minidl.ir.operation import Problem
from minidl.ops.gathering import Gather
from minidl.ops.products import UsedLines

# About so many operations of a contraction take the time of moving one byte.
ON_A_CPU, ON_A_GPU, ON_TENSOR_CORES = 8, 20, 250


def estimated_time(node: Node, device: Device) -> float:
    """Return roughly how long a node takes, as the bytes that memory could deliver meanwhile."""
    operations = node.problem.operations
    if not device.asynchronous:
        return bytes_moved(node) + operations / ON_A_CPU + LAUNCH_BYTES / 64
    rate = ON_A_GPU if node.scope.settings.precision == "fp32" else ON_TENSOR_CORES
    return bytes_moved(node) + operations / rate + LAUNCH_BYTES


def bytes_moved(node: Node) -> int:
    """Return the least traffic with which a node can run: what it reads of each input, once, and each output."""
    read = Counter[Value]()
    for value, count in zip(node.inputs, _elements_read(node.problem), strict=True):
        read[value] += count
    inputs = sum(min(x.spec.distinct_bytes, count * x.spec.dtype.itemsize) for x, count in read.items())
    return inputs + sum(y.spec.distinct_bytes for y in node.outputs)


def _elements_read(problem: Problem) -> list[int]:
    """Return, for each input, at most how many of its elements the outputs depend on."""
    if isinstance(problem.op, Batch):
        return [count for part in problem.op.parts for count in _elements_read(part)]
    if isinstance(problem.op, UsedLines):  # Its solver looks at the gradient only where the factor is not finite.
        return [problem.inputs[0].size, 0]
    fused = Fused.of(problem)
    specs = specs_within(fused, problem.inputs)
    needed = Counter({number: specs[number].size for number in fused.outputs})
    for member, results in reversed(numbered(fused, problem.inputs)):
        count = min(needed[results[0]], specs[results[0]].size)
        reads_one_each = isinstance(member.op, View | Elementwise | Gather)
        for number in member.inputs:
            needed[number] += count if reads_one_each else specs[number].size
    return [needed[number] for number in range(len(problem.inputs))]
