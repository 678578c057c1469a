"""Strategies for the operands and attributes of ops.

Hypothesis draws shapes and attributes. The values come from NumPy, through a drawn seed, so that they have no ties.
"""

import numpy as np
from hypothesis import strategies as st

from minidl.ir.dtypes import BOOL, FLOATS

SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 16])
CHANNELS = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 24])
_RANKS = (1, 2, 3, 4, 4, 4, 0, 5)


def tuples(least, most, length):
    return st.tuples(*[st.integers(least, most)] * length)


def pairs(least, most):
    return tuples(least, most, 2)


@st.composite
def shapes(draw, min_rank=0):
    rank = draw(st.sampled_from([rank for rank in _RANKS if rank >= min_rank]))
    long = st.sampled_from([1, 3, 8, 33, 256, 1031])
    return tuple(draw(long if rank <= 2 and axis == 0 else SIZES if axis < 4 else st.just(2)) for axis in range(rank))


@st.composite
def broadcastable(draw, shape):
    """A shape that broadcasts to `shape`."""
    if draw(st.booleans()):
        return shape
    return tuple(size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, len(shape))) :])


@st.composite
def arrays(draw, shape, dtype, domain="any"):
    """`domain` is "any", "positive", "nonzero" (of either sign) or "ties" (a few values, often repeated)."""
    generator = np.random.default_rng([draw(st.integers(0, 2**16)), *shape])
    if dtype == BOOL:
        return np.asarray(generator.random(shape) < 0.5)
    if domain == "ties":
        return np.asarray(generator.integers(0, 3, shape), dtype)
    if domain == "any" and dtype in FLOATS:
        return np.asarray(generator.standard_normal(shape), dtype)
    if dtype in FLOATS:
        magnitudes = generator.uniform(0.5, 2, shape)
    else:
        magnitudes = generator.integers(0 if domain == "any" else 1, 10, shape)
    signed = domain != "positive" and dtype.kind != "u"
    return np.asarray(magnitudes * (generator.choice([-1, 1], shape) if signed else 1), dtype)


@st.composite
def axes_of(draw, rank):
    """None, one axis, or a tuple of them, counted from either end."""
    if not rank:
        return None
    one = st.integers(-rank, rank - 1)
    return draw(st.one_of(one, st.lists(one, min_size=1, unique_by=lambda axis: axis % rank).map(tuple), st.none()))


@st.composite
def indices(draw, shape):
    def part(size):
        edge = st.none() | st.integers(-size - 1, size + 1)
        steps = st.sampled_from([None, -1, 2, -2, 3, -3])
        whole = st.builds(slice, st.none(), st.none(), steps)
        return st.one_of(whole, whole, st.builds(slice, edge, edge, steps), st.integers(-size, size - 1))

    parts = [draw(part(size)) for size in shape]
    if draw(st.booleans()):
        start = draw(st.integers(0, len(parts)))
        parts[start : start + draw(st.integers(0, 1))] = [...]
    if draw(st.booleans()):
        parts.insert(draw(st.integers(0, len(parts))), None)
    return tuple(parts)


@st.composite
def convolutions(draw, dtype, rank=2):
    """The input, the filter and the keyword arguments of a convolution over `rank` spatial axes."""
    ones = st.just((1,) * rank)
    kernel, stride = draw(tuples(1, 4, rank) | st.just((3,) * rank)), draw(ones | tuples(1, 3, rank))
    dilation, groups = draw(ones | tuples(1, 3, rank)), draw(st.sampled_from([1, 1, 2, 3, 8]))
    padding = draw(st.one_of(tuples(0, 2, rank), st.just("same"), st.tuples(*[pairs(0, 3)] * rank)))
    size = []
    for axis in range(rank):
        pads = np.inf if padding == "same" else np.broadcast_to(padding[axis], 2).sum()
        size.append(int(max(dilation[axis] * (kernel[axis] - 1) + 1 - pads, 1)) + draw(st.integers(0, 7)))
    per_group = CHANNELS if groups < 8 else st.integers(1, 2)
    x = draw(arrays((draw(st.integers(1, 4)), groups * draw(per_group), *size), dtype))
    weight = draw(arrays((groups * draw(per_group), x.shape[1] // groups, *kernel), dtype))
    return x, weight, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


@st.composite
def transposed_convolutions(draw, dtype, rank=2):
    kernel, stride = draw(tuples(1, 4, rank)), draw(tuples(1, 3, rank))
    dilation = draw(st.just((1,) * rank) | tuples(1, 3, rank))
    padding, groups = draw(tuples(0, 2, rank)), draw(st.sampled_from([1, 1, 2, 3]))
    extra = tuple(draw(st.integers(0, max(each) - 1)) for each in zip(stride, dilation, strict=True))
    size = [2 * pad + draw(st.integers(1, 4)) for pad in padding]
    x = draw(arrays((draw(st.integers(1, 3)), groups * draw(CHANNELS), *size), dtype))
    weight = draw(arrays((x.shape[1], draw(CHANNELS), *kernel), dtype))
    return (
        x,
        weight,
        {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation, "groups": groups},
    )


@st.composite
def poolings(draw, dtype, kernels=None, domain="any", rank=2):
    """The input and the keyword arguments of a pooling."""
    kernel = draw(tuples(1, 4, rank) | st.just((2,) * rank) if kernels is None else kernels)
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    size = [max(k - 2 * pad, 1) + draw(st.integers(0, 7)) for k, pad in zip(kernel, padding, strict=True)]
    x = draw(arrays((draw(st.integers(1, 3)), draw(CHANNELS), *size), dtype, domain))
    stride, ceil_mode = draw(st.none() | tuples(1, 3, rank)), draw(st.booleans())
    return x, {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
