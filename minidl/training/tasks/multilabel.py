"""Any number of labels for each sample."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import FLOAT32, INT64, UINT8, Array
from minidl.support.text import listed
from minidl.training.tasks.base import Task, mean_ratio, rarity_weights, rounded

THRESHOLD = 0.5  # A sample is given each label that is likelier than this.


class Multilabel(Task, frozen=True, tag="multilabel"):
    """A summary is each label's probability. `f1` is a mean over the labels, and `accuracy` needs all to be right."""

    headline: ClassVar[str] = "f1"
    guess: ClassVar[str] = "always giving every label"  # No other fixed answer has a higher F1.

    weights: tuple[float, ...] = ()  # The weight in the loss of each label's presence, against its absence.

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.classes):
            raise ValueError("its labels and their weights differ in number")

    @classmethod
    def fitted(cls, training: Samples, own_loss: bool) -> Self:
        counts = training.labels.sum(0, INT64)
        return cls(training.class_names, tuple(rarity_weights(counts, len(training) - counts).tolist()))

    def describe(self) -> str:
        return f"any of {len(self.classes):,} labels: {listed(self.classes)}"

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = np.array(self.weights, FLOAT32)
        return ops.binary_cross_entropy_with_logits(outputs.astype(FLOAT32), labels.astype(FLOAT32), pos_weight=weights)

    def predictions(self, outputs: Tensor) -> Tensor:
        return ops.sigmoid(outputs.astype(FLOAT32))

    def tallies(self, summaries: Array, labels: Any) -> Array:
        predicted, true = summaries > THRESHOLD, labels > 0
        all_right = np.broadcast_to((predicted == true).all(1, keepdims=True), true.shape)
        return np.stack([predicted & true, predicted, true, all_right, np.ones_like(true)], 1)

    def metrics(self, sums: Array) -> dict[str, float]:
        right, predicted, true, all_right, count = sums
        return {"f1": mean_ratio(2 * right, predicted + true), "accuracy": float(all_right[0] / count[0])}

    def guessed(self, summaries: Array, labels: Any) -> Array:
        return np.broadcast_to(labels.any(0), summaries.shape)

    def predicted(self, summaries: Array) -> Array:
        return (summaries > THRESHOLD).astype(UINT8)

    def errors(self, summaries: Array, labels: Any) -> Array:
        return np.asarray(np.where(self.predicted(summaries) == labels, 0, np.abs(summaries - labels)).sum(1))

    def merit(self, summaries: Array, labels: Any) -> float:
        """The F1 of a few samples moves in large steps, so the Brier loss decides."""
        return -float(np.average(np.square(summaries - labels), weights=np.where(labels, self.weights, 1)))

    def class_counts(self, summaries: Array, labels: Any) -> Array:
        return np.asarray(self.tallies(summaries, labels)[:, :3].sum(0))

    def _given(self, probabilities: Array) -> list[str]:
        return [self.classes[number] for number in np.flatnonzero(probabilities > THRESHOLD)]

    def mistake(self, summary: Array, label: Any) -> str:
        true, predicted = ("; ".join(self._given(each)) or "no label" for each in (label, summary))
        return f"{true}, taken for {predicted}"

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        probabilities, given = dict(zip(self.classes, rounded(prediction), strict=True)), self._given(prediction)
        words = ", ".join(f"{name} {probabilities[name]:.1%}" for name in given) or "no label"
        return {"labels": given, "probabilities": probabilities}, words

    def columns(self, predictions: Array) -> dict[str, Sequence[Any]]:
        each = self._probability_columns(predictions)
        return {"prediction": ["; ".join(self._given(row)) for row in predictions], **each}

    def explanation(self) -> str:
        return f"logits (batch, {self.outputs}), each for a sigmoid; the metadata's `classes` names them"
