"""Softmax and cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from minidl.core import expr, status
from minidl.core.arguments import is_integer
from minidl.core.conversion import as_array, operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.errors import ArgumentError, DTypeError, ShapeError
from minidl.core.graph import tracing
from minidl.core.op import Call, Composite, Gradients
from minidl.core.shapes import positions
from minidl.core.spec import FLOATS, INT64, INTEGERS, Array, Spec, widened
from minidl.core.tensor import Tensor
from minidl.ops.pointwise import exp, log, maximum, stop_gradient


def _shifted(x: Any, axis: int) -> Tensor:
    """Less the largest value, so that no exponential overflows, and in at least 32 bits."""
    (x,) = operands(x)
    return compute(lambda x, top: x - top, x, stop_gradient(x).max(axis, keepdims=True), dtype=widened(x.dtype))


def softmax(x: Any, axis: int = -1) -> Tensor:
    powers = exp(_shifted(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    shifted = _shifted(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


@dataclass(frozen=True)
class CrossEntropy(Composite):
    """From logits, and int64 labels with a class axis of size 1, to the loss and what its gradient reuses."""

    ignore_index: int

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        logits, labels = inputs
        wide, counted = widened(logits.dtype), labels != self.ignore_index
        top = logits.max(1, keepdims=True)
        shifted = compute(lambda x, top: x - top, logits, top, dtype=wide)
        total = exp(shifted).sum(1, keepdims=True)
        picked = compute(lambda x, at, label: expr.where(at.equals(label), x, 0), shifted, positions(logits, 1), labels)
        losses = compute(
            lambda counted, total, picked: expr.where(counted, expr.call("log", total) - picked, 0),
            *(counted, total, picked.sum(1, keepdims=True)),
        )
        count = maximum(counted.sum(), 1)
        return losses.sum() / count, top, total, count

    def keeps(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1, 3, 4, 5)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        logits, labels, top, total, count = (call.kept[position] for position in self.keeps())

        def formula(*terms: expr.Expr) -> expr.Expr:
            x, top, total, at, label, g = terms
            error = expr.call("exp", x - top) / total - at.equals(label)
            return expr.where(label.equals(self.ignore_index), 0, error * g)

        terms = (logits, top, total, positions(logits, 1), labels, outputs[0] / count)
        return [compute(formula, *terms, dtype=logits.dtype), None]


def _out_of_range(classes: int) -> str:
    return f"cross_entropy got the label {{value}}, but {classes} classes are labelled 0 to {classes - 1}."


def _check_on_host(labels: Array, classes: int, ignore_index: int) -> None:
    bad = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
    if bad.size:
        raise ArgumentError(_out_of_range(classes).format(value=bad[0]))


def cross_entropy(logits: Any, labels: Any, *, ignore_index: int = -100) -> Tensor:
    """The mean negative log-likelihood of integer labels under softmax(logits), in at least 32 bits.

    Logits are (batch, classes) with labels (batch,), or per pixel (batch, classes, ...) with labels (batch, ...).
    Labels equal to `ignore_index` do not count; if none counts, the loss is 0.
    """
    if not is_integer(ignore_index):
        raise ArgumentError(f"ignore_index must be a whole number, but got {ignore_index!r}.")
    given = labels if isinstance(labels, Tensor) else as_array(labels)
    logits, labels = operands(logits, given)
    if logits.dtype not in FLOATS or labels.dtype not in INTEGERS:
        raise DTypeError(
            f"cross_entropy takes float logits and integer labels, but got {logits.dtype} and {labels.dtype}."
        )
    if logits.ndim == 1 and labels.size == 1:
        logits, labels = logits.reshape(1, -1), labels.reshape(1)
    if logits.ndim < 2 or labels.shape != (logits.shape[0], *logits.shape[2:]):
        raise ShapeError(
            f"logits of shape (batch, classes, ...) go with labels of shape (batch, ...), holding class numbers, "
            f"but got {logits.shape} and {labels.shape}."
        )
    classes, labels, trace = logits.shape[1], labels.astype(INT64), tracing.get()
    check = partial(_check_on_host, classes=classes, ignore_index=ignore_index)
    if isinstance(given, Tensor):
        if trace is not None and given._value is not None:
            trace.host_checks.append((given._value, check))
        bad = compute(lambda label: ((label < 0) | (label >= classes)) & ~label.equals(ignore_index), labels)
        status.forbid(bad, labels, _out_of_range(classes))
    else:
        check(given)
    return apply(CrossEntropy(int(ignore_index)), logits, labels.reshape(logits.shape[0], 1, *logits.shape[2:]))[0]
