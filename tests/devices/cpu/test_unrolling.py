"""Kernels that are unrolled or split, with fixed and open sizes, under each instruction set."""

import pytest

import minidl as md
from minidl import ops
from minidl.devices.cpu import isa, kernel_cache
from minidl.devices.cpu.device import CpuDevice
from minidl.devices.cpu.nests.writer import generate
from tests.devices.cpu.test_generated import assert_matches
from tests.support.arrays import normal
from tests.support.tiers import exhaustive_but
from tests.support.watching import choices_of


def scaled_points(x):
    return [ops.tanh(x * x[0] + x[:, :1])]


def sums_that_keep_the_short_axis(x):
    y = ops.tanh(x * x[0])
    return [y.sum(0), y.max(0), ops.var(y, 0)]


def sums_over_the_short_axis(x):
    y = ops.tanh(x * x[0])
    return [y.sum(), y.min(), (x * x[0] > 0).sum()]


def stacked_columns(x):
    return [ops.stack([ops.sin(x[:, n]) * x[:, n - 1] for n in range(x.shape[1])], 1)]


def narrow_results(x):
    y = ops.tanh(x * x[0])
    return [y > x[:, :1] * 100, (ops.floor(x) * ops.floor(x[0])).astype("int8")]


def gradient_of_pairs(x):
    with md.Tape() as tape:
        flat = tape.watch(ops.concatenate([x, x], 1).reshape(-1))
        total = (ops.sin(flat[::2]) * flat[1::2]).sum()
    return [tape.gradients(total, [flat])[flat]]


def flattened_transpose(x):
    flat = x.T.reshape(-1)
    return [flat + 1, (flat * x.reshape(-1)).sum()]


PATTERNS = [
    scaled_points,
    sums_that_keep_the_short_axis,
    sums_over_the_short_axis,
    stacked_columns,
    narrow_results,
    gradient_of_pairs,
    flattened_transpose,
]
CASES = [(pattern, width, each) for pattern in PATTERNS for width in (2, 3, 4, 7) for each in isa.runnable()]
SAMPLE = [(pattern, 3 - n % 2, isa.runnable()[:2][-(n % 2)]) for n, pattern in enumerate(PATTERNS)]


@pytest.mark.parametrize(
    "case", exhaustive_but(SAMPLE, CASES), ids=lambda case: f"{case[0].__name__}-{case[1]}-{case[2].name}"
)
def test_results_are_right_with_any_number_of_rows(case):
    """The first size is fixed, and the others are open. The large ones take several tasks."""
    pattern, width, instructions = case
    function, cpu = md.compile(pattern), CpuDevice(instructions)
    for rows in (20_001, 5, 20_015):
        assert_matches(function, [normal(rows, width)], cpu, terms=rows * width)


@pytest.mark.parametrize(
    "pattern", [scaled_points, flattened_transpose, sums_that_keep_the_short_axis, stacked_columns]
)
@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_the_lanes_run_along_the_long_axis_with_one_kernel_for_all_its_lengths(pattern, name):
    def kernel(rows, fixed_sizes):
        with choices_of(md.device("cpu")) as choices:
            md.compile(pattern).explain(md.tensor(normal(rows, 2), "cpu"))
        problem = next(each.problem for each in choices if any(x.size >= rows for x in each.problem.inputs))
        return generate(problem, isa.ISAS[name], fixed_sizes)

    fixed, short, long = kernel(5_000, True), kernel(3_000, False), kernel(90_001, False)
    assert [each.loops.columns.size for each in (fixed, short, long)] == [5_000, 3_000, 90_001]
    assert short.source == long.source
    if isa.ISAS[name] not in isa.runnable():
        assert kernel_cache.machine_code(long.source, isa.ISAS[name])
