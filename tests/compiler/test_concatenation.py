"""Concatenations that are built in place, and statistics that are taken once."""

import pytest

import minidl as md
from minidl import extend, layers, ops
from minidl.codegen.fused import Fused, Joined, numbered, specs_within
from minidl.compiler.passes import concatenation
from minidl.core.movement import Concatenate, Unslice
from minidl.core.reductions import Moments
from minidl.devices.cpu.isa import chosen
from minidl.devices.cpu.nests.solver import Generated
from minidl.ops.convolution import ConvForward
from minidl.ops.products import Matmul
from tests.support.arrays import assert_close, normal
from tests.support.watching import poisoned


def members_of(graph):
    """Return each op of the graph with its inputs' specs, those inside fused nodes too."""
    found = []
    for op, inputs in (node.problem for node in graph.nodes):
        if isinstance(op, Fused):
            specs = specs_within(op, inputs)
            found += [(each.op, [specs[n] for n in each.inputs]) for each, _ in numbered(op, inputs)]
        else:
            found.append((op, inputs))
    return found


def count_of(kind, graph):
    return sum(isinstance(op, kind) for op, _ in members_of(graph))


def checked(function, device, *arrays, tolerance=1e-4):
    """Return the graph of a compiled function, after comparing its results with the reference's."""
    compiled, inputs = md.compile(function), [md.tensor(array, device) for array in arrays]
    with poisoned(device):
        results = compiled(*inputs)
    for y, exact in zip(results, function(*(md.tensor(array, "reference") for array in arrays)), strict=True):
        assert_close(y, exact.numpy(), tolerance)
    return compiled.explain(*inputs).graph


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(concatenation, "LAUNCH_BYTES", 0)


@pytest.fixture
def strided_products():
    """A device with the CPU's generated kernels, whose products and convolutions write into slices."""
    solvers = extend.numpy_solvers()
    for solver in solvers:
        solver.writes_strided = True
    return extend.HostDevice("strided", "this processor", "NumPy", [Generated(chosen()), *solvers])


class Growing(layers.Layer):
    def __init__(self, join, growth, depth=3):
        super().__init__()
        self.join = join
        self.stages = [layers.Sequential(layers.BatchNorm(), layers.Convolution(growth, 1)) for _ in range(depth)]

    def forward(self, x):
        features = [x]
        for stage in self.stages:
            features.append(stage(x))
            x = ops.concatenate(self.join(features, x), 1)
        return x


@pytest.mark.parametrize(
    ("join", "growth", "in_place"),
    [
        (lambda features, x: features, 8, True),
        pytest.param(lambda features, x: [features[-1], x], 8, True, marks=pytest.mark.thorough),
        pytest.param(lambda features, x: features, 3, False, marks=pytest.mark.thorough),
    ],
    ids=["a list", "in front", "unaligned"],
)
def test_a_growing_concatenation_is_one_buffer_whose_statistics_are_taken_once(join, growth, in_place, device):
    model = Growing(join, growth)
    model.setup((8, 5, 5))

    def step(x):
        with md.Tape() as tape:
            y = model(tape.watch(x))
            loss = (y * y).sum()
        return y, *tape.gradients(loss, [x]).values()

    model.to_device(device)
    compiled, x = md.compile(step), normal(4, 8, 5, 5) + 3
    with poisoned(device):
        results = compiled(md.tensor(x, device))
    graph = compiled.explain(md.tensor(x, device)).graph
    model.to_device("reference")
    for y, exact in zip(results, step(md.tensor(x, "reference")), strict=True):
        assert_close(y, exact.numpy(), 1e-4)
    assert sum(x[0].shape[1] for op, x in members_of(graph) if isinstance(op, Moments)) == 8 + 2 * growth
    assert not (in_place and any(isinstance(op, Concatenate) and x[0].size > 32 for op, x in members_of(graph)))


def test_a_solver_that_takes_strides_writes_its_part_itself(any_size, strided_products):
    def step(x, w, v):
        left, right = ops.conv2d(x, w[:8], padding=1), ops.conv2d(x, w[8:], padding=1)
        return ops.conv2d(ops.concatenate([left, right, left, ops.relu(x)], 1), v), left.sum((2, 3))

    graph = checked(step, strided_products, normal(2, 4, 5, 5), normal(12, 4, 3, 3), normal(3, 24, 1, 1))
    assert [node.outputs[0].spec.strides[-1] for node in graph.nodes if isinstance(node.op, ConvForward)] == [24, 24, 3]
    assert (count_of(Joined, graph), count_of(Concatenate, graph)) == (1, 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gradients_of_split_heads_are_written_side_by_side(precision, any_size, strided_products):
    def step(x, w):
        with md.settings(precision=precision), md.Tape() as tape:
            heads = (x @ tape.watch(w)).reshape(2, 5, 3, 2, 8).transpose(2, 0, 3, 1, 4)
            loss = (heads[0] @ heads[1].transpose(0, 1, 3, 2) @ heads[2]).sum()
        return list(tape.gradients(loss, [w]).values())

    tolerance = 1e-4 if precision == "fp32" else 2e-2
    graph = checked(step, strided_products, normal(2, 5, 4), normal(4, 48), tolerance=tolerance)
    assert (count_of(Joined, graph), count_of(Concatenate | Unslice, graph)) == (1, 0)
    assert any(isinstance(node.op, Matmul) and node.op.output_strides for node in graph.nodes)


def test_equal_parts_of_two_concatenations_are_each_written(any_size, device):
    def step(x, y):
        twice = x * 2
        joined = [ops.concatenate(parts, axis) for parts in ([twice, y], [y, twice, twice]) for axis in (0, 1)]
        return *joined, twice + 1

    assert count_of(Joined, checked(step, device, normal(3, 8), normal(3, 8) + 1)) == 4
