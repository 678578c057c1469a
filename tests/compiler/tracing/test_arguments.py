"""What a compiled function takes and returns."""

import collections
import copy
import dataclasses
import functools
import pickle
import types

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.support.errors import TraceError
from tests.support.arrays import assert_close, normal


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Checked:
    first: object
    second: object

    def __post_init__(self):
        assert self.first is not None


class Attributes(dict):
    __getattr__ = dict.__getitem__


CONTAINERS = {
    "dataclass": Pair,
    "frozen_dataclass_with_slots": Checked,
    "namespace": lambda a, b: types.SimpleNamespace(first=a, second=b),
    "dict_of_own_class": lambda a, b: Attributes(first=a, second=b),
    "named_tuple": collections.namedtuple("Named", "first second"),
    "ordered_dict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "default_dict": lambda a, b: collections.defaultdict(list, z=a, a=b),
    "user_dict": lambda a, b: collections.UserDict(z=a, a=b),
    "deque": lambda a, b: collections.deque([a, b]),
    "list_of_own_class": lambda a, b, kind=type("Items", (list,), {}): kind([a, b]),  # noqa: B008
}


def parts(container):
    if hasattr(container, "first"):
        return container.first, container.second
    return tuple(container.values() if hasattr(container, "values") else container)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_usual_containers_are_arguments_and_results(kind, device):
    make = CONTAINERS[kind]
    function = md.compile(lambda pair: make(parts(pair)[0] + parts(pair)[1], parts(pair)[1] * 2))
    for n in (1, 2):
        given = make(md.tensor([10.0 * n], device), np.float32([n]))
        result = function(given)
        assert type(result) is type(given)
        assert [part.item() for part in parts(result)] == [11 * n, 2 * n]
    assert function._traces == 1


def test_tensors_in_an_object_that_cannot_be_made_again_are_refused():
    with pytest.raises(TraceError, match=r"partial that holds tensors.*dataclass"):
        md.compile(lambda x: functools.partial(max, x * 2))(normal(2))


def test_each_call_returns_its_own_arrays_and_the_very_objects_that_it_had_from_outside():
    options = {"a": 1}
    function = md.compile(lambda rate: (np.zeros(1), options, rate))
    function(0.5)[0][0] = 1
    zeros, same, rate = function(0.25)
    assert (zeros[0], same is options, rate) == (0, True, 0.25)


def test_isinstance_knows_an_array_and_a_float(device, mode):
    def function(x, gain):
        x = x / 255 if isinstance(x, np.ndarray) else x
        return md.tensor(x, device) * (gain if isinstance(gain, float) else 1)

    assert_close(mode(function)(np.float32([255]), 2.0), [2])


def test_a_tensor_of_pytorch_is_an_input(device, mode):
    torch = pytest.importorskip("torch")
    model, x = layers.Dense(2).to_device(device), torch.ones(1, 3)
    if device.asynchronous and torch.cuda.is_available():
        x = x.cuda()
    function = mode(model)
    for _ in range(2):
        assert_close(function(x.mul_(2)), model(x.cpu().numpy()))


def test_one_tensor_in_two_roles_has_one_gradient(device):
    a, b, held = (md.tensor(value, device) for value in (2.0, 3.0, 5.0))

    def gradient(x, y):
        with md.Tape() as tape:
            loss = tape.watch(x) * y * held
        return tape.gradients(loss, [x])

    compiled = md.compile(gradient)
    for pair in [(a, b), (a, a), (held, b), (b, a), (b, b), (held, held), (a, held)]:
        assert compiled(*pair)[pair[0]].item() == gradient(*pair)[pair[0]].item()


def test_the_gradients_of_two_models_each_reach_their_own(device):
    weights = [md.Variable(1.0, device=device) for _ in range(2)]
    sgd = optim.SGD(weights, 1.0)
    update = md.compile(sgd.step)
    for weight, gradient in zip(weights * 2, (0.1, 0.2, 0.3, 0.4), strict=True):
        update({weight: md.tensor(gradient, device)})
    assert_close([weight.item() for weight in weights], [0.6, 0.4])


def test_a_deep_copy_of_a_compiled_layer_has_weights_of_its_own(device):
    model, x = layers.Dense(1, bias=False).to_device(device), np.float32([[2]])
    model.load_state_dict({"weight": [[3.0]]})
    function, step = md.compile(model), md.compile(lambda x: model(x))
    assert (function(x).item(), step(x).item()) == (6, 6)
    twin, twin_step = copy.deepcopy((function, step))
    model.weight.assign(5)
    assert (twin(x).item(), function(x).item(), twin_step(x).item()) == (6, 10, 10)


@md.compile
def doubled(x):
    return x * 2


def test_a_compiled_function_or_layer_is_pickled_where_the_plain_one_is():
    x = np.float32([-1, 2])
    for function in (doubled, md.compile(ops.relu), md.compile(layers.ReLU())):
        assert_close(function(x), pickle.loads(pickle.dumps(function))(x))
    dense = md.compile(layers.Dense(1))
    dense(x)
    with pytest.raises(md.MinidlError, match="state_dict"):
        pickle.dumps(dense)


def test_a_shallow_copy_has_its_own_compiled_methods():
    class Scale:
        gain = 1

        @md.compile
        def apply(self, x):
            return x * self.gain

    first, x = Scale(), md.tensor(1.0)
    first.apply(x)
    second = copy.copy(first)
    second.gain = 2
    assert (first.apply(x).item(), second.apply(x).item()) == (1, 2)


def centred_in_place(x, gain):
    y = same = x.astype(np.float32)
    y -= x.mean()
    y *= gain
    return same


ON_ARRAYS = {
    "wrapping": lambda x, gain: x + 250,
    "reflected": lambda x, gain: (3 - x[::-1]) * 2 // 3,
    "division": lambda x, gain: x.T / 255,
    "float": lambda x, gain: gain * x - 0.5,
    "constant": lambda x, gain: np.float32([1, 2]) * x + np.int16(1),
    "constant and float": lambda x, gain: np.arange(2) * gain,
    "power": lambda x, gain: x**2 + x.astype(np.int32) ** np.array([1, 4]),
    "ufunc": lambda x, gain: np.maximum(np.sqrt(x.astype(np.int32)), x.astype(np.float32)),
    "comparison": lambda x, gain: ~(x.astype(np.int64) + 2**24 > 2.0**24 + 8.5) & (x != 300),
    "sum": lambda x, gain: x.sum(0),
    "mean": lambda x, gain: np.mean(x, axis=1) + x.reshape(4).max(),
    "product": lambda x, gain: (x / 7) @ (x / 3),
    "methods": lambda x, gain: x.repeat(2, 0).take([0, 3], 0).astype(np.float32).dot(x),
    "in place": centred_in_place,
}


@pytest.mark.parametrize("function", ON_ARRAYS.values(), ids=ON_ARRAYS)
def test_arithmetic_on_a_numpy_argument_follows_numpys_rules(device, function):
    compiled = md.compile(lambda x, gain: md.tensor(function(x, gain), device))
    for x, gain in ((np.uint8([[9, 200], [0, 77]]), 0.1), (np.uint8([[1, 2], [255, 3]]), 3.0)):
        with md.settings(precision="fp16"):
            got, expected = compiled(x, gain).numpy(), function(x, gain)
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, 1e-6 if got.dtype == np.float32 else 1e-13)
    assert compiled._traces == 1


@pytest.mark.parametrize(
    "checked",
    [
        lambda n: ops.one_hot(n, 3).sum(1),
        lambda n: ops.take(n, n),
        lambda n: n**n,
        lambda n: md.scan(lambda carry, row: (carry, ops.one_hot(row, 3)), n[0], n)[1].sum(1),
        lambda n: md.cond(n[0] > 0, lambda: ops.take(n, n), lambda: n),
    ],
    ids=["one_hot", "take", "power", "scan", "cond"],
)
def test_a_check_of_a_numpy_argument_does_not_choose_the_device(other_device, checked):
    total = md.Variable(np.zeros(3, np.float32), device=other_device)

    @md.compile
    def add(numbers):
        total.assign(checked(numbers) + total)

    numbers = np.array([2, 0, 1])
    add(numbers)
    with pytest.raises(md.MinidlError, match="-7"):
        add(np.array([2, -7, 1]))
        total.numpy()
    assert_close(total, checked(numbers))


ON_SCALARS = {
    "activation": ops.gelu,
    "primitive": ops.exp,
    "tensor": md.tensor,
    "arithmetic": lambda s: 1 / s - s**2,
    "comparison": lambda s: (s > 0.1) / 3 * s,
    "ufunc": np.sqrt,
    "beside an array": lambda s: md.tensor(np.float16([3]) * s),
    "beside a tensor": lambda s: md.tensor([3], dtype="float16") * (s * 2),
    "isinstance": lambda s: (isinstance(s, float), isinstance(s * 2, np.floating)),
    "branch": lambda s: s * 2 if s > 0.5 else s * 3,
}


@pytest.mark.parametrize("function", ON_SCALARS.values(), ids=ON_SCALARS)
def test_a_scalar_argument_gives_the_types_of_the_plain_call(function):
    compiled = md.compile(function)
    for scalar in (0.3, np.float32(0.3), np.float64(0.3), np.float32(0.7)):
        got, expected = compiled(scalar), function(scalar)
        assert (type(got), np.asarray(got).dtype) == (type(expected), np.asarray(expected).dtype)
        np.testing.assert_allclose(got, expected, 1e-15 if np.asarray(got).dtype == np.float64 else 1e-6)


@pytest.mark.parametrize("empty", [{}, [], (), None, {"a": []}], ids=repr)
def test_arguments_without_any_leaf_are_passed_on(empty):
    assert md.compile(lambda given: given)(empty) == empty
    assert md.compile(lambda given=1: given)(given=empty) == empty


def test_an_empty_dict_that_is_the_only_argument_is_filled():
    w, metrics = md.Variable(2.0), {}
    md.compile(lambda metrics: metrics.update(double=w * 2))(metrics)
    assert metrics["double"].item() == 4


def test_a_scalar_from_a_numpy_argument_takes_the_type_of_the_tensor_beside_it(device, mode):
    y = mode(lambda x, t: t * x.mean() + x[0])(np.uint8([1, 2]), md.tensor([2], device, "float16"))
    assert (y.dtype, y.item()) == (np.float16, 4)


def test_an_update_through_a_view_of_a_numpy_argument_is_refused():
    def function(x):
        row = x[0]
        row += 1

    with pytest.raises(TraceError, match="caller's NumPy array"):
        md.compile(function)(normal(2, 2))


def test_a_learning_rate_can_be_read_and_changed_inside(device, mode):
    weight = md.Variable(1.0)
    sgd = optim.SGD([weight], 0.5)
    weight.to_device(device)

    @mode
    def step():
        used = sgd.lr
        sgd.step({weight: weight * sgd.param_groups[0]["lr"]})
        sgd.lr *= 0.5
        return used

    assert [step(), step(), sgd.lr, weight.item()] == [0.5, 0.25, 0.125, 0.75 * (1 - 0.25**2)]
    sgd.lr = 2
    assert step() == 2
