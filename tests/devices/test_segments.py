import numpy as np
import pytest

import minidl as md
from minidl.core.dispatch import apply
from minidl.devices.gpu.segments import SegmentSums
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from minidl.ops.indexing import SegmentSum
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.watching import choices_of, poisoned

EMULATED = pytest.param("emulated", marks=pytest.mark.skipif(COMPILER is None, reason="needs g++"))


@pytest.mark.parametrize("name", ["cpu", EMULATED, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "width"), [(FLOAT32, 12), (BFLOAT16, 3), (FLOAT64, 6)], ids=str)
def test_each_row_reaches_only_the_sum_of_its_key(name, dtype, width):
    device = EmulatedGpu(SegmentSums) if name == "emulated" else md.device(name)
    random = np.random.default_rng(0)
    rows, keys = random.integers(-9, 9, (403, width)).astype(FLOAT64), random.integers(40, size=403) ** 2 // 5
    rows[7, 0], keys[100:330] = np.nan, 45
    right, order = np.zeros((310, width)), np.argsort(keys)
    np.add.at(right, keys, rows)
    inputs = md.tensor(rows, device, dtype), md.tensor(keys[order], device), md.tensor(order, device)
    with choices_of(device) as choices, poisoned(device):
        (sums,) = apply(SegmentSum(310), *inputs)
    assert {choice.algorithm for choice in choices} == {"sorted runs"}
    np.testing.assert_array_equal(sums.numpy(), right)
