"""A network's compiled step, made from flags, for the commands that look into one."""

import argparse
import math
import re

import numpy as np

from minidl import models, ops
from minidl.compiler.explain import Explanation
from minidl.compiler.function import Compiled
from minidl.core.device import device as find_device
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor
from minidl.ir.spec import Shape
from minidl.optim import SGD
from minidl.support.errors import ShapeError
from minidl.training.recipe import LR, MOMENTUM, WEIGHT_DECAY

MOST_VALUES = 2**44  # The size of every tensor must fit in 64 bits.


def add_to(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--input", type=_shape, required=required, metavar="NxCxHxW", help="the batch's shape, such as 256x3x224x224")
    add("--inference", action="store_true", help="a forward pass in eval mode, not a training step")


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,17}(?:[x×][1-9][0-9]{0,17}){3}", text):
        raise argparse.ArgumentTypeError(
            f"expected the batch, channels, height and width, such as 256x3x224x224, but got {text!r}"
        )
    shape = tuple(map(int, re.split("[x×]", text)))
    if math.prod(shape) > MOST_VALUES:
        raise argparse.ArgumentTypeError(f"{text} is more than {MOST_VALUES:,} values, which no device can hold")
    return shape


def explained(arguments: argparse.Namespace, profile: bool = False) -> Explanation:
    """Return the explanation of a training step, or a forward pass, of the network that the flags name."""
    shape, device = arguments.input, find_device(arguments.device)
    # Only the shapes and types of the images and labels are used, so they need no memory.
    images = np.broadcast_to(np.float32(0), shape)
    model = getattr(models, arguments.model)().to_device(device)
    try:
        labels = np.broadcast_to(np.int64(0), (shape[0], *model.setup(shape[1:])[1:]))
    except ShapeError as error:
        raise ShapeError(f"images of {'×'.join(map(str, shape[1:]))} do not fit the network. {error}") from None
    if arguments.inference:
        return Compiled(model.eval()).explain(images, profile=profile)
    sgd = SGD(model.parameters(), LR, MOMENTUM, WEIGHT_DECAY)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        with Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        sgd.step(tape.gradients(loss))
        return loss

    return Compiled(step).explain(images, labels, profile=profile)
