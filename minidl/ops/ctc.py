"""Connectionist temporal classification, from Graves et al. (2006): a loss for labels that are not aligned in time."""

import functools
import math
from typing import Any

from minidl.core import shapes, status
from minidl.core.conversion import operands
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import INT64, Array, require_floats, widened
from minidl.ir.expr import Expr
from minidl.ops.control import scan
from minidl.ops.creation import counting
from minidl.ops.cumulative import cumsum
from minidl.ops.gathering import gather, taken
from minidl.ops.indexing import checked_integers, integers
from minidl.ops.losses import REDUCTIONS
from minidl.ops.manipulation import stack
from minidl.ops.padding import pad
from minidl.ops.pointwise import maximum, stop_gradient, where
from minidl.ops.statistics import logsumexp
from minidl.support.arguments import flag, integer, one_of
from minidl.support.errors import ArgumentError, ShapeError

IMPOSSIBLE = -1e30  # This stands for the logarithm of 0, as the difference of two infinities would be NaN.


def _lengths(name: str, given: Any, x: Tensor, most: int) -> Tensor:
    """Return a length for each sample, as a column."""
    if isinstance(given, list | tuple) and given and all(isinstance(each, Tensor) for each in given):
        given = stack(given)
    if (given := integers(name, given)).size != x.shape[1] or given.ndim > 1:
        raise ShapeError(f"{name} has a number for each of the {x.shape[1]} samples, but got shape {given.shape}.")
    return checked_integers(given, x, range(most + 1), f"{name} must be 0 to {most}, but got {{value}}.").reshape(-1, 1)


def _in_rows(targets: Tensor, lengths: Tensor, width: int) -> Tensor:
    """Return concatenated targets with a row for each sample."""
    total = lengths.sum()
    status.forbid(total != targets.size, total, f"target_lengths add up to {{value}}, for {targets.size} targets.")
    starts = cumsum(lengths, 0) - lengths
    return taken(targets, (starts + counting(width, targets._device)) % max(targets.size, 1))


def _states(x: Tensor, targets: Tensor | Array, target_lengths: Any, blank: int) -> tuple[Tensor, Tensor]:
    """Return the class of each state, which is a label or one of the blanks around them, and the labels' numbers."""
    (steps, batch, classes), labels = x.shape, operands(x, targets)[1].astype(INT64)
    if labels.ndim != 1 and (labels.ndim != 2 or len(labels) != batch):
        raise ShapeError(f"targets are ({batch}, length), or all in one vector, but got shape {labels.shape}.")
    lengths = _lengths("target_lengths", target_lengths, x, labels.shape[-1])
    if labels.ndim == 1:  # More labels than steps have no alignment, so rows of that length are enough.
        labels = _in_rows(labels, lengths, min(labels.size, steps))
    counts = shapes.positions(labels, 1) < lengths
    message = f"ctc_loss got the label {{value}}, but labels are 0 to {classes - 1}, and never the blank {blank}."
    status.forbid(counts & ((labels < 0) | (labels >= classes) | (labels == blank)), labels, message)
    pairs = pad(where(counts, labels, blank)[..., None], ((0, 0), (0, 0), (1, 0)), constant_values=blank)
    return pad(pairs.reshape(batch, 2 * labels.shape[1]), ((0, 0), (0, 1)), constant_values=blank), lengths


def _earlier(x: Tensor, distance: int, filling: float) -> Tensor:
    """Return, for each state, the value of the one that is some distance before it."""
    return pad(x, ((0, 0), (distance, 0)), constant_values=filling)[:, : x.shape[1]]


def _advanced(is_live: Expr, score: Expr, top: Expr, *ways: Expr) -> Expr:
    total = functools.reduce(Expr.__add__, [expr.call("exp", way - top) for way in ways])
    return expr.where(is_live, expr.call("log", total) + top + score, ways[0])


def _log_likelihoods(x: Tensor, states: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Sum over the alignments a step at a time. A path stays, moves on, or skips a blank between different labels."""
    wide, may_skip = widened(x.dtype), states != _earlier(states, 2, 0)
    is_live = shapes.positions(x, 0) < input_lengths
    scores = where(is_live, maximum(gather(x, (2,), states[None]).astype(wide), IMPOSSIBLE), 0)

    def step(paths: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        ways = paths, _earlier(paths, 1, IMPOSSIBLE), where(may_skip, _earlier(paths, 2, IMPOSSIBLE), IMPOSSIBLE)
        top = stop_gradient(functools.reduce(maximum, ways))  # It cancels, so its gradient would only cost time.
        return compute(_advanced, *now, top, *ways), None

    places = shapes.broadcast_to(shapes.positions(states, 1), states.shape)
    paths, _ = scan(step, where(places == 0, 0, IMPOSSIBLE).astype(wide), (is_live, scores))
    is_end = (places == 2 * target_lengths) | (places == 2 * target_lengths - 1)
    return logsumexp(where(is_end, paths, IMPOSSIBLE), 1)


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-likelihood of label sequences, summed over all their alignments to the steps.

    `log_probs` is (steps, batch, classes), as from `log_softmax`. `targets` is (batch, length), padded with anything,
    or all the samples' labels in one vector. "mean" first divides each loss by its target's length. A target that does
    not fit into its input has an infinite loss, or 0 with `zero_infinity`, and no gradient.
    """
    given = integers("ctc_loss's targets", targets)
    x, reduction = operands(log_probs, given)[0], one_of("reduction", reduction, REDUCTIONS)
    require_floats("ctc_loss", x.dtype)
    if x.ndim not in (2, 3):
        raise ShapeError(f"log_probs is (steps, batch, classes), or (steps, classes), but got shape {x.shape}.")
    if integer("blank", blank, least=0) >= x.shape[-1]:
        raise ArgumentError(f"blank must be one of the {x.shape[-1]} classes, but got {blank}.")
    batched, given = (x, given) if x.ndim == 3 else (x[:, None], given.reshape(1, given.size))
    states, lengths = _states(batched, given, target_lengths, blank)
    found = _log_likelihoods(batched, states, _lengths("input_lengths", input_lengths, batched, len(x)), lengths)
    losses = where(found < IMPOSSIBLE / 2, 0 if flag("zero_infinity", zero_infinity) else math.inf, -found)
    if reduction == "none":
        return losses.reshape(x.shape[1:-1])
    return losses.sum() if reduction == "sum" else (losses / maximum(lengths[:, 0], 1)).mean()
