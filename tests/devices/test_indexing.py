"""The kernels that scatter, sort and keep running totals, at sizes that take each of their paths."""

import numpy as np
import pytest

import minidl as md
from minidl.core.dispatch import apply
from minidl.devices.gpu.indexing import sorting
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Scatter, accumulated
from minidl.ops.sorting import Argsort
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.watching import choices_of, poisoned

EMULATED = pytest.param("emulated", marks=[pytest.mark.skipif(not COMPILER, reason="needs g++"), pytest.mark.thorough])


@pytest.fixture(scope="module", params=["cpu", EMULATED, pytest.param("cuda", marks=pytest.mark.gpu)])
def tested(request):
    return EmulatedGpu(sorting.RadixSorts) if request.param == "emulated" else md.device(request.param)


def assert_matches_the_reference(device, op, *arrays):
    with choices_of(device) as choices, poisoned(device):
        (got,) = apply(op, *(md.tensor(array, device) for array in arrays))
    assert "numpy" not in {choice.engine for choice in choices}
    (right,) = apply(op, *(md.tensor(array, "reference") for array in arrays))
    np.testing.assert_array_equal(got.numpy(), right.numpy())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("combine", "dtype", "width"),
    [("add", BFLOAT16, 19), ("add", INT64, 1), ("maximum", FLOAT64, 3), ("multiply", FLOAT32, 1)],
    ids=str,
)
def test_each_row_reaches_only_the_row_of_its_key(tested, combine, dtype, width, deterministic):
    random = np.random.default_rng(0)
    rows = random.choice([-1, 1, 1] if combine == "multiply" else 9, (2, 403, width)).astype(dtype)
    keys = random.integers(40, size=(2, 403, 1)) ** 2 // 5
    keys[:, 100:330], keys[:, 1], keys[:, 2] = 45, -1, 2**40  # A run of several chunks, and two keys to be dropped.
    rows[0, 7, 0] = np.nan if dtype in FLOATS else -5
    x = random.integers(1, 5, (2, 310, width)).astype(accumulated(dtype))
    with md.settings(deterministic=deterministic):
        assert_matches_the_reference(tested, Scatter(combine, 310), x, rows, keys)
        assert_matches_the_reference(tested, Scatter(combine, 310), x[0, 0, 0, ...], rows, keys[:1])


def test_a_deterministic_scatter_repeats_its_bits(tested):
    random = np.random.default_rng(0)
    count = 200_000 if tested.asynchronous else 200
    arrays = (
        np.zeros((), FLOAT32),
        random.standard_normal((1, count, 3), FLOAT32),
        random.integers(5, size=(1, count, 1)),
    )
    with md.settings(deterministic=True), choices_of(tested) as choices:
        runs = [apply(Scatter("add", 5), *(md.tensor(x, tested) for x in arrays))[0].numpy() for _ in range(3)]
    assert len({run.tobytes() for run in runs}) == 1
    assert "atomics" not in {choice.algorithm for choice in choices}


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, INT64, UINT8], ids=str)
def test_sorting_is_stable_with_nan_last_and_both_zeros_equal(tested, dtype):
    random = np.random.default_rng(0)
    sizes = [(300, 5, 5), (3, 47, 2), (9, 200, 200), (2, 2049, 30), (1, 6500, 6500), (2, 9000, 2100), (1, 9000, 1)]
    for number, (rows, length, count) in enumerate(sizes):
        x = (random.standard_normal((rows, length)) * 90).astype(INT64 if dtype == UINT8 else dtype).astype(dtype)
        if dtype in FLOATS:
            x.flat[random.integers(x.size, size=36)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] * 6
        else:
            x.flat[random.integers(x.size, size=6)] = [np.iinfo(dtype).min, np.iinfo(dtype).max] * 3
        assert_matches_the_reference(tested, Argsort(count, descending=number % 2 == 1), x)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_long_rows_are_sorted_a_byte_at_a_time(tested, dtype, monkeypatch):
    length = sorting.LONG_ROW + 5 if tested.asynchronous else 4500
    monkeypatch.setattr(sorting, "LONG_ROW", length - 5)
    x = np.random.default_rng(0).standard_normal((2, length)).astype(dtype)
    x[0, ::7], x[1, :9] = np.nan, 0
    for op in (Argsort(length, descending=False), Argsort(length // 2, descending=True)):
        with choices_of(tested) as choices:
            assert_matches_the_reference(tested, op, x)
        assert {choice.algorithm for choice in choices} == {"radix"}


@pytest.mark.parametrize(("combine", "dtype"), [("add", FLOAT32), ("maximum", INT32), ("multiply", FLOAT64)], ids=str)
def test_running_totals_cross_threads_and_parts(tested, combine, dtype):
    random = np.random.default_rng(0)
    for shape in [(70, 3, 1), (2, 17000, 1), (2, 700, 37), (5, 1, 3), (1, 4100, 2)]:
        x = random.choice([-1, 1], shape).astype(dtype)
        assert_matches_the_reference(tested, Cumulative(combine), x.cumsum(1, dtype) if combine == "maximum" else x)
