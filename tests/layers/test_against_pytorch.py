"""Every layer and loss beside PyTorch's, forward and backward, over drawn shapes and options."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl import layers, ops
from minidl.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS
from minidl.support import tree
from tests.ops import strategies
from tests.ops.check import seed_for
from tests.ops.strategies import CHANNELS, SIZES, pairs
from tests.ops.table import integers_below
from tests.support.arrays import assert_close, without_noise
from tests.support.sampling import for_all, sample

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
FLAGS, SMALL = st.booleans(), st.integers(1, 3)
REDUCTIONS = st.sampled_from(["mean", "sum", "none"])
TWINS = {}


class Twins(NamedTuple):
    ours: Any  # a layer or a function
    theirs: Any
    inputs: tuple
    options: dict = {}  # noqa: RUF012 - never changed
    call: Any = None  # how PyTorch's module is called, if not as ours is

    @property
    def size(self):
        return sum(x.size for x in tree.leaves_of(self.inputs) if isinstance(x, np.ndarray))


def twins(strategy):
    TWINS[strategy.__name__] = st.composite(strategy)()


def floats(draw, *shape):
    return draw(strategies.arrays(shape, FLOAT64))


def images(draw, channels=None):
    return floats(draw, draw(SMALL), channels or draw(CHANNELS), draw(SIZES), draw(SIZES))


def some(draw, **options):
    return draw(st.fixed_dictionaries(options))


def _activation(ours, theirs, **options):
    @st.composite
    def strategy(draw):
        x, drawn = 3 * images(draw), [draw(option) for option in options.values()]
        x.flat[:4] = (0, 6, 3.5, -30)[: x.size]
        return Twins(ours(*drawn), theirs(*drawn), (x,))

    return strategy()


TWINS |= {name: _activation(getattr(layers, name), getattr(nn, name)) for name in ("Sigmoid", "Tanh", "ReLU6", "SiLU")}
TWINS["HardSwish"] = _activation(layers.HardSwish, nn.Hardswish)
TWINS["Softmax"] = _activation(layers.Softmax, nn.Softmax, axis=st.integers(-4, 3))
TWINS["LeakyReLU"] = _activation(layers.LeakyReLU, nn.LeakyReLU, slope=st.sampled_from([0.01, 0.2, 2.0]))
TWINS["GELU"] = _activation(layers.GELU, nn.GELU, approximate=st.sampled_from(["none", "tanh"]))
TWINS["LRN"] = _activation(
    *(layers.LRN, nn.LocalResponseNorm),
    size=st.integers(1, 6),
    alpha=st.floats(0, 1),
    beta=st.floats(0, 1),
    k=st.floats(1, 2),
)
TWINS["adaptive_pooling"] = _activation(
    layers.AdaptiveAveragePooling, nn.AdaptiveAvgPool2d, size=SMALL | pairs(1, 9) | st.just((None, 3))
)


@twins
def prelu(draw):
    x, per_channel = images(draw), draw(FLAGS)
    return Twins(layers.PReLU(per_channel), nn.PReLU(x.shape[1] if per_channel else 1), (x,))


@twins
def convolution_1d(draw):
    options = some(draw, kernel_size=st.integers(1, 5), stride=SMALL, dilation=SMALL, groups=SMALL, bias=FLAGS)
    options["padding"] = draw(st.sampled_from([0, 2, *["same"] * (options["stride"] == 1)]))
    inputs, outputs = (options["groups"] * draw(CHANNELS) for _ in range(2))
    x = floats(draw, draw(SMALL), inputs, 12 + draw(SIZES))
    return Twins(layers.Convolution1D(outputs, **options), nn.Conv1d(inputs, outputs, **options), (x,))


@twins
def transposed_convolution(draw):
    rank = draw(st.sampled_from([2, 3, 1]))
    x, weight, options = draw(strategies.transposed_convolutions(FLOAT64, rank))
    sizes, options["bias"] = (weight.shape[1] * options["groups"], weight.shape[2:]), draw(FLAGS)
    theirs = getattr(nn, f"ConvTranspose{rank}d")(x.shape[1], *sizes, **options)
    return Twins(layers.TransposedConvolution(*sizes, **options), theirs, (x,))


@twins
def network_of_volumes(draw):
    x, width = floats(draw, 2, draw(CHANNELS), *(3 + draw(SMALL) for _ in range(3))), draw(CHANNELS)
    ours = layers.Convolution(width, 3, padding=1, bias=False), layers.MaxPooling(2), layers.GroupNorm(1)
    theirs = nn.Conv3d(x.shape[1], width, 3, padding=1, bias=False), nn.MaxPool3d(2), nn.GroupNorm(1, width)
    ours += layers.Upsampling(2, mode="trilinear"), layers.AveragePooling(2, 1), layers.AdaptiveAveragePooling(2)
    theirs += nn.Upsample(None, 2, "trilinear"), nn.AvgPool3d(2, 1), nn.AdaptiveAvgPool3d(2)
    return Twins(layers.Sequential(*ours), nn.Sequential(*theirs), (x,))


@twins
def separable_convolution(draw):
    options = some(draw, kernel_size=pairs(1, 3), stride=pairs(1, 2), padding=pairs(2, 3), dilation=pairs(1, 2))
    x, multiplier, outputs, theirs = images(draw), draw(SMALL), draw(CHANNELS), nn.Sequential()
    theirs.depthwise = nn.Conv2d(x.shape[1], x.shape[1] * multiplier, groups=x.shape[1], bias=False, **options)
    theirs.pointwise = nn.Conv2d(x.shape[1] * multiplier, outputs, 1)
    return Twins(layers.SeparableConvolution(outputs, depth_multiplier=multiplier, **options), theirs, (x,))


@twins
def upsampling(draw):
    factors = st.sampled_from([2, 3, 1.5, (2.5, 2)])
    options = some(draw, size=pairs(1, 20)) if draw(FLAGS) else some(draw, scale_factor=factors)
    options |= some(draw, mode=st.just("bilinear"), align_corners=FLAGS) if draw(FLAGS) else {}
    return Twins(layers.Upsampling(**options), nn.Upsample(**options), (images(draw),))


@twins
def padding(draw):
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    mode, x = draw(st.sampled_from(list(modes))), images(draw)
    rows, columns = (draw(pairs(0, size - 1)) for size in x.shape[2:])
    value = draw(st.sampled_from([0, -1.5])) if mode == "constant" else 0
    return Twins(
        layers.Padding((rows, columns), mode, value), lambda x: F.pad(x, columns + rows, modes[mode], value), (x,)
    )


@twins
def layer_norm(draw):
    x, axes, affine = (
        floats(draw, 2, *(2 + draw(SIZES) for _ in range(draw(SMALL)))),
        draw(st.integers(0, 2)),
        draw(FLAGS),
    )
    ours = layers.LayerNorm(x.shape[-axes:] if axes else None, 1e-3, affine)
    return Twins(ours, nn.LayerNorm(x.shape[-(axes or 1) :], 1e-3, affine), (x,))


@twins
def group_norm(draw):
    groups, options = draw(SMALL), some(draw, eps=st.sampled_from([1e-5, 0.1]), affine=FLAGS)
    x = floats(draw, 2, groups * (2 + draw(SMALL)), *draw(st.lists(SIZES, max_size=2)))
    return Twins(layers.GroupNorm(groups, **options), nn.GroupNorm(groups, x.shape[1], **options), (x,))


@twins
def embedding(draw):
    arguments = draw(st.sampled_from([3, 50, 300])), draw(CHANNELS), draw(st.sampled_from([None, 0, -1]))
    indices = integers_below(draw, draw(st.sampled_from([(5,), (4, 60), (2, 3, 4)])), arguments[0])
    return Twins(layers.Embedding(*arguments), nn.Embedding(*arguments), (indices,))


def _recurrent(name, **more):
    @st.composite
    def strategy(draw):
        options = some(draw, num_layers=st.integers(1, 2), bias=FLAGS, bidirectional=FLAGS, **more)
        batch, steps, width = draw(SMALL), draw(st.sampled_from([1, 3, 5])), draw(SIZES)
        x, count = floats(draw, batch, steps, draw(SIZES)), options["num_layers"] * (1 + options["bidirectional"])
        state = floats(draw, count, batch, width) if draw(FLAGS) else None
        state = (state, floats(draw, *state.shape)) if name == "LSTM" and state is not None else state
        lengths = integers_below(draw, batch, steps + 1, 1) if draw(FLAGS) else None
        theirs = getattr(nn, name)(x.shape[2], width, batch_first=True, **options)

        def call(x, state, lengths):
            if lengths is None:
                return theirs(x, state)
            y, state = theirs(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
            return nn.utils.rnn.pad_packed_sequence(y, True, total_length=steps)[0], state

        return Twins(getattr(layers, name)(width, **options), theirs, (x, state, lengths), call=call)

    return strategy()


TWINS |= {name: _recurrent(name) for name in ("LSTM", "GRU")}
TWINS["RNN"] = _recurrent("RNN", nonlinearity=st.sampled_from(["tanh", "relu"]))


@twins
def attention(draw):
    heads, batch, queries, keys, bias = draw(SMALL), draw(SMALL), draw(SIZES), draw(SIZES), draw(FLAGS)
    width = heads * draw(SMALL)
    widths = draw(st.just((width, width)) | pairs(1, 5))
    inputs = [floats(draw, batch, queries, width), *(floats(draw, batch, keys, each) for each in widths)]
    if draw(FLAGS):
        inputs, keys, widths = inputs[:1], queries, (width, width)
    shapes = {
        "key_padding_mask": (batch, keys),
        "attn_mask": (*draw(st.sampled_from([(), (batch * heads,)])), queries, keys),
    }
    dtype = draw(st.sampled_from([BOOL, FLOAT64]))
    masks = {name: draw(strategies.arrays(shape, dtype)) for name, shape in shapes.items() if draw(FLAGS)}
    for mask in masks.values():
        mask[..., 0] = 0  # PyTorch gives NaN for a query that may attend to nothing
    theirs = nn.MultiheadAttention(width, heads, bias=bias, kdim=widths[0], vdim=widths[1], batch_first=True)
    return Twins(
        *(layers.MultiheadAttention(heads, bias=bias), theirs, tuple(inputs), masks | {"need_weights": True}),
        call=lambda *inputs, **options: theirs(*(inputs * 3)[:3], **options),
    )


@twins
def dot_product_attention(draw):
    queries, keys, width = draw(SIZES), draw(SIZES), draw(SIZES)
    inputs = tuple(floats(draw, 2, 3, length, width) for length in (queries, keys, keys))
    options = some(draw, is_causal=FLAGS, scale=st.none() | st.just(0.5))
    return Twins(ops.scaled_dot_product_attention, F.scaled_dot_product_attention, inputs, options)


@twins
def joining_and_splitting(draw):
    x, axis, cut = images(draw, 4), draw(st.integers(-3, 3)), draw(st.just(2) | st.just([1, 3]))
    ours = layers.Sequential(layers.Concatenate(axis), layers.Split(cut), layers.Concatenate(), layers.Reshape((2, -1)))
    add, split = layers.Add(), layers.Split(cut)
    return Twins(
        lambda a, b: (ours(a, add(a, b, b)), split(b)),
        lambda a, b: ((y := torch.cat([a, a + b + b], axis)).reshape(len(y), 2, -1), torch.tensor_split(b, cut, 1)),
        (x, floats(draw, *x.shape)),
    )


@twins
def top_k(draw):
    x, axis, largest = images(draw), draw(st.integers(-1, 2)), draw(FLAGS)
    k = draw(st.integers(1, x.shape[axis]))
    return Twins(lambda x: ops.top_k(x, k, axis, largest=largest), lambda x: (*x.topk(k, axis, largest),), (x,))


@twins
def take_along_axis(draw):
    x, axis = images(draw), draw(st.integers(0, 3))
    indices = integers_below(draw, (*x.shape[:axis], 3, *x.shape[axis + 1 :]), x.shape[axis])
    return Twins(ops.take_along_axis, torch.take_along_dim, (x, indices, axis))


def _classified(draw):
    classes, shape = 1 + draw(CHANNELS), (1 + draw(SIZES), *draw(st.sampled_from([(), (4,), (3, 5)])))
    labels, ignored = integers_below(draw, shape, classes), draw(st.sampled_from([-100, 0]))
    labels.flat[:2] = 1, ignored
    return floats(draw, shape[0], classes, *shape[1:]), labels, ignored


@twins
def cross_entropy(draw):
    logits, labels, ignored = _classified(draw)
    options = some(
        draw, label_smoothing=st.sampled_from([0, 0.1, 1]), reduction=REDUCTIONS, ignore_index=st.just(ignored)
    )
    options |= {"weight": 0.5 + abs(floats(draw, logits.shape[1]))} if draw(FLAGS) else {}
    return Twins(ops.cross_entropy, F.cross_entropy, (logits, labels), options)


@twins
def accuracy(draw):
    logits, labels, ignored = _classified(draw)
    k = draw(st.integers(1, logits.shape[1]))

    def theirs(logits, labels):
        return (logits.topk(k, 1).indices == labels[:, None]).any(1)[labels != ignored].float().mean()

    return Twins(functools.partial(ops.accuracy, k=k, ignore_index=ignored), theirs, (logits, labels))


@twins
def binary_cross_entropy(draw):
    x, options = 10 * images(draw), some(draw, reduction=REDUCTIONS)
    x.flat[:3] = (0, 200, -200)[: x.size]
    options |= {name: abs(floats(draw, x.shape[-1])) for name in ("weight", "pos_weight") if draw(FLAGS)}
    targets = np.clip(floats(draw, *x.shape), 0, 1)
    return Twins(ops.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits, (x, targets), options)


def _distance(name):
    @st.composite
    def strategy(draw):
        x, options = images(draw), some(draw, reduction=REDUCTIONS)
        return Twins(getattr(ops, name), getattr(F, name), (x, floats(draw, *x.shape)[::-1].copy()), options)

    return strategy()


TWINS |= {name: _distance(name) for name in ("mse_loss", "l1_loss")}


def _converted(convert, values):
    return tree.map_leaves(lambda x: convert(x) if isinstance(x, np.ndarray) else x, values)


def by_pytorch(example):
    """The state, drawn afresh so that no bias is 0; then the outputs, and the inputs' and parameters' gradients."""
    generator, parameters = torch.Generator().manual_seed(0), {}
    if isinstance(example.theirs, nn.Module):
        parameters = dict(example.theirs.double().named_parameters())
    for parameter in parameters.values():
        nn.init.uniform_(parameter, -0.5, 0.5, generator)
    inputs = _converted(lambda x: torch.tensor(x, requires_grad=x.dtype in FLOATS), example.inputs)
    ys = tree.leaves_of((example.call or example.theirs)(*inputs, **_converted(torch.tensor, example.options)))
    wrt = [x for x in (*tree.leaves_of(inputs), *parameters.values()) if getattr(x, "requires_grad", False)]
    total = sum((y * torch.tensor(seed_for(y.shape))).sum() for y in ys)
    gradients = torch.autograd.grad(total, wrt) if total.requires_grad else [0 * x for x in wrt]
    return {name: x.detach().numpy() for name, x in parameters.items()}, [x.detach().numpy() for x in (*ys, *gradients)]


def assert_agree(example, device, mode, dtype, tolerance):
    (state, expected), ours = by_pytorch(example), example.ours
    if isinstance(ours, layers.Layer):
        ours.to_device(device).as_type(dtype).load_state_dict(state)
    parameters = [dict(ours.named_parameters())[name] for name in state]

    def run(inputs, options):
        wrt = [x for x in tree.leaves_of(inputs) if isinstance(x, md.Tensor) and x.dtype in FLOATS]
        with md.Tape() as tape:
            ys = tree.leaves_of(ours(*inputs, **options))
            total = sum((y * seed_for(y.shape)).sum() for y in ys)
        gradients = tape.gradients(total, wrt + parameters)
        return [*ys, *gradients.values()]

    def on_device(values):
        return _converted(lambda x: md.tensor(x, device, dtype if x.dtype in FLOATS else None), values)

    inputs, options = on_device(example.inputs), on_device(example.options)
    for got, exact in zip(mode(lambda inputs: run(inputs, options))(inputs), expected, strict=True):
        exact = without_noise(exact)
        scale = np.abs(exact).max(initial=0) or 1
        assert_close(got.numpy() / scale, exact / scale, tolerance)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.thorough
def test_the_reference_agrees_with_pytorch(name):
    tolerance = 1e-7 if name == "accuracy" else 1e-11  # which is always float32
    for_all(TWINS[name], lambda example: assert_agree(example, "reference", lambda f: f, FLOAT64, tolerance), name)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.thorough
def test_a_compiled_run_on_a_device_agrees_with_pytorch(name, device):
    (example,) = sample(TWINS[name], 1, name)
    assert_agree(example, device, md.compile, FLOAT32, 1e-5)


def test_a_state_dict_of_pytorch_in_bfloat16_loads():
    theirs, ours = nn.Linear(3, 2).bfloat16(), layers.Dense(2)
    ours.load_state_dict(theirs.state_dict())
    assert ours.weight.tolist() == theirs.weight.tolist()
