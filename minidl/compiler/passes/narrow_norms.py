"""Batch norm after a product that widens its input, worked out from the narrow input.

For `y = W x`, the mean of `y` is `W mean(x)` and its variance is the diagonal of `W cov(x) Wᵀ`. The norm's gradient is
linear in `y` too, so it passes through `W` before it is formed. Only one node then reads `y`, and nothing reads or
writes the gradient of `y`: five passes over the wide tensor give way to a few over the narrow one.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from minidl.codegen.matrices import WideMatmul
from minidl.compiler.passes.fusion.traffic import LAUNCH_BYTES
from minidl.compiler.passes.prune import prune
from minidl.core.backprop import Backward
from minidl.core.device import Device
from minidl.core.dispatch import apply, is_claimed, untraced
from minidl.core.elementwise import compute
from minidl.core.movement import Stored, Unslice
from minidl.core.reductions import Moments
from minidl.core.settings import current_scope, in_scope
from minidl.core.tensor import Tensor
from minidl.core.trace import Trace, tracing
from minidl.ir import expr
from minidl.ir.dtypes import BFLOAT16, widened
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.batch_norm import BatchNormTraining
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward, Geometry
from minidl.ops.dense import BiasAdd, Linear
from minidl.ops.products import Matmul
from minidl.ops.spatial import channel_shape
from minidl.support.sizes import ceil_div

WIDE_PASSES_SAVED, NARROW_PASSES_ADDED = 5, 6
RAGGED_PASSES_ADDED = 12  # They count double where a pixel is not whole sectors of 32 bytes.
LAUNCHES_ADDED, STRIDED_LAUNCHES_ADDED = 40, 20  # A strided convolution's own gradients are slow, so it pays sooner.
OPERATIONS_PER_BYTE, EXACT_OPERATIONS_PER_BYTE = 200, 8  # These take as long as a byte of traffic.
LEAST_WORKSPACE = 2**24  # The sums over all pixels have few results, so they are slow unless they can be split.
SAMPLED = 16  # One in this many samples decides where the input is centred.
FULL_TILE = 64  # Tensor cores take as long over fewer channels than this.


class _Match(NamedTuple):
    """A product, the norm of its result, and their gradients."""

    product: Node
    bias: Value | None
    norm: Node
    backward: Node
    gradients: dict[str, Value]  # Of the product's "input", "weight" and "bias", where those are wanted.
    replaced: list[Node]


def _is_pointwise(node: Node) -> bool:
    """Whether a node multiplies each pixel or row of its input by one matrix, and may be run in any way."""
    if node.scope.engine or not node.scope.settings.allows_fusion:
        return False
    if isinstance(node.op, ConvForward):
        geometry = node.op.geometry
        has_one_tap = math.prod(node.inputs[1].spec.shape[2:]) == 1
        return has_one_tap and geometry.groups == 1 and geometry.padding == Geometry.plain(geometry.rank).padding
    return isinstance(node.op, Linear) and len(node.inputs[0].spec.shape) == 2


def _by_name(backward: Node, *names: str) -> dict[str, Value]:
    """Return the outputs of a `Backward`, given a name for each input of its forward op."""
    assert isinstance(backward.op, Backward)
    wanted = [name for name, needed in zip(names, backward.op.needs_grad, strict=False) if needed]
    return dict(zip(wanted, backward.outputs, strict=True))


def _is_gradient_of(node: Node, forward: Node) -> bool:
    op = node.op
    return isinstance(op, Backward) and op.forward == forward.op and not op.selected and not any(op.has_grad[1:])


class _Finder:
    """Finds the norms whose input, and the gradient of that input, nothing else reads."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.makers, self.users, self.results = graph.nodes, graph.makers(), graph.users(), {*graph.results}

    def _readers(self, value: Value) -> list[Node]:
        return [] if value in self.results else [self.nodes[position] for position in self.users[value]]

    def match(self, norm: Node) -> _Match | None:
        readers, product, bias = self._readers(norm.inputs[0]), self.makers.get(norm.inputs[0]), None
        if product is None or len(readers) != 2 or not _is_gradient_of(backward := readers[1], norm):
            return None
        if backward.inputs[:-1] != (*norm.inputs[:2], *norm.outputs[1:]):
            return None
        replaced, gradients = [norm, backward], dict[str, Value]()
        by_result = _by_name(backward, "result", "scale", "shift").get("result")
        if isinstance(product.op, BiasAdd) and by_result:
            (y, bias), readers = product.inputs, self._readers(by_result)
            if len(self._readers(y)) != 1 or len(readers) != 1 or not _is_gradient_of(readers[0], product):
                return None
            replaced += [product, *readers]
            product, gradients = self.makers.get(y), _by_name(readers[0], "result", "bias")
            by_result = gradients.pop("result", None)
        if by_result is None or product is None or not _is_pointwise(product) or not self._readers(by_result):
            return None
        for reader in self._readers(by_result):
            found = self._gradients(product, reader, by_result)
            if found is None or found.keys() & gradients.keys():
                return None
            gradients |= found
        if len(product.inputs) > 2:
            if bias is not None:
                return None
            bias = product.inputs[2]
        return _Match(product, bias, norm, backward, gradients, [*replaced, product, *self._readers(by_result)])

    def _gradients(self, product: Node, node: Node, by_result: Value) -> dict[str, Value] | None:
        """Return which of the product's gradients a node computes, or None if it does anything else."""
        (x, weight, *_), op = product.inputs, node.op
        if not isinstance(product.op, ConvForward):
            is_own = _is_gradient_of(node, product) and node.inputs == (x, weight, by_result)
            return _by_name(node, "input", "weight", "bias") if is_own else None
        if (op, node.inputs) == (ConvBackwardData(product.op.geometry, x.spec.shape), (by_result, weight)):
            return {"input": node.outputs[0]}
        if (op, node.inputs) == (ConvBackwardFilter(product.op.geometry, weight.spec.shape), (x, by_result)):
            return {"weight": node.outputs[0]}
        return None


def pays(product: Node, device: Device) -> bool:
    """Whether the rewrite saves time, by an estimate in bytes of traffic.

    The matrices of the gradient are too small for float16, and without tensor cores the added products cost too much.
    """
    y, (outputs, channels, *_) = product.outputs[0].spec, product.inputs[1].spec.shape
    limit, pixels = product.scope.settings.limit, y.size // outputs
    if y.dtype != BFLOAT16 or channels % 8 or outputs % 8 or (limit is not None and limit < LEAST_WORKSPACE):
        return False
    narrow_passes = RAGGED_PASSES_ADDED if channels % 16 else NARROW_PASSES_ADDED
    saved = y.dtype.itemsize * pixels * (WIDE_PASSES_SAVED * outputs - narrow_passes * channels)
    arithmetic = 2 * channels**2 * (2 * pixels / OPERATIONS_PER_BYTE + outputs / EXACT_OPERATIONS_PER_BYTE)
    is_strided = product.inputs[0].spec.size > pixels * channels
    if saved <= arithmetic + (STRIDED_LAUNCHES_ADDED if is_strided else LAUNCHES_ADDED) * LAUNCH_BYTES:
        return False
    x = Spec((pixels, channels), y.dtype)
    return is_claimed(Problem(WideMatmul(), (x.transposed((1, 0)), x)), device, product.scope)


def _pixels(x: Tensor) -> Tensor:
    """Return the matrix with a row for each pixel, and a column for each channel."""
    return x.transpose(0, *range(2, x.ndim), 1).reshape(-1, x.shape[1])


def _times(x: Tensor, matrix: Tensor, transposed: bool = False) -> Tensor:
    """Return each pixel times a matrix, or its transpose."""
    if x.ndim == 2:
        return apply(Matmul(), x, matrix.T if transposed else matrix)[0]
    geometry, shape = Geometry.plain(x.ndim - 2), (len(x), matrix.shape[1], *x.shape[2:])
    op = ConvForward(geometry) if transposed else ConvBackwardData(geometry, shape)
    return apply(op, x, matrix.reshape(*matrix.shape, *(1,) * geometry.rank))[0]


def _stored(x: Tensor) -> Tensor:
    """Return a value that is written where it is computed, so that the kernels which read it stay simple and alike."""
    return apply(Stored(), x)[0]


def _gram(pixels: Tensor) -> Tensor:
    """Return `pixelsᵀ pixels`. With few channels, several pixels share a row, and diagonal blocks are summed."""
    count, channels = pixels.shape
    side = channels * math.gcd(count, max(FULL_TILE // channels, 1))
    rows = pixels.reshape(-1, side)
    (whole,) = apply(WideMatmul(), rows.T, rows)
    first, *others = (whole[n : n + channels, n : n + channels] for n in range(0, side, channels))
    return sum(others, first)


class _NarrowNorm:
    """The maths. A value for each wide channel is a column, and one for each narrow channel is a row.

    The input is centred first, as its covariance would otherwise cancel. The centre is 0 unless a sample's mean is over
    twice its deviation, so most inputs stay exactly as they are. The mean that is left is at most 12 deviations.
    """

    def __init__(self, x: Tensor, weight: Tensor, eps: float, layer: Scope) -> None:
        self.eps, self.layer, self.axes = eps, layer, (0, *range(2, x.ndim))
        self.count, self.weight = x.size // x.shape[1], weight.reshape(weight.shape[:2])
        self.wide_weight = self.weight.astype(widened(x.dtype))
        moments = apply(Moments(self.axes), x[: ceil_div(len(x), SAMPLED)])
        self.centre = compute(lambda mean, var: expr.where(mean * mean > 4 * var, mean, 0), *moments, dtype=x.dtype)
        self.x = x - self.centre
        self.x_mean = self.x.sum(self.axes).reshape(1, -1) / self.count
        gram, scope = _gram(_pixels(self.x)), current_scope()
        with in_scope(scope._replace(settings=scope.settings._replace(precision="fp32"))):
            (self.y_times_x,) = apply(Matmul(), self.wide_weight, gram)
        self.y_mean = self._along_rows(self.x_mean)
        moments = self.y_mean, self._along_rows(self.y_times_x) / self.count
        self.variance = _stored(compute(lambda mean, square: expr.call("maximum", square - mean * mean, 0), *moments))

    def _along_rows(self, factors: Tensor) -> Tensor:
        return (self.wide_weight * factors).sum(1, keepdims=True)

    def _over_deviation(self, column: Tensor) -> Tensor:
        return compute(lambda v, var: v / expr.call("sqrt", var + self.eps), column.reshape(-1, 1), self.variance)

    def forward(self, bias: Tensor | None, scale: Tensor, shift: Tensor) -> list[Tensor]:
        """Return the outputs of `BatchNormTraining`."""
        with in_scope(self.layer):
            y = _times(self.x, self.weight, transposed=True)
        mean = self._along_rows(self.x_mean + self.centre.reshape(1, -1))
        mean = mean if bias is None else _stored(mean + bias.reshape(-1, 1))
        self.gain = _stored(self._over_deviation(scale))
        columns = self.y_mean, self.gain, shift, mean, self.variance
        *factors, mean, variance = (each.reshape(channel_shape(y.shape)) for each in columns)
        return [compute(lambda y, m, s, b: (y - m) * s + b, y, *factors, dtype=y.dtype), mean, variance]

    def backward(self, g: Tensor) -> dict[str, Tensor]:
        """Return the gradients. That of `y`, which is never formed, is `g gain - offset - (y - y_mean) slope`."""
        sum_g, (g_times_x,) = g.sum(self.axes).reshape(-1, 1), apply(WideMatmul(), _pixels(g).T, _pixels(self.x))
        sum_gy, gain = self._along_rows(g_times_x) - sum_g * self.y_mean, self.gain
        slope = gain * sum_gy / ((self.variance + self.eps) * self.count)
        g_part, y_part = g_times_x - sum_g * self.x_mean, self.y_times_x - self.y_mean * self.count * self.x_mean
        gained, sloped = (compute(operator.mul, self.wide_weight, each, dtype=g.dtype) for each in (gain, slope))
        # The constant comes from the rounded matrices, so that the gradient still sums to 0 over the batch.
        constant = (sloped * self.y_mean - gained * (sum_g / self.count)).sum(0).reshape(channel_shape(self.x.shape))
        through_x = _times(self.x, apply(Matmul(), self.weight.T, sloped)[0])
        with in_scope(self.layer):
            through_g = _times(g, gained)
        return {
            "input": compute(lambda a, b, c: a - b + c, through_g, through_x, constant, dtype=g.dtype),
            "weight": _stored((gain * g_part - slope * y_part).astype(g.dtype)),
            "bias": slope * 0,  # The norm takes any bias away again, but a NaN must still show.
            "scale": _stored(self._over_deviation(sum_gy)),
            "shift": sum_g,
        }


class _Rewriter:
    """Traces the new nodes. `renamed` has the new value for each old one."""

    def __init__(self, device: Device) -> None:
        self.device, self.trace = device, Trace()
        self.renamed: dict[Value, Value] = {}
        self.replacements: dict[Value, list[Node]] = {}  # By the first output of the node that they replace.

    def _tensor(self, value: Value) -> Tensor:
        return Tensor._traced(self.trace, value, self.device)

    @contextmanager
    def _replacing(self, node: Node, scope: Scope) -> Iterator[None]:
        self.trace.graph.nodes = self.replacements[node.outputs[0]] = []
        with untraced(), in_scope(scope):
            tracing.set(self.trace)
            yield

    def _rename(self, old: Value, new: Tensor) -> None:
        self.renamed[old] = self.trace.value_of(new.reshape(old.spec.shape).astype(old.spec.dtype))

    def rewrite(self, match: _Match) -> None:
        product, norm = match.product, match.norm
        assert isinstance(norm.op, BatchNormTraining)
        x, weight, scale, shift = map(self._tensor, (*product.inputs[:2], *norm.inputs[1:]))
        strides = (1, 1, *product.op.geometry.stride) if isinstance(product.op, ConvForward) else (1, 1)
        self.replacements |= {node.outputs[0]: [] for node in match.replaced}
        unlogged = product.scope._replace(log=None)  # A layer's `plans` are those of its own products alone.
        with self._replacing(norm, unlogged):
            pixels = x[tuple(slice(None, None, stride) for stride in strides)] if max(strides) > 1 else x
            maths = _NarrowNorm(pixels, weight, norm.op.eps, product.scope)
            outputs = maths.forward(self._tensor(match.bias) if match.bias else None, scale, shift)
            for old, new in zip(norm.outputs, outputs, strict=True):
                self._rename(old, new)
        with self._replacing(match.backward, unlogged):
            found = maths.backward(self._tensor(match.backward.inputs[-1]))
            if max(strides) > 1:
                ranges = tuple(range(0, size, stride) for size, stride in zip(x.shape, strides, strict=True))
                (found["input"],) = apply(Unslice(ranges, x.shape), _stored(found["input"]))
            for name, old in (match.gradients | _by_name(match.backward, "result", "scale", "shift")).items():
                if name in found:
                    self._rename(old, found[name])


def normalise_from_narrow_inputs(graph: Graph, device: Device) -> Graph:
    """Return the graph with each batch norm in training rewritten, where that pays."""
    if not device.supports(WideMatmul) or not any(type(node.op) is BatchNormTraining for node in graph.nodes):
        return graph
    graph = prune(graph)
    finder, rewriter = _Finder(graph), _Rewriter(device)
    for node in graph.nodes:
        if type(node.op) is BatchNormTraining and (match := finder.match(node)) and pays(match.product, device):
            rewriter.rewrite(match)
    nodes = graph.rewritten(lambda node: rewriter.replacements.get(node.outputs[0])).nodes
    graph = graph.with_nodes((node.reading(rewriter.renamed) for node in nodes), rewriter.renamed)
    return replace(graph, constants=graph.constants | rewriter.trace.graph.constants)
