"""The cases that test each shared kernel on the emulator, here on the `hip` device at both widths of wavefront."""

import importlib
import pkgutil

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.devices import gpu as shared
from minidl.devices.gpu.attention.decoding import DecodingAttention
from minidl.devices.gpu.attention.solver import TiledAttention
from minidl.devices.gpu.convolution.depthwise import Depthwise
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from minidl.tuning.solver import Solver
from tests.devices import test_indexing as indexing
from tests.devices.gpu import test_attention as attention
from tests.devices.gpu.candidates import assert_candidates_match, problems
from tests.devices.gpu.convolution import test_depthwise as depthwise
from tests.devices.gpu.nests import test_column_sums as column_sums
from tests.devices.gpu.nests import test_schedule as schedule
from tests.support.watching import poisoned

# The first five need NVIDIA's tensor cores, and the next four make up for what cuDNN is slow at. The next needs
# graphs with conditions, and the last only stands in for generated kernels.
FOR_NVIDIA = {
    "FlashAttention",
    "ProductNests",
    "DepthwiseNests",
    "FewChannels",
    "Stem",
    "Repacked",
    "Subpixel",
    "Unfolded",
    "DirectConvolutions",
    "CapturedControlFlow",
    "UsedLineCopies",
}


def test_each_shared_solver_is_offered_unless_it_is_made_for_nvidia(gpu):
    modules = [
        importlib.import_module(each.name) for each in pkgutil.walk_packages(shared.__path__, "minidl.devices.gpu.")
    ]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    defined = {each.__name__ for each in classes if issubclass(each, Solver) and shared.__name__ in each.__module__}
    defined -= {"AttentionSolver", "KernelSolver", "NestsWithCores"}  # These are abstract.
    assert defined - {type(solver).__name__ for solver in gpu.selector.solvers} == FOR_NVIDIA


@pytest.mark.parametrize("name", schedule.CASES)
def test_each_schedule(name, device):
    (function, *shapes), turn = schedule.CASES[name], list(schedule.CASES).index(name)
    dtype, fixed_sizes = "bfloat16" if turn % 2 else "float32", turn % 4 < 2
    schedule.assert_matches_the_reference(function, shapes, dtype, device, fixed_sizes)


@pytest.mark.parametrize(
    ("solver", "name"),
    [
        *((TiledAttention, name) for name in attention.TILED),
        *((DecodingAttention, name) for name in attention.DECODING),
    ],
)
def test_attention(solver, name, device):
    cases = attention.TILED if solver is TiledAttention else attention.DECODING
    attention.assert_candidates_match(device, solver, *cases[name])


@pytest.mark.parametrize("channels", [36, 131])
def test_depthwise_convolutions(channels, device):
    x, w = (24, channels, 13, 11), (channels, 1, 3, 3)
    for problem in problems(x, w, BFLOAT16, (2, 1), ((1, 1), (1, 1)), groups=channels):
        assert_candidates_match(device, Depthwise, problem, pick=depthwise.first)


def test_large_and_deep_depthwise_filters(device):
    depthwise.check_large_filter(device, *depthwise.LARGE_FILTERS[0], depthwise.first)
    depthwise.check_volumes(device, depthwise.VOLUMES[1:], depthwise.first)


@pytest.mark.parametrize(("norm", "shape"), [(ops.layer_norm, (3, 19, 328)), (column_sums.own_norm, (701, 12))])
def test_column_sums(norm, shape, device):
    assert column_sums.joins(device, norm, shape)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("combine", "dtype", "width"), [("add", BFLOAT16, 19), ("maximum", FLOAT64, 3)], ids=str)
def test_scatters(combine, dtype, width, deterministic, device):
    indexing.test_each_row_reaches_only_the_row_of_its_key(device, combine, dtype, width, deterministic)


def test_sorts_and_running_totals(device, monkeypatch):
    indexing.test_sorting_is_stable_with_nan_last_and_both_zeros_equal(device, FLOAT32)
    indexing.test_running_totals_cross_threads_and_parts(device, "add", FLOAT32)
    monkeypatch.setattr(indexing.sorting, "LONG_ROW", 4500)
    indexing.test_long_rows_are_sorted_a_byte_at_a_time(device, FLOAT32, monkeypatch)


def test_a_batch_of_more_tensors_than_one_argument_holds(device):
    arrays = [np.arange(50 + 8 * n, dtype=np.float32) for n in range(200)]
    with poisoned(device):
        results = md.compile(lambda xs: [x * 2 + 1 for x in xs])([md.tensor(array, device) for array in arrays])
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result.numpy(), array * 2 + 1)
