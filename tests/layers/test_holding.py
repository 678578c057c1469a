"""A layer is found wherever its parent holds it, or holding it there is an error."""

import collections
import copy
import dataclasses
import functools
import types

import numpy as np
import pytest

import minidl as md
from minidl import layers, optim
from minidl.support.errors import StateError
from tests.support.arrays import assert_same_state, normal


@dataclasses.dataclass
class Parts:
    inner: object


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedParts:
    inner: object


class Plain:
    def __init__(self, inner):
        self.inner = inner


class Parent(layers.Layer):
    def __init__(self, hold, get):
        self.held, self.get = hold(layers.Dense(2)), get

    def forward(self, x):
        return self.get(self.held)(x)


FOUND = {
    "held.inner": [(kind, lambda held: held.inner) for kind in (Parts, SlottedParts)]
    + [(lambda layer: types.SimpleNamespace(inner=layer), lambda held: held.inner)]
    + [(lambda layer: collections.UserDict(inner=layer), lambda held: held["inner"])],
    "held.0": [(lambda layer: collections.deque([layer]), lambda held: held[0])],
    "held": [(md.compile, lambda held: held)],
    "held.0.inner": [(lambda layer: [Parts(md.compile(layer))], lambda held: held[0].inner)],
}


@pytest.mark.parametrize(("name", "hold", "get"), [(name, *way) for name, ways in FOUND.items() for way in ways])
def test_a_held_layer_is_moved_trained_and_saved(name, hold, get, device, mode, tmp_path):
    model, twin, x = Parent(hold, get).to_device(device), Parent(hold, get), np.ones((1, 3), np.float32)
    model.setup((3,))
    assert [(each, w.device) for each, w in model.named_parameters()] == [
        (f"{name}.{w}", device) for w in ("weight", "bias")
    ]
    sgd = optim.SGD(model.parameters(), 0.5)

    @mode
    def step():
        with md.Tape() as tape:
            loss = model(x).sum()
        sgd.step(tape.gradients(loss))

    step()
    assert model.state_dict()[f"{name}.bias"].tolist() == [-0.5, -0.5]
    md.save(model, tmp_path / "model.safetensors")
    md.load(twin, tmp_path / "model.safetensors")
    assert_same_state(twin, model, 0)
    np.testing.assert_allclose(twin.eval()(x), model.eval()(x), 1e-5)


HIDDEN = {
    "object": Plain,
    "set": lambda layer: {layer},
    "key": lambda layer: [{layer: 0.5}],
    "key_in_an_object": lambda layer: Plain({layer: 0.5}),
    "view": lambda layer: {"a": layer}.values(),
    "iterator": lambda layer: zip([layer], [1], strict=True),
    "generator": lambda layer: (each for each in [layer]),
    "closure": lambda layer: lambda x: layer(x),
    "method": lambda layer: layer.forward,
    "compiled_method": lambda layer: md.compile(layer.forward),
    "partial": functools.partial,
    "variable_in_an_object": lambda layer: [Plain({"w": md.Variable(1.0)})],
}


@pytest.mark.parametrize("hold", HIDDEN)
def test_a_layer_held_where_it_has_no_name_is_an_error(hold):
    model = Parent(HIDDEN[hold], None)
    for use in (model.parameters, model.state_dict):
        with pytest.raises(StateError, match=r"model\.held.* neither trained nor saved"):
            use()


def test_a_layer_held_only_by_the_class_is_an_error():
    class Shared(layers.Layer):
        dense = layers.Dense(2)

    model = Shared()
    with pytest.raises(StateError, match=r"model\.dense belongs to the class"):
        model.parameters()
    model.dense = Shared.dense
    model.dense.setup((1,))
    assert len(model.parameters()) == 2


def test_a_layer_may_point_to_its_trainer_its_optimiser_and_its_own_children():
    model = layers.Sequential(layers.Dense(2))
    model.setup((3,))
    model[0].trainer = Plain([model, layers.Dense(1)])
    model.sgd, model.first = optim.SGD(model.parameters(), 0.1), model[0].forward
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("first_use", ["setup", "call", "compiled_call"])
def test_a_float64_constant_does_not_make_the_weights_float64(first_use):
    class Centred(layers.Layer):
        def __init__(self):
            self.dense = layers.Dense(2)

        def forward(self, x):
            return self.dense(x - np.array([0.5, 0.25]))

    model = Centred()
    if first_use == "setup":
        model.setup((2,))
    else:
        (model if first_use == "call" else md.compile(model))(normal(1, 2))
    assert model.dense.weight.dtype == np.float32


@pytest.mark.parametrize("training", [False, True])
def test_forward_may_change_a_container_that_it_is_given(training, device, mode):
    class Summing(layers.Layer):
        def forward(self, x, cache):
            cache.inner = cache.inner + x
            return cache.inner

    function, cache = mode(Summing().to_device(device).train(training)), Parts(md.tensor([0.0], device))
    assert [function(np.float32([1]), cache).item() for _ in range(3)] == [1, 2, 3]


def test_train_takes_the_mode():
    model = layers.Sequential(layers.Dropout())
    assert [model.train(mode)[0].training for mode in (False, True)] == [False, True]
    with pytest.raises(md.MinidlError, match="mode"):
        model.train(normal(2))


def test_a_parameter_that_is_too_large_is_an_error_and_leaves_the_layer_unbuilt():
    model = layers.Dense(10**6)
    with pytest.raises(md.MinidlError, match=r"\(1000000, 1000000\)"):
        model.setup((10**6,))
    assert model.setup((1,)) == (10**6,)


def test_two_variables_under_one_name_are_refused():
    model = layers.Identity()
    model.gains = {1: md.Variable(1.0), "1": md.Variable(2.0)}
    with pytest.raises(StateError, match=r"two Variables have the name gains\.1"):
        model.state_dict()


def test_tensors_in_containers_move_with_their_layer(other_device):
    model, x = layers.Identity(), md.tensor([1.0], "cpu")
    model.state, model.tables = (x, [x, 3]), {"parts": SlottedParts(x)}
    model.to_device(other_device)
    assert {model.state[0].device, model.state[1][0].device, model.tables["parts"].inner.device} == {other_device}


def test_a_frozen_dataclass_can_be_a_layer(other_device):
    @dataclasses.dataclass(frozen=True)
    class Doubled(layers.Layer):
        inner: layers.Layer

        def forward(self, x):
            return self.inner(x) * 2

    assert Doubled(layers.Dense(1)).to_device(other_device).eval()(normal(1, 2)).device is other_device


def test_arrays_go_to_where_an_unbuilt_child_was_told_to_be(other_device):
    model = layers.Sequential(layers.ReLU(), layers.Dense(2), layers.Dense(1)).to_device(other_device)
    assert model[:2](normal(1, 2)).device is other_device


def test_a_layer_that_declares_slots_is_like_any_other():
    @dataclasses.dataclass(slots=True)
    class Scaled(layers.Layer):
        inner: layers.Layer
        gain: float = 2.0

        def forward(self, x):
            return self.inner(x) * self.gain

    model, x = Scaled(layers.Dense(1, bias=False)).to_device("reference"), np.ones((1, 1), np.float32)
    model.load_state_dict({"inner.weight": [[3.0]]})
    compiled = md.compile(model)
    compiled.gain = 5.0
    assert (compiled(x).item(), copy.deepcopy(model)(x).item(), len(model.parameters())) == (15, 15, 1)


def test_compiling_a_layer_defines_no_subclass_that_its_class_hears_of():
    registry = {}

    class Registered(layers.Layer):
        def __init_subclass__(cls, name):
            super().__init_subclass__()
            registry[name] = cls

    class Doubling(Registered, name="doubling"):
        def forward(self, x):
            return x * 2

    assert md.compile(Doubling())(md.tensor(1.0, "reference")).item() == 2
    assert registry == {"doubling": Doubling}


def test_a_childs_own_train_decides_its_mode(mode):
    class Backbone(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dropout, self.owner = layers.Dropout(1), None

        def train(self, mode=True):
            super().train(mode)
            self.dropout.training, self.told = False, mode
            return self

        def forward(self, x):
            return self.dropout(x)

    class Agent(layers.Identity):
        def train(self, batch, mode="fast"):
            raise AssertionError("This is a training loop.")

    model = layers.Sequential(backbone := Backbone(), agent := Agent())
    backbone.owner = model
    assert mode(lambda x: model.train()(x))(md.tensor([2.0], "reference")).item() == 2
    assert (backbone.told, backbone.training, agent.training) == (True, True, True)
    model.eval()
    assert (backbone.told, backbone.training, agent.training) == (False, False, False)


def test_a_model_that_is_only_called_keeps_its_type(mode):
    class Student(layers.Layer):
        def forward(self, x, teacher):
            return teacher(x)

    teacher = layers.Dense(1).to_device("reference")
    teacher.setup((1,))
    mode(Student().as_type("bfloat16"))(md.tensor([[1.0]], "reference", "bfloat16"), teacher)
    assert teacher.weight.dtype == np.float32
