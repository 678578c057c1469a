import pytest

import minidl as md
from minidl.codegen.contraction import StandardEpilogue
from minidl.devices.cpu.products.dot import DotProducts
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.tuning.measure import Bench
from tests.support.candidates import every_binding


@pytest.mark.parametrize(
    ("dtype", "rows", "inner", "columns", "fused"),
    [
        (FLOAT32, 2, 128, 512, False),
        (FLOAT32, 5, 133, 301, True),
        (BFLOAT16, 3, 130, 131, True),
        (FLOAT64, 8, 129, 129, False),
    ],
)
def test_a_few_rows_are_right_and_stay_in_their_buffers(dtype, rows, inner, columns, fused):
    a, b = Spec.strided((rows, inner), dtype, (inner + 3, 1)), Spec.dense((inner, columns), dtype, (1, 0))
    problem, device = Problem(Matmul(), (a, b)), md.device("cpu")
    problem = StandardEpilogue(True, True, True).attached_to(problem) if fused else problem
    first, *_ = every_binding(device, problem, device.context(Scope(fixed_sizes=rows == 3)))
    assert isinstance(first.solver, DotProducts)
    assert not Bench(device, problem).check(first)[1]
