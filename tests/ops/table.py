"""The table of ops. A new op adds one row, and is then tested on every device, in both modes and both directions."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import minidl as md
from minidl import ops
from minidl.core.dispatch import apply
from minidl.core.sum_of_squares import sum_of_squares
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, INT64, UINT8, widened
from minidl.ops.batch_norm import BatchNormTraining
from minidl.ops.gathering import overwritten
from minidl.ops.padding import PADDING_MODES
from minidl.ops.recurrent import CELLS, recur
from tests.ops import strategies
from tests.ops.strategies import CHANNELS, SIZES, arrays, broadcastable, pairs, shapes

REAL = (FLOAT32, BFLOAT16, FLOAT32, FLOAT16, FLOAT64)
NUMBERS = (*REAL, INT32, INT64, UINT8)
SIGNED = (*REAL, INT32, INT64)
ANY = (*NUMBERS, BOOL)


class Case(NamedTuple):
    """The arguments of one call: arrays, which become tensors, and then keywords."""

    arrays: tuple
    options: dict

    @property
    def size(self):
        return sum(array.size for array in self.arrays)

    def __repr__(self):
        return f"Case({', '.join(f'{array.dtype}{list(array.shape)}' for array in self.arrays)}, {self.options})"


def case(*arrays, **options):
    return Case(arrays, options)


class Row(NamedTuple):
    name: str
    call: Callable
    strategy: Callable  # from a dtype to a strategy for Cases
    dtypes: tuple = REAL
    numpy: Callable | None = None  # the same call in NumPy, where it has one
    smooth: bool = True  # whether the gradient is the slope, so that finite differences can check it
    compiles: bool = True
    on_gpu: int = 1  # how many examples a default run on a GPU takes

    def cases(self, dtype=None):
        return _in_any_dtype(self.strategy, self.dtypes) if dtype is None else self.strategy(dtype)


@cache  # `sample` reuses a draw only for the very same strategy.
def _in_any_dtype(strategy, dtypes):
    return st.sampled_from(dtypes).flatmap(strategy)


def broadcasting(*domains):
    @st.composite
    def strategy(draw, dtype):
        shape, whole = draw(shapes()), draw(st.integers(0, len(domains) - 1))
        each = [shape if n == whole else draw(broadcastable(shape)) for n in range(len(domains))]
        return case(*(draw(arrays(own, dtype, domain)) for own, domain in zip(each, domains, strict=True)))

    return strategy


UNARY, POSITIVE = broadcasting("any"), broadcasting("positive")
BINARY, DIVISION, TIES = broadcasting("any", "any"), broadcasting("any", "nonzero"), broadcasting("ties", "ties")


@st.composite
def mixed_types(draw, dtype):
    a, b = draw(BINARY(dtype)).arrays
    return case(a, draw(arrays(b.shape, draw(st.sampled_from([widened(dtype), INT32, BOOL])))))


@st.composite
def selection(draw, dtype):
    condition, x, y = draw(broadcasting("any", "any", "any")(dtype)).arrays
    return case(draw(arrays(condition.shape, BOOL)), x, y)


def reduction(domain="any", **extra):
    @st.composite
    def strategy(draw, dtype):
        x = draw(arrays(draw(shapes()), dtype, domain))
        return case(x, axis=draw(strategies.axes_of(x.ndim)), keepdims=draw(st.booleans()), **extra)

    return strategy


def along_an_axis(domain="any"):
    @st.composite
    def strategy(draw, dtype):
        x = draw(arrays(draw(shapes(min_rank=1)), dtype, domain))
        return case(x, axis=draw(st.integers(-x.ndim, x.ndim - 1)))

    return strategy


@st.composite
def reshaping(draw, dtype):
    x = draw(arrays(draw(shapes()), dtype))
    sizes = [1] * draw(st.integers(1, 4))
    for size in x.shape:
        sizes[draw(st.integers(0, len(sizes) - 1))] *= size
    return case(x, shape=(*sizes[:-1], draw(st.sampled_from([sizes[-1], -1]))))


@st.composite
def transposing(draw, dtype):
    x = draw(arrays(draw(shapes()), dtype))
    return case(x, axes=draw(st.permutations(range(x.ndim)) | st.none()))


@st.composite
def expanding(draw, dtype):
    shape = draw(shapes(min_rank=1))
    own = [size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, 1)) :]]
    return case(draw(arrays(tuple(own), dtype)), shape=shape)


@st.composite
def slicing(draw, dtype):
    x = draw(arrays(draw(shapes(min_rank=1)), dtype))
    return case(x, index=draw(strategies.indices(x.shape)))


@st.composite
def joining(draw, dtype):
    shape = draw(shapes(min_rank=1))
    axis = draw(st.integers(0, len(shape) - 1))
    lengths = draw(st.lists(SIZES | st.just(0), min_size=1, max_size=3))
    parts = [draw(arrays((*shape[:axis], length, *shape[axis + 1 :]), dtype)) for length in (*lengths, 2)]
    return case(*parts, axis=axis - draw(st.sampled_from([0, len(shape)])))


@st.composite
def products(draw, dtype):
    rows, inner, columns = (draw(CHANNELS | st.just(67)) for _ in range(3))
    stack = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    a = draw(st.sampled_from([(*stack, rows, inner), (*draw(broadcastable(stack)), rows, inner), (inner,)]))
    b = draw(st.sampled_from([(*draw(broadcastable(stack)), inner, columns), (inner, columns), (inner,)]))
    return case(draw(arrays(a, dtype)), draw(arrays(b, dtype)))


@st.composite
def dense(draw, dtype):
    batch, inputs, outputs = draw(st.lists(SIZES, max_size=3)), draw(CHANNELS), draw(CHANNELS)
    assume(dtype not in HALVES or math.prod(batch) * outputs > 3)  # A lone sum of rounded terms may cancel to nothing.
    return case(*(draw(arrays(shape, dtype)) for shape in [(*batch, inputs), (outputs, inputs), (outputs,)]))


@st.composite
def convolution(draw, dtype):
    x, weight, options = draw(strategies.convolutions(dtype))
    return case(x, weight, *([draw(arrays(weight.shape[:1], dtype))] if draw(st.booleans()) else []), **options)


def pooling(average=False, **how):
    @st.composite
    def strategy(draw, dtype):
        x, options = draw(strategies.poolings(dtype, **how))
        return case(x, **options, **({"count_include_pad": draw(st.booleans())} if average else {}))

    return strategy


@st.composite
def normalising(draw, dtype):
    shape = (
        draw(st.integers(4, 9)),
        draw(CHANNELS),
        *draw(st.sampled_from([(5, 3), (1, 1), (), (6,), (8, 8), (2, 3, 2)])),
    )
    weight, bias = (draw(arrays(shape[1:2], widened(dtype), domain)) for domain in ("nonzero", "any"))
    return case(draw(arrays(shape, dtype)), weight, bias)


def batch_norm(x, weight, bias, training):
    if training:  # The op alone, as a compiled function cannot make the Variables for the running statistics.
        return apply(BatchNormTraining(eps=2**-6), x, weight, bias)[0]
    statistics = [np.linspace(*ends, x.shape[1], dtype=weight.dtype) for ends in ((-1, 1), (0.5, 2))]
    return ops.batch_norm(x, *(md.tensor(values, x.device) for values in statistics), weight, bias, eps=2**-6)


@st.composite
def classifying(draw, dtype):
    batch, classes, pixels = draw(SIZES), draw(CHANNELS | st.just(130)), draw(st.sampled_from([(), (), (3, 5), (4,)]))
    labels = np.random.default_rng(draw(st.integers(0, 99))).integers(0, classes, (batch, *pixels))
    label_type = draw(st.sampled_from([INT64, INT32, UINT8]))
    ignored = draw(st.sampled_from([-100, 0]))
    return case(draw(arrays((batch, classes, *pixels), dtype)), labels.astype(label_type), ignore_index=ignored)


def integers_below(draw, shape, stop, start=0):
    return np.asarray(np.random.default_rng(draw(st.integers(0, 99))).integers(start, stop, shape))


@st.composite
def taking(draw, dtype):
    (x,), options = draw(along_an_axis()(dtype))
    size, shape = x.shape[options["axis"]], draw(st.sampled_from([(), (1,), (9,), (2, 3)]))
    return case(x, integers_below(draw, shape, size, -size), **options)


@st.composite
def picking(draw, dtype, domain="any"):
    """A tensor, indices into its first and third axes, and values for what they pick."""
    shape, count = (draw(st.integers(1, 4)), draw(SIZES), 3, draw(SIZES)), draw(SIZES)
    rows, columns = (integers_below(draw, count, size, -size) for size in shape[::2])
    values = draw(arrays((count, *shape[1::2]), dtype, domain))
    return case(draw(arrays(shape, dtype, domain)), rows, columns, values)


def _updating(how, ufunc=None, dtypes=NUMBERS):
    def by_numpy(x, rows, columns, values):
        index, y = np.s_[rows, :, columns], x.copy()
        ufunc.at(y, index, values) if ufunc else y.__setitem__(index, values)
        return y

    return Row(f"at_{how}", lambda x, i, j, values: getattr(x.at[i, :, j], how)(values), picking, dtypes, by_numpy)


@st.composite
def overwriting(draw, dtype):
    (x,), options = draw(along_an_axis()(dtype))
    axis = options["axis"] % x.ndim
    rows = draw(arrays((*x.shape[:axis], draw(st.integers(1, 3)), *x.shape[axis + 1 :]), dtype))
    places = draw(st.permutations(range(-2, x.shape[axis] + 1)))
    return case(x, rows, np.array(places[: rows.shape[axis]] if draw(st.booleans()) else places[0]), axis=axis)


@st.composite
def long_table(draw, dtype):
    """Indices that repeat, and leave most rows out."""
    indices = integers_below(draw, (draw(SIZES), 3), 9) * 37
    return case(indices, draw(arrays((300, draw(CHANNELS)), dtype)), padding_idx=draw(st.sampled_from([None, 0, -4])))


@st.composite
def sorting(draw, dtype):
    x = draw(arrays(draw(st.sampled_from([(1,), (13,), (3, 7), (2, 5, 4, 3)])), dtype, "ties"))
    return case(x, axis=draw(st.integers(-1, x.ndim - 1)), descending=draw(st.booleans()))


def _numpy_argsort(x, axis, descending):
    return np.argsort(-x.astype(FLOAT64) if descending else x, axis, kind="stable")


def images(**options):
    @st.composite
    def strategy(draw, dtype):
        x = draw(arrays((draw(st.integers(1, 3)), 2 * draw(SIZES), draw(SIZES), draw(SIZES)), dtype))
        return case(x, **draw(st.fixed_dictionaries(options)))

    return strategy


@st.composite
def transposed_convolution(draw, dtype):
    x, weight, options = draw(strategies.transposed_convolutions(dtype))
    return case(x, weight, **options)


def in_other_ranks(name, strategy, **options):
    """The call and the strategy of `ops.{name}1d` and `ops.{name}3d`. `strategy` draws arrays, and then keywords."""

    def call(x, *others, **keywords):
        return getattr(ops, f"{name}{x.ndim - 2}d")(x, *others, **keywords)

    @st.composite
    def cases(draw, dtype):
        *operands, keywords = draw(strategy(dtype, rank=draw(st.sampled_from([3, 1]))))
        return case(*operands, **keywords, **draw(st.fixed_dictionaries(options)))

    return call, cases


@st.composite
def attending(draw, dtype):
    batch, queries, keys, width = (draw(SIZES) for _ in range(4))
    parts = [draw(arrays((batch, length, width), dtype)) for length in (queries, keys, keys)]
    return case(*parts, draw(arrays((queries, keys), BOOL)), is_causal=draw(st.booleans()))


@st.composite
def sequences(draw, dtype):
    cell, steps, batch = draw(st.sampled_from(["lstm", "gru", "tanh"])), draw(st.integers(1, 3)), draw(SIZES)
    width = draw(SIZES)
    assume(dtype not in HALVES or batch * width > 3)  # A lone sum of rounded terms may cancel to nothing.
    rows = CELLS[cell].gates * width
    sizes = [(steps, batch, 3), (rows, 3), (rows, width), (rows,), (batch, width)]
    parts = [draw(arrays(shape, dtype)) / dtype.type(2) for shape in sizes]
    return case(*parts, integers_below(draw, batch, steps + 1), cell=cell, reverse=draw(st.booleans()))


def recurrence(x, weight_ih, weight_hh, bias, state, lengths, cell, reverse):
    y, last = recur(cell, x, (weight_ih, weight_hh, bias, bias), [state] * CELLS[cell].states, lengths, reverse)
    return y + last[-1]


@ops.with_gradient(lambda dy, y, x: dy * y)
def own_exp(x):
    return ops.exp(x)


def there_and_back(x):
    return (x.to_device("cpu" if x.device == "reference" else "reference") * 2).to_device(x.device)


def _elementwise(name, strategy=UNARY, dtypes=REAL, **more):
    return Row(name, getattr(ops, name), strategy, dtypes, **{"numpy": getattr(np, name, None), **more})


def _operator(name, call, strategy, dtypes, **more):
    return Row(name, call, strategy, dtypes, numpy=call, **more)


def _cast(dtype, sources):
    domain = "positive" if dtype == UINT8 else "any"  # C leaves a negative float as an unsigned integer undefined
    return _operator(f"astype_{dtype}", lambda x: x.astype(dtype), broadcasting(domain), sources, smooth=False)


def _numpy_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _numpy_rms_norm(x):
    return x / np.sqrt((x * x).mean((2, 3), keepdims=True) + 0.25)


LARGE_WINDOWS = st.tuples(st.integers(15, 18), st.integers(17, 20))  # most have more cells than a byte can number

ROWS = [
    *(_elementwise(name) for name in ("exp", "sin", "cos", "tanh", "floor")),
    *(_elementwise(name, POSITIVE) for name in ("sqrt", "log")),
    *(_elementwise(name, UNARY, SIGNED) for name in ("abs", "negative", "square")),
    *(_elementwise(name, BINARY, ANY, on_gpu=2) for name in ("add", "multiply")),
    *(_elementwise(name, BINARY, ANY) for name in ("maximum", "minimum")),
    _elementwise("relu", UNARY, NUMBERS, numpy=lambda x: x * (x > 0)),
    _elementwise("sigmoid", numpy=lambda x: (1 + np.tanh(x / 2)) / 2),
    _elementwise("silu", numpy=lambda x: x / (1 + np.exp(-x))),
    _elementwise("subtract", BINARY, NUMBERS),
    _elementwise("divide", DIVISION, NUMBERS),
    _elementwise("power", broadcasting("positive", "nonzero")),
    _elementwise("where", selection, ANY),
    Row("maximum_of_ties", ops.maximum, TIES, smooth=False),
    Row("clip", lambda x: ops.clip(x, -0.5, 0.75), UNARY, numpy=lambda x: np.clip(x, -0.5, 0.75)),
    Row("mixed_types", operator.mul, mixed_types, numpy=operator.mul),
    Row("stop_gradient", lambda x: x * ops.stop_gradient(x), UNARY, numpy=np.square, smooth=False),
    _operator("floor_divide", operator.floordiv, DIVISION, NUMBERS),
    _operator("remainder", operator.mod, DIVISION, NUMBERS),
    _operator("integer_division", lambda a, b: a // b * 100 + a % b, DIVISION, (INT32, INT64)),
    _operator("python_numbers", lambda x: 1.5 - 2 * x / 4 + x**3, UNARY, (FLOAT32, FLOAT64, INT32)),
    _operator("less", lambda a, b: (a < b) | (a > b + b), TIES, NUMBERS),
    _operator("less_equal", lambda a, b: (a <= b) & (a + a >= b), TIES, NUMBERS),
    _operator("equal", operator.eq, TIES, ANY),
    _operator("not_equal", operator.ne, TIES, ANY),
    _operator("logic", lambda a, b: (a & ~b) | (b & ~a), BINARY, (BOOL,)),
    _operator("bits", lambda a, b: ((a & b) | ~a << 2) ^ a >> b, BINARY, (INT32, INT64, UINT8)),
    _operator(
        "logarithms", lambda x: np.log2(x) - 2 * np.log10(x) + np.log1p(x) + np.expm1(x), POSITIVE, (FLOAT32, FLOAT64)
    ),
    _elementwise("arctan2", DIVISION),
    _cast(BFLOAT16, (FLOAT32, FLOAT16, INT32)),
    _cast(FLOAT32, ANY),
    _cast(INT32, ANY),
    _cast(UINT8, ANY),
    Row("sum", ops.sum, reduction(), ANY, np.sum, on_gpu=4),
    Row("mean", ops.mean, reduction(), ANY, np.mean, on_gpu=2),
    Row("var", ops.var, reduction(), NUMBERS, np.var, on_gpu=3),
    Row("max", ops.max, reduction(), ANY, np.max, on_gpu=2),
    Row("min", ops.min, reduction(), ANY, np.min),
    Row("max_of_ties", ops.max, reduction("ties"), smooth=False),
    Row("argmax", ops.argmax, along_an_axis("ties"), NUMBERS, np.argmax),
    Row("softmax", ops.softmax, along_an_axis(), numpy=_numpy_softmax),
    Row("log_softmax", ops.log_softmax, along_an_axis(), numpy=lambda x, axis: np.log(_numpy_softmax(x, axis))),
    _operator("reshape", lambda x, shape: x.reshape(shape), reshaping, ANY, on_gpu=3),
    Row("transpose", ops.transpose, transposing, ANY, np.transpose, on_gpu=3),
    Row("broadcast_to", ops.broadcast_to, expanding, ANY, np.broadcast_to, on_gpu=2),
    _operator("slice", lambda x, index: x[index], slicing, ANY, on_gpu=4),
    Row(
        "concatenate",
        lambda *parts, axis: ops.concatenate(parts, axis),
        *(joining, ANY, lambda *parts, axis: np.concatenate(parts, axis)),
        on_gpu=2,
    ),
    Row("matmul", ops.matmul, products, numpy=np.matmul, on_gpu=3),
    Row("linear", ops.linear, dense, numpy=lambda x, weight, bias: x @ weight.T + bias, on_gpu=2),
    Row("conv2d", ops.conv2d, convolution, on_gpu=4),
    Row("max_pool", ops.max_pool2d, pooling(), on_gpu=3),
    Row("max_pool_of_ties", ops.max_pool2d, pooling(domain="ties"), smooth=False),
    Row("large_max_pool", ops.max_pool2d, pooling(kernels=LARGE_WINDOWS)),
    Row("average_pool", ops.average_pool2d, pooling(average=True), on_gpu=3),
    Row("large_average_pool", ops.average_pool2d, pooling(average=True, kernels=LARGE_WINDOWS)),
    Row("conv_1d_3d", *in_other_ranks("conv", strategies.convolutions), on_gpu=4),
    Row("conv_transpose_1d_3d", *in_other_ranks("conv_transpose", strategies.transposed_convolutions), on_gpu=2),
    Row("max_pool_1d_3d", *in_other_ranks("max_pool", strategies.poolings), on_gpu=2),
    Row("average_pool_1d_3d", *in_other_ranks("average_pool", strategies.poolings, count_include_pad=st.booleans())),
    Row("batch_norm", lambda *tensors: batch_norm(*tensors, training=True), normalising, on_gpu=2),
    Row("batch_norm_in_eval", lambda *tensors: batch_norm(*tensors, training=False), normalising),
    Row("cross_entropy", ops.cross_entropy, classifying, on_gpu=2),
    Row("smoothed_cross_entropy", partial(ops.cross_entropy, label_smoothing=0.25), classifying),
    Row("sum_of_squares", lambda *parts, axis: sum_of_squares(parts), joining),
    Row("dropout", lambda x: ops.dropout(x, 0.25), UNARY, on_gpu=2),
    Row("random_uniform", lambda x: x + ops.random_uniform(x.shape, -1, 2, device=x.device), UNARY, (FLOAT32,)),
    Row("random_normal", lambda x: x + ops.random_normal(x.shape, 1, math.e, device=x.device), UNARY, (FLOAT32,)),
    Row("gelu", ops.gelu, UNARY, numpy=lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    Row("tanh_gelu", lambda x: ops.gelu(x, "tanh"), UNARY),
    Row("relu6", lambda x: ops.relu6(x * 4), UNARY, numpy=lambda x: np.clip(x * 4, 0, 6)),
    Row("hard_swish", ops.hard_swish, UNARY, numpy=lambda x: x * np.clip(x + 3, 0, 6) / 6),
    Row("leaky_relu", lambda x: ops.leaky_relu(x, 0.25), UNARY, numpy=lambda x: np.maximum(x, x / 4)),
    Row("prelu", lambda x, weight, bias: ops.prelu(x, weight), normalising),
    Row("erf", ops.erf, UNARY, numpy=np.vectorize(math.erf)),
    Row("softplus", ops.softplus, UNARY, numpy=lambda x: np.logaddexp(x, 0)),
    Row("with_gradient", own_exp, UNARY, numpy=np.exp),
    Row("overwritten", overwritten, overwriting),
    Row("take", ops.take, taking, ANY, np.take, on_gpu=3),
    Row("advanced_index", lambda x, i, j, _: x[i, :, j] * _, picking, ANY, lambda x, i, j, _: x[i, :, j] * _),
    _updating("set", dtypes=ANY),
    _updating("add", np.add),
    _updating("max", np.maximum),
    Row("cumsum", ops.cumsum, along_an_axis(), ANY, np.cumsum),
    Row("embedding", ops.embedding, long_table, smooth=False),
    Row("argsort", ops.argsort, sorting, NUMBERS, _numpy_argsort),
    Row("stack", lambda x: ops.stack([x] * 13, -1), UNARY, numpy=lambda x: np.stack([x] * 13, -1)),
    Row("pad", ops.pad, images(pad_width=pairs(0, 2), mode=st.sampled_from(PADDING_MODES)), numpy=np.pad),
    Row("nearest", ops.upsample, images(scale_factor=st.sampled_from([2, 1.5, (3, 2)]))),
    Row("bilinear", ops.upsample, images(size=pairs(1, 20), mode=st.just("bilinear"), align_corners=st.booleans())),
    Row("adaptive_average_pool", ops.adaptive_average_pool, images(output_size=pairs(1, 6))),
    Row("local_response_norm", ops.local_response_norm, images(size=st.integers(1, 6), alpha=st.just(0.5))),
    Row("layer_norm", lambda x: ops.layer_norm(x, x.shape[1:], eps=0.25), images()),
    Row("rms_norm", lambda x: ops.rms_norm(x, x.shape[2:], eps=0.25), images(), numpy=_numpy_rms_norm),
    Row("group_norm", ops.group_norm, images(num_groups=st.integers(1, 2), eps=st.just(0.25))),
    Row("conv_transpose2d", ops.conv_transpose2d, transposed_convolution, on_gpu=3),
    Row("attention", ops.scaled_dot_product_attention, attending),
    Row("recurrence", recurrence, sequences, on_gpu=2),
    Row("cond", lambda x: md.cond(x.sum() > 0, ops.sin, ops.exp, x), UNARY, (FLOAT32, FLOAT64)),
    Row("to_device", there_and_back, UNARY, numpy=lambda x: x * 2, compiles=False),
]
BY_NAME = {row.name: row for row in ROWS}
