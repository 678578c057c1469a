"""The loop that trains a classifier: a compiled step fed by a loader, and how far it has come."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import msgspec
import numpy as np

from minidl import ops
from minidl.compiler.function import compile
from minidl.core.errors import MinidlError
from minidl.core.spec import UINT8
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.data.dataset import Dataset, Lazy, batches, resized
from minidl.data.image_files import SMALL_SIDE
from minidl.distributed import DataParallel, average, synchronise_batch_norm, world
from minidl.optim import SGD, OneCycle
from minidl.training import sharing
from minidl.training.augmentation import augmented, with_margin
from minidl.training.classifier import Classifier
from minidl.training.recipe import MOMENTUM, WEIGHT_DECAY, Recipe

SECONDS_BETWEEN_READS = 0.5  # reading the loss makes the host wait for the device, so it is not done every step
MISTAKES_KEPT = 24

Count = Annotated[int, msgspec.Meta(ge=0)]


class DivergenceError(MinidlError):
    """The loss is no longer a finite number."""


class Metrics(msgspec.Struct, frozen=True):
    epoch: int  # from 1
    loss: float  # the mean over the training samples
    accuracy: float  # the fraction of the held-out samples classed correctly
    seconds: float  # of training and evaluation together


class Best(msgspec.Struct, frozen=True):
    """The latest of the most accurate epochs, and what it made of the held-out samples."""

    metrics: Metrics
    confusion: list[tuple[Count, Count, Count]]  # a class, what it was taken for, and how often
    mistakes: list[tuple[Count, Count, float]]  # a sample, what it was taken for, and with what probability


class Progress(msgspec.Struct):
    """What a checkpoint needs beside the model, the optimiser and the random state."""

    history: list[Metrics] = []
    best: Best | None = None
    # Of the epoch under way:
    steps: Count = 0
    samples: Count = 0
    loss: float = 0.0  # summed over those samples
    seconds: float = 0.0
    spent: dict[str, float] = {}  # the whole run's seconds, by what they went on

    @property
    def epoch(self) -> int:
        return len(self.history) + 1


class Trainer:
    """Trains a classifier on its device, under the settings in force when an epoch is run."""

    def __init__(
        self,
        classifier: Classifier,
        dataset: Dataset,
        recipe: Recipe,
        workers: int | None,
        synchronised: bool | None,
    ) -> None:
        assert recipe.batch_size and recipe.epochs and recipe.lr
        self.classifier, self.recipe, self.progress = classifier, recipe, Progress()
        device, shape = classifier._device, classifier._task.shape
        training, self.held_out = resized(dataset.training, shape), resized(dataset.held_out, shape)
        small = training is dataset.training and max(shape) <= SMALL_SIDE
        if recipe.augment and isinstance(training.inputs, Lazy) and training.inputs.dtype == UINT8 and not small:
            training = resized(training, with_margin(shape))
        self.loader = sharing.SharesLoader(
            training, recipe.batch_size, device=device, seed=recipe.seed, workers=workers
        )
        self.batch_sizes = [rows.stop - rows.start for rows in batches(len(training), recipe.batch_size)]
        self._classify_held_out = sharing.evaluator(classifier, self.held_out, recipe.batch_size, workers)
        if sharing.too_small_for_batch_norm(self.batch_sizes) if synchronised is None else synchronised:
            synchronise_batch_norm(classifier.model)
        schedule = OneCycle(recipe.lr, recipe.epochs * len(self.loader))
        sgd = SGD(classifier.model.parameters(), schedule, MOMENTUM, WEIGHT_DECAY, nesterov=True)
        self.optimizer = DataParallel(sgd)
        # A sum that stays on the device, so that the host can run ahead of it.
        self._loss = Variable(np.float64(0), trainable=False, device=device)
        self.recent_loss: float | None = None  # the epoch's mean when it was last read
        self.step, self._compiled_for, self._clock = compile(self._train_on), set[int](), time.perf_counter()

    def _train_on(self, inputs: Tensor, labels: Tensor, draws: Tensor, count: int) -> None:
        """`count` is the size of the batch, of which this rank has a share."""
        if self.recipe.augment:
            inputs = augmented(inputs, draws, self.classifier._task.shape)
        with Tape() as tape:
            loss = ops.cross_entropy(self.classifier._network(inputs), labels)
        self.optimizer.step(tape.gradients(loss), len(labels))
        self._loss.assign(self._loss + average({"loss": loss}, len(labels))["loss"] * count)

    def run_epoch(self, between: Callable[[], None]) -> Metrics:
        """Train on the rest of the epoch's samples, then evaluate. Between batches, the run can be saved or stopped."""
        progress, waited, leads = self.progress, self.loader._seconds_waited, world.leads()
        self.classifier._network.train()
        self._loss.assign(progress.loss)
        self._clock = time.perf_counter()
        with closing(self.loader.epoch(progress.epoch, start=progress.steps, draws=True)) as shares:
            for share in shares:
                if (count := self.batch_sizes[progress.steps]) in self._compiled_for:
                    self.step(*share, count)
                else:
                    self._compiled_for.add(count)
                    with self.spending("compiling, and first steps"):
                        self.step(*share, count)
                progress.steps, progress.samples = progress.steps + 1, progress.samples + count
                if leads and time.perf_counter() - self._clock >= SECONDS_BETWEEN_READS:
                    self.catch_up()
                between()
        for activity, sign in (("waiting for data", 1), ("training steps", -1)):
            progress.spent[activity] = progress.spent.get(activity, 0) + sign * (self.loader._seconds_waited - waited)
        with self.spending("evaluating"):
            predicted, probabilities = self._classify_held_out(between)
        self.require_finite(float(probabilities.sum()), "a held-out probability")  # only these see the last update
        accuracy = float(np.mean(predicted == self.held_out.labels))
        metrics = Metrics(progress.epoch, progress.loss / progress.samples, accuracy, progress.seconds)
        if progress.best is None or accuracy >= progress.best.metrics.accuracy:
            pairs, counts = np.unique(self.held_out.labels << 32 | predicted, return_counts=True)
            confusion = list(zip((pairs >> 32).tolist(), (pairs % 2**32).tolist(), counts.tolist(), strict=True))
            wrong = np.flatnonzero(predicted != self.held_out.labels)
            worst = wrong[np.argsort(-probabilities[wrong], kind="stable")[:MISTAKES_KEPT]].tolist()
            progress.best = Best(metrics, confusion, [(n, int(predicted[n]), float(probabilities[n])) for n in worst])
        self.progress = Progress([*progress.history, metrics], progress.best, spent=progress.spent)
        self._loss.assign(0)
        return metrics

    def catch_up(self) -> None:
        """Wait for the device, and bring the loss and the times in `progress` up to date."""
        self.progress.loss = self.require_finite(float(self._loss), "the training loss")
        self.recent_loss = self.progress.loss / self.progress.samples if self.progress.samples else None
        self._count("training steps")

    @contextmanager
    def spending(self, activity: str, of_epoch: bool = True) -> Iterator[None]:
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
