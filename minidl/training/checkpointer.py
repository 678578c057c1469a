"""Keeping a run safe: when its files are written and in what order, and stopping it at a signal."""

import json
import os
import shlex
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core import tensor_file
from minidl.core.sharing import raw_copy
from minidl.core.tensor import Tensor
from minidl.core.tensor_file import TensorFile, save_file
from minidl.distributed import size, world
from minidl.ir.dtypes import FLOATS, Array
from minidl.layers.state import uncopied
from minidl.support.errors import FileError, FileInUseError
from minidl.support.files import SECONDS_FOR_READERS
from minidl.training import run_folder, saving
from minidl.training.progress import Metrics
from minidl.training.trainer import Trainer

# The end of an epoch is saved unless that would take more than this share of the time since the last save.
SHARE_FOR_SAVING = 0.01


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised once the run has been saved."""

    def __init__(self, number: int, folder: Path) -> None:
        quoted = shlex.quote(str(folder))
        if os.name == "nt" and quoted != str(folder):  # Its command prompt knows only double quotes.
            quoted = f'"{folder}"'
        super().__init__(f"interrupted, and saved. To go on: minidl train --resume {quoted}")
        self.status = 128 + number


class Checkpointer:
    """The only writer of a run's weights, checkpoint and metrics. Of several ranks, only the first writes."""

    def __init__(self, trainer: Trainer, folder: Path, save_every: float) -> None:
        self.trainer, self.folder, self.save_every = trainer, folder, save_every
        self._items: saving.Items = {"model": trainer.classifier.model, "optimizer": trainer.optimizer}
        self._saved_at, self._saving_took, self._signal = time.monotonic(), 0.0, 0
        self._leads, self._alone = world.leads(), size() == 1
        self._named = trainer.classifier.model._named_variables()
        self._unsaved_best: dict[str, Tensor | Array] = {}

    def restore(self) -> None:
        """Go back to the checkpoint, if there is one yet. The metrics may have run ahead of it."""
        if (path := self.folder / run_folder.CHECKPOINT).exists():
            content = run_folder.read_weights(path)
            progress = run_folder.progress_in(content.header, path)
            if progress.steps > len(self.trainer.loader) or bool(progress.history) != bool(progress.kept):
                raise FileError(f"{path} is not of this run. Restore it from a copy, or start a new run.")
            if progress.kept and not (self.folder / run_folder.BEST).exists():
                raise FileError(
                    f"{self.folder} has lost its {run_folder.BEST}. Put that back, or a copy of {run_folder.LATEST}."
                )
            saving.restore(self._items, content, path)
            self.trainer.progress = progress
        elif (metrics := self.folder / run_folder.METRICS).exists() and metrics.stat().st_size:
            raise FileError(
                f"{path} is missing, and starting again would overwrite the run. Put it back, or start a new run."
            )
        if self._leads:
            save_file(self.folder / run_folder.METRICS, b"".join(map(_line, self.trainer.progress.history)))

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Inside the block, Ctrl-C or SIGTERM waits for the step to end. A second has its usual effect at once."""

        def note(number: int, frame: Any) -> None:
            self._signal = number
            put_back()

        def put_back() -> None:
            for number, handler in before.items():
                signal.signal(number, handler)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (signal.SIG_IGN, None)}
        try:
            for number in before:
                signal.signal(number, note)
            yield
        finally:
            put_back()

    def after_step(self) -> None:
        """Save if that is due, and stop the run if a signal has come."""
        # All ranks stop after the same step.
        number = self._signal if self._alone else int(world.all_gather(np.array(self._signal)).max())
        if self._leads and (number or time.monotonic() - self._saved_at >= self.save_every):
            self._save_around_readers(final=bool(number))
        if number:
            raise Stopped(number, self.folder)

    def after_epoch(self, last: bool) -> None:
        """Keep a copy of the weights if they are the best so far, save if that is cheap, and log the metrics."""
        if not self._leads:
            return
        progress = self.trainer.progress
        if progress.kept and progress.kept.epoch == len(progress.history):
            for name, x in self._named:  # A copy on the device is quicker, but a memory limit leaves no room for it.
                self._unsaved_best[name] = _on_host(x) if self.trainer.arena.is_tight else raw_copy(x)
        if last or self._saving_took <= SHARE_FOR_SAVING * (time.monotonic() - self._saved_at):
            self._save_around_readers(final=last)
        try:
            with (self.folder / run_folder.METRICS).open("ab") as file:
                file.write(_line(progress.history[-1]))
        except OSError as error:
            raise FileError(f"cannot write the metrics in {self.folder}: {error.strerror}. Make room.") from None

    def _save_around_readers(self, final: bool) -> None:
        """Save. On Windows a program that keeps a run's file open puts that off, and a `final` save waits for it."""
        while True:
            try:
                return self.save()
            except FileInUseError as error:
                warnings.warn(f"{error} {'Waiting' if final else 'Training goes on unsaved'} until then.", stacklevel=1)
                self._saved_at, self._saving_took = time.monotonic(), SECONDS_FOR_READERS
                if not final:
                    return

    def save(self) -> None:
        """Write the weights and then the checkpoint, so that whatever it says has been written really has."""
        trainer, start = self.trainer, time.monotonic()
        with trainer.spending("saving", of_epoch=False):
            arrays, header = saving.checkpoint(self._items)
            for name, value in arrays.items():  # No loss has been computed yet from the last update.
                array = np.asarray(value)
                if array.dtype in FLOATS and not (finite := np.isfinite(array)).all():
                    trainer.require_finite(float(array[~finite][0]), name)
            self.save_best()
            self._write_weights(run_folder.LATEST, {name: arrays[f"model/{name}"] for name, _ in self._named})
            header = {**header, **run_folder.header(progress=trainer.progress)}
            tensor_file.write(self.folder / run_folder.CHECKPOINT, TensorFile(arrays, header))
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - start

    def save_best(self) -> None:
        """Write the best weights, if they have changed since they were last written."""
        if best := self._unsaved_best:
            self._write_weights(run_folder.BEST, {name: _on_host(x) for name, x in best.items()})
            self._unsaved_best = {}

    def _write_weights(self, name: str, weights: dict[str, Array]) -> None:
        classifier = self.trainer.classifier
        header = run_folder.header(description=classifier._description) | saving.header_for(uncopied(classifier.model))
        tensor_file.write(self.folder / name, TensorFile(weights, header))


def _on_host(x: Tensor | Array) -> Array:
    """Return a tensor's values without raising for a step's failed check, so that a failed run can still be saved."""
    return x.device.read(x._storage, x._spec) if isinstance(x, Tensor) else x


def _line(metrics: Metrics) -> bytes:
    return json.dumps(metrics.record()).encode() + b"\n"
