"""Compiling grows with the graph and no faster. Work is counted in Python's calls, kernels and bytes, never timed."""

import functools
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.codegen.fused import Fused
from minidl.compiler import function as compiling
from minidl.compiler.lowering import lower
from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.passes.fusion.stages import MOST_MEMBERS
from minidl.core.device import Buffer, Step
from minidl.core.elementwise import compute
from minidl.devices.gpu.hazards import dependencies
from tests.support.arrays import assert_close, normal
from tests.support.tiers import exhaustive_but


def calls_made_by(function):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def gradient_of(function):
    def gradient(x):
        with md.Tape() as tape:
            total = ops.square(function(tape.watch(x))).sum()
        return tape.gradients(total, [x])[x]

    return gradient


def chain(size):
    def function(x):
        for _ in range(4 * size):
            x = ops.tanh(x) * x + 1
        return x

    return function, (64, 64)


def branches(size):
    return lambda x: sum(ops.tanh(x * (n + 1.5)) * x for n in range(4 * size)), (64, 64)


def blocks(size):
    def function(x):
        for _ in range(size // 4):
            y = ops.layer_norm(x, 64)
            x = x + ops.softmax(y @ y.T) @ y
        return x

    return function, (64, 64)


def unrolled_lstm(size):
    def function(x):
        hidden = cell = x[0, :, :16]
        outputs = []
        for step in range(size):
            entering, forgetting, new, leaving = ops.split(x[step] + hidden @ x[1], 4, 1)
            cell = ops.sigmoid(forgetting) * cell + ops.sigmoid(entering) * ops.tanh(new)
            hidden = ops.sigmoid(leaving) * ops.tanh(cell)
            outputs.append(hidden)
        return ops.stack(outputs)

    return function, (size, 16, 64)


class Work(NamedTuple):
    calls: int  # That lowering makes, once the kernels' sources are known.
    bytes_moved: int
    kernels: int  # That differ.
    largest_kernel: int  # In members.


def work_of(function, shape):
    programs, calls = [], []

    def counted(*arguments):
        programs.append(lower(*arguments))
        calls.append(calls_made_by(lambda: lower(*arguments)))
        return programs[0]

    with mock.patch.object(compiling, "lower", counted):
        md.compile(gradient_of(function)).explain(md.tensor(np.zeros(shape, np.float32), "cpu"))
    nodes = [node for node, _ in programs[0].launches]
    moved = sum(value.spec.distinct_bytes for node in nodes for value in (*node.inputs, *node.outputs))
    largest = max(len(node.op.members) for node in nodes if isinstance(node.op, Fused))
    return Work(calls[0], moved, len({node.problem for node in nodes}), largest)


@pytest.mark.parametrize("network", exhaustive_but([chain, blocks], [chain, branches, blocks, unrolled_lstm]))
@pytest.mark.thorough
def test_twice_the_graph_takes_about_twice_the_work(network):
    """The smaller graph is already too large for one kernel to hold a chain of it."""
    small, large = work_of(*network(24)), work_of(*network(48))
    assert large.calls < 2.3 * small.calls
    assert large.bytes_moved < 2.4 * small.bytes_moved
    assert large.largest_kernel <= MOST_MEMBERS
    assert large.kernels < small.kernels + 24  # The steps of a loop share theirs.


def test_a_few_long_formulas_are_cut_into_kernels_as_many_short_ones_are():
    """A GPU's compiler takes most of a minute for the 2,000 terms that a third derivative can put in one kernel."""

    def formula(x):
        return functools.reduce(lambda y, _: y * x + x, range(50), x)

    step = md.compile(lambda x: functools.reduce(lambda y, _: compute(formula, y), range(40), x))
    assert 4 <= len(step.explain(md.tensor(normal(100), "cpu")).launches) <= 8


def test_a_long_chain_of_views_makes_no_deep_kernel():
    def flipped(x):
        for _ in range(600):
            x = x.T
        return x + 1

    assert_close(md.compile(flipped)(md.tensor(normal(3, 5), "cpu")), normal(3, 5) + 1)


@pytest.mark.parametrize(
    "pieces",
    [
        lambda x: [x[n] for n in range(30)],
        lambda x: [x[n] for n in (3, 29, 7, 7, 8, 20, 11, 12)],
        lambda x: [x[n : n + 3] for n in range(27)],
        lambda x: [x[2:9, n, 1:] for n in range(7)] + [x[n, ::2] for n in range(6)] + [x[::-1], x],
    ],
)
def test_the_gradients_of_many_slices_add_up(device, pieces):
    gradient = gradient_of(lambda x: sum(ops.sin(piece * (n + 1)).sum() for n, piece in enumerate(pieces(x))))
    x = normal(30, 7, 5)
    expected = gradient(md.tensor(x.astype(np.float64), "reference")).numpy()
    scale = np.abs(expected).max()
    assert_close(md.compile(gradient)(md.tensor(x, device)).numpy() / scale, expected / scale)


def test_the_memory_plan_grows_little_faster_than_the_buffers():
    def calls(count):
        saved = [Lifetime(n, 2 * count - n, 256 * (1 + n % 3)) for n in range(count)]
        return calls_made_by(lambda: plan_memory(dict(enumerate(saved))))

    assert calls(512) < 2.5 * calls(256)


def test_finding_a_replays_hazards_grows_with_the_steps():
    def calls(count):
        buffers = [Buffer(None, 0, 8, 8 * (n % 50)) for n in range(count + 1)]
        steps = [Step(None, [buffers[n]], [buffers[n + 1]]) for n in range(count)]
        return calls_made_by(lambda: dependencies(steps, 2**20))

    assert calls(512) < 2.1 * calls(256)


def test_deeper_residual_layers_of_one_row_need_no_more_kernels():
    def kernels(depth):
        weight = md.Variable(np.eye(64, dtype=np.float32))

        def layers(x):
            for _ in range(depth):
                x = x + md.ops.rms_norm(x, 64) @ weight
            return x

        program = md.compile(layers)._program_for(np.ones((1, 64), np.float32))
        return len({choice.problem for _, choice in program.schedule.launches})

    assert kernels(40) <= kernels(24) + 1


def test_what_each_layer_computes_from_equal_arrays_is_computed_once():
    def layers(x):
        return [md.ops.cos(x + np.arange(3)) for _ in range(4)]

    assert len(set(md.compile(layers)._program_for(np.ones(3, np.float32)).schedule.graph.outputs)) == 1
