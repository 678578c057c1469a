"""Ops with decompositions: what is traced, what a solver can claim, and what a user's own op gets."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl import extend, layers, ops
from minidl.core.dispatch import apply, untraced
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Value
from tests.support.arrays import assert_close, normal


def with_gradients(function):
    def step(*inputs):
        with md.Tape() as tape:
            loss = ops.sin(function(*map(tape.watch, inputs))).sum()
        return [loss, *tape.gradients(loss, inputs).values()]

    return step


def traced_names(function, *arrays):
    trace, tensors = Trace(), [md.tensor(array) for array in arrays]
    with untraced():
        tracing.set(trace)
        with_gradients(function)(*(Tensor._traced(trace, Value(x._spec), x.device) for x in tensors))
    return [node.op.name for node in trace.graph.nodes]


LSTM = layers.LSTM(2)
ONE_NODE = {
    "Softmax": ops.softmax,
    "LogSoftmax": ops.log_softmax,
    "LayerNorm": lambda x: ops.layer_norm(x, 4),
    "RMSNorm": lambda x: ops.rms_norm(x, 4),
    "GroupNorm": lambda x: ops.group_norm(x, 2),
    "BatchNormTraining": layers.BatchNorm(),
    "CrossEntropy": lambda x: ops.cross_entropy(x, np.zeros((3, 4), int)),
    "Attention": lambda x: ops.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
    "Linear": lambda x: ops.linear(x, x[0], x[0, :, 0]),
    "Gelu": ops.gelu,
    "Recurrence": lambda x: LSTM(x)[0],
}


@pytest.mark.parametrize("name", ONE_NODE)
def test_the_op_and_its_gradient_are_traced_as_one_node_each(name):
    names = traced_names(ONE_NODE[name], normal(3, 6, 4))
    assert names.count(name) == names.count(f"{name}Backward") == 1
    assert not {"Matmul", "Moments", "max", "exp"} & set(names)


class FusedAttention(extend.Solver):
    """Attention without masks, whose backward rebuilds the weights from the saved log-sum-exps."""

    engine, ops = "fused", (extend.Attention, extend.Backward)

    def __init__(self, directions=("forward", "backward")):
        self.directions, self.ran = directions, []

    def suits(self, problem, context):
        return isinstance(getattr(problem.op, "forward", problem.op), extend.Attention)

    def refusal(self, problem, context):
        is_backward = isinstance(problem.op, extend.Backward)
        if ("backward" if is_backward else "forward") not in self.directions:
            return "it is switched off"
        return "it has no causal mask" if (problem.op.forward if is_backward else problem.op).is_causal else None

    def candidates(self, problem, context):
        yield extend.Candidate("whole")

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        op, arrays = problem.op, list(map(extend.as_array, [*inputs, *outputs], problem.inputs + problem.outputs))

        def forward(q, k, v, y, log_sums):
            powers = np.exp(q @ k.mT * op.scale)
            log_sums[...] = np.log(powers.sum(-1, keepdims=True))
            y[...] = powers / powers.sum(-1, keepdims=True) @ v
            self.ran.append("forward")

        def backward(q, k, v, y, log_sums, dy, dq, dk, dv):
            weights = np.exp(q @ k.mT * op.forward.scale - log_sums)
            by_scores = weights * (dy @ v.mT - (dy * y).sum(-1, keepdims=True)) * op.forward.scale
            dq[...], dk[...], dv[...] = by_scores @ k, by_scores.mT @ q, weights.mT @ dy
            self.ran.append("backward")

        return lambda: (backward if isinstance(op, extend.Backward) else forward)(*arrays)


def attention_runs(solver, mode, is_causal=False):
    """Compare a device that has the solver with the reference, and return what the solver ran."""
    device = extend.HostDevice("toy", "this processor", "NumPy", extend.numpy_solvers())
    extend.register_solver(device, solver)
    arrays = [normal(2, length, 3, 4, seed=seed) for seed, length in enumerate((5, 7, 7))]

    def attention(*parts):
        return ops.scaled_dot_product_attention(*(x.transpose(0, 2, 1, 3) for x in parts), is_causal=is_causal)

    step = with_gradients(attention)
    results = mode(step)(*(md.tensor(x, device) for x in arrays))
    for got, expected in zip(results, step(*(md.tensor(x, "reference") for x in arrays)), strict=True):
        assert_close(got, expected, 1e-5)
    return solver.ran


@pytest.mark.parametrize("directions", [["forward", "backward"], ["forward"], ["backward"]], ids="+".join)
def test_a_solver_claims_either_direction_and_the_other_is_decomposed(mode, directions):
    assert attention_runs(FusedAttention(directions), mode) == directions


def test_a_solver_gets_the_heads_where_they_lie():
    device = extend.HostDevice("toy", "this processor", "NumPy", [FusedAttention(), *extend.numpy_solvers()])

    def step(dy, *parts):
        with md.Tape() as tape:
            heads = [x.reshape(2, 5, 3, 4).transpose(0, 2, 1, 3) for x in parts]
            y = ops.scaled_dot_product_attention(*heads).transpose(0, 2, 1, 3).reshape(2, 5, 12)
        return y, *tape.gradients(y, parts, seed=dy).values()

    launches = md.compile(step).explain(*(md.tensor(normal(2, 5, 12), device) for _ in range(4))).launches
    assert [launch.op.split()[0] for launch in launches] == ["Attention", "AttentionBackward"]


def test_what_a_solver_refuses_is_decomposed(mode):
    assert attention_runs(FusedAttention(), mode, is_causal=True) == []


def test_a_solver_that_the_settings_bar_claims_nothing(mode):
    attention_runs(FusedAttention(), mode)  # This makes its engine known.
    with md.settings(engines={"fused": []}):
        assert attention_runs(FusedAttention(), mode) == []


def test_a_derived_gradient_does_not_repeat_the_forward_pass():
    step = md.compile(with_gradients(lambda q, k, v: ops.scaled_dot_product_attention(q, k, v, dropout_p=0.1)))
    launches = step.explain(*(normal(2, 5, 4, seed=seed) for seed in range(3))).launches
    assert sum(launch.operations > 0 for launch in launches) == 2 + 4


def test_dropout_in_attention_has_the_same_masks_plain_and_compiled(device):
    step = with_gradients(lambda x: ops.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    x, runs = md.tensor(normal(2, 5, 4), device), []
    for function in (step, md.compile(step)):
        md.seed(1)
        runs.append([function(x)[1].numpy() for _ in range(2)])
    assert_close(runs[0], runs[1], 1e-5)
    assert not np.allclose(*runs[1])


def test_batch_norm_in_eval_mode_is_differentiated_with_the_statistics_that_it_used(mode):
    norm = layers.BatchNorm()
    norm.setup((3,))

    def step(x):
        with md.Tape() as tape:
            loss = norm.eval()(tape.watch(x)).sum()
        norm.running_var.assign(norm.running_var * 4)
        return tape.gradients(loss, [x])[x]

    assert_close(mode(step)(md.tensor(normal(2, 3))), np.ones((2, 3)), 1e-4)


GAIN = {"value": 2.0}


@dataclass(frozen=True)
class Own(Op):
    family = "elementwise"
    body: object

    def infer(self, *inputs):
        return inputs[:1]

    def decompose(self, *inputs):
        return [self.body(*inputs)]


def scaled_product(a, b):
    return a * b * GAIN["value"]


def test_a_users_op_needs_only_a_decomposition_and_is_guarded(mode, monkeypatch):
    step, x = mode(with_gradients(lambda x: apply(Own(scaled_product), x, x)[0])), normal(5)
    for gain in (2.0, 3.0):
        monkeypatch.setitem(GAIN, "value", gain)
        assert_close(step(md.tensor(x))[1], np.cos(gain * x * x) * 2 * gain * x, 1e-5)


class Applying(layers.Layer):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return apply(Own(self.body), x)[0]


def test_a_decomposition_that_disagrees_with_the_shape_rule_is_an_error(mode):
    with pytest.raises(md.MinidlError, match=r"(?s)model\.0.*decomposition of Own gives float32\[\]"):
        mode(layers.Sequential(Applying(ops.sum)))(normal(2, 3))


def test_a_decomposition_that_draws_for_itself_is_refused_when_compiled():
    with pytest.raises(md.MinidlError, match=r"(?s)model\.0.*not among its inputs"):
        md.compile(layers.Sequential(Applying(ops.dropout)))(normal(2, 3))
