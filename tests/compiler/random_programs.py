"""Random programs made of public ops, with views, state, branches on attributes, and changes between calls."""

import math
import random
import types

import numpy as np

import minidl as md
from minidl import layers, ops, optim

SHAPE = (2, 3, 4, 4)
STEPS = {}


def step(make):
    """Register a kind of step. From a generator and a shape it makes `(model, x, earlier) -> y`, or None if it cannot.

    Its random choices are all made beforehand, and `earlier` is another value of the shape of `x`.
    """
    STEPS[make.__name__] = make
    return make


@step
def activation(rng, shape):
    function = rng.choice([ops.tanh, ops.sigmoid, ops.relu, ops.gelu, ops.silu, ops.sin, ops.softplus, ops.abs])
    return lambda model, x, earlier: function(x)


@step
def combination(rng, shape):
    function = rng.choice([ops.add, ops.subtract, ops.multiply, lambda a, b: a / (1 + b * b)])
    return lambda model, x, earlier: function(x, earlier)


@step
def selection(rng, shape):
    return lambda model, x, earlier: ops.where(earlier > 0.123, x, earlier * 0.5)


@step
def reduction(rng, shape):
    function, axis = rng.choice([ops.sum, ops.mean, ops.max, ops.var]), rng.randrange(len(shape))
    return lambda model, x, earlier: earlier + 0.5 * function(x, axis, keepdims=True)


@step
def softmax(rng, shape):
    function, axis = rng.choice([ops.softmax, ops.log_softmax]), rng.randrange(len(shape))
    return lambda model, x, earlier: function(x, axis)


@step
def transposition(rng, shape):
    axes = rng.sample(range(len(shape)), len(shape))
    return lambda model, x, earlier: x.transpose(axes)


@step
def reshaping(rng, shape):
    sizes, left = [], math.prod(shape)
    for _ in range(rng.randrange(1, 4)):
        sizes.append(rng.choice([n for n in range(1, 7) if left % n == 0]))
        left //= sizes[-1]
    return lambda model, x, earlier: x.reshape(*sizes, left)


@step
def slicing(rng, shape):
    axis = rng.randrange(len(shape))
    index = (*[slice(None)] * axis, rng.choice([np.s_[::-1], np.s_[::2], np.s_[shape[axis] // 3 :]]))
    return lambda model, x, earlier: x[index]


@step
def broadcasting(rng, shape):
    index = (*[slice(None)] * rng.randrange(len(shape)), np.s_[-1:])
    return lambda model, x, earlier: ops.broadcast_to(x[index], x.shape)


@step
def reordering(rng, shape):
    """The same shape in another order of memory, so that later steps meet operands that lie differently."""
    axes = rng.sample(range(len(shape)), len(shape))
    return lambda model, x, earlier: ops.sin(x.reshape([shape[a] for a in axes])).transpose(np.argsort(axes).tolist())


@step
def joining(rng, shape):
    axis = rng.randrange(len(shape))
    return (lambda model, x, earlier: ops.concatenate([x, earlier], axis)) if math.prod(shape) < 200 else None


@step
def gathering(rng, shape):
    axis = rng.randrange(len(shape))
    rows = np.array([rng.randrange(shape[axis]) for _ in range(3)])
    return (lambda model, x, earlier: ops.take(x, rows, axis)) if math.prod(shape) < 200 else None


@step
def product(rng, shape):
    axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    return (lambda model, x, earlier: ops.tanh(x @ earlier.transpose(axes)) @ x / 4) if shape[-2] <= 16 else None


@step
def pooling(rng, shape):
    function = rng.choice([ops.max_pool2d, ops.average_pool2d])
    return (lambda model, x, earlier: function(x, 2, 1)) if len(shape) == 4 and min(shape[2:]) > 1 else None


@step
def layer(rng, shape):
    makers = [lambda: layers.Dense(3), lambda: layers.Dropout(0.25)]
    makers += [layers.BatchNorm] * (math.prod(shape) // shape[1] > 3)
    makers += [lambda: layers.Convolution(3, 3, padding=1), lambda: layers.Convolution(2, 1)] * (len(shape) == 4)
    make, name = rng.choice(makers), str(rng.random())
    return lambda model, x, earlier: model.child(name, make)(x)


@step
def branch(rng, shape):
    return lambda model, x, earlier: ops.tanh(x) if model.config.bent else x * model.config.gain


@step
def option(rng, shape):
    return lambda model, x, earlier: x * model.options["scale"] + model.offsets[: x.shape[-1]]


@step
def variable(rng, shape):
    def running(model, x, earlier):
        before = ops.stop_gradient(model.running)
        model.running.assign(0.5 * before + x.mean())
        return x * 0.5 + before - ops.stop_gradient(model.running)

    return running


@step
def carried(rng, shape):
    def remembering(model, x, earlier):
        y = x if model.hidden is None else x + model.hidden
        model.hidden = ops.stop_gradient(ops.tanh(y).mean())
        return y

    return remembering


class Model(layers.Layer):
    def __init__(self):
        self.config, self.options = types.SimpleNamespace(bent=False, gain=0.5), {"scale": 1.25}
        self.offsets, self.hidden, self.children, self.steps = np.zeros(1000, np.float32), None, {}, []
        self.running, self.weight = md.Variable(0.0, trainable=False), md.Variable(0.75)

    def child(self, name, make):
        if name not in self.children:
            self.children[name] = make()
        return self.children[name]

    def forward(self, x):
        values = [x * self.weight]
        for function, pick in self.steps:
            alike = [value for value in values if value.shape == values[-1].shape]
            values.append(function(self, values[-1], alike[pick % len(alike)]))
        return values[-1]


CHANGES = [
    lambda model: setattr(model.config, "bent", not model.config.bent),
    lambda model: setattr(model.config, "gain", -model.config.gain),
    lambda model: model.options.update(scale=model.options["scale"] - 0.5),
    lambda model: model.offsets.__setitem__(0, model.offsets[0] + 0.25),
    lambda model: model.train(not model.training),
    lambda model: setattr(model, "hidden", None),
    lambda model: model.weight.assign(model.weight * 0.5 + 0.5),
    lambda model: [child.freeze() for child in model.children.values()],
    lambda model: setattr(model, "steps", model.steps[:-1]),
    lambda model: None,
]


def run(seed, device, dtype, mode, length=10, calls=4):
    """Make a program and train it, with changes between the calls. Return each value that it gave, by name."""
    md.seed(seed)
    rng, model, names, shape = random.Random(seed), Model().to_device("reference"), [], SHAPE
    while len(model.steps) < length:
        name = rng.choice(list(STEPS))
        if function := STEPS[name](rng, shape):
            model.steps.append((function, rng.randrange(100)))
            names, shape = [*names, name], model(md.tensor(np.ones(SHAPE, np.float32), "reference")).shape
    model.to_device(device).as_type(dtype).hidden = None
    sgd = optim.SGD(model.parameters(), 0.01, momentum=0.5)

    @mode
    def train(x):
        with md.Tape() as tape:
            y = model(tape.watch(x))
            loss = ops.sin(y + 0.5).mean()
        trainable = {name: w for name, w in model.named_parameters() if w.trainable}
        gradients = tape.gradients(loss, [x, *trainable.values()])
        sgd.step(gradients)
        return {"y": y, "dx": gradients[x]} | {f"gradient of {name}": gradients[w] for name, w in trainable.items()}

    found = {}
    for call in range(calls):
        x = np.random.default_rng([seed, call]).standard_normal(SHAPE, np.float32)
        results = train(md.tensor(x, device, dtype)) | model.state_dict()
        found |= {f"{name}, call {call} of {names}": np.asarray(value) for name, value in results.items()}
        for change in rng.sample(CHANGES, 2):
            change(model)
    return found
