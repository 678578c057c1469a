"""What the algorithms share: a convolution as plain numbers, and the plan of kernels that runs it.

Kernels see two or more spatial axes. The last two are a *plane*, of rows and columns, and any before them are *outer*.
A *pixel* is one position along all of them, with its channels side by side in memory.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minidl.codegen.contraction import Contraction
from minidl.devices.cpu.epilogue import Epilogue
from minidl.devices.cpu.isa import LINE
from minidl.devices.cpu.llvm.sizes import SMALL, Size, Sizes
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import Convolve
from minidl.support.sizes import ceil_div
from minidl.tuning.planar import planar

LONG_SIGNAL = 2**20


class Side(NamedTuple):
    """The input or the output of the forward convolution."""

    size: Shape  # The spatial axes.
    channels: int  # The channels of one group.


class Tap(NamedTuple):
    """Along one axis: a tap, and where it meets the source, counted from a cell of the grid times the source's step."""

    number: int
    offset: int


class Conv(NamedTuple):
    """A convolution in one direction. `x` and `y` are the forward convolution's input and output in all three."""

    direction: str
    itemsize: int
    batch: int
    groups: int
    x: Side
    y: Side
    kernel: Shape
    stride: Shape
    before: Shape  # The padding at the start of each axis.
    dilation: Shape
    epilogue: Epilogue | None = None
    constant_filter: bool = False  # If so, it is packed only once.
    fixed_sizes: bool = True
    # In a kernel's signature `batch` is 0, and these are the batch and then the `counts` of its KernelCall.
    counts: tuple[Size, ...] = ()
    lengths: tuple[Size, ...] = ()  # Those of `x` and `y`, if they are arguments: see `at_any_length`.

    @classmethod
    def of(cls, problem: Problem, fixed_sizes: bool = True) -> "Conv":
        op, inputs = planar(problem.core)
        assert isinstance(op, Convolve) and op.direction
        (x, w, y), geometry = op.shapes(*inputs), op.geometry
        x_side, y_side = (Side(shape[2:], shape[1] // geometry.groups) for shape in (x, y))
        window = w[2:], geometry.stride, geometry.before, geometry.dilation
        epilogue = Epilogue.of(problem, 1), isinstance(problem.op, Contraction) and problem.op.folded
        sizes = inputs[0].dtype.itemsize, x[0], geometry.groups, x_side, y_side
        return cls(op.direction, *sizes, *window, *epilogue, fixed_sizes)

    def at_any_length(self, sizes: Sizes) -> "Conv":
        """Return a signal's convolution as that of a long one, with the true lengths as arguments if sizes are open."""
        if sizes.fixed or {self.x.size[:-1], self.y.size[:-1]} != {(1,)} or self.x.size[-1] <= SMALL:
            return self
        inputs = LONG_SIGNAL * self.stride[-1] + (not self.pointwise)
        x, y = self.x._replace(size=(1, inputs)), self.y._replace(size=(1, LONG_SIGNAL))
        return self._replace(x=x, y=y, lengths=(sizes.open(self.x.size[-1]), sizes.open(self.y.size[-1])))

    @property
    def by_data(self) -> bool:
        return self.direction == "backward_data"

    @property
    def by_filter(self) -> bool:
        return self.direction == "backward_filter"

    @property
    def source(self) -> Side:
        """The side that is read in windows."""
        return self.y if self.by_data else self.x

    @property
    def target(self) -> Side:
        """The other side, which is written unless the filter is."""
        return self.x if self.by_data else self.y

    @property
    def axes(self) -> range:
        return range(len(self.kernel))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def planes(self) -> int:
        """The number of planes in the filter, which is 1 for images."""
        return math.prod(self.kernel[:-2])

    @property
    def plane_taps(self) -> int:
        """The number of taps in one plane of the filter."""
        return math.prod(self.kernel[-2:])

    @property
    def pointwise(self) -> bool:
        """Whether each pixel is its own window."""
        return max(*self.kernel, *self.stride) == 1 and not any(self.before) and self.x.size == self.y.size

    @property
    def weights(self) -> int:
        return self.groups * self.y.channels * self.taps * self.x.channels

    @property
    def grid(self) -> Shape:
        """The size that tiles are cut from, which for the data gradient is that of one phase of the stride."""
        return tuple(map(ceil_div, self.x.size, self.stride)) if self.by_data else self.y.size

    @property
    def source_step(self) -> Shape:
        """How far apart neighbours of the grid lie in the source."""
        return (1,) * len(self.stride) if self.by_data else self.stride

    @property
    def target_step(self) -> Shape:
        return self.stride if self.by_data else (1,) * len(self.stride)

    def phases(self, axis: int) -> list[list[Tap]]:
        """Return each phase's taps along an axis. Only a strided data gradient has several phases."""
        taps, stride = list(enumerate(self.tap_offsets(axis))), self.stride[axis]
        if not self.by_data:
            return [[Tap(*tap) for tap in taps]]
        return [
            [Tap(tap, (phase - offset) // stride) for tap, offset in taps if (phase - offset) % stride == 0]
            for phase in range(min(stride, self.x.size[axis]))
        ]

    def pixels(self, side: Side) -> int:
        return self.batch * math.prod(side.size)

    def pitch(self, elements: int, dense_lines: int = 0) -> int:
        """Round up to an odd number of cache lines, so that rows this far apart fall into different sets.

        Rows of up to `dense_lines` lines get no gap, as prefetching would bring that into the cache too.
        """
        lines = ceil_div(elements, line := LINE // self.itemsize)
        return (lines if lines <= dense_lines else lines | 1) * line

    def tap_offsets(self, axis: int) -> list[int]:
        """Return where each tap meets the input along an axis, counted from an output's index times the stride."""
        return [tap * self.dilation[axis] - self.before[axis] for tap in range(self.kernel[axis])]

    def taps_on_input(self, axis: int) -> int:
        """Return how many pairs of a tap and an output along an axis meet the input, and not its padding."""
        stride, size, outputs = self.stride[axis], self.x.size[axis], self.y.size[axis]
        return sum(
            len(range(max(ceil_div(-offset, stride), 0), min(ceil_div(size - offset, stride), outputs)))
            for offset in self.tap_offsets(axis)
        )


# An estimate of an algorithm's speed, where the direct algorithm's is 1, and the parameters for its `plan`.
Offer = tuple[float, tuple[int, ...]]


class KernelCall(NamedTuple):
    """One launch of the kernel `generate(isa, conv, *settings)`. Its IR is written only if the plan is chosen.

    Whatever changes with the batch is among the `counts`, so that with open sizes one kernel serves every batch.
    """

    generate: Callable[..., str]
    conv: Conv
    settings: tuple[Any, ...]
    tasks: int
    counts: tuple[int, ...] = ()
    any_length: bool = False  # Whether the kernel takes a signal's length from `ConvBuilder.size_of` alone.


class Plan(NamedTuple):
    """The kernels that run a convolution by one algorithm, and the memory that they need."""

    algorithm: str
    calls: tuple[KernelCall, ...]
    workspace_bytes: int = 0  # This leaves out the packed filter.
    packed_bytes: int = 0
    packing: KernelCall | None = None  # It fills the packed filter from the filter alone, before the calls.
    transformed: bool = False  # Whether the packed filter is more than a reordering, and so counts as workspace.
    finite_only: bool = False  # Whether a value that is not finite spreads to other windows. The calls report that.
