"""The losses and accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core.conversion import as_array, operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.shapes import positions, snapshot
from minidl.core.tensor import Tensor
from minidl.core.value_bounds import may_hold
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, require_floats, widened
from minidl.ir.spec import Spec
from minidl.ops.activations import soft_plus
from minidl.ops.gathering import gather, taken
from minidl.ops.indexing import checked_integers
from minidl.ops.pointwise import exp, maximum, stop_gradient, where
from minidl.ops.softmax import largest, log_softmax
from minidl.support.arguments import flag, integer, is_integer, one_of, real
from minidl.support.errors import ArgumentError, DTypeError, ShapeError

REDUCTIONS = ("mean", "sum", "none")
USUALLY_IGNORED = -100


def _loss_spec(logits: Spec, labels: Spec, reduction: str) -> Spec:
    require_floats("cross-entropy", logits.dtype)
    if len(logits.shape) < 2 or labels.shape != (logits.shape[0], 1, *logits.shape[2:]):
        raise ShapeError(f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}.")
    return Spec(labels.shape if reduction == "none" else (), widened(logits.dtype))


def _is_label(position: expr.Expr, label: expr.Expr) -> expr.Expr:
    """Return whether they are equal, in 32 bits: the instructions for a logit take as long as reading it."""
    return position.cast(INT32).equals(label.cast(INT32))


@dataclass(frozen=True)
class CrossEntropy(Op):
    """From logits, and int64 labels with a class axis of size 1, to the loss.

    For its gradient it also gives each position's largest logit and sum of exponentials, and how many labels count.
    """

    family = "reduce"
    ignore_index: int
    reduction: str
    masks: bool  # Whether any label may be ignored.

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        logits, labels = inputs
        loss = _loss_spec(logits, labels, self.reduction)
        return loss, Spec(labels.shape, logits.dtype), Spec(labels.shape, loss.dtype), Spec((), INT64)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        logits, labels = inputs
        wide, counted = widened(logits.dtype), labels != self.ignore_index
        top = largest(logits, 1)
        shifted = compute(lambda x, top: x - top, logits, top, dtype=wide)
        total = exp(shifted).sum(1, keepdims=True)
        picked = compute(
            lambda x, at, label: expr.where(_is_label(at, label), x, 0), shifted, positions(logits, 1), labels
        )
        losses = compute(
            lambda counted, total, picked: expr.where(counted, expr.call("log", total) - picked, 0),
            *(counted, total, picked.sum(1, keepdims=True)),
        )
        count = maximum(counted.sum(), 1)
        loss = losses if self.reduction == "none" else losses.sum()
        return loss / count if self.reduction == "mean" else loss, top, total, count

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1, 3, 4, 5)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or self.masks

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        logits, labels, top, total, count = (call.saved[position] for position in self.saves())

        def formula(*terms: expr.Expr) -> expr.Expr:
            x, top, total, at, label, g = terms
            probability = expr.call("exp", x - top) * (1 / total)
            g = expr.where(label.equals(self.ignore_index), 0, g)
            return expr.unless_zero(g, expr.where(_is_label(at, label), probability - 1, probability) * g)

        g = outputs[0] / count if self.reduction == "mean" else outputs[0]
        return [compute(formula, logits, top, total, positions(logits, 1), labels, g, dtype=logits.dtype), None]


@dataclass(frozen=True)
class WeightedCrossEntropy(Op):
    """`CrossEntropy`'s loss with smoothed labels, or with a weight for each class as a third input, or both."""

    family = "reduce"
    ignore_index: int
    reduction: str
    masks: bool  # Whether any label may be ignored, or any weight may be 0.
    smoothing: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (_loss_spec(inputs[0], inputs[1], self.reduction),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        logits, labels, *weight = inputs
        classes, wide, smoothing = logits.shape[1], widened(logits.dtype), self.smoothing
        weights = weight[0].astype(wide).reshape(classes, *(1,) * (logits.ndim - 2)) if weight else 1.0
        chosen, counted = positions(logits, 1) == labels, labels != self.ignore_index

        def term(log_p: expr.Expr, chosen: expr.Expr, weight: expr.Expr) -> expr.Expr:
            loss = expr.where(chosen, log_p * (smoothing - 1), 0)  # Another class may have a logit of -inf.
            return _weighted(weight, loss - log_p * (smoothing / classes) if smoothing else loss)

        losses = compute(term, log_softmax(logits, 1), chosen, weights).sum(1, keepdims=True)
        losses = compute(lambda counted, loss: expr.where(counted, loss, 0), counted, losses, masks=self.masks)
        if self.reduction != "mean":
            return [_reduced(losses, self.reduction)]
        total = where(chosen & counted, weights, 0).sum() if weight else counted.sum()
        return [losses.sum() / where(total == 0, 1, total)]

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or self.masks


def _labelled(name: str, logits: Any, labels: Any, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return the logits as (batch, classes, ...), and checked int64 labels as (batch, 1, ...)."""
    if not is_integer(ignore_index):
        raise ArgumentError(f"ignore_index must be a whole number, but got {ignore_index!r}.")
    given = labels if isinstance(labels, Tensor) else as_array(labels)
    logits, labels = operands(logits, given)
    if logits.dtype not in FLOATS or labels.dtype not in INTEGERS:
        soft = " Soft labels have the shape of the logits." if name == "cross_entropy" else ""
        raise DTypeError(
            f"{name} takes float logits and integer labels, but got {logits.dtype} and {labels.dtype}.{soft}"
        )
    if logits.ndim == 1 and labels.size == 1:
        logits, labels = logits.reshape(1, -1), labels.reshape(1)
    if logits.ndim < 2 or labels.shape != (logits.shape[0], *logits.shape[2:]):
        raise ShapeError(
            f"logits of shape (batch, classes, ...) go with labels of shape (batch, ...), holding class numbers, "
            f"but got {logits.shape} and {labels.shape}."
        )
    classes = logits.shape[1]
    message = f"{name} got the label {{value}}, but {classes} classes are labelled 0 to {classes - 1}."
    labels = checked_integers(given, labels, range(classes), message, int(ignore_index))
    return logits, labels.reshape(logits.shape[0], 1, *logits.shape[2:])


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if one_of("reduction", reduction, REDUCTIONS) == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _weighted(weight: expr.Expr, loss: expr.Expr) -> expr.Expr:
    """Return the product, in which a weight of 0 drops a loss that is not finite, and keeps its gradient elsewhere."""
    return weight * expr.where(weight.equals(0) & ~expr.is_finite(loss), 0, loss)


def _are_soft(logits: Any, labels: Any) -> bool:
    labels = labels if isinstance(labels, Tensor) else as_array(labels)
    return labels.dtype in FLOATS and labels.ndim > 0 and labels.shape == np.shape(logits)


def _class_weights(weight: Any, scores: Tensor, axis: int) -> Tensor:
    weights = operands(scores, weight)[1]
    if weights.shape != (classes := scores.shape[axis],):
        raise ShapeError(f"weight needs one value for each of the {classes} classes, but has shape {weights.shape}.")
    return weights


def _soft_cross_entropy(logits: Any, labels: Any, weight: Any, smoothing: float) -> Tensor:
    """Return each position's loss. A class of probability 0 may have a logit of -inf."""
    x, targets = _compared("cross_entropy", logits, labels)
    axis = min(x.ndim - 1, 1)
    weights = 1.0 if weight is None else _class_weights(weight, x, axis).reshape(-1, *(1,) * (x.ndim - axis - 1))

    def term(log_p: expr.Expr, target: expr.Expr, weight: expr.Expr, kept: expr.Expr, spread: expr.Expr) -> expr.Expr:
        return _weighted(weight * (target * kept + spread), -log_p)

    shares = 1 - smoothing, smoothing / max(x.shape[axis], 1)
    return compute(term, log_softmax(x, axis), targets, weights, *shares, dtype=widened(x.dtype), masks=True).sum(axis)


def cross_entropy(
    logits: Any,
    labels: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of integer labels under softmax(logits), in at least 32 bits.

    Logits are (batch, classes) with labels (batch,), or per pixel (batch, classes, ...) with labels (batch, ...).
    `weight` has one value for each class, and the mean then divides by the labels' weights. `label_smoothing` spreads
    that share of each label evenly over the classes. Labels equal to `ignore_index`, or else to -100, do not count;
    if none counts, the loss is 0. Soft labels are each class's probability, in the shape of the logits, and their
    mean is a plain one. `reduction` is "mean", "sum" or "none", here and in the other losses.
    """
    smoothing = real("label_smoothing", label_smoothing, most=1)
    if _are_soft(logits, labels):
        if ignore_index is not None:
            raise ArgumentError("soft labels have no ignore_index. Give a sample that should not count all zeros.")
        return _reduced(_soft_cross_entropy(logits, labels, weight, smoothing), reduction)
    given_labels, given_weight, is_given = labels, weight, ignore_index is not None
    ignore_index = USUALLY_IGNORED if ignore_index is None else ignore_index
    if weight is not None:
        logits, weight = operands(logits, weight)
    logits, labels = _labelled("cross_entropy", logits, labels, ignore_index)
    masks = is_given or may_hold(given_labels, ignore_index)
    options = int(ignore_index), one_of("reduction", reduction, REDUCTIONS)
    if weight is not None or smoothing:
        weights = [] if weight is None else [snapshot(_class_weights(weight, logits, 1))]
        masks = masks or (weight is not None and may_hold(given_weight, 0))
        (loss,) = apply(WeightedCrossEntropy(*options, masks, smoothing), logits, labels, *weights)
    else:
        loss = apply(CrossEntropy(*options, masks), logits, labels)[0]
    return loss.reshape(np.shape(given_labels)) if reduction == "none" else loss


def nll_loss(
    log_probs: Any, labels: Any, weight: Any = None, *, ignore_index: int = USUALLY_IGNORED, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy` of integer labels, from log-probabilities such as those of `log_softmax`."""
    shape, (log_probs, labels) = np.shape(labels), _labelled("nll_loss", log_probs, labels, ignore_index)
    counted = labels != ignore_index
    classes = where(counted, labels, 0)
    weights = where(counted, 1.0 if weight is None else taken(_class_weights(weight, log_probs, 1), classes), 0)
    picked = gather(log_probs, (1,), classes)
    losses = compute(lambda weight, x: _weighted(weight, -x), weights, picked, dtype=widened(picked.dtype))
    if reduction != "mean":
        return _reduced(losses.reshape(shape), reduction)
    total = weights.sum()
    return losses.sum() / where(total == 0, 1, total)


def _compared(name: str, x: Any, target: Any) -> list[Tensor]:
    x, target = operands(x, target)
    require_floats(name, x.dtype)
    if x.shape != target.shape:  # Broadcasting (n, 1) against (n,) would compare every pair, and still train a little.
        raise ShapeError(f"{name} compares tensors of one shape, but got {x.shape} and {target.shape}. Reshape one.")
    return [x, target]


def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, weight: Any = None, *, pos_weight: Any = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of targets between 0 and 1 under sigmoid(logits), without overflow.

    `weight` scales each loss, and `pos_weight` only its positive part. Both broadcast against the logits.
    """

    def loss(x: expr.Expr, target: expr.Expr, weight: expr.Expr, positive: expr.Expr) -> expr.Expr:
        target = target.cast(x.dtype)
        return _weighted(weight, _weighted(positive * target, soft_plus(-x)) + _weighted(1 - target, soft_plus(x)))

    x, targets = _compared("binary_cross_entropy_with_logits", logits, targets)
    weights = [1.0 if each is None else each for each in (weight, pos_weight)]
    masks = weight is not None and may_hold(weight, 0)
    losses = compute(loss, x, targets, *weights, dtype=widened(x.dtype), masks=masks)
    if losses.shape != x.shape:
        raise ShapeError(f"weight and pos_weight must broadcast to the logits' shape {x.shape}, not {losses.shape}.")
    return _reduced(losses, reduction)


def mse_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> Tensor:
    """The squared difference of two tensors of one shape."""
    x, y = _compared("mse_loss", predictions, targets)
    return _reduced(compute(lambda x, y: (x - y) * (x - y), x, y, dtype=widened(x.dtype)), reduction)


def l1_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute difference of two tensors of one shape."""
    x, y = _compared("l1_loss", predictions, targets)
    return _reduced(compute(lambda x, y: expr.call("abs", x - y), x, y, dtype=widened(x.dtype)), reduction)


def _huber(name: str, predictions: Any, targets: Any, delta: float, slope: float) -> Tensor:
    """Return a parabola in the difference up to `delta`, which goes on as a straight line of this slope."""

    def loss(x: expr.Expr, y: expr.Expr, delta: expr.Expr, slope: expr.Expr) -> expr.Expr:
        size = expr.call("abs", x - y)
        return slope * expr.where(size < delta, (x - y) * (x - y) / (2 * delta), size - delta / 2)

    x, y = _compared(name, predictions, targets)
    return compute(loss, x, y, delta, slope, dtype=widened(x.dtype))


def huber_loss(predictions: Any, targets: Any, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and beyond it a straight line of slope `delta`."""
    if not (delta := real("delta", delta)):
        raise ArgumentError("delta must be above 0. For the absolute difference, use l1_loss.")
    return _reduced(_huber("huber_loss", predictions, targets, delta, delta), reduction)


def smooth_l1_loss(predictions: Any, targets: Any, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta`, so that its straight part has a slope of 1."""
    return _reduced(_huber("smooth_l1_loss", predictions, targets, real("beta", beta), 1.0), reduction)


def kl_div(log_probs: Any, targets: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`targets * (log(targets) - log_probs)`, which is 0 where a target is. `log_target` says that they are logarithms.

    `reduction="batchmean"` gives the Kullback-Leibler divergence, averaged over the batch. As in PyTorch, "mean" also
    divides by the number of classes.
    """

    def loss(log_q: expr.Expr, target: expr.Expr) -> expr.Expr:
        p, log_p = (expr.call("exp", target), target) if log_target else (target, expr.call("log", target))
        return _weighted(p, log_p - log_q)

    log_target, (x, targets) = flag("log_target", log_target), _compared("kl_div", log_probs, targets)
    losses = compute(loss, x, targets, dtype=widened(x.dtype), masks=True)
    if one_of("reduction", reduction, (*REDUCTIONS, "batchmean")) == "batchmean":
        return losses.sum() / (len(x) if x.ndim else 1)
    return _reduced(losses, reduction)


def accuracy(logits: Any, labels: Any, k: int = 1, *, ignore_index: int = USUALLY_IGNORED) -> Tensor:
    """The share of labels that are among their `k` largest logits, with shapes as for `cross_entropy`.

    Of equal logits the first ranks higher, and a sample with a NaN among its logits is wrong.
    """
    k = integer("k", k)
    logits, labels = _labelled("accuracy", logits, labels, ignore_index)
    logits, at, counted = stop_gradient(logits), positions(logits, 1), labels != ignore_index

    def rank(x: expr.Expr, own: expr.Expr, at: expr.Expr, label: expr.Expr) -> expr.Expr:
        return expr.where(x.equals(x), ((x > own) | (x.equals(own) & (at < label))).cast(at.dtype), k)

    own = where(at == labels, logits, 0).sum(1, keepdims=True)
    right: Tensor = (compute(rank, logits, own, at, labels).sum(1, keepdims=True) < k) & counted
    return right.sum().astype(FLOAT32) / maximum(counted.sum(), 1)
