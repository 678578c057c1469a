"""Writing a few rows of a Variable."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.devices.gpu.indexing.overwrite import RowWriter
from minidl.ops.gathering import overwritten
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu


@pytest.mark.parametrize("check_reads_the_rows", [False, True])
def test_rows_are_written_only_if_a_later_check_passes(device, check_reads_the_rows):
    table = md.Variable(np.zeros((4, 2), np.float32), trainable=False, device=device)

    @md.compile
    def step(rows, start, index):
        table.assign(overwritten(table, rows, start, 0))
        return ops.take(table, index + (table[0, :1].astype("int64") if check_reads_the_rows else 0), 0)

    def call(start, index):
        return step(*(md.tensor(x, device) for x in (np.ones((2, 2), np.float32), np.int64(start), [index]))).numpy()

    assert call(1, 2).tolist() == [[1, 1]]
    with pytest.raises(md.MinidlError, match="outside"):
        call(2, 9)
    assert table.numpy()[:, 0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_passes_over_no_more_than_the_rows(name):
    table = md.Variable(np.zeros((4096, 64), np.float32), trainable=False, device=name)
    step = md.compile(lambda rows, start: table.assign(overwritten(table, rows, start, 0))[0].sum())
    explanation = step.explain(md.tensor(np.ones((1, 64), np.float32), name), md.tensor(np.int64(0), name))
    assert explanation.peak_bytes < 1.1 * table.size * 4
    assert [each.algorithm for each in explanation.launches].count("copy of rows") == 1


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_the_gpus_kernel_drops_the_rows_outside_in_the_emulator(mode):
    device = EmulatedGpu(RowWriter)
    device.selector.solvers[1:] = md.device("reference").selector.solvers
    old, rows = np.arange(60, dtype=np.float32).reshape(2, 5, 6), -np.arange(36, dtype=np.float32).reshape(2, 3, 6)
    table = md.Variable(old, trainable=False, device=device)
    step = mode(lambda rows, start: table.assign(overwritten(table, rows, start, 1)))
    for start in (-(2**62), -2, 1, 4, 2**62):
        table.assign(old)
        step(md.tensor(rows, device), md.tensor(np.int64(start), device))
        expected = [rows[:, n - start] if 0 <= n - start < 3 else old[:, n] for n in range(5)]
        np.testing.assert_array_equal(table.numpy(), np.stack(expected, 1))
