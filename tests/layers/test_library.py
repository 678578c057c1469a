"""What every layer of the library shares, and what PyTorch cannot be asked about."""

import copy

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.layers import init
from tests.support.arrays import assert_close, normal

IMAGES, SEQUENCES, INDICES = normal(2, 4, 5, 6), normal(2, 5, 6), np.array([[1, 0, 4], [4, 4, 2]])
WITH_VARIABLES = {
    "Convolution1D": (lambda: layers.Convolution1D(3, 2, padding=(0, 1)), SEQUENCES),
    "TransposedConvolution": (lambda: layers.TransposedConvolution(6, 3, 2, groups=2), IMAGES),
    "SeparableConvolution": (lambda: layers.SeparableConvolution(3, 3, padding="same", depth_multiplier=2), IMAGES),
    "LayerNorm": (layers.LayerNorm, SEQUENCES),
    "GroupNorm": (lambda: layers.GroupNorm(2), IMAGES),
    "PReLU": (lambda: layers.PReLU(per_channel=True), IMAGES),
    "Embedding": (lambda: layers.Embedding(5, 3), INDICES),
    "LSTM": (lambda: layers.LSTM(3, num_layers=2, dropout=0.5), SEQUENCES[:, :2]),
    "GRU": (lambda: layers.GRU(3, bias=False, bidirectional=True), SEQUENCES[:, :2]),
    "MultiheadAttention": (lambda: layers.MultiheadAttention(2, dropout=0.25), SEQUENCES),
}
WITHOUT = [
    *(layers.Flatten(), layers.Reshape(-1), layers.Padding(1), layers.Upsampling(2), layers.LRN(), layers.Add()),
    *(layers.GlobalAveragePooling(), layers.AdaptiveAveragePooling(1), layers.Split(2), layers.Concatenate()),
]


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


@pytest.mark.parametrize("name", WITH_VARIABLES)
def test_a_layer_is_saved_loaded_unbuilt_and_copied(name, tmp_path):
    make, x = WITH_VARIABLES[name]
    layer, loaded = (make().to_device("reference").eval() for _ in range(2))
    y = first(layer(x))
    shapes = make().setup(x.shape[1:], dtype=x.dtype)
    assert y.shape[1:] in (shapes, shapes[0])
    md.save(layer, tmp_path / "layer")
    md.load(loaded, tmp_path / "layer")
    assert len(loaded.parameters()) == len(layer.parameters())
    for twin in (loaded, copy.deepcopy(layer)):
        assert_close(first(twin(x)), y, 0)
    assert first(layer(x[:0])).shape == (0, *y.shape[1:])


@pytest.mark.parametrize("name", WITH_VARIABLES)
def test_a_layers_gradients_are_its_slopes_and_bf16_is_near(name, device):
    make, x = WITH_VARIABLES[name]
    layer = make().to_device("reference")
    md.check_gradients(layer, x)
    layer.eval()

    def gradients():
        with md.Tape() as tape:
            loss = (first(layer(x)).astype("float32") ** 2).mean()
        return tape.gradients(loss)

    exact = gradients()
    layer.to_device(device)
    with md.settings(precision="bf16"):
        for variable, gradient in md.compile(gradients)().items():
            assert gradient.dtype == variable.dtype
            assert_close(gradient, exact[variable], 0.01)


@pytest.mark.parametrize(
    "layer", WITHOUT + [make() for make, _ in WITH_VARIABLES.values()], ids=lambda x: type(x).__name__
)
def test_a_number_is_no_input(layer):
    with pytest.raises(md.MinidlError):
        layer(3.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.Embedding(4, 2)(INDICES), "index 4, but the 4 rows"),
        (lambda: layers.Embedding(4, 2)(SEQUENCES), "are integers"),
        (lambda: layers.LSTM(3)(IMAGES), r"\(batch, steps, features\)"),
        (lambda: layers.LSTM(3)(SEQUENCES, normal(1, 2, 3)), r"a pair \(h, c\)"),
        (lambda: layers.Sequential(layers.LSTM(3), layers.Dense(2))(SEQUENCES), "pass on y alone"),
        (lambda: layers.GRU(3)(SEQUENCES, lengths=[1, 6]), "length 6"),
        (lambda: layers.MultiheadAttention(4)(SEQUENCES), "multiple of num_heads"),
        (lambda: layers.GroupNorm(3)(IMAGES), "multiple of 3"),
        (lambda: layers.Convolution1D(3, 2)(IMAGES), r"\(batch, channels, length\)"),
        (lambda: layers.TransposedConvolution(3, 2, output_padding=1), "less than the stride"),
        (lambda: layers.Upsampling(), "size= or scale_factor="),
        (lambda: layers.Padding((1, 1, 1, 1))(IMAGES), "one entry for each axis"),
        (lambda: ops.mse_loss(normal(3, 1), normal(3)), "one shape"),
        (lambda: init.fill(md.Variable(normal(3)), init.he_normal()), r"\(outputs, inputs, \.\.\.\)"),
        (lambda: init.fill(md.Variable(normal(3, 3)), init.orthogonal), r"init\.he_normal\(\)"),
        (lambda: layers.Dense(2).summary(), "has not seen an input"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(md.MinidlError, match=message):
        call()


def test_a_bad_index_on_the_device_is_an_error_and_changes_no_weight(device, mode):
    table = layers.Embedding(4, 2).to_device(device)
    table.setup((3,), dtype="int64")
    before, sgd = table.weight.numpy(), md.optim.SGD(table.parameters(), 1.0)

    @mode
    def step(indices):
        y = table(indices)
        sgd.step(table.backward(y)[1])
        return y

    with pytest.raises(md.MinidlError, match="index 4"):
        step(md.tensor(INDICES, device)).numpy()
    assert_close(table.weight, before, 0)


def test_what_pads_a_sequence_reaches_nothing(device, mode):
    lstm, padded = layers.LSTM(3, bidirectional=True).to_device(device), np.full((1, 30, 6), np.nan, "float32")
    padded[:, :14] = short = normal(1, 14, 6)

    @mode
    def run(x, **options):
        y, (h, c) = lstm(x, **options)
        return y[:, :14], h, c, *lstm.backward((y, (h, c)))[1].values()

    for got, expected in zip(run(padded, lengths=np.array([14])), run(short), strict=True):
        assert_close(got, expected)


def test_causal_attention_is_a_triangular_mask():
    attention, above = layers.MultiheadAttention(2), np.triu(np.ones((5, 5), bool), 1)
    assert_close(attention(SEQUENCES, is_causal=True), attention(SEQUENCES, attn_mask=above))


def test_a_transposed_convolution_keeps_its_limit_in_all_three_directions(device, mode):
    layer = layers.TransposedConvolution(4, 3, 2, prefer="no_workspace").to_device(device)
    mode(layer)(IMAGES)
    limits = {direction: choice.workspace_bytes for direction, choice in layer.plans().items()}
    assert limits == {"forward": 0, "backward_data": 0, "backward_filter": 0}


@pytest.mark.parametrize("shape", [(3, 2, 4), (9, 4)])
def test_orthogonal_weights_are_orthogonal(shape):
    matrix = init.orthogonal(2)(shape, np.random.default_rng(0)).reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix)[1], np.full(min(matrix.shape), 2), 1e-12)


def test_a_model_prints_its_settings_shapes_and_counts(capsys):
    model = layers.Sequential(
        layers.Convolution(4, 3, stride=2), layers.BatchNorm(), layers.Flatten(), layers.Dense(100)
    )
    assert "Dense(out_features=100)  not built yet" in str(model)
    model(IMAGES)
    model[0].freeze()
    assert str(model).splitlines() == [
        "Sequential()  1,856 parameters",
        "  0: Convolution(out_channels=4, kernel_size=(3, 3), stride=(2, 2))  weight (4, 4, 3, 3), bias (4,); 148 parameters",  # noqa: E501
        "  1: BatchNorm()  weight (4,), bias (4,), running_mean (4,), running_var (4,); 8 parameters",
        "  2: Flatten()",
        "  3: Dense(out_features=100)  weight (100, 16), bias (100,); 1,700 parameters",
    ]
    statistics = model[1].running_mean.numpy()
    model.summary()
    assert capsys.readouterr().out.splitlines() == [
        "layer  type         output shape  parameters",
        "input               (2, 4, 5, 6)",
        "model  Sequential   (2, 100)           1,856",
        "  0    Convolution  (2, 4, 2, 2)         148",
        "  1    BatchNorm    (2, 4, 2, 2)           8",
        "  2    Flatten      (2, 16)                0",
        "  3    Dense        (2, 100)           1,700",
        "1,856 parameters, of which 1,708 trainable; 8 other values.",
    ]
    assert_close(model[1].running_mean, statistics, 0)
    assert model.backward(normal(2, 100))[0].shape == IMAGES.shape


def test_inputs_given_by_name_build_a_layer_as_those_given_by_position_do():
    class Masked(layers.Layer):
        def build(self, shape):
            self.weight = self.parameter(shape[1:], init.ones)

        def forward(self, x, mask):
            return x * mask * self.weight

    attention, memory = layers.MultiheadAttention(2), normal(2, 3, 4)
    y = attention(query=SEQUENCES, key=memory, value=memory, is_causal=False)
    assert_close(y.numpy(), attention(SEQUENCES, memory, memory).numpy())
    assert Masked()(x=SEQUENCES, mask=SEQUENCES).shape == SEQUENCES.shape


@pytest.mark.parametrize("after", [layers.ReLU, layers.Dropout, layers.BatchNorm])
def test_several_outputs_are_never_read_as_one_array_without_a_gradient(after):
    for before in (layers.Split(2, 2), layers.LSTM(2)):
        with pytest.raises(md.MinidlError, match=r"model\.1 .* expected a tensor"):
            layers.Sequential(before, after())(SEQUENCES)
