"""A model together with what is needed to use it: its task, and how its inputs are prepared."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from minidl.compiler.function import Compiled, compile
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.tensor import Tensor
from minidl.data import targets
from minidl.data.loader import Loader
from minidl.ir.dtypes import FLOAT32, Array
from minidl.layers import Layer
from minidl.support.errors import ArgumentError, FileError, ShapeError
from minidl.training import held_out, networks, run_folder, saving
from minidl.training.description import Description
from minidl.training.evaluation import Evaluation
from minidl.training.predicting import OVERFLOW, Predictor, are_finite, loader_for
from minidl.training.tasks import Custom, Loss, Task
from minidl.training.unlabelled import unlabelled


class _Exported(Layer):
    """A network whose outputs go through `finish`."""

    def __init__(self, network: Layer, finish: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.finish = network, finish

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.network(x))


def _checked_loss(function: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    loss = function(outputs, labels)
    if not isinstance(loss, Tensor) or loss.shape != ():
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ShapeError(f"a loss gives a Tensor of one number, but this gave {found}. Use ops, and end with a mean.")
    return loss


def _summaries_of(network: Layer, task: Task, loss: Loss, inputs: Tensor, labels: Tensor) -> Tensor:
    outputs = network(inputs)
    if isinstance(task, Custom):
        return loss(outputs, labels).astype(FLOAT32) * np.ones((len(labels), 1), FLOAT32)
    return task.summaries(outputs, labels)


class Classifier:
    """What `fit` and `open_run` give: a trained `model`, its `task`, any `classes`, and its `run` folder."""

    def __init__(self, model: Layer, description: Description, device: Device, run: Path, loss: Loss | None) -> None:
        self.model, self.run = model.to_device(device), run
        self.task, self.classes = description.task.name, description.task.classes
        self._description, self._device, self._own_loss = description, device, loss
        self._task, self._preparation = description.task, description.preparation
        self._network = self._preparation.network(model).to_device(device)
        self._predictor = Predictor(self._network, description, device)
        # These do not refer to the classifier, so that its memory is free as soon as it is dropped.
        self._loss = partial(_checked_loss, loss or self._task.loss)
        self._summaries_of = partial(_summaries_of, self._network, self._task, self._loss)
        self._summarised = compile(self._summaries_of)

    def predict(self, inputs: Any) -> Array:
        """The predictions for an array of samples, some images, a table, or an NPY or NPZ file.

        They are probabilities (samples, classes), or (samples, classes, height, width) for segmentation. For a
        regression they are the quantities. An image is a path or one of Pillow's. An array is of the kind that was
        trained on: uint8 for image files. A row that can get no prediction, as one with an infinity or an unknown
        token, gets NaN and a warning. It is an error if no row gets one.
        """
        return self._predictor.stacked(unlabelled(inputs, self._description))

    def evaluate(self, data: Any = None, *, label: str | None = None, skip_damaged: bool = False) -> Evaluation:
        """The scores on the part of `data` that it sets apart or that training held out, or else on all of it.

        Samples that were trained on are left out, and counted. By default it reads the run's own data again, which
        must not have changed.
        """
        if isinstance(self._task, Custom) and self._own_loss is None:
            raise ArgumentError("this run is scored by a loss of your own. In Python, give that to open_run as loss=.")
        chosen = held_out.samples_of(data, self._description, self.run, label, skip_damaged)
        samples = targets.relabelled(
            self._preparation.conformed(chosen.samples), self.task, self.classes, chosen.origin
        )
        summaries = self._summaries(loader_for(samples, self._device), self._summarised)
        if not (finite := are_finite(summaries)).all():
            raise ArgumentError(f"{samples.name(int(finite.argmin()))} of {chosen.origin} has no score, as {OVERFLOW}.")
        doubts = list(chosen.doubts)
        if remarks := list(filter(None, self._preparation.remarks(chosen.samples))):
            doubts.append(f"{len(remarks):,} of the samples are unlike the training data. In the first, {remarks[0]}.")
        return Evaluation(chosen.origin, chosen.left_out, self._task, samples, summaries, tuple(doubts))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file from samples, with images in [0, 1], to logits or quantities.

        The preprocessing is inside it. Its metadata describes the input and the output, and lists any classes.
        """
        from minidl.onnx import export

        is_path = isinstance(path, str | os.PathLike)
        if not is_path or Path(path).suffix.lower() != ".onnx":  # No slip may replace one of the run's files.
            raise ArgumentError(f"the exported file's name must end in .onnx, but is {path}.")
        if Path(path).resolve() == Path(self._description.model).resolve():
            raise ArgumentError(f"{path} is the model that the run began with, and still needs. Name another file.")
        task, preparation = self._task, self._preparation
        metadata = {"task": task.name, "input": preparation.explanation(), "output": task.explanation()}
        metadata |= {"classes": json.dumps(task.classes)} if task.classes else {}
        network = _Exported(self._network, task.exported)
        export(network, preparation.shape, path, dtype=preparation.dtype, metadata=metadata | preparation.metadata())

    def _output_shape(self) -> Any:
        """Build the model, and return the shape of what it gives for one sample."""
        try:
            return self._network.setup(self._preparation.shape, dtype=self._preparation.dtype)
        except ShapeError as error:
            raise ShapeError(f"{self._preparation.describe()} do not fit the network. {error}") from None

    def _require_fit(self) -> None:
        """Raise unless the model gives what the task needs."""
        if not self._task.fits(output := self._output_shape(), self._preparation.shape):
            raise ShapeError(
                f"the data has {self._task.describe()}, but for {self._preparation.describe()} the model gives shape "
                f"{output}. {self._task.advice}"
            )

    def _summaries(self, loader: Loader, summarised: Compiled, between: Callable[[], None] = lambda: None) -> Array:
        """Return the task's summary of each sample, by a compiled `_summaries_of`. Nothing is read until the end."""
        self._network.eval()
        results = []
        with closing(loader.epoch(1)) as batches:
            for inputs, labels in batches:
                results.append(summarised(inputs, labels))
                between()
        return np.concatenate([result.numpy() for result in results])


def open_run(
    run: str | os.PathLike[str],
    model: Layer | str | os.PathLike[str] | None = None,
    *,
    device: str | Device | None = None,
    loss: Loss | None = None,
) -> Classifier:
    """The model with the weights that a run kept or, given one of the run's weights files, with those.

    A model of the user's own is never made unasked: pass it as `model`, a Layer or "file.py:Class". `loss` is needed
    only to evaluate a run that has no other score.
    """
    if not isinstance(run, str | os.PathLike):
        raise ArgumentError(f"a run is the path of its folder, but got {run!r:.80}.")
    path = Path(run) / run_folder.BEST if os.path.isdir(run) else Path(run)
    if not os.path.isfile(path):
        raise FileError(f"{run} holds no run that has finished an epoch. Give the folder that `minidl train` named.")
    content = run_folder.read_weights(path)
    description = run_folder.description_in(content.header, path)
    made = networks.make(description.model, model, description.task.outputs, config=description.config)
    description = msgspec.structs.replace(description, model=networks.name_of(model) or description.model)
    classifier = Classifier(made.eval(), description, find_device(device), path.parent, loss)
    saving.restore(made, content, path)
    classifier._require_fit()
    return classifier
