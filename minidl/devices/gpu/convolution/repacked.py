"""Convolutions whose input channels are no multiple of 8, repacked by kernels/repack.cu for the tensor cores.

The zeros of a repacked filter meet only zeros, or inputs of the same window, so a value that is not finite reaches no
other outputs. Only the last two spatial axes are repacked: a volume is packed plane by plane, and its filter keeps its
depth.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minidl.codegen.matrices import is_gemm
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.solver import KernelSolver, size_refusal
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardFilter, ConvForward, Convolve, Geometry
from minidl.support.arguments import Pair
from minidl.support.sizes import aligned, ceil_div, round_up
from minidl.tuning.planar import planar
from minidl.tuning.solver import Candidate, Context, Solver

ALIGNED_CHANNELS = 8  # cuDNN's tensor-core engines take multiples of this
FULL_DEPTH = 64  # the channels that those engines read at a time; fewer take as long
INNER_PLANS = 8  # for each packing. Under a tight limit every plan offered is built, only to be found too large
MOST_THREADS = 256
PIECE_BYTES = 16
TILE_PIECES = 4096
MOST_STAGED = 3600  # elements, each of which passes through a register. With 6144, some tiles took half as long again.


class Packing(NamedTuple):
    """One way to repack a problem."""

    fold: Pair  # the taps that become channels
    gather: Geometry  # how those taps are laid over a plane
    images: Spec
    filter: Spec
    inner: Problem


def _operands(problem: Problem) -> tuple[Spec, Spec, Spec]:
    assert isinstance(problem.op, Convolve)
    return problem.op.roles(problem.inputs, problem.outputs[0])


def _packing(problem: Problem, fold: Pair, gather: Geometry, size: Sequence[int], left: Geometry) -> Packing:
    """Return the packing whose planes have this size. `left` is the inner convolution within a plane."""
    assert isinstance(problem.op, Convolve)
    x, w, y = _operands(problem)
    folded = fold[0] * fold[1] * x.shape[1]
    # 48 channels are slower than 64, so beyond 16 a folded depth goes up in steps of 32.
    depth = round_up(folded, ALIGNED_CHANNELS if fold == (1, 1) else 16 if folded <= 16 else 32)
    images = Spec.channels_last((x.shape[0], depth, *x.shape[2:-2], *size), x.dtype)
    taps = (w.shape[-2] - fold[0]) // gather.stride[0] + 1, w.shape[-1] // fold[1]
    weights = Spec.channels_last((w.shape[0], depth, *w.shape[2:-2], *taps), w.dtype)
    stride, padding, dilation, _ = problem.op.geometry
    left = Geometry(stride[:-2] + left.stride, padding[:-2] + left.padding, dilation[:-2] + left.dilation)
    if isinstance(problem.op, ConvForward):
        inner = Problem(ConvForward(left), (images, weights))
    else:
        inner = Problem(ConvBackwardFilter(left, weights.shape), (images, y))
    return Packing(fold, gather, images, weights, inner)


def _stage(packing: Packing, tile: Pair) -> list[int]:
    """Return the height and width of the input under a tile of packed cells."""
    axes = zip(tile, packing.gather.stride, packing.fold, packing.gather.dilation, strict=True)
    return [(cells - 1) * stride + (taps - 1) * dilation + 1 for cells, stride, taps, dilation in axes]


def _pieces(packing: Packing) -> int:
    return packing.images.shape[1] * packing.images.dtype.itemsize // PIECE_BYTES


def _threads(packing: Packing) -> int:
    return MOST_THREADS // _pieces(packing) * _pieces(packing)


def _fits(packing: Packing, channels: int, tile: Pair) -> bool:
    height, width = _stage(packing, tile)
    return height * width * channels <= MOST_STAGED and tile[0] * tile[1] * _pieces(packing) <= TILE_PIECES


def _tile(packing: Packing, channels: int) -> Pair:
    """Return the widest and then the tallest tile that fits, evened out so that the last one is not nearly empty."""

    def even(size: int) -> list[int]:
        return sorted({ceil_div(size, count) for count in range(1, size + 1)}, reverse=True)

    width = next(n for n in even(packing.images.shape[-1]) if _fits(packing, channels, (1, n)))
    return next(n for n in even(packing.images.shape[-2]) if _fits(packing, channels, (n, width))), width


@functools.lru_cache(maxsize=512)
def _packings(problem: Problem) -> tuple[Packing, ...]:
    """Return the usable packings, with the one that moves the fewest bytes first."""
    assert isinstance(problem.op, Convolve)
    (x, w, y), geometry = (spec.shape for spec in _operands(problem)), problem.op.geometry
    plane = Geometry(geometry.stride[-2:], geometry.padding[-2:], geometry.dilation[-2:])
    rows, columns = w[-2:]
    packings = [_packing(problem, (1, 1), Geometry(), x[-2:], plane)]
    if x[1] < ALIGNED_CHANNELS:
        stride = plane.stride[0]
        if rows * columns > 1:
            packings.append(_packing(problem, (rows, columns), plane, y[-2:], Geometry()))
        if 2 * stride <= rows and stride * columns > 1 and plane.dilation[0] == 1:
            # Each cell also holds the rows left over after the last whole stride, so the last tap ends with the window.
            taps, spare_rows = divmod(rows, stride)
            packings.append(
                _packing(problem, (stride + spare_rows, columns), plane, (y[-2] + taps - 1, y[-1]), Geometry())
            )

    def traffic(packing: Packing) -> int:
        """Return the elements moved: packed images are written and read, and each tap reads them at half cost."""
        _, depth, *kernel = packing.filter.shape
        return 2 * packing.images.size + y[0] * math.prod((*y[2:], *kernel)) * max(depth, FULL_DEPTH) // 2

    usable = [p for p in packings if _threads(p) and _fits(p, x[1], (1, 1)) and not size_refusal(p.inner)]
    return tuple(sorted(usable, key=traffic))


def _source(problem: Problem, packing: Packing) -> str:
    x, w, _ = _operands(problem)
    tile = _tile(packing, x.shape[1])
    pairs = {
        "IMAGE": x.shape[-2:],
        "PACKED": packing.images.shape[-2:],
        "KERNEL": w.shape[-2:],
        "FOLD": packing.fold,
        "STRIDE": packing.gather.stride,
        "DILATION": packing.gather.dilation,
        "BEFORE": packing.gather.before,
        "TILE": tile,
        "STAGE": _stage(packing, tile),
    }
    constants: dict[str, int | tuple[int, ...]] = {
        **{f"{name}_{axis}": n for name, pair in pairs.items() for axis, n in zip("HW", pair, strict=True)},
        "CHANNELS": x.shape[1],
        "DEPTH": packing.images.shape[1],
        "FILTER_STEPS": (w.shape[1] * math.prod(w.shape[-2:]), w.strides[1], *w.strides[-2:]),
        "PACKED_FILTER_SIZE": packing.filter.size,
        "THREADS": _threads(packing),
    }
    return specialised("repack.cu", np.dtype(f"u{x.dtype.itemsize}"), constants)


def _starts(packing: Packing) -> tuple[int, int]:
    """Return where the packed filter and the inner plan's part start in the workspace, after the packed images."""
    first = aligned(packing.images.nbytes)
    return first, first + aligned(packing.filter.nbytes)


def _configuration(problem: Problem, candidate: Candidate) -> tuple[Packing, Candidate]:
    assert isinstance(candidate.configuration, tuple)
    fold, plan = candidate.configuration
    return next(packing for packing in _packings(problem) if packing.fold == fold), plan


class Repacked(KernelSolver):
    """Repacks a convolution with few input channels, and has the solver `inner` run the repacked one."""

    engine = "cudnn"
    ops = (ConvForward, ConvBackwardFilter)
    name = "cudnn Thin"  # The tuning database of the first release has it under this name.

    def __init__(self, runner: Runner, inner: Solver) -> None:
        super().__init__(runner)
        self.inner = inner

    def suits(self, problem: Problem, context: Context) -> bool:
        problem = planar(problem)
        assert isinstance(problem.op, Convolve)
        x = problem.inputs[0]
        if problem.op.geometry.groups > 1 or not x.size or x.shape[1] % ALIGNED_CHANNELS == 0:
            return False
        # cuDNN reads pairs of 16-bit channels where they lie, if the convolution is a plain product.
        # Up to 16 channels, repacking is still as fast.
        has_pairs = x.dtype in HALVES and x.shape[1] % 2 == 0 and x.shape[1] > 2 * ALIGNED_CHANNELS
        return not ((has_pairs and is_gemm(problem)) or context.is_exact(x.dtype)) and bool(_packings(problem))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        problem = planar(problem)
        for packing in _packings(problem):
            depth, taps = packing.filter.shape[1], "x".join(map(str, packing.filter.shape[2:]))
            for plan in itertools.islice(self.inner.candidates(packing.inner, context), INNER_PLANS):
                name = f"repacked as {taps} on {depth} channels, {plan.algorithm}"
                yield Candidate(name, _starts(packing)[1] + plan.workspace_bytes, (packing.fold, plan))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        problem = planar(problem)
        packing, plan = _configuration(problem, candidate)
        return [_source(problem, packing), *self.inner.sources(packing.inner, context, plan)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        problem = planar(problem)
        assert isinstance(problem.op, Convolve)
        (packing, plan), (x, w, y) = _configuration(problem, candidate), problem.op.roles(inputs, outputs[0])
        filter_start, rest_start = _starts(packing)
        images, weights = workspace.part(0, packing.images.nbytes), workspace.part(filter_start, packing.filter.nbytes)
        rest = workspace.part(rest_start, plan.workspace_bytes)

        (batch, _, *outer, height, width), tile = packing.images.shape, _tile(packing, problem.inputs[0].shape[1])
        source, threads = _source(problem, packing), _threads(packing)
        image_blocks = batch * math.prod(outer) * ceil_div(height, tile[0]) * ceil_div(width, tile[1])
        filter_blocks = ceil_div(packing.filter.size, threads)
        job = struct.pack("4Qi0Q", x.address, images.address, w.address, weights.address, image_blocks)

        def kernel(name: str, blocks: int) -> Launch:
            return self.runner.launcher(source, name, (blocks, 1), threads, job)

        if isinstance(problem.op, ConvForward):
            convolve = self.inner.bind(packing.inner, context, plan, [images, weights], [y], rest)
            return in_order([kernel("pack", image_blocks + filter_blocks), convolve])
        convolve = self.inner.bind(packing.inner, context, plan, [images, y], [weights], rest)
        return in_order([kernel("pack", image_blocks), convolve, kernel("unpack", filter_blocks)])
