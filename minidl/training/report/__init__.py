"""A run's report.html: one file with no script, which fetches nothing."""

import base64
import colorsys
import functools
import io
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.explain import launch_seconds
from minidl.core.tensor_file import save_file
from minidl.data.dataset import Dataset, Samples
from minidl.data.formats import archives
from minidl.data.images.masks import IGNORED
from minidl.distributed import world
from minidl.ir.dtypes import UINT8, Array
from minidl.support.errors import DeviceMemoryError, FileError
from minidl.training import overview, run_folder
from minidl.training.classifier import Classifier
from minidl.training.evaluation import Evaluation, is_share, shown, title
from minidl.training.report import charts
from minidl.training.trainer import Trainer

MATRIX_CLASSES = 25  # Of more classes, those with the most mistakes are shown.
LISTED_CLASSES = 200  # Of more classes, those with the lowest recall are listed.
PLOTTED_QUANTITIES = 4
MISTAKES, SEGMENTATION_MISTAKES = 24, 8
THUMBNAIL = 128


class Mistake(NamedTuple):
    name: str
    words: str
    pictures: list[str]  # These are PNG files in Base64.


def write(
    trainer: Trainer,
    dataset: Dataset,
    warnings: Sequence[str],
    result: Evaluation | None,
    launches: Sequence[tuple[str, float]] | None = None,
) -> None:
    """Write the report. A run that was stopped has no `launches`, and may have no `result`, as it must end at once."""
    progress, classifier = trainer.progress, trainer.classifier
    if progress.kept is None or not world.leads():
        return
    headline, finished = classifier._task.headline, launches is not None
    scale, unit = (100, "%") if is_share(headline) else (1, "")
    page = _template().render(
        name=classifier.run.resolve().name,
        task=classifier.task,
        headline=title(headline),
        score=result and shown(headline, result.metrics[headline]),
        scores=[line for line in (result._lines() if result else ()) if line[0] != "warning"],
        warnings=[*(result._warnings() if result else ()), *warnings],
        account=overview.of_data(dataset, trainer) + overview.of_training(trainer),
        columns=classifier._description.columns,
        progress=progress,
        epochs=trainer.recipe.epochs,
        validates=trainer.validates,
        loss=charts.curve([metrics.loss for metrics in progress.history]),
        watched=charts.curve([scale * metrics.scores[headline] for metrics in progress.history], unit),
        classes=classifier.classes,
        matrix=_matrix(result) if result and classifier.task == "classification" else None,
        by_class=_by_class(result) if result else [],
        scatters=_scatters(result) if result and classifier.task == "regression" else [],
        mistakes=_mistakes(result, classifier, finished) if result and classifier.task != "custom" else None,
        colours=[f"#{bytes(colour).hex()}" for colour in _palette()] if classifier.task == "segmentation" else [],
        spent=Counter({what: max(seconds, 0) for what, seconds in progress.spent.items()}).most_common(),
        launches=launches,
    )
    save_file(classifier.run / run_folder.REPORT, page.encode(errors="replace"), durable=False)


@functools.cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))


def _matrix(result: Evaluation) -> dict[str, Any]:
    """Return the confusion matrix's counts, each class's total, and which classes to show."""
    counts = Counter(zip(result.labels.tolist(), result.predicted.tolist(), strict=True))
    totals, missed = Counter[int](), Counter(dict.fromkeys(range(len(result.classes)), 0))
    for (label, predicted), count in counts.items():
        totals[label] += count
        for involved in (label, predicted) if label != predicted else ():
            missed[involved] += count
    return {"shown": sorted(label for label, _ in missed.most_common(MATRIX_CLASSES)), "n": counts, "totals": totals}


def _by_class(result: Evaluation) -> list[tuple[int, int, int, int]]:
    """Return classes' positions, each with how often it was found rightly, was predicted, and was the label."""
    rows = [(number, *counts[1:]) for number, counts in enumerate(result._class_counts())]
    return sorted(sorted(rows, key=lambda row: row[1] / row[3] if row[3] else 1)[:LISTED_CLASSES])


def _scatters(result: Evaluation) -> list[charts.Chart]:
    true, predicted = (each.reshape(len(each), -1).T[:PLOTTED_QUANTITIES] for each in (result.labels, result.predicted))
    return list(map(charts.scatter, true, predicted))


def _mistakes(result: Evaluation, classifier: Classifier, finished: bool) -> list[Mistake]:
    """Return the worst mistakes. Masks are predicted only if the run has `finished`, as a stopped one must end soon."""
    task, samples = result._task, result._samples
    errors, segments = task.errors(result._summaries, samples.labels), samples.task == "segmentation"
    worst = np.argsort(-errors, kind="stable")[: SEGMENTATION_MISTAKES if segments else MISTAKES]
    mistakes = []
    for row in worst[errors[worst] > 0].tolist():
        sample, pictures = samples.take(slice(row, row + 1)), []
        if len(sample.inputs.shape) == 4:
            with suppress(FileError):  # The file has gone since, but its name is still of use.
                pictures = _pictures(sample, classifier if finished else None)
        label = None if segments else samples.labels[row]
        name = archives.as_named(samples.name(row))
        mistakes.append(Mistake(name, task.mistake(result._summaries[row], label), pictures))
    return mistakes


def _pictures(sample: Samples, classifier: Classifier | None) -> list[str]:
    """Return the image as the model saw it and, for segmentation, its mask and the one that `classifier` predicts."""
    pixels = sample.images[0]
    if pixels.dtype != UINT8:
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(UINT8)
    pictures = [pixels[:3].transpose(1, 2, 0) if len(pixels) > 2 else pixels[0]]
    if sample.task == "segmentation":
        masks = [true := np.asarray(sample.labels)[0]]
        if classifier is not None:
            for _, found in classifier._predictor.batches(sample, {}):
                masks += [np.where(true == IGNORED, IGNORED, each.argmax(0)) for each in found]
        pictures += [_palette()[mask] for mask in masks]
    return list(map(_thumbnail, pictures))


def _palette() -> Array:
    """Return a colour for each value of a mask. Neighbouring classes get hues that are far apart."""
    colours = np.array([colorsys.hsv_to_rgb(0.382 * number % 1, 0.7, 240) for number in range(256)], UINT8)
    colours[0], colours[IGNORED] = 40, 255
    return colours


def _thumbnail(pixels: Array) -> str:
    from PIL import Image

    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def launches(trainer: Trainer) -> list[tuple[str, float]]:
    """Return one step's seconds by kind of launch, with the longest first."""
    trainer.classifier._network.train()
    seconds: dict[str, float] = {}
    with closing(trainer.loader.epoch(1, draws=True)) as batches, suppress(DeviceMemoryError):
        program = trainer.step._program_for(*next(batches), trainer.batch_sizes[0])
        batches.close()
        timed = launch_seconds(program, trainer.arena, runs=3 if program.device.asynchronous else 1)
        for (node, _), taken in zip(program.schedule.launches, timed, strict=True):
            kind = "matrix products" if node.op.contraction else "norms, activations, pooling, update"
            kind = f"convolution, {node.op.direction.replace('_', ' ')}" if node.op.direction else kind
            kind = "sums over ranks" if node.op.collective else kind
            seconds[kind] = seconds.get(kind, 0) + taken
    return sorted(seconds.items(), key=lambda item: -item[1])
