"""Views in plain mode: they launch nothing, and they never change."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.compiler import lowering
from minidl.core import dispatch, status, tensor_file
from tests.support.arrays import assert_close, normal
from tests.support.watching import choices_of

VIEWS = {
    "transpose": lambda x, library: x.transpose(2, 0, 3, 1),
    "slice": lambda x, library: x[1:, :, 3:190:2, 1:],
    "reversal": lambda x, library: x[::-1, :, ::-3],
    "row": lambda x, library: x[1, 2, None, 5],
    "broadcast": lambda x, library: library.broadcast_to(x[:, :1], (5, 2, 4, 197, 6)),
    "split": lambda x, library: x.transpose(0, 2, 1, 3).reshape(2, 197, 3, 2, 3),
    "join": lambda x, library: x[:, 1:].reshape(2, -1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_a_view_launches_nothing(view, device, mode):
    array = normal(2, 3, 197, 6)
    x = md.tensor(array, device)
    with choices_of(device) as choices:
        y = mode(lambda x: view(x, ops))(x)
    assert not choices
    assert_close(y, view(array, np), 0)


@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_a_view_can_be_saved_and_shared_through_dlpack(view, device, tmp_path):
    array = normal(2, 3, 197, 6)
    y = view(md.tensor(array, device), ops)
    assert_close(md.from_dlpack(y) + 0, view(array, np), 0)
    tensor_file.write(tmp_path / "view", tensor_file.TensorFile({"y": y}, {}))
    assert_close(tensor_file.read(tmp_path / "view").arrays["y"], view(array, np), 0)


@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_another_librarys_view_is_taken_in(view):
    array = view(normal(2, 3, 197, 6), np)
    x = md.from_dlpack(array)
    assert_close(x + 0, array, 0)
    if min(array.strides) > 0:
        assert np.shares_memory(np.from_dlpack(x), array)


def test_rows_at_any_position_share_their_kernels(device):
    x = md.tensor(normal(50, 8), device)
    with choices_of(device) as choices:
        total = sum(float(row.sum()) for row in x)
    assert len({choice.problem for choice in choices}) == 1
    assert total == pytest.approx(x.numpy().sum(), abs=1e-4)


def test_views_of_a_variable_keep_their_values_when_it_is_assigned(device, mode):
    array = normal(4, 4)
    w = md.Variable(array, device=device)
    with choices_of(device) as choices:
        transposed, row = w.T, w.T[1:][0]
    assert not choices
    captured, ones = w[::-1], md.tensor(np.ones(4, np.float32), device)
    uses_view = md.compile(lambda x: captured + x)
    uses_view(ones)
    mode(lambda: w.assign(w.T * 2))()
    assert_close(w, array.T * 2, 0)
    assert_close(transposed, array.T, 0)
    assert_close(row, array[:, 1], 0)
    assert_close(uses_view(ones), array[::-1] + 1, 0)


@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w[::-1], lambda w: w + w[0], lambda w: w - w.T])
def test_a_variable_can_be_assigned_a_view_of_itself(view, device, mode):
    array = normal(300, 300)
    w = md.Variable(array, device=device)

    def step():
        old = w[1:]
        w.assign(view(w))
        return old

    assert_close(mode(step)(), array[1:], 0)
    assert_close(w, view(array), 0)


def test_a_small_slice_does_not_keep_a_huge_buffer_alive(device, mode):
    x = md.tensor(np.broadcast_to(np.arange(2048, dtype=np.float32), (1024, 2048)), device)
    column, row = mode(lambda x: (x[:, 5], x[5]))(x)
    for y in (column, row):
        assert y._storage.nbytes == y.size * 4
        assert y._storage.memory is not x._storage.memory
    assert (column.numpy() == 5).all()


@pytest.mark.parametrize(
    ("mode", "module", "step"),
    [(lambda f: f, dispatch, "_plan"), (md.compile, lowering, "fold_convolutions"), (None, status, "raise_if_set")],
    ids=["plain", "compiled", "read"],
)
def test_a_filter_is_read_rightly_while_another_thread_reorders_it(monkeypatch, mode, module, step):
    array = normal(4, 3, 2, 2)
    weight, original = md.Variable(array), getattr(module, step)

    def after_another_threads_convolution(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ops.conv2d, array, weight).result()
        return original(*arguments)

    monkeypatch.setattr(module, step, after_another_threads_convolution)
    found = mode(lambda: -weight)().numpy() if mode else -weight.numpy()
    assert weight._spec.layout != "native"
    assert_close(found, -array, 0)
