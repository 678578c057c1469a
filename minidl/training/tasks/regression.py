"""A quantity, or a row of them, for each sample."""

import math
from typing import Any, ClassVar, Self

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import FLOAT32, FLOAT64, Array
from minidl.ir.spec import Shape
from minidl.training.tasks.base import Task, rounded

SKEWED = 1.0  # A quantity that is never negative is modelled by its logarithm above this skewness.


class Regression(Task, frozen=True, tag="regression"):
    """The prediction is `centre + spread * output`, and the loss is its squared error in units of `spread`.

    For a skewed quantity such as a price, the prediction is `centre * exp(spread * output)`, up to the `largest`
    training label. Its loss is the Tweedie deviance of power 1.5. That allows for zeros, keeps the few large values
    from drowning the rest, and still aims at the mean, which a squared error of logarithms would miss.
    """

    headline: ClassVar[str] = "r2"
    guess: ClassVar[str] = "always guessing the mean"
    advice: ClassVar[str] = "Make its last layer give one value for each quantity, or give fit a loss of your own."

    centre: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)
    largest: float | None = None  # Only a skewed quantity has it.
    flat: bool = True  # Whether labels and predictions are (samples,) rather than (samples, quantities).

    def __post_init__(self) -> None:
        if not self.centre or len(self.centre) != len(self.spread):
            raise ValueError("its centre and spread do not fit each other")

    @classmethod
    def fitted(cls, training: Samples, own_loss: bool) -> Self:
        values, flat = training.labels.reshape(len(training), -1).astype(FLOAT64), training.labels.ndim == 1
        count = values.shape[1]
        if own_loss:
            return cls((), (0.0,) * count, (1.0,) * count, None, flat)
        mean, std = values.mean(0), np.where(values.std(0) > 0, values.std(0), 1)
        if count == 1 and values.min() >= 0 and np.mean(((values - mean) / std) ** 3) > SKEWED:
            spread = math.sqrt(math.log1p((std[0] / mean[0]) ** 2))  # This is the logarithm's, if that is normal.
            return cls((), (float(mean[0]),), (spread,), float(values.max()), flat)
        return cls((), tuple(mean.tolist()), tuple(std.tolist()), None, flat)

    @property
    def outputs(self) -> int:
        return len(self.centre)

    def fits(self, output: Any, sample: Shape) -> bool:
        return bool(output == (self.outputs,) or (output == () and self.outputs == 1))

    def describe(self) -> str:
        if self.outputs > 1:
            return f"{self.outputs:,} quantities"
        return "a quantity" if self.largest is None else "a skewed quantity, modelled by its logarithm"

    def _scaled(self, outputs: Tensor) -> Tensor:
        scaled: Tensor = outputs.reshape(len(outputs), self.outputs).astype(FLOAT32) * np.array(self.spread, FLOAT32)
        return scaled

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        scaled, centre, spread = self._scaled(outputs), np.array(self.centre, FLOAT32), np.array(self.spread, FLOAT32)
        labels = labels.reshape(*scaled.shape)
        if self.largest is None:
            return ops.square((scaled - (labels - centre)) / spread).mean()
        root = ops.exp(scaled / 2)
        deviance: Tensor = 4 * ops.square(ops.sqrt(labels / centre) - root) / root
        return (deviance / spread**2).mean()

    def predictions(self, outputs: Tensor) -> Tensor:
        scaled, centre = self._scaled(outputs), np.array(self.centre, FLOAT32)
        values = scaled + centre if self.largest is None else ops.minimum(ops.exp(scaled) * centre, self.largest)
        return values[:, 0] if self.flat else values

    def exported(self, outputs: Tensor) -> Tensor:
        return self.predictions(outputs)

    def tallies(self, summaries: Array, labels: Any) -> Array:
        values = labels.reshape(summaries.shape).astype(FLOAT64)
        errors, centred = summaries - values, values - values.mean(0)
        return np.stack([np.ones_like(errors), errors**2, np.abs(errors), centred, centred**2], 1)

    def metrics(self, sums: Array) -> dict[str, float]:
        squared, absolute, mean, mean_square = sums[1:] / sums[0]
        variance = mean_square - mean**2
        varies = variance > 1e-12 * mean_square
        explained = np.where(varies, 1 - squared / np.where(varies, variance, 1), 0)
        return {"r2": float(explained.mean()), "rmse": math.sqrt(squared.mean()), "mae": float(absolute.mean())}

    def guessed(self, summaries: Array, labels: Any) -> Array:
        return np.broadcast_to(labels.mean(0, FLOAT64), summaries.shape)

    def predicted(self, summaries: Array) -> Array:
        return summaries[:, 0] if self.flat else summaries

    def errors(self, summaries: Array, labels: Any) -> Array:
        return np.asarray((np.abs(summaries - labels.reshape(summaries.shape)) / self.spread).max(1))

    def mistake(self, summary: Array, label: Any) -> str:
        return f"{_in_words(label)}, taken for {_in_words(summary)}"

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        values = rounded(prediction.reshape(-1))
        return {"prediction": values if self.outputs > 1 else values[0]}, _in_words(prediction)

    def explanation(self) -> str:
        return f"the prediction (batch{'' if self.flat else f', {self.outputs}'}), in the label's own units"


def _in_words(values: Any) -> str:
    return ", ".join(f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}" for value in np.ravel(values))
