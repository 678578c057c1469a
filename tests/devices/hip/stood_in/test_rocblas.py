"""Matrix products through the stand-in for rocBLAS."""

import numpy as np
import pytest

from minidl.codegen.matrices import WideMatmul
from minidl.devices.hip import rocblas
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.tuning.solver import Binding
from tests.devices.gpu.candidates import assert_candidates_match, context_of, operands, problems, run, solver_of
from tests.support.arrays import assert_within_rounding

BY_ROWS, BY_COLUMNS, SPLIT_HEADS = (0, 1), (1, 0), (0, 2, 1, 3)
CASES = {
    "by rows": (Matmul(), FLOAT32, ((5, 7), BY_ROWS), ((7, 3), BY_ROWS)),
    "by columns": (Matmul(), FLOAT64, ((5, 7), BY_COLUMNS), ((7, 3), BY_COLUMNS)),
    "a long sum": (Matmul(), FLOAT16, ((5, 300), BY_ROWS), ((300, 3), BY_COLUMNS)),
    "one row": (Matmul(), FLOAT32, ((1, 7), BY_ROWS), ((7, 3), BY_COLUMNS)),
    "one column": (Matmul(), BFLOAT16, ((5, 7), BY_COLUMNS), ((7, 1), BY_ROWS)),
    "one term": (Matmul(), FLOAT32, ((5, 1), BY_ROWS), ((1, 3), BY_ROWS)),
    "split heads": (Matmul(), BFLOAT16, ((2, 7, 5, 4), SPLIT_HEADS), ((2, 7, 4, 6), (0, 3, 1, 2))),
    "wide sums": (WideMatmul(), BFLOAT16, ((4, 300), BY_COLUMNS), ((300, 6), BY_ROWS)),
}


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_matches_numpy(name, gpu, monkeypatch):
    monkeypatch.setattr(rocblas, "MOST_MATRICES", 3)
    op, dtype, *layouts = CASES[name]
    problem = Problem(op, tuple(Spec.dense(shape, dtype, order) for shape, order in layouts))
    solver, context, (a, b) = solver_of(gpu, rocblas.Rocblas), context_of(gpu), operands(problem)
    candidates = list(solver.candidates(problem, context))
    assert [bool(each.workspace_bytes) for each in candidates] == [True] * (a.shape[-1] == 300) + [False]
    for candidate in candidates:
        got = run(gpu, problem, Binding(solver, candidate, context), [a, b])
        assert_within_rounding(got, a.astype(np.float64) @ b, a.shape[-1])


def test_a_large_pointwise_convolution_is_a_product_in_every_direction(gpu):
    for problem in problems((2, 96, 24, 24), (80, 96, 1, 1), FLOAT32):
        assert_candidates_match(gpu, rocblas.Rocblas, problem)
