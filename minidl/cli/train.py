"""Train a network on images or a table: to give classes, a quantity, several labels, or masks."""

import argparse
import inspect
import os
import re
from pathlib import Path

from minidl.cli import options
from minidl.core.settings import settings
from minidl.data.dataset import TASKS
from minidl.data.formats import KINDS
from minidl.ir.scope import PRECISIONS
from minidl.support.errors import ArgumentError
from minidl.training import networks, run_folder
from minidl.training.fitting import SAVE_EVERY, fit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DATA] [options]"
    parser.epilog = "What is left out gets a default that suits the data or, on resuming, the run's own value."
    either = argparse.BooleanOptionalAction

    add = parser.add_argument_group("the data").add_argument
    add("data", nargs="?", metavar="DATA", help=f"{KINDS}, or fashion-mnist (default: the slice of it in minidl)")
    options.add_reading(add)
    add("--task", help=f"{', '.join(TASKS)} (default: as the labels suggest)")
    add("--group", metavar="COLUMN", help="keep each patient or site on one side of the split; for images, `folder`")
    add("--ignore", action="append", metavar="COLUMNS", help="a table's columns to leave out, separated by commas")

    add = parser.add_argument_group("the model and its training").add_argument
    add("--model", help=f"{', '.join(networks.NAMES)}, file.py:Class or file.onnx")
    add("--pretrained", nargs="?", const=True, metavar="WEIGHTS", help="fine-tune weights from the hub or a path")
    add("--head-epochs", type=int, metavar="N", help="the first epochs of fine-tuning, in which only the head trains")
    add("--epochs", type=int, metavar="N", help="passes over the training samples")
    add("--batch-size", type=int, metavar="N", help="samples in a step")
    add("--lr", type=float, metavar="RATE", help="the learning rate, at the peak of its schedule")
    add("--seed", type=int, metavar="N", help="for the weights, order, augmentation and any split (default: 0)")
    add("--validate", action=either, help="set samples aside to choose the best epoch by")

    add = parser.add_argument_group("images").add_argument
    add("--image-size", type=_size, metavar="SIZE", help="what images are scaled to fit: 224, or 128x512, height first")
    add("--augment", action=either, help="move images at random (default: for large files)")
    add("--mirror", action="store_true", default=None, help="mirror half of the training images, left to right")
    add("--crop", action="store_true", default=None, help="crop images to the model's size, rather than pad them")
    add("--workers", type=int, metavar="N", help="how many images are decoded at once (default: one for each core)")

    add = parser.add_argument_group("the run's folder").add_argument
    add("--out", metavar="RUN", help="the folder for the results (default: the next of runs/1, runs/2, ...)")
    add("--resume", nargs="?", const=True, metavar="RUN", help="go on with RUN, that of --out, or the last in runs/")
    between = "the most time between checkpoints (default: %(default)g)"
    add("--save-every", type=float, default=SAVE_EVERY, metavar="SECONDS", help=between)
    add("--tensorboard", action="store_true", help="also log the metrics in RUN/tensorboard")

    add = parser.add_argument_group("the device").add_argument
    options.add_device_and_limit(add)
    options.add_preference(add)
    add("--precision", choices=PRECISIONS, help="weights stay in fp32 (default: fp32; for images on a GPU, bf16)")
    add("--deterministic", action="store_true", default=None, help="give the same bits every time, resumed or not")
    add("--memory-limit", metavar="SIZE", help="the most memory for a step, such as 8GiB (default: what is free)")
    whole_batch = "under mpiexec, use the whole batch's statistics (default: if the ranks' shares are small)"
    add("--sync-batch-norm", action=either, help=whole_batch)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})(?:[xX×]([0-9]{1,18}))?", text)):
        raise argparse.ArgumentTypeError(f"expected a side or a height and a width, such as 128x512, but got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def run(given: argparse.Namespace) -> None:
    # A flag whose value is optional takes any word after it, but in `--pretrained photos` that is the data.
    if given.data is None and _is_data(given.pretrained):
        given.data, given.pretrained = given.pretrained, True
    if given.data is None and given.out and _is_data(given.resume):
        given.data, given.resume = given.resume, True
    if isinstance(given.resume, str):
        folder = Path(given.resume)
        if not run_folder.holds_run(folder) or Path(given.out or folder).resolve() != folder.resolve():
            raise ArgumentError(f"--resume takes the folder of a run, the same as any --out, but got {folder}.")
        given.out = folder
    given.resume, taken = bool(given.resume), inspect.signature(fit).parameters
    with settings(prefer=given.prefer, workspace_byte_limit=given.workspace_limit):
        fit(**{name: value for name, value in vars(given).items() if name in taken})


def _is_data(word: object) -> bool:
    """Return whether a word names data, and neither weights nor a run."""
    if not isinstance(word, str) or word.endswith(".safetensors") or run_folder.holds_run(Path(word)):
        return False
    return word == "fashion-mnist" or (os.path.exists(word) and not any(Path(word).glob("model.safetensors*")))
