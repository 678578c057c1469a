"""The generated kernels under each instruction set, between guard bytes, and at sizes that take many tasks."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.codegen.fused import parts_of
from minidl.devices.cpu import isa, kernel_cache
from minidl.devices.cpu.device import CpuDevice
from minidl.devices.cpu.nests.writer import generate
from minidl.tuning.measure import Guarded
from tests.compiler.test_fusion import BLOCKS, each_fused_kernel_checked, trained
from tests.ops.check import assert_engines, check, evaluate, in_float64
from tests.ops.table import ROWS
from tests.support.arrays import assert_within_rounding, normal
from tests.support.sampling import sample
from tests.support.tiers import exhaustive_but
from tests.support.watching import choices_of


@pytest.fixture(params=isa.runnable(), ids=lambda each: each.name)
def cpu(request):
    return CpuDevice(request.param)


@contextmanager
def guarded(device):
    """Every buffer lies between two zones of NaNs, which must be whole at the end."""
    made, plain = [], md.device("reference")

    def allocate(nbytes):
        made.append(Guarded(plain, nbytes))
        made[-1].poison()
        return made[-1].buffer

    with mock.patch.object(device, "allocate", allocate):
        yield
    assert made and all(each.is_intact() for each in made)


def assert_matches(function, arrays, device, terms):
    with guarded(device):
        results = evaluate(function, arrays, device)
    for got, exact in zip(results, evaluate(function, in_float64(arrays), "reference"), strict=True):
        assert_within_rounding(got, exact, terms, f"{arrays[0].dtype}{arrays[0].shape}")


def assert_rows_match(rows, cpu, examples):
    for row in rows:
        for case in sample(row.cases(), examples, f"{row.name} {cpu.isa.name}"):
            with guarded(cpu):
                assert_engines(check(row, cpu, row.compiles, case), cpu)


@pytest.mark.exhaustive
def test_every_op_matches_the_reference(cpu, pytestconfig):
    assert_rows_match(ROWS, cpu, pytestconfig.getoption("--examples") or 1)


@pytest.mark.thorough
def test_each_sets_own_share_of_the_ops_matches_the_reference(cpu):
    assert_rows_match(ROWS[list(isa.ISAS).index(cpu.isa.name) :: len(isa.ISAS)], cpu, examples=1)


@pytest.mark.thorough
def test_residual_blocks_match_their_subgraphs(cpu):
    with guarded(cpu), each_fused_kernel_checked(cpu) as checked:
        trained(BLOCKS._replace(precision="fp32"), cpu, md.compile, steps=1)
    assert any(spec.bits for problem in checked for spec in problem.outputs)


@pytest.mark.parametrize("cpu", exhaustive_but(isa.runnable()[:2], isa.runnable()), indirect=True)
@pytest.mark.thorough
def test_channel_counts_below_at_and_between_vector_widths(cpu):
    def function(x, scale):
        y = ops.relu(x * ops.sqrt(abs(scale)))
        return [y, y.sum((0, 2, 3))]

    for channels in range(1, 71):
        dtype = np.float64 if channels % 3 == 0 else np.float32
        arrays = [normal(2, channels, 3, 1).astype(dtype), normal(1, channels, 1, 1, seed=1).astype(dtype)]
        assert_matches(md.compile(function), arrays, cpu, terms=6)


@pytest.fixture(
    scope="module",
    params=[pytest.param(ROWS[::10], id="some"), pytest.param(ROWS, id="all", marks=pytest.mark.exhaustive)],
)
def rows(request):
    return request.param


@pytest.fixture(scope="module")
def problems(rows):
    """What the generator is given for a network and for these rows of the op table."""
    with choices_of(md.device("cpu")) as choices:
        trained(BLOCKS, "cpu", md.compile, steps=1)
        for row in rows:
            cases = sample(row.cases(), 1, row.name)  # The op table's own tests leave its kernels in the cache.
            check(row, md.device("cpu"), row.compiles, *cases)
    return {part for choice in choices if choice.algorithm == "generated" for part in parts_of(choice.problem)}


@pytest.mark.parametrize("name", [name for name, each in isa.ISAS.items() if each not in isa.runnable()])
@pytest.mark.thorough
def test_sets_that_cannot_run_here_compile(name, rows, problems):
    assert len(problems) > len(rows)
    assert all(
        kernel_cache.machine_code(generate(problem, isa.ISAS[name]).source, isa.ISAS[name]) for problem in problems
    )


@pytest.mark.parametrize(
    "shape, axes",
    [
        ((9, 37, 45, 41), (0, 2, 3)),  # tasks share the rows
        ((9, 37, 45, 41), (2, 3)),
        ((9, 37, 45, 41), (1,)),
        ((300_007,), (0,)),  # and here the columns
        ((70, 9_001), (0,)),  # wider than a table
        ((3, 200_003), (1,)),
        ((200_003, 3), (0,)),
    ],
)
def test_reductions_that_take_many_tasks(shape, axes, mode):
    def function(x):
        y = x * 2 + 1
        return [y, y.sum(axes), y.max(axes), ops.var(x, axes), (x > 0).sum(axes)]

    assert_matches(mode(function), [normal(*shape)], md.device("cpu"), terms=np.prod([shape[n] for n in axes]))


@pytest.mark.parametrize(
    "shape, axis",
    [((3, 37), 1), ((70, 3), 1), ((2, 9001), 1), ((37, 5), 0), ((900, 333), 0), ((3, 11, 70), 1), ((5, 3, 9), (0, 2))],
)
def test_stages_keep_their_values_inside_their_buffers(cpu, shape, axis):
    """The exponentials wait in the float32 output, or else on the stack, or if that is too small are computed again."""

    def function(x):
        return [ops.softmax(x, axis), ops.softmax(x * 2, axis) > 0.01, ops.var(x, axis) + 1]

    assert_matches(md.compile(function), [normal(*shape)], cpu, terms=1)


@pytest.mark.parametrize("step", [-4, -1, 2, 3, 5])
def test_a_reduction_through_a_strided_view_reads_only_inside_it(cpu, step):
    def function(x):
        return [x[:, ::step].sum(1), x[:, ::step].max(0)]

    for width in (abs(step) + 1, 53):
        assert_matches(md.compile(function), [normal(3, width)], cpu, terms=width)


@pytest.mark.parametrize("shape, axis", [((4, 64), 1), ((4, 2**15), 1), ((64, 64), 0)])
def test_a_softmax_computes_each_exponential_once(shape, axis):
    def multiply_adds(function):
        with choices_of(md.device("cpu")) as choices:
            md.compile(function).explain(md.tensor(normal(*shape), "cpu"))
        return generate(choices[-1].problem, isa.chosen()).source.count("@llvm.fmuladd")

    assert multiply_adds(lambda x: ops.softmax(x, axis)) == multiply_adds(ops.exp) > 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "log10", "sin", "cos", "tanh", "sigmoid"])
def test_functions_are_within_a_few_units_over_the_whole_range(cpu, name, dtype):
    info = np.finfo(dtype)
    sizes = np.concatenate([np.geomspace(info.smallest_subnormal, info.max / 2, 3000), np.linspace(0, 80, 3000)])
    sizes = np.concatenate([sizes, np.geomspace(1, 2**20, 3000).round() * (np.pi / 2)])  # Sines and cosines near 0.
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name, lambda x: 1 / (1 + np.exp(-x)))(x.astype(np.longdouble)).astype(dtype)
    got = getattr(ops, name)(md.tensor(x, cpu)).numpy()
    np.testing.assert_allclose(got, exact, rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("base", [2, 10])
def test_the_logarithm_of_a_power_of_the_base_is_whole(base):
    powers = np.arange(-20, 23)
    x = md.tensor(np.array([float(f"1e{n}") if base == 10 else 2.0**n for n in powers]), "cpu", "float64")
    np.testing.assert_array_equal(getattr(ops, f"log{base}")(x).numpy(), powers)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_widens_exactly_and_ties_round_to_even(cpu, dtype):
    every = np.arange(2**16).astype(np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.float32(65520)]])
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(md.tensor(every, cpu).astype(np.float32).numpy(), wide)
    np.testing.assert_array_equal(md.tensor(x, cpu).astype(dtype).numpy().astype(np.float32), expected)


def test_a_large_transposed_operand_is_read_in_tiles(mode):
    x, y = normal(700, 391), normal(391, 700, seed=1)
    with choices_of(md.device("cpu")) as choices:
        total = mode(lambda x, y: x * x[0] + y.T)(md.tensor(x, "cpu"), md.tensor(y, "cpu"))
    np.testing.assert_allclose(total.numpy(), x * x[0] + y.T, rtol=1e-6, atol=1e-6)
    assert max(task.end_column - task.first_column for task in generate(choices[-1].problem, isa.chosen()).tasks) <= 128


def test_large_results_are_right_when_they_go_past_the_cache():
    x = np.random.default_rng(0).standard_normal((2**14 + 1, 128), np.float32)
    scaled, softmax = md.compile(lambda x: (x * x[0], md.ops.softmax(x, -1)))(md.tensor(x, "cpu"))
    np.testing.assert_array_equal(scaled.numpy(), x * x[0])
    np.testing.assert_allclose(softmax.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
