"""A compiled function notices a change to whatever it read, and to nothing else."""

import argparse
import collections
import contextvars
import cProfile
import ctypes
import dataclasses
import enum
import functools
import importlib.util
import logging
import multiprocessing
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import layers, ops, optim
from minidl.compiler.function import TRACES_BEFORE_WARNING
from minidl.compiler.guards import roles
from tests.compiler import traces_of
from tests.support.arrays import assert_close, normal
from tests.support.training import batch, step_of, tiny_cnn

GAIN = 1.0
CASES = {}


def case(make):
    """Register a function that gives a function of a tensor, and a change that alters its result."""
    CASES[make.__name__] = make
    return make


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass
class Config:
    gain: float = 1.0


def layer_of(forward, **attributes):
    layer = type("Own", (layers.Layer,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def setter(thing, name, value=2.0):
    return lambda: setattr(thing, name, value)


class Encoder(layers.Layer):
    def __init__(self):
        self.gain, self.inner = 1.0, layers.Flatten()

    def encode(self, x):
        return self.inner(x) * self.gain + (1 if self.training else 0)


@case
def attribute_read_by_a_method():
    model = Encoder()
    return model.encode, setter(model, "gain")


@case
def child_called_by_a_method():
    model = Encoder()
    return model.encode, setter(model, "inner", layers.ReLU())


@case
def mode_read_by_a_method():
    model = Encoder()
    return model.encode, model.eval


@case
def nested_attribute():
    model = layer_of(lambda self, x: x * self.config.gain, config=Config())
    return model, setter(model.config, "gain")


@case
def coefficient_of_a_polynomial():
    line = np.poly1d([1.0, 2.0])
    return lambda x: x * float(line(2)), lambda: operator.setitem(line, 0, 5)


@case
def coefficients_of_a_series():
    series = np.polynomial.Chebyshev([1.0, 2.0])
    return lambda x: x * float(series(2)), setter(series, "coef", np.ones(3))


@case
def element_of_an_array():
    model = layer_of(lambda self, x: x * self.mask, mask=np.ones(2, np.float32))
    return model, lambda: model.mask.__setitem__(0, 0)


@case
def element_of_an_array_through_its_base():
    table = np.ones((3, 2), np.float32)
    row = table[1]
    return lambda x: x * row, lambda: table.fill(2)


@case
def deleted_attribute():
    model = layer_of(lambda self, x: x * getattr(self, "gain", 1), gain=3)
    return model, lambda: delattr(model, "gain")


@case
def added_attribute():
    holder = Holder()
    return lambda x: x * 2 if hasattr(holder, "double") else x * 1, setter(holder, "double")


@case
def attribute_that_was_missing_on_a_local():
    holders = [Holder()]

    def function(x):
        for holder in holders:
            try:
                return x * holder.gain
            except AttributeError:
                return x * 1

    return function, setter(holders[0], "gain")


@case
def computed_name():
    model = layer_of(lambda self, x: x * sum(getattr(self, f"gain{n}") for n in range(2)), gain0=1, gain1=1)
    return model, setter(model, "gain1")


@case
def attribute_written_into_the_dict():
    model = layer_of(lambda self, x: x * self.gain, gain=1)
    return model, lambda: vars(model).update(gain=2)


@case
def method_replaced_on_one_layer():
    model = layers.Sequential(layers.Flatten())
    return model, setter(model[0], "forward", ops.relu)


@case
def class_replaced_on_one_layer():
    model = layers.Sequential(layers.Flatten())
    return model, setter(model[0], "__class__", layers.ReLU)


@case
def global_of_a_helper():
    def helper(x):
        return x * GAIN

    return lambda x: helper(x), lambda: globals().update(GAIN=GAIN + 1)


@case
def closure_of_a_helper():
    gain = 1

    def helper(x):
        return x * gain

    def change():
        nonlocal gain
        gain = 2

    return lambda x: helper(x), change


@case
def module_attribute():
    module = types.ModuleType("settings_of_mine")
    module.gain = 1
    return lambda x: x * module.gain, setter(module, "gain")


@case
def imported_inside():
    def function(x):
        from tests.compiler.test_guards import GAIN

        return x * GAIN

    return function, lambda: globals().update(GAIN=GAIN + 1)


@case
def class_attribute():
    base = type("Base", (), {"gain": 1})
    thing = type("Derived", (base,), {})()
    return lambda x: x * thing.gain, setter(base, "gain")


@case
def class_attribute_shadowed():
    thing = type("Thing", (), {"gain": 1})()
    return lambda x: x * thing.gain, setter(thing, "gain")


@case
def read_by_a_class_method():
    thing = type("Thing", (), {"gain": 1, "scale": classmethod(lambda cls, x: x * cls.gain)})()
    return lambda x: thing.scale(x), setter(type(thing), "gain")


@case
def global_by_its_name():
    return eval("lambda x: x * globals()['gain']", scope := {"gain": 1}), lambda: scope.update(gain=2)


@case
def thread_local():
    local = threading.local()
    local.gain = 1
    return lambda x: x * local.gain, setter(local, "gain")


@case
def attribute_of_a_compiled_function():
    inner = md.compile(lambda x: x * inner.gain)
    inner.gain = 1
    return lambda x: inner(x), setter(inner, "gain")


@case
def replaced_method():
    model = layer_of(lambda self, x: x * 1)
    return model, setter(type(model), "forward", lambda self, x: x * 2)


@case
def slot():
    thing = type("Slotted", (), {"__slots__": ("gain",)})()
    thing.gain = 1
    return lambda x: x * thing.gain, setter(thing, "gain")


@case
def behind_a_property():
    thing = type("Thing", (), {"config": property(lambda self: self.hidden)})()
    thing.hidden = Config()
    return lambda x: x * thing.config.gain, setter(thing.hidden, "gain")


@case
def behind_an_operator():
    config = Config()
    thing = type("Thing", (), {"__getitem__": lambda self, n: config.gain * n})()
    return lambda x: x * thing[1], setter(config, "gain")


@case
def behind_a_decorator():
    def passing(method):
        return lambda *args, **options: method(*args, **options) * args[0].gain

    thing = type("Thing", (), {"apply": passing(lambda self, x: x), "gain": 1})()
    return lambda x: thing.apply(x), setter(thing, "gain")


@case
def behind_a_cache():
    settings = functools.cache(lambda: Config())
    config = settings()
    return lambda x: x * settings().gain, setter(config, "gain")


@case
def behind_a_partial():
    config = Config()
    return functools.partial(lambda x, config: x * config.gain, config=config), setter(config, "gain")


@case
def behind_a_weak_reference():
    config = Holder(gain=1)
    reference = weakref.ref(config)
    return lambda x: x * reference().gain, setter(config, "gain")


@case
def default_argument():
    config = Config()
    return lambda x, config=config: x * config.gain, setter(config, "gain")


@case
def either_of_two_objects():
    a, b = Config(), Config()
    return lambda x: x * (a if x.ndim else b).gain, setter(a, "gain")


@case
def item_of_a_dict():
    options = {"inner": {"gain": 1}}
    return lambda x: x * options["inner"]["gain"], lambda: options["inner"].update(gain=2)


@case
def renamed_key():
    options = {"gain": 2}
    return lambda x: x * options.get("gain", 1), lambda: options.update(other=options.pop("gain"))


@case
def appended_item():
    gains = collections.deque([1])
    return lambda x: x * sum(gains), lambda: gains.append(1)


@case
def member_of_a_set():
    flags = set()
    return lambda x: x * (2 if "double" in flags else 1), lambda: flags.add("double")


@case
def length_alone():
    samples = [1]
    return lambda x: x * len(samples), lambda: samples.append(1)


@case
def dict_with_attributes():
    options = type("Options", (dict,), {"__getattr__": dict.__getitem__})(gain=1)
    return lambda x: x * options.gain, lambda: options.update(gain=2)


@case
def mapping_written_in_python():
    options = collections.ChainMap({}, {"gain": 1})
    return lambda x: x * options["gain"], lambda: options.update(gain=2)


@case
def parsed_arguments():
    options = argparse.Namespace(gain=1)
    return lambda x: x * vars(options)["gain"], setter(options, "gain")


@case
def read_by_a_library():
    config = Config()
    return lambda x: x * dataclasses.astuple(config)[0], setter(config, "gain")


@case
def read_by_a_getter():
    config, getter = Config(), operator.attrgetter("gain")
    return lambda x: x * getter(config), setter(config, "gain")


@case
def environment_variable():
    os.environ["GAIN_IN_A_TEST"] = "1"
    return lambda x: x * int(os.environ.get("GAIN_IN_A_TEST", "2")), lambda: os.environ.pop("GAIN_IN_A_TEST")


@case
def context_variable():
    gain = contextvars.ContextVar("gain", default=1)
    return lambda x: x * gain.get(), lambda: gain.set(2)


@case
def sign_of_zero():
    holder = Holder(zero=0.0)
    return lambda x: x * float(np.copysign(1, holder.zero)), setter(holder, "zero", -0.0)


@case
def read_by_a_gradient_rule():
    config = Config()
    double = ops.with_gradient(lambda dy, y, x: dy * config.gain)(lambda x: x * 2)

    def function(x):
        with md.Tape() as tape:
            y = double(tape.watch(x)).sum()
        return tape.gradients(y, [x])[x]

    return function, setter(config, "gain")


@case
def read_by_another_compiled_function():
    config = Config()
    inner = md.compile(lambda x: x * config.gain)
    return lambda x: inner(x), setter(config, "gain")


@case
def parameters_of_a_model():
    model = layer_of(lambda self, x: x, extra=[])
    return lambda x: x * len(model.parameters()), lambda: model.extra.append(md.Variable(1.0))


@case
def number_shared_between_processes():
    gain = multiprocessing.Value(ctypes.c_double, 1.0)
    return lambda x: x * gain.value, setter(gain, "value")


@case
def record_of_an_array():
    records = np.ones(2, [("gain", "f4")])
    first = records[0]
    return lambda x: x * float(first["gain"]), lambda: records["gain"].fill(2)


@case
def pixel_of_an_image():
    canvas = Image.new("L", (2, 1), 1)
    return lambda x: x * np.asarray(canvas, np.float32), lambda: canvas.putpixel((0, 0), 9)


@case
def mask_of_an_array():
    gains = np.ma.array([1.0, 3.0], mask=False)
    return lambda x: x * float(gains.mean()), lambda: gains.mask.__setitem__(0, True)


@case
def tensor_of_pytorch():
    gain = pytest.importorskip("torch").ones(2)
    return lambda x: x * gain.numpy(), lambda: gain.mul_(2)


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_what_was_read_gives_the_plain_result(name, device):
    function, change = CASES[name]()
    compiled, x = md.compile(function), md.tensor([[-1.0, 2.0]], device)
    before = [compiled(x).numpy() for _ in range(2)]
    assert traces_of(compiled) == 1
    assert_close(before[1], function(x))
    change()
    assert_close(compiled(x), function(x))
    assert not np.array_equal(compiled(x).numpy(), before[0])
    assert traces_of(compiled) == 2


@pytest.mark.parametrize("make", [Config, lambda: Holder(gain=1.0), lambda: types.SimpleNamespace(gain=1.0)])
def test_a_field_of_an_argument_is_guarded_and_may_be_branched_on(make, device):
    config, x = make(), md.tensor([3.0], device)
    function = md.compile(lambda x, config: x * config.gain if config.gain > 1 else -x)
    assert function(x, config).item() == -3
    config.gain = 2.0
    assert function(x, config).item() == 6


def test_a_new_column_of_a_data_frame_is_noticed():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0]})
    function = md.compile(lambda x: x * float(frame.values.sum()))
    assert function(md.tensor(1.0)).item() == 1
    frame["b"] = 2.0
    assert function(md.tensor(1.0)).item() == 3


def test_a_schedule_and_an_option_of_the_optimiser_are_guarded(device, mode):
    w, rates = md.Variable(1.0, device=device), {"base": 0.1}
    sgd = optim.SGD([w], lr=lambda steps: steps * 0 + rates["base"])
    step = mode(lambda: sgd.step({w: np.float32(1)}))
    step()
    rates["base"] = 0.2
    step()
    sgd.weight_decay = 1.0
    step()
    assert w.item() == pytest.approx(0.7 - 0.2 * 1.7)


def test_what_was_not_read_causes_no_tracing():
    class Kind(enum.Enum):
        PLAIN = 1

    class Trainer:
        def __init__(self):
            self.model, self.step, self.losses, self.kind = tiny_cnn(), 0, [], Kind.PLAIN
            self.sgd, self.state = optim.SGD(self.model.parameters(), 0.1), {"scale": 0.5, "epoch": 0}
            self.data, self.rng = np.zeros(10), np.random.default_rng(0)

        @md.compile
        def train(self, x, labels):
            logging.getLogger("test").warning("tracing")
            with md.Tape() as tape:
                loss = ops.cross_entropy(self.model(x), labels) * self.state["scale"] / len(self.data)
            if self.kind is Kind.PLAIN:
                self.sgd.step(tape.gradients(loss, self.model.parameters()))
            return loss

    trainer = Trainer()
    trainer.model.epoch = 0
    for number in range(4):
        trainer.losses.append(trainer.train(*batch(number)))
        trainer.step += 1
        trainer.model.epoch += 1
        trainer.data += trainer.rng.random()
        trainer.state.update(scale=float("0.5"), epoch=number)
        trainer.model(batch()[0])
        tiny_cnn().eval()
    assert traces_of(trainer.train) == 1


def test_a_model_that_its_first_call_builds_is_traced_once(device):
    model = layers.Sequential(layers.Convolution(2, 1), layers.BatchNorm(), layers.LayerNorm()).to_device(device)
    function = md.compile(model)
    for _ in range(3):
        function(batch()[0])
    assert traces_of(function) == 1


def test_repeated_tracing_names_what_changed():
    model = layer_of(lambda self, x: x * self.config.gain, config=Config())
    function = md.compile(lambda x: model(x))
    with pytest.warns(UserWarning, match=r"`model\.config\.gain` has changed from 6 to 7"):
        for model.config.gain in range(TRACES_BEFORE_WARNING):
            function(normal(2))


def test_every_module_of_ours_that_has_a_role_exists():
    assert [name for name in roles._ROLES if roles.is_ours(name) and not importlib.util.find_spec(name)] == []


def test_a_profiler_goes_on_after_a_trace():
    model = tiny_cnn()
    with cProfile.Profile() as profile:
        md.compile(step_of(model, optim.SGD(model.parameters(), 0.1))).explain(*batch())
        normal(1)
    assert any(getattr(entry.code, "co_name", "") == "lower" for entry in profile.getstats())
    assert sys.getprofile() is None
