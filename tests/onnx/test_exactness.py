"""Integers that never pass through too short a float, and float32 scales that stand for fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest

import minidl as md
from tests.onnx.support import in_runtime, model_of

ROUNDINGS = {"floor": math.floor, "ceil": math.ceil}
ROUNDINGS |= {"round_prefer_floor": lambda at: math.ceil(at - Fraction(1, 2))}
ROUNDINGS |= {"round_prefer_ceil": lambda at: math.floor(at + Fraction(1, 2))}


def run(device, op_type, *inputs, **attributes):
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, ["y"], **attributes)
    return md.onnx.backend.run_node(node, [x for x in inputs if x is not None], device)[0]


def test_a_third_of_six_cells_is_the_first_and_the_fourth(device):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert run(device, "Resize", np.arange(6, dtype="f4"), None, np.float32([1 / 3]), **options).tolist() == [0, 3]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation, shift", [("asymmetric", 0), ("half_pixel", Fraction(1, 2))])
def test_the_nearest_cell_is_that_of_the_fraction_which_a_scale_stands_for(rounding, transformation, shift):
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    for scale in map(Fraction, ["1/3", "2/3", "1/6", "1/10", "3/5", "7/10", "4/3", "6/5", "224/300"]):
        got = run("reference", "Resize", np.arange(300, dtype="f4"), None, np.float32([scale]), **options)
        places = [(n + shift) / scale - shift for n in range(len(got))]
        assert got.tolist() == [min(max(ROUNDINGS[rounding](at), 0), 299) for at in places], scale


def test_resized_integers_are_copied_exactly_or_rounded_within_their_range(device):
    large = np.int64([2**62 + 1, -(2**53) - 1])
    assert run(device, "Resize", large, None, np.float32([2])).tolist() == np.repeat(large, 2).tolist()
    assert set(run(device, "Resize", np.full(7, 201, "u1"), None, np.float32([3.3]), mode="linear")) == {201}
    edge = run(device, "Resize", np.uint8([0, 0, 255, 255]), None, np.float32([4]), mode="cubic")
    assert edge.tolist() == sorted(edge) and (edge[0], edge[-1]) == (0, 255)


@pytest.mark.parametrize("kind", ["int64", "int32", "float32"])
def test_the_power_of_an_integer_is_exact(device, kind):
    pairs = [(10, 15), (10, 18), (3, 39), (-7, 21), (2, 62), (0, 0), (0, 100), (-1, 101), (-1, -3), (1, -2), (2, -1)]
    bases, exponents = zip(*pairs, strict=True)
    expected = [int(Fraction(base) ** exponent) for base, exponent in pairs]
    assert run(device, "Pow", np.int64(bases), np.array(exponents, kind)).tolist() == expected


def test_mixed_powers_lose_no_whole_number(device):
    assert run(device, "Pow", np.int64([10**14, 10**14 - 1, 49]), np.float32([0.5])).tolist() == [10**7, 10**7 - 1, 7]
    assert run(device, "Pow", np.float32([-1]), np.int64([2**24 + 1])).tolist() == [-1]


@pytest.mark.parametrize("kind", ["int32", "uint32", "int64", "uint64"])
def test_products_of_integers_are_exact_and_wrap_as_numpys_do(device, kind):
    bounds = np.iinfo(kind)
    a, b = np.random.default_rng(0).integers(bounds.min, bounds.max, (2, 5, 5), kind)
    assert np.array_equal(run(device, "MatMul", a, b), a @ b)
    assert np.array_equal(run("reference", "Gemm", a, b, a, alpha=3.0, beta=2.0), 3 * a @ b + 2 * a)
    assert np.array_equal(run("reference", "Einsum", a, b, equation="ij,kj->ik"), a @ b.T)


def test_reductions_of_integers_keep_their_digits(device):
    rows = np.int64([[10**15 + 1, 10**15 + 4], [-(2**24) - 1, -(2**24) - 2]])
    assert run(device, "ReduceMean", rows, np.int64([1]), keepdims=0).tolist() == [10**15 + 2, -(2**24) - 1]
    assert run(device, "ReduceL2", np.int32([3, 4]) * (2**24 + 1), keepdims=0) == 5 * (2**24 + 1)
    assert run(device, "ReduceLogSumExp", np.int32([2**24 + 1, 0]), keepdims=0) == 2**24 + 1


def test_a_range_counts_in_its_own_type(device):
    assert run(device, "Range", *np.float64([0, 0.35, 0.1])).tolist() == [n * 0.1 for n in range(4)]
    assert run(device, "Range", *np.int64([0, 2**61 + 1, 2**60])).tolist() == [0, 2**60, 2**61]


def test_a_quantised_model_with_external_4_bit_weights_agrees_with_onnx_runtime(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        q = QuantizeLinear(x, step, zero) rounded = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = 0, block_size = 2>(packed, scales) y = MatMul(rounded, w) }"""
    random = np.random.default_rng(0)
    constants = {"step": np.float32(0.01), "zero": np.uint8(100), "scales": random.random((2, 3), "float32")}
    model = model_of(text, opset=21, packed=random.integers(-8, 8, (4, 3)).astype(ml_dtypes.int4), **constants)
    model.ir_version, x = 10, random.standard_normal((9, 4), "float32")
    (expected,) = in_runtime(model.SerializeToString(), x)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_allclose(md.onnx.load(tmp_path / "model.onnx").to_device("reference")(x), expected, atol=1e-5)
