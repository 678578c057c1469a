"""The Layer contract."""

import copy

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.training import batch, step_of, tiny_cnn


class Scale(layers.Layer):
    def build(self, shape):
        self.factor = self.parameter(shape[1:], layers.init.fan_in_uniform(1))

    def forward(self, x):
        return x * self.factor


class Branches(layers.Layer):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(3), Scale()]
        self.heads = {"a": layers.Dense(2, bias=False)}

    def forward(self, x):
        return self.heads["a"](self.stack[1](self.stack[0](x)))


class Fork(layers.Layer):
    def forward(self, x, y, counts):
        return {"product": x * y, "rest": (x * counts, counts)}


def test_setup_builds_and_returns_the_sample_shape_without_computing():
    model = layers.Sequential(layers.Convolution(4, 3), layers.BatchNorm(), layers.AveragePooling(2), layers.Dropout())
    assert model.setup((2, 8, 6)) == (4, 3, 2)
    assert model[0].weight.shape == (4, 2, 3, 3)
    assert_close(model[1].running_var, np.ones(4), 0)
    assert layers.GlobalAveragePooling().setup((5, 3, 2)) == (5,)
    shapes = Fork().setup((3,), (3,), (1,), dtype=["float32", "float32", "int64"])
    assert shapes == {"product": (3,), "rest": ((3,), (1,))}


def test_backward_equals_the_tape_in_the_order_of_the_parameters(device):
    model, x, dy = tiny_cnn(device), md.tensor(batch()[0], device), normal(4, 3)
    model.forward(x)
    dx, grads = model.backward(dy)
    with md.Tape() as tape:
        y = model(x)
    expected = tape.gradients(y, [x, *model.parameters()], seed=dy)
    assert list(map(id, grads)) == list(map(id, model.parameters()))
    for got, wanted in zip([dx, *grads.values()], expected.values(), strict=True):
        assert_close(got, wanted)


def test_dy_mirrors_the_outputs_and_dx_the_inputs():
    fork, x = Fork(), md.tensor([2.0])
    fork(x, x, np.array([5]))
    (dx, dy, dcounts), grads = fork.backward({"product": [1.0], "rest": ([10.0], None)})
    assert (dx.item(), dy.item(), dcounts, grads) == (52, 2, None, {})
    fork(x, x, np.array([5]))
    with pytest.raises(md.MinidlError, match="mirror"):
        fork.backward([1.0])


def test_a_forward_replaces_the_record_and_a_backward_consumes_it():
    scale = Scale()
    scale(np.float32([[1]]))
    scale(np.float32([[7]]))
    assert scale.backward([[1.0]])[1][scale.factor].item() == 7
    with pytest.raises(md.MinidlError, match="needs a forward"):
        scale.backward([[1.0]])


def test_there_is_no_record_after_an_eval_forward_under_a_tape_or_in_a_child():
    cleared, taped, parent, x = Scale(), Scale(), layers.Sequential(Scale()), normal(1, 1)
    cleared(x)
    cleared.eval()(x)
    with md.Tape():
        taped(x)
    parent(x)
    for layer in (cleared, taped, parent[0]):
        with pytest.raises(md.MinidlError, match="needs a forward"):
            layer.backward(x)


def test_children_are_found_in_lists_and_dicts_and_statistics_are_not_parameters():
    model = layers.Sequential(Branches(), layers.BatchNorm())
    model.setup((4,))
    names = ["0.stack.0.weight", "0.stack.0.bias", "0.stack.1.factor", "0.heads.a.weight", "1.weight", "1.bias"]
    assert [name for name, _ in model.named_parameters()] == names
    assert list(model.state_dict()) == [*names, "1.running_mean", "1.running_var"]
    assert len(model.variables()) == 8


@pytest.mark.parametrize("method", ["parameters", "named_parameters", "variables", "state_dict"])
def test_an_unbuilt_child_is_named(method):
    model = tiny_cnn()
    model.append(layers.Dense(2))
    with pytest.raises(md.MinidlError, match=r"model\.6 \(Dense\)"):
        getattr(model, method)()


def test_mode_changes_return_the_layer_and_train_never_unfreezes():
    model = tiny_cnn()
    assert model.training
    assert model.eval().freeze().train().to_device("cpu").as_type("float32") is model
    model[5].unfreeze()
    model(batch()[0])
    assert list(map(id, model.backward(normal(4, 3))[1])) == list(map(id, model[5].parameters()))
    assert_close(model[1].running_mean, np.zeros(4), 0)


def test_a_layer_frozen_before_it_is_built_stays_frozen():
    dense = layers.Dense(2).freeze()
    dense.setup((3,))
    assert [p.trainable for p in dense.parameters()] == [False, False]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_arrays_go_to_the_weights_device_and_dtype(device, mode, dtype):
    dense = layers.Dense(2).to_device(device).as_type(dtype)
    y = mode(dense)(np.ones((4, 3), np.float64))
    assert (y.device, y.dtype, dense.weight.dtype) == (device, dtype, dtype)


def test_a_new_child_takes_its_parents_device(other_device):
    model, built = Branches().to_device(other_device), layers.Dense(2)
    built.setup((3,))
    model.heads["a"], model.stack[1] = built, Scale()
    model(normal(2, 4))
    assert {variable.device for variable in model.variables()} == {other_device}


@pytest.mark.parametrize("make", [Branches, lambda: layers.Sequential(layers.BatchNorm(), Scale())])
def test_loading_into_an_unbuilt_layer_works(device, mode, make):
    source, target, x = make(), make().to_device(device), normal(3, 4)
    source(x)
    target.load_state_dict(source.state_dict())
    assert_close(mode(target.eval())(x), source.eval()(x))
    assert_same_state(target, source, 0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("5.bias"), "Missing: 5.bias"),
        (lambda state: state.update(extra=[1.0]), "Surplus: extra"),
        (lambda state: state.update({"5.bias": np.zeros(9)}), r"5.bias.*\(9,\)"),
    ],
)
def test_a_refused_load_changes_nothing(spoil, message):
    model, state = tiny_cnn(), tiny_cnn(seed=1).state_dict()
    spoil(state)
    with pytest.raises(md.MinidlError, match=message):
        model.load_state_dict(state)
    assert_same_state(model, tiny_cnn(), 0)


def test_a_state_dict_and_a_deep_copy_do_not_follow_training(device):
    model = tiny_cnn(device)
    model(batch()[0])
    state, twin = model.state_dict(), copy.deepcopy(model)
    step_of(model, optim.SGD(model.parameters(), 0.1))(*batch())
    assert_same_state(twin, state, 0)
    assert twin[0].weight.device is device
    assert not np.array_equal(model[0].weight.numpy(), state["0.weight"])


def test_tied_weights_are_one_parameter_through_a_move_and_a_copy(other_device):
    model = layers.Sequential(Scale(), Scale())
    model.setup((1,))
    model[1].factor = model[0].factor.assign(3)
    twin = copy.deepcopy(model.to_device(other_device))
    assert twin[0].factor is twin[1].factor is not model[0].factor
    twin(np.float32([[2]]))
    assert [g.item() for g in twin.backward([[1.0]])[1].values()] == [12]
    assert len(model.parameters()) == 1
    with pytest.raises(md.MinidlError, match=r"0\.factor and 1\.factor are one tied Variable"):
        model.load_state_dict({name: array + n for n, (name, array) in enumerate(model.state_dict().items())})
    model.load_state_dict(twin.state_dict())
    assert model[1].factor.item() == 3


def test_a_subclass_can_call_the_forward_that_it_overrides():
    class Rectified(layers.Dense):
        def forward(self, x):
            return ops.relu(super().forward(x))

    layer = Rectified(2, bias=False)
    layer.load_state_dict({"weight": [[1.0], [-1.0]]})
    assert layer(np.float32([[3]])).numpy().tolist() == [[3, 0]]
    assert layer.backward([[1.0, 1.0]])[0].item() == 1


def test_a_layer_made_anew_in_each_forward_is_warned_of():
    class Forgetful(layers.Layer):
        def forward(self, x):
            return layers.Dense(2)(layers.ReLU()(x))

    with pytest.warns(UserWarning, match="Forgetful calls a Dense .* neither trained nor saved"):
        Forgetful().setup((3,))


def test_a_statistic_made_trainable_is_a_parameter():
    norm = layers.BatchNorm()
    norm.setup((3,))
    norm.running_mean.trainable = True
    assert [name for name, _ in norm.named_parameters()] == ["weight", "bias", "running_mean"]


def test_a_slice_keeps_the_mode():
    assert not tiny_cnn().eval()[:2].training


def test_a_layer_whose_defaults_are_lists_or_arrays_can_be_printed():
    class Stack(layers.Layer):
        def __init__(self, widths=[8], depths=[1], mean=np.zeros(3)):  # noqa: B006, B008
            self.widths, self.depths, self.mean = widths, depths, mean

    assert str(Stack([4, 2], mean=0.5)) == "Stack(widths=[4, 2], mean=0.5)"


def test_backward_follows_which_variables_the_layer_has_from_step_to_step():
    outside = md.Variable(np.ones(2, np.float32), device="reference")

    class Scale(layers.Layer):
        def forward(self, x):
            return x * outside

    def has_gradient():
        return outside in layer.backward(layer(md.tensor([1.0, 2.0], "reference")))[1]

    layer = Scale()
    layer.held = []
    assert not has_gradient()
    layer.held.append(outside)
    assert has_gradient() and has_gradient()
    del layer.held
    assert not has_gradient()
