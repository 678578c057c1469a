"""Running a model on new samples. Each gets a prediction or a reason, and one that fails does not stop the rest."""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from minidl.compiler.function import compile
from minidl.core.device import Device
from minidl.data.dataset import Samples
from minidl.data.images import decoders
from minidl.data.loader import Loader
from minidl.ir.dtypes import INT64, Array
from minidl.layers import Layer
from minidl.support.errors import ArgumentError, FileError
from minidl.training.description import Description
from minidl.training.preparations import Images

BATCH_SIZE = 64
ROWS_IN_A_BATCH = 1024  # The rows of a table are so small that they go in larger batches.
VALUES_IN_A_BATCH = 2**24  # Large images go in smaller ones.
OVERFLOW = "the model overflows on it. Check that its values are on the scale of the training data"

Faults = dict[int, str]  # These say why the sample at a position gets no prediction.


def loader_for(samples: Samples, device: Device) -> Loader:
    """Return a loader of the samples in their order, in batches that suit a model that is not training."""
    sample = samples.inputs.shape[1:]
    most = ROWS_IN_A_BATCH if len(sample) == 1 else BATCH_SIZE
    return Loader(samples, min(VALUES_IN_A_BATCH // math.prod(sample) + 1, most), device=device)


def are_finite(results: Array) -> Array:
    """Return for each sample whether all its results are finite."""
    return np.asarray(np.isfinite(results).all(tuple(range(1, results.ndim))))


class Predictor:
    """Makes the predictions of a network, which is a model behind its preprocessing."""

    def __init__(self, network: Layer, description: Description, device: Device) -> None:
        self._network, self._preparation, self._device = network, description.preparation, device
        self._predicted = compile(lambda inputs: description.task.predictions(network(inputs)))

    def stacked(self, samples: Samples) -> Array:
        """Return all the predictions in one array, with NaN and a warning for a sample that gets none."""
        faults, predictions = Faults(), None
        for rows, found in self.batches(samples, faults):
            if predictions is None:
                predictions = np.full((len(samples), *found.shape[1:]), np.nan, found.dtype)
            predictions[rows] = found
        if predictions is None or len(faults) == len(samples):
            raise ArgumentError(f"{samples.name(0)} gets no prediction, as {faults[0]}.")
        remarks = {n: text for n, text in enumerate(self._preparation.remarks(samples)) if text and n not in faults}
        for texts, what in ((remarks, "predictions may not be reliable"), (faults, "samples get NaN for a prediction")):
            if texts:
                first = f"In {samples.name(min(texts))}: {texts[min(texts)]}."
                warnings.warn(f"{len(texts):,} of {len(samples):,} {what}. {first}", stacklevel=3)
        return predictions

    def each(self, samples: Samples) -> Iterator[tuple[Array | None, str]]:
        """Yield each sample's prediction with any remark on it, or None with the reason, also for a damaged file."""
        faults, remarks, done = Faults(), list[str](), 0
        for rows, found in self._despite_damaged_files(samples, faults):
            remarks = remarks or self._preparation.remarks(samples)
            for row, prediction in zip(rows.tolist(), found, strict=True):
                yield from ((None, faults[failed]) for failed in range(done, row))
                yield prediction, remarks[row]
                done = row + 1
        yield from ((None, faults[failed]) for failed in range(done, len(samples)))

    def batches(self, samples: Samples, faults: Faults, start: int = 0) -> Iterator[tuple[Array, Array]]:
        """Yield the positions of samples from `start` on, and their predictions. Any other is entered in `faults`."""
        faults |= self._preparation.faults(samples)
        waiting = np.delete(np.arange(len(samples)), list(faults))
        if not len(waiting := waiting[waiting >= start]):
            return
        usable = samples.take(waiting) if len(waiting) < len(samples) else samples
        usable = self._preparation.conformed(replace(usable, labels=np.zeros(len(usable), int), task="custom"))
        self._network.eval()
        with closing(loader_for(usable, self._device).epoch(1)) as batches:
            for inputs, _ in batches:
                rows, waiting = np.split(waiting, [len(inputs)])
                try:
                    found = self._predicted(inputs).numpy()
                except ArgumentError:
                    if inputs.dtype != INT64:
                        raise
                    found = self._despite_unknown_tokens(inputs.numpy(), rows, faults)
                finite = are_finite(found)
                faults |= {row: faults.get(row, OVERFLOW) for row in rows[~finite].tolist()}
                yield rows[finite], found[finite]

    def _despite_unknown_tokens(self, tokens: Array, rows: Array, faults: Faults) -> Array:
        """Return a batch's predictions, with NaN for each row that the model refuses when it gets it alone."""
        refused = []
        for number, row in enumerate(rows.tolist()):
            try:
                self._predicted(tokens[number : number + 1]).numpy()
            except ArgumentError as error:
                faults[row] = str(error).removesuffix(".")
                refused.append(number)
        tokens[refused] = 0
        found: Array = self._predicted(tokens).numpy()
        found[refused] = np.nan
        return found

    def _despite_damaged_files(self, samples: Samples, faults: Faults) -> Iterator[tuple[Array, Array]]:
        """Yield what `batches` does. Files are checked only once one has failed, as that decodes them twice."""
        done = 0
        try:
            for rows, found in self.batches(samples, faults):
                yield rows, found
                done = int(rows.max(initial=done - 1)) + 1
        except FileError:
            if samples.files is None or not isinstance(images := self._preparation, Images):
                raise
            errors = decoders.errors_of(samples.files[done:].tolist(), images.shape[0], images.decoding)
            faults |= {row: error for row, error in enumerate(errors, done) if error}
            yield from self.batches(samples, faults, done)
