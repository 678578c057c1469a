"""Writing files: what stays of the one that is replaced, readers that hold it, and the memory that a save takes."""

import os
import stat
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import minidl as md
from minidl.core import tensor_file
from minidl.ir.dtypes import DTYPES
from minidl.support import files
from minidl.support.errors import FileError
from tests.support.systems import in_use, needs_posix


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    return path


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@needs_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400], ids=oct)
def test_a_replaced_file_keeps_its_mode_even_while_it_is_written(path, mode):
    def pieces():
        assert [mode_of(each) for each in path.parent.iterdir()] == [mode, mode]
        yield b"new"

    path.chmod(mode)
    os.utime(path, (0, 0))
    files.write_atomically(path, pieces())
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)
    assert path.stat().st_mtime > 0


@needs_posix
def test_saving_and_exporting_through_a_link_keep_a_private_file_private(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    (layer := md.layers.Dense(2)).setup((2,))
    for write in (lambda: md.save(layer, link), lambda: md.onnx.export(layer, (2,), link)):
        before = path.read_bytes()
        write()
        assert link.is_symlink() and path.read_bytes() != before and mode_of(path) == 0o600


def test_a_new_file_has_the_usual_mode(path):
    files.write_atomically(new := path.with_name("new"), b"new")
    assert mode_of(new) == mode_of(path)


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_the_owner_and_group_stay_or_else_the_group_gains_nothing(path):
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    files.write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)
    with mock.patch("os.chown", side_effect=PermissionError):
        files.write_atomically(path, b"newer")
    assert mode_of(path) == 0o600


def test_a_write_waits_for_a_reader_to_close_the_file(path):
    with path.open("rb") as reader:
        (closing := threading.Timer(0.2, reader.close)).start()
        tensor_file.save_file(path, b"new")
        closing.join()
    assert path.read_bytes() == b"new"


def test_a_file_that_stays_open_on_windows_is_an_error_that_loses_nothing(path, monkeypatch):
    monkeypatch.setattr(files, "SECONDS_FOR_READERS", 0.1)
    if os.name != "nt":
        monkeypatch.setattr(os, "replace", mock.Mock(side_effect=in_use()))
    with path.open("rb"), pytest.raises(FileError, match="is open in a program"):
        tensor_file.save_file(path, b"new")
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_writing_in_pieces_gives_the_bytes_of_the_librarys_writer(path, device, monkeypatch):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 50)
    values = np.random.default_rng(0).integers(0, 100, (5, 3, 2, 4))
    arrays = {f"é {dtype}": values[0].astype(dtype) for dtype in DTYPES}
    arrays |= {"image": values.astype("f4"), "number": np.array(3.0), "nothing": np.zeros((0, 2, 2, 2))}
    expected = safetensors.numpy.save(arrays, {"minidl": '{"version": 1}'})
    for kind in (np.asarray, lambda x: md.tensor(x, device), lambda x: md.Variable(md.tensor(x, device), False)):
        tensor_file.write(path, tensor_file.TensorFile({name: kind(x) for name, x in arrays.items()}, {}))
        assert path.read_bytes() == expected


@pytest.mark.parametrize("kind", ["Dense", "Convolution"])
def test_a_save_takes_little_memory_however_large_a_weight_is(path, device, monkeypatch, kind):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 2**17)
    layer, shape = (md.layers.Dense(1500), (1500,)) if kind == "Dense" else (md.layers.Convolution(500, 3), (500, 3, 3))
    layer.to_device(device).setup(shape)
    items = {"model": layer, "adam": md.optim.Adam(layer.parameters())}
    md.save(items, path)  # This makes the state of the optimiser, and imports what saving needs.
    tracemalloc.start()
    try:
        for what in (layer, items):
            md.save(what, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21 < layer.weight.size
    assert np.array_equal(safetensors.numpy.load_file(path)["model/weight"], layer.weight.numpy())


def test_a_layers_own_state_dict_is_what_is_saved(path):
    class Rounded(md.layers.Dense):
        def state_dict(self):
            return {name: x.round() for name, x in super().state_dict().items()}

    (layer := Rounded(3)).setup((4,))
    md.save(layer, path)
    assert np.array_equal(safetensors.numpy.load_file(path)["weight"], layer.weight.numpy().round())
