"""The solver of convolutions with few channels: on the emulator, compiled by NVRTC, and on a GPU."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.compiler.passes import concatenation
from minidl.devices.gpu.convolution import few_channels, stem
from minidl.devices.gpu.convolution.few_channels import FewChannels
from minidl.devices.gpu.convolution.stem import Stem
from minidl.devices.gpu.kernel_cache import binary_of
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.devices.gpu.candidates import (
    assert_candidates_match,
    assert_keeps_nan_to_its_taps,
    chosen,
    first_result,
    in_float64,
    operands,
    problems,
    solver_of,
)
from tests.devices.gpu.emulator import COMPILER, TARGET, EmulatedGpu
from tests.support.arrays import assert_close, normal
from tests.support.watching import is_gpu

ONE = ((1, 1), (1, 1))
SLOW, GPU = pytest.mark.thorough, pytest.mark.gpu


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(few_channels, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(few_channels, "FEW_CHANNELS", 64)
    monkeypatch.setattr(few_channels, "MOST_WORKSPACE", 1000)
    monkeypatch.setattr(stem, "MOST_WORKSPACE", 1000)
    monkeypatch.setattr(stem, "FEWEST_TILES", 0)
    if request.param == "cuda":
        return md.device("cuda")
    if COMPILER is None:
        pytest.skip("needs g++")
    return EmulatedGpu(Stem, FewChannels, target=TARGET._replace(multiprocessors=1))


def assert_compiles_for_ampere(device, number):
    """One of the kernels that the emulator has run."""
    if not is_gpu(device):
        pytest.importorskip("cuda.bindings.nvrtc")
        from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target

        source = list(device.emulator.libraries)[number]
        assert binary_of(Nvrtc(nvidia_target("sm_80", 1)), source).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("x", "w", "dtype", "options"),
    [
        pytest.param((3, 64, 9, 11), (64, 4, 3, 3), BFLOAT16, {"stride": (2, 2), "padding": ONE, "groups": 16}),
        pytest.param((2, 48, 3, 9, 10), (32, 48, 2, 1, 3), FLOAT16, {"padding": ((1, 0), *ONE)}, marks=SLOW),
        pytest.param((3, 64, 7, 7), (64, 32, 3, 2), BFLOAT16, {"dilation": (2, 3), "groups": 2}, marks=GPU),
        pytest.param(
            (5, 16, 300), (16, 16, 5), BFLOAT16, {"stride": (3,), "padding": ((4, 1),)}, marks=pytest.mark.gpu
        ),
        pytest.param((40, 64, 30, 29), (32, 64, 3, 3), BFLOAT16, {"padding": ONE}, marks=GPU),
        pytest.param(
            (2, 10, 90), (80, 5, 41), BFLOAT16, {"stride": (4,), "padding": ((20, 20),), "groups": 2}, marks=SLOW
        ),
        pytest.param(
            (9, 72, 17, 14), (72, 24, 3, 3), BFLOAT16, {"stride": (2, 2), "padding": ONE, "groups": 3}, marks=GPU
        ),
        pytest.param((9, 104, 9, 7), (104, 8, 3, 3), FLOAT16, {"padding": ONE, "groups": 13}, marks=GPU),
        pytest.param((3, 20, 30, 21), (3, 20, 9, 9), BFLOAT16, {"padding": ((4, 4), (4, 4))}, marks=GPU),
        pytest.param((3, 18, 4, 9, 10), (1, 18, 3, 3, 3), BFLOAT16, {"padding": ((1, 0), *ONE)}, marks=GPU),
    ],
    ids=[
        *("small groups", "volumes", "large groups", "signals", "many tiles"),
        *("odd groups and many taps", "padded groups", "a last unit of padding", "three outputs", "one output"),
    ],
)
def test_each_direction_matches_the_reference(x, w, dtype, options, device):
    for problem in problems(x, w, dtype, **options):
        assert_candidates_match(
            device, FewChannels, problem, pick=lambda found: list(found)[: 2 if is_gpu(device) else 1]
        )
    assert_compiles_for_ampere(device, -len(x) % 3)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "options"),
    [
        pytest.param((2, 3, 21, 18), (32, 3, 3, 3), BFLOAT16, {"stride": (2, 2), "padding": ONE}),
        pytest.param(
            (5, 3, 60, 75), (128, 3, 7, 7), BFLOAT16, {"stride": (2, 2), "padding": ((3, 3), (3, 2))}, marks=GPU
        ),
        pytest.param((2, 2, 7, 9, 10), (48, 2, 3, 2, 4), FLOAT16, {"padding": ((1, 0), *ONE)}, marks=GPU),
        pytest.param((3, 1, 700), (16, 1, 80), BFLOAT16, {"stride": (4,), "dilation": (2,)}, marks=GPU),
    ],
    ids=["small filter", "large filter", "volumes", "signals"],
)
def test_a_stem_matches_the_reference_and_keeps_an_infinity_in_its_windows(x, w, dtype, options, device):
    forward, _, by_filter = problems(x, w, dtype, **options)
    for problem in (forward, by_filter):
        assert_candidates_match(device, Stem, problem, pick=lambda found: list(found)[: 2 if is_gpu(device) else 1])
    arrays = operands(forward)
    arrays[0][1, 0].flat[50] = np.inf
    got, exact = first_result(device, solver_of(device, Stem), forward, arrays), in_float64(forward, arrays)
    assert np.array_equal(np.isfinite(got.astype(FLOAT32)), np.isfinite(exact))
    assert_compiles_for_ampere(device, 1)


@SLOW
@pytest.mark.parametrize("width", [4, pytest.param(12, marks=pytest.mark.exhaustive)])
def test_what_is_not_finite_stays_in_its_own_group_and_windows(device, width):
    for problem in problems((1, 36, 6, 6), (36, width, 3, 3), BFLOAT16, padding=ONE, groups=36 // width)[:2]:
        arrays = operands(problem)
        arrays[0][0, 13, 1, 1], arrays[0][0, 34, 4, 4] = np.inf, np.nan
        got, exact = first_result(device, solver_of(device, FewChannels), problem, arrays), in_float64(problem, arrays)
        np.testing.assert_allclose(got.astype(FLOAT32), exact, rtol=2**-7)


@SLOW
@pytest.mark.parametrize(("kind", "channels"), [(FewChannels, 16), (Stem, 3)])
def test_a_nan_at_the_edge_reaches_only_its_own_taps(kind, channels, device):
    assert_keeps_nan_to_its_taps(device, kind, problems((1, channels, 39, 69), (16, channels, 3, 3), BFLOAT16)[2])


@SLOW
def test_it_adds_a_bias_and_a_residual_and_writes_into_a_concatenation(device, monkeypatch):
    monkeypatch.setattr(concatenation, "LAUNCH_BYTES", 0)

    def function(x, w, bias):
        y = ops.relu(ops.conv2d(x, w, bias, padding=1, groups=4) + x)
        return ops.concatenate([x, ops.conv2d(y, w, padding=1, groups=4)], 1)

    arrays = [(normal(*shape) * 0.6).round() for shape in ((2, 5, 6, 32), (32, 8, 3, 3), (32,))]
    arrays[0] = arrays[0].transpose(0, 3, 1, 2)
    compiled, inputs = md.compile(function), [md.tensor(array, device, BFLOAT16) for array in arrays]
    assert_close(compiled(*inputs), function(*(md.tensor(array, "reference", BFLOAT16) for array in arrays)), 1e-6)
    plan = compiled.explain(*inputs)
    assert (
        next(each.op.split()[0] for each in plan.launches if "few channels" in each.algorithm) == "ConvForward+add+relu"
    )
    assert any(node.op.output_strides and node.op.direction for node in plan.graph.nodes)


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [((64, 168, 28, 28), (168, 24, 3, 3), 7), ((4, 64, 96, 96), (3, 64, 9, 9), 1), ((16, 128, 2048), (256, 8, 41), 16)],
)
def test_it_is_chosen_for_channels_that_fill_no_tile_of_a_librarys(x, w, groups):
    device = EmulatedGpu(FewChannels)
    assert all("few channels" in chosen(device, each).algorithm for each in problems(x, w, BFLOAT16, groups=groups))


@pytest.mark.parametrize(
    ("x", "w", "dtype", "groups"),
    [
        pytest.param((64, 64, 32, 32), (64, 64, 3, 3), BFLOAT16, 1, id="many channels"),
        pytest.param((64, 256, 32, 32), (256, 128, 3, 3), BFLOAT16, 2, id="wide groups"),
        pytest.param((64, 32, 32, 32), (64, 1, 3, 3), BFLOAT16, 32, id="a depth multiplier"),
        pytest.param((64, 32, 32, 32), (32, 32, 3, 3), FLOAT32, 1, id="float32"),
        pytest.param((1, 32, 8, 8), (32, 32, 3, 3), BFLOAT16, 1, id="little work"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*last resort")
def test_other_convolutions_are_left_to_other_solvers(x, w, dtype, groups):
    device = EmulatedGpu(FewChannels)
    assert not any(
        "few channels" in chosen(device, problem).algorithm for problem in problems(x, w, dtype, groups=groups)
    )
