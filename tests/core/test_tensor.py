"""Tensors, Variables, and their exchange with other libraries."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.ir.dtypes import DTYPES
from tests.support.arrays import assert_close, normal


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_a_tensor_keeps_the_arrays_dtype_and_values(device, dtype):
    array = np.arange(120).reshape(2, 3, 4, 5).astype(dtype)
    x = md.tensor(array, device)
    assert (x.shape, x.dtype, x.device, x.numpy().dtype) == (array.shape, dtype, device, dtype)
    assert x.numpy().tobytes() == array.tobytes()


def test_making_and_reading_a_tensor_both_copy(device):
    array = np.ones(3, np.float32)
    x = md.tensor(array, device)
    array[0] = x.numpy()[1] = 5
    assert x.numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float16", 2.5, "float16"),
        ("uint8", 2, "int32"),
        ("uint8", "uint8", "uint8"),
        ("uint8", 300, "int64"),
        ("int32", 0.5, "float32"),
        ("int64", "float16", "float16"),
        ("bfloat16", "float16", "float32"),
        ("bool", "int32", "int32"),
    ],
)
def test_types_are_promoted_by_kind_and_then_by_width(a, b, expected):
    assert (md.tensor([1], dtype=a) * (md.tensor([1], dtype=b) if isinstance(b, str) else b)).dtype == expected


def test_an_array_on_the_left_goes_to_the_tensors_device_and_type(device):
    y = np.float64([1, 2]) - md.tensor([3.0, 5.0], device)
    assert (y.device, y.dtype, y.numpy().tolist()) == (device, "float32", [-2, -3])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["row_major", "channels_last"])
def test_dlpack_shares_memory_both_ways(order):
    array = normal(2, 3, 4, 5).transpose(order)
    x = md.from_dlpack(array)
    assert np.shares_memory(np.from_dlpack(x), array)
    assert_close(np.from_dlpack(x), array, 0)
    assert_close((x * 2).reshape(2, -1), array.reshape(2, -1) * 2, 0)
    assert_close(x.reshape(2, -1), array.reshape(2, -1), 0)


def test_a_tensor_taken_through_dlpack_stays_on_its_device_and_sees_assignments(device):
    w = md.Variable(normal(2, 3, 4, 5), device=device)
    shared = md.from_dlpack(w)
    w.assign(7)
    assert shared.device is device
    assert_close(shared, np.full(w.shape, 7), 0)


def test_what_was_computed_from_a_variable_does_not_follow_its_assignments(device):
    w = md.Variable([1.0, 2.0], device=device)
    address, derived = w._storage.address, [w.reshape(2, 1), ops.stop_gradient(w), w[:], md.tensor(w, device)]
    w.assign(w * 10)
    assert w.numpy().tolist() == [10, 20]
    assert w._storage.address == address
    assert [x.numpy().ravel().tolist() for x in derived] == [[1, 2]] * 4


def test_a_variable_is_hashed_by_identity_which_a_move_keeps(other_device):
    a, b = md.Variable([1.0, 2.0]), md.Variable([1.0, 2.0])
    names = {a: "a", b: "b"}
    assert a.to_device(other_device) is a
    assert (names[a], names[b], a.device) == ("a", "b", other_device)


def test_the_default_device_is_the_first_available_and_names_stand_for_devices():
    assert md.available_devices()[-2:] == ["cpu", "reference"]
    assert md.device() is md.device(md.available_devices()[0]) is md.device(md.device())


def test_numpys_functions_take_tensors(device):
    values = np.array([[1, 2], [3, 4]], "float32")
    x = md.tensor(values, device)
    calls = [np.sum, np.mean, np.max, np.min, np.argmax, np.prod, np.var, np.exp, np.sqrt, np.arctan, np.isfinite]
    calls += [lambda x: np.sum(x, 0, dtype="float64", keepdims=True), lambda x: values.T @ x, lambda x: values**x]
    calls += [lambda x: x < values.T, lambda x: x <= values.T, lambda x: x != values.T, lambda x: np.float32(2) - x]
    for call in calls:
        np.testing.assert_allclose(np.asarray(call(x)), call(values), 1e-6)


def test_numpys_functions_keep_the_gradient_or_refuse():
    x = md.tensor([1.0, 2.0])
    with md.Tape() as tape:
        y = np.sum(np.exp(x))
        for call in (np.cbrt, np.median, lambda x: np.hstack([x, x]), np.cov):
            with pytest.raises(md.MinidlError, match=r"np\..* gradient"):
                call(x)
        assert np.allclose(x, np.ones_like(x) + np.arange(2))
    np.testing.assert_allclose(tape.gradients(y, [x])[x], np.exp([1, 2]), 1e-6)
    with pytest.raises(md.MinidlError, match="cannot write into a tensor"):
        np.exp(np.ones(2), out=x)


def test_a_list_of_tensors_is_refused_where_it_would_lose_their_gradients():
    losses = [md.tensor(1.0), md.tensor(2.0)]
    assert ops.sum(losses).item() == 3
    with md.Tape(), pytest.raises(md.MinidlError, match=r"ops\.stack"):
        ops.sum(losses)


@pytest.mark.parametrize("op", [ops.softmax, ops.log_softmax, ops.softplus, lambda x: ops.prelu(x, 0.5)])
def test_activations_take_integers_as_floats(op):
    for values in (np.uint8([3, 200]), np.int64([-1, 2])):
        assert_close(op(md.tensor(values, "reference")), op(md.tensor(values, "reference", "float32")), 0)


def test_bytes_do_not_wrap_round_with_python_numbers(device, mode):
    results = mode(lambda x: (x + 100, x - 128, 1 - x, 2 * x, x**2))(md.tensor(np.array([3, 200], "uint8"), device))
    assert [y.numpy().tolist() for y in results] == [[103, 300], [-125, 72], [-2, -199], [6, 400], [9, 40000]]


def test_a_tensor_of_one_integer_is_an_index_and_in_looks_at_all_elements():
    scores = md.tensor([[1.0, 5.0], [3.0, 2.0]], "reference")
    assert ["cat", "dog"][scores[0].argmax()] == "dog"
    assert (3 in scores, 4 in scores, None in scores) == (True, False, False)
    assert np.arange(3)[scores[:1].argmax(1)].shape == (1,)
    with pytest.raises(TypeError, match="only one integer"):
        range(scores[0, 0])


def test_a_python_integer_that_does_not_fit_its_type_is_refused():
    count = md.Variable(np.uint8(1), trainable=False)
    for make in (lambda: count.assign(300), lambda: md.tensor([1, -1], dtype="uint8")):
        with pytest.raises(md.MinidlError, match="out of bounds for uint8"):
            make()
    assert (count.item(), md.tensor(np.array(300), dtype="uint8").item()) == (1, 44)


def test_round_gives_a_python_number():
    assert (round(md.tensor(1.26), 1), round(md.tensor([2.6]))) == (1.3, 3)
