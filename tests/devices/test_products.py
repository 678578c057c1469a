"""Every solver of matrix products, on operands with any strides."""

import numpy as np
import pytest

from minidl.codegen.contraction import StandardEpilogue
from minidl.core.device import strided
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.tuning import contraction_oracle
from minidl.tuning.measure import Bench
from tests.support.arrays import assert_close
from tests.support.candidates import every_binding

HEADS, HEADS_BY_COLUMNS = (0, 2, 1, 3), (0, 3, 1, 2)


def product(dtype, a, b, order=None):
    """Each operand is a shape with its strides, or with the order of its axes in memory."""
    specs = [
        Spec.dense(shape, dtype, layout)
        if sorted(layout) == list(range(len(shape)))
        else Spec.strided(shape, dtype, layout)
        for shape, layout in (a, b)
    ]
    return Problem(Matmul(order=order), tuple(specs))


PROBLEMS = {
    "scores": product(BFLOAT16, ((2, 3, 37, 20), HEADS), ((2, 3, 20, 37), HEADS_BY_COLUMNS)),
    "joined heads": product(FLOAT32, ((2, 3, 37, 45), (0, 1, 2, 3)), ((2, 3, 45, 16), HEADS), HEADS),
    "keys' gradient": product(
        FLOAT16, ((2, 3, 16, 45), HEADS_BY_COLUMNS), ((2, 3, 45, 37), (0, 1, 2, 3)), HEADS_BY_COLUMNS
    ),
    "columns in 16 bits": product(BFLOAT16, ((2, 35, 300), (0, 2, 1)), ((2, 300, 70), (0, 1, 2))),
    "shared and sliced": product(FLOAT64, ((3, 19, 301), (6000, 310, 1)), ((3, 301, 9), (0, 1, 305))),
    "all by columns": product(FLOAT32, ((300, 197), (1, 0)), ((197, 65), (1, 0)), (1, 0)),
    "a short batch": product(FLOAT32, ((21, 530), (0, 1)), ((530, 261), (1, 0))),
    "one row": product(FLOAT32, ((4, 1, 33), (0, 1, 2)), ((4, 33, 21), (0, 2, 1))),
    "one column": product(FLOAT32, ((21, 33), (1, 0)), ((33, 1), (0, 1))),
    "one term": product(FLOAT32, ((21, 1), (5, 1)), ((1, 18), (0, 1))),
}
PROBLEMS["fused heads"] = StandardEpilogue(True, True, True).attached_to(PROBLEMS["joined heads"])


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("fixed_sizes", [True, False], ids=["fixed", "open"])
def test_every_candidate_is_right_and_stays_in_its_buffers(device, name, fixed_sizes):
    problem, context = PROBLEMS[name], device.context(Scope(fixed_sizes=fixed_sizes))
    bench, bindings = Bench(device, problem), every_binding(device, problem, context)
    faults = {f"{each.solver.name} {each.candidate.algorithm}": bench.check(each)[1] for each in bindings}
    assert {name: fault for name, fault in faults.items() if fault} == {}
    assert not all(binding.solver.last_resort for binding in bindings)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_oracle_agrees_with_numpy(name):
    problem = PROBLEMS[name]
    arrays = contraction_oracle.operands(problem)
    a, b, *terms = (
        strided(np.resize(array, spec.span).view(UINT8), 0, spec).astype(FLOAT64)
        for array, spec in zip(arrays, problem.inputs, strict=True)
    )
    expected = np.maximum(a @ b + sum(terms), 0) if terms else a @ b
    assert_close(contraction_oracle.results(problem, arrays)[0], expected.transpose(problem.outputs[0].order), 1e-6)
