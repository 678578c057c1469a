"""The solver that repacks odd channels: on the emulator, with the direct kernel in cuDNN's place, and on a GPU."""

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl.devices.gpu.convolution.repacked import Repacked
from minidl.devices.gpu.nests.solver import Generated
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minidl.tuning.solver import Binding
from tests.devices.gpu.candidates import (
    Drawn,
    assert_candidates_match,
    assert_compiles,
    chosen,
    context_of,
    geometries,
    in_float64,
    operands,
    plain_cudnn,
    problems,
    run,
    solver_of,
)
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_within_rounding
from tests.support.sampling import sample

needs_compiler = pytest.mark.skipif(COMPILER is None, reason="needs g++")


def emulated():
    return EmulatedGpu(lambda runner: Repacked(runner, Generated(runner)))


def stem(x, outputs, kernel, stride, dtype=BFLOAT16):
    """The forward problem and the filter's gradient."""
    return problems(x, (outputs, x[1], kernel, kernel), dtype, (stride, stride), ((kernel // 2,) * 2,) * 2)[::2]


def one_of_each_packing(candidates):
    firsts = {}
    for candidate in candidates:
        firsts.setdefault(candidate.configuration[0], candidate)
    return list(firsts.values())


@st.composite
def convolutions(draw, rank):
    kernel, size, options = draw(geometries(rank))
    batch, channels, outputs = (draw(st.sampled_from(sizes)) for sizes in ([1, 2], [3, 1, 2, 4, 7, 13], [8, 1, 5]))
    dtype = draw(st.sampled_from([BFLOAT16, FLOAT16, FLOAT32]))
    return Drawn(problems((batch, channels, *size), (outputs, channels, *kernel), dtype, **options)[::2])


def check_drawn(device, count, rank):
    for drawn in sample(convolutions(rank), count, "thin"):
        for problem in drawn.problems:
            with md.settings(precision="tf32"):
                assert chosen(device, problem).algorithm.startswith("repacked")
            assert_candidates_match(device, Repacked, problem, precision="tf32", pick=one_of_each_packing)


@needs_compiler
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.thorough
def test_every_packing_matches_the_reference_and_compiles(pytestconfig, rank):
    device = emulated()
    check_drawn(device, pytestconfig.getoption("--examples") or 1, rank)
    assert_compiles(list(device.emulator.libraries))


@needs_compiler
def test_the_gradient_of_a_filter_whose_packed_rows_overlap_matches_the_reference():
    problem = stem((1, 2, 11, 6), 2, 8, 3)[1]
    assert_candidates_match(
        emulated(),
        Repacked,
        problem,
        pick=lambda candidates: [c for c in candidates if c.configuration[0] == (5, 8)][:1],
    )


@needs_compiler
def test_images_of_several_tiles_match_the_reference():
    problem, _ = stem((2, 3, 5, 701), 2, 7, 2)
    assert_candidates_match(emulated(), Repacked, problem, pick=lambda candidates: [next(candidates)])


@pytest.mark.parametrize(
    "on", [pytest.param("emulator", marks=needs_compiler), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_an_infinity_reaches_only_its_own_windows(on):
    device = emulated() if on == "emulator" else md.device("cuda")
    solver, context = solver_of(device, Repacked), context_of(device)
    problem, _ = stem((1, 3, 20, 9), 8, 7, 2)
    arrays = operands(problem)
    arrays[0][0, 1, 10, 4] = np.inf  # Row 10 comes just after the window of output row 3.
    exact = in_float64(problem, arrays)
    for candidate in one_of_each_packing(solver.candidates(problem, context)):
        got = run(device, problem, Binding(solver, candidate, context), arrays).astype(np.float64)
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(exact), candidate.algorithm)
        assert_within_rounding(got[np.isfinite(exact)].astype(BFLOAT16), exact[np.isfinite(exact)])


@pytest.mark.parametrize(
    ("x", "kernel", "stride", "expected"),
    [
        ((256, 3, 224, 224), 7, 2, "3x1 on 64 channels"),
        ((256, 3, 224, 224), 3, 2, "1x1 on 32 channels"),
        ((512, 3, 32, 32), 3, 1, "1x1 on 32 channels"),
        ((128, 1, 28, 28), 3, 1, "1x1 on 16 channels"),
        ((128, 100, 28, 28), 3, 1, "3x3 on 104 channels"),
    ],
)
def test_the_packing_that_moves_least_comes_first(x, kernel, stride, expected):
    assert all(expected in chosen(emulated(), problem).algorithm for problem in stem(x, 64, kernel, stride))


@pytest.mark.parametrize(
    ("channels", "dtype", "settings"),
    [(64, BFLOAT16, {}), (3, FLOAT32, {"precision": "fp32"}), (3, BFLOAT16, {"prefer": "no_workspace"})],
    ids=["fat", "exact float32", "no workspace"],
)
def test_other_convolutions_are_left_to_other_solvers(channels, dtype, settings):
    with md.settings(**settings):
        choices = [chosen(emulated(), problem) for problem in stem((2, channels, 9, 9), 8, 3, 1, dtype)]
    assert all(choice.algorithm.startswith("direct") for choice in choices)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_packing_matches_the_reference_on_the_gpu(pytestconfig, rank):
    check_drawn(md.device("cuda"), pytestconfig.getoption("--examples") or 3, rank)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "kernel", "stride"), [(224, 7, 2), (224, 3, 2), (32, 3, 1)])
def test_large_stems_match_plain_cudnn(size, kernel, stride):
    device = md.device("cuda")
    for problem in stem((8, 3, size, size), 64, kernel, stride):
        assert chosen(device, problem).algorithm.startswith(("repacked", "stem"))
        assert_candidates_match(device, Repacked, problem, plain_cudnn, pick=one_of_each_packing)
