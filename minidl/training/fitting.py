"""`fit`: the whole of `minidl train`, from Python."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.settings import current_scope, settings
from minidl.data.dataset import Dataset
from minidl.data.identity import Seen
from minidl.data.images import decoders
from minidl.distributed import world
from minidl.layers import Layer
from minidl.support.arguments import PairLike, flag, integer, real
from minidl.support.errors import ArgumentError, MinidlError, MissingExtraError
from minidl.support.sizes import parse_bytes
from minidl.support.text import headed
from minidl.training import networks, overview, report, run_folder, saving, sharding
from minidl.training.checkpointer import Checkpointer
from minidl.training.classifier import Classifier
from minidl.training.evaluation import Evaluation, in_words
from minidl.training.held_out import CHOSEN_ON_HELD_OUT
from minidl.training.planning import planned
from minidl.training.progress import Metrics
from minidl.training.recipe import Recipe
from minidl.training.tasks import Loss
from minidl.training.trainer import Trainer

SAVE_EVERY = 60.0  # This is in seconds.
HELD_OUT = "the held-out part"


def fit(
    data: Any = None,
    model: Layer | str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    pretrained: bool | str | os.PathLike[str] | None = None,
    image_size: PairLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    augment: bool | None = None,
    mirror: bool | None = None,
    crop: bool | None = None,
    head_epochs: int | None = None,
    label: str | None = None,
    task: str | None = None,
    group: str | None = None,
    ignore: str | Sequence[str] | None = None,
    loss: Loss | None = None,
    validate: bool | None = None,
    skip_damaged: bool | None = None,
    precision: str | None = None,
    deterministic: bool | None = None,
    device: str | Device | None = None,
    memory_limit: int | str | None = None,
    workers: int | None = None,
    sync_batch_norm: bool | None = None,
    save_every: float = SAVE_EVERY,
    tensorboard: bool = False,
    verbose: bool = True,
) -> Classifier:
    """Train a model in the run folder `out`, and return it with the weights that the run kept.

    `data` is a Dataset, or anything that `data.load` takes. `model` is a Layer, or a name as `--model` takes it.
    `loss(outputs, labels)` gives a batch's mean loss, in place of the task's. The rest are the flags of `minidl train`;
    those left out get defaults that suit the data or, on resuming, the run's own. `md.settings` stands for `--prefer`
    and `--workspace-limit`. Training begins with `md.seed(seed)`.
    """
    flags = {name: value for name, value in locals().items() if name in Recipe.__struct_fields__}
    world.join()
    # Everything that is quick to refuse comes before the data, which may have to be downloaded.
    flags["model"] = networks.name_of(model)
    flags["pretrained"] = os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained
    recipe = Recipe(**flags).checked()
    place = find_device(device or (model._device if isinstance(model, Layer) else None))
    save_every, usual = real("the seconds between saves", save_every), current_scope().settings
    resume = flag("resume", resume, " Name the run's folder with out=.")
    if not isinstance(out, str | os.PathLike | None) or out == "" or "\0" in str(out):
        raise ArgumentError(f"out is the path of the run's folder, but got {out!r:.80}.")
    workers = None if workers is None else integer("the number of workers", workers, least=0)
    memory_limit = None if memory_limit is None else parse_bytes(memory_limit, "a memory limit")
    if not (loss is None or callable(loss)):
        raise ArgumentError(f"loss is a function of outputs and labels, such as ops.l1_loss, but got {loss!r:.80}.")
    sync_batch_norm = None if sync_batch_norm is None else flag("sync_batch_norm", sync_batch_norm)
    verbose = flag("verbose", verbose) and world.leads()
    tensorboard = flag("tensorboard", tensorboard) and world.leads()
    say: Callable[[overview.Lines], None] = (lambda lines: print(headed(lines))) if verbose else lambda lines: None
    with ExitStack() as stack:
        stack.callback(decoders.release)
        folder, begun = stack.enter_context(sharding.claimed(None if out is None else Path(out), resume))
        saved = run_folder.read_settings(folder) if begun else None
        if saved:
            data = run_folder.recorded_data(saved, folder) if data is None else data
            recipe = recipe.continuing(saved.kept_recipe(), folder).checked()
        precision = None if usual.precision == "fp32" else usual.precision  # Otherwise the kind of input decides.
        recipe = recipe.completed(seed=0, precision=precision, deterministic=usual.deterministic)
        dataset, chosen, classifier = planned(data, model, loss, recipe, saved, folder, place, workers)
        stack.enter_context(settings(precision=chosen.recipe.precision, deterministic=chosen.recipe.deterministic))
        trainer = Trainer(classifier, dataset, chosen.recipe, workers, sync_batch_norm, memory_limit)
        stack.callback(trainer.close)
        (checkpointer := Checkpointer(trainer, folder, save_every)).restore()
        epochs_begun = len(trainer.progress.history) + bool(trainer.progress.steps)
        if epochs_begun > (chosen.recipe.epochs or 0):
            raise ArgumentError(f"{folder} is already past epoch {chosen.recipe.epochs}. Ask for more epochs.")
        if world.leads():
            run_folder.write_settings(folder, chosen)
            run_folder.write_seen(folder, Seen.of(dataset.training, dataset.validation))
        log = stack.enter_context(_tensorboard(folder, trainer.progress.epoch)) if tensorboard else lambda metrics: None
        say(_introduction(dataset, trainer, folder))
        try:
            with checkpointer.catching_signals():
                _train(checkpointer, log, verbose)
        except BaseException:
            with suppress(MinidlError):
                checkpointer.save_best()
                so_far = trainer.latest_summaries
                result = None if so_far is None else Evaluation(HELD_OUT, 0, classifier._task, trainer.held_out, so_far)
                report.write(trainer, dataset, chosen.warnings, result)
            raise
        launches = report.launches(trainer)
        result = _finished(trainer, folder)
        report.write(trainer, dataset, chosen.warnings, result, launches)
    assert trainer.progress.kept
    kept = f"{folder / run_folder.BEST} (epoch {trainer.progress.kept.epoch})"
    say([*result._lines(), ("saved", kept), ("report", str(folder / run_folder.REPORT))])
    return classifier


def _introduction(dataset: Dataset, trainer: Trainer, folder: Path) -> overview.Lines:
    progress, run = trainer.progress, str(folder)
    if progress.history or progress.steps:
        run += f", resumed after {len(progress.history)} epochs and {progress.steps} steps"
    return (
        overview.of_data(dataset, trainer)
        + overview.of_columns(trainer)
        + overview.of_training(trainer)
        + [("run", run)]
    )


def _train(checkpointer: Checkpointer, log: Callable[[Metrics], None], verbose: bool) -> None:
    """Run the remaining epochs, with a progress bar and a line for each."""
    from tqdm import tqdm

    trainer, epochs = checkpointer.trainer, checkpointer.trainer.recipe.epochs or 0

    def between() -> None:
        checkpointer.after_step()
        if bar.update(trainer.progress.steps - bar.n) and (loss := trainer.recent_loss) is not None:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)

    for epoch in range(trainer.progress.epoch, epochs + 1):
        title, steps = f"epoch {epoch}/{epochs}", {"total": len(trainer.loader), "initial": trainer.progress.steps}
        # `disable=None` shows the bar only on a terminal.
        with tqdm(desc=title, unit="step", leave=False, disable=None if verbose else True, **steps) as bar:  # type: ignore[call-overload]
            metrics = trainer.run_epoch(between)
        checkpointer.after_epoch(last=epoch == epochs)
        log(metrics)
        if verbose:
            scores = "validation " * trainer.validates + in_words(metrics.scores, "  ")
            print(f"{title}  loss {metrics.loss:.4f}  {scores}  {metrics.seconds:.1f} s")


def _finished(trainer: Trainer, folder: Path) -> Evaluation:
    """Give the model the weights that were kept, and return their score on the held-out samples."""
    classifier, path = trainer.classifier, folder / run_folder.BEST
    doubts: tuple[str, ...] = ()
    if world.leads():
        content = run_folder.read_weights(path)
        trainer.arena.make_way()  # Restoring takes a second copy of the weights.
        saving.restore(classifier.model, content, path)
        doubts = (CHOSEN_ON_HELD_OUT,) * run_folder.description_in(content.header, path).chosen_on_held_out
    world.broadcast_variables(classifier.model.eval().variables())
    summaries = trainer.final_summaries()
    trainer.require_finite(float(summaries.sum(dtype=float)), "a held-out prediction")
    return Evaluation(HELD_OUT, 0, classifier._task, trainer.held_out, summaries, doubts)


@contextmanager
def _tensorboard(folder: Path, first_epoch: int) -> Iterator[Callable[[Metrics], None]]:
    """Yield a function that logs an epoch's metrics. What an earlier run logged from `first_epoch` on is dropped."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise MissingExtraError("TensorBoard logs need minidl's extra: pip install '.[tensorboard]'.") from None

    def log(metrics: Metrics) -> None:
        for name, value in {"loss": metrics.loss, **metrics.scores, "seconds": metrics.seconds}.items():
            writer.add_scalar(name, value, metrics.epoch)
        writer.flush()

    with SummaryWriter(str(folder.resolve() / "tensorboard"), purge_step=first_epoch) as writer:
        yield log
