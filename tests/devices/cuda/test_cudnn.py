"""cuDNN's plans on problems large enough for its tensor cores and transforms. The heuristic checks none of them."""

import itertools

import numpy as np
import pytest

import minidl as md
from minidl.codegen.contraction import StandardEpilogue
from minidl.devices.cuda.cudnn_engines import is_coarse, is_naive
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from minidl.tuning.measure import Bench
from minidl.tuning.solver import Binding
from tests.devices.gpu.candidates import assert_candidates_match, chosen, context_of, problems, run, solver_of
from tests.support.views import by_rows_and_by_columns

pytestmark = pytest.mark.gpu


def test_the_frontend_still_has_the_quick_way_to_run_a_plan():
    from minidl.devices.cuda.cudnn_execution import direct_execution
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, problem = md.device("cuda"), problems((2, 16, 8, 8), (16, 16, 3, 3), BFLOAT16)[0]
    solver, context = solver_of(device, Cudnn), context_of(device)
    candidate, plans = next(solver.candidates(problem, context)), solver._planner.plans(problem, context)
    assert direct_execution(plans, plans.position(candidate.configuration)) is not None


def leading_plans(device, problem, precision):
    """Return the first candidates of a solver that has planned nothing yet, each with the bytes of its result."""
    from minidl.devices.cuda.cudnn_plans import Cudnn

    solver, context = solver_of(device, Cudnn), context_of(device, precision)._replace(deterministic=True)
    solver._planner._plans.cache_clear()
    arrays = [np.random.default_rng(0).standard_normal(spec.shape) for spec in problem.inputs]
    candidates = itertools.islice(solver.candidates(problem, context), 4)
    return [(each, run(device, problem, Binding(solver, each, context), arrays).tobytes()) for each in candidates]


@pytest.mark.parametrize(("dtype", "precision"), [(BFLOAT16, "fp32"), (FLOAT32, "tf32"), (FLOAT32, "fp32")], ids=str)
def test_a_stored_ranking_gives_the_same_plans_without_the_heuristics(tmp_path, monkeypatch, dtype, precision):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device = md.device("cuda")
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    for problem in problems((8, 64, 28, 28), (128, 64, 3, 3), dtype, padding=((1, 1), (1, 1))):
        asked = leading_plans(device, problem, precision)
        assert asked
        assert leading_plans(device, problem, precision) == asked
        plans = solver_of(device, Cudnn)._planner.plans(problem, context_of(device, precision))
        assert any(map(plans.candidate, plans.names))
        assert plans.graph._lowered_graph.get_execution_plan_count() < len(plans.names)
        for file in (tmp_path / "cuda").iterdir():
            file.write_bytes(file.read_bytes()[:-9])
        assert leading_plans(device, problem, precision) == asked


@pytest.mark.parametrize(
    ("kernel", "options"),
    [(1, {}), (3, {}), (5, {}), (7, {}), (3, {"stride": (2, 2)}), (3, {"dilation": (2, 2)}), (3, {"groups": 4})],
    ids=str,
)
def test_no_plan_is_too_coarse_for_float32(kernel, options):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, padding = md.device("cuda"), ((kernel // 2,) * 2,) * 2
    solver, context, w = (
        solver_of(device, Cudnn),
        context_of(device),
        (32, 96 // options.get("groups", 1), kernel, kernel),
    )
    forward, *backward = problems((16, 96, 28, 28), w, FLOAT32, padding=padding, **options)
    fused = StandardEpilogue(bias=True, relu=True).attached_to(forward, folded=True)
    for problem in (forward, *backward, fused):
        bench, candidates = Bench(device, problem), list(solver.candidates(problem, context))
        faults = {each.algorithm: bench.check(Binding(solver, each, context))[1] for each in candidates}
        assert faults or problem is fused
        assert [(problem.op.name, name, fault) for name, fault in faults.items() if fault] == []


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("sizes", [(256, 512, 128), (301, 1001, 37), (3, 130, 515, 67)], ids=str)
def test_a_large_product_of_any_sizes_is_right_on_cudnn(sizes, dtype):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, (*stack, rows, inner, columns) = md.device("cuda"), sizes
    a, b = (by_rows_and_by_columns((*stack, *pair), dtype) for pair in ((rows, inner), (inner, columns)))
    for operands in itertools.product(a, b):
        problem = Problem(Matmul(), operands)
        with md.settings(precision="tf32", engines={"cuda": []}):
            assert chosen(device, problem).engine == "cudnn"
        assert_candidates_match(device, Cudnn, problem, precision="tf32", pick=lambda each: [next(each)])


@pytest.mark.parametrize(
    ("x", "w", "direction"),
    [
        ((8, 144, 160, 160), (75, 144, 1, 1), 2),
        ((8, 32, 160, 160), (32, 32, 3, 3), 2),
        ((1, 8192, 4, 4), (64, 8192, 3, 3), 0),
        ((1, 64, 4, 4), (8192, 64, 3, 3), 1),
    ],
    ids=str,
)
def test_no_plan_adds_up_in_16_bits(x, w, direction):
    """Terms of one sign show it, as their sum soon grows too large for the next part to count."""
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, problem = md.device("cuda"), problems(x, w, BFLOAT16)[direction]
    solver, context = solver_of(device, Cudnn), context_of(device)
    arrays = [np.full(spec.shape, value, BFLOAT16) for spec, value in zip(problem.inputs, (0.75, 1.125), strict=True)]
    pixels = x[0] * (x[2] - w[2] + 1) * (x[3] - w[3] + 1)
    largest = 0.75 * 1.125 * (w[1] * 9, w[0] * 4, pixels)[direction]
    found = {
        each.algorithm: float(run(device, problem, Binding(solver, each, context), arrays).max())
        for each in itertools.islice(solver.candidates(problem, context), 12)
    }
    assert found
    assert {name: value for name, value in found.items() if abs(value / largest - 1) > 2**-8} == {}


def plans_of_engines(problem, wanted):
    """Return the first plan that builds of each engine that `wanted` accepts, whether or not the solver offers it."""
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device = md.device("cuda")
    solver, context, found = solver_of(device, Cudnn), context_of(device), {}
    plans = solver._planner.plans(problem, context)
    for name in plans.names:
        if wanted(name[0]) and name[0] not in found and (candidate := plans.candidate(name)):
            found[name[0]] = Binding(solver, candidate, context)
    return list(found.values())


def test_the_engine_known_as_naive_has_no_knobs_and_needs_no_workspace():
    for problem in problems((16, 96, 28, 28), (32, 96, 5, 5), FLOAT32, padding=((2, 2), (2, 2))):
        (binding,) = plans_of_engines(problem, is_naive)
        assert (binding.candidate.workspace_bytes, binding.candidate.configuration[1]) == (0, ())


def test_the_engine_known_as_coarse_still_is():
    problem = problems((16, 96, 28, 28), (32, 96, 5, 5), FLOAT32, padding=((2, 2), (2, 2)))[2]
    (binding,) = plans_of_engines(problem, lambda engine: is_coarse(engine, problem))
    assert "is off by" in Bench(md.device("cuda"), problem).check(binding)[1]
