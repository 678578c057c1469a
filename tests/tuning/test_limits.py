"""On real devices: the limit holds, slices give the whole's result, and determinism ignores what was measured."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl as md
from minidl import layers
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from minidl.ir.scope import PREFERENCES, Scope
from minidl.tuning import contraction_oracle, database, measure
from minidl.tuning.slices import Sliced
from minidl.tuning.solver import Binding, plain
from tests.devices.gpu.candidates import geometries, in_float64, operands, problems, run
from tests.support.arrays import assert_within_rounding, normal

anywhere = pytest.mark.parametrize("name", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@st.composite
def drawn_problems(draw, dtype):
    (kernel, size, options), groups = draw(geometries()), draw(st.integers(1, 2))
    batch, inputs, outputs = (draw(st.integers(1, most)) for most in (9, 5, 5))
    return problems(
        (batch, inputs * groups, *size), (outputs * groups, inputs, *kernel), dtype, groups=groups, **options
    )


@given(drawn_problems(FLOAT64))
def test_the_oracle_agrees_with_the_reference_on_the_whole_batch(drawn):
    for problem in drawn:
        few = contraction_oracle.operands(problem)
        whole = [np.resize(a, [s.shape[i] for i in (0, 2, 3, 1)]) for a, s in zip(few, problem.inputs, strict=True)]
        exact = in_float64(problem, [array.transpose(0, 3, 1, 2) for array in whole]).transpose(0, 2, 3, 1)
        np.testing.assert_allclose(
            np.resize(contraction_oracle.results(problem, few)[0], exact.shape), exact, atol=1e-12
        )


@anywhere
@settings(max_examples=10)
@given(geometries(), st.integers(1, 9), st.sampled_from([3, 16]), st.sampled_from(PREFERENCES), st.integers(0, 19))
@pytest.mark.thorough
def test_the_workspace_really_allocated_never_passes_the_limit(name, geometry, batch, channels, prefer, power):
    (kernel, size, options), device, limit = geometry, md.device(name), 2**power - 1
    layer, x = layers.Convolution(16, kernel, bias=False, **options).to_device(device), normal(batch, channels, *size)
    allocated, allocate = [], device.allocate
    device.selector.forget()
    with (
        mock.patch.object(device, "allocate", lambda n: allocated.append(n) or allocate(n)),
        md.settings(prefer=prefer, workspace_byte_limit=limit),
    ):
        dx, _ = layer.backward(y := layer(x))
    plans, limit = layer.plans().values(), 0 if prefer == "no_workspace" else limit
    tensors = {spec.nbytes for plan in plans for spec in plan.problem.inputs}
    guards = 2 * measure.GUARD_BYTES if prefer == "autotune" else 0
    assert max((n for n in allocated if not {n, n - guards} & tensors), default=0) <= limit + guards
    assert all(plan.workspace_bytes <= limit and plan.workspace_bytes in {0, *allocated} for plan in plans)
    layer.to_device("reference")
    assert_within_rounding(y.numpy(), layer(x).numpy().astype(FLOAT64), x.size, "forward")
    assert_within_rounding(dx.numpy(), layer.backward(y.numpy())[0].numpy().astype(FLOAT64), x.size, "backward")


@pytest.mark.parametrize("name", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("batch", [2, 37])
def test_every_slicing_gives_the_result_of_the_whole_batch_and_can_be_restored(name, dtype, batch):
    device, ran = md.device(name), set()
    context = device.context(Scope())
    for problem in problems((batch, 3, 24, 21), (8, 3, 3, 3), dtype, stride=(2, 1)):
        arrays = operands(problem)
        exact = in_float64(problem, arrays)
        for solver in device.selector.searchable(problem, context, Scope()):
            for candidate in solver.candidates(problem, context) if isinstance(solver, Sliced) else ():
                got = run(device, problem, Binding(solver, candidate, context), arrays)
                np.testing.assert_allclose(
                    got.astype(FLOAT64), exact, atol=abs(exact).max() * measure.TOLERANCES[dtype] / 3
                )
                assert (
                    solver.restore(problem, context, candidate.algorithm, plain(candidate.configuration)) == candidate
                )
                ran.add(problem.op.direction)
    assert len(ran) == 3 or (name == "cuda" and (dtype == FLOAT32 or "forward" in ran))


def test_a_sliced_filter_gradient_is_summed_in_fp32():
    """Added up in bf16, 512 ones would stop at 256."""
    layer = layers.Convolution(1, 1, bias=False, workspace_byte_limit=256 + 512).to_device("reference")
    with md.settings(precision="bf16"):
        y = layer(np.ones((512, 1, 1, 128), np.float32))
        _, gradients = layer.backward(md.tensor(np.full(y.shape, 1 / 128), "reference", y.dtype))
    assert layer.plans()["backward_filter"].algorithm == "im2col, in slices of 1"
    assert gradients[layer.weight].item() == 512


TRAIN = """
import hashlib, sys, numpy as np, minidl as md
md.seed(0)
model = md.models.resnet18(classes=10).to_device(sys.argv[1])
model.setup((3, 32, 32))
sgd, random = md.optim.SGD(model.parameters(), 0.01, 0.9), np.random.default_rng(0)
x, labels = random.standard_normal((4, 3, 32, 32), np.float32), random.integers(10, size=4)

@md.compile
def step(x, labels):
    with md.Tape() as tape:
        loss = md.ops.cross_entropy(model(x), labels)
    sgd.step(tape.gradients(loss))

if sys.argv[2] == "tuned":
    with md.settings(prefer="autotune"):
        step.explain(x, labels)
with md.settings(deterministic=True):
    for _ in range(3):
        step(x, labels)
print(hashlib.sha256(b"".join(value.tobytes() for value in model.state_dict().values())).hexdigest())
"""


@pytest.mark.exhaustive
def test_deterministic_training_gives_the_same_bits_with_a_full_database_and_with_none(device, cache_folder):
    def train(mode):
        return subprocess.check_output([sys.executable, "-c", TRAIN, device.name, mode])

    assert train("plain") == train("tuned")
    assert len(database.users_database().records()) > 30
