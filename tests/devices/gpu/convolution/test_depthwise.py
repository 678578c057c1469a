"""The depthwise solver: on the emulator, compiled by NVRTC, and on a GPU."""

import pytest
from hypothesis import strategies as st

import minidl as md
from minidl.devices.gpu.convolution.depthwise import Depthwise
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.devices.gpu.candidates import (
    Drawn,
    assert_candidates_match,
    assert_compiles,
    assert_keeps_nan_to_its_taps,
    chosen,
    context_of,
    geometries,
    plain_cudnn,
    problems,
    solver_of,
)
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.sampling import sample

ONE = ((1, 1), (1, 1))
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="needs g++")


@st.composite
def convolutions(draw):
    kernel, size, options = draw(geometries())
    channels, batch = draw(st.sampled_from([2, 3, 6, 8, 20, 131, 520])), draw(st.integers(1, 3))
    dtype = draw(st.sampled_from([BFLOAT16, FLOAT16, FLOAT32]))
    return Drawn(problems((batch, channels, *size), (channels, 1, *kernel), dtype, **options, groups=channels))


def first(candidates):
    return [next(candidates)]


def check_drawn(device, count, pick=list):
    for drawn in sample(convolutions(), count, "depthwise"):
        for problem in drawn.problems:
            assert chosen(device, problem).algorithm.startswith("depthwise")
            assert_candidates_match(device, Depthwise, problem, pick=pick)


@needs_compiler
def test_drawn_shapes_match_the_reference_and_compile(pytestconfig):
    device, examples = EmulatedGpu(Depthwise), pytestconfig.getoption("--examples")
    check_drawn(device, examples or 1, list if examples else first)
    assert_compiles(list(device.emulator.libraries))


@needs_compiler
@pytest.mark.parametrize("channels", [36, 131], ids=["workers share a block", "blocks share a worker"])
def test_workers_that_take_several_tiles_match_the_reference(channels):
    device = EmulatedGpu(Depthwise)
    for problem in problems((24, channels, 13, 11), (channels, 1, 3, 3), BFLOAT16, (2, 1), ONE, groups=channels):
        assert_candidates_match(device, Depthwise, problem, pick=first)


LARGE_FILTERS = [
    ((3, 72, 9, 19), (7, 7), BFLOAT16, {"padding": ((3, 3), (3, 3))}),
    ((2, 6, 12, 40), (5, 9), FLOAT32, {"stride": (2, 3), "padding": ((4, 1), (0, 5)), "dilation": (2, 1)}),
    ((1, 32, 7, 7), (31, 31), FLOAT16, {"padding": ((15, 15), (15, 15))}),
    ((2, 131, 50), (33,), BFLOAT16, {"padding": ((32, 0),)}),
]


def check_large_filter(device, x, kernel, dtype, options, pick=list):
    for problem in problems(x, (x[1], 1, *kernel), dtype, **options, groups=x[1]):
        assert chosen(device, problem).algorithm.startswith("depthwise")
        assert_candidates_match(device, Depthwise, problem, pick=pick)


@needs_compiler
@pytest.mark.parametrize("case", [LARGE_FILTERS[0], pytest.param(LARGE_FILTERS[1], marks=pytest.mark.thorough)])
def test_a_large_filter_matches_the_reference(case):
    check_large_filter(EmulatedGpu(Depthwise), *case, first)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE_FILTERS)
def test_a_large_filter_matches_the_reference_on_the_gpu(case):
    check_large_filter(md.device("cuda"), *case)


@needs_compiler
@pytest.mark.parametrize("kernel", [3, pytest.param(7, marks=pytest.mark.thorough)])
def test_a_nan_at_the_edge_reaches_only_its_own_taps(kernel):
    problem = problems((2, 8, 13, 25), (8, 1, kernel, kernel), BFLOAT16, groups=8)[2]
    assert_keeps_nan_to_its_taps(EmulatedGpu(Depthwise), Depthwise, problem)


VOLUMES = [
    ((2, 6, 7, 6, 9), (3, 3, 3), {"padding": ((1, 1),) * 3}),
    ((2, 20, 8, 7, 5), (3, 2, 3), {"stride": (2, 1, 2), "padding": ((2, 0), (0, 1), (1, 1)), "dilation": (1, 2, 1)}),
]


def check_volumes(device, cases, pick=list):
    for x, kernel, options in cases:
        for problem in problems(x, (x[1], 1, *kernel), BFLOAT16, **options, groups=x[1]):
            assert chosen(device, problem).algorithm.startswith("depthwise")
            assert_candidates_match(device, Depthwise, problem, pick=pick)


@needs_compiler
def test_volumes_match_the_reference():
    check_volumes(EmulatedGpu(Depthwise), VOLUMES[1:], first)


@pytest.mark.gpu
def test_signals_and_volumes_match_the_reference_on_the_gpu():
    check_volumes(md.device("cuda"), [*VOLUMES, ((3, 24, 50), (5,), {"stride": (2,), "padding": ((2, 1),)})])


def test_one_kernel_serves_every_batch_size():
    solver, context = solver_of(EmulatedGpu(Depthwise), Depthwise), context_of(EmulatedGpu())
    for pair in zip(*(problems((n, 8, 9, 9), (8, 1, 3, 3), BFLOAT16, groups=8) for n in (1, 64)), strict=True):
        few, many = (solver.sources(p, context, next(solver.candidates(p, context))) for p in pair)
        assert few == many


@pytest.mark.parametrize(
    ("x", "w", "dtype", "groups"),
    [
        pytest.param((2, 8, 9, 9), (16, 1, 3, 3), BFLOAT16, 8, id="two filters a channel"),
        pytest.param((2, 8, 9, 9), (8, 2, 3, 3), BFLOAT16, 4, id="two channels a group"),
        pytest.param((2, 8, 9, 9), (8, 1, 3, 3), FLOAT64, 8, id="float64"),
        pytest.param((0, 8, 9, 9), (8, 1, 3, 3), BFLOAT16, 8, id="no images"),
        pytest.param((2, 8, 1, 300), (8, 1, 1, 255), BFLOAT16, 8, id="too many taps in a line"),
    ],
)
def test_other_convolutions_are_left_to_other_solvers(x, w, dtype, groups):
    device = EmulatedGpu(Depthwise)
    assert not any(chosen(device, p).algorithm.startswith("depthwise") for p in problems(x, w, dtype, groups=groups))


def test_without_workspace_only_the_filter_gradient_is_left_to_another_solver():
    device = EmulatedGpu(Depthwise)
    with md.settings(prefer="no_workspace"):
        choices = [chosen(device, problem) for problem in problems((2, 8, 9, 9), (8, 1, 3, 3), BFLOAT16, groups=8)]
    assert [choice.algorithm.split()[0] for choice in choices] == ["depthwise", "depthwise", "direct"]


@pytest.mark.gpu
def test_every_tiling_matches_the_reference_on_the_gpu(pytestconfig):
    check_drawn(md.device("cuda"), pytestconfig.getoption("--examples") or 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "size", "stride"), [(144, 28, 1), (96, 56, 2), (960, 7, 1)])
def test_large_layers_match_cudnn(channels, size, stride):
    device, x, w = md.device("cuda"), (32, channels, size, size), (channels, 1, 3, 3)
    for problem in problems(x, w, BFLOAT16, (stride, stride), ONE, groups=channels):
        assert chosen(device, problem).algorithm.startswith("depthwise")
        assert_candidates_match(device, Depthwise, problem, plain_cudnn)
