import errno
import json
import os
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minidl as md
from minidl import layers, models, optim
from minidl.core import random, tensor_file
from minidl.support.errors import ArgumentError, FileError, ShapeError, StateError, TraceError
from tests.training import resumable
from tests.training.resumable import STEPS, Run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def dense(width=3, device="cpu"):
    layer = layers.Dense(width).to_device(device)
    layer.setup((2,))
    return layer


def bits(state):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in state.items()}


def snapshot(items):
    return {name: bits(item.state_dict()) for name, item in items.items()}, astuple(random.state)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_layer_comes_back_bit_for_bit(path, device, dtype):
    saved, loaded = (models.small_cnn().to_device(device).as_type(dtype) for _ in range(2))
    saved.setup((3, 8, 12))
    md.save(saved, str(path))
    md.load(loaded, str(path))
    assert bits(loaded.state_dict()) == bits(saved.state_dict())
    assert {variable.dtype.name for variable in loaded.parameters()} == {dtype}


def test_a_layers_file_is_plain_safetensors_in_both_directions(path):
    md.save(layer := dense(), path)
    assert bits(load_file(path)) == bits(layer.state_dict())
    foreign = dense().state_dict()
    save_file(foreign, path, {"format": "pt"})
    md.load(layer, path)
    assert bits(layer.state_dict()) == bits(foreign)


def test_files_of_version_1_still_load():
    weight = np.arange(6, dtype=np.float32).reshape(3, 2)
    md.load(layer := layers.Dense(3), FIXTURES / "layer-v1.safetensors")
    np.testing.assert_array_equal(layer.weight.numpy(), weight)
    layer = dense()
    sgd = optim.SGD(layer.parameters(), lr=1.0, momentum=0.5)
    md.load({"model": layer, "sgd": sgd}, FIXTURES / "checkpoint-v1.safetensors")
    np.testing.assert_array_equal(layer.weight.numpy(), weight - 0.25)
    np.testing.assert_array_equal(sgd.state_dict()["velocity.0"], np.ones((3, 2)))
    assert (sgd.lr, random.state.seed) == (0.25, 7)


class WithSpare(layers.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.spare = layers.Dense(3), layers.Dense(1)

    def forward(self, x):
        return self.body(x)


def test_stored_weights_that_name_an_unused_layer_still_load():
    md.load(model := WithSpare().to_device("reference"), FIXTURES / "unused-layer-v1.safetensors")
    assert model(np.ones((1, 2), np.float32)).numpy().tolist() == [[2, 6, 10]]


def test_a_checkpoint_of_version_2_still_loads():
    """It is one Adam step in fp16, of a weight, a frozen bias and a gain outside the model, saved in that order."""
    model, gain = WithSpare().to_device("reference"), md.Variable([0.0], device="reference")
    model.setup((2,))
    adam = optim.Adam([{"params": [gain], "lr": 1.0}, {"params": [model.body.bias, model.body.weight]}], lr=1.0)
    values = md.load({"model": model, "adam": adam, "gain": gain}, FIXTURES / "checkpoint-v2.safetensors")
    plain = {"epoch": 3, "history": [(1, 0.5), {2: np.arange(3), "best": None}], "loss": np.float32(0.25), "name": "é"}
    assert repr({name: values[name] for name in plain}) == repr(plain)
    np.testing.assert_allclose(model.body.weight.numpy(), np.arange(6).reshape(3, 2) - 0.25, atol=1e-6)
    state = adam.state_dict()
    assert [state[name].item() for name in ("steps", "count.0", "count.1", "count.2")] == [1, 1, 0, 1]
    np.testing.assert_allclose([*state["mean.0"], *state["mean.2"][0]], np.array([18, 2, 2]) / 640, rtol=1e-6)
    assert (gain.item(), state["lr.0"], state["lr.1"], random.state.seed) == (1.5, 0.5, 0.25, 7)
    assert model.body.weight._loss_scale.good_steps.item() == 1


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ('{"version": 3}', "format version 3, but this minidl reads up to 2. Upgrade"),
        ('{"version": "1"}', "damaged"),
        ("{", "damaged"),
        ('{"version": 1, "items": 3}', "damaged"),
    ],
)
def test_a_newer_or_damaged_header_is_refused(path, header, message):
    save_file(dense().state_dict(), path, {"minidl": header})
    with pytest.raises(FileError, match=message):
        md.load(dense(), path)


def test_a_missing_file_a_folder_and_a_file_cut_anywhere_are_refused_by_name(path):
    layer = dense()
    for absent in (path, path.parent):
        with pytest.raises(FileError, match=absent.name):
            md.load(layer, absent)
    md.save(layer, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(FileError, match=f"{path.name} is damaged"):
            md.load(layer, path)


@pytest.mark.parametrize(("dtype", "rank", "message"), [("F8_E4M3", 1, "weight as F8_E4M3"), ("U8", 70, "damaged")])
def test_an_array_that_minidl_cannot_hold_is_refused(path, dtype, rank, message):
    header = json.dumps({"weight": {"dtype": dtype, "shape": [1] * rank, "data_offsets": [0, 1]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(FileError, match=message):
        md.load(dense(), path)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_save_that_dies_halfway_leaves_the_previous_file(path):
    md.save(previous := dense(), path)
    program = (
        "import resource, signal, sys, minidl as md\n"
        "(layer := md.layers.Dense(1000)).setup((1000,))\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))\n"
        "md.save(layer, sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode < 0
    assert 2_000_000 in [file.stat().st_size for file in path.parent.iterdir()]
    md.load(layer := dense(), path)
    assert bits(layer.state_dict()) == bits(previous.state_dict())


def test_a_full_disk_is_an_error_that_leaves_only_the_previous_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    md.save(dense(), path)
    previous = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FileError, match="No space left"):
        md.save(dense(), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [previous]


def test_a_save_onto_a_folder_or_into_a_missing_one_is_refused(tmp_path):
    for target in (tmp_path, tmp_path / "missing" / "a"):
        with pytest.raises(FileError, match="cannot save to"):
            md.save(dense(), target)


@pytest.mark.parametrize("name", ["model/4.bias", "adam/square.0", "/random"])
def test_a_load_with_a_missing_name_changes_nothing_in_any_item(path, device, name):
    md.save(Run(device, seed=1).train_until(1).items, path)
    arrays = load_file(path)
    del arrays[name]
    save_file(arrays, path, {"minidl": json.dumps(tensor_file.read(path).header)})
    run = Run(device, seed=2)
    before = snapshot(run.items)
    with pytest.raises(StateError, match=f"{path.name}.*Missing: {name.partition('/')[2]}"):
        md.load(run.items, path)
    assert snapshot(run.items) == before


def test_a_failed_load_leaves_an_unbuilt_layer_unbuilt(path):
    md.save({"a": dense(), "b": dense()}, path)
    unbuilt = layers.Dense(3)
    with pytest.raises(ShapeError, match="item 'b'"):
        md.load({"a": unbuilt, "b": dense(4)}, path)
    assert unbuilt.setup((7,)) == (3,)


def test_naming_only_some_items_leaves_the_random_state_alone(path):
    saved = Run("cpu", seed=1)
    md.save(saved.items, path)
    run = Run("cpu", seed=2)
    md.load({"model": run.model}, path)
    assert bits(run.model.state_dict()) == bits(saved.model.state_dict())
    assert random.state.seed == 2


def test_the_wrong_kind_of_file_or_name_says_what_the_file_holds(path):
    md.save({"model": dense()}, path)
    with pytest.raises(FileError, match=r"is a checkpoint of \['model'\]"):
        md.load(dense(), path)
    with pytest.raises(StateError, match=r"holds \['model'\], but not \['net'\]"):
        md.load({"net": dense()}, path)
    md.save(dense(), path)
    with pytest.raises(FileError, match=r"Use md.load\(layer, path\)"):
        md.load({"model": dense()}, path)


@pytest.mark.parametrize("function", [md.save, md.load])
def test_wrong_arguments_are_refused(path, function):
    layer = dense()
    for what in ({}, [layer], {"a/b": layer}, {"": layer}, {0: layer}):
        with pytest.raises(ArgumentError):
            function(what, path)
    with pytest.raises(ArgumentError, match="and then a path"):
        function(path, layer)
    with pytest.raises(ArgumentError, match="a file's path"):
        function(layer, None)
    with pytest.raises(TraceError, match="outside the compiled function"):
        md.compile(lambda: function(layer, path))()


def test_three_steps_a_new_process_and_three_more_give_the_bits_of_six(tmp_path, path, device, mode):
    md.save(Run(device, 1, mode).train_until(STEPS).items, unbroken := tmp_path / "unbroken")
    md.save(Run(device, 1, mode).train_until(STEPS // 2).items, path)
    assert path.read_bytes() != unbroken.read_bytes()
    how = "compiled" if mode is md.compile else "eager"
    subprocess.run([sys.executable, "-P", resumable.__file__, path, device.name, how], check=True)
    assert path.read_bytes() == unbroken.read_bytes()


def test_a_compiled_function_uses_weights_loaded_after_a_larger_model_has_run(path, device):
    x = np.random.default_rng(0).normal(size=(4, 1, 8, 8)).astype(np.float32)
    model, other, larger = (models.small_cnn(classes).to_device(device).eval() for classes in (3, 3, 500))
    expected = other(x).numpy()
    md.save({"model": other}, path)
    compiled = md.compile(model)
    assert not np.allclose(compiled(x).numpy(), expected, atol=1e-3)
    md.compile(larger)(np.tile(x, (4, 1, 2, 2)))
    md.load({"model": model}, path)
    np.testing.assert_allclose(compiled(x).numpy(), expected, atol=1e-5)


def fp16_backward(layer, factor):
    with md.settings(precision="fp16"), md.Tape() as tape:
        loss = layer(np.ones((4, 2), np.float32)).sum() * factor
    tape.gradients(loss)
    return layer.weight._loss_scale.scale.item(), layer.bias._loss_scale.good_steps.item()


def test_a_checkpoint_restores_each_models_loss_scale_on_the_device_that_loads_it(path, other_device):
    source, target = ({name: dense(device=device) for name in "abc"} for device in ("cpu", other_device))
    for name, factor in [("a", 1e6), ("a", 1e6), ("b", 1e6), ("b", 1e-6)]:
        fp16_backward(source[name], factor)
    fp16_backward(target["c"], 1e6)
    md.save(source, path)
    md.load(target, path)
    assert [fp16_backward(layer, 1e-6) for layer in target.values()] == [(2**14, 1), (2**15, 2), (2**16, 1)]


def test_the_loss_scale_of_version_1_goes_to_each_model(path):
    content = tensor_file.read(FIXTURES / "checkpoint-v1.safetensors")
    tensor_file.write(path, content._replace(arrays={**content.arrays, "/loss_scale": np.float32(8)}))
    md.load({"model": (layer := dense())}, path)
    assert fp16_backward(layer, 1e-6)[0] == 8


def twins():
    model = layers.Sequential(*(layers.Dense(2, bias=False) for _ in range(3)))
    model.setup((2,))
    return model


ARRANGEMENTS = {
    "reversed": lambda a, b, c: [{"params": [c], "lr": 0.5}, {"params": [b, a]}],
    "a set": lambda a, b, c: [{"params": {a, b}}, {"params": [c], "lr": 0.5}],
    "other groups": lambda a, b, c: [{"params": [b]}, {"params": [c]}, {"params": [a]}],
}


@pytest.mark.parametrize("apart", [False, True], ids=["in one load", "in two loads"])
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_an_optimisers_state_goes_to_its_parameters_by_name(path, arrange, apart):
    def step(model, sgd):
        sgd.step({w: np.full((2, 2), n + 1, np.float32) for n, w in enumerate(model.parameters())})
        return model

    a, b, c = (model := twins()).parameters()
    sgd = optim.SGD([{"params": [a, b]}, {"params": [c], "lr": 4}], lr=1, momentum=0.5)
    md.save({"model": step(model, sgd), "sgd": sgd}, path)
    other = twins()
    items = {"sgd": optim.SGD(arrange(*other.parameters()), lr=9, momentum=0.5), "model": other}
    for names in [["model"], ["sgd"]] if apart else [items]:
        md.load({name: items[name] for name in names}, path)
    assert bits(step(other, items["sgd"]).state_dict()) == bits(step(model, sgd).state_dict())


def test_an_optimiser_of_other_parameters_or_mixed_rates_is_refused(path):
    a, b, c = (model := twins()).parameters()
    md.save({"model": model, "sgd": optim.SGD([{"params": [a]}, {"params": [b], "lr": 2}], 1, 0.5)}, path)
    for parameters, message in [([a, c], "has model/2.weight"), ([a], "1 parameters"), ([a, b], "different rates")]:
        with pytest.raises(StateError, match=message):
            md.load({"model": model, "sgd": optim.SGD(parameters, 1, 0.5)}, path)


@pytest.mark.parametrize("kept", ["0.weight", "2.weight"])
def test_a_tied_weight_that_is_stored_once_loads(path, kept):
    model = twins()
    model[2].weight = model[0].weight
    save_file({kept: np.eye(2, dtype=np.float32), "1.weight": np.zeros((2, 2), np.float32)}, path)
    md.load(model, path)
    assert model[2].weight is model[0].weight
    np.testing.assert_array_equal(model[0].weight.numpy(), np.eye(2))


def test_pytorchs_count_of_batches_is_passed_over_beside_a_batch_norm_only():
    state = {f"0.{name}": [2.0] for name in ("weight", "bias", "running_mean", "running_var")}
    model = layers.Sequential(layers.BatchNorm())
    with pytest.raises(StateError, match=r"Surplus: 1\.num_batches_tracked\."):
        model.load_state_dict(state | {f"{n}.num_batches_tracked": np.array(7) for n in (0, 1)})
    model.load_state_dict(state | {"0.num_batches_tracked": np.array(7)})
    assert model[0].running_var.item() == 2
