"""Which of cuDNN's plans are offered."""

import pytest

import minidl as md
from minidl.core.settings import current_scope
from minidl.core.spec import FLOAT32
from minidl.tuning.measure import Bench, Binding
from tests.devices.cuda.candidates import problems, solver_of


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [3, 5])
def test_no_plan_that_the_heuristic_could_take_is_too_coarse_for_float32(kernel):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, padding = md.device("cuda"), ((kernel // 2,) * 2,) * 2
    solver, context = solver_of(device, Cudnn), device.context(current_scope())
    for problem in problems((16, 192, 28, 28), (32, 192, kernel, kernel), FLOAT32, padding=padding):
        bench, candidates = Bench(device, problem), list(solver.candidates(problem, context))
        faults = {each.algorithm: bench.check(Binding(solver, each, context))[1] for each in candidates}
        assert faults and not any(faults.values()), (problem, faults)
