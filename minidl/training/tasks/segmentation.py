"""One class for each pixel."""

from typing import Any, ClassVar

import numpy as np

from minidl import ops
from minidl.core.shapes import positions
from minidl.core.tensor import Tensor
from minidl.data.images.masks import IGNORED
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from minidl.ir.spec import Shape
from minidl.training.tasks.base import Task, mean_ratio


class Segmentation(Task, frozen=True, tag="segmentation"):
    """A summary counts, for each class, an image's pixels that were found rightly, were predicted, and are labelled.

    `iou` and `dice` are means over the classes, and `accuracy` is the share of pixels classed rightly.
    """

    headline: ClassVar[str] = "iou"
    guess: ClassVar[str] = "always guessing the commonest class"
    advice: ClassVar[str] = "Make it give a channel for each class, of the images' size."

    def fits(self, output: Any, sample: Shape) -> bool:
        return bool(output == (self.outputs, *sample[1:]))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy plus the Dice loss, in which a small object counts as much as the background."""
        labels = labels.astype(INT64)
        entropy = ops.cross_entropy(outputs, labels, ignore_index=IGNORED, reduction="none").mean()
        right, predicted, true = _overlaps(self.predictions(outputs), labels)
        dice: Tensor = ((2 * right + 1) / (predicted + true + 1)).mean()
        return entropy + 1 - dice

    def predictions(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs, 1)

    def summaries(self, outputs: Tensor, labels: Tensor) -> Tensor:
        chosen = (positions(outputs, 1) == outputs.argmax(1)[:, None]).astype(FLOAT32)
        chosen = ops.where(outputs == outputs, chosen, outputs.astype(FLOAT32))  # NaN must not pass for a class.
        return ops.concatenate(_overlaps(chosen, labels.astype(INT64)), 1)

    def tallies(self, summaries: Array, labels: Any) -> Array:
        return summaries.reshape(len(summaries), 3, -1).astype(FLOAT64)

    def metrics(self, sums: Array) -> dict[str, float]:
        right, predicted, true = sums
        return {
            "iou": mean_ratio(right, predicted + true - right),
            "dice": mean_ratio(2 * right, predicted + true),
            "accuracy": float(right.sum() / max(true.sum(), 1)),
        }

    def guessed(self, summaries: Array, labels: Any) -> Array:
        true = self.tallies(summaries, labels)[:, 2]
        commonest = np.arange(self.outputs) == true.sum(0).argmax()
        return np.concatenate([true * commonest, true.sum(1, keepdims=True) * commonest, true], 1)

    def predicted(self, summaries: Array) -> Array:
        return summaries.reshape(len(summaries), 3, -1)[:, 1].astype(INT64)

    def errors(self, summaries: Array, labels: Any) -> Array:
        return np.array([1 - self.metrics(counts)["iou"] for counts in self.tallies(summaries, labels)])

    def class_counts(self, summaries: Array, labels: Any) -> Array:
        return np.asarray(self.tallies(summaries, labels).sum(0).astype(INT64))

    def mistake(self, summary: Array, label: Any) -> str:
        return f"mean IoU {self.metrics(summary.reshape(3, -1))['iou']:.1%}"

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        """`prediction` is a mask of class numbers."""
        counts = np.bincount(prediction.reshape(-1), minlength=self.outputs)
        shares = dict(zip(self.classes, (counts / counts.sum()).tolist(), strict=True))
        return {"shares": shares}, ", ".join(f"{name}: {share:.1%}" for name, share in shares.items() if share)

    def explanation(self) -> str:
        return f"logits (batch, {self.outputs}, height, width); the metadata's `classes` names them"


def _overlaps(probabilities: Tensor, labels: Tensor) -> list[Tensor]:
    """Return (images, classes) sums over the pixels that count: of the right probability, of all, and of the labels."""
    truth, counted = positions(probabilities, 1) == labels[:, None], labels[:, None] != IGNORED
    areas = (ops.where(truth, probabilities, 0), ops.where(counted, probabilities, 0), truth.astype(FLOAT32))
    return [area.sum((2, 3)) for area in areas]
