"""Fusion: each fused kernel against the subgraph that it replaced, and what gets fused in real networks."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from examples.unet import UNet
from minidl import layers, ops, optim
from minidl.codegen.fused import Batch, Fused
from minidl.core.dispatch import apply
from minidl.core.reductions import Moments, Reduce
from minidl.core.settings import in_scope
from minidl.ir.dtypes import UINT8
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close, assert_same_state, assert_within_rounding, normal
from tests.support.sampling import sample
from tests.support.training import step_of
from tests.support.watching import is_gpu, poisoned


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def fusing(request):
    """A device that fuses."""
    if request.param == "emulated" and COMPILER is None:
        pytest.skip("needs g++")
    return EmulatedGpu() if request.param == "emulated" else md.device(request.param)


emulated_only_if_exhaustive = pytest.mark.parametrize(
    "fusing",
    ["cpu", pytest.param("emulated", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)


def read(device, buffer, spec):
    if not spec.bits:
        return device.read(buffer, spec)
    cells = np.unpackbits(device.read(buffer, Spec((spec.nbytes,), UINT8)), bitorder="little").astype(bool)
    return cells.reshape([spec.shape[axis] for axis in spec.order]).transpose(np.argsort(spec.order))


def subgraph_on_the_reference(problem, arrays):
    if isinstance(problem.op, Batch):
        each = len(arrays) // len(problem.op.parts)
        parts = enumerate(problem.op.parts)
        return [y for n, part in parts for y in subgraph_on_the_reference(part, arrays[n * each : (n + 1) * each])]
    values = [md.tensor(array, "reference") for array in arrays]
    sizes = [0] * len(values)
    with in_scope(Scope()):
        for op, inputs in problem.op.members:
            operands = [values[number] for number in inputs]
            values += apply(op, *operands, device=md.device("reference"))
            sizes += [size_of_terms(op, *operands)] + [0] * (len(values) - len(sizes) - 1)
    return [(values[number].numpy(), sizes[number]) for number in problem.op.outputs]


def size_of_terms(op, *operands):
    """How large a sum or a mean would be if its terms did not cancel, as those of a normalised tensor do."""
    if not (isinstance(op, Moments) or (isinstance(op, Reduce) and op.kind == "sum")):
        return 0
    squares = np.square(operands[0].numpy().astype(np.float64))
    return np.sqrt((squares.mean if isinstance(op, Moments) else squares.sum)(op.axes).max())


@contextmanager
def each_fused_kernel_checked(device):
    """Replay launch by launch, comparing every fused one with its subgraph on the very inputs that it got."""
    bind, checked = device.bind, []

    def binding(choice, inputs, outputs, workspace):
        launch, problem = bind(choice, inputs, outputs, workspace), choice.problem

        def checking():
            arrays = [read(device, *pair) for pair in zip(inputs, problem.inputs, strict=True)]
            expected = subgraph_on_the_reference(problem, arrays)
            launch()
            largest = max(array.size for array in (*arrays, *(exact for exact, _ in expected)))
            for buffer, spec, (exact, size) in zip(outputs, problem.outputs, expected, strict=True):
                exact = exact.astype(np.float64) if exact.dtype.kind in "fV" else exact
                assert_within_rounding(read(device, buffer, spec), exact, largest / exact.size, problem.op.name, size)
            checked.append(problem)

        return checking if isinstance(problem.op, Fused | Batch) else launch

    def one_by_one(steps):
        return md.Device.capture(device, steps)

    with mock.patch.object(device, "bind", binding), mock.patch.object(device, "capture", one_by_one):
        yield checked


# Each stage maps the latest tensor, and an earlier one of the same shape, to the next.
STAGES = {
    "relu": lambda x, earlier: ops.relu(x),
    "silu": lambda x, earlier: ops.silu(x),
    "clip": lambda x, earlier: ops.clip(x, -1, 1),
    "residual": lambda x, earlier: ops.relu(x + earlier),
    "product": lambda x, earlier: x * ops.tanh(earlier),
    "gate": lambda x, earlier: x * ops.sigmoid(x.mean((2, 3), keepdims=True)),
    "centre": lambda x, earlier: x - x.mean(1, keepdims=True),
    "dropout": lambda x, earlier: ops.dropout(x, 0.25),
    "concatenate": lambda x, earlier: ops.concatenate([x, earlier * 2], 1),
    "max_pool": lambda x, earlier: ops.max_pool2d(x, 3, 2, 1),
    "wide_pool": lambda x, earlier: ops.max_pool2d(x, 5, 1, 2),
    "average_pool": lambda x, earlier: ops.average_pool2d(x, 2, 2, 1, count_include_pad=False),
    "flip": lambda x, earlier: x[..., ::-1] + earlier,
    "transpose": lambda x, earlier: x.transpose(0, 1, 3, 2),
    "shuffle": lambda x, earlier: x.reshape(len(x), -1)[:, ::-1].reshape(x.shape),
}


class Drawn(NamedTuple):
    stages: list
    shape: tuple
    precision: str
    adam: bool

    @property
    def size(self):
        return len(self.stages) * int(np.prod(self.shape[2:]))


networks = st.builds(
    Drawn,
    st.lists(st.sampled_from([*STAGES, *["norm"] * 4, "conv", "conv"]), min_size=2, max_size=6),
    st.tuples(st.integers(2, 6), st.sampled_from([8, 3, 12, 16, 40, 72]), st.integers(5, 13), st.integers(5, 13)),
    st.sampled_from(["bf16", "fp32", "fp16"]),
    st.booleans(),
)


class Network(layers.Layer):
    def __init__(self, stages, channels):
        super().__init__()
        self.stages = stages
        self.first = layers.Convolution(channels, 1)
        makers = {"norm": layers.BatchNorm, "conv": lambda: layers.Convolution(channels, 1, bias=False)}
        self.own = {n: makers[name]() for n, name in enumerate(stages) if name in makers}

    def forward(self, x):
        seen = [self.first(x)]
        for n, name in enumerate(self.stages):
            earlier = next(each for each in seen if each.shape == seen[-1].shape)
            seen.append(self.own[n](seen[-1]) if n in self.own else STAGES[name](seen[-1], earlier))
        return seen[-1].mean((2, 3))


def trained(drawn, device, mode, steps):
    md.seed(0)
    model = Network(drawn.stages, drawn.shape[1]).to_device(device)
    model.setup(drawn.shape[1:])
    parameters = model.parameters()
    step = mode(step_of(model, optim.Adam(parameters, eps=1e-2) if drawn.adam else optim.SGD(parameters, 0.1, 0.9)))
    with md.settings(precision=drawn.precision):
        for seed in range(steps):
            step(normal(*drawn.shape, seed=seed), np.arange(drawn.shape[0]) % 3)
    return model


@pytest.mark.thorough
@emulated_only_if_exhaustive
def test_fused_kernels_of_drawn_networks_match_their_subgraphs(fusing, pytestconfig):
    for drawn in sample(networks, pytestconfig.getoption("--examples") or (8 if is_gpu(fusing) else 4), "kernels"):
        with poisoned(fusing), each_fused_kernel_checked(fusing) as checked:
            trained(drawn, fusing, md.compile, steps=1)
        assert max(len(problem.op.members) for problem in checked if isinstance(problem.op, Fused)) > 3, drawn


@pytest.mark.thorough
@emulated_only_if_exhaustive
def test_drawn_networks_train_the_same_fused_as_not(fusing, pytestconfig):
    for drawn in sample(networks, pytestconfig.getoption("--examples") or (4 if is_gpu(fusing) else 2), "training"):
        drawn = drawn._replace(precision="fp32")
        with poisoned(fusing):
            fused = trained(drawn, fusing, md.compile, steps=3)
        assert_same_state(fused, trained(drawn, "reference", lambda step: step, steps=3), tolerance=1e-4)


BLOCKS = Drawn(
    ["norm", "relu", "max_pool", *["conv", "norm", "relu", "conv", "norm", "residual"] * 2],
    (8, 40, 14, 12),
    "bf16",
    False,
)


@pytest.mark.thorough
def test_residual_blocks_with_bit_masks_match_their_subgraphs(fusing):
    with poisoned(fusing), each_fused_kernel_checked(fusing) as checked:
        trained(BLOCKS, fusing, md.compile, steps=2)
    assert any(spec.bits for problem in checked for spec in problem.outputs)
    assert any(isinstance(problem.op, Batch) for problem in checked)


def explained(model, shape, labels=None):
    model.to_device(EmulatedGpu()).setup(shape[1:])
    step = md.compile(step_of(model, optim.SGD(model.parameters(), 0.1, 0.9, 1e-4)))
    with md.settings(precision="bf16"):
        return step.explain(np.broadcast_to(np.float32(0), shape), np.zeros(labels or shape[0], int))


@pytest.mark.parametrize("activation", ["relu", "silu", "clip"])
def test_a_norm_and_its_activation_take_two_kernels_each_way(activation):
    def launches(depth):
        found = explained(Network(["conv", "norm", activation] * depth + ["conv"], 72), (32, 72, 29, 31)).launches
        return [launch for launch in found if not launch.operations]

    deep, shallow = launches(5), launches(3)
    passes = (sum(each.bytes_moved for each in deep) - sum(each.bytes_moved for each in shallow)) / (
        2 * 32 * 72 * 29 * 31
    )
    assert len(deep) - len(shallow) == 2 * 4
    assert passes / 2 == pytest.approx(8, abs=0.2)


@pytest.mark.parametrize("enlarging", ["transposed", "nearest"])
def test_a_unet_stores_no_skipped_or_enlarged_activation_but_the_joined_one(enlarging):
    model = UNet(widths=(32, 64))
    model.enlarge = [layers.Upsampling(2)] if enlarging == "nearest" else model.enlarge
    found = [each.op.split()[0] for each in explained(model, (16, 3, 128, 128), (16, 128, 128)).launches]
    for op in ("MaxPool", "Concatenate", "Resample"):
        assert all({"relu", "less"} & set(name.split("+")) for name in found if op in name)
    assert not any("Concatenate" in name for name in found)  # Each half is written where it belongs.


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_of_an_lstm_is_a_product_and_one_kernel_each_way(precision):
    lstm, x = layers.LSTM(64), md.tensor(normal(8, 48, 16))
    with md.settings(precision=precision):
        launches = md.compile(lambda x: lstm.backward((lstm(x)[0], None))).explain(x).launches
    assert [each.algorithm for each in launches if each.engine == "control"] == ["48 steps of 2 launches"] * 2


def test_the_optimiser_takes_few_launches_and_writes_the_low_precision_weights():
    names = Counter(each.op.split()[0] for each in explained(md.models.resnet18(10), (8, 3, 64, 64)).launches)
    assert sum(count for name, count in names.items() if name.isdigit()) <= 12
    assert names["copy"] == 1  # the input's; no weight is cast on its way into a convolution


def test_statistics_stay_accurate_under_a_large_mean(fusing):
    x = normal(16, 8, 24, 24) + np.float32(10_000)
    norm = layers.BatchNorm().to_device(fusing)
    y = md.compile(lambda x: ops.relu(norm(x)))(x)
    exact = x.astype(np.float64) - x.mean((0, 2, 3), np.float64, keepdims=True)
    # The mean itself is a float32, so it is off by up to a few times 2⁻¹¹.
    np.testing.assert_allclose(y.numpy(), np.maximum(exact / exact.std((0, 2, 3), keepdims=True), 0), atol=4e-3)


def test_variables_that_swap_values_are_not_overwritten_early(fusing):
    a, b, c, d = (md.Variable(np.full(size, n, np.float32), device=fusing) for n, size in enumerate((64, 64, 8, 8)))

    @md.compile
    def swap():
        for one, other in ((a, b), (c, d)):
            old = one[::-1] + 10
            one.assign(other * 1)
            other.assign(old)

    swap()
    assert [set(v.numpy()) for v in (a, b, c, d)] == [{1}, {10}, {3}, {12}]


def test_a_long_chain_of_shifted_reads_compiles_to_bounded_kernels():
    def smooth(x):
        for _ in range(30):
            x = x[1:] + x[:-1]
        return x

    launches = md.compile(smooth).explain(md.tensor(normal(100), EmulatedGpu())).launches
    assert 1 < len(launches) < 30


@pytest.mark.parametrize("stride", [2, (3, 1)])
def test_a_strided_pointwise_convolution_stores_no_zeros_in_backward(fusing, stride):
    def gradient(x, w):
        with md.Tape() as tape:
            y = ops.conv2d(tape.watch(x), w, stride=stride, groups=2).sum() + ops.square(x).sum()
        return tape.gradients(y, [x])[x]

    arrays = normal(3, 16, 8, 7), normal(8, 8, 1, 1)
    tensors, compiled = [md.tensor(array, fusing) for array in arrays], md.compile(gradient)
    with poisoned(fusing):
        assert_close(compiled(*tensors), gradient(*(md.tensor(array, "reference") for array in arrays)))
    (product,) = (launch for launch in compiled.explain(*tensors).launches if launch.operations)
    assert product.bytes_moved < arrays[0].nbytes


def test_a_dense_layers_bias_gradient_is_summed_where_its_terms_are_computed(device):
    layer, x = md.layers.Dense(64).to_device(device), np.random.default_rng(0).random((8, 256, 4), np.float32)

    def bias_gradient(x):
        with md.Tape() as tape:
            loss = md.ops.log(md.ops.exp(layer(x)).sum())
        return [*tape.gradients(loss, [layer.bias, layer.weight]).values()]

    right, step = bias_gradient(md.tensor(x, device))[0].numpy(), md.compile(bias_gradient)
    assert "sum" not in [launch.op.split()[0] for launch in step.explain(x).launches][2:]
    np.testing.assert_allclose(step(x)[0].numpy(), right, rtol=1e-4)
