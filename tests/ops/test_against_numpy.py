"""The functions that are made of others, on the reference device. Each is called through NumPy's own of that name."""

import math

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8
from minidl.support import tree

EXTREMES = [0.0, -0.0, 1e-40, 1e-20, -1e-7, 0.3, 0.5, -0.5, 1, -1, 1 + 2**-10, 1.5, -2.5, 8, 89, -89, 1e3, 3e19, -1e38]
EXTREMES += [math.inf, -math.inf, math.nan]
UNARY = """acos acosh asin asinh atan atanh ceil cosh expm1 floor isfinite isinf isnan log10 log1p log2 logical_not
    positive reciprocal rint round sign signbit sinh tan trunc"""
BINARY = "atan2 copysign greater greater_equal hypot logaddexp logical_and logical_or logical_xor nextafter not_equal"


def on_reference(x):
    return md.tensor(x, "reference") if isinstance(x, np.ndarray) else x


def assert_agrees(got, right, tolerance, label):
    assert isinstance(got, md.Tensor), label
    assert (got.shape, got.dtype in FLOATS, got.dtype == bool) == (
        right.shape,
        right.dtype in FLOATS,
        right.dtype == bool,
    )
    if got.dtype in FLOATS:
        right = right.astype(got.dtype)
    least = np.finfo(FLOAT16 if got.dtype == FLOAT16 else FLOAT32).smallest_subnormal * 2**16 * tolerance
    np.testing.assert_allclose(got.numpy().astype(FLOAT64), right.astype(FLOAT64), tolerance, least, err_msg=label)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT64, 1e-14), (FLOAT32, 5e-7), (FLOAT16, 1e-3), (BFLOAT16, 8e-3)])
def test_elementwise_functions_are_accurate_at_the_extremes(dtype, tolerance):
    with np.errstate(all="ignore"):
        x = np.array(EXTREMES).astype(dtype)
        for name in (*UNARY.split(), *BINARY.split()):
            function, arrays = getattr(np, name), [x] if name in UNARY.split() else [x[:, None], x]
            if name == "copysign":  # The sign of NaN means nothing.
                arrays[1] = x[:-1]
            right = function(*(each if name == "nextafter" else each.astype(FLOAT64) for each in arrays))
            assert_agrees(function(*map(on_reference, arrays)), right, 0 if name == "nextafter" else tolerance, name)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_devices_own_primitives_are_accurate_at_the_extremes(device, dtype):
    def functions(x):
        return [np.expm1(x), np.log1p(x), np.log2(x), np.log10(x), np.arctan2(x[:, None], x)]

    x = np.array([*EXTREMES, *np.linspace(-3, 3, 26), 2**29, 1e10], dtype)
    with np.errstate(all="ignore"):
        for got, right in zip(md.compile(functions)(md.tensor(x, device)), functions(x.astype(FLOAT64)), strict=True):
            assert_agrees(got, right, 4 * np.finfo(dtype).eps, "")


CALLS = {
    "any": lambda x: (np.any(x), x.any(-1, keepdims=True), np.all(x), np.all(x, (0, -1)), np.count_nonzero(x, 0)),
    "argmin": lambda x: (np.argmin(x), x.argmin(-1, keepdims=True)),
    "std": lambda x: (np.std(x), x.std(0, ddof=1), np.var(x, axis=-1, correction=1, keepdims=True)),
    "prod": lambda x: (np.prod(x), x.prod(-1), np.prod(x, (), keepdims=True), np.prod(x, (-1, 0), "float64")),
    "cumsum": lambda x: (np.cumsum(x), x.cumprod(-1), np.cumulative_sum(x, axis=0, include_initial=True)),
    "sort": lambda x: (np.sort(x, None), np.sort(x, 0), np.argsort(x, kind="stable")),
    "norm": lambda x: [np.linalg.norm(x), *(np.linalg.norm(x, p, -1) for p in (0, 1, 2, 3, np.inf))],
    "matrix_norm": lambda x: [np.linalg.norm(x, p, (-1, 0), True) for p in ("fro", 1, -1, np.inf, -np.inf)],
    "vector_norm": lambda x: [np.linalg.vector_norm(x, ord=p, keepdims=True) for p in (0.5, -2, -np.inf)],
    "squeeze": lambda x: (np.squeeze(x), np.expand_dims(x, (0, -1)).squeeze(-1), np.ravel(x), x.flatten()),
    "moveaxis": lambda x: (np.moveaxis(x, (0, -1), (-1, 0)), np.swapaxes(x, 0, -1), x.mT, np.unstack(x, axis=-1)),
    "flip": lambda x: (np.flip(x), np.roll(x, -7), np.flip(x, -1), np.roll(x, (1, 2), (0, -1)), np.roll(x, 1, (0, 0))),
    "tile": lambda x: (np.tile(x, 2), np.tile(x, (2, 0, 1, 3)), np.repeat(x, 2), np.repeat(x, np.arange(x.size) % 3)),
    "diff": lambda x: (np.diff(x), np.diff(x, 2, 0, prepend=x), np.diff(x, 9)),
    "broadcast": lambda x: (np.broadcast_arrays(x, x[..., None]), np.meshgrid(x, x[None], np.arange(2))),
    "triangles": lambda x: (np.tril(x.mT), np.triu(x, -1), np.diagonal(x, 1, -1, 0), np.trace(x, -1), np.trace(x, 9)),
    "diag": lambda x: (np.diag(x.ravel(), -2), np.diag(x.ravel(), 1), np.outer(x, x)),
    "dot": lambda x: (np.tensordot(x, x, x.ndim), np.dot(x, x.mT), np.tensordot(x, x, (0, 0)), np.vecdot(x, x[:1])),
    "matmul": lambda x: (x @ x.mT, x.ravel() @ x.ravel().astype(FLOAT32 if x.dtype not in FLOATS else x.dtype)),
    "pad": lambda x: (np.pad(x, [[1]] * x.ndim), np.pad(x, (2, 1), constant_values=(1, 0))),
    "axes_in_an_array": lambda x: np.transpose(x, np.arange(x.ndim)[::-1]),
    "cross": lambda x: np.cross(x, np.flip(x)),
    "like": lambda x: (np.zeros_like(x), np.ones_like(x, "int32"), np.full_like(x, 3), np.zeros_like(x, shape=2)),
    "unique": lambda x: (np.unique(x, True, True, True), np.unique_counts(x).counts.sum(), np.nonzero(x[None])),
    "searchsorted": lambda x: [np.searchsorted(np.sort(x, None), x, side) for side in ("left", "right")],
    "isin": lambda x: (np.isin(x, x.ravel()[:3]), np.isin(x, [], invert=True)),
    "round": lambda x: (
        np.round(x, 1),
        np.round(x, -1),
        np.floor(x),
        np.sign(x),
        np.nan_to_num(x, nan=2),
        x.clip(0, 1),
    ),
    "bits": lambda x: (x & x.T.T, x | True, x ^ np.flip(x), ~x, x << 3, 77 >> x, x >> 70),
    "concat": lambda x: (
        np.concat([x, x], axis=-1),
        np.concat([x, x], axis=None),
        np.stack([x, x]),
        np.where(x > 0, x, -x),
        np.take(x, [0], 0),
        np.take_along_axis(x, np.array([-1, 0]), None),
        np.split(x, [-9, 1], -1),
    ),
}


def samples():
    random = np.random.default_rng(0)
    kinds = [((), FLOAT32), ((5,), INT32), ((2, 0, 3), FLOAT32), ((2, 1, 3), FLOAT16), ((3, 4, 3), FLOAT64)]
    for shape, dtype in [*kinds, ((4, 3), INT64), ((2, 3), UINT8), ((3, 3), bool), ((4, 3), "with NaN")]:
        x = np.asarray(random.integers(-2 * (dtype != UINT8), 4, shape))
        yield np.where(x == 3, np.nan, x / 8).astype(FLOAT32) if dtype == "with NaN" else x.astype(dtype)


@pytest.mark.filterwarnings("ignore")  # NumPy warns of empty axes.
@pytest.mark.parametrize("name", CALLS)
def test_a_numpy_function_runs_as_the_op_of_its_name(name):
    compared = 0
    for x in samples():
        try:
            rights = tree.leaves_of(CALLS[name](x))
        except (ValueError, TypeError, IndexError):  # It has too few axes or elements, or a type that NumPy refuses.
            continue
        if x.dtype == bool and name in ("round", "cross"):
            continue
        if (name, x.ndim) in (("argmin", 0), ("cumsum", 0)) or (name, x.size) == ("std", 0):
            with pytest.raises(md.MinidlError, match=r"does not exist|at least one value"):  # NumPy is more lenient.
                CALLS[name](on_reference(x))
            continue
        for number, pair in enumerate(zip(tree.leaves_of(CALLS[name](on_reference(x))), rights, strict=True)):
            tolerance = 2e-3 if x.dtype == FLOAT16 else 1e-6
            assert_agrees(pair[0], np.asarray(pair[1]), tolerance, f"result {number} of {x!r}")
        compared += 1
    assert compared >= 3


EINSUMS = (
    "ij,jk ji ii ii->i i,i i,j ij,ij->j ...ij,...jk bij,kjb->ikb iij,jk->ki ij,jk,kl,l ...,...i->i... ij,kl-> ,j Ba,aA"
)


@pytest.mark.parametrize("subscripts", EINSUMS.split())
@pytest.mark.parametrize("dtype", [FLOAT64, INT32], ids=str)
def test_einsum(subscripts, dtype):
    random = np.random.default_rng(0)
    for choices in ([2, 3, 4], [0, 1, 2]):
        sizes, arrays = {letter: random.choice(choices) for letter in subscripts}, []
        for text in subscripts.partition("->")[0].split(","):
            dots = [2, random.choice([1, 3])][random.integers(2) :] * ("..." in text)
            own = {letter: size if arrays or random.random() < 0.8 else 1 for letter, size in sizes.items()}
            arrays.append(np.asarray(random.integers(-9, 9, dots + [own[n] for n in text.strip(".")]), dtype))
        got = np.einsum(subscripts, *map(on_reference, arrays))
        np.testing.assert_array_equal(got.numpy(), np.einsum(subscripts, *arrays), strict=True)


def test_new_tensors_are_made_on_the_device_of_like(mode):
    def made(x):
        ranges = [np.arange(*bounds, like=x) for bounds in ([4], [7, -2, -3], [0.5, 2, 0.4], [3, 3])]
        filled = [np.zeros((2, 0), like=x), np.ones(2, "uint8", like=x), np.full((2, 1), 2**40, like=x)]
        return [*ranges, *filled, np.eye(3, like=x), np.eye(2, 4, k=-1, like=x), np.asarray([1, 2], like=x)]

    x = on_reference(np.zeros(1))
    for got, right in zip(mode(made)(x), made(np.zeros(1)), strict=True):
        assert_agrees(got, right, 1e-7, "")
        assert (got.device, got.dtype) == (x.device, FLOAT32 if right.dtype == FLOAT64 else right.dtype)
    assert ops.arange(on_reference(np.array(3))).tolist() == [0, 1, 2]
    for arguments in [(0, 1, 7), (2, -1, 4, False), (3, 4, 1), ([0, 1], 5, 3)]:
        assert_agrees(ops.linspace(*arguments, like=x), np.linspace(*arguments), 1e-7, "")


def test_a_compiled_functions_numpy_arguments_keep_numpys_types():
    def function(a):
        return np.concatenate([a, a]).std(), np.cumsum(a, 0), np.linalg.norm(a), a.any(), np.hypot(a, 2), a << 1

    a = np.arange(6, dtype="int32").reshape(2, 3) * 1001
    for got, right in zip(md.compile(function)(a), function(a), strict=True):
        np.testing.assert_allclose(np.asarray(got), right, 1e-15, strict=True)


def test_what_an_op_does_not_take_is_left_to_numpy():
    x = on_reference(np.diag([3.0, 4.0]))
    assert np.linalg.norm(x, 2) == 4
    assert np.pad(x[0], 1, "symmetric").tolist() == [3, 3, 0, 0]
    assert [each.tolist() for each in np.where(x)] == [[0, 1], [0, 1]]
    with md.Tape(), pytest.raises(md.MinidlError, match="norm has no ord=2"):
        np.linalg.norm(x, 2)


def test_integers_have_exact_powers_products_and_sums(device, mode):
    def functions(x, n):
        return x**n, 3**n, x**0, x**70, x[:, None] @ (x * 2**40 + 1)[None], x.astype("uint64").sum()

    x, n = np.array([-3, 0, 7, 31, -9]), np.array([39, 0, 22, 200, 2**40 + 1])
    for got, right in zip(mode(functions)(md.tensor(x, device), md.tensor(n, device)), functions(x, n), strict=True):
        np.testing.assert_array_equal(got.numpy(), right, strict=True)


def test_a_negative_power_of_integers_is_a_float_or_an_error(mode):
    n = on_reference(np.array([1, 2]))
    assert mode(lambda n: n**-1)(n).tolist() == [1, 0.5]
    with pytest.raises(md.MinidlError, match="no whole power of -1"):
        mode(lambda n: 2**-n)(n).numpy()


def test_a_zero_keeps_its_sign(device, mode):
    def functions(x):
        return np.pad(x, 1), np.pad(x, 1, constant_values=-0.0), np.arcsinh(x)

    x = np.float32([0, -0.0])
    for got, right in zip(mode(functions)(md.tensor(x, device)), functions(x), strict=True):
        assert got.numpy().tobytes() == right.tobytes()


def test_padding_that_an_integer_cannot_hold_is_refused():
    for value in (np.nan, -1, 256):
        with pytest.raises(md.MinidlError, match=r"uint8 cannot be padded|out of bounds for uint8"):
            ops.pad(np.uint8([1]), 1, constant_values=value)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_number_is_rounded_like_the_tensor_that_it_is_compared_with(dtype, mode):
    compared = mode(lambda x, c: ops.stack([x == c, x != c, x < c, x <= c, x > c, x >= c]))
    x = ops.full((), 0.1, dtype, device="reference")
    assert compared(x, 0.1).tolist() == [True, False, False, True, False, True]


def test_the_condition_of_where_has_no_say_in_the_type():
    assert ops.where([0.5, 0], np.uint8([1, 2]), 0).dtype == UINT8


def test_a_norm_neither_overflows_nor_vanishes():
    for scale in (1e19, 1e-30):
        assert ops.norm(on_reference(np.float32([3, 4]) * scale)).item() == pytest.approx(5 * scale, 1e-6, 0)


def test_normal_values_in_float64_keep_their_spread_around_a_large_mean():
    assert ops.random_normal(1000, 1e10, dtype="float64", device="reference").std().item() == pytest.approx(1, 0.1)


def test_random_integers_and_permutations_are_uniform(mode):
    def draws(x):
        wide = ops.random_integers(4000, 3 * 2**59, like=x) // 2**59
        return ops.random_integers(4000, -1, 2, dtype="int8", like=x), wide, ops.random_permutation(x)

    small, wide, order = (y.numpy() for y in mode(draws)(on_reference(np.arange(4000))))
    for counts in (np.bincount(small + 1), np.bincount(wide), np.bincount(order[:2000] * 3 // 4000) * 2):
        np.testing.assert_allclose(counts, [4000 / 3] * 3, 0.08)
    assert sorted(order) == list(range(4000))


def test_categorical_draws_follow_the_softmax_and_never_give_a_masked_class():
    logits = on_reference(np.array([-np.inf, *np.log([1, 3, 6]) + 500, -np.inf], "float32"))
    rows = ops.broadcast_to(logits, (4000, 5))
    distinct = ops.random_categorical(rows, 3, replace=False).numpy()
    assert (np.sort(distinct) == [1, 2, 3]).all()
    for drawn in (ops.random_categorical(rows).numpy(), ops.random_categorical(logits, 4000).numpy(), distinct[:, 0]):
        np.testing.assert_allclose(np.bincount(drawn, minlength=5), [0, 400, 1200, 2400, 0], 0.12)
    for bad in (lambda: ops.random_categorical(logits, 4, replace=False), lambda: ops.random_categorical(logits * 0)):
        with pytest.raises(md.MinidlError, match="too few logits"):
            bad()
