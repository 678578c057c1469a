"""Exact products on the GPU, with values that TF32 would round."""

import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from tests.devices.gpu.candidates import Drawn, assert_candidates_match, chosen, problems
from tests.support.arrays import normal
from tests.support.sampling import sample
from tests.support.views import by_rows_and_by_columns

pytestmark = pytest.mark.gpu


@st.composite
def products(draw):
    rows, inner, columns = (draw(st.integers(1, 300)) for _ in range(3))
    stack, dtype = draw(st.sampled_from([(), (1,), (3,)])), draw(st.sampled_from([FLOAT32, FLOAT64]))
    a, b = (by_rows_and_by_columns((*stack, *sizes), dtype) for sizes in ((rows, inner), (inner, columns)))
    return Drawn([Problem(Matmul(), operands) for operands in itertools.product(a, b)])


@st.composite
def pointwise(draw):
    batch, height, width, channels, outputs = (
        draw(st.integers(*n)) for n in [(3, 5), *[(17, 23)] * 2, *[(99, 140)] * 2]
    )
    dtype = draw(st.sampled_from([FLOAT32, FLOAT64]))
    return Drawn(problems((batch, channels, height, width), (outputs, channels, 1, 1), dtype))


@pytest.mark.parametrize("strategy", [products, pointwise])
def test_every_candidate_matches_the_reference(strategy, pytestconfig):
    from minidl.devices.cuda.cublas import Cublas

    for drawn in sample(strategy(), pytestconfig.getoption("--examples") or 6, strategy.__name__):
        for problem in drawn.problems:
            assert_candidates_match(md.device("cuda"), Cublas, problem)


def test_only_a_pointwise_convolution_is_a_product():
    def algorithms(kernel, **options):
        directions = problems((8, 128, 16, 16), (128, 128, kernel, kernel), FLOAT32, **options)
        return {chosen(md.device("cuda"), problem).algorithm for problem in directions}

    assert algorithms(1) == {"cuBLAS gemm"}
    assert "cuBLAS gemm" not in algorithms(3) | algorithms(1, stride=(2, 1)) | algorithms(1, padding=((0, 0), (1, 0)))


@pytest.mark.parametrize("stack", [(), (4,)])
def test_a_large_product_is_rounded_only_under_tf32(mode, stack):
    a, b = normal(*stack, 512, 256), normal(*stack, 256, 384, seed=1)

    def error(precision):
        with md.settings(precision=precision):
            return np.abs(mode(md.ops.matmul)(md.tensor(a, "cuda"), b).numpy() - a.astype(FLOAT64) @ b).max()

    assert error("fp32") < 2e-4 < 2e-3 < error("tf32")
