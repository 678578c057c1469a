"""Batches of like kernels, on a GPU whose kernels take only short arguments."""

from unittest import mock

import numpy as np
import pytest

import minidl as md
from tests.devices.gpu.emulator import COMPILER, TARGET, EmulatedGpu
from tests.support.watching import poisoned


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_a_batch_is_cut_into_launches_whose_arguments_fit():
    device = EmulatedGpu(target=TARGET._replace(argument_bytes=1024))
    arrays = [np.arange(3000 + 8 * n, dtype=np.float32) for n in range(32)]
    with poisoned(device), mock.patch.object(device.emulator, "launcher", wraps=device.emulator.launcher) as launcher:
        results = md.compile(lambda xs: [x * 2 + 1 for x in xs])([md.tensor(array, device) for array in arrays])
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result.numpy(), array * 2 + 1)
    assert {len(call.args[4]) for call in launcher.call_args_list} == {31 * 32 + 8, 32 + 8}
