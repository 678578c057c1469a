"""A model together with what is needed to use it: its classes, and how its inputs are prepared."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from minidl import ops
from minidl.compiler.function import compile
from minidl.core import tensor_file
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, FileError, ShapeError
from minidl.core.spec import FLOAT32, FLOAT64, INT64, UINT8, Array
from minidl.core.tensor import Tensor
from minidl.data import arrays, image_folder, images, sources, table
from minidl.data.dataset import Dataset, Samples, relabelled, resized, split
from minidl.data.loader import Loader
from minidl.layers import Layer
from minidl.training import networks, run_folder, saving

BATCH_SIZE = 64
_MEASURED_VALUES = 2**24  # at most, for the mean and deviation


class Task(msgspec.Struct, frozen=True):
    """What is stored beside the weights. The model takes (input - mean) / std, with 8-bit images first in [0, 1]."""

    model: str
    classes: tuple[str, ...]
    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]  # of one sample
    eight_bit: bool
    mean: tuple[float, ...]  # for each channel or feature; empty for none
    std: tuple[float, ...]
    columns: tuple[str, ...]
    label: str | None
    seed: int  # of any split
    fingerprint: str  # of the data

    def __post_init__(self) -> None:
        if len(self.shape) not in (1, 3) or len(self.mean) != len(self.std) or len(self.mean) not in (0, self.shape[0]):
            raise ValueError("its shape, mean and std do not fit each other")
        if self.eight_bit:
            images.checked_size(self.shape[1:])

    @property
    def inputs(self) -> str:
        shape = self.shape
        return f"images of {'×'.join(map(str, shape))}" if shape[1:] else f"rows of {shape[0]:,} features"


def statistics(samples: Samples) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each feature's or channel's mean and deviation. 8-bit images have a known range, and need none."""
    if samples.inputs.dtype == UINT8:
        return (), ()
    values = np.asarray(samples.inputs[:: int(np.prod(samples.inputs.shape)) // _MEASURED_VALUES + 1])
    axes = (0, *range(2, values.ndim))
    deviations = values.std(axes, FLOAT64).astype(FLOAT32)
    return tuple(values.mean(axes, FLOAT64).tolist()), tuple(np.where(deviations > 0, deviations, 1).tolist())


class Evaluation(NamedTuple):
    origin: str
    classes: tuple[str, ...]
    labels: Array  # each sample's class, by its number
    predicted: Array

    @property
    def accuracy(self) -> float:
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
    """A trained `model` with its `classes` and preprocessing. `fit` and `open_run` make one."""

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
        """The probabilities, (samples, classes), for an array of samples, some image files, or a CSV or NPZ file."""
        return np.concatenate(list(self._predictions(inputs)))

    def evaluate(self, data: Any, *, label: str | None = None, skip_damaged: bool = False) -> Evaluation:
        """On the part of `data` that it sets apart, or that training held out of it. Of other data, on the whole."""
        task, label = self._task, label or self._task.label
        found = data if isinstance(data, Dataset) else sources.read(data, label, skip_damaged, task.columns)
        samples, origin = found.training, f"all of {found.origin}"
        if isinstance(found, Dataset) or found.held_out or sources.fingerprint(found) == task.fingerprint:
            samples, origin = found.held_out or split(samples, task.seed)[1], f"the held-out part of {found.origin}"
        samples = relabelled(self._conformed(samples), self.classes, origin)
        predicted, _ = self._classify(Loader(samples, BATCH_SIZE, device=self._device))
        return Evaluation(origin, self.classes, samples.labels, predicted)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file from float32 samples, images in [0, 1], to logits. Its metadata lists the classes."""
        from minidl.onnx import export

        names = {key: json.dumps(listed) for key in ("classes", "columns") if (listed := getattr(self._task, key))}
        export(self._network, self._task.shape, path, dtype=FLOAT32, metadata=names)

    def _conformed(self, samples: Samples) -> Samples:
        if (samples.inputs.dtype == UINT8) != self._task.eight_bit:
            taken = "8-bit images" if self._task.eight_bit else f"floats of shape {self._task.shape}"
            raise ArgumentError(
                f"this model was trained on {taken}, but got {samples.inputs.dtype} of shape "
                f"{samples.inputs.shape[1:]}. Give it samples of the kind that it was trained on."
            )
        return resized(samples, self._task.shape)

    def _classify(self, loader: Loader, between: Any = lambda: None) -> tuple[Array, Array]:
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
        inputs = _unlabelled(given, self._task.columns)
        samples = self._conformed(Samples(inputs, np.zeros(len(inputs), INT64)))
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


def _unlabelled(given: Any, columns: Sequence[str]) -> Any:
    if isinstance(given, str | os.PathLike) and holds_rows(given):
        if not (path := Path(given)).is_file():
            raise FileError(f"there is no file {path}. Check its path.")
        if path.suffix.lower() == ".npz":
            found = arrays.read_npz(path, labels_needed=False)
            return (found.held_out or found.training).inputs
        if not columns:
            raise FileError(f"this model was not trained on a table's columns, so it cannot take {path}.")
        return table.read_table(path, None, columns, labels_needed=False).training.inputs
    listed = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(listed, list | tuple) and listed and all(isinstance(each, str | os.PathLike) for each in listed):
        return image_folder.image_files(list(map(os.fspath, listed)))
    try:
        array = np.asarray(given)
    except ValueError:
        raise ShapeError("the samples to be classified differ in shape. Give each in a call of its own.") from None
    return arrays.as_inputs(array, "what is to be classified")


def open_run(run: str | os.PathLike[str], model: Any = None, device: str | Device | None = None) -> Classifier:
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
