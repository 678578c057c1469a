"""Finding a model's weights wherever its file keeps them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import minidl as md
from tests.onnx.support import Function, model_of, saved
from tests.support.arrays import assert_close, normal

ARRAYS = {"v": normal(4), "u": normal(4, seed=1), "m": normal(4, 4), "k": normal(4, 4, 1), "row": normal(1, 4)}
ARRAYS |= {"ones": np.ones(4), "zeros": np.zeros(4), "price": np.full(4, 2e5), "mask": np.array([0, 0, -1e9, -1e9])}
ARRAYS |= {"kept": np.array([1, 1, 0, 0]), "w": normal(4, 4, seed=2)}


@pytest.fixture
def load(tmp_path):
    def load(body, initializers=("w",)):
        """The graph, with each array that is no initializer in a Constant node."""
        arrays = {name: array.astype("float32") for name, array in ARRAYS.items()}
        model = model_of(
            f"(float[n, 4] x) => (y) {{ {body} }}", axis=np.array([2]), **{n: arrays[n] for n in initializers}
        )
        for name in arrays.keys() - initializers:
            value = onnx.numpy_helper.from_array(arrays[name])
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
        return md.onnx.load(saved(model, tmp_path / "model.onnx"))

    return load


def parameters(model):
    return " ".join(sorted(dict(model.named_parameters())))


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Gemm(x, w, v)", "v w"),
        ("h = MatMul(x, w) y = Add(v, h)", "v w"),
        ("h = MatMul(x, w) y = Add(h, zeros)", "w zeros"),
        ("h = MatMul(x, w) y = Add(h, price)", "price w"),
        ("h = MatMul(x, w) a = Mul(h, u) y = Add(a, row)", "row u w"),
        ("h = MatMul(x, w) a = Cast<to = 1>(v) y = Add(h, a)", "v w"),
        ("h = MatMul(x, w) t = Transpose(m) a = MatMul(h, t) y = MatMul(a, m)", "m w"),
        ("h = MatMul(x, w) a = Unsqueeze(h, axis) y = Conv(a, k, v)", "k v w"),
        ("h = MatMul(x, w) y = LayerNormalization(h, u, v)", "u v w"),
        ("h = MatMul(x, w) y = BatchNormalization(h, u, v, zeros, ones)", "u v w"),
        ("h = MatMul(x, w) y = PRelu(h, v)", "v w"),
        ("h = MatMul(x, w) at = ArgMax<axis = 1>(h) y = Gather(m, at)", "m w"),
        ('y = Einsum<equation = "ab,bc,cd->ad">(x, w, m)', "m w"),
        ("a = Sub(x, v) b = Mul(a, u) y = MatMul(b, w)", "w"),
        ("h = MatMul(x, w) y = LayerNormalization(h, ones, zeros)", "w"),
        ("h = MatMul(x, w) y = Add(h, mask)", "w"),
        ("h = MatMul(x, w) y = Mul(h, kept)", "w"),
        ("h = MatMul(x, w) a = Sigmoid(h) b = Add(a, v) y = Mul(b, u)", "w"),
    ],
)
def test_a_constant_node_is_a_parameter_where_a_layer_has_its_weights(load, body, expected):
    assert parameters(load(body)) == expected


def test_a_file_with_no_initializers_has_all_its_weights_in_constant_nodes(load):
    body = "a = Mul(x, row) h = MatMul(a, w) b = Add(h, zeros) r = Relu(b) c = Mul(r, u) y = Add(c, v)"
    assert parameters(load(body, ())) == "u v w zeros"


def test_an_initializer_is_judged_by_its_use_wherever_that_is(load):
    body = "t = Cast<to = 1>(v) a = Sub(x, t) y = Gemm(a, w, price)"
    assert parameters(load(body, ("w", "v", "price"))) == "price w"


def test_a_bias_in_a_constant_node_is_trained(load, device, mode):
    model = load("y = Gemm(x, w, v)").to_device(device).train()
    sgd = md.optim.SGD(model.parameters(), 0.5)

    def step(x):
        with md.Tape() as tape:
            loss = model(x).sum()
        sgd.step(tape.gradients(loss))

    mode(step)(normal(2, 4))
    assert_close(model.state_dict()["v"], ARRAYS["v"] - 1)


def test_saved_weights_that_lack_a_constant_get_the_files_own(load):
    model = load("y = Gemm(x, w, v)")
    dict(model.named_parameters())["v"].assign(np.zeros(4))
    model.load_state_dict({"w": np.zeros((4, 4))})
    assert_close(model(normal(1, 4)), ARRAYS["v"][None])
    with pytest.raises(md.MinidlError, match="Missing: w"):
        model.load_state_dict({"v": np.zeros(4)})


def test_the_constants_in_a_file_of_ours_stay_constants(tmp_path):
    model = md.layers.Sequential(md.layers.Dense(4), Function(lambda x: x @ ARRAYS["m"] + ARRAYS["v"]))
    md.onnx.export(model, (3,), tmp_path / "model.onnx")
    assert parameters(md.onnx.load(tmp_path / "model.onnx")) == parameters(model)


def test_a_checkpoint_from_before_constants_were_parameters_resumes():
    """The first release saved it after one step, and gave these weights after a second."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    model = md.onnx.load(fixtures / "constant-bias.onnx").train()
    assert parameters(model) == "bias first second"
    sgd = md.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    md.load({"model": model, "sgd": sgd}, fixtures / "constant-bias-v1.safetensors")
    with md.Tape() as tape:
        loss = model(np.ones((1, 2), np.float32)).sum()
    sgd.step(tape.gradients(loss))
    assert_close(model.state_dict()["first"], [[0.6833146, 0.1321912, 0.7923245], [1.8824145, 1.6149415, -0.2730058]])
