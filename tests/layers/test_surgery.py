"""A model is a thing to work on: its layers are walked, replaced, tied, left unused and compiled."""

import collections
import copy
import dataclasses

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.layers import Dense, Embedding, Layer, Sequential, init

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
TOKENS = np.array([[0, 3, 4]])


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setitem(globals(), "X", md.tensor(X, "reference"))


def gradients(model, *inputs, **options):
    with md.Tape() as tape:
        loss = (model(*inputs, **options) ** 2).sum()
    return tape.gradients(loss)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Parts:
    inner: list


class Holder(Layer):
    def __init__(self):
        self.plain, self.chain = Dense(1), Sequential(Dense(2), md.compile(Dense(3)))
        self.pair, self.table, self.parts = Pair(Dense(4), (Dense(5),)), {"a.b": Dense(6)}, Parts([Dense(7)])
        self.again = self.plain


PLACES = ["plain", "chain.0", "chain.1", "pair.0", "pair.1.0", "table.a.b", "parts.inner.0"]


def test_walking_gives_each_layer_once_under_its_first_name():
    model = Holder()
    assert [name for name, _ in model.named_layers()] == ["", "plain", "chain", *PLACES[1:]]
    assert [name for name, _ in model.chain.named_children()] == ["0", "1"]


@pytest.mark.parametrize("name", PLACES)
def test_a_layer_is_replaced_by_its_name_wherever_it_is_held(name):
    model, new = Holder().eval().to_device("reference"), Dense(9)
    before = dict(model.named_layers())
    after = dict(model.replace(name, new).named_layers())
    assert [key for key in before if after[key] is not before[key]] == [name]
    assert after[name] is new
    assert not new.training
    assert isinstance(model.pair, Pair)


def test_a_layer_is_replaced_in_all_its_places_and_may_be_wrapped():
    model = Holder()
    old = model.plain
    model.replace(old, Sequential(old, layers.ReLU()))
    assert model.plain is model.again
    assert model.plain[0] is old
    with pytest.raises(md.MinidlError, match="named_layers"):
        model.replace("plane", Dense(1))


class Gain(Layer):
    def build(self):
        self.gain = self.parameter(4, init.normal())

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize("make", [lambda: Embedding(5, 4), lambda: layers.LayerNorm(4), layers.PReLU, Gain])
def test_a_layer_whose_sizes_are_given_has_its_variables_at_once(make):
    assert make().parameters()
    assert make().state_dict()
    assert "not built" not in repr(make())
    name, variable = (layer := make()).named_parameters()[0]
    assert getattr(layer, name) is variable
    assert getattr(make(), name).shape == variable.shape


def test_a_seed_after_the_constructor_still_decides_the_weights():
    found = []
    for _ in range(2):
        layer = Gain()
        md.seed(1)
        found.append(layer(X).numpy())
    np.testing.assert_array_equal(*found)


def test_a_subclass_whose_build_reads_the_shape_waits_for_an_input():
    class Positioned(Embedding):
        def build(self, shape):
            super().build(shape)
            self.positions = self.parameter(shape[1], init.zeros)

    with pytest.raises(md.MinidlError, match="not seen an input"):
        Positioned(5, 4).parameters()


class Tied(Layer):
    def __init__(self, outputs=5):
        self.embedding, self.head = Embedding(5, 4), Dense(outputs)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def test_weights_are_tied_in_the_constructor(tmp_path):
    model, other = Tied().to_device("reference"), Tied()
    assert [name for name, _ in model.named_parameters()] == ["embedding.weight", "head.bias"]
    assert set(gradients(model, TOKENS)) == set(model.parameters())
    md.save(model, tmp_path / "m")
    md.load(other, tmp_path / "m")
    assert other.head.weight is other.embedding.weight
    np.testing.assert_array_equal(other.head.weight.numpy(), model.embedding.weight.numpy())
    with pytest.raises(md.MinidlError, match=r"shape \(6, 4\), but was given \(5, 4\)"):
        Tied(6).setup((3,), dtype="int64")


class TwoHeads(Layer):
    def __init__(self):
        self.body, self.main, self.extra = Dense(3), Dense(2), Sequential(Dense(2), Dense(1))

    def forward(self, x, extra=False):
        return (self.extra if extra else self.main)(self.body(x))


def test_an_unused_head_blocks_neither_parameters_nor_saving(tmp_path):
    model = TwoHeads()
    with pytest.raises(md.MinidlError, match="not seen an input"):
        model.parameters()
    expected = model(X).numpy()
    assert len(model.parameters()) == 4
    with pytest.raises(md.MinidlError, match="not seen an input"):
        model.extra.parameters()
    md.save(model, tmp_path / "weights")
    md.save({"model": model}, tmp_path / "checkpoint")
    fresh = [TwoHeads().to_device("reference") for _ in range(3)]
    md.load(fresh[0], tmp_path / "weights")
    md.load({"model": fresh[1]}, tmp_path / "checkpoint")
    fresh[2].load_state_dict(model.state_dict())
    for other in fresh:
        assert len(other.parameters()) == 4
        np.testing.assert_array_equal(other(X).numpy(), expected)
        assert other(X, extra=True).shape == (2, 1)
    with pytest.raises(md.MinidlError, match=r"Missing: extra\.0\.weight"):  # Nothing says that it was unused.
        TwoHeads().load_state_dict(dict(model.state_dict()))


@pytest.mark.parametrize("wrap", [lambda step: step, md.compile], ids=["plain", "compiled"])
def test_a_head_that_is_used_later_is_trained_and_resumed(wrap, tmp_path):
    def started():
        md.seed(0)
        model = TwoHeads()
        model(X)
        adam = optim.Adam(model.parameters(), 0.1)
        return {"model": model, "adam": adam}, wrap(lambda x: adam.step(gradients(model, x, extra=True)))

    (items, step), (resumed, resumed_step) = started(), started()
    step(X)
    md.save(items, tmp_path / "run")
    before = items["model"].extra.state_dict()
    md.load(resumed, tmp_path / "run")
    step(X), resumed_step(X)
    for name, value in items["model"].extra.state_dict().items():
        assert (value != before[name]).all()
        np.testing.assert_array_equal(resumed["model"].extra.state_dict()[name], value)


def test_a_later_head_that_belongs_in_no_one_group_is_an_error_with_the_repair():
    model = TwoHeads()
    model(X)
    sgd = optim.SGD([{"params": model.parameters()[:2]}, {"params": model.parameters()[2:]}], 0.1)
    grads = gradients(model, X, extra=True)
    with pytest.raises(md.MinidlError, match="add_param_group"):
        sgd.step(grads)
    sgd.add_param_group({"params": model.extra.parameters(), "lr": 1.0})
    bias = model.extra[1].bias
    sgd.step(grads)
    np.testing.assert_allclose(bias.numpy(), -grads[bias].numpy())


class Scaled(Layer):
    def __init__(self):
        self.dense, self.drop, self.scale, self.calls = Dense(3), layers.Dropout(1.0), 1.0, []

    def forward(self, x):
        return self.drop(self.dense(x)) + self.dense(x) * self.scale

    def twice(self, x):
        return self(x) * 2


def test_a_compiled_layer_is_still_that_layer(tmp_path):
    model = Scaled().to_device("reference")
    fast = md.compile(model)
    assert isinstance(fast, Scaled)
    assert md.compile(fast) is fast
    assert fast.setup((4,)) == (3,)
    assert fast.named_parameters() == model.named_parameters()
    assert repr(fast) == repr(model)
    base = fast(X).numpy()
    assert fast.eval() is fast
    fast.scale = 2.0
    assert (model.training, model.scale) == (False, 2.0)
    np.testing.assert_allclose(fast.twice(X).numpy(), 6 * base, rtol=1e-6)
    assert fast.explain(X).launches
    md.save({"model": fast}, tmp_path / "m")
    twin = copy.deepcopy(fast)
    twin.dense.weight.assign(0)
    assert (twin(X).numpy().any(), fast(X).numpy().any()) == (False, True)
    md.load({"model": twin}, tmp_path / "m")
    np.testing.assert_array_equal(twin(X).numpy(), fast(X).numpy())
    with md.record(fast) as seen:
        fast(X)
    assert len(seen) == 1
    _, grads = fast.backward(fast.train().forward(X))
    assert set(grads) == set(model.parameters())
    assert len(md.compile(Sequential(Dense(1), Dense(2)))[1:]) == 1


def test_a_function_sees_changes_to_a_compiled_layer_that_it_reads():
    model = Scaled()
    fast = md.compile(model)
    function = md.compile(lambda x: ops.abs(fast(x)).sum() * fast.scale)
    base = function(X).item()
    model.scale = 2.0
    assert function(X).item() == pytest.approx(4 * base)
    fast.eval().scale = 1.0
    assert function(X).item() == pytest.approx(2 * base)


def test_a_compiled_function_may_be_the_first_to_ask_for_a_weight():
    embedding = Embedding(5, 4).to_device("reference")
    function = md.compile(lambda x: x @ embedding.weight.T)
    np.testing.assert_allclose(function(X).numpy(), X.numpy() @ embedding.weight.numpy().T, rtol=1e-6)
    embedding.weight.assign(0)
    assert not function(X).numpy().any()


def test_a_sequential_is_changed_like_a_list():
    a, b, c, d = (layers.Identity() for _ in range(4))
    model = layers.Sequential(a)
    model.extend(iter([b, c]))
    model.insert(-1, d)
    del model[0]
    assert model.named_children() == [("0", b), ("1", d), ("2", c)]


class Noisy(Layer):
    def __init__(self):
        super().__init__()
        self.head = Dense(4)

    def build(self, input_shape):
        self.gain, self.body = self.parameter(4, init.ones), Sequential(layers.BatchNorm(eps=0), layers.Dropout(1))

    def forward(self, x):
        return self.body(x * self.gain) + 0 * self.head(x)


def test_what_build_makes_takes_the_modes_that_were_set_before(mode):
    model = Noisy().to_device("reference").eval().freeze()
    model.head.unfreeze()
    np.testing.assert_allclose(mode(model)(X).numpy(), X)
    assert [name for name, x in model.named_parameters() if x.trainable] == ["head.weight", "head.bias"]


@pytest.mark.parametrize("values", [X, md.tensor(X)])
def test_plain_values_given_as_a_weight_before_build_are_refused(values):
    embedding = Embedding(2, 4)
    embedding.weight = values
    with pytest.raises(md.MinidlError, match=r"layer.weight = md.Variable"):
        embedding(np.array([0]))
    embedding.weight = md.Variable(values, device="reference")
    assert embedding(np.array([1])).tolist() == X[1:].tolist()


def test_a_child_or_no_bias_given_before_build_stays():
    mlp, own = layers.MLP(3), Dense(3)
    mlp.up, own.bias = own, None
    mlp.setup((4,))
    assert mlp.up is own and sorted(mlp.state_dict()) == ["down.bias", "down.weight", "up.weight"]


def test_a_gradient_passes_through_a_step_of_adaptation(mode):
    model = Sequential(Dense(1, bias=False), layers.Identity()).to_device("reference")
    model.setup((1,))
    weight = model[0].weight.assign(3)

    @mode
    def meta_gradient(x):
        with md.Tape() as outer:
            with md.Tape() as inner:
                loss = (model(x) ** 2).sum()
            adapted = model.with_parameters({w: w - 0.125 * g for w, g in inner.gradients(loss).items()})
            loss = (adapted(x) ** 2).sum()
        return outer.gradients(loss)[weight].sum()

    for value in (3, 4):  # The adapted weight is 0.75 of the model's.
        weight.assign(value)
        assert meta_gradient(np.ones((1, 1))).item() == 2 * 0.75**2 * value
    assert model[0].weight is weight
    for bad in ({"0.weight": weight}, {weight: weight[0]}):
        with pytest.raises(md.MinidlError, match="Variable"):
            model.with_parameters(bad)


class Shifted(Layer):
    def build(self, input_shape):
        self.gain, self.shift = self.parameter(4, init.ones), self.parameter(4, init.constant(2))
        self.table = ops.arange(4.0)

    def forward(self, x):
        return x * self.gain + self.shift + self.table


@pytest.mark.parametrize("is_told", [True, False])
def test_a_table_that_build_makes_goes_where_the_variables_go(is_told, mode):
    model = Shifted().to_device("reference") if is_told else Shifted()
    assert mode(model)(md.tensor([[1.0] * 4], "reference")).tolist() == [[3, 4, 5, 6]]


def test_a_part_loads_into_a_layer_that_is_not_built():
    model = Shifted().to_device("reference")
    model.load_state_dict({"gain": np.full(4, 3.0), "surplus": X}, strict=False)
    assert model(np.ones((1, 4))).tolist() == [[5, 6, 7, 8]]
    with pytest.raises(md.MinidlError, match=r"bias has no value.*setup"):
        Dense(2).load_state_dict({"weight": X}, strict=False)


def test_a_copy_with_other_parameters_leaves_the_types_of_those_that_it_shares():
    model = Sequential(Dense(4), Dense(1)).to_device("reference")
    model.setup((4,))
    model[0].as_type("float16")
    weight = model[0].weight
    np.testing.assert_array_equal(model.with_parameters({weight: weight * 1})(X).numpy(), model(X).numpy())
    assert (model[0].bias.dtype, model[1].weight.dtype) == (np.float16, np.float32)
