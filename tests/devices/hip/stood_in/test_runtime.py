"""Memory, graphs and DLPack on the `hip` device."""

import gc

import numpy as np
import pytest

import minidl as md
from minidl.devices.hip import dlpack
from minidl.ir.dtypes import BFLOAT16, UINT8
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError, DeviceMemoryError
from tests.devices.hip.conftest import unchecked


def test_running_out_of_memory_is_an_error_that_loses_nothing(gpu):
    x = md.tensor([1.0, 2.0], gpu)
    for nbytes in (2**40, 2**70):
        with pytest.raises(DeviceMemoryError, match="cannot allocate"):
            gpu.allocate(nbytes)
    assert (x + 1).tolist() == [2, 3]


def test_pinned_bytes_are_sent(gpu):
    pinned, buffer = gpu.pinned(1000), gpu.allocate(1000)
    pinned[:] = np.arange(1000) % 251
    gpu.send(buffer, pinned)
    gpu.await_sent()
    np.testing.assert_array_equal(gpu.read(buffer, Spec((1000,), UINT8)), pinned)


def test_two_gpus_take_turns(stand_in):
    x = md.tensor([1.0, 2.0], unchecked(0))
    y = (x + 1).to_device(unchecked(1))
    assert ((y + 1).tolist(), (x + 1).tolist()) == ([3, 4], [2, 3])


def test_a_dropped_graph_lasts_until_it_has_run(gpu, stand_in):
    gc.collect()
    before, function = stand_in.live_graphs(), md.compile(lambda x: x * 2 + 1)
    results = [function(md.tensor([float(n)], gpu)) for n in range(3)]
    assert stand_in.live_graphs() > before
    del function
    gc.collect()
    assert [result.item() for result in results] == [1, 3, 5]
    assert stand_in.live_graphs() == before


def test_a_profile_times_each_launch(gpu):
    report = md.compile(lambda x: (x * 2).sum()).explain(md.tensor(np.ones(100, "f"), gpu), profile=True)
    assert all(launch.seconds > 0 for launch in report.launches)


def test_tf32_is_refused(gpu):
    x = md.tensor(np.ones((4, 4), "f"), gpu)
    with md.settings(precision="tf32"), pytest.raises(DeviceError, match="no tf32"):
        x @ x


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16, "int64"], ids=str)
def test_dlpack_shares_memory_both_ways(dtype, device):
    x = md.tensor(np.arange(24).reshape(4, 6), device, dtype).T
    assert x.__dlpack_device__() == (10, device.runtime.index)
    shared = md.from_dlpack(x)
    assert (shared.device, shared.dtype, shared._storage.address) == (device, x.dtype, x._storage.address)
    del x
    md.tensor(np.zeros((4, 6)), device, dtype)  # This would take the memory, if that had been freed.
    assert shared.tolist() == np.arange(24).reshape(4, 6).T.tolist()


def test_a_reversed_or_misaligned_array_is_copied(device):
    x = md.tensor(np.arange(24, dtype=np.float32).reshape(4, 6), device)
    described = np.asarray(dlpack.Addressed(x._storage.address, 96, x)).view(np.float32).reshape(4, 6)
    for index in (np.s_[::-1, ::2], np.s_[1:, 1:]):
        copy = md.from_dlpack(dlpack.Exported(described[index], device.runtime.index))
        np.testing.assert_array_equal(copy.numpy(), x.numpy()[index])
