"""One class for each sample."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from minidl import ops
from minidl.core.shapes import positions
from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from minidl.training.tasks.base import Task, rarity_weights, rounded

SHOWN = 3  # A prediction in words names this many classes.
MOST_COLUMNS = 50  # With more classes, a table gets only the probability of the predicted one.


class Classification(Task, frozen=True, tag="classification"):
    """A summary is the likeliest class, its probability, and the Brier loss of all the probabilities."""

    headline: ClassVar[str] = "accuracy"
    guess: ClassVar[str] = "always guessing the commonest class"

    weights: tuple[float, ...] = ()  # Each class's weight in the loss, if they are uneven.

    def __post_init__(self) -> None:
        if len(self.weights) not in (0, len(self.classes)):
            raise ValueError("its classes and their weights differ in number")

    @classmethod
    def fitted(cls, training: Samples, own_loss: bool) -> Self:
        counts = np.bincount(training.labels, minlength=len(training.class_names))
        weights = np.where(counts > 0, rarity_weights(counts, counts.max()), 1)
        if own_loss or (weights == 1).all():
            return cls(training.class_names)
        return cls(training.class_names, tuple((weights * counts.sum() / (weights @ counts)).tolist()))

    def describe(self) -> str:
        return super().describe() + "; rare ones weigh more in training" * bool(self.weights)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if not self.weights:
            return ops.cross_entropy(outputs, labels)
        return ops.cross_entropy(outputs, labels, np.array(self.weights, FLOAT32), reduction="none").mean()

    def predictions(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs, 1)

    def summaries(self, outputs: Tensor, labels: Tensor) -> Tensor:
        probabilities = self.predictions(outputs).astype(FLOAT32)
        truth = (positions(outputs, 1) == labels.reshape(-1, 1)).astype(FLOAT32)
        brier = ops.square(probabilities - truth).sum(1)
        return ops.stack([probabilities.argmax(1).astype(FLOAT32), probabilities.max(1), brier], 1)

    def tallies(self, summaries: Array, labels: Any) -> Array:
        return np.stack([summaries[:, 0] == labels, np.ones(len(labels))], 1, dtype=FLOAT64)

    def metrics(self, sums: Array) -> dict[str, float]:
        return {"accuracy": float(sums[0] / sums[1])}

    def guessed(self, summaries: Array, labels: Any) -> Array:
        return np.full((len(labels), 1), np.bincount(labels).argmax())

    def predicted(self, summaries: Array) -> Array:
        return summaries[:, 0].astype(INT64)

    def errors(self, summaries: Array, labels: Any) -> Array:
        return np.where(summaries[:, 0] == labels, 0, summaries[:, 1])

    def merit(self, summaries: Array, labels: Any) -> float:
        """The accuracy of a few samples moves in large steps, so the Brier loss decides."""
        return -float(np.average(summaries[:, 2], weights=np.array(self.weights)[labels] if self.weights else None))

    def class_counts(self, summaries: Array, labels: Any) -> Array:
        predicted = self.predicted(summaries)
        counted = (labels[labels == predicted], predicted, labels)
        return np.stack([np.bincount(each, minlength=len(self.classes)) for each in counted])

    def mistake(self, summary: Array, label: Any) -> str:
        return f"{self.classes[label]}, taken for {self.classes[int(summary[0])]} ({summary[1]:.0%})"

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        ranked = (-prediction).argsort(kind="stable")[:SHOWN]
        best, *others = (f"{self.classes[n]} {prediction[n]:.1%}" for n in ranked)
        record = {"class": self.classes[ranked[0]], "probability": float(prediction[ranked[0]])}
        return record, f"{best} (then {', '.join(others)})"

    def columns(self, predictions: Array) -> dict[str, Sequence[Any]]:
        likeliest = [self.classes[number] for number in predictions.argmax(1).tolist()]
        each = self._probability_columns(predictions) if len(self.classes) <= MOST_COLUMNS else {}
        return {"prediction": likeliest, "probability": rounded(predictions.max(1)), **each}
