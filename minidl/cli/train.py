"""Train a convolutional network to classify images."""

import argparse
from pathlib import Path

from tqdm import tqdm

from minidl import data, models
from minidl.cli import options
from minidl.core import random
from minidl.core.device import device as find_device
from minidl.core.errors import ShapeError
from minidl.training.run_folder import new_run
from minidl.training.trainer import Metrics, Recipe, Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, options.DEFAULT
    add(
        "data",
        nargs="?",
        metavar="DATA",
        help="a folder of IDX files, or fashion-mnist (default: the slice of Fashion-MNIST that comes with minidl)",
    )
    options.add_to(parser)
    add("--epochs", type=int, default=Recipe.epochs, metavar="N", help="passes over the training images" + default)
    add("--batch-size", type=int, default=Recipe.batch_size, metavar="N", help="images in a step" + default)
    add("--lr", type=float, default=Recipe.lr, metavar="RATE", help="the peak of the one-cycle schedule" + default)
    add("--seed", type=int, default=Recipe.seed, metavar="N", help="for the weights, order and any split" + default)
    add("--augment", action="store_true", help="shift and flip the training images at random")
    add("--out", type=Path, metavar="RUN", help="the folder for the results (default: the next of runs/1, runs/2, ...)")


def run(arguments: argparse.Namespace) -> None:
    # Everything that is quick to refuse comes before the data, which may have to be downloaded.
    recipe = Recipe(arguments.epochs, arguments.batch_size, arguments.lr, arguments.seed, arguments.augment)
    random.seed(recipe.seed)
    device = find_device(arguments.device)
    with options.chosen_settings(arguments), new_run(arguments.out) as folder:
        dataset = data.load(arguments.data, recipe.seed)
        model = models.BY_NAME[arguments.model](dataset.classes).to_device(device)
        try:
            trainer = Trainer(model, dataset, recipe)
        except ShapeError as error:
            raise ShapeError(f"images of {_image_size(dataset)} do not fit the network. {error}") from None
        print(f"data    {dataset.origin}")
        print(
            f"        {len(dataset.training):,} training and {len(dataset.held_out):,} held-out images "
            f"of {_image_size(dataset)}, in {dataset.classes} classes"
        )
        print(f"device  {device} ({device.describe()})")
        print(f"run     {folder.path}")
        for epoch in range(1, recipe.epochs + 1):
            title = f"epoch {epoch}/{recipe.epochs}"
            metrics = _run_with_bar(trainer, epoch, title)
            folder.record(metrics, model)
            print(f"{title}  loss {metrics.loss:.4f}  accuracy {metrics.accuracy:.2%}  {metrics.seconds:.1f} s")
        print(f"saved   {folder.weights}")


def _image_size(dataset: data.Dataset) -> str:
    return "×".join(map(str, dataset.training.images.shape[1:]))


def _run_with_bar(trainer: Trainer, epoch: int, title: str) -> Metrics:
    # `disable=None` shows the bar only on a terminal.
    with tqdm(desc=title, total=trainer.steps_per_epoch, unit="step", leave=False, disable=None) as bar:

        def show(steps: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update(steps - bar.n)

        return trainer.run_epoch(epoch, show)
