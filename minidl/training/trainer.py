"""The loop that trains an image classifier: a compiled step, fed batches of 8-bit images."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl import ops
from minidl.compiler.function import compile
from minidl.core.arguments import integer, real
from minidl.core.errors import ArgumentError, MinidlError
from minidl.core.spec import FLOAT32
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.data.dataset import Dataset, batches, shuffled_batches
from minidl.layers import Layer
from minidl.optim import SGD, OneCycle
from minidl.training.augmentation import augmented

MOMENTUM, WEIGHT_DECAY = 0.9, 5e-4
MOST_EPOCHS = 10**9  # so that the count of steps fits the schedule's 64 bits
SECONDS_BETWEEN_READS = 0.5  # reading the loss makes the host wait for the device, so it is not done every step

Progress = Callable[[int, float], None]  # told the steps done in this epoch, and their mean loss


class DivergenceError(MinidlError):
    """The loss is no longer a finite number."""


@dataclass(frozen=True)
class Recipe:
    """Nesterov SGD under a one-cycle schedule that peaks at `lr`. `seed` decides the order of the samples."""

    epochs: int = 2
    batch_size: int = 128
    lr: float = 0.03
    seed: int = 0
    augment: bool = False  # whether the training images are shifted and flipped at random

    def __post_init__(self) -> None:
        if integer("the number of epochs", self.epochs) > MOST_EPOCHS:
            raise ArgumentError(f"the number of epochs must be at most {MOST_EPOCHS:,}, but got {self.epochs}.")
        integer("the batch size", self.batch_size, least=2)  # batch norm cannot train on a lone sample
        integer("a seed", self.seed, least=0)
        if real("the learning rate", self.lr) == 0:
            raise ArgumentError("a learning rate of 0 would learn nothing. Use one above 0, such as 0.03.")


class Metrics(NamedTuple):
    epoch: int  # from 1
    loss: float  # the mean over the training samples
    accuracy: float  # the fraction of the held-out samples classed correctly
    seconds: float  # of training and evaluation together


def scaled(images: Tensor) -> Tensor:
    """8-bit images as the model takes them, in [0, 1]. Done inside the step, a quarter of the bytes travel."""
    return images.astype(FLOAT32) / 255


class Trainer:
    """Trains a model on the device that it is on, under the settings in force when an epoch is run."""

    def __init__(self, model: Layer, dataset: Dataset, recipe: Recipe) -> None:
        self.model, self.dataset, self.recipe = model, dataset, recipe
        model.setup(dataset.training.images.shape[1:])
        self.steps_per_epoch = len(batches(len(dataset.training), recipe.batch_size))
        schedule = OneCycle(recipe.lr, recipe.epochs * self.steps_per_epoch)
        self.optimizer = SGD(model.parameters(), schedule, MOMENTUM, WEIGHT_DECAY, nesterov=True)
        # Sums that stay on the device, so that the host can run ahead of it.
        device = model.parameters()[0].device
        self._loss = Variable(np.float64(0), trainable=False, device=device)
        self._correct = Variable(np.int64(0), trainable=False, device=device)
        self.step, self._score = compile(self._train_on), compile(self._evaluate_on)

    def run_epoch(self, epoch: int, progress: Progress | None = None) -> Metrics:
        """Train on every training sample once, then evaluate."""
        start = time.perf_counter()
        loss, accuracy = self._train(epoch, progress), self._evaluate(epoch)
        return Metrics(epoch, loss, accuracy, time.perf_counter() - start)

    def _train_on(self, images: Tensor, labels: Tensor) -> None:
        x = scaled(images)
        if self.recipe.augment:
            x = augmented(x.to_device(self._loss.device))  # a NumPy batch has no device until it meets a Variable
        with Tape() as tape:
            loss = ops.cross_entropy(self.model(x), labels)
        self.optimizer.step(tape.gradients(loss))
        self._loss.assign(self._loss + loss * len(labels))

    def _evaluate_on(self, images: Tensor, labels: Tensor) -> None:
        logits = self.model(scaled(images))
        self._loss.assign(self._loss + ops.cross_entropy(logits, labels) * len(labels))
        self._correct.assign(self._correct + (logits.argmax(1) == labels).sum())

    def _train(self, epoch: int, progress: Progress | None) -> float:
        samples, seen, last_read = self.dataset.training, 0, time.perf_counter()
        self.model.train()
        self._loss.assign(0)
        for done, rows in enumerate(shuffled_batches(len(samples), self.recipe.batch_size, self.recipe.seed, epoch), 1):
            batch = samples.take(rows)
            self.step(batch.images, batch.labels)
            seen += len(batch)
            if time.perf_counter() - last_read >= SECONDS_BETWEEN_READS:
                loss, last_read = self._mean_loss(seen, "training", epoch), time.perf_counter()
                if progress:
                    progress(done, loss)
        return self._mean_loss(seen, "training", epoch)

    def _evaluate(self, epoch: int) -> float:
        samples = self.dataset.held_out
        self.model.eval()
        self._loss.assign(0)
        self._correct.assign(0)
        for rows in batches(len(samples), self.recipe.batch_size):
            batch = samples.take(rows)
            self._score(batch.images, batch.labels)
        self._mean_loss(len(samples), "held-out", epoch)  # the only loss that sees the epoch's last update
        return int(self._correct) / len(samples)

    def _mean_loss(self, count: int, which: str, epoch: int) -> float:
        loss = float(self._loss) / count
        if not math.isfinite(loss):
            raise DivergenceError(
                f"training diverged: the {which} loss became {loss} in epoch {epoch}. "
                f"Try a learning rate well below {self.recipe.lr:g}."
            )
        return loss
