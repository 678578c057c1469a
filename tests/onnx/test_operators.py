"""Operators that ONNX's own cases cover thinly, against ONNX Runtime."""

import numpy as np
import pytest

import minidl as md
from tests.onnx.support import assert_all_close, in_runtime, model_of, saved
from tests.support.arrays import assert_close, normal

CONSTANTS = {
    "one": np.array(1),
    "three": np.array(3),
    "seven": np.array(7),
    "yes": np.array(True),
    "window": normal(3),
    "image": np.array([3, 4]),
    "block": np.array([2, 2]),
    "corners": np.float32([[-2, 0.3, 3.2, 2], [1, 1, 9, 4.5], [2, 2, 2.1, 2.1]]),
    "images": np.array([1, 0, 1]),
    "half": np.float32(0.5),
    "step": np.float32(0.03),
    "zero": np.uint8(120),
    "filters": np.random.default_rng(0).integers(256, size=(2, 3, 2, 2), dtype="uint8"),
    "bias": np.int32([900, -4000]),
}
GRAPHS = {
    "nodes out of order": ((2, 5), "y = Sub(b, a) b = Exp(a) a = Neg(x)"),
    "chunks": ((2, 5), "s = SplitToSequence<axis = 1>(x, three) y = SequenceAt(s, one)"),
    "list in a loop": (
        (4, 2),
        """rows = SplitToSequence<keepdims = 0>(x) empty = SequenceEmpty()
        all = Loop<body = step (int64 n, bool going, seq(float[2]) old) => (bool still, seq(float[2]) new) {
            still = Identity(going) row = SequenceAt(rows, n) new = SequenceInsert(old, row) }>(three, yes, empty)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)""",
    ),
    "loop over no rows": (
        (2, 3),
        """none = Slice(x, block, block) count = Size(none)
        y = Loop<body = step (int64 n, bool going, float[2, 3] old) => (bool still, float[2, 3] new) {
            still = Identity(going) row = Gather(none, n) sum = ReduceSum(row)
            new = Add(old, sum) }>(count, yes, x)""",
    ),
    "padded inverse transform": ((2, 5, 2), "y = DFT<inverse = 1>(x, seven)"),
    "short-time transform": ((2, 9, 1), "y = STFT(x, three, window)"),
    "positions of maxima": (
        (2, 3, 5, 4),
        "m, y = MaxPool<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 1, 1, 0]>(x)",
    ),
    "fold": ((2, 8, 8), "y = Col2Im<pads = [1, 1, 1, 0], strides = [2, 1]>(x, image, block)"),
    "regions": ((2, 3, 5, 6), "y = RoiAlign<output_height = 2, output_width = 3>(x, corners, images)"),
    "suppression": (
        (2, 9, 4),
        "scores = Transpose<perm = [0, 2, 1]>(x) y = NonMaxSuppression(x, scores, seven, step, half)",
    ),
    "quantised convolution": (
        (2, 3, 4, 4),
        """q = QuantizeLinear(x, step, zero)
        y = QLinearConv<pads = [1, 0, 1, 0]>(q, step, zero, filters, step, zero, half, zero, bias)""",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_agrees_with_the_runtime(name, path):
    shape, body = GRAPHS[name]
    saved(model_of(f"(float{list(shape)} x) => (y) {{ {body} }}", **CONSTANTS), path)
    x = normal(*shape)
    assert_all_close(md.onnx.load(path).to_device("reference")(x), in_runtime(path, x))


def test_random_values_of_a_given_shape_are_drawn_at_each_call_on_the_models_device(path):
    text = """(float[1] x) => (y, z) {
        a = RandomNormal<shape = [4000], mean = 2.0>() y = Add(a, x)
        b = RandomUniform<shape = [4000], high = 0.5>() z = Bernoulli(b) }"""
    loaded, x = md.onnx.load(saved(model_of(text), path)).to_device("reference"), np.float32([1])
    y, z = (each.numpy() for each in loaded(x))
    assert_close([y.mean(), y.std(), z.mean()], [3, 1, 0.25], 0.02)
    assert not np.array_equal(loaded(x)[0].numpy(), y)


@pytest.mark.parametrize("body", ["y, at = TopK<axis = 0>(x, two)", "y = Gather(x, two)", "y = Reshape(x, square)"])
def test_a_model_that_needs_more_than_one_row_of_an_open_axis_loads(body, path):
    saved(model_of(f"(float[n, 3] x) => (y) {{ {body} }}", two=np.array([2]), square=np.array([3, 3])), path)
    assert_all_close(md.onnx.load(path).to_device("reference")(x := normal(3, 3)), in_runtime(path, x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_row_that_is_all_masked_stays_finite_in_16_bits(dtype, path):
    text = "(float[2, 2] x) => (y) { a = Where(hidden, lowest, x) y = Softmax(a) }"
    model = model_of(text, hidden=np.array([[True, True], [True, False]]), lowest=np.finfo("float32").min)
    loaded = md.onnx.load(saved(model, path)).to_device("reference").as_type(dtype)
    assert_close(loaded(normal(2, 2)).astype("float32"), [[0.5, 0.5], [0, 1]])
