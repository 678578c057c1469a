"""Products inside generated kernels: on the emulator, compiled by NVRTC, and on a GPU."""

import pytest

import minidl as md
from minidl import layers, ops
from minidl.codegen.fused import Fused, ProductNest
from minidl.core.dispatch import apply
from minidl.core.reductions import Moments
from minidl.devices.gpu.convolution.depthwise_nests import DepthwiseNests
from minidl.devices.gpu.kernel_cache import binary_of
from minidl.devices.gpu.nests import products
from minidl.devices.gpu.nests.products import ProductNests
from minidl.ir.dtypes import BFLOAT16
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from tests.devices.gpu.candidates import context_of, solver_of
from tests.devices.gpu.emulator import COMPILER, TARGET, EmulatedGpu
from tests.support.arrays import assert_close, normal
from tests.support.watching import poisoned


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(products, "FEWEST_ROW_TILES", 0)
    monkeypatch.setattr(products, "OWN_LAUNCH", 0)
    if request.param == "cuda":
        return md.device("cuda")
    if COMPILER is None:
        pytest.skip("needs g++")
    return EmulatedGpu(ProductNests, DepthwiseNests, target=TARGET._replace(multiprocessors=1))


def halves(device, *shapes, dtype="bfloat16"):
    """Small whole numbers, whose products are exact in any order. Images are channels-last."""
    arrays = [(normal(*shape, seed=n) * 0.7).round() for n, shape in enumerate(shapes)]
    arrays = [x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in arrays]
    return [md.tensor(x, device, dtype) for x in arrays]


def products_in(function, device, *shapes, dtype="bfloat16"):
    """Return how many products each ProductNest has, after comparing the function's results with the reference's."""
    compiled, inputs = md.compile(function), halves(device, *shapes, dtype=dtype)
    with poisoned(device):
        results = compiled(*inputs)
    for y, exact in zip(results, function(*halves("reference", *shapes, dtype=dtype)), strict=True):
        assert_close(y, exact, 1e-4)
    return [len(node.op.cores) for node in compiled.explain(*inputs).graph.nodes if isinstance(node.op, ProductNest)]


def test_two_products_share_a_kernel_with_a_reduction_and_one_is_stored(device):
    def function(x, g, w, v):
        y = ops.conv2d(x, w)
        z = ops.relu(y + ops.conv_transpose2d(g, v))
        return y, z, *apply(Moments((0, 2, 3)), z)

    assert products_in(function, device, (3, 24, 11, 13), (3, 64, 11, 13), (40, 24, 1, 1), (64, 40, 1, 1)) == [2]
    if isinstance(device, EmulatedGpu):
        pytest.importorskip("cuda.bindings.nvrtc")
        from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target

        (source,) = (source for source in device.emulator.libraries if "products.cuh" in source)
        assert binary_of(Nvrtc(nvidia_target("sm_80", 1)), source).startswith(b"\x7fELF")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("inner", "columns", "dtype"), [(8, 296, "float16"), (128, 128, "bfloat16"), (72, 8, "bfloat16")]
)
def test_a_product_of_matrices_takes_any_whole_number_of_pieces(inner, columns, dtype, device):
    def function(x, w, skip):
        return [abs(x[:, 8:] @ w).reshape(skip.shape) * skip[::-1]]

    with md.settings(deterministic=inner == 128):  # Its kernels take their sizes at launch.
        assert products_in(function, device, (150, inner + 8), (inner, columns), (3, 50, columns), dtype=dtype) == [1]


@pytest.mark.parametrize(
    ("x", "stride"), [((3, 24, 9, 11), 1), pytest.param((5, 136, 13, 8), 2, marks=pytest.mark.thorough)]
)
def test_a_depthwise_convolution_shares_a_kernel_with_what_follows_it_each_way(x, stride, device):
    def function(x, w):
        y = ops.conv2d(x, w, stride=stride, padding=1, groups=len(w))
        moments, extra = apply(Moments((0, 2, 3)), y), [(size - 1) % stride for size in x.shape[2:]]
        back = ops.where(x > 0, ops.conv_transpose2d(y, w, None, stride, 1, extra, len(w)), 0)
        return y, *moments, back, back.sum((0, 2, 3))

    assert products_in(function, device, x, (x[1], 1, 3, 3)) == [1, 1]


@pytest.mark.thorough
def test_a_product_that_is_read_at_other_points_is_stored_first(device):
    def function(x, w):
        y = ops.conv2d(x, w)
        return [y + y[::-1]]

    assert products_in(function, device, (2, 16, 8, 8), (16, 16, 1, 1)) == []


@pytest.mark.thorough
def test_a_layer_reports_the_kernel_that_ran_it_and_keeps_its_limit_and_engine(device):
    def algorithm(layer):
        model = layers.Sequential(layer, layers.BatchNorm()).to_device(device)
        with md.settings(precision="bf16"):
            md.compile(model)(*halves(device, (4, 16, 32, 32)))
        return layer.plans()["forward"].algorithm

    assert "with products" in algorithm(layers.Convolution(16, 1, bias=False))
    assert "with products" not in algorithm(layers.Convolution(16, 1, bias=False, prefer="no_workspace"))
    assert "with products" not in algorithm(layers.CudnnConvolution(16, 1, bias=False))


@pytest.mark.parametrize(("inner", "columns", "wanted"), [(64, 256, True), (256, 64, True), (512, 256, False)])
def test_a_product_that_waits_for_arithmetic_is_left_to_a_library(inner, columns, wanted):
    device = EmulatedGpu(ProductNests, target=TARGET._replace(multiprocessors=132))
    specs = Spec((2**18, inner), BFLOAT16), Spec((inner, columns), BFLOAT16)
    moments = Problem(Moments((0,)), Matmul().infer(*specs))
    op = ProductNest(Fused.of(moments)).computing(0, Matmul(), moments.inputs, stored=True)
    assert solver_of(device, ProductNests).suits(Problem(op, specs), context_of(device)) == wanted
