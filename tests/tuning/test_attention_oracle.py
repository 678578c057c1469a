import numpy as np
import pytest

import minidl as md
from minidl.core.backprop import Backward
from minidl.core.device import strided
from minidl.core.dispatch import apply
from minidl.ir.dtypes import BOOL, FLOAT64, UINT8
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.attention import Attention
from minidl.tuning import attention_oracle


@pytest.mark.parametrize("masks", [(), (Spec((2, 1, 1, 1, 7), BOOL), Spec((5, 7), FLOAT64)), (Spec((), FLOAT64),)])
def test_the_oracle_agrees_with_the_decomposition(masks, monkeypatch):
    monkeypatch.setattr(attention_oracle, "BLOCK", 3)
    query = Spec.dense((2, 2, 3, 5, 4), FLOAT64, (0, 3, 1, 2, 4))
    op, inputs = Attention(0.5, True), (query, Spec((2, 2, 1, 7, 4), FLOAT64), Spec((2, 2, 1, 7, 3), FLOAT64), *masks)
    y, log_sums = op.infer(*inputs)
    backward = Backward(op, inputs, tuple(op.saves(*inputs)), (True, False), (True,) * 3 + (False,) * len(masks), False)
    for problem in (Problem(op, inputs), Problem(backward, (*inputs, y, log_sums, y))):
        arrays = attention_oracle.operands(problem)
        values = [strided(array.view(UINT8), 0, spec) for array, spec in zip(arrays, problem.inputs, strict=True)]
        exact = apply(problem.op, *(md.tensor(x, "reference") for x in values))
        for found, right, spec in zip(attention_oracle.results(problem, arrays), exact, problem.outputs, strict=True):
            np.testing.assert_allclose(found, right.numpy().transpose(spec.order), atol=1e-12)
