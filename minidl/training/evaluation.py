"""How well a model did on some samples: its scores, how sure they are, and what they should be compared with."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minidl.data.dataset import Samples
from minidl.data.identity import clusters
from minidl.ir.dtypes import FLOAT64, Array
from minidl.support.errors import StateError
from minidl.support.text import listed
from minidl.training.held_out import ALL_TRAINED_ON
from minidl.training.tasks import Classification, Custom, Task

Z_95 = 1.959964  # A normal value lies within this many deviations of its mean 95 times in 100.
RESAMPLES = 1000
MOST_BLOCKS = 1000  # More clusters than this are resampled in blocks, which costs less and has the same variance.
FEWEST_CLUSTERS = 3  # Resampling fewer than these would give an interval of next to no width.
UNEVEN = 2  # Recall is told by class once one class has this many times the samples of another.
_TITLES = {"r2": "R²", "rmse": "RMSE", "mae": "MAE", "f1": "F1", "iou": "mean IoU", "dice": "Dice"}


def title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("held_out_", "held-out "))


def is_share(metric: str) -> bool:
    return metric in ("accuracy", "f1", "iou", "dice")


def shown(metric: str, value: float) -> str:
    """Return a metric's value as people write it."""
    if is_share(metric):
        return f"{value:.2%}"
    if metric == "r2":
        return f"{round(value, 3) + 0:.3f}"
    return f"{value:,.0f}" if 1e3 <= value < 1e15 else f"{value:.4g}"


def in_words(metrics: dict[str, float], separator: str = ", ") -> str:
    return separator.join(f"{title(metric)} {shown(metric, value)}" for metric, value in metrics.items())


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's scores on some samples, with each one's true label in `labels` and the `predicted` one.

    Classes are given as positions in `classes`. `origin` says which samples they are, and `left_out` counts the
    others, which were trained on.
    """

    origin: str
    left_out: int
    _task: Task
    _samples: Samples
    _summaries: Array
    _doubts: tuple[str, ...] = ()  # These are reasons to distrust the score that the samples alone do not show.

    @property
    def classes(self) -> tuple[str, ...]:
        return self._task.classes

    @property
    def labels(self) -> Array:
        return np.asarray(self._samples.labels)

    @property
    def predicted(self) -> Array:
        return self._task.predicted(self._summaries)

    @property
    def metrics(self) -> dict[str, float]:
        """The task's scores by name, with the main one first."""
        return self._task.metrics(self._tallies.sum(0))

    @property
    def accuracy(self) -> float:
        """The fraction of the samples that were classed rightly."""
        if "accuracy" not in (metrics := self.metrics):
            raise StateError(f"a {self._task.name} has no accuracy. Its `metrics` are {listed(list(metrics))}.")
        return metrics["accuracy"]

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the main score, or None if too few samples were not trained on.

        Copies of a sample count once, and so does a group.
        """
        return None if self._trained_on else self._interval

    @property
    def baseline(self) -> dict[str, float]:
        """The `metrics` of the best answer that ignores the input: the commonest class, or the mean."""
        guessed = self._task.guessed(self._summaries, self._samples.labels)
        return {} if guessed is None else self._task.metrics(self._task.tallies(guessed, self._samples.labels).sum(0))

    def by_class(self) -> dict[str, tuple[int, int]]:
        """For each class, how many of its samples were classed rightly, and how many it has."""
        return {name: (right, count) for name, right, _, count in self._class_counts()}

    def _class_counts(self) -> list[tuple[str, int, int, int]]:
        """Return each class with how often it was found rightly, was predicted, and was the label."""
        counts = self._task.class_counts(self._summaries, self._samples.labels).tolist()
        return list(zip(self.classes, *counts, strict=True))

    @property
    def _trained_on(self) -> bool:
        return ALL_TRAINED_ON in self._doubts

    @cached_property
    def _tallies(self) -> Array:
        return self._task.tallies(self._summaries, self._samples.labels)

    @cached_property
    def _interval(self) -> tuple[float, float] | None:
        leaders, cluster_of = np.unique(clusters(self._samples), return_inverse=True)
        if isinstance(self._task, Classification):
            return _wilson(self.accuracy, len(leaders))
        if len(leaders) < FEWEST_CLUSTERS or isinstance(self._task, Custom):
            return None
        count = min(len(leaders), MOST_BLOCKS)
        blocks = np.zeros((count, *self._tallies.shape[1:]), FLOAT64)
        np.add.at(blocks, cluster_of % count, self._tallies)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        scores = [self._task.metrics(sums)[self._task.headline] for sums in np.tensordot(draws, blocks, 1)]
        low, high = np.quantile(scores, (0.025, 0.975))
        if low == 1 and is_share(self._task.headline):  # Resampling cannot show mistakes where there are none.
            return _wilson(1, len(leaders))
        return float(low), float(high)

    def _warnings(self) -> list[str]:
        """Return what a reader of the score alone would miss."""
        found, task = list(self._doubts), self._task
        if missed := [name for name, right, _, count in self._class_counts() if count and not right]:
            found.append(f"the model finds none of the samples of {listed(missed)}.")
        # Where the samples are all of one class, guessing it cannot be beaten.
        if (baseline := self.baseline) and baseline[task.headline] < 1:
            score, guessing = self.metrics[task.headline], baseline[task.headline]
            if score <= guessing:
                found.append(f"the model's {title(task.headline)} is no better than {task.guess}.")
            elif self.interval and self.interval[0] <= guessing:
                found.append(f"these samples do not show that the model is better than {task.guess}.")
        return found

    def _lines(self) -> list[tuple[str, str]]:
        """Return the result for a reader, as headings and texts."""
        headline, metrics = self._task.headline, self.metrics
        score = f"{in_words(metrics)} on {len(self._samples):,} samples: {self.origin}"
        lines = [("fit" if self._trained_on else "score", score)]
        if self.interval:
            low, high = (shown(headline, end) for end in self.interval)
            lines.append(("", f"95% interval of the {title(headline)}: {low} to {high}"))
        elif self.baseline and not self._trained_on:
            lines.append(("", "there are too few samples or groups for an interval"))
        if self.baseline:
            lines.append(("", f"{self._task.guess}: {in_words(self.baseline)}"))
        if self.left_out:
            lines.append(("", f"left out {self.left_out:,} samples that were trained on"))
        present = [(right / count, name, count) for name, right, _, count in self._class_counts() if count]
        counts = [count for _, _, count in present]
        if present and max(counts) >= UNEVEN * min(counts):
            worst = [f"{name}: {recall:.1%} of {count:,}" for recall, name, count in sorted(present)[:12]]
            lines.append(("recall", "; ".join(worst) + "; the rest are higher" * (len(present) > 12)))
        return lines + [("warning", warning) for warning in self._warnings()]

    def _record(self) -> dict[str, Any]:
        """Return the result for a program, as JSON."""
        record: dict[str, Any] = {"task": self._task.name, **self.metrics}
        record |= {"interval": self.interval, "baseline": self.baseline}
        record |= {"samples": len(self._samples), "left_out": self.left_out}
        record["trained_on"] = len(self._samples) if self._trained_on else self.left_out
        if self.classes:
            record["classes"] = {
                name: {
                    "right": right,
                    "samples": count,
                    "predicted": predicted,
                    "recall": right / count if count else None,
                }
                for name, right, predicted, count in self._class_counts()
            }
        return record | {"origin": self.origin, "warnings": self._warnings()}


def _wilson(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's score interval, which keeps its width even where every sample is right."""
    pull = Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return (centre - half if share > 0 else 0.0), (centre + half if share < 1 else 1.0)
