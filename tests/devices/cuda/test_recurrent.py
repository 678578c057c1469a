"""The kernels that run all the steps of a recurrent layer, against the reference."""

import numpy as np
import pytest

import minidl as md
from minidl.core.dispatch import apply
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS
from minidl.ops.recurrent import CELLS, RecurrentSteps
from tests.support.arrays import normal
from tests.support.watching import choices_of, poisoned

CASES = [  # The op, its type, and its steps, batch and width.
    (RecurrentSteps("lstm", False, False, False), BFLOAT16, 9, 16, 256),
    (RecurrentSteps("lstm", True, False, True), FLOAT16, 5, 11, 75),
    (RecurrentSteps("gru", False, True, True), FLOAT16, 6, 3, 300),
    (RecurrentSteps("gru", True, True, False), BFLOAT16, 1, 9, 512),
    (RecurrentSteps("tanh", False, False, False), FLOAT16, 2, 1, 7),
]


def operands(op, dtype, steps, batch, width):
    cell = CELLS[op.cell]
    rows = cell.gates * width
    arrays = [normal(steps, batch, rows).astype(dtype), (normal(rows, width, seed=1) / width**0.5).astype(dtype)]
    arrays += [normal(rows, seed=2)] * op.has_bias + [normal(batch, width, seed=3 + n) for n in range(cell.states)]
    return arrays + [normal(steps, batch, 1, seed=5) > -0.5] * op.is_masked


def results_and_gradients(op, used, wanted):
    """A function that gives the results, and some inputs' gradients for a loss that uses some of the results."""

    def function(*inputs):
        floats = [x for x in inputs if x.dtype in FLOATS][wanted]
        with md.Tape() as tape:
            results = apply(op, *(tape.watch(x) if x.dtype in FLOATS else x for x in inputs))[: op.result_count]
            loss = sum((y * normal(*y.shape, seed=7)).sum() for y in results[used])
        return [*results, *tape.gradients(loss, floats).values()]

    return function


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].cell}-{case[-1]}")
def test_the_kernels_match_the_reference(case, mode):
    (op, dtype, *_), device, arrays = case, md.device("cuda"), operands(*case)
    exact = [md.tensor(x.astype(FLOAT64) if x.dtype in FLOATS else x, "reference") for x in arrays]
    for used, wanted in ((np.s_[:], np.s_[:]), (np.s_[:1], np.s_[1:2]), (np.s_[-1:], np.s_[:1])):
        function = results_and_gradients(op, used, wanted)
        with poisoned(device), choices_of(device) as choices:
            found = mode(function)(*(md.tensor(x, device) for x in arrays))
        if int(device.runtime.compiler.target.architecture[3:]) >= 90:
            assert any(choice.algorithm == "persistent" for choice in choices)
        for got, right in zip(found, function(*exact), strict=True):
            error = np.linalg.norm(got.numpy().astype(FLOAT64) - right.numpy())
            assert error <= (0.01 if dtype == BFLOAT16 else 0.002) * np.linalg.norm(right.numpy())


@pytest.mark.gpu
def test_without_workspace_backward_is_a_loop():
    (op, *_), device = CASES[0], md.device("cuda")
    inputs = [md.tensor(x, device) for x in operands(*CASES[0])]
    with md.settings(prefer="no_workspace"):
        launches = md.compile(results_and_gradients(op, np.s_[:], np.s_[:])).explain(*inputs).launches
    assert not any(each.workspace_bytes for each in launches if each.algorithm == "persistent")
    assert any(each.engine == "control" for each in launches)


@pytest.mark.thorough
def test_the_kernels_compile():
    nvrtc = pytest.importorskip("minidl.devices.cuda.nvrtc")
    from minidl.devices.cuda.recurrent import _source

    compiler = nvrtc.Nvrtc(nvrtc.nvidia_target("sm_90", 132))
    assert compiler.compile(_source(CASES[2][0], 40, FLOAT16, FLOAT32))
