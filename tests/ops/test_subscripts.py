"""`x[index]` and `x.at[index]`, against NumPy on random indices."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.ops import subscripts
from minidl.ops.gathering import overwritten
from tests.support.arrays import assert_close, normal

UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def random_index(random, shape):
    """Any mixture of parts. Those that NumPy refuses, such as arrays that do not broadcast, are drawn too."""
    items, axis, picked = [], 0, tuple(random.integers(0, 4, random.integers(3)))
    while axis < len(shape) and random.random() < 0.9:
        size, kind = (
            shape[axis],
            random.choice(["int", "slice", "all", "array", "array", "mask", "new", "dots", "bool"]),
        )
        if kind == "mask":
            items.append(np.asarray(random.random(shape[axis : axis + random.integers(1, 3)]) < 0.5))
        elif kind == "array":
            own = [each if random.random() < 0.7 else 1 for each in picked[random.integers(2) :]]
            items.append(np.asarray(random.integers(-size, max(size, 1), own)))
        elif kind == "slice":
            items.append(slice(*(random.choice([None, *range(-3, 4)]) for _ in range(2)), random.choice([1, 2, -1])))
        else:
            whole = int(random.integers(-size, max(size, 1)))
            items.append({"int": whole, "all": np.s_[:], "new": None, "dots": ..., "bool": random.random() < 0.8}[kind])
        if kind == "dots":
            axis = random.integers(axis, len(shape) + 1)
        axis += items[-1].ndim if kind == "mask" else kind not in ("new", "dots", "bool")
    return tuple(items)


def random_cases(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        x = random.integers(-3, 4, random.choice([0, 1, 2, 3, 3, 4, 4, 4, 4], random.integers(5))).astype("float64")
        index = random_index(random, x.shape)
        is_tensor = random.random() < 0.5
        given = tuple(md.tensor(i, "reference") if is_tensor and isinstance(i, np.ndarray) else i for i in index)
        yield random, np.asarray(x), index, given


def test_any_index_reads_and_updates_as_numpys_does(pytestconfig):
    for random, x, index, given in random_cases(pytestconfig.getoption("--examples") or 150):
        tensor = md.tensor(x, "reference")
        try:
            right = x[index]
        except (IndexError, DeprecationWarning):
            with pytest.raises(md.MinidlError):
                tensor[given]
            continue
        if 0 in x.shape and not right.size:  # NumPy checks no index that picks nothing.
            continue
        with md.Tape() as tape:
            tape.watch(tensor)
            y = tensor[given]
        np.testing.assert_array_equal(y.numpy(), right, repr(index), strict=True)
        seed, gradient = np.asarray(random.integers(-3, 4, right.shape), "float64"), np.zeros(x.size)
        places = np.arange(x.size).reshape(x.shape)[index]
        np.add.at(gradient, places, seed)
        np.testing.assert_array_equal(tape.gradients(y, [tensor], seed)[tensor].numpy().ravel(), gradient, repr(index))

        values = seed[(*(np.s_[:1] if random.random() < 0.4 else np.s_[:] for _ in seed.shape), ...)]
        how, updated = random.choice(["set", "set", *UFUNCS]), x.flatten()
        spread = np.broadcast_to(values, right.shape).ravel()
        np.put(updated, places, spread) if how == "set" else UFUNCS[how].at(updated, places.ravel(), spread)
        got = getattr(tensor.at[given], how)(values).numpy()
        np.testing.assert_array_equal(got, updated.reshape(x.shape), f"{how} at {index}", strict=True)


def test_updating_a_few_rows_apart_changes_no_result_or_gradient(pytestconfig, monkeypatch):
    for name, least in (("FEW", 2), ("LARGE_TENSOR", 0), ("LARGE_MATRIX", 0)):
        monkeypatch.setattr(subscripts, name, least)
    calls = []
    monkeypatch.setattr(subscripts, "overwritten", lambda *inputs: calls.append(1) or overwritten(*inputs))
    for random, x, index, given in random_cases(pytestconfig.getoption("--examples") or 80):
        if any(np.asarray(item).dtype == bool for item in index):
            continue
        try:
            values = md.tensor(np.asarray(random.integers(-3, 4, x[index].shape), "float64"), "reference")
        except (IndexError, DeprecationWarning):
            continue
        table, how = md.Variable(x, device="reference"), random.choice(["set", *UFUNCS])

        def update(values, table=table, given=given, how=how):
            with md.Tape() as tape:
                y = getattr(table.at[given], how)(tape.watch(values))
                total = (y * y).sum()
            return y, *tape.gradients(total, [table, values]).values()

        for got, right in zip(md.compile(update)(values), update(values), strict=True) if values.size else ():
            np.testing.assert_allclose(got.numpy(), right.numpy(), err_msg=f"{how} at {index}", strict=True)
    assert len(calls) >= 5


def test_an_index_outside_its_axis_is_an_error(device, mode):
    x = md.tensor(normal(3, 4), device)
    for function in (lambda x, i: x[:, i], lambda x, i: x.at[i, i].add(1)):
        with pytest.raises(md.MinidlError, match="the index -5 is outside an axis"):
            mode(function)(x, md.tensor([1, -5], device)).numpy()
    with pytest.raises(md.MinidlError, match="the index 3 is outside an axis of size 3"):
        x[range(4), 0]


def test_a_mask_compiles_wherever_no_shape_depends_on_its_values(device):
    values, rows = normal(3, 4), np.array([True, False, True])
    x = md.tensor(values, device)
    assert_close(x[x > 0], values[values > 0])
    assert_close(md.compile(lambda x: x[rows])(x), values[rows])
    assert_close(md.compile(lambda x: x.at[x > 0].set(7))(x), np.where(values > 0, 7, values))
    assert_close(md.compile(lambda x, m: x.at[m, 1:].add(x[0, 1:]))(x, rows), x.at[[0, 2], 1:].add(x[0, 1:]))
    for function in (lambda x: x[x > 0], lambda x: x.at[x[:, 0] > 0].set(x[:2]), ops.nonzero, ops.unique):
        with pytest.raises(md.MinidlError, match=r"ops\.where\(mask, x, 0\)"):
            md.compile(function)(x)


def test_a_value_that_is_overwritten_has_no_effect_on_any_gradient():
    x, values = md.tensor([4.0, -1.0, 9.0], "reference"), md.tensor([-1.0, 16.0], "reference")
    with md.Tape() as tape:
        tape.watch(x), tape.watch(values)
        y = ops.sqrt(x).at[[1, 1]].set(ops.sqrt(values)).sum()
    assert y.item() == 9
    assert_close(
        np.concatenate([g.numpy() for g in tape.gradients(y, [x, values]).values()]), [1 / 4, 0, 1 / 6, 0, 1 / 8]
    )


def test_many_terms_for_one_row_are_summed_accurately(device):
    table = md.Variable(np.zeros((2, 1), "float32"), device=device)
    with md.Tape() as tape:
        y = table[np.zeros(2**20 + 5, int)]
    assert_close(tape.gradients(y, seed=np.full(y.shape, 0.1, "float32"))[table], [[0.1 * len(y)], [0]], 2e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[np.zeros(2)], "indices are integers"),
        (lambda x: x[1.0], "an index is made of"),
        (lambda x: x[np.ones(4, bool)], r"mask of shape \(4,\)"),
        (lambda x: x[[0], [0], [0]], "too many"),
        (lambda x: x.at[[0, 1]].set(np.ones(3)), r"do not broadcast to the shape \(2, 4\)"),
        (lambda x: x.at[0].add(0.5), "astype"),
        (lambda x: x.astype("uint8").at[0].set(300), "does not fit uint8"),
        (lambda x: x.__setitem__(0, 1), r"x\.at\[index\]\.set"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(md.MinidlError, match=message):
        function(md.tensor(np.ones((3, 4), int), "reference"))
