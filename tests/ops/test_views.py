"""The op table, fed with transposed, sliced, reversed and broadcast inputs."""

import numpy as np
import pytest

import minidl as md
from minidl.ir.dtypes import FLOATS
from tests.ops.check import assert_all_match, evaluate, forward_and_backward, on_the_reference
from tests.ops.table import ROWS
from tests.support.sampling import sample
from tests.support.views import hidden_in_a_base
from tests.support.watching import poisoned

QUICK = {"add", "sum", "matmul", "take", "conv2d", "max_pool", "concatenate", "softmax"}


def with_last_float_broadcast(case):
    """Repeat the last of several float operands along its first axis."""
    arrays = list(case.arrays)
    floats = [n for n, array in enumerate(arrays) if array.dtype in FLOATS and array.ndim and array.size]
    if len(floats) > 1:
        arrays[floats[-1]] = np.broadcast_to(arrays[floats[-1]][:1], arrays[floats[-1]].shape)
    return case._replace(arrays=tuple(arrays))


def assert_views_match(row, case, seed, device, mode):
    function = forward_and_backward(row, case)
    hidden = [hidden_in_a_base(array, f"{row.name} {seed} {n}") for n, array in enumerate(case.arrays)]

    def through_views(*bases):
        return function(*(view(base) for base, (_, view) in zip(bases, hidden, strict=True)))

    with poisoned(device):
        results = evaluate(mode(through_views), [base for base, _ in hidden], device)
    assert_all_match(results, on_the_reference(row, case), case)


OTHERS = [row for row in ROWS if row.name not in QUICK]
TIERS = {row.name: pytest.mark.exhaustive if n % 4 else pytest.mark.thorough for n, row in enumerate(OTHERS)}


@pytest.mark.parametrize("row", [pytest.param(row, id=row.name, marks=TIERS.get(row.name, [])) for row in ROWS])
def test_ops_read_their_inputs_through_views(row, device, request):
    cases = sample(row.cases(), request.config.getoption("--examples") or 2, row.name)
    for seed, case in enumerate(cases):
        mode = md.compile if row.compiles and seed % 2 else lambda function: function
        assert_views_match(row, with_last_float_broadcast(case) if seed % 3 == 0 else case, seed, device, mode)


def test_the_quick_rows_exist():
    assert QUICK.issubset(row.name for row in ROWS)
