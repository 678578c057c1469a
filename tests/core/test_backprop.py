"""The gradients of ops with decompositions are themselves differentiable: no saved value counts as a constant."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.core.dispatch import apply
from minidl.ops.attention import Attention
from minidl.ops.batch_norm import BatchNormTraining
from minidl.ops.recurrent import CELLS, recur
from tests.support.arrays import assert_close, normal

LABELS, LENGTHS = np.array([2, 0, -100, 1]), np.array([3, 1])


def recurrence(cell):
    def function(x, weight_ih, weight_hh, bias, state):
        states, lengths = [state] * CELLS[cell].states, md.tensor(LENGTHS, x.device)
        y, last = recur(cell, x, (weight_ih, weight_hh, bias, bias), states, lengths, reverse=False)
        return y + last[-1]

    rows = 2 * CELLS[cell].gates
    return function, (3, 2, 3), (rows, 3), (rows, 2), (rows,), (2, 2)


def attention_and_log_sums(*inputs):
    y, log_sums = apply(Attention(0.5, is_causal=True), *inputs)
    return y * log_sums


CASES = {
    "softmax": (ops.softmax, (3, 4)),
    "log_softmax": (ops.log_softmax, (3, 4)),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, 4, w, b), (3, 4), (4,), (4,)),
    "rms_norm": (lambda x, w: ops.rms_norm(x, 4, w), (3, 4), (4,)),
    "group_norm": (lambda x, w, b: ops.group_norm(x, 2, w, b), (2, 4, 3), (4,), (4,)),
    "batch_norm": (lambda *inputs: apply(BatchNormTraining(1e-5), *inputs)[0], (3, 4, 2), (4,), (4,)),
    "cross_entropy": (lambda x: ops.cross_entropy(x, LABELS), (4, 3)),
    "weighted_cross_entropy": (lambda x, w: ops.cross_entropy(x, LABELS, w * w, label_smoothing=0.1), (4, 3), (3,)),
    "attention": (attention_and_log_sums, (2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5)),
    "linear": (ops.linear, (2, 3, 4), (5, 4), (5,)),
    "gelu": (ops.gelu, (5,)),
    "erf": (ops.erf, (5,)),
    **{cell: recurrence(cell) for cell in ("lstm", "gru")},
}


def gradient_norm(function, inputs):
    """Return the squared length of the gradient, in ops that an open Tape notes."""
    with md.Tape() as tape:
        loss = ops.sin(function(*inputs) + 1).sum()
    return sum(ops.square(g).sum() for g in tape.gradients(loss, inputs).values())


@pytest.mark.parametrize("name", CASES)
def test_compiled_second_derivatives_match_finite_differences(name):
    """A trace holds each gradient as one node. The op table checks plain calls."""
    function, *shapes = CASES[name]
    arrays = [normal(*shape, seed=seed).astype(np.float64) for seed, shape in enumerate(shapes)]
    directions = [normal(*shape, seed=seed + 9) for seed, shape in enumerate(shapes)]
    if name == "gelu":
        arrays[0][0] = 0  # Here its formula changes branches.

    def second_derivatives(*inputs):
        with md.Tape() as tape:
            norm = gradient_norm(function, inputs)
        return list(tape.gradients(norm, inputs).values())

    def moved(distance):
        inputs = [
            md.tensor(x + distance * d.astype(np.float64), "reference") for x, d in zip(arrays, directions, strict=True)
        ]
        return gradient_norm(function, inputs).item()

    found = md.compile(second_derivatives)(*(md.tensor(x, "reference") for x in arrays))
    along = sum((g.numpy() * direction).sum() for g, direction in zip(found, directions, strict=True))
    assert_close(along, (moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-6)
