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
from minidl import layers, models, ops, optim
from minidl.core import random
from minidl.core.errors import ArgumentError, FileError, ShapeError, StateError, TraceError
from minidl.core.loss_scale import loss_scale_of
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


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ('{"version": 2}', "format version 2, but this minidl reads up to 1. Upgrade"),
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
    save_file(arrays, path, {"minidl": '{"version": 1, "items": ["model", "adam"]}'})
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
    for what in ({}, [layer], layer.state_dict(), {"epoch": 3}, {"a/b": layer}, {"": layer}, {0: layer}):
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


def test_a_checkpoint_restores_the_loss_scale_on_the_device_that_loads_it(path, other_device):
    def items(device):
        layer = dense(device=device)
        return {"model": layer, "sgd": optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)}

    source, target = items("cpu"), items(other_device)
    here, there = loss_scale_of(md.device("cpu")), loss_scale_of(other_device)
    md.save(source, untouched := path.with_name("untouched"))
    try:
        with md.settings(precision="fp16"):
            for factor in (1e6, 1e-6):  # one step that overflows, and one that does not
                with md.Tape() as tape:
                    loss = ops.sum(source["model"](np.ones((4, 2), np.float32))).astype("float32") * factor
                source["sgd"].step(tape.gradients(loss))
        md.save(source, path)
        md.load(target, path)
        assert (there.scale.item(), there.good_steps.item()) == (here.scale.item(), 1)
        assert there.scale.item() == load_file(untouched)["/loss_scale"] / 2
        assert snapshot(target) == snapshot(source)
    finally:
        md.load(source, untouched)
        md.load(target, untouched)
