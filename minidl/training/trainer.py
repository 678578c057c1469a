"""The loop that trains a model: a compiled step fed by a loader."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from minidl.compiler.arena import Arena
from minidl.compiler.function import Compiled
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.data.dataset import Dataset, batches
from minidl.data.loader import Loader
from minidl.distributed import DataParallel, average, size, synchronise_batch_norm, world
from minidl.ir.dtypes import FLOAT64, Array
from minidl.support.errors import DeviceMemoryError, MinidlError
from minidl.support.sizes import ceil_div
from minidl.training import sharding
from minidl.training.classifier import Classifier
from minidl.training.progress import Kept, Metrics, Progress
from minidl.training.recipe import Recipe

SECONDS_BETWEEN_READS = 0.5  # Reading the loss makes the host wait for the device, so it is not done at every step.


class DivergenceError(MinidlError):
    """The loss is no longer a finite number."""


class Trainer:
    """Trains a model on its device, under the settings in force when an epoch is run.

    After each epoch it scores the validation samples, which decide the epoch to keep. If there are none, it keeps the
    latest epoch, and scores the held-out samples only for the user to watch.
    """

    def __init__(
        self,
        classifier: Classifier,
        dataset: Dataset,
        recipe: Recipe,
        workers: int | None,
        synchronised: bool | None,
        memory_limit: int | None = None,
    ) -> None:
        assert recipe.batch_size
        self.classifier, self.recipe, self.progress = classifier, recipe, Progress()
        device, preparation, self._workers = classifier._device, classifier._preparation, workers
        self._training = training = preparation.for_training(dataset.training, recipe)
        self.loader = sharding.SharesLoader(
            training, recipe.batch_size, device=device, seed=recipe.seed, workers=workers
        )
        self.batch_sizes = [rows.stop - rows.start for rows in batches(len(training), recipe.batch_size)]
        self.validates, self.held_out = dataset.validation is not None, preparation.conformed(dataset.held_out)
        self._watched = self.held_out if dataset.validation is None else preparation.conformed(dataset.validation)
        self.arena = Arena(memory_limit)  # Training and evaluation share it, so the limit holds for the two together.
        self.step = Compiled(self._train_on, self.arena)
        self._summarised = Compiled(classifier._summaries_of, self.arena)
        self._summarise = sharding.evaluator(classifier, self._summarised, self._watched, recipe.batch_size, workers)
        self.latest_summaries: Array | None = None  # These are of the held-out samples, if those are watched.
        if sharding.too_small_for_batch_norm(self.batch_sizes) if synchronised is None else synchronised:
            synchronise_batch_norm(classifier.model)
        self.optimizer = DataParallel(preparation.optimizer(classifier.model, recipe, len(self.loader)))
        # This sum stays on the device, so that the host can run ahead of it.
        self._loss = Variable(np.float64(0), trainable=False, device=device)
        self.recent_loss: float | None = None  # This is the epoch's mean when it was last read.
        self._compiled_for, self._clock = set[int](), time.perf_counter()

    def _train_on(self, inputs: Tensor, labels: Tensor, draws: Tensor, count: int) -> None:
        """Take a step on this rank's share of a batch of `count` samples."""
        classifier = self.classifier
        with Tape() as tape:
            loss = classifier._preparation.training_loss(
                classifier._network, inputs, labels, draws, classifier._loss, self.recipe
            )
        self.optimizer.step(tape.gradients(loss), len(labels))
        # `int` makes the count a constant. As an input it would be sent to the device at every step.
        self._loss.assign(self._loss + average({"loss": loss}, len(labels))["loss"] * int(count))

    def run_epoch(self, between: Callable[[], None]) -> Metrics:
        """Train on the rest of the epoch's samples, then evaluate. Between batches, the run can be saved or stopped."""
        progress, task = self.progress, self.classifier._task
        self._train_on_the_rest(between)
        with self.spending("evaluating"):
            summaries, labels = self._summarise(between), self._watched.labels
        self.require_finite(float(summaries.sum(dtype=FLOAT64)), "a prediction")  # Only these see the last update.
        scores = task.metrics(task.tallies(summaries, labels).sum(0))
        metrics = Metrics(progress.epoch, progress.loss / progress.samples, scores, progress.seconds)
        kept = Kept(progress.epoch, task.merit(summaries, labels) if self.validates else None)
        if progress.kept and progress.kept.merit is not None and kept.merit is not None:
            kept = kept if kept.merit >= progress.kept.merit else progress.kept
        self.progress = Progress([*progress.history, metrics], kept, spent=progress.spent)
        self.latest_summaries = None if self.validates else summaries
        self._loss.assign(0)
        return metrics

    def _train_on_the_rest(self, between: Callable[[], None]) -> None:
        progress, waited, leads = self.progress, self.loader._seconds_waited, world.leads()
        self._set_modes()
        self._loss.assign(progress.loss)
        self._clock = time.perf_counter()
        with closing(self.loader.epoch(progress.epoch, start=progress.steps, draws=True)) as shares:
            for share in shares:
                if (count := self.batch_sizes[progress.steps]) in self._compiled_for:
                    self.step(*share, count)
                else:
                    with self.spending("compiling, and first steps"):
                        self._take_first_step(share, count)
                    self._compiled_for.add(count)
                progress.steps, progress.samples = progress.steps + 1, progress.samples + count
                if leads and time.perf_counter() - self._clock >= SECONDS_BETWEEN_READS:
                    self.catch_up()
                between()
        for activity, sign in (("waiting for data", 1), ("training steps", -1)):
            progress.spent[activity] = progress.spent.get(activity, 0) + sign * (self.loader._seconds_waited - waited)

    def _set_modes(self) -> None:
        self.classifier._network.train()
        self.classifier._preparation.begin_epoch(self.classifier.model, self.recipe, self.progress.epoch)

    def _take_first_step(self, share: Sequence[Tensor], count: int) -> None:
        """Take the first step of a batch size. A limit that is too low for what follows is refused now too."""
        errors, looks_ahead = [], self.arena.limit is not None and not self._compiled_for
        ahead = [self._plan_largest_step, self._plan_evaluation] if looks_ahead else []
        for attempt in (lambda: self.step(*share, count), *ahead):
            try:
                attempt()
            except DeviceMemoryError as error:
                if not error.least_limit:
                    raise
                errors.append(error)
        if errors:
            raise max(errors, key=lambda error: error.least_limit)

    def _plan_largest_step(self) -> None:
        """Raise if the largest batch cannot keep within the limit in the last epoch, when the most layers train."""
        count, recipe, classifier = max(self.batch_sizes), self.recipe, self.classifier
        if count > self.batch_sizes[self.progress.steps] or self.progress.epoch <= (recipe.head_epochs or 0):
            loader = sharding.SharesLoader(
                self._training.take(slice(count)), count, device=classifier._device, workers=0
            )
            (share,) = loader.epoch(1, draws=True)
            classifier._preparation.begin_epoch(classifier.model, recipe, recipe.epochs or 1)
            Compiled(self._train_on, self.arena)._program_for(*share, count)

    def _plan_evaluation(self) -> None:
        """Raise if evaluation cannot keep within the limit, beside the optimiser's state."""
        assert self.recipe.batch_size
        samples = max(self._watched, self.held_out, key=len)
        parts = batches(ceil_div(len(samples), size()), ceil_div(self.recipe.batch_size, size()))
        most = max(rows.stop - rows.start for rows in parts)
        (batch,) = Loader(samples.take(slice(most)), most, device=self.classifier._device, workers=0).epoch(1)
        self.classifier._network.eval()
        Compiled(self.classifier._summaries_of, self.arena)._program_for(*batch)
        self._set_modes()

    def final_summaries(self) -> Array:
        """Return the summaries of the held-out samples. The model must have the weights that were kept."""
        if self.latest_summaries is not None:
            return self.latest_summaries
        rows = self.recipe.batch_size
        assert rows
        return sharding.evaluator(self.classifier, self._summarised, self.held_out, rows, self._workers)(lambda: None)

    def close(self) -> None:
        """Drop the step, which refers back to the trainer, so that no memory waits for the garbage collector."""
        del self.step

    def catch_up(self) -> None:
        """Wait for the device, and bring the loss and the times in `progress` up to date."""
        self.progress.loss = self.require_finite(float(self._loss), "the training loss")
        self.recent_loss = self.progress.loss / self.progress.samples if self.progress.samples else None
        self._count("training steps")

    @contextmanager
    def spending(self, activity: str, of_epoch: bool = True) -> Iterator[None]:
        """Count the time inside the block as spent on `activity`."""
        self.catch_up()
        yield
        self._count(activity, of_epoch)

    def _count(self, activity: str, of_epoch: bool = True) -> None:
        now, progress = time.perf_counter(), self.progress
        progress.spent[activity] = progress.spent.get(activity, 0) + now - self._clock
        progress.seconds, self._clock = progress.seconds + (now - self._clock) * of_epoch, now

    def require_finite(self, value: float, what: str) -> float:
        if not math.isfinite(value):
            raise DivergenceError(
                f"training diverged: {what} became {value} in epoch {self.progress.epoch}. Any earlier checkpoint is "
                f"kept. Try a new run with a learning rate well below {self.recipe.lr:g}."
            )
        return value
