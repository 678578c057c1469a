"""`md.check_gradients`: derived gradients against finite differences."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core import random
from minidl.core.conversion import as_array, tensor
from minidl.core.device import device as find_device
from minidl.core.dispatch import untraced
from minidl.core.settings import settings
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import FLOAT64, FLOATS, Array
from minidl.layers.layer import Layer
from minidl.support import tree
from minidl.support.arguments import real
from minidl.support.errors import ArgumentError, GradientError

DIRECTIONS = 3
STEPS = (1e-6, 1e-8, 1e-4)  # another serves where the first crosses a kink, or drowns in rounding


def check_gradients(function: Callable[..., Any], *inputs: Any, tolerance: float = 1e-5, **options: Any) -> None:
    """Raise unless the gradients of `function(*inputs, **options)`, which may be a layer, match finite differences.

    Each float input and each trainable parameter is moved along random directions, in float64. A layer is checked as
    a copy, and random numbers are the same in every run and are left as they were. `tolerance` is relative.
    """
    if not callable(function):
        raise ArgumentError(f"check_gradients takes a layer or a function, but got {type(function).__name__}.")
    tolerance, before = real("tolerance", tolerance), dataclasses.astuple(random.state)
    try:
        with untraced(), settings(precision="fp32"):
            _check(function, inputs, options, tolerance)
    finally:
        random.state.seed, random.state.draws, random.state.initialisations = before


def _check(function: Any, inputs: Sequence[Any], options: dict[str, Any], tolerance: float) -> None:
    (leaves, structure), names = tree.flatten(tuple(inputs)), dict[Variable, str]()
    device = next((x.device for x in leaves if isinstance(x, Tensor)), None)
    if isinstance(function, Layer):
        function = copy.deepcopy(function).as_type(FLOAT64)
        device = device or function._placement()[0]
    device = device or find_device("cpu")
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor | np.ndarray) and as_array(leaf).dtype in FLOATS:
            leaves[position] = Variable(as_array(leaf, FLOAT64), device=device)
            names[leaves[position]] = f"input {position}"
        elif isinstance(leaf, np.ndarray):
            leaves[position] = tensor(leaf, device)
    draws, generator = random.state.draws, np.random.default_rng(0)

    def outputs() -> list[Tensor]:
        random.state.draws = draws
        found = tree.leaves_of(function(*structure.unflatten(leaves), **options))
        return [y for y in found if isinstance(y, Tensor) and y.dtype in FLOATS]

    with Tape() as tape:
        ys = outputs()
        seeds = [generator.standard_normal(y.shape) for y in ys]
        total = sum((y * seed).sum() for y, seed in zip(ys, seeds, strict=True))
    if isinstance(function, Layer):
        names |= {x: f"parameter {name}" for name, x in function._named_variables() if x.trainable}
    if not isinstance(total, Tensor) or not names:
        raise ArgumentError("there is no gradient to check: it takes a float array or a parameter, and a float result.")
    gradients = tape.gradients(total, names)
    size = sum(float(np.linalg.norm(y.numpy() * seed)) for y, seed in zip(ys, seeds, strict=True))

    def difference(x: Variable, start: Array, move: Array) -> float:
        x.assign(start + move)
        ahead = [y.numpy().astype(FLOAT64) for y in outputs()]
        x.assign(start - move)
        change = sum(((a - b.numpy()) * seed).sum() for a, b, seed in zip(ahead, outputs(), seeds, strict=True))
        x.assign(start)
        return float(change) / 2

    for x, name in names.items():
        start, gradient = x.numpy(), gradients[x].numpy()
        for direction in generator.standard_normal((DIRECTIONS, *x.shape)):
            derived, slopes = float((gradient * direction).sum()), []
            for step in STEPS:
                slopes.append(difference(x, start, step * direction) / step)
                rounding = 16 * np.finfo(FLOAT64).eps * size / step
                if abs(slopes[-1] - derived) <= tolerance * np.linalg.norm(gradient) + rounding:
                    break
            else:
                raise GradientError(
                    f"the gradient of {name}, of shape {x.shape}, gives a slope of {derived:.8g} along a random "
                    f"direction, but finite differences give {slopes[0]:.8g}. Check the op's gradient rule, and that "
                    "the function has no stop_gradient, no rounding to float32 and no kink at these values."
                )
