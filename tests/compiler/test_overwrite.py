"""Writing a few rows of a Variable, or of a tensor that nothing reads afterwards."""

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
@pytest.mark.parametrize("index", [np.s_[5], np.s_[9:2:-3, 1], np.array([7, -1, 7])], ids=str)
def test_an_update_of_a_variable_passes_over_no_more_than_its_rows(name, index):
    table, right = md.Variable(np.zeros((4096, 64), np.float32), trainable=False, device=name), np.zeros((4096, 64))
    step, value = md.compile(lambda value: table.assign(table.at[index].add(value))[0]), md.tensor(2.0, name)
    assert step.explain(value).peak_bytes < 1.1 * table.size * 4
    step(value)
    np.add.at(right, index, 2)
    np.testing.assert_array_equal(table.numpy(), right)


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_chain_of_updates_shares_one_buffer_and_leaves_its_argument(name):
    @md.compile
    def updated(x, at):
        first = x.at[at].set(1)
        return first.at[at + 1].set(2).at[at[0], 1].add(3)

    x, at = md.tensor(np.zeros((5000, 63), np.float32), name), md.tensor([4998, 0], name)
    right = x.at[at].set(1).at[at + 1].set(2).at[4998, 1].add(3)
    np.testing.assert_array_equal(updated(x, at).numpy(), right.numpy())
    assert updated.explain(x, at).arena_bytes < 2.1 * x.size * 4
    assert not x.numpy().any()


def test_an_update_from_an_integer_argument_on_is_traced_once(device):
    @md.compile
    def updated(x, t):
        return x.at[:, t : t + 2].add(x[:, t : t + 2])

    for t in range(5):
        right = np.ones((2, 6))
        right[:, t : t + 2] = 2
        np.testing.assert_array_equal(updated(md.tensor(np.ones((2, 6)), device), t).numpy(), right)
    assert updated._traces <= 2


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_the_gpus_kernel_drops_the_rows_outside_in_the_emulator(mode):
    device = EmulatedGpu(RowWriter)
    device.selector.solvers[1:] = md.device("reference").selector.solvers
    old, rows = np.arange(60, dtype=np.float32).reshape(2, 5, 6), -np.arange(36, dtype=np.float32).reshape(2, 3, 6)
    table = md.Variable(old, trainable=False, device=device)
    step = mode(lambda rows, start: table.assign(overwritten(table, rows, start, 1)))
    for places in (-(2**62), -2, 1, 4, 2**62, [4, -1, 0], [5, 3, 1]):
        table.assign(old)
        step(md.tensor(rows, device), md.tensor(np.array(places), device))
        sources = list(places + np.arange(3) * np.isscalar(places))
        expected = [rows[:, sources.index(n)] if n in sources else old[:, n] for n in range(5)]
        np.testing.assert_array_equal(table.numpy(), np.stack(expected, 1))
