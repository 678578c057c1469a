"""A run's report.html: one file with no script, which fetches nothing."""

import base64
import io
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from minidl.compiler.explain import launch_seconds
from minidl.compiler.program import Arena
from minidl.compiler.trace import Arguments
from minidl.core.errors import DeviceMemoryError, FileError
from minidl.core.spec import UINT8
from minidl.core.tensor_file import save_file
from minidl.data.dataset import Dataset, Samples, resized
from minidl.distributed import world
from minidl.training import run_folder
from minidl.training.trainer import Best, Trainer

MATRIX_CLASSES = 25  # of more, those with the most mistakes are shown
THUMBNAIL = 128


def write(trainer: Trainer, dataset: Dataset, folder: Path, finished: bool) -> None:
    """Only a finished run has its step profiled, as a stopped one should end at once."""
    import jinja2

    progress, classes = trainer.progress, trainer.classifier.classes
    launches = _launches(trainer) if finished else []  # a step needs every rank
    if progress.best is None or not world.leads():
        return
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        name=folder.resolve().name,
        dataset=dataset,
        recipe=trainer.recipe,
        device=trainer.classifier._device,
        progress=progress,
        classes=classes,
        loss=_curve([metrics.loss for metrics in progress.history]),
        accuracy=_curve([100 * metrics.accuracy for metrics in progress.history]),
        matrix=_matrix(progress.best, len(classes)),
        mistakes=[_mistake(trainer.held_out, *each) for each in progress.best.mistakes],
        spent=Counter({what: max(seconds, 0) for what, seconds in progress.spent.items()}).most_common(),
        launches=launches,
    )
    save_file(folder / run_folder.REPORT, page.encode(errors="replace"), durable=False)


def _curve(values: Sequence[float]) -> dict[str, Any]:
    """Points and ticks as fractions of the plot, with round numbers on both axes."""

    def ticks(low: float, high: float, least: float) -> list[float]:
        rough = max((high - low) / 4, least)
        step = min(size for n in (1, 2, 5, 10) if (size := n * 10 ** math.floor(math.log10(rough))) >= rough)
        last = math.ceil(high / step)
        return [n * step for n in range(min(math.floor(low / step), last - 1), last + 1)]

    up, span = ticks(min(values), max(values), max(values) / 100 or 1), max(len(values) - 1, 1)
    epochs = sorted({1, *ticks(1, len(values), 1)})
    return {
        "points": [(n / span, (value - up[0]) / (up[-1] - up[0]), value) for n, value in enumerate(values)],
        "up": [(n / (len(up) - 1), f"{tick:.4g}") for n, tick in enumerate(up)],
        "across": [((tick - 1) / span, int(tick)) for tick in epochs if 1 <= tick <= len(values)],
    }


def _matrix(best: Best, classes: int) -> dict[str, Any]:
    counts, totals, missed = Counter[tuple[int, int]](), Counter[int](), Counter(dict.fromkeys(range(classes), 0))
    for label, predicted, count in best.confusion:
        counts[label, predicted] = count
        totals[label] += count
        for involved in (label, predicted) if label != predicted else ():
            missed[involved] += count
    return {"shown": sorted(label for label, _ in missed.most_common(MATRIX_CLASSES)), "n": counts, "totals": totals}


def _mistake(samples: Samples, row: int, predicted: int, probability: float) -> dict[str, Any]:
    sample, picture = samples.take(slice(row, row + 1)), ""
    name = f"held-out sample {row}" if sample.files is None else str(sample.files[0])
    if len(shape := sample.inputs.shape[1:]) == 1:
        name = ", ".join(f"{value:.4g}" for value in sample.images[0, :8]) + ", …" * (shape[0] > 8)
    else:
        from PIL import Image

        with suppress(FileError):  # the file has gone since, but its name is still of use
            pixels = (sample if sample.files is None else resized(sample, (3, THUMBNAIL, THUMBNAIL))).images[0]
            if pixels.dtype != UINT8:
                pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(UINT8)
            image = Image.fromarray(pixels[:3].transpose(1, 2, 0) if len(pixels) > 2 else pixels[0])
            image.thumbnail((THUMBNAIL, THUMBNAIL))
            image.save(file := io.BytesIO(), "PNG")
            picture = base64.b64encode(file.getvalue()).decode()
    return {"name": name, "picture": picture, "label": sample.labels[0], "taken": predicted, "p": probability}


def _launches(trainer: Trainer) -> list[tuple[str, float]]:
    """One step's seconds by kind of launch, on scratch memory, which takes the place of the step's own."""
    trainer.classifier._network.train()
    trainer.step._arena, seconds = Arena(), dict[str, float]()
    with closing(trainer.loader.epoch(1, draws=True)) as batches, suppress(DeviceMemoryError):
        program = trainer.step._entry_for(Arguments.of((*next(batches), trainer.batch_sizes[0]), {})).program
        batches.close()
        timed = launch_seconds(program, runs=3 if program.device.asynchronous else 1)
        for (node, _), taken in zip(program.launches, timed, strict=True):
            kind = "matrix products" if node.op.contraction else "norms, activations, pooling, update"
            kind = f"convolution, {node.op.direction.replace('_', ' ')}" if node.op.direction else kind
            kind = "sums over ranks" if node.op.collective else kind
            seconds[kind] = seconds.get(kind, 0) + taken
    return sorted(seconds.items(), key=lambda item: -item[1])
