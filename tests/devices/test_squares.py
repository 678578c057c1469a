import numpy as np
import pytest

import minidl as md
from minidl.core.dispatch import apply
from minidl.core.sum_of_squares import SumOfSquares, sum_of_squares
from minidl.devices.gpu.sum_of_squares import CHUNK, SumsOfSquares
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.watching import choices_of, poisoned

EMULATED = pytest.param("emulated", marks=[pytest.mark.thorough, pytest.mark.skipif(not COMPILER, reason="needs g++")])


@pytest.mark.parametrize("name", [EMULATED, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT64], ids=str)
def test_every_element_counts_once(name, dtype):
    device = EmulatedGpu(SumsOfSquares) if name == "emulated" else md.device(name)
    random = np.random.default_rng(0)
    arrays = [random.integers(1, 9, shape).T for shape in [(), (3,), (CHUNK,), (7, 5), (2 * CHUNK + 1027,)]]
    inputs = [md.tensor(array, device, dtype) for array in arrays]
    with choices_of(device) as choices, poisoned(device):
        (total,) = apply(SumOfSquares(), *inputs)
    assert {choice.algorithm for choice in choices} == {"many tensors"}
    assert total.item() == sum((array**2).sum() for array in arrays)


@pytest.mark.parametrize("name", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_number_of_tensors_of_any_types_and_strides(name):
    x = md.tensor(np.full((3, 4), 2, "float32"), name)
    assert sum_of_squares([x] * 300 + [x[:0], x[:, ::2], x[1, 1:], x.astype("float16")]).item() == 4 * (3600 + 21)
