"""What every task offers to training, to evaluation and to prediction."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.support.text import listed

Loss = Callable[[Tensor, Tensor], Tensor]  # From a batch's outputs and labels to one number.

EVEN_ENOUGH = 4  # Classes count as uneven once one is this many times as common as another.
LARGEST_WEIGHT = 25


class Task(msgspec.Struct, frozen=True, tag_field="kind"):
    """The part of a run that depends on the kind of label. It is stored with the weights.

    Scoring goes in three steps, so that any subset of the samples can be scored without running the model again. On
    the device, `summaries` reduces each sample's outputs to a few numbers. `tallies` compares those with the labels,
    in numbers that can be added up over samples. `metrics` turns such sums into scores.
    """

    headline: ClassVar[str]  # The metric that a run is known by.
    guess: ClassVar[str]  # What the baseline does, in words.
    advice: ClassVar[str] = "Make its last layer give one value for each class."  # For a model that does not fit.

    classes: tuple[str, ...] = ()

    @classmethod
    def fitted(cls, training: Samples, own_loss: bool) -> Self:
        return cls(training.class_names)

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def outputs(self) -> int:
        """The number of values that the model gives for a sample, or for a pixel."""
        return len(self.classes)

    def fits(self, output: Any, sample: Shape) -> bool:
        """Whether a model that gives the shape `output` for one sample suits this task."""
        return bool(output == (self.outputs,))

    def describe(self) -> str:
        return f"{len(self.classes):,} classes: {listed(self.classes)}"

    # These are written in ops, and run inside compiled functions.

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean over the samples of a loss for each, so that ranks can average theirs."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def exported(self, outputs: Tensor) -> Tensor:
        return outputs

    def summaries(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return float32 (samples, numbers)."""
        return self.predictions(outputs).reshape(len(outputs), -1)

    # These take the summaries and the labels of many samples.

    def tallies(self, summaries: Array, labels: Any) -> Array:
        raise NotImplementedError

    def metrics(self, sums: Array) -> dict[str, float]:
        raise NotImplementedError

    def guessed(self, summaries: Array, labels: Any) -> Array | None:
        """Return the summaries of the best model that ignores its input."""
        return None

    def predicted(self, summaries: Array) -> Array:
        return summaries

    def errors(self, summaries: Array, labels: Any) -> Array:
        """Return how bad each sample's mistake is, with 0 for none."""
        raise NotImplementedError

    def merit(self, summaries: Array, labels: Any) -> float:
        """Return the number by which an epoch is chosen. More is better."""
        return self.metrics(self.tallies(summaries, labels).sum(0))[self.headline]

    def class_counts(self, summaries: Array, labels: Any) -> Array:
        """Return three rows: for each class, how often it was found rightly, was predicted, and was the label."""
        return np.zeros((3, 0), int)

    def mistake(self, summary: Array, label: Any) -> str:
        """Say what went wrong with one sample."""
        raise NotImplementedError

    # These tell a user about predictions.

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        """Return one prediction as JSON and in words."""
        raise NotImplementedError

    def columns(self, predictions: Array) -> dict[str, Sequence[Any]]:
        """Return the columns to add to the user's table."""
        flat = predictions.reshape(len(predictions), -1)
        names = [f"prediction {n + 1}" for n in range(flat.shape[1])] if flat.shape[1] > 1 else ["prediction"]
        return {name: rounded(column) for name, column in zip(names, flat.T, strict=True)}

    def _probability_columns(self, predictions: Array) -> dict[str, Sequence[Any]]:
        return {f"probability of {name}": rounded(p) for name, p in zip(self.classes, predictions.T, strict=True)}

    def explanation(self) -> str:
        """Say what the exported model gives."""
        return f"logits (batch, {self.outputs}); the metadata's `classes` names them"


def rounded(values: Array) -> list[float]:
    """Return float32 values without the further digits that Python's floats would show."""
    return [float(f"{value:.7g}") for value in values.tolist()]


def rarity_weights(counts: Array, commonest: Array | int) -> Array:
    """Return weights that leave no class more than `EVEN_ENOUGH` times as light as the commonest.

    Evening them out fully would cost accuracy, and bend the probabilities, even where classes are only a little uneven.
    """
    return np.asarray(np.clip(commonest / (EVEN_ENOUGH * np.maximum(counts, 1)), 1, LARGEST_WEIGHT))


def mean_ratio(numerators: Array, denominators: Array) -> float:
    """Return the mean of the ratios that are defined."""
    defined = denominators > 0
    return float(np.mean(numerators[defined] / denominators[defined])) if defined.any() else 0.0
