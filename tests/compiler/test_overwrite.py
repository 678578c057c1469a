"""Writing a few rows of a Variable."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.ops.overwrite import overwritten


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


def test_the_cpu_passes_over_no_more_than_the_rows():
    table = md.Variable(np.zeros((4096, 64), np.float32), trainable=False)
    step = md.compile(lambda rows, start: table.assign(overwritten(table, rows, start, 0))[0].sum())
    explanation = step.explain(md.tensor(np.ones((1, 64), np.float32)), md.tensor(np.int64(0)))
    assert explanation.peak_bytes < 1.1 * table.size * 4
    assert [each.algorithm for each in explanation.launches].count("copy of rows") == 1
