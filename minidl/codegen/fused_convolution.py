"""The fourth tuned problem, which only the compiler makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.ir.dtypes import Array
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.convolution import ConvForward, Convolve


@dataclass(frozen=True)
class ConvFused(Convolve):
    """A forward convolution, plus a bias of shape (1, outputs, 1, 1), plus a fourth input if given, then maybe ReLU."""

    direction = "forward"
    relu: bool

    def plain(self, *inputs: Spec) -> Problem:
        return Problem(ConvForward(self.geometry), inputs[:2])

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        return ConvForward(self.geometry).shapes(*inputs[:2])

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return inputs[0], inputs[1], output

    def finish(self, result: Array, *terms: Array) -> Array:
        for term in terms:
            result += term
        return np.maximum(result, 0, out=result) if self.relu else result

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.plain(*inputs).outputs
