"""The filter's gradient as one product with the unfolded output's."""

import numpy as np
import pytest

import minidl as md
from minidl.devices.gpu.convolution.unfolded import Unfolded
from minidl.devices.gpu.nests.solver import Generated
from minidl.ir.dtypes import FLOAT32
from tests.devices.gpu.candidates import first_result, in_float64, operands, problems, solver_of
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("outputs", [3, pytest.param(1, marks=pytest.mark.gpu)])
def test_it_matches_the_reference_and_keeps_an_infinity_to_its_own_taps(name, outputs):
    if name == "emulated" and COMPILER is None:
        pytest.skip("needs g++")
    device = md.device(name) if name == "cuda" else EmulatedGpu(lambda runner: Unfolded(runner, Generated(runner)))
    problem = problems((2, 6, 7, 9), (outputs, 6, 5, 3), FLOAT32, padding=((2, 1), (0, 4)), dilation=(1, 2))[2]
    x, dy = operands(problem)
    x[0, 1, 0, 0], dy = np.inf, abs(dy) + 1
    got, exact = first_result(device, solver_of(device, Unfolded), problem, [x, dy]), in_float64(problem, [x, dy])
    assert np.isfinite(exact[:, 1]).any()
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5)
