"""Hopper's own convolutions, against the reference. The emulator cannot run them."""

from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.codegen.fused import Fused, ProductNest
from minidl.core.dispatch import apply
from minidl.core.reductions import Moments
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minidl.ir.operation import Problem
from minidl.tuning.solver import Context
from tests.devices.gpu.candidates import (
    assert_candidates_match,
    first_result,
    in_float64,
    operands,
    problems,
    solver_of,
)
from tests.devices.gpu.nests.test_product_nests import products_in

pytest.importorskip("cuda.bindings.nvrtc")
from minidl.devices.cuda.hopper import convolution, filter_gradient
from minidl.devices.cuda.hopper.convolution import HopperConvolutionNests
from minidl.devices.cuda.hopper.filter_gradient import HopperFilterGradient
from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target

ONE = ((1, 1), (1, 1))
H100, FIXED = SimpleNamespace(target=nvidia_target("sm_90", 132)), Context("", "", "bf16", False, fixed_sizes=True)


@pytest.fixture
def hopper(monkeypatch):
    device = md.device("cuda")
    if "sm_90" not in device.hardware:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(convolution, "FEWEST_TILES", 0)
    monkeypatch.setattr(convolution, "MOST_COST", 1000)
    monkeypatch.setattr(filter_gradient, "FEWEST_PIXELS", 0)
    monkeypatch.setattr(filter_gradient, "LEAST_BUSY", 0)
    return device


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "w", "dtype", "options"),
    [
        pytest.param((2, 64, 16, 16), (64, 64, 3, 3), "bfloat16", {"padding": 1}, id="whole tiles"),
        pytest.param((3, 72, 13, 19), (104, 72, 3, 3), "float16", {}, id="ragged"),
        pytest.param((2, 16, 21, 9), (24, 16, 2, 5), "bfloat16", {"padding": (0, 3), "dilation": 2}, id="dilated"),
        pytest.param((90, 8, 20, 40), (8, 8, 3, 3), "bfloat16", {"padding": 1}, id="many tiles"),
    ],
)
def test_a_convolution_shares_a_kernel_with_what_follows_it_each_way(hopper, x, w, dtype, options):
    def function(x, w):
        y = ops.conv2d(x, w, **options)
        back = ops.where(x > 0, ops.conv_transpose2d(y.clip(-1, 1), w, **options), 0)
        return y, *apply(Moments((0, 2, 3)), y), back, back.sum((0, 2, 3))

    assert products_in(function, hopper, x, w, dtype=dtype) == [1, 1]


@pytest.mark.gpu
def test_a_strided_data_gradient_shares_a_kernel_that_reduces_nothing(hopper):
    def function(g, w, skip):
        return [abs(ops.conv_transpose2d(g, w, None, 2, 1, (1, 0))) * skip[::-1]]

    assert products_in(function, hopper, (3, 128, 9, 10), (128, 64, 3, 3), (3, 64, 18, 19)) == [1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "w", "dtype", "padding"),
    [
        ((2, 64, 16, 8), (64, 64, 3, 3), BFLOAT16, ONE),
        ((25, 128, 21, 26), (192, 128, 3, 3), FLOAT16, ((0, 1), (0, 0))),
    ],
)
def test_a_filters_gradient_matches_the_reference_and_keeps_an_infinity_to_its_taps(hopper, x, w, dtype, padding):
    problem = problems(x, w, dtype, padding=padding)[2]
    assert_candidates_match(hopper, HopperFilterGradient, problem)
    arrays = operands(problem)
    arrays[0][1, 5, -1, -1] = np.inf
    got = first_result(hopper, solver_of(hopper, HopperFilterGradient), problem, arrays)
    assert np.array_equal(np.isfinite(got.astype(FLOAT32)), np.isfinite(in_float64(problem, arrays)))


def with_moments(core):
    moments = Problem(Moments((0, 2, 3)), core.outputs)
    return Problem(ProductNest(Fused.of(moments)).computing(0, core.op, core.outputs, stored=True), core.inputs)


@pytest.mark.parametrize(
    ("x", "wanted"),
    [
        pytest.param((256, 64, 56, 56), (True, True), id="whole tiles"),
        pytest.param((256, 128, 28, 28), (True, False), id="ragged tiles"),
        pytest.param((256, 256, 16, 16), (False, True), id="a large filter"),
        pytest.param((256, 64, 9, 9), (False, False), id="mostly padding"),
        pytest.param((4, 512, 8, 8), (False, False), id="few pixels for its filter"),
        pytest.param((1, 64, 32, 32), (False, False), id="little work"),
    ],
)
def test_they_are_chosen_where_they_beat_cudnn(x, wanted):
    forward, _, by_filter = problems(x, (x[1], x[1], 3, 3), BFLOAT16, padding=ONE)
    fused = HopperConvolutionNests(H100).suits(with_moments(forward), FIXED)
    assert (fused, HopperFilterGradient(H100).suits(by_filter, FIXED)) == wanted


@pytest.mark.thorough
def test_the_kernels_compile_without_a_gpu():
    forward, _, by_filter = problems((256, 64, 56, 56), (64, 64, 3, 3), BFLOAT16, padding=ONE)
    for kind, problem in ((HopperConvolutionNests, with_moments(forward)), (HopperFilterGradient, by_filter)):
        solver = kind(H100)
        assert solver.suits(problem, FIXED)
        source = solver.sources(problem, FIXED, next(solver.candidates(problem, FIXED)))[0]
        assert Nvrtc(H100.target).compile(source).startswith(b"\x7fELF")
