"""`fit`: the whole of `minidl train`, from Python."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from minidl.core import random
from minidl.core.arguments import PairLike, flag, real
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, FileError, MinidlError, MissingExtraError
from minidl.core.settings import current_scope, settings
from minidl.core.spec import UINT8
from minidl.data import decoders, sources
from minidl.data.dataset import Dataset
from minidl.distributed import size, world
from minidl.layers import Layer
from minidl.training import networks, report, run_folder, saving, sharing
from minidl.training.classifier import Classifier
from minidl.training.keeper import Keeper
from minidl.training.recipe import Recipe, default_model, input_shape, suited
from minidl.training.run_folder import Settings
from minidl.training.task import Task, statistics
from minidl.training.trainer import Metrics, Trainer

SAVE_EVERY = 60.0  # seconds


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
    label: str | None = None,
    skip_damaged: bool | None = None,
    precision: str | None = None,
    deterministic: bool | None = None,
    device: str | Device | None = None,
    workers: int | None = None,
    sync_batch_norm: bool | None = None,
    save_every: float = SAVE_EVERY,
    tensorboard: bool = False,
    verbose: bool = True,
) -> Classifier:
    """Train a classifier in the run folder `out`, and return it with the weights of its best epoch.

    `data` is a Dataset, or anything that `data.load` takes. `model` is a Layer, or a name as `--model` takes it. The
    rest are the flags of `minidl train`; those left out get defaults that suit the data or, on resuming, the run's own.
    `md.settings` stands for `--prefer` and `--workspace-limit`. Training begins with `md.seed(seed)`.
    """
    world.join()
    # Everything that is quick to refuse comes before the data, which may have to be downloaded.
    recipe = Recipe(
        model=networks.name_of(model),
        pretrained=os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained,
        image_size=image_size,  # type: ignore[arg-type]
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        augment=augment,
        label=label,
        skip_damaged=skip_damaged,
        precision=precision,
        deterministic=deterministic,
    ).checked()
    place = find_device(device or (model._device if isinstance(model, Layer) else None))
    save_every, usual = real("the seconds between saves", save_every), current_scope().settings
    resume = flag("resume", resume, " Name the run's folder with out=.")
    if not isinstance(out, str | os.PathLike | None) or out == "" or "\0" in str(out):
        raise ArgumentError(f"out is the path of the run's folder, but got {out!r:.80}.")
    sync_batch_norm = None if sync_batch_norm is None else flag("sync_batch_norm", sync_batch_norm)
    verbose = flag("verbose", verbose) and world.leads()
    tensorboard = flag("tensorboard", tensorboard) and world.leads()
    say: Callable[[str], None] = print if verbose else lambda line: None
    with ExitStack() as stack:
        stack.callback(decoders.release)
        folder, begun = stack.enter_context(sharing.claimed(None if out is None else Path(out), resume))
        saved = run_folder.read_settings(folder) if begun else None
        if saved:
            data = run_folder.recorded_data(saved, folder) if data is None else data
            recipe = recipe.continuing(saved.recipe, folder).checked()
        recipe = recipe.completed(seed=0, precision=usual.precision, deterministic=usual.deterministic)
        stack.enter_context(settings(precision=recipe.precision, deterministic=recipe.deterministic))
        dataset, chosen, classifier = _prepared(data, model, recipe, saved, folder, place)
        trainer = Trainer(classifier, dataset, chosen.recipe, workers, sync_batch_norm)
        (keeper := Keeper(trainer, folder, save_every)).restore()
        if trainer.progress.epoch - (not trainer.progress.steps) > (chosen.recipe.epochs or 0):
            raise ArgumentError(f"{folder} is already past epoch {chosen.recipe.epochs}. Ask for more epochs.")
        if world.leads():
            run_folder.write_settings(folder, chosen)
        log = stack.enter_context(_tensorboard(folder, trainer.progress.epoch)) if tensorboard else lambda metrics: None
        say(_introduction(dataset, trainer, folder))
        try:
            with keeper.catching_signals():
                _train(keeper, say, log, verbose)
        except BaseException:
            with suppress(MinidlError):
                keeper.save_best()
                report.write(trainer, dataset, folder, finished=False)
            raise
        report.write(trainer, dataset, folder, finished=True)
        if world.leads():
            saving.load(classifier.model, folder / run_folder.BEST)
        world.equalise(classifier.model.eval().variables())
    best = trainer.progress.best
    assert best is not None
    say(f"saved   {folder / run_folder.BEST} (epoch {best.metrics.epoch}, accuracy {best.metrics.accuracy:.2%})")
    say(f"report  {folder / run_folder.REPORT}")
    return classifier


def _prepared(
    data: Any, given: Any, recipe: Recipe, saved: Settings | None, folder: Path, device: Device
) -> tuple[Dataset, Settings, Classifier]:
    random.seed(recipe.seed or 0)
    dataset, seed = data, saved.task.seed if saved else recipe.seed or 0
    if not isinstance(data, Dataset):
        dataset = sources.load(data, seed=seed, label=recipe.label, skip_damaged=bool(recipe.skip_damaged))
    seed = seed if dataset._seed is None else dataset._seed
    if saved and (saved.task.fingerprint, saved.task.seed) != (dataset._fingerprint, seed):
        raise FileError(f"this is not the data that {folder} began with: {dataset.origin}. Give that, or start anew.")
    samples, name = dataset.training, recipe.model or default_model(recipe, dataset.training)
    restoring = (folder / run_folder.CHECKPOINT).exists()
    model = networks.make(name, given, len(samples.class_names), not restoring and (recipe.pretrained or False))
    if saved:
        task = msgspec.structs.replace(saved.task, model=name)
    else:
        expected, recipe = getattr(model, "input_statistics", None), recipe.completed(model=name)
        shape = input_shape(recipe, samples, pretrained=bool(expected))
        recipe = suited(recipe, samples, shape, pretrained=bool(expected))
        classes, eight_bit = samples.class_names, samples.inputs.dtype == UINT8
        mean, std = expected or statistics(samples)
        task = Task(
            name, classes, shape, eight_bit, mean, std, dataset.columns, recipe.label, seed, dataset._fingerprint
        )
    source = (data if data == "fashion-mnist" else os.path.abspath(data)) if isinstance(data, str | Path) else None
    return dataset, Settings(source, recipe, task), Classifier(model, task, device, folder)


def _introduction(dataset: Dataset, trainer: Trainer, folder: Path) -> str:
    recipe, progress, task, device = trainer.recipe, trainer.progress, trainer.classifier._task, trainer._loss.device
    lines = [
        f"data    {dataset.origin}",
        f"        {len(dataset.training):,} training and {len(dataset.held_out):,} held-out {task.inputs}, "
        f"in {len(task.classes):,} classes",
        f"model   {recipe.model}{', pretrained' * bool(recipe.pretrained)}; batches of {recipe.batch_size}, "
        f"rate {recipe.lr:g}{', augmented' * bool(recipe.augment)}, {recipe.precision}",
        f"device  {device} ({device.describe()})" + f", on the first of {size()} ranks" * (size() > 1),
        f"run     {folder}",
    ]
    if progress.history or progress.steps:
        lines[-1] += f", resumed after {len(progress.history)} epochs and {progress.steps} steps"
    return "\n".join(lines)


def _train(keeper: Keeper, say: Callable[[str], None], log: Callable[[Metrics], None], verbose: bool) -> None:
    from tqdm import tqdm

    trainer, epochs = keeper.trainer, keeper.trainer.recipe.epochs or 0

    def between() -> None:
        keeper.after_step()
        if bar.update(trainer.progress.steps - bar.n) and (loss := trainer.recent_loss) is not None:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)

    for epoch in range(trainer.progress.epoch, epochs + 1):
        title, steps = f"epoch {epoch}/{epochs}", {"total": len(trainer.loader), "initial": trainer.progress.steps}
        # `disable=None` shows the bar only on a terminal.
        with tqdm(desc=title, unit="step", leave=False, disable=None if verbose else True, **steps) as bar:  # type: ignore[call-overload]
            metrics = trainer.run_epoch(between)
        keeper.after_epoch(last=epoch == epochs)
        log(metrics)
        say(f"{title}  loss {metrics.loss:.4f}  accuracy {metrics.accuracy:.2%}  {metrics.seconds:.1f} s")


@contextmanager
def _tensorboard(folder: Path, first_epoch: int) -> Iterator[Callable[[Metrics], None]]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise MissingExtraError("TensorBoard logs need minidl's extra: pip install '.[tensorboard]'.") from None

    def log(metrics: Metrics) -> None:
        for name in ("loss", "accuracy", "seconds"):
            writer.add_scalar(name, getattr(metrics, name), metrics.epoch)
        writer.flush()

    with SummaryWriter(str(folder.resolve() / "tensorboard"), purge_step=first_epoch) as writer:
        yield log
