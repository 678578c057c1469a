"""What is masked, padded or not selected reaches no result and no gradient, even if it is NaN or infinite."""

import itertools
import math

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.compiler.tracing.arguments import Flat
from minidl.compiler.tracing.recording import Recording, TracePlan
from minidl.core.elementwise import Elementwise
from minidl.ops.spatial import windows_cover
from tests.support.arrays import assert_close, normal

NAN, INF = np.nan, np.inf


def total_and_gradients(mode, device, function, *arrays, variables=()):
    """The sum of a function's result, then its gradient by each array and by each Variable."""

    @mode
    def run(*inputs):
        with md.Tape() as tape:
            total = function(*inputs).sum()
        return [total, *tape.gradients(total, [*inputs, *variables]).values()]

    return [x.numpy() for x in run(*(md.tensor(np.float32(array), device) for array in arrays))]


def bytes_moved(launches):
    return sum(launch.bytes_moved for launch in launches)


def assert_all_close(got, expected):
    for each, right in zip(got, expected, strict=True):
        assert_close(each, right)


@pytest.mark.parametrize("count", [3, 300], ids=["few rows", "many rows"])
def test_an_infinite_gradient_of_take_stays_in_its_own_row(device, mode, count):
    x = [-1, 4] + [9] * (count - 2)
    _, gradient = total_and_gradients(mode, device, lambda x: ops.sqrt(ops.take(ops.relu(x), [0, 1])), x)
    assert gradient.tolist() == [0, 0.25] + [0] * (count - 2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_gradient_of_an_embedding_adds_what_is_not_finite_as_addition_does(device, dtype):
    table = md.Variable(np.zeros((6, 1), dtype), device=device)
    with md.Tape() as tape:
        y = ops.embedding([0, 0, 1, 2, 2, 3, 4, 4], table)
    gradient = tape.gradients(y, seed=np.array([INF, 1, -INF, INF, -INF, NAN, 2, 3], dtype)[:, None])[table]
    np.testing.assert_array_equal(gradient.numpy()[:, 0], [INF, -INF, NAN, NAN, 5, 0])


SELECTIONS = {
    "where": lambda y, x: ops.where(x > 0, y, 0),
    "slice": lambda y, x: y[2:],
    "take": lambda y, x: ops.take(y, [2]),
    "take_along_axis": lambda y, x: ops.take_along_axis(y, [2]),
    "split": lambda y, x: ops.split(y, 3)[2],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_the_slope_of_a_value_that_is_not_selected_does_not_count(device, mode, select):
    found = total_and_gradients(mode, device, lambda x, w: select(ops.sqrt(x) * w, x), [-1, 0, 4], 3)
    assert_all_close(found, [6, [0, 0, 0.75], 2])


@pytest.mark.parametrize(
    "function",
    [
        *(ops.exp, ops.log, ops.sin, ops.cos, ops.tanh, ops.sigmoid, ops.square, ops.silu, ops.erf, ops.gelu),
        *(ops.softplus, ops.hard_swish, ops.softmax, ops.log_softmax, ops.local_response_norm),
        *(lambda x: 1 / x, lambda x: x**x, lambda x: x % x[:, ::-1], lambda x: ops.prelu(x, x[0, :1])),
        *(lambda x: ops.layer_norm(x, 2, x[0], x[0]), lambda x: ops.group_norm(x, 1), lambda x: ops.var(x, 1)),
        *(lambda x: x.max(1), lambda x: ops.mse_loss(x, x * 2, reduction="none")),
        lambda x: ops.binary_cross_entropy_with_logits(x, x, reduction="none"),
    ],
)
def test_no_op_lets_a_dropped_sample_into_a_gradient(function):
    def first_sample(*rows):
        return total_and_gradients(lambda f: f, "reference", lambda x: function(x)[0], rows)

    total, gradient = first_sample([0.5, 2])
    assert_all_close(first_sample([0.5, 2], [NAN, 1], [INF, -INF]), [total, [gradient[0], [0, 0], [0, 0]]])


@pytest.mark.parametrize(
    "select",
    [
        *(ops.max, ops.relu, lambda y: ops.maximum(y, 0), lambda y: ops.clip(y, 0), lambda y: ops.top_k(y, 1)[0]),
        lambda y: ops.max_pool2d(y.reshape(1, 1, 1, 2), (1, 2)),
    ],
    ids=["max", "relu", "maximum", "clip", "top_k", "max_pool"],
)
def test_the_infinite_slope_of_a_value_that_loses_does_not_count(device, mode, select):
    assert_all_close(total_and_gradients(mode, device, lambda x: select(ops.log(x)), [0, 4]), [np.log(4), [0, 0.25]])


def test_a_value_that_is_selected_keeps_its_nan(device, mode):
    _, gradient = total_and_gradients(mode, device, lambda x: ops.sqrt(x)[:2], [-1, 0, -1])
    np.testing.assert_array_equal(gradient, [NAN, INF, 0])


@pytest.mark.parametrize(
    "select",
    [lambda y: ops.where(np.array([[True], [False]]), y, 0), lambda y: y.sum(1)[0], lambda y: ops.take(y, [0], axis=0)],
    ids=["where", "slice", "take"],
)
def test_a_dropped_row_does_not_reach_the_gradients_of_dense_layers(device, mode, select):
    model = layers.Sequential(layers.Dense(3), layers.LayerNorm(), layers.GELU(), layers.Dense(2)).to_device(device)
    model.setup((2,))

    def found(*rows):
        return total_and_gradients(mode, device, lambda x: select(model(x)), rows, variables=model.parameters())

    assert_all_close(found([1, 2], [NAN, INF]), found([1, 2], [0, 0]))
    assert np.isnan(found([NAN, 2], [0, 0])[2][:, 0]).all()


def assert_filling_does_not_count(mode, device, model, loss, shape, dropped):
    """The gradients are the same with NaN as with zeros in the part `dropped` of the model's input."""
    model.to_device(device).setup(shape[1:])

    @mode
    def gradients(x):
        with md.Tape() as tape:
            total = loss(model(x)).sum()
        return [total, *tape.gradients(total, [x, *model.parameters()]).values()]

    def found(filling):
        x = normal(*shape)
        x[dropped] = filling
        return [each.numpy() for each in gradients(md.tensor(x, device))]

    expected = found(0)
    assert all(np.isfinite(each).all() for each in expected)
    assert_all_close(found(NAN), expected)


LOSSES = {
    "ignore_index": lambda y: ops.cross_entropy(y, [0, 1], ignore_index=1),
    "-100": lambda y: ops.cross_entropy(y, [0, -100], label_smoothing=0.1),
    "class weight": lambda y: ops.cross_entropy(y, [0, 1], np.float32([1, 0])),
    "weight": lambda y: ops.binary_cross_entropy_with_logits(y, np.float32([[1, 0], [NAN, 1]]), np.float32([[1], [0]])),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_sample_that_the_loss_drops_reaches_no_weight(device, mode, loss):
    model = layers.Sequential(layers.Convolution(2, 2), layers.Tanh(), layers.Flatten(), layers.Dense(2))
    assert_filling_does_not_count(mode, device, model, loss, (2, 1, 3, 3), 1)


@pytest.mark.parametrize("as_given", [np.array, lambda labels: md.tensor(labels, "cpu")], ids=["array", "tensor"])
def test_a_compiled_step_pays_for_ignored_labels_only_once_it_gets_one(as_given):
    weight = md.Variable(np.zeros((2, 2), np.float32))

    @md.compile
    def gradient(x, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(ops.linear(x, weight), labels)
        return tape.gradients(loss)[weight]

    x = np.float32([[2, 4], [NAN, 1]])
    usual, padded = as_given([0, 1]), as_given([0, -100])
    plain = gradient.explain(x, usual).launches
    assert np.isnan(gradient(x, usual).numpy()).all()
    assert gradient(x, padded).numpy().tolist() == [[-1, -2], [1, 2]]
    assert bytes_moved(gradient.explain(x, padded).launches) > bytes_moved(plain)


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def unseen_device(request, monkeypatch):
    """A device whose memory the host cannot look at."""
    if request.param == "cuda":
        return md.device("cuda")
    monkeypatch.setattr(md.device("reference"), "on_host", False)
    return md.device("reference")


def loaded(values, device):
    return next(iter(md.data.Loader(np.array(values), 2, device=device)))


FROM_THE_HOST = {
    "tensor": md.tensor,
    "moved": lambda values, device: md.tensor(values).to_device(device),
    "view": lambda values, device: md.tensor([values, values], device).T[:, 1],
    "cast": lambda values, device: md.tensor(values, device).astype("float32").astype("int32"),
    "taken": lambda values, device: ops.take(md.tensor(values, device), md.tensor([-1, 0], device) + 1),
    "loader": loaded,
    "loader's block": lambda values, device: loaded([[value] for value in values], device).reshape(2),
}
DROPPING_LOSSES = {
    "label": (lambda y, labels: ops.cross_entropy(y, labels.astype("int64")[:2]), [0, 1], [0, -100]),
    "weight": (lambda y, weight: ops.cross_entropy(y, [0, 1], weight.astype("float32")), [1, 2], [1, 0]),
}


def weight_gradient(loss, device):
    weight, x = md.Variable(np.zeros((2, 2), np.float32), device=device), np.float32([[2, 4], [NAN, 1]])

    def gradient(given):
        with md.Tape() as tape:
            total = loss(ops.linear(x, weight), given)
        return tape.gradients(total)[weight]

    return gradient


@pytest.mark.parametrize("make", FROM_THE_HOST.values(), ids=FROM_THE_HOST)
@pytest.mark.parametrize(("loss", "usual", "dropping"), DROPPING_LOSSES.values(), ids=DROPPING_LOSSES)
def test_a_step_on_a_gpu_pays_only_for_samples_that_may_be_dropped(unseen_device, make, loss, usual, dropping):
    gradient = weight_gradient(loss, unseen_device)
    compiled = md.compile(gradient)
    plain = compiled.explain(make(usual, unseen_device)).launches
    for function in (gradient, compiled):
        assert function(make(dropping, unseen_device)).numpy().tolist() == [[-1, -2], [1, 2]]
    assert bytes_moved(compiled.explain(make(dropping, unseen_device)).launches) > bytes_moved(plain)


@pytest.mark.parametrize(
    "make",
    [
        lambda device: md.tensor([100, 0], device) - 100,
        lambda device: md.tensor([0, 156], device).astype("int8"),
        lambda device: ops.concatenate([md.tensor([0], device), md.tensor([-99], device) - 1]),
        lambda device: md.Variable([0, 1], trainable=False, device=device).assign([0, -100]),
    ],
    ids=["computed", "wrapped round", "joined", "variable"],
)
def test_labels_that_the_host_never_saw_may_be_ignored(unseen_device, mode, make):
    gradient = mode(weight_gradient(ops.cross_entropy, unseen_device))
    gradient(md.tensor([0, 1], unseen_device))
    assert gradient(make(unseen_device)).numpy().tolist() == [[-1, -2], [1, 2]]


@pytest.mark.parametrize(
    "select",
    [
        ops.max,
        lambda y: ops.min(-y),
        lambda y: ops.maximum(y[0], y[1]),
        lambda y: ops.clip(y, 0),
        lambda y: ops.maximum(y, 0),
    ],
    ids=["max", "min", "maximum of two", "clip", "maximum"],
)
def test_an_infinity_that_loses_reaches_no_weight(device, mode, select):
    weight = md.Variable(np.float32([[1, 2]]), device=device)
    found = total_and_gradients(
        mode, device, lambda x: select(ops.linear(x, weight)), [[3, 4], [-INF, 1]], variables=[weight]
    )
    assert np.abs(found[2]).tolist() == [[3, 4]]


def test_windows_cover_an_axis_if_they_read_each_of_its_cells():
    for size, count, taps, stride, before, dilation in itertools.product(*[range(1, 5)] * 4, range(4), range(1, 4)):
        read = {n * stride + tap * dilation - before for n in range(count) for tap in range(taps)}
        assert windows_cover(size, count, taps, stride, before, dilation) == (read >= set(range(size)))


def attended(y, **options):
    return ops.scaled_dot_product_attention(y, y, y, **options)


def two_attend_to_two(y):
    return ops.scaled_dot_product_attention(np.ones((2, 2, 2), np.float32), y, y, np.array([True, True, False]))


@ops.with_gradient(lambda dy, y, x: ops.pad(dy, ((0, len(x) - 1), (0, 0))))
def first_row(x):
    return x[:1]


ONES = np.ones((2, 2, 1, 1), np.float32)
DROPPED = {
    "strided": (
        lambda: layers.Convolution(2, 3, stride=2, padding=1, dilation=(1, 2)),
        *(lambda y: y[..., :2], (1, 2, 5, 9), np.s_[..., 6:]),
    ),
    "grouped": (lambda: layers.Convolution(4, 2, groups=2), lambda y: y[:, :2], (1, 4, 3, 3), np.s_[:, 2:]),
    "transposed": (
        lambda: layers.TransposedConvolution(2, 3, stride=2),
        lambda y: y[:, :, :4],
        (1, 2, 3, 2),
        np.s_[:, :, 2],
    ),
    "signal": (lambda: layers.Convolution1D(2, 2), lambda y: ops.split(y, 2, 2)[0], (1, 2, 5), np.s_[..., 3:]),
    "channel": (layers.BatchNorm, lambda y: y[:2, 0], (3, 2), np.s_[:, 1]),
    "later steps": (lambda: layers.LSTM(2), lambda y: y[0][:, :2], (1, 3, 2), np.s_[:, 2]),
    "sequence": (lambda: layers.GRU(2), lambda y: y[1][:, 0], (2, 2, 2), 1),
    "attention": (lambda: layers.Dense(2), lambda y: attended(y)[0], (2, 3, 2), 1),
    "one sample's token": (lambda: layers.Dense(2), lambda y: attended(y)[0, 0], (2, 3, 2), 1),
    "one head's token": (
        lambda: layers.Dense(2),
        lambda y: attended(y.reshape(2, 2, 2).transpose(1, 0, 2))[0, 0],
        (4, 2),
        np.s_[1::2],
    ),
    "other queries": (
        lambda: layers.Dense(2),
        lambda y: ops.scaled_dot_product_attention(ops.gelu(y), ONES[0, :, :, 0].T, ONES[0, :, :, 0].T)[::-2],
        (4, 2),
        np.s_[::2],
    ),
    "first causal token": (lambda: layers.Dense(2), lambda y: attended(y, is_causal=True)[0], (3, 2), np.s_[1:]),
    "causal": (lambda: layers.Dense(2), lambda y: attended(y, is_causal=True)[:, :2], (1, 3, 2), np.s_[:, 2]),
    "masked keys": (lambda: layers.Dense(2), two_attend_to_two, (2, 3, 2), np.s_[:, 2]),
    "max pooling": (lambda: layers.Convolution(2, 1), lambda y: ops.max_pool2d(y, 2), (1, 2, 3, 4), np.s_[:, :, 2]),
    "average pooling": (
        lambda: layers.Dense(4),
        lambda y: ops.average_pool1d(y.transpose(0, 2, 1), 1, 2),
        (1, 3, 2),
        np.s_[:, 1],
    ),
    "stride": (lambda: layers.Convolution(2, 1), lambda y: ops.conv2d(y, ONES, stride=2), (1, 2, 3, 3), np.s_[..., 1]),
    "own stride": (lambda: layers.Convolution(2, 3, stride=2), lambda y: y, (1, 2, 6, 6), np.s_[..., 5]),
    "cropped": (
        lambda: layers.Convolution(2, 1),
        lambda y: ops.conv_transpose2d(y, ONES, padding=1),
        (1, 2, 3, 3),
        np.s_[..., 0],
    ),
    "resized": (lambda: layers.Convolution(2, 1), lambda y: ops.upsample(y, size=2), (1, 2, 4, 4), np.s_[..., 1]),
    "own op": (lambda: layers.Dense(2), first_row, (2, 2), 1),
    "similarities": (lambda: layers.Dense(2), lambda y: (y @ y.transpose())[:2, :2], (3, 2), 2),
}


@pytest.mark.parametrize(("make", "select", "shape", "dropped"), DROPPED.values(), ids=DROPPED)
def test_an_input_that_reaches_only_dropped_outputs_reaches_no_weight(device, make, select, shape, dropped):
    assert_filling_does_not_count(md.compile, device, make(), select, shape, dropped)


@pytest.mark.parametrize(
    "use", [lambda y: math.prod(ops.split(y, 2, 1)), lambda y: y[:, ::-2] * y[:, ::2], lambda y: y + y[:1], ops.dropout]
)
def test_a_product_whose_whole_result_counts_gets_no_extra_pass(use, monkeypatch):
    monkeypatch.setattr("minidl.ops.products.zero_unless", lambda *_: pytest.fail("a factor was cleared"))
    total_and_gradients(lambda f: f, "reference", lambda x: use(x @ x), normal(4, 4))


def test_one_query_makes_all_its_keys_count(mode, monkeypatch):
    cleared = []
    monkeypatch.setattr("minidl.ops.products.zero_unless", lambda used, x: cleared.append(x.shape) or x)
    first, attention = layers.Dense(4), layers.MultiheadAttention(2)

    def class_token(x):
        x = first(x)
        return ops.gelu(x + attention(ops.layer_norm(x, 4)))[:, 0]

    class_token(normal(2, 3, 5))
    total_and_gradients(mode, "cpu", class_token, normal(2, 3, 5), variables=first.parameters())
    assert cleared and not {(6, 5), (5, 4)} & set(cleared)  # These are the factors of the first layer.


@pytest.mark.parametrize("make", [md.models.resnet18, md.models.small_cnn])
def test_the_usual_networks_get_no_extra_pass(make):
    model = make(classes=2)

    def gradients(images, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        return tape.gradients(loss)

    def guarded(labels):
        recording = Recording(gradients, TracePlan(Flat.of_arguments((normal(2, 3, 64, 64), np.array(labels)), {})))
        formulas = [repr(node.op.formula) for node in recording.graph.nodes if isinstance(node.op, Elementwise)]
        return formulas.count("where(x0, x1, x2)")

    assert guarded([0, 1]) == 0 < guarded([0, -100])


def test_what_dropout_drops_does_not_count(device, mode):
    _, gradient = total_and_gradients(mode, device, lambda x: ops.dropout(ops.sqrt(x)), np.zeros(32))
    assert set(gradient.tolist()) == {0, INF}


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "weight": np.float32([1, 2])}])
def test_the_logits_of_an_ignored_label_do_not_count(device, mode, options):
    def loss(*others):
        return total_and_gradients(
            mode, device, lambda x: ops.cross_entropy(x, [1, -100, -100], **options), [[1, 2], *others]
        )

    assert_all_close(loss([NAN, 0], [INF, -INF]), loss([0, 0], [0, 0]))


@pytest.mark.parametrize("mask", [np.array([True, True, False]), np.float32([0, 0, -INF])], ids=["bools", "floats"])
def test_masked_keys_and_values_do_not_count(device, mode, mask):
    def attended(filling):
        query, key, value = (normal(3, 4, seed=seed) for seed in range(3))
        key[2] = value[2] = filling
        function = lambda *parts: ops.scaled_dot_product_attention(*parts, mask)  # noqa: E731
        return total_and_gradients(mode, device, function, query, key, value)

    expected = attended(0)
    for filling in (NAN, -INF, 3e38):
        assert_all_close(attended(filling), expected)


def test_a_nan_reaches_only_the_queries_that_may_attend_to_it(device, mode):
    def causal(x):
        return ops.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = normal(4, 4)
    x[2, 0] = NAN
    assert np.isnan(mode(causal)(md.tensor(x, device)).numpy()).all(1).tolist() == [False, False, True, True]
    total, gradient = total_and_gradients(mode, device, lambda x: causal(x)[:2], x)
    assert_all_close([total, gradient[:2]], total_and_gradients(lambda f: f, "reference", causal, x[:2]))
    assert not gradient[2:].any()


PADDING = np.array([[False, False, True]])
PADDED = {
    "self-attention": (lambda: layers.MultiheadAttention(2), lambda f, x: f(x, key_padding_mask=PADDING)[:, :2]),
    "cross-attention": (lambda: layers.MultiheadAttention(2), lambda f, x: f(x[:, :2], x, key_padding_mask=PADDING)),
    "lstm": (lambda: layers.LSTM(4, bidirectional=True), lambda f, x: f(x, lengths=np.array([2]))[0]),
    "gru": (lambda: layers.GRU(4), lambda f, x: f(x, lengths=np.array([2]))[1]),
}


@pytest.mark.parametrize(("make", "padded"), PADDED.values(), ids=PADDED)
def test_a_padded_sequence_has_the_gradients_of_the_short_one(device, mode, make, padded):
    layer, x = make().to_device("reference"), normal(1, 3, 4)
    layer.setup((3, 4))
    x[0, 2] = [NAN, INF, -INF, 1]

    def short(x):
        y = layer(x)
        return y if isinstance(y, md.Tensor) else y[isinstance(layer, layers.GRU)]

    total, by_x, *others = total_and_gradients(lambda f: f, "reference", short, x[:, :2], variables=layer.parameters())
    layer.to_device(device)
    found = total_and_gradients(mode, device, lambda x: padded(layer, x), x, variables=layer.parameters())
    assert_all_close(found, [total, np.pad(by_x, [(0, 0), (0, 1), (0, 0)]), *others])


@pytest.mark.parametrize("mask", [np.array([True, True, False]), [True, True, False]], ids=["array", "list"])
def test_a_mask_is_never_taken_for_the_positions_0_and_1(device, mask):
    x = md.tensor(np.arange(6).reshape(3, 2), device)
    with pytest.raises(md.MinidlError, match=r"write x\[mask\]"):
        ops.take(x, mask, 0)
    assert x[mask].tolist() == x[md.tensor(mask, device)].tolist() == [[0, 1], [2, 3]]


def test_a_later_token_that_no_selected_query_sees_reaches_no_weight(device, mode):
    weight = md.Variable(np.float32([[1, 2]]), device=device)

    def first_token(x):
        return attended(ops.linear(x, weight), is_causal=True)[0]

    found = total_and_gradients(mode, device, first_token, [[3, 4], [NAN, 1]], variables=[weight])
    assert found[2].tolist() == [[3, 4]]
