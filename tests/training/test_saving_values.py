"""Files as dicts, values beside a model, and loading a part."""

import math

import numpy as np
import pytest

import minidl as md
from minidl import layers
from minidl.core import tensor_file


def made(*widths, built=True):
    model = layers.Sequential(*map(layers.Dense, widths)).to_device("reference")
    if built:
        model.setup((3,))
    return model


def test_a_dict_of_arrays_is_a_file_of_weights(tmp_path):
    model, other, path = made(2), made(2), tmp_path / "file"
    md.save(model.state_dict(), path)
    assert md.load(other, path) == ([], [])
    np.testing.assert_equal(dict(md.load(path)), dict(other.state_dict()))
    md.save({"a/b": md.tensor([1.0, 2.0])}, path)
    assert md.load(path)["a/b"].tolist() == [1, 2]


def test_plain_values_come_back_as_they_were(tmp_path):
    values = {"epoch": 3, "best": math.inf, "name": "é", "none": None, "big": 2**80, "empty": {}, "done": False}
    values |= {"history": [(1, 0.1), {2: np.arange(3), "array": "x"}], "loss": np.float32(0.5), "mean": np.ones((2, 1))}
    model, path = made(2), tmp_path / "file"
    md.save({"model": model, **values}, path)
    given = {"model": made(2), "epoch": 0}
    assert repr(md.load(given, path)) == repr(values)
    assert given["epoch"] == 3
    np.testing.assert_equal(dict(md.load(path)["model"]), dict(given["model"].state_dict()))
    md.save({"epoch": 1}, path)
    assert md.load(path) == {"epoch": 1}


def test_state_dicts_and_lone_variables_load_into_their_objects(tmp_path):
    model, path, gain = made(2), tmp_path / "file", md.Variable([1.0])
    md.save({"model": model.state_dict(), "gains": [md.Variable([5.0])]}, path)
    other = made(2)
    with pytest.raises(md.MinidlError, match="Nothing was loaded"):
        md.load({"model": made(4), "gains": [gain]}, path)
    assert gain.item() == 1
    md.load({"model": other, "gains": [gain]}, path)
    assert gain.item() == 5
    np.testing.assert_equal(dict(other.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("value", [object(), [layers.ReLU()], {1, 2}, np.array(["a"]), np.array([None])])
def test_what_a_file_cannot_hold_is_refused_and_leaves_the_old_file(value, tmp_path):
    md.save({"epoch": 1}, path := tmp_path / "file")
    for entries in ({"epoch": 2, "other": value}, {"other": value}):
        with pytest.raises(md.MinidlError):
            md.save(entries, path)
    assert md.load(path) == {"epoch": 1}


@pytest.mark.parametrize("value", [{"array": "gone"}, {"set": []}, {"dict": [[[], 1]]}])
def test_a_damaged_value_is_an_error(value, tmp_path):
    header = {"version": 2, "items": [], "values": {"x": value}}
    tensor_file.write(tmp_path / "file", tensor_file.TensorFile({}, header))
    with pytest.raises(md.MinidlError, match="damaged"):
        md.load(tmp_path / "file")


def test_a_part_is_loaded_with_a_report(tmp_path):
    md.save(source := made(2, 2), path := tmp_path / "file")
    assert md.load(made(2), path, strict=False) == ([], ["1.bias", "1.weight"])
    longer = made(2, 2, 5)
    kept = longer[2].weight.numpy()
    assert md.load(longer, path, strict=False).missing_keys == ["2.weight", "2.bias"]
    np.testing.assert_array_equal(longer[1].weight.numpy(), source[1].weight.numpy())
    np.testing.assert_array_equal(longer[2].weight.numpy(), kept)
    unbuilt = made(2, 2, 5, built=False)
    assert md.load(unbuilt, path, strict=False) == (["2.*"], [])
    unbuilt.setup((3,))
    assert unbuilt[2].weight.numpy().all()
    with pytest.raises(md.MinidlError, match=r"1\.weight has shape"):
        md.load(made(2, 7), path, strict=False)


class WithCount:
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": np.array(self.count)}

    def load_state_dict(self, values):
        super().load_state_dict({name: value for name, value in values.items() if name != "count"})
        self.count = int(values["count"])


@pytest.mark.parametrize("wrap", [lambda sgd: sgd, md.distributed.DataParallel], ids=["alone", "wrapped"])
def test_a_checkpoint_is_loaded_by_a_subclasses_own_method_or_not_at_all(tmp_path, wrap):
    model = type("Counting", (WithCount, layers.LayerNorm), {})(2)
    sgd = type("Counting", (WithCount, md.optim.SGD), {})(model.parameters(), 0.1)
    items = {"model": model, "sgd": wrap(sgd), "other": md.optim.SGD(made(2).parameters(), 0.1)}
    model.count, sgd.count = 3, 4
    md.save(items, tmp_path / "run")
    model.count = sgd.count = 0
    with pytest.raises(md.MinidlError):
        md.load(items | {"other": md.optim.Adam(made(2).parameters(), 0.1)}, tmp_path / "run")
    assert (model.count, sgd.count) == (0, 0)
    md.load(items, tmp_path / "run")
    assert (model.count, sgd.count) == (3, 4)
