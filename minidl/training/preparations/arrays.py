"""Arrays that are no images: rows of features, integer tokens, and signals along one axis."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Self

import numpy as np

from minidl.core import random
from minidl.data.counters import zeroed
from minidl.data.dataset import Samples
from minidl.data.lazy import Lazy
from minidl.ir.dtypes import FLOAT32, INT64, UINT8, Array, DType
from minidl.ir.spec import Shape
from minidl.layers import Embedding, Layer
from minidl.optim import Optimizer
from minidl.support.errors import ArgumentError, MinidlError
from minidl.support.text import some_of
from minidl.training.preparations.base import Floats, Normalised, Preparation, of_another_kind, some_inputs, statistics
from minidl.training.recipe import LR, Recipe, batch_size_for, epochs_for

ADAM_LR = 0.005
FAR = 10  # A value this many deviations from the training mean gets a remark.
ELONGATED = 8  # Samples are signals if one side is this many times the other, and that is too short for an image.
NARROWEST_IMAGE = 16
FEWEST_TO_VALIDATE = 200  # A tenth of fewer samples than this would choose an epoch mostly by chance.
NO_TOKENS = "this model takes tokens, which are whole numbers below 16,777,216"


class Arrays(Preparation, frozen=True, tag="arrays"):
    """Features and a signal's channels are standardised. Tokens reach the model as they are."""

    mean: Floats = ()
    std: Floats = ()
    axis: int = 0  # The axis of a sample along which `mean` and `std` lie.
    tokens: bool = False
    adam: bool = False  # A stable rate for SGD is known only for a dense network that gives classes.
    counters: tuple[int, ...] = ()  # These columns number the rows. Unless they are tokens, the model gets zeros.

    def __post_init__(self) -> None:
        lengths = {len(self.mean), len(self.std)}
        if not 0 <= self.axis < len(self.shape) or lengths not in ({0}, {self.shape[self.axis]}):
            raise ValueError("its shape, mean and std do not fit each other")
        if not all(0 <= counter < math.prod(self.shape) for counter in self.counters):
            raise ValueError("its counters are not among its columns")

    @staticmethod
    def are_signals(training: Samples, recipe: Recipe, model: Layer | None) -> bool:
        """Whether samples of two axes, which were read as grey images, are (channels, steps) or (steps, channels)."""
        channels, *sides = training.inputs.shape[1:]
        if channels != 1 or training.inputs.dtype == UINT8 or training.files is not None or recipe.image_size:
            return False
        if model is not None:
            return not _takes(model, (1, *sides)) and _takes(model, tuple(sides))
        elongated = min(sides) < NARROWEST_IMAGE and max(sides) >= ELONGATED * min(sides)
        return recipe.model == "signal_cnn" or (elongated and recipe.model is None)

    @classmethod
    def default_model(cls, recipe: Recipe, training: Samples) -> str:
        return "dense" if len(training.inputs.shape) == 2 else "signal_cnn"

    @classmethod
    def fitted(cls, training: Samples, recipe: Recipe, model: Layer) -> Self:
        recipe.require_no_image_flags()
        values = some_inputs(training)
        shape = values.shape[1:][-2:]
        if _whole(values).all() and _takes_tokens(model, shape):
            return cls(shape, tokens=True, adam=True, counters=training.counters)
        if training.counters:
            _warn_of_counters(training.counters)
        if len(shape) == 1 and not _takes(model, shape):  # Each row may be a signal with a single channel.
            shape = next((each for each in ((1, *shape), (*shape, 1)) if _takes(model, each)), shape)
        axis = int(np.argmin(shape))
        return cls(
            shape,
            *statistics(zeroed(values, training.counters).reshape(-1, *shape), axis),
            axis,
            adam=len(shape) > 1 or training.task != "classification",
            counters=training.counters,
        )

    def with_defaults(self, recipe: Recipe, training: Samples, model: Layer) -> Recipe:
        batch_size = recipe.batch_size or batch_size_for(len(training), 128)
        epochs = epochs_for(len(training), batch_size, fewest=10, steps=1000, most=100)
        validate = len(training) >= FEWEST_TO_VALIDATE
        return recipe.completed(
            batch_size=batch_size, epochs=epochs, lr=ADAM_LR if self.adam else LR, validate=validate
        )

    def optimizer(self, model: Layer, recipe: Recipe, steps_per_epoch: int) -> Optimizer:
        return recipe.optimizer(model.parameters(), steps_per_epoch, self.adam)

    @property
    def dtype(self) -> DType:
        return INT64 if self.tokens else FLOAT32

    def conformed(self, samples: Samples) -> Samples:
        inputs = samples.inputs
        if inputs.dtype == UINT8 or _long_axes(inputs.shape[1:]) != _long_axes(self.shape):
            raise of_another_kind(samples, f"{'tokens' if self.tokens else 'floats'} of shape {self.shape}")
        if (inputs.shape[1:], inputs.dtype) == (self.shape, self.dtype):
            return samples
        if isinstance(inputs, np.ndarray):
            return replace(samples, inputs=self._converted(inputs))

        def get(row: int) -> Array:
            return np.asarray(self._converted(np.asarray(inputs[row : row + 1]))[0])

        return replace(samples, inputs=Lazy(np.arange(len(inputs)), self.shape, self.dtype, get, inputs.foreign))

    def _converted(self, inputs: Array) -> Array:
        if self.tokens and not _whole(inputs).all():
            raise ArgumentError(f"{NO_TOKENS}. Check the samples.")
        return inputs.reshape(-1, *self.shape).astype(self.dtype, copy=False)

    def network(self, model: Layer) -> Layer:
        return Normalised(model, self.mean, self.std, self.shape, self.axis, () if self.tokens else self.counters)

    def faults(self, samples: Samples) -> dict[int, str]:
        if not isinstance(inputs := samples.inputs, np.ndarray):
            return {}
        if not self.tokens:
            return super().faults(replace(samples, inputs=zeroed(inputs, self.counters)))
        rows = np.flatnonzero(~_whole(inputs).reshape(len(inputs), -1).all(1))
        return dict.fromkeys(rows.tolist(), NO_TOKENS)

    def remarks(self, samples: Samples) -> list[str]:
        if len(self.shape) > 1 or self.tokens:
            return super().remarks(samples)
        values = zeroed(self.conformed(samples).images, self.counters)
        far = np.abs(values - np.array(self.mean, FLOAT32)) > FAR * np.array(self.std, FLOAT32)
        firsts = np.where(far.any(1), far.argmax(1) + 1, 0).tolist()
        return [f"feature {first} is far outside the training range" if first else "" for first in firsts]

    def describe(self) -> str:
        if self.tokens:
            return f"sequences of {math.prod(self.shape):,} tokens"
        return (
            f"signals of {self.shape[0]}×{self.shape[1]}" if self.shape[1:] else f"rows of {self.shape[0]:,} features"
        )


def _warn_of_counters(counters: tuple[int, ...]) -> None:
    columns = some_of([f"x[:, {counter}]" for counter in counters])
    warnings.warn(
        f"the model does not get what only numbers the rows: {columns}. To use such a column as a measurement, such "
        "as a year, scale it to lie between 0 and 1.",
        stacklevel=2,
    )


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _whole(values: Array) -> Array:
    """Return which of these float32 values were whole numbers, and small enough to have been kept exactly."""
    return np.asarray((np.abs(values) < 2**24) & (values == np.floor(values)))


def _takes_tokens(model: Layer, shape: Shape) -> bool:
    """Whether the model looks its input up: in an Embedding, or in some other way that floats cannot serve."""
    if any(isinstance(layer, Embedding) for _, layer in model._named_layers()):
        return True
    return not _takes(model, shape) and _takes(model, shape, INT64)


def _takes(model: Layer, shape: Shape, dtype: DType = FLOAT32) -> bool:
    """Whether the model can run on samples of this shape. It is tried on a copy, which leaves no trace."""
    initialisations = random.state.initialisations
    try:
        copy.deepcopy(model).setup(shape, dtype=dtype)
    except (MinidlError, ValueError):  # A forward method that unpacks its input's shape raises the second.
        return False
    finally:
        random.state.initialisations = initialisations
    return True
