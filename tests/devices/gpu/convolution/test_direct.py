"""The convolutions that go to a plain nest before any library."""

import pytest

import minidl as md
from minidl.devices.gpu.convolution.direct import DirectConvolutions
from minidl.ir.dtypes import BFLOAT16, FLOAT32
from tests.devices.gpu.candidates import assert_candidates_match, chosen, context_of, problems, solver_of
from tests.devices.gpu.emulator import EmulatedGpu


@pytest.mark.parametrize(
    ("x", "w", "dtype", "wanted"),
    [
        pytest.param((32, 64, 30, 30), (128, 1, 3, 3), BFLOAT16, [True] * 3, id="a depth multiplier"),
        pytest.param((1, 64, 8, 8), (128, 1, 3, 3), BFLOAT16, [False] * 3, id="little work"),
        pytest.param((32, 64, 30, 30), (64, 4, 3, 3), BFLOAT16, [False] * 3, id="groups for tensor cores"),
        pytest.param((32, 64, 30, 30), (64, 4, 3, 3), FLOAT32, [True] * 3, id="exact groups"),
        pytest.param((2, 1, 40, 40, 40), (16, 1, 3, 3, 3), FLOAT32, [False, False, True], id="a small 3-D filter"),
        pytest.param((2, 64, 20, 20, 20), (64, 64, 3, 3, 3), FLOAT32, [False] * 3, id="a large 3-D filter"),
    ],
)
def test_it_takes_tiny_groups_and_the_exact_gradients_of_small_filters_of_volumes(x, w, dtype, wanted):
    device = EmulatedGpu(DirectConvolutions)
    solver, directions = solver_of(device, DirectConvolutions), problems(x, w, dtype, groups=x[1] // w[1])
    assert [solver.suits(problem, context_of(device)) for problem in directions] == wanted


@pytest.mark.gpu
def test_a_depth_multiplier_matches_the_reference():
    device = md.device("cuda")
    for problem in problems((12, 64, 30, 30), (128, 1, 3, 3), BFLOAT16, groups=64):
        assert chosen(device, problem).algorithm.startswith("direct")
        assert_candidates_match(device, DirectConvolutions, problem)
