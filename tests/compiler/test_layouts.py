"""Which layouts values get, and how few copies that takes."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import extend, layers, ops, optim
from minidl.core import reordering
from minidl.core.dispatch import apply
from minidl.core.op import Op
from minidl.ir.spec import Spec
from tests.support.arrays import assert_close, normal
from tests.support.watching import choices_of


def names_of(choices):
    return [choice.problem.op.name for choice in choices]


def is_channels_last(x):
    return x._spec == Spec.channels_last(x.shape, x.dtype)


def mix_heads(q, k, v):
    batch, length, width = q.shape
    q, k, v = (x.reshape(batch, length, 3, width // 3).transpose(0, 2, 1, 3) for x in (q, k, v))
    return (q @ k.transpose(0, 1, 3, 2) @ v).transpose(0, 2, 1, 3).reshape(batch, length, width)


@pytest.mark.parametrize("length", [197, 300])
def test_splitting_heads_and_joining_them_copies_nothing_in_either_direction(length, device, mode):
    def step(q, k, v, seed):
        with md.Tape() as tape:
            y = mix_heads(*map(tape.watch, (q, k, v)))
        return y, *tape.gradients(y, [q, k, v], seed).values()

    arrays = np.random.default_rng(0).standard_normal((4, 2, length, 24), np.float32) / 4
    with choices_of(device) as choices:
        results = mode(step)(*(md.tensor(array, device) for array in arrays))
    assert names_of(choices) == ["Matmul"] * 6
    assert all(y._spec.layout == "native" for y in results)
    assert_close(results[0], mix_heads(*arrays[:3].astype(np.float64)), 1e-4)
    for y, exact in zip(results, step(*(md.tensor(a, "reference", "float64") for a in arrays)), strict=True):
        assert_close(y, exact.numpy(), 1e-4)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x[..., 8:16] @ w[0, :8],
        lambda x, w: x.reshape(2, 197, 3, 8).transpose(0, 2, 1, 3) @ w[:, :8],
        lambda x, w: x.reshape(2, 197, 3, 8).transpose(0, 2, 1, 3) @ w[0, :8],
        lambda x, w: x[:, None] @ w,
        lambda x, w: w.transpose(0, 2, 1)[:2] @ x.transpose(0, 2, 1),
    ],
    ids=["sliced", "a matrix for each head", "one matrix for all heads", "broadcast", "transposed"],
)
def test_a_product_reads_views_where_they_lie(product, device, mode):
    x, w = normal(2, 197, 24), normal(3, 24, 16)
    with choices_of(device) as choices:
        y = mode(product)(md.tensor(x, device), md.tensor(w, device))
    assert names_of(choices) == ["Matmul"]
    assert_close(y, product(x, w), 1e-4)


def test_an_elementwise_result_lies_like_its_large_operand_at_any_rank(device, mode):
    x, scale = md.tensor(normal(2, 3, 4, 5), device), md.tensor(normal(2, 1, 1), device)
    plain, moved = mode(lambda x: (ops.tanh(x), scale * ops.tanh(x.transpose(3, 0, 1, 2))))(x)
    assert (plain._spec.order, moved._spec.order) == ((0, 1, 2, 3), (1, 2, 3, 0))


class OwnConvolution(layers.Layer):
    def __init__(self, rank):
        super().__init__()
        self.weight = md.Variable(normal(4, 3, *(3,) * rank))

    def forward(self, x):
        return getattr(ops, f"conv{x.ndim - 2}d")(x, self.weight)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_users_filter_and_its_optimiser_state_are_not_copied_at_each_step(rank, device, mode):
    def trained(device, mode):
        model = OwnConvolution(rank).to_device(device)
        sgd = optim.SGD(model.parameters(), 0.01, momentum=0.9)
        sgd.load_state_dict({name: a + 1 if a.ndim else a for name, a in sgd.state_dict().items()})
        x = md.tensor(np.moveaxis(normal(2, *(5,) * rank, 3), -1, 1), device)

        @mode
        def step(x):
            with md.Tape() as tape:
                loss = ops.sin(model(x)).sum()
            sgd.step(tape.gradients(loss))

        def moving(*arguments, adopt=reordering.adopt_order):
            """A GPU makes the one move with a kernel, which is no part of a step. The moves are counted instead."""
            count = len(choices)
            adopt(*arguments)
            del choices[count:]

        moves = reordering.moves
        with choices_of(md.device(device)) as choices, mock.patch.object(reordering, "adopt_order", moving):
            step(x)
        assert reordering.moves == moves + 2  # the filter and its momentum
        with choices_of(md.device(device)) as later:
            step(x)
        assert reordering.moves == moves + 2
        return model.weight, choices + later

    weight, choices = trained(device, mode)
    assert is_channels_last(weight)
    specs = [spec for choice in choices for spec in (*choice.problem.inputs, *choice.problem.outputs)]
    assert {spec.order for spec in specs if spec.shape == weight.shape} == {weight._spec.order}
    assert_close(weight, trained("reference", lambda function: function)[0].numpy(), 1e-4)


def test_a_function_that_was_compiled_before_a_filter_moved_still_sees_it(device):
    model = OwnConvolution(2).to_device(device)
    before, view, doubled = model.weight.numpy(), model.weight[1], md.compile(lambda: model.weight * 2)
    doubled()
    model(normal(1, 3, 4, 4))
    model.weight.assign(before + 1)
    assert_close(doubled(), (before + 1) * 2, 0)
    assert_close(view, before[1], 0)


def test_a_producer_writes_the_order_that_a_convolution_takes(device):
    w = md.Variable(normal(4, 8, 3, 3), device=device)
    step = md.compile(lambda x: ops.conv2d(ops.dropout(ops.tanh(x), 0.5), w))
    assert len(step.explain(md.tensor(normal(2, 8, 6, 6), device)).launches) == 2


def test_arguments_that_lie_differently_share_a_program_and_add_no_launch(device):
    w, traces = md.Variable(normal(4, 3, 3, 3), device=device), []
    step = md.compile(lambda x: ops.conv2d(x, w))
    array = normal(2, 3, 6, 6)
    wide = md.tensor(np.concatenate([array, array], 3), device)
    channels_last = np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    expected = ops.conv2d(array, w).numpy()
    for x in (md.tensor(array, device), md.tensor(channels_last, device), wide[..., 6:], array, channels_last):
        assert_close(step(x), expected, 1e-5)
        traces.append(step._program_for(x))
        assert len(step.explain(x).launches) == 1
    assert len(set(traces)) == 2  # One is for tensors, and one for arrays.


@dataclass(frozen=True)
class Doubled(Op):
    family = "elementwise"

    def infer(self, x):
        return (x,)


class FlatDoubling(extend.Solver):
    """It takes for granted that its input is row-major."""

    engine, ops = "numpy", (Doubled,)

    def candidates(self, problem, context):
        yield extend.Candidate("flat")

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        flat = Spec((problem.inputs[0].size,), problem.inputs[0].dtype)
        x, y = extend.as_array(inputs[0], flat), extend.as_array(outputs[0], flat)
        return lambda: np.multiply(x, 2, out=y)


def test_a_users_op_is_given_row_major_inputs(mode):
    device = extend.HostDevice("flat", "this processor", "NumPy", [FlatDoubling(), *extend.numpy_solvers()])
    array = normal(3, 4, 5, 6)
    y = mode(lambda x: apply(Doubled(), x.transpose(0, 3, 1, 2)[1:, ::-2])[0])(md.tensor(array, device))
    assert_close(y, array.transpose(0, 3, 1, 2)[1:, ::-2] * 2, 0)


def test_a_transposed_weight_is_cast_by_the_kernel_that_updates_it(device):
    def launches(product):
        w = md.Variable(normal(24, 40), device=device)
        sgd = optim.SGD([w], 0.1)

        @md.compile
        def step(x):
            with md.settings(precision="bf16"), md.Tape() as tape:
                loss = ops.sin(product(x, w)).sum()
            sgd.step(tape.gradients(loss))

        return len(step.explain(md.tensor(normal(8, 40), device)).launches)

    assert launches(lambda x, w: x @ w.T) == launches(ops.linear)


def test_a_gradient_comes_back_through_a_flattening_in_its_values_order(device):
    w = md.Variable(normal(4, 3, 3, 3), device=device)
    with md.Tape() as tape:
        y = ops.conv2d(normal(2, 3, 6, 6), w)
        loss = (ops.average_pool2d(y, 2).reshape(2, -1) * normal(2, 16)).sum()
    assert all(map(is_channels_last, tape.gradients(loss, [y, w]).values()))
