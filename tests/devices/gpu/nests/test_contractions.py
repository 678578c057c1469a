"""The plain nests of convolutions with a prologue and an epilogue, which no library takes."""

import numpy as np
import pytest

import minidl as md
from minidl.codegen.contraction import Contraction, Formula
from minidl.core.reductions import Moments
from minidl.devices.gpu.nests.solver import SmallProducts
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from tests.devices.gpu.candidates import operands, problems
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close
from tests.support.candidates import every_binding


def results(device, problem, arrays):
    """Yield the outputs of each candidate."""
    for binding in every_binding(device, problem, device.context(Scope())):
        inputs, outputs = ([device.allocate(x.nbytes) for x in specs] for specs in (problem.inputs, problem.outputs))
        for written in zip(inputs, problem.inputs, arrays, strict=True):
            device.write(*written)
        binding.bind(problem, inputs, outputs, device.allocate(binding.candidate.workspace_bytes))()
        yield list(map(device.read, outputs, problem.outputs))


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("direction", "reduces"), [(0, True), (1, False), (2, False)])
def test_a_norm_before_a_convolution_leaves_the_padding_zero_and_moments_can_follow(name, direction, reduces):
    if name == "emulated" and COMPILER is None:
        pytest.skip("needs g++")
    core = problems((2, 4, 5, 6), (4, 4, 3, 3), FLOAT32, padding=((1, 1), (1, 1)))[direction]
    first, shift = expr.arg(0, FLOAT32), expr.arg(2, FLOAT32)
    epilogue = Formula(first * 2.0, FLOAT32), Formula(first, FLOAT32, Moments((0, 2, 3)) if reduces else None)
    op = Contraction(core.op, (Formula(expr.call("relu", first + shift), FLOAT32), None), epilogue)
    problem = Problem(op, (*core.inputs, Spec((4, 1, 1), FLOAT32)))
    arrays = operands(problem)
    arrays[2] = np.abs(arrays[2])  # Padding that went through the prologue would then be above 0.
    expected = next(results(md.device("reference"), problem, arrays))
    for outputs in results(EmulatedGpu() if name == "emulated" else md.device(name), problem, arrays):
        for pair in zip(outputs, expected, strict=True):
            assert_close(*pair, 1e-4)


@pytest.mark.parametrize(("side", "is_direct"), [(3, True), (16, True), (32, False)])
def test_a_long_stack_of_tiny_matrices_is_kept_from_the_libraries(side, is_direct):
    gpu, stack = EmulatedGpu(), Spec((10**6, side, side), FLOAT32)
    assert SmallProducts(gpu.emulator).suits(Problem(Matmul(), (stack, stack)), gpu.context(Scope())) == is_direct
