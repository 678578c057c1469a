"""A model together with what is needed to use it: its classes, and how its inputs are prepared."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minidl import ops
from minidl.compiler.function import compile
from minidl.core import tensor_file
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, FileError, ShapeError
from minidl.core.spec import FLOAT32, INT64, UINT8, Array
from minidl.core.tensor import Tensor
from minidl.data import arrays, image_files, images, sources, table
from minidl.data.dataset import Dataset, Found, Lazy, Reading, Samples, listed, relabelled, resized, split
from minidl.data.loader import Loader
from minidl.layers import Layer
from minidl.training import networks, run_folder, saving
from minidl.training.task import Task

BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Each sample's true class in `labels`, and the `predicted` one, as positions in `classes`.

    `origin` says which samples they are.
    """

    origin: str
    classes: tuple[str, ...]
    labels: Array
    predicted: Array

    @property
    def accuracy(self) -> float:
        """The fraction of the samples that were classed rightly."""
        return float(np.mean(self.labels == self.predicted))

    def by_class(self) -> dict[str, tuple[int, int]]:
        """For each class, how many of its samples were classed rightly, and how many it has."""
        hits = self.labels[self.labels == self.predicted]
        right, counts = (np.bincount(each, minlength=len(self.classes)).tolist() for each in (hits, self.labels))
        return dict(zip(self.classes, zip(right, counts, strict=True), strict=True))


class Normalised(Layer):
    """The model behind its normalisation, as one layer that can be exported."""

    def __init__(self, model: Layer, task: Task) -> None:
        super().__init__()
        spread = (1, -1, *[1] * (len(task.shape) - 1))
        self.model, self.mean, self.std = model, *(np.array(x, FLOAT32).reshape(spread) for x in (task.mean, task.std))

    def forward(self, x: Tensor) -> Any:
        x = x.astype(FLOAT32) / 255 if x.dtype == UINT8 else x
        return self.model((x - self.mean) / self.std if self.mean.size else x)


class Classifier:
    """What `fit` and `open_run` give: a trained `model`, the names of its `classes`, and the folder of its `run`."""

    def __init__(self, model: Layer, task: Task, device: Device, run: Path) -> None:
        self.model, self.classes, self.run = model.to_device(device), task.classes, run
        self._task, self._device, self._network = task, device, Normalised(model, task)
        try:
            outputs = model.setup(task.shape)
        except ShapeError as error:
            raise ShapeError(f"{task.inputs} do not fit the network. {error}") from None
        if outputs != (len(task.classes),):
            raise ShapeError(
                f"the data has {len(task.classes)} classes, but for {task.inputs} the model gives shape {outputs}. "
                "Make its last layer give one value for each class."
            )
        self._probabilities = compile(lambda x: ops.softmax(self._network(x), 1))
        self._likeliest = compile(lambda x: ((p := self._probabilities(x)).argmax(1), p.max(1)))

    def predict(self, inputs: Any) -> Array:
        """The probabilities, (samples, classes), for an array of samples, some images, or a CSV or NPZ file.

        An image is a path or one of Pillow's. An array is of the kind that was trained on: uint8 for image files.
        """
        return np.concatenate(list(self._predictions(inputs)))

    def evaluate(self, data: Any = None, *, label: str | None = None, skip_damaged: bool = False) -> Evaluation:
        """On the part of `data` that it sets apart, or that training held out of it. Of other data, on the whole.

        By default it reads the run's own data again, which must not have changed.
        """
        task, label = self._task, label or self._task.label
        if data is None:
            found: Dataset | Found = self._own_data()
        else:
            found = data if isinstance(data, Dataset) else sources.read(data, label, skip_damaged, task.columns)
        if found.columns and task.columns and not table.same_columns(found.columns, task.columns):
            raise ArgumentError(
                f"the model takes the columns {listed(task.columns)}, but the data set has {listed(found.columns)}. "
                "Give the file's path instead, so that they are found by name."
            )
        samples, origin = found.training, f"all of {found.origin}"
        if isinstance(found, Dataset) or found.held_out or sources.fingerprint(found) == task.fingerprint:
            samples, origin = found.held_out or split(samples, task.seed)[1], f"the held-out part of {found.origin}"
        samples = relabelled(self._conformed(samples), self.classes, origin)
        predicted, _ = self._classify(Loader(samples, BATCH_SIZE, device=self._device))
        return Evaluation(origin, self.classes, samples.labels, predicted)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file from float32 samples, images in [0, 1], to logits. Its metadata lists the classes."""
        from minidl.onnx import export

        is_path = isinstance(path, str | os.PathLike)
        if not is_path or Path(path).suffix.lower() != ".onnx":  # so that no slip replaces one of the run's files
            raise ArgumentError(f"the exported file's name must end in .onnx, but is {path}.")
        names = {key: json.dumps(each) for key in ("classes", "columns") if (each := getattr(self._task, key))}
        export(self._network, self._task.shape, path, dtype=FLOAT32, metadata=names)

    def _own_data(self) -> Found:
        settings, task = run_folder.read_settings(self.run), self._task
        source = run_folder.recorded_data(settings, self.run)
        found = sources.read(source, task.label, bool(settings.recipe.skip_damaged), task.columns)
        if sources.fingerprint(found) != task.fingerprint:
            raise FileError(f"{self.run} was trained on data that has changed, or came from Python. Name the data.")
        return found

    def _conformed(self, samples: Samples) -> Samples:
        if (samples.inputs.dtype == UINT8) != self._task.eight_bit:
            taken = "8-bit images" if self._task.eight_bit else f"floats of shape {self._task.shape}"
            raise ArgumentError(
                f"this model was trained on {taken}, but got {samples.inputs.dtype} of shape "
                f"{samples.inputs.shape[1:]}. Give it samples of the kind that it was trained on."
            )
        return resized(samples, self._task.shape)

    def _classify(self, loader: Loader, between: Callable[[], None] = lambda: None) -> tuple[Array, Array]:
        """Each sample's likeliest class and its probability. Nothing is read until all has been launched."""
        self._network.eval()
        results = []
        with closing(loader.epoch(1)) as batches:
            for inputs, _ in batches:
                results.append(self._likeliest(inputs))
                between()
        predicted, probabilities = (np.concatenate([x.numpy() for x in each]) for each in zip(*results, strict=True))
        return predicted, probabilities

    def _predictions(self, given: Any) -> Iterator[Array]:
        rows = _unlabelled(given, self._task)
        samples = self._conformed(Samples(rows, np.zeros(len(rows), INT64)))
        self._network.eval()
        with closing(Loader(samples, BATCH_SIZE, device=self._device).epoch(1)) as batches:
            for number, (inputs, _) in enumerate(batches):
                probabilities = self._probabilities(inputs).numpy()
                if (undefined := np.isnan(probabilities).any(1)).any():
                    raise ArgumentError(
                        f"the model overflows on sample {number * BATCH_SIZE + undefined.argmax() + 1}. "
                        "Check that its values are on the scale of the training data."
                    )
                yield probabilities


def holds_rows(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (*table.SUFFIXES, ".npz")


def _unlabelled(given: Any, task: Task) -> Array | Lazy:
    if isinstance(given, str | os.PathLike) and holds_rows(given):
        if not (path := Path(given)).is_file():
            raise FileError(f"there is no file {path}. Check its path.")
        if path.suffix.lower() == ".npz":
            found = arrays.read_npz(path, Reading(labelled=False))
            return (found.held_out or found.training).inputs
        if not task.columns:
            raise FileError(f"this model was not trained on a table's columns, so it cannot take {path}.")
        return table.read_table(path, None, task.columns, labels_needed=False).training.inputs
    if isinstance(given, str | os.PathLike) or images.is_pillows(given):
        given = [given]
    elif isinstance(given, np.ndarray) and given.dtype.kind in "OU":
        given = given.tolist()
    if isinstance(given, list | tuple) and given:
        if all(isinstance(each, str | os.PathLike) for each in given):
            return image_files.image_files(list(map(os.fspath, given)))
        if all(map(images.is_pillows, given)):
            return arrays.from_items([(image, 0) for image in given], "the images", Reading()).inputs
    try:
        array = np.asarray(given)
    except ValueError:
        raise ShapeError("the samples to be classified differ in shape. Give each in a call of its own.") from None
    colours_last = array.ndim == 3 and array.shape[2] in (3, 4) and array.shape[1:] != task.shape[1:]
    if colours_last or (array.shape == task.shape and len(array) > 1):  # a colour image could pass for some grey ones
        raise ShapeError(f"an array of shape {array.shape} seems to be one sample, not several. Put it in a list.")
    return arrays.as_inputs(array, "what is to be classified")


def open_run(
    run: str | os.PathLike[str],
    model: Layer | str | os.PathLike[str] | None = None,
    *,
    device: str | Device | None = None,
) -> Classifier:
    """The classifier with a run's best weights or, given one of the run's weights files, with those.

    A model of the user's own is never made unasked: pass it as `model`, a Layer or "file.py:Class".
    """
    if not isinstance(run, str | os.PathLike):
        raise ArgumentError(f"a run is the path of its folder, but got {run!r:.80}.")
    path = Path(run) / run_folder.BEST if os.path.isdir(run) else Path(run)
    if not os.path.isfile(path):
        raise FileError(f"{run} holds no run that has finished an epoch. Give the folder that `minidl train` named.")
    content = tensor_file.read(path)
    if "task" not in content.header:
        raise FileError(f"{path} does not list its classes. Give a run's folder, or its best or latest weights.")
    task = run_folder.parsed(content.header["task"], Task, path)
    made = networks.make(task.model, model, len(task.classes))
    saving.restore(made, content, path)
    return Classifier(made.eval(), task, find_device(device), path.parent)
