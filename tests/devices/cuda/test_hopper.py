"""Products with generated epilogues on Hopper's tensor cores, against the reference."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.codegen.contraction import Contraction, Formula
from minidl.core.reductions import Moments, Reduce
from minidl.ir import expr
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.tuning.solver import Binding
from tests.devices.attention_cases import Case, assert_matches_decomposition, results
from tests.devices.gpu.candidates import operands, solver_of
from tests.support.arrays import assert_close_to_scale, normal
from tests.support.candidates import every_binding
from tests.support.watching import choices_of, poisoned

pytest.importorskip("cuda.bindings.nvrtc")
from minidl.devices.cuda.hopper.products import HopperProducts
from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target


def problem_of(rows, inner, columns, dtype=BFLOAT16, transposed=(False, False), by_columns=False):
    """A product whose epilogue reads a value for each column, element and row, and has every kind of output."""
    shapes, axis = [(rows, inner), (inner, columns)], int(by_columns)
    a, b = (
        Spec.dense(shape, dtype, (1, 0) if flag else (0, 1)) for shape, flag in zip(shapes, transposed, strict=True)
    )
    core = Matmul((1, 0) if by_columns else (0, 1))
    others = Spec((columns,), FLOAT32), core.infer(a, b)[0], Spec((rows, 1), FLOAT32)
    product, bias, gate, scale = (expr.arg(position, FLOAT32) for position in (0, 2, 3, 4))
    gated = (product + bias) * expr.call("sigmoid", gate) * scale
    epilogue = (
        *(Formula(product, dtype), Formula(gated, FLOAT32), Formula(gate > 0, BOOL)),
        *(Formula(gated, FLOAT32, Reduce("sum", (axis,), FLOAT32)), Formula(product, dtype, Moments((axis,)))),
    )
    return Problem(Contraction(core, (None, None), epilogue), (a, b, *others))


def outputs_of(device, problem, binding, arrays):
    with poisoned(device):
        inputs, outputs = ([device.allocate(x.nbytes) for x in specs] for specs in (problem.inputs, problem.outputs))
        workspace = device.allocate(binding.candidate.workspace_bytes)
    for written in zip(inputs, problem.inputs, arrays, strict=True):
        device.write(*written)
    with device.exclusive:
        binding.bind(problem, inputs, outputs, workspace)()
    return [device.read(*each).astype(np.float32) for each in zip(outputs, problem.outputs, strict=True)]


@pytest.fixture
def hopper():
    device = md.device("cuda")
    if "sm_90" not in device.hardware:
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        *(problem_of(328, 200, 520, transposed=pair) for pair in itertools.product((False, True), repeat=2)),
        problem_of(9001, 72, 1032, FLOAT16, (False, True)),  # A block takes several tiles.
        problem_of(65, 1000, 64),
        problem_of(264, 64, 301, transposed=(False, True), by_columns=True),
    ],
    ids=lambda problem: " ".join(f"{x} {x.describe_layout()}" for x in problem.inputs[:2]),
)
def test_every_kind_of_output_is_the_references_at_ragged_edges(hopper, problem):
    reference, arrays = md.device("reference"), operands(problem)
    oracle = next(iter(every_binding(reference, problem, reference.context(Scope()))))
    expected = outputs_of(reference, problem, oracle, arrays)
    solver, context = solver_of(hopper, HopperProducts), hopper.context(Scope())
    binding = Binding(solver, next(solver.candidates(problem, context)), context)
    for pair in zip(outputs_of(hopper, problem, binding, arrays), expected, strict=True):
        assert_close_to_scale(*pair, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "gated"])
def test_an_mlps_activation_and_its_gradient_need_no_launch_of_their_own(hopper, activation):
    gate, up, down = (layers.Dense(width).to_device(hopper) for width in (1024, 1024, 256))
    x = md.tensor(normal(8, 1000, 256), hopper)

    def step(x):
        with md.settings(precision="bf16"), md.Tape() as tape:
            hidden = ops.gelu(up(x)) if activation == "gelu" else ops.silu(gate(x)) * up(x)
            loss = (down(hidden).astype("float32") * x).sum()
        return list(tape.gradients(loss).values())

    expected, compiled = step(x), md.compile(step)
    assert sum("Hopper" in launch.algorithm for launch in compiled.explain(x).launches) == 2
    for pair in zip(compiled(x), expected, strict=True):
        assert_close_to_scale(*pair, 2**-6)


SHORT = {
    "patches": (Case(197, 197, 64, 64, 12, 12, 12), BFLOAT16),
    "few keys": (Case(300, 50, 64, 64, 140, 1, 1, wanted=(1,)), FLOAT16),
    "causal": (Case(256, 256, 64, 64, 1, 70, 70, is_causal=True), BFLOAT16),
    "later keys": (Case(77, 150, 64, 64, 35, 4, 4, is_causal=True, filling=np.nan), BFLOAT16),
    "unused queries": (Case(140, 130, 64, 64, 35, 2, 2, filling=np.nan, used=1), BFLOAT16),
    "padding": (Case(200, 210, 64, 64, 25, 6, 6, "ragged"), BFLOAT16),
    "causal padding": (Case(130, 130, 64, 64, 70, 1, 1, "ragged", is_causal=True), FLOAT16),
    "padding of NaN": (Case(70, 70, 64, 64, 35, 2, 2, "padding", filling=np.nan), BFLOAT16),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), SHORT.values(), ids=SHORT)
def test_the_gradients_of_short_attention_match_the_decomposition(hopper, case, dtype, mode):
    with choices_of(hopper) as choices, poisoned(hopper):
        found = results(case, hopper, dtype, mode)
    assert "whole heads" in {choice.algorithm for choice in choices}
    assert_matches_decomposition(case, dtype, found)


@pytest.mark.thorough
def test_the_kernel_compiles_without_a_gpu():
    target, problem = nvidia_target("sm_90", 2), problem_of(512, 256, 512)
    solver = HopperProducts(SimpleNamespace(target=target))
    assert solver.suits(problem, None)
    source = solver.sources(problem, None, next(solver.candidates(problem, None)))[0]
    assert Nvrtc(target).compile(source).startswith(b"\x7fELF")
