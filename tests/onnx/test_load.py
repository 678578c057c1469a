import copy
import warnings

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from tests.onnx.support import as_if_trained, assert_all_close, in_runtime, model_of, saved
from tests.support.arrays import assert_close, assert_same_state, normal


@pytest.fixture
def ours(path):
    model = layers.Sequential(
        *(layers.Convolution(4, 3), layers.BatchNorm(0.3), layers.ReLU(), layers.MaxPooling(2)),
        *(layers.Flatten(), layers.Dense(3)),
    )
    model.setup((2, 6, 6))
    md.onnx.export(as_if_trained(model), (2, 6, 6), path)
    return model


def trained(model, mode=lambda step: step):
    sgd = optim.SGD(model.train().parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    @mode
    def step(x):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(x), np.arange(5) % 3)
        sgd.step(tape.gradients(loss))

    for seed in range(3):
        step(normal(5, 2, 6, 6, seed=seed))
    return model


def by_name(model):
    return dict(sorted(model.state_dict().items()))


def test_it_trains_as_the_model_that_was_exported(ours, path, device):
    loaded = md.onnx.load(path).to_device(device)
    assert not loaded.training
    assert_same_state(by_name(trained(loaded, md.compile)), by_name(trained(ours.to_device("reference"))), 1e-4)


def test_it_is_copied_frozen_saved_moved_and_exported_again(ours, path, other_device):
    loaded = md.onnx.load(path).to_device(other_device)
    frozen = copy.deepcopy(loaded).freeze()
    (with_head := layers.Sequential(frozen, layers.Dense(3)).to_device(other_device)).setup((2, 6, 6))
    trained(with_head)
    assert_same_state(by_name(frozen), by_name(ours), 0)
    md.save(trained(loaded), weights := path.with_suffix(".safetensors"))
    md.load(ours.to_device("reference"), weights)
    md.onnx.export(loaded, (2, 6, 6), path)
    assert_close(in_runtime(path, x := normal(3, 2, 6, 6))[0], ours.eval()(x))
    assert_close(loaded.eval().as_type("float64").to_device("reference")(x), ours(x))


class Unusual(layers.Layer):
    """With parameters that a guess would miss, a norm that runs twice, and arrays that are not Variables."""

    def __init__(self):
        super().__init__()
        self.centre, self.temperature = md.Variable(normal(2, 1, 1)), md.Variable(np.float32(2))
        self.order = md.Variable(np.array([1, 0]), trainable=False)
        self.norm, self.pool, self.head = layers.BatchNorm(), layers.AdaptiveAveragePooling(4), layers.Dense(3)

    def forward(self, x):
        x = self.norm(ops.take(self.norm(x), self.order, 1) ** 2) - self.centre
        return self.head(self.pool(x).reshape(len(x), -1) @ np.eye(32, dtype="float32")) / self.temperature


def test_a_file_of_ours_has_exactly_the_variables_that_were_exported(path):
    md.onnx.export(model := Unusual().to_device("reference"), (2, 6, 6), path)
    loaded = trained(md.onnx.load(path).to_device("reference"))
    assert_same_state(by_name(loaded), by_name(trained(model)), 1e-4)
    x = normal(3, 2, 6, 6)
    assert_close(loaded.eval().as_type("float64")(x), model.eval()(x), 1e-4)


def test_exporting_again_keeps_the_files_names_and_input_types(path):
    text = "(int32[n] at, float16[n, 2] x) => (y) { rows = Gather(Gather_0, at) a = Mul(rows, x) y = Add(a, bias) }"
    model = model_of(text, Gather_0=normal(3, 2).astype("float16"), bias=np.float16([1, 2]))
    model.graph.initializer[1].name = model.graph.node[2].input[1] = "onnx::Add_7"
    md.onnx.export(loaded := md.onnx.load(saved(model, path)).to_device("reference"), [(), (2,)], path)
    assert_same_state(by_name(md.onnx.load(path)), by_name(loaded), 0)
    inputs = np.int32([2, 0]), normal(2, 2).astype("float16")
    assert_all_close(in_runtime(path, *inputs), loaded(*inputs), 2e-3)


def test_the_length_of_a_vector_of_zeros_has_a_gradient(path):
    saved(model_of("(float[n, 2] x) => (y) { y = ReduceL2<axes = [1]>(x) }", 13), path)
    loaded = md.onnx.load(path).to_device("reference").train()
    assert_close(y := loaded(np.float32([[0, 0], [3, 4]])), [[0], [5]])
    assert_close(loaded.backward(np.ones(y.shape, "float32"))[0], [[0, 0], [0.6, 0.8]])


def test_inputs_are_checked_against_what_the_file_declares(ours, path):
    loaded, x = md.onnx.load(path), normal(1, 2, 6, 6)
    for inputs, message in (
        ([x[..., 1:]], r"'input' has shape \(any, 2, 6, 6\), but got \(1, 2, 6, 5\)"),
        ([x.astype("uint8")], "is float32, but got uint8"),
        ([x, x], r"inputs are \['input'\], but it was given 2"),
    ):
        with pytest.raises(md.MinidlError, match=message):
            loaded(*inputs)


def test_integer_inputs_are_widened_but_never_narrowed(path):
    loaded = md.onnx.load(saved(model_of("(int32[n] x) => (int32[n] y) { y = Add(x, x) }"), path))
    assert loaded(np.uint8([200, 7])).numpy().tolist() == [400, 14]
    for wider in ("int64", "uint32", "bfloat16"):
        with pytest.raises(md.MinidlError, match=f"is int32, but got {wider}"):
            loaded(np.array([2**31, 7]).astype(wider))


def test_only_what_looks_learnt_is_a_parameter(path):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        a = Sub(x, mean) b = Mul(a, scale) c = Add(b, mask) twin = Identity(w)
        d = BatchNormalization(c, w, twin, mean, w) y = Dropout(d, factor) }"""
    constants = {"mean": normal(2), "factor": np.float32(0.5), "mask": np.float32([0, -1e9]), "w": np.float32([1, 1])}
    loaded = md.onnx.load(saved(model_of(text, scale=np.float32([2]), **constants), path)).to_device("reference")
    assert sorted(dict(loaded.named_parameters())) == ["twin", "w"]
    assert loaded(x := normal(50, 2)).numpy().all()
    assert 0.3 < np.mean(loaded.train()(x).numpy()[:, 0] == 0) < 0.7
    assert_same_state(
        {name: loaded.state_dict()[name] for name in ("mean", "w")}, {k: constants[k] for k in ("mean", "w")}
    )


def test_shape_arithmetic_launches_nothing(path):
    text = """(float[n, m, 4] x) => (float[n, k] y) {
        s = Shape(x) n = Gather(s, zero) m = Gather(s, one) wide = Mul(m, four) to = Concat<axis = 0>(n, wide)
        flat = Reshape(x, to) y = Relu(flat) }"""
    constants = {"zero": np.array([0]), "one": np.array([1]), "four": np.array([4])}
    run = md.compile(md.onnx.load(saved(model_of(text, **constants), path)))
    for x in (normal(2, 3, 4), normal(5, 1, 4)):
        assert_close(run(x), np.maximum(x, 0).reshape(len(x), -1))
        assert len(run.explain(x).launches) == 1


def test_a_shape_that_depends_on_values_runs_but_does_not_compile(path):
    loaded = md.onnx.load(saved(model_of("(float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }"), path))
    assert loaded(normal(6), np.array([3, -1])).shape == (3, 2)
    with pytest.raises(md.MinidlError, match="needs the values of its input 'shape'"):
        md.compile(loaded)(normal(6), np.array([3, -1]))


@pytest.mark.parametrize(
    "body, free",
    [
        ("y = Reshape(x, flat)", True),
        ('y = Resize(x, "", "", larger)', True),
        ("a = ReduceMax<keepdims = 1>(x) y = Sub(x, a)", False),
        ("a = Transpose<perm = [1, 0, 2, 3]>(x) y = Reshape(a, flat)", False),
        ("a = Flatten<axis = 2>(x) b = ArgMax<axis = 1>(x) y = Gather(a, b)", False),
        ("y = Softmax<axis = 0>(x)", False),
        ("a = Concat<axis = 0>(x, x) y = Reshape(a, pairs)", False),
        ("a = Transpose<perm = [1, 0, 2, 3]>(x) y = Reshape(a, rows)", False),
        ("a = Reshape(x, planes) y = Transpose<perm = [1, 0, 2]>(a)", False),
        (
            "a = Transpose<perm = [1, 0, 2, 3]>(x) b = Flatten<axis = 2>(a) c = Reshape(b, planes)"
            " y = Transpose<perm = [1, 0, 2]>(c)",
            True,
        ),
    ],
)
def test_a_file_fixed_at_a_batch_of_one_gives_three_right_rows_or_refuses_them(body, free, path):
    constants = {"flat": np.array([1, -1]), "larger": np.array([1, 2, 5, 4])}
    constants |= {"rows": np.array([-1, 18]), "pairs": np.array([-1, 36]), "planes": np.array([2, -1, 9])}
    saved(model_of(f"(float[1, 2, 3, 3] x) => (y) {{ {body} }}", **constants), path)
    loaded, x = md.onnx.load(path).to_device("reference"), normal(3, 2, 3, 3)
    rows = [in_runtime(path, row[None])[0] for row in x]
    assert_close(loaded(x[:1]), rows[0])
    if free:
        assert_close(loaded(x), np.concatenate(rows))
    else:
        with pytest.raises(md.MinidlError, match="dynamic axes"):
            loaded(x)


def test_a_file_fixed_at_the_batch_size_that_loading_tries_takes_others_too(path):
    saved(model_of("(float[101, 2] x) => (y) { y = Relu(x) }"), path)
    assert_close(md.onnx.load(path).to_device("reference")(x := normal(3, 2)), np.maximum(x, 0))


@pytest.mark.parametrize(
    "auto_pad, expected", [("SAME_UPPER", [30, 41, 52, 3, 4]), ("SAME_LOWER", [20, 30, 41, 52, 3])]
)
def test_auto_pad_with_dilation_is_as_specified(auto_pad, expected, path):
    """A span of 4 needs 3 cells of padding, of which the odd one goes at the named end."""
    text = f'(float[1, 1, 5] x) => (y) {{ y = Conv<auto_pad = "{auto_pad}", dilations = [3]>(x, w) }}'
    loaded = md.onnx.load(saved(model_of(text, w=np.float32([[[1, 10]]])), path)).to_device("reference")
    assert_close(loaded(np.float32([[[1, 2, 3, 4, 5]]]))[0, 0], expected)


@pytest.mark.parametrize(
    "opset, body",
    [
        (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 3.0], mode = "linear">(x)'),
        (9, "a = Slice<starts = [1], ends = [9], axes = [2]>(x) y = Clip<min = 0.0>(a)"),
        (9, "a = Pad<pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 3.0>(x) y = LogSoftmax<axis = 2>(a)"),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 1.5}>() y = Resize(x, s)"),
        (11, "a, b = Split<axis = 3, split = [1, 5]>(x) c = Squeeze<axes = [3]>(a) y = ReduceSum<axes = [-1]>(c)"),
        (12, 'y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_UPPER">(x)'),
        (12, "y = AveragePool<kernel_shape = [3, 3], pads = [0, 2, 1, 0], count_include_pad = 1>(x)"),
        (19, "y = AveragePool<kernel_shape = [3, 3], strides = [3, 2], dilations = [2, 2], ceil_mode = 1>(x)"),
        (12, 'y = Einsum<equation = "bcij,bdik,bcle->cdkj">(x, x, x)'),
        (18, "s = Constant<value = float[2] {2, 3}>() y = GroupNormalization<num_groups = 2>(x, s, s)"),
    ],
)
def test_older_opsets_and_rarer_options_agree_with_onnx_runtime(opset, body, path):
    saved(model_of(f"(float[2, 4, 7, 6] x) => (y) {{ {body} }}", opset), path)
    x = normal(2, 4, 7, 6)
    assert_all_close(md.onnx.load(path).to_device("reference")(x), in_runtime(path, x))


@pytest.mark.parametrize("kind, gates, rest", [("GRU", 3, ""), ("LSTM", 4, ", h, p")])
def test_the_cells_that_minidl_lacks_keep_to_lengths_in_both_directions(kind, gates, rest, path):
    text = f"""(float[5, 3, 4] x, int32[3] lengths) => (y, last) {{
        y, last = {kind}<hidden_size = 2, direction = "bidirectional">(x, w, r, b, lengths, h{rest}) }}"""
    shapes = {"w": (2 * gates, 4), "r": (2 * gates, 2), "b": (4 * gates,), "h": (3, 2), "p": (6,)}
    saved(model_of(text, **{name: normal(2, *shape) for name, shape in shapes.items()}), path)
    inputs = normal(5, 3, 4), np.int32([5, 1, 3])
    assert_all_close(md.onnx.load(path).to_device("reference")(*inputs), in_runtime(path, *inputs))


def from_pytorch(twin, x, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch = pytest.importorskip("torch")
        torch.onnx.export(twin.eval(), (torch.from_numpy(x),), path, verbose=False, **options)
    return md.onnx.load(path)


@pytest.mark.parametrize(
    "name, dynamo", [pytest.param("resnet18", True, marks=pytest.mark.exhaustive), ("mobilenet_v2", False)]
)
@pytest.mark.thorough
def test_a_network_from_pytorch_agrees_and_fuses_as_ours(name, dynamo, path, monkeypatch):
    torch, torch_models = pytest.importorskip("torch"), pytest.importorskip("benchmarks.torch_models")
    ours, twin, x = getattr(md.models, name)(10).eval(), torch_models.MODELS[name](3, 10), normal(3, 3, 32, 32)
    ours.setup(x.shape[1:])
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in as_if_trained(ours).state_dict().items()})
    loaded = from_pytorch(twin, x[:1], path, dynamo=dynamo)
    monkeypatch.setattr(md.device("cpu"), "prepare", lambda choices: None)  # the kernels are listed, and never run
    theirs, own = ([(each.op, each.algorithm) for each in md.compile(m).explain(x).launches] for m in (loaded, ours))
    assert theirs == own
    assert_close(md.compile(loaded.to_device("reference"))(x), twin(torch.from_numpy(x)).detach().numpy(), 1e-4)


def test_a_recurrent_and_attentive_model_from_pytorch_agrees_forward_and_backward(path):
    torch = pytest.importorskip("torch")
    nn, tokens = torch.nn, np.random.default_rng(0).integers(9, size=(3, 7))
    torch.manual_seed(0)

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = nn.Embedding(9, 6), nn.LSTM(6, 4, batch_first=True, bidirectional=True)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
            self.gru = nn.GRU(8, 3, batch_first=True)

        def forward(self, tokens):
            return self.gru(self.encoder(self.lstm(self.table(tokens))[0], src_key_padding_mask=tokens == 0))[0][:, -1]

    options = {"dynamo": False, "opset_version": 14, "input_names": ["x"], "dynamic_axes": {"x": [0]}}
    loaded = from_pytorch(twin := Reader(), tokens[:2], path, **options).to_device("reference").train()
    (expected := twin(torch.from_numpy(tokens))).sum().backward()
    assert_close(y := loaded(tokens), expected.detach().numpy())
    _, gradients = loaded.backward(np.ones(y.shape, "float32"))
    assert_close(gradients[dict(loaded.named_parameters())["table.weight"]], twin.table.weight.grad.numpy())
    assert sum(each.size for each in gradients) == sum(each.numel() for each in twin.parameters())
