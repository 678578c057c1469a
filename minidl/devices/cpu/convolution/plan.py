"""What the algorithms share: a convolution as plain numbers, and the plan of kernels that runs it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from minidl.codegen.fused_convolution import ConvFused
from minidl.devices.cpu.isa import Isa
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.support.arguments import Pair
from minidl.support.sizes import ceil_div

LINE = 64  # bytes in a cache line


class Side(NamedTuple):
    """The input or the output of the forward convolution."""

    size: Pair
    channels: int  # in one group


class Conv(NamedTuple):
    direction: str
    itemsize: int
    batch: int
    groups: int
    x: Side
    y: Side
    kernel: Pair
    stride: Pair
    before: Pair  # the padding at the top and the left
    dilation: Pair
    addends: int = 0  # 1 for a bias, 2 for a residual too
    relu: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Conv":
        op = problem.op
        assert isinstance(op, Convolve) and op.direction
        (x, w, y), (stride, (rows, columns), dilation, groups) = op.shapes(*problem.inputs), op.geometry
        sides = (Side((shape[2], shape[3]), shape[1] // groups) for shape in (x, y))
        window = ((w[2], w[3]), stride, (rows[0], columns[0]), dilation)
        epilogue = (len(problem.inputs) - 2, isinstance(op, ConvFused) and op.relu)
        return cls(
            op.direction, problem.inputs[0].dtype.itemsize, x[0], groups, next(sides), next(sides), *window, *epilogue
        )

    @property
    def by_data(self) -> bool:
        return self.direction == "backward_data"

    @property
    def by_filter(self) -> bool:
        return self.direction == "backward_filter"

    @property
    def source(self) -> Side:
        """The images that are read in windows."""
        return self.y if self.by_data else self.x

    @property
    def target(self) -> Side:
        """The other images, which are written unless the filter is."""
        return self.x if self.by_data else self.y

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def pointwise(self) -> bool:
        """Whether each pixel is its own window."""
        return self.kernel == self.stride == (1, 1) and self.before == (0, 0) and self.x.size == self.y.size

    @property
    def weights(self) -> int:
        return self.groups * self.y.channels * self.taps * self.x.channels

    def pixels(self, side: Side) -> int:
        return self.batch * math.prod(side.size)

    def pitch(self, elements: int) -> int:
        """Rounded up to an odd number of cache lines, so that rows this far apart fall into different sets."""
        line = LINE // self.itemsize
        return (ceil_div(elements, line) | 1) * line

    def reaches(self, axis: int) -> list[int]:
        """Where each tap meets the input, from an output cell's index times the stride."""
        return [tap * self.dilation[axis] - self.before[axis] for tap in range(self.kernel[axis])]

    def meetings(self, axis: int) -> list[tuple[int, int, int]]:
        """Each tap's reach, and the range of the output cells for which it is inside the input."""
        stride, size, outputs = self.stride[axis], self.x.size[axis], self.y.size[axis]
        return [(n, max(ceil_div(-n, stride), 0), min(ceil_div(size - n, stride), outputs)) for n in self.reaches(axis)]


class Machine(NamedTuple):
    isa: Isa
    threads: int

    @property
    def cache_bytes(self) -> int:
        """The second-level cache that processors with this set commonly have for each core."""
        return 2**20 if self.isa.name == "avx512" else 2**19


Offer = tuple[float, tuple[int, ...]]  # an estimate of the speed, where the direct algorithm's is 1; and the parameters


class Stage(NamedTuple):
    """One kernel's launch. Its IR is only written if the plan is chosen."""

    source: Callable[[], str]
    tasks: int


class Plan(NamedTuple):
    algorithm: str
    stages: tuple[Stage, ...]
    workspace_bytes: int = 0  # without the packed filter
    packed_bytes: int = 0
    packing: Stage | None = None  # fills the packed filter from the filter alone, before the stages
    transformed: bool = False  # the packed filter is more than a repacking, and so counts as workspace
    finite_only: bool = False  # a value that is not finite spreads to other windows, which the stages then report


def padded(total: int, multiple: int) -> int:
    return ceil_div(total, multiple) * multiple


def even_block(total: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `total` into the fewest blocks of about `most` or less, all much alike."""
    return padded(ceil_div(total, ceil_div(total, padded(max(most, 1), multiple))), multiple)
