"""The generated kernels without a GPU: run on the host against the reference, and compiled by NVRTC."""

import pytest

from tests.devices.gpu.candidates import assert_compiles
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.ops.check import check
from tests.ops.table import ROWS
from tests.support.sampling import sample
from tests.support.tiers import exhaustive_but

pytestmark = pytest.mark.thorough


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize("row", exhaustive_but(ROWS[1::4], ROWS))
def test_generated_kernels_match_the_reference_and_compile(row, pytestconfig):
    device = EmulatedGpu()
    for case in sample(row.cases(), pytestconfig.getoption("--examples") or 1, row.name):
        check(row, device, row.compiles, case)
    assert_compiles(list(device.emulator.libraries))
