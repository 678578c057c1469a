"""The gradient of thin images as a sub-pixel convolution: on the emulator, around the direct kernel, and on a GPU."""

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl.devices.gpu.convolution import subpixel
from minidl.devices.gpu.convolution.subpixel import Subpixel
from minidl.devices.gpu.nests.solver import Generated
from minidl.ir.dtypes import FLOAT32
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
from tests.devices.gpu.emulator import COMPILER, TARGET, EmulatedGpu
from tests.support.arrays import assert_within_rounding
from tests.support.sampling import sample

EMULATOR = pytest.param(
    "emulator", marks=[pytest.mark.skipif(COMPILER is None, reason="needs g++"), pytest.mark.thorough]
)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=[EMULATOR, GPU])
def gpu(request, monkeypatch):
    """A device whose solver takes small problems too."""
    monkeypatch.setattr(subpixel, "LARGE_OPERATIONS", 0)
    monkeypatch.setattr(subpixel, "FEWEST_CELLS", 0)
    if request.param == "gpu":
        return md.device("cuda")
    return EmulatedGpu(lambda runner: Subpixel(runner, Generated(runner)))


def by_data(x, outputs, kernel, stride):
    return problems(x, (outputs, x[1], kernel, kernel), FLOAT32, (stride, stride), ((kernel // 2,) * 2,) * 2)[1]


def first(candidates):
    return [next(candidates)]


@st.composite
def gradients(draw):
    kernel, size, options = draw(geometries().filter(lambda drawn: drawn[0] != (1, 1)))
    batch, channels = draw(st.sampled_from([2, 1])), draw(st.sampled_from([3, 1, 2, 4, 7]))
    return Drawn(
        problems((batch, channels, *size), (8, channels, *kernel), FLOAT32, **options | {"dilation": None})[1:]
    )


def test_it_matches_the_reference_and_compiles(gpu, pytestconfig):
    for drawn in sample(gradients(), pytestconfig.getoption("--examples") or 1, "subpixel"):
        assert_candidates_match(gpu, Subpixel, drawn.problems[0], precision="tf32", pick=first)
    if isinstance(gpu, EmulatedGpu):
        assert_compiles(list(gpu.emulator.libraries))


def test_an_infinity_reaches_only_its_own_windows(gpu):
    solver, context, problem = solver_of(gpu, Subpixel), context_of(gpu, "tf32"), by_data((1, 3, 20, 13), 8, 7, 2)
    arrays = operands(problem)
    arrays[0][0, 1, 5, 3] = np.inf
    exact, binding = in_float64(problem, arrays), Binding(solver, next(solver.candidates(problem, context)), context)
    got = run(gpu, problem, binding, arrays)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(exact))
    assert_within_rounding(got[np.isfinite(exact)], exact[np.isfinite(exact)])


@pytest.mark.parametrize(
    ("x", "kernel", "stride", "expected"),
    [
        ((8, 3, 224, 224), 7, 2, True),
        ((8, 3, 225, 225), 3, 2, True),
        ((8, 3, 128, 128), 3, 1, True),
        ((1, 3, 128, 128), 7, 1, False),
        ((8, 8, 224, 224), 7, 2, False),
        ((256, 3, 224, 224), 16, 16, False),
    ],
    ids=str,
)
def test_it_takes_only_thin_images_whose_blocks_fit_a_tile_and_fill_the_gpu(x, kernel, stride, expected):
    device = EmulatedGpu(
        lambda runner: Subpixel(runner, Generated(runner)), target=TARGET._replace(multiprocessors=132)
    )
    assert solver_of(device, Subpixel).suits(by_data(x, 64, kernel, stride), context_of(device, "tf32")) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "kernel", "stride"), [(224, 7, 2), (225, 3, 2), (128, 3, 1)])
def test_it_is_chosen_for_large_stems_in_tf32_and_matches_plain_cudnn(size, kernel, stride):
    device, problem = md.device("cuda"), by_data((8, 3, size, size), 64, kernel, stride)
    assert not chosen(device, problem).algorithm.startswith("sub-pixel")
    with md.settings(precision="tf32"):
        assert chosen(device, problem).algorithm.startswith("sub-pixel")
    assert_candidates_match(device, Subpixel, problem, plain_cudnn, "tf32", first)
