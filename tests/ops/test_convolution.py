"""Convolution under each preference and with each solver, and the cases that other frameworks got wrong."""

import itertools

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl import layers, ops
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minidl.ir.scope import PREFERENCES
from minidl.tuning.solver import Binding
from tests.ops import strategies
from tests.ops.check import assert_all_match, assert_engines, check, on_the_reference, seed_for
from tests.ops.table import BY_NAME, Case
from tests.support.arrays import assert_close, assert_within_rounding, flat, normal
from tests.support.sampling import for_examples
from tests.support.training import forward_backward
from tests.support.watching import choices_of, is_gpu, poisoned

ROW = BY_NAME["conv2d"]
DIRECTIONS = {"forward", "backward_data", "backward_filter"}
CASES = (
    st.sampled_from([FLOAT32, BFLOAT16, FLOAT16])
    .flatmap(strategies.convolutions)
    .map(lambda drawn: Case(drawn[:2], drawn[2]))
)
LIMITS = {"fastest": None, "limited_workspace": 4096, "no_workspace": None, "autotune": 2**20}


def assert_preference_held(choice, prefer, device):
    limit = 0 if prefer == "no_workspace" else LIMITS[prefer]
    assert limit is None or choice.workspace_bytes <= limit
    assert choice.source == "measured" or prefer != "autotune"
    if not is_gpu(device) and choice.source == "heuristic":
        ranked = choice.binding.solver.candidates(choice.problem, choice.binding.context)
        assert choice.binding.candidate == next(c for c in ranked if limit is None or c.workspace_bytes <= limit)


@pytest.mark.parametrize("prefer", PREFERENCES)
def test_the_op_is_right_and_within_its_limit_under_each_preference(device, mode, prefer):
    def test(case):
        with md.settings(prefer=prefer, workspace_byte_limit=LIMITS[prefer]):
            choices = check(ROW, device, mode is md.compile, case)
        assert {choice.problem.op.direction for choice in choices} - {None} == DIRECTIONS
        assert_engines(choices, device)
        for choice in choices:
            if choice.problem.op.direction:
                assert_preference_held(choice, prefer, device)

    for_examples(CASES, test, prefer, device, on_gpu=2)


@pytest.mark.parametrize("prefer", PREFERENCES)
def test_cudnn_convolution_is_right_and_reports_what_ran_under_each_preference(device, mode, prefer):
    def test(case):
        (x, weight), expected = case.arrays, on_the_reference(ROW, case)
        layer = layers.CudnnConvolution(
            len(weight),
            weight.shape[2:],
            **case.options,
            bias=False,
            prefer=prefer,
            workspace_byte_limit=LIMITS[prefer],
        )
        layer.as_type(x.dtype).to_device(device).load_state_dict({"weight": weight})
        with poisoned(device), choices_of(device) as choices:
            results = forward_backward(layer, x, seed_for(expected[0].shape), mode)
        assert_all_match(results, expected, case)
        ran = {choice.problem.op.direction: choice for choice in choices if choice.problem.op.direction}
        assert ran.keys() == DIRECTIONS
        assert layer.plans() == ran
        assert_engines(choices, device)
        for choice in ran.values():
            assert choice.engine == "cudnn" or not is_gpu(device)
            assert_preference_held(choice, prefer, device)

    for_examples(CASES, test, prefer, device, on_gpu=2)


def test_every_solver_that_applies_is_right_in_each_direction(device):
    ran = set()

    def test(case):
        with choices_of(device) as choices:
            check(ROW, device, False, case)
        (x, weight), (y, dx, dw) = case.arrays, on_the_reference(ROW, case)
        dy = seed_for(y.shape).astype(x.dtype)
        roles = {"forward": (x, weight, y), "backward_data": (dy, weight, dx), "backward_filter": (x, dy, dw)}
        for choice in (choice for choice in choices if choice.problem.op.direction):
            problem, context = choice.problem, choice.binding.context
            *operands, exact = roles[problem.op.direction]
            inputs = [device.allocate(spec.nbytes) for spec in problem.inputs]
            for buffer, spec, array in zip(inputs, problem.inputs, operands, strict=True):
                device.write(buffer, spec, array)
            for solver in device.selector.solvers:
                applies = isinstance(problem.op, solver.ops) and solver.suits(problem, context)
                if not applies or solver.refusal(problem, context):
                    continue
                for candidate in itertools.islice(solver.candidates(problem, context), 3):
                    with poisoned(device):
                        output, workspace = map(device.allocate, (problem.outputs[0].nbytes, candidate.workspace_bytes))
                    launch = Binding(solver, candidate, context).bind(problem, inputs, [output], workspace)
                    for _ in range(2):  # the second launch finds the first one's output and workspace
                        launch()
                        got, terms = device.read(output, problem.outputs[0]), max(case.size, y.size) / exact.size
                        assert_within_rounding(got, exact, terms, f"{solver.engine} {candidate} on {case}")
                    ran.add((problem.op.direction, solver.engine, candidate.algorithm))

    for_examples(CASES, test, "solvers", device, on_gpu=3)
    assert all(sum(direction == each for each, *_ in ran) >= 2 for direction in DIRECTIONS)


def convolve(x, weight, device, mode, **options):
    return mode(lambda x, weight: ops.conv2d(x, weight, **options))(x, md.tensor(weight, device)).numpy()


@pytest.mark.parametrize(
    ("x", "weight", "stride", "expected"), [([1, 2, 3, 4], [1, 1, 1], 2, [6, 7]), ([1, 2, 3], [1], 3, [1])]
)
def test_same_padding_with_a_stride_puts_the_odd_cell_at_the_end(device, mode, x, weight, stride, expected):
    assert_close(convolve(flat(x), flat(weight), device, mode, stride=stride, padding="same"), flat(expected))


def test_an_empty_batch_gives_an_empty_output_and_a_zero_filter_gradient(device, mode):
    layer = layers.Convolution(4, 3).to_device(device)
    y, dx, dw, db = forward_backward(layer, normal(0, 2, 5, 6), normal(0, 4, 3, 4), mode)
    assert (y.shape, dx.shape) == ((0, 4, 3, 4), (0, 2, 5, 6))
    assert_close(dw, np.zeros((4, 2, 3, 3)), 0)
    assert_close(db, np.zeros(4), 0)


@pytest.mark.parametrize("take", [lambda x: x, md.tensor, md.from_dlpack], ids=["array", "tensor", "dlpack"])
def test_a_reversed_view_is_convolved_in_its_own_order(device, mode, take):
    x = take(flat([1, 2, 3, 4])[..., ::-1])
    x = x.to_device(device) if isinstance(x, md.Tensor) else x
    assert_close(convolve(x, flat([1, 10]), device, mode), flat([34, 23, 12]))


VIEWS = {
    "reversed": lambda n, c, h, w: normal(n, c, h, w)[::-1, ::-1, ::-1, ::-1],
    "sliced": lambda n, c, h, w: normal(n, 2 * c, h + 1, 3 * w)[:, ::2, 1:, ::3],
    "transposed": lambda n, c, h, w: normal(w, h, c, n).T,
    "channels_last": lambda n, c, h, w: normal(n, h, w, c).transpose(0, 3, 1, 2),
    "broadcast": lambda n, c, h, w: np.broadcast_to(normal(c, 1, w), (n, c, h, w)),
    "big_endian": lambda *shape: normal(*shape).astype(">f4"),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1)], ids=str)
def test_a_view_has_the_result_and_the_tuning_key_of_a_fresh_copy(device, mode, view, shape):
    layer = layers.Convolution(2, 3, padding=1).to_device(device)
    x, dy = VIEWS[view](*shape), VIEWS[view](2, 2, *shape[2:])
    results = forward_backward(layer, x, dy, mode)
    problems = [choice.problem for choice in layer.plans().values()]
    expected = forward_backward(layer, np.array(x, FLOAT32, order="C"), np.array(dy, FLOAT32, order="C"), mode)
    for got, fresh in zip(results, expected, strict=True):
        assert_close(got, fresh)
    assert problems == [choice.problem for choice in layer.plans().values()]


def test_fp32_is_really_fp32(device, mode):
    x, identity = np.full((8, 64, 8, 8), 1 + 2**-12, FLOAT32), np.eye(64, dtype=FLOAT32)
    assert_close(convolve(x, identity[..., None, None], device, mode), x, 1e-6)
    assert_close(mode(ops.matmul)(x.reshape(-1, 64), md.tensor(identity, device)), x.reshape(-1, 64), 1e-6)


def test_one_layer_fed_changing_shapes_equals_a_fresh_one_each_time(device, mode):
    layer = layers.CudnnConvolution(4, 3, padding=1).to_device(device)
    step = mode(lambda x, dy: (layer(x), *layer.backward(dy)))
    for batch, height in [(4, 6), (3, 6), (5, 6), (5, 7), (4, 6)]:
        x, dy = normal(batch, 2, height, 5), normal(batch, 4, height, 5)
        y, dx, grads = step(x, dy)
        fresh = layers.Convolution(4, 3, padding=1).to_device("reference")
        fresh.load_state_dict(layer.state_dict())
        for got, expected in zip([y, dx, *grads.values()], forward_backward(fresh, x, dy), strict=True):
            assert_close(got, expected, 1e-4)
        assert layer.plans()["forward"].problem.inputs[0].shape == x.shape
