"""The ops with a decomposition that ONNX has an operator for. Any other is written as its decomposition."""

import math
from typing import Any

import numpy as np

from minidl.core.reductions import Mean
from minidl.ir.dtypes import FLOAT32, INT32, widened
from minidl.ir.graph import Node
from minidl.layers import BatchNorm
from minidl.onnx.exporter.primitive_ops import convolution, reduced, reshaped, translate
from minidl.onnx.exporter.tracing import Term, batch_dependent
from minidl.onnx.exporter.writer import Writer
from minidl.onnx.operators.recurrent import GATES
from minidl.ops.activations import Erf, Gelu, HardSwish, LeakyRelu, PRelu, Relu6
from minidl.ops.batch_norm import BatchNormInference
from minidl.ops.convolution import ConvBackwardData, ConvForward
from minidl.ops.dense import BiasAdd, Linear
from minidl.ops.normalisation import LayerNorm, LocalResponseNorm
from minidl.ops.recurrent import CELLS, Recurrence
from minidl.ops.softmax import LogSoftmax, Softmax


def has_operator(node: Node) -> bool:
    """Whether a node is written whole. Runtimes have most of these operators in float32 alone."""
    op, rank = node.op, len(node.inputs[0].spec.shape)
    if isinstance(op, Erf | Gelu | Recurrence):
        return True
    if type(op) not in translate.registry or any(x.spec.dtype != FLOAT32 for x in node.inputs):
        return False
    if isinstance(op, Softmax | LogSoftmax):
        return len(op.axes) == 1
    if isinstance(op, LayerNorm):
        return len(op.shape) < rank
    if isinstance(op, LocalResponseNorm):
        return rank == 4 and op.before == op.after and min(op.alpha, op.beta, op.k) > 0
    return True


def _same_at_any_batch(term: Term, attribute: str) -> Any:
    if len({getattr(op, attribute) for op in term.ops}) > 1:
        raise batch_dependent(f"the {attribute} of {term.op.name} differs between batch sizes")
    return getattr(term.op, attribute)


def _operands(term: Term, w: Writer) -> list[str]:
    return [w[arg] for arg in term.args]


@translate.register
def _relu6(op: Relu6, term: Term, w: Writer) -> str:
    return w.node("Clip", *_operands(term, w), w.constant(0, FLOAT32), w.constant(6, FLOAT32))


@translate.register
def _same_name(op: HardSwish | PRelu, term: Term, w: Writer) -> str:
    return w.node(op.name, *_operands(term, w))


@translate.register
def _leaky_relu(op: LeakyRelu, term: Term, w: Writer) -> str:
    return w.node("LeakyRelu", *_operands(term, w), alpha=_same_at_any_batch(term, "negative_slope"))


@translate.register
def _error_function(op: Erf | Gelu, term: Term, w: Writer) -> str:
    """Write Erf, or GELU in the form that runtimes look for, as this opset has no operator for it."""
    x = w.cast(w[term.args[0]], term.dtype, wide := widened(term.dtype))
    if isinstance(op, Erf):
        return w.cast(w.node("Erf", x), wide, term.dtype)
    root, one, half = (w.constant(number, wide) for number in (math.sqrt(2), 1, 0.5))
    doubled = w.node("Mul", x, w.node("Add", w.node("Erf", w.node("Div", x, root)), one))
    return w.cast(w.node("Mul", doubled, half), wide, term.dtype)


@translate.register
def _softmax(op: Softmax | LogSoftmax, term: Term, w: Writer) -> str:
    return w.node(op.name, *_operands(term, w), axis=_same_at_any_batch(term, "axes")[0])


@translate.register
def _mean(op: Mean, term: Term, w: Writer) -> str:
    axes = _same_at_any_batch(term, "axes")
    if axes and axes == tuple(range(2, len(term.shape))):
        return w.node("GlobalAveragePool", *_operands(term, w))
    return reduced("ReduceMean", w[term.args[0]], axes, w)


@translate.register
def _batch_norm(op: BatchNormInference, term: Term, w: Writer) -> str:
    momentum = next((each.momentum for each in term.scope.layers if isinstance(each, BatchNorm)), 0.1)
    eps = _same_at_any_batch(term, "eps")
    return w.node("BatchNormalization", *_operands(term, w), epsilon=eps, momentum=1 - momentum)


@translate.register
def _layer_norm(op: LayerNorm, term: Term, w: Writer) -> str:
    settings = {"axis": op.axes(len(term.shape))[0], "epsilon": _same_at_any_batch(term, "eps")}
    place = term.siblings.index(term)  # The statistics are asked of a node of their own, which is usually dropped.
    return w.several(3 if place else 1, "LayerNormalization", *_operands(term, w), **settings)[place]


@translate.register
def _local_response_norm(op: LocalResponseNorm, term: Term, w: Writer) -> str:
    before, alpha, beta, k = (_same_at_any_batch(term, name) for name in ("before", "alpha", "beta", "k"))
    return w.node("LRN", *_operands(term, w), size=2 * before + 1, alpha=alpha, beta=beta, bias=k)


@translate.register
def _bias_add(op: BiasAdd, term: Term, w: Writer) -> str:
    y, bias = term.args
    if isinstance(y.op, ConvForward | ConvBackwardData):
        return convolution(y.op, y, w, w[bias])
    return w.node("Add", w[y], w.node("Reshape", w[bias], w.constant([-1] + [1] * (len(y.shape) - 2))))


@translate.register
def _linear(op: Linear, term: Term, w: Writer) -> str:
    x, *parameters = _operands(term, w)
    if len(term.shape) == 2:
        return w.node("Gemm", x, *parameters, transB=1)
    rows = w.node("Flatten", x, axis=len(term.shape) - 1)
    return reshaped(w.node("Gemm", rows, *parameters, transB=1), term, w)


@translate.register
def _recurrence(op: Recurrence, term: Term, w: Writer) -> str:
    (x, *weights), biases, states, lengths = op.operands(term.args)
    cell, gates, axis_0 = op.cell, CELLS[op.cell].gates, w.constant([0])

    def stacked(each: Term) -> str:
        """Return a weight or a bias with its gates in ONNX's order, and an axis for the direction."""
        name = w.cast(w[each], each.dtype, x.dtype)
        if gates > 1:
            parts = w.several(gates, "Split", name, num_outputs=gates, axis=0)
            name = w.node("Concat", *(parts[n] for n in np.argsort(GATES[cell])), axis=0)
        return w.node("Unsqueeze", name, axis_0)

    settings: dict[str, Any] = {"hidden_size": weights[1].shape[1], "direction": "reverse" if op.reverse else "forward"}
    if cell in ("gru", "relu"):
        settings |= {"linear_before_reset": 1} if cell == "gru" else {"activations": ["Relu"]}
    y, *lasts = w.several(
        1 + len(states),
        cell.upper() if gates > 1 else "RNN",
        w[x],
        *map(stacked, weights),
        w.node("Concat", *map(stacked, biases), axis=1) if biases else "",
        w.cast(w[lengths[0]], lengths[0].dtype, INT32) if lengths else "",
        *(w.node("Unsqueeze", w.cast(w[state], state.dtype, x.dtype), axis_0) for state in states),
        **settings,
    )
    if not (place := term.siblings.index(term)):
        return w.node("Squeeze", y, w.constant([1]))
    last = w.cast(w.node("Squeeze", lasts[place - 1], axis_0), x.dtype, term.dtype)
    if not lengths:
        return last
    empty = w.node("Equal", w.node("Unsqueeze", w[lengths[0]], w.constant([1])), w.constant(0, lengths[0].dtype))
    return w.node("Where", empty, w[states[place - 1]], last)  # Runtimes give zeros for a sequence of no steps.
