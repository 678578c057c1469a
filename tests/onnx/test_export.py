import ast
import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import minidl as md
from minidl import layers, ops
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tests.onnx.support import Function, as_if_trained, assert_all_close, in_runtime, op_types
from tests.ops.table import ROWS
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.sampling import sample
from tests.support.tiers import exhaustive_but

EXAMPLES = Path(__file__).parents[2] / "examples"


def exported(model, path, *inputs, tolerance=1e-4):
    """Export, and compare ONNX Runtime and the file read back with the model. Gives the operators written."""
    shapes, dtypes = [x.shape[1:] for x in inputs], [x.dtype for x in inputs]
    model.to_device("reference").setup(*shapes, dtype=dtypes)
    md.onnx.export(as_if_trained(model), shapes, path, dtype=dtypes)
    onnx.checker.check_model(path, full_check=True)
    expected = model.eval()(*inputs)
    assert_all_close(in_runtime(path, *inputs), expected, tolerance)
    assert_all_close(md.onnx.load(path).to_device("reference")(*inputs), expected, tolerance)
    return op_types(path)


@pytest.mark.parametrize(
    "name", ["mobilenet_v2", "resnet18", "small_cnn", *exhaustive_but([], ["resnet18_32px", "resnet50"])]
)
@pytest.mark.thorough
def test_each_model_is_an_ordinary_graph_that_agrees(name, path):
    found = exported(getattr(md.models, name)(10), path, normal(3, 3, 32, 32), tolerance=1e-3)
    usual = {"Conv", "BatchNormalization", "Relu", "Clip", "Add", "MaxPool", "GlobalAveragePool", "Reshape", "Gemm"}
    assert {"Conv", "BatchNormalization", "Gemm"} <= set(found) <= usual
    assert found.count("Reshape") == 1


def definitions(file):
    """An example's imports, classes and functions, without running it."""
    module = ast.parse((EXAMPLES / file).read_text())
    kinds = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef
    module.body = [x for x in module.body if isinstance(x, kinds) and getattr(x, "name", "") != "main"]
    exec(compile(module, file, "exec"), names := {})
    return names


OF_EXAMPLES = {
    "char_lstm.py": ("CharLSTM(20, 16)", np.arange(15).reshape(3, 5)),
    "gan.py": ("perceptron(2)", normal(3, 8)),
    "grad_cam.py": ("classifier(3)", normal(3, 1, 16, 16)),
    "model_from_layers.py": ("network()", normal(3, 1, 28, 28)),
    "unet.py": ("UNet(widths=(4, 8, 16))", normal(3, 1, 16, 16)),
}


@pytest.mark.parametrize("file", OF_EXAMPLES)
def test_each_example_agrees(file, path):
    call, x = OF_EXAMPLES[file]
    exported(eval(call, definitions(file)), path, x)


NOT_REPEATABLE = ("dropout", "random_uniform", "random_normal", "to_device")
REPEATABLE = [row for row in ROWS if row.name not in NOT_REPEATABLE]


@pytest.mark.parametrize("row", exhaustive_but(REPEATABLE[::3], REPEATABLE))
@pytest.mark.thorough
def test_each_op_of_the_table_agrees(row, path):
    usable = row.cases().filter(lambda case: all(x.size and x.dtype not in (BFLOAT16, FLOAT64) for x in case.arrays))
    for case in sample(usable, 3, row.name):
        arrays = [x.astype(FLOAT32) if x.dtype.kind == "f" else x for x in case.arrays]

        def of_the_last_sample(*inputs, options=case.options):
            y = row.call(*(x[-1] for x in inputs), **options)
            return y.astype(FLOAT32) if y.dtype == BFLOAT16 else y

        exported(Function(of_the_last_sample), path, *(np.stack([np.zeros_like(x), x]) for x in arrays))


@pytest.mark.parametrize(
    "layer, shape, expected",
    [
        (lambda: layers.Convolution(4, 3, stride=2, padding="same", dilation=2), (3, 8, 9), "Conv"),
        (lambda: layers.TransposedConvolution(4, 3, stride=2, padding=1), (3, 4, 5), "ConvTranspose"),
        (lambda: layers.Convolution(4, (3,), stride=2, padding="same"), (3, 8), "Conv"),
        (lambda: layers.Convolution(4, (2, 3, 1), padding=1), (3, 4, 5, 3), "Conv"),
        (lambda: layers.TransposedConvolution(4, 3, stride=2, padding=1), (3, 2, 4, 3), "ConvTranspose"),
        (lambda: layers.MaxPooling(2), (3, 4, 5, 3), "MaxPool"),
        (lambda: layers.AveragePooling(3, 2, 1), (3, 9), "AveragePool"),
        (lambda: layers.Upsampling(2, mode="trilinear"), (2, 3, 4, 2), "Resize"),
        (lambda: layers.Dense(4), (3,), "Gemm"),
        (layers.BatchNorm, (3,), "BatchNormalization"),
        (layers.LayerNorm, (3, 4), "LayerNormalization"),
        (lambda: layers.LRN(3, alpha=0.5), (4, 2, 2), "LRN"),
        (layers.Softmax, (3, 4), "Softmax"),
        (lambda: Function(lambda x: ops.log_softmax(x, 1)), (3, 4), "LogSoftmax"),
        (layers.LeakyReLU, (3,), "LeakyRelu"),
        (layers.ReLU6, (3,), "Clip"),
        (layers.HardSwish, (3,), "HardSwish"),
        (lambda: layers.Upsampling(scale_factor=2), (2, 3, 4), "Resize"),
        (lambda: layers.Upsampling(size=(5, 7), mode="bilinear", align_corners=True), (2, 3, 4), "Resize"),
    ],
)
def test_a_usual_layer_is_one_operator(layer, shape, expected, path):
    found = exported(layer(), path, 4 * normal(3, *shape))
    assert [each for each in found if each not in ("Constant", "Shape", "Gather", "Unsqueeze", "Concat")] == [expected]


class WithLengths(layers.Layer):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x, lengths):
        return self.recurrent(x, lengths=lengths)


@pytest.mark.parametrize(
    "kind, options", [("LSTM", {}), ("GRU", {}), ("RNN", {"nonlinearity": "relu", "bias": False})], ids=str
)
def test_a_recurrent_layer_is_not_unrolled(kind, options, path):
    model = WithLengths(getattr(layers, kind)(5, num_layers=2, bidirectional=True, **options))
    assert exported(model, path, normal(3, 6, 4), np.array([6, 0, 2])).count(kind) == 4


def test_attention_with_a_mask_agrees(path):
    attention = layers.MultiheadAttention(2)
    model = Function(lambda x, mask: attention(x, key_padding_mask=mask, is_causal=True, need_weights=True))
    model.attention = attention
    exported(model, path, normal(3, 5, 8), np.arange(5) > np.array([[4], [1], [2]]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x @ x.T / len(x),
        lambda x: ops.concatenate([x[::-1], x[1:], np.ones((len(x), 4), "float32")]).reshape(-1, 2),
        lambda x: ops.pad(x, 1).T,
        lambda x: ops.top_k(x, 2),
        lambda x: ops.take(x, [-1, 0], 0),
        lambda x: (x[ops.arange(len(x), like=x), x.argmin(1)], x.at[:, 1::2].set(0), x.at[:, [0, 0]].multiply(3)),
        lambda x: (
            x.cumprod(1),
            ops.cummax(x, 0),
            x.prod(0),
            ops.sort(x, 0),
            x.at[x > 0].add(1),
            ops.one_hot(x.argmax(1), 4),
        ),
        lambda x: (
            ops.arccos(ops.tanh(x)),
            ops.sinh(x),
            ops.logsumexp(x, 1),
            ops.einsum("bi,bj->ij", x, x),
            ops.norm(x),
        ),
        lambda x: ops.grid_sample(x.reshape(-1, 1, 2, 2), x.reshape(-1, 1, 2, 2), "bicubic"),
        lambda x: {"same": x, "twice": (y := x + 1, y), "fixed": md.tensor([1.0, 2.0], x.device)},
    ],
)
@pytest.mark.parametrize("batch", [2, 5])
def test_a_users_own_maths_follows_the_batch(function, batch, path):
    exported(Function(function), path, normal(batch, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x),
        lambda x: x[: len(x) // 2],
        lambda x: x[:100],
        lambda x: x * (1 / len(x)),
        lambda x: x + np.arange(len(x))[:, None] ** 2,
        lambda x: x + np.arange(len(x))[::-1, None],
    ],
)
def test_what_would_be_wrong_at_another_batch_size_is_refused(function, path):
    with pytest.raises(md.MinidlError, match="cannot be exported for any batch"):
        md.onnx.export(Function(function), (4,), path)
    assert not path.exists()


def test_arrays_that_count_or_repeat_for_each_sample_follow_the_batch(path):
    def function(x):
        rows, column = np.arange(len(x)), np.float32([1, 5, 2, 9])
        flat = x.reshape(-1)
        return (
            x[rows, x.argmax(1)],
            flat * np.tile(column, len(x)),
            flat * np.repeat(column, len(x)),
            flat[rows * 4 + 1],
        )

    exported(Function(function), path, normal(3, 4))


def test_random_values_are_drawn_afresh(path):
    md.onnx.export(Function(lambda x: x + ops.random_normal(x.shape, 1, 2)), (1000,), path)
    x = np.zeros((9, 1000), "float32")
    for y in (in_runtime(path, x)[0], md.onnx.load(path).to_device("reference")(x).numpy()):
        assert_close([y.mean(), y.std()], [1, 2], 0.05)


def test_a_model_in_16_bits_keeps_its_type(path):
    model = layers.Sequential(layers.Convolution(4, 3), layers.BatchNorm(), layers.GELU(), layers.Softmax())
    exported(model.as_type("float16"), path, x := normal(3, 2, 5, 5).astype("float16"), tolerance=4e-3)
    assert in_runtime(path, x)[0].dtype == model(x).dtype


def test_exporting_is_in_eval_mode_and_full_precision_and_changes_nothing(path):
    model = layers.Sequential(layers.Dense(4), layers.BatchNorm(), layers.Dropout()).to_device("reference")
    model[0].eval()
    y = model(x := normal(5, 3))
    before = copy.deepcopy(model)
    with md.settings(precision="bf16"):
        md.onnx.export(model, (3,), path, metadata={"classes": '["a"]'})
    assert [each.training for each in (model, *model)] == [True, False, True, True]
    assert_same_state(model, before, 0)
    assert model.backward(y)[0].shape == x.shape
    assert_close(in_runtime(path, x)[0], before.eval()(x))
    written = onnx.load(path)
    assert {tensor.name for tensor in written.graph.initializer} == set(model.state_dict())
    assert json.loads(written.metadata_props[0].value) == ["a"]


def test_a_failed_export_leaves_the_earlier_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(md.MinidlError, match="No space left"):
        md.onnx.export(layers.Dense(2), (3,), path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"earlier")]


def gradient_of_pooling(x):
    with md.Tape() as tape:
        tape.watch(x)
        y = ops.max_pool2d(x, 2).sum()
    return tape.gradients(y, [x])[x]


@pytest.mark.parametrize(
    "model, shape, options, message",
    [
        (ops.relu, (3,), {}, "takes a Layer"),
        (layers.ReLU(), (3, 0), {}, "a sample's shape"),
        (layers.ReLU(), (3,), {"metadata": {"classes": ["a"]}}, "json.dumps"),
        (layers.Embedding(3, 2), (3,), {}, "dtype='int64'"),
        (Function(lambda x: x if x.sum() > 0 else -x), (3,), {}, "reads the value"),
        (Function(len), (3,), {}, "returns tensors"),
        (Function(gradient_of_pooling), (1, 4, 4), {}, "no operator for MaxPoolBackward"),
    ],
)
def test_a_mistake_is_named(model, shape, options, message, path):
    with pytest.raises(md.MinidlError, match=message):
        md.onnx.export(model, shape, path, **options)


def test_without_the_extra_the_error_says_how_to_get_it():
    program = (
        "import sys, minidl\nsys.modules['onnx'] = None\ntry: minidl.onnx\nexcept minidl.MinidlError as e: print(e)"
    )
    assert "pip install '.[onnx]'" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_numbers_spaced_over_the_batch_begin_at_the_start_in_a_batch_of_one(path):
    exported(Function(lambda x: x * ops.linspace(2, 3, len(x), like=x)[:, None]), path, normal(1, 4))


@pytest.mark.parametrize("cut", [lambda x: x[:500], lambda x: x[-500:], lambda x: x.at[:500].set(0)])
def test_a_slice_that_would_cut_only_a_larger_batch_is_refused(cut, path):
    with pytest.raises(md.MinidlError, match="cuts the batch at 500"):
        md.onnx.export(Function(cut), (4,), path)


def test_bounds_that_cut_no_batch_are_exported(path):
    exported(Function(lambda x: x[: 2**63 - 1, :500] + x[: len(x) + 1] * 2), path, normal(600, 4))
