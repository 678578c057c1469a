"""Labels that only the user's own loss understands."""

import math
from typing import Any, ClassVar, Self

import numpy as np

from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import FLOAT32, FLOAT64, Array
from minidl.ir.spec import Shape
from minidl.training.tasks.base import Task


class Custom(Task, frozen=True, tag="custom"):
    """A summary is the user's loss on the sample's batch, and a prediction is the model's output as it is."""

    headline: ClassVar[str] = "held_out_loss"
    guess: ClassVar[str] = ""
    advice: ClassVar[str] = "Make it give one tensor."

    count: int = 1  # The number of outputs that a model is made with, if it is made by name.

    @classmethod
    def fitted(cls, training: Samples, own_loss: bool) -> Self:
        return cls(training.class_names, len(training.class_names) or math.prod(training.labels.shape[1:]))

    @property
    def outputs(self) -> int:
        return self.count

    def fits(self, output: Any, sample: Shape) -> bool:
        return isinstance(output, tuple) and all(isinstance(size, int) for size in output)

    def describe(self) -> str:
        return "labels for your own loss"

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.astype(FLOAT32)

    def tallies(self, summaries: Array, labels: Any) -> Array:
        return np.stack([summaries[:, 0], np.ones(len(summaries))], 1, dtype=FLOAT64)

    def metrics(self, sums: Array) -> dict[str, float]:
        return {self.headline: float(sums[0] / sums[1])}

    def merit(self, summaries: Array, labels: Any) -> float:
        return -float(summaries.mean())

    def answer(self, prediction: Array) -> tuple[dict[str, Any], str]:
        return {"prediction": prediction.tolist()}, np.array2string(prediction.reshape(-1), threshold=12)

    def explanation(self) -> str:
        return "the model's own output"
