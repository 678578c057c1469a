"""`setup`, `summary` and an export compute nothing, and leave no trace of `forward` in a model's attributes."""

import dataclasses

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close, normal


@dataclasses.dataclass
class Memory:
    hidden: object = 0
    calls: int = 0


class Stateful(layers.Layer):
    """It has a state, a table for each length, a history, and a weight that its first batch decides."""

    def __init__(self):
        self.dense, self.memory, self.tables, self.history = layers.Dense(2), Memory(), {}, []

    def build(self, shape):
        self.centre, self.is_centred, self.last = self.parameter((), layers.init.zeros), False, None

    def forward(self, x):
        if not self.is_centred:
            self.centre.assign(x.mean())
            self.is_centred = True
        if x.shape[1] not in self.tables:
            self.tables[x.shape[1]] = ops.arange(2.0, like=x) * 2
        self.memory.hidden, self.memory.calls = self.memory.hidden + x.sum(), self.memory.calls + 1
        y = self.dense(x - self.centre) + self.tables[x.shape[1]] + self.memory.hidden
        self.last = y if self.last is None else y + self.last.mean()
        self.history.append(y)
        return self.last


LOOKS = {"setup": lambda model: model.setup((3,)), "summary": lambda model: model.summary((3,))}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_model_computes_the_same_whether_or_not_it_has_been_looked_at(look):
    def run(look):
        md.seed(0)
        model, outputs = layers.Sequential(Stateful()).to_device("reference"), []
        for seed in range(2):
            look(model)
            outputs.append(model(normal(2, 3, seed=seed)))
        return ops.stack([*outputs, *model[0].history]), model[0].memory.calls

    (found, calls), (expected, _) = run(look), run(lambda model: None)
    assert_close(found, expected)
    assert calls == 2


def test_children_that_forward_makes_stay_with_the_flag_that_says_so():
    class Growing(layers.Layer):
        def __init__(self):
            self.heads, self.ready, self.outputs = [], False, []

        def forward(self, x):
            if not self.ready:
                self.heads.append(layers.Dense(x.shape[1]))
                self.ready = True
            self.outputs.append(self.heads[-1](x))
            return self.outputs[-1]

    model = Growing().to_device("reference")
    model.setup((3,))
    parameters = model.parameters()
    model(normal(1, 3))
    assert (len(parameters), model.parameters() == parameters, len(model.outputs)) == (2, True, 1)


def test_a_table_that_forward_keeps_survives_an_export(tmp_path):
    class Shifted(layers.Layer):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = ops.arange(3.0, like=x) * 2
            return x + self.table

    pytest.importorskip("onnx")
    model, x = Shifted().to_device("reference"), np.ones((1, 3), np.float32)
    md.onnx.export(model, (3,), tmp_path / "shifted.onnx")
    assert model(x).tolist() == [[1, 3, 5]]


def test_a_layer_with_a_state_and_no_weights_is_summarised_on_the_states_device(capsys):
    class Total(layers.Layer):
        total = 0

        def forward(self, x):
            self.total = self.total + x
            return self.total

    model = layers.Sequential(Total())
    total = model(md.tensor(normal(2, 3), "reference"))
    model.summary()
    assert "Total       (2, 3)" in capsys.readouterr().out
    assert model[0].total is total
