"""Convolutions with small groups or few channels, for which libraries leave most of each tile empty."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.convolution.few_channels_plans import (
    FRAGMENT,
    PIECE,
    Plan,
    is_diagonal,
    plans,
    spans_of,
    unit_of,
)
from minidl.devices.gpu.convolution.volume import Volume
from minidl.devices.gpu.solver import KernelSolver, size_refusal
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Operation, Problem
from minidl.ops.convolution import Convolve
from minidl.support.sizes import ceil_div
from minidl.tuning.planar import channel_pitch
from minidl.tuning.solver import Candidate, Context

FEW_CHANNELS = 32  # With more in its result, a library's kernel is faster, unless both operands are narrow.
NARROW = 48  # Channels.
SHORT_WINDOW = 160  # Taps times input channels. Up to here, `stem` is faster.
NARROWEST_GROUP, WIDEST_GROUP = 3, 64  # These bound the inputs and outputs of a group that is not diagonal.
MOST_TAPS, MOST_PHASES = 81, 8  # Their code is unrolled.
USUAL_TAPS = 9
FEWEST_PRODUCTS = 2**17  # For each multiprocessor, and each tap up to the usual. Fewer do not repay a second launch.
MOST_WORKSPACE = 0.5  # As a share of the operands. More partial sums than this take longer than the kernel gains.
AWKWARD = 4  # The kernel gains this many times as much with channels or groups that do not fill a library's tiles.
OFFERED_PLANS = 6
PACK_THREADS, MERGE_THREADS, MERGE_COLUMNS = 128, 256, 32


def is_standard_in_16_bits(problem: Problem) -> bool:
    """Whether a problem is a 16-bit convolution, with no other epilogue than kernels/few_channels.cuh has."""
    (op, (x, _)), form = problem.core, standard_epilogue(problem)
    if not isinstance(op, Convolve) or op.geometry.rank > 3 or x.dtype not in HALVES or not x.size or form is None:
        return False
    return not any(form) or (op.direction != "backward_filter" and all(y.dtype == x.dtype for y in problem.inputs))


def _has_few_channels(volume: Volume, by_data: bool) -> bool:
    """Whether the channels are such that these kernels beat a library's."""
    group = inputs, outputs = volume.inputs // volume.groups, volume.outputs // volume.groups
    if volume.groups > 1:
        if group == (WIDEST_GROUP, WIDEST_GROUP):  # These fill a library's tiles, which serve the usual filters well.
            return by_data or (volume.taps > USUAL_TAPS and not volume.by_filter)
        return is_diagonal(volume) or NARROWEST_GROUP <= min(group) <= max(group) <= WIDEST_GROUP
    if inputs < PIECE and not by_data:  # Multiplying a short window as one row wastes less than padding each tap.
        return outputs <= FEW_CHANNELS and volume.taps * inputs > SHORT_WINDOW
    is_part_of_a_step = inputs < FRAGMENT and inputs != PIECE
    return (min(group) if volume.by_filter else outputs) <= FEW_CHANNELS or max(group) <= NARROW or is_part_of_a_step


def volume_constants(problem: Problem, tile: Sequence[int]) -> dict[str, int | tuple[int, ...]]:
    """Return what kernels/few_channels.cuh must know of a problem and its tiles."""
    form = standard_epilogue(problem)
    assert form is not None
    epilogue = {"BIAS": form.bias, "RESIDUAL": form.residual, "RELU": form.relu}
    volume = Volume.of(problem)
    pitch = channel_pitch(problem.outputs[0]) if problem.op.output_strides else volume.outputs
    spans = dict(zip(("SPANS", "PADDED_IN", "PADDED_OUT"), spans_of(volume), strict=True))
    return volume.constants(tile) | epilogue | spans | {"OUT_PITCH": pitch or 0}


def job_of(
    volume: Volume, tile: Sequence[int], blocks: int, inputs: Sequence[Buffer], output: Buffer, workspace: Buffer
) -> bytes:
    """Return the kernels' argument. A bias is the third input, and a residual the last."""
    buffers, depth = (*inputs[:2], output, workspace, inputs[min(2, len(inputs) - 1)], inputs[-1]), volume.axes[0]
    sizes = volume.tiles(tile), depth.tiles(tile[0]), depth.tiled, depth.windowed, blocks
    return struct.pack("6Q5I0Q", *(buffer.address for buffer in buffers), *sizes)


def _source(problem: Problem, plan: Plan, target: Target) -> str:
    volume = Volume.of(problem)
    constants = volume_constants(problem, plan.tile) | {
        "UNIT_IN": unit_of(volume)[0],
        "UNIT_OUT": unit_of(volume)[1],
        "UNITS": plan.units,
        "DIAGONAL": is_diagonal(volume),
        "THREADS": plan.all_warps(volume) * target.warp_width,
        "RESIDENT_BLOCKS": plan.resident,
    }
    if volume.by_filter:
        constants |= {"OWN_TAPS": plan.own, "SHARES": plan.warps}
        constants |= {"MERGE_THREADS": MERGE_THREADS, "MERGE_COLUMNS": MERGE_COLUMNS}
    else:
        constants |= {"DOWN": plan.own, "CHUNK": plan.chunk, "PACK_THREADS": PACK_THREADS}
        constants["BY_DATA"] = problem.op.direction == "backward_data"
    return specialised(
        "few_channels_gradient.cu" if volume.by_filter else "few_channels.cu", problem.inputs[0].dtype, constants
    )


def _plan(candidate: Candidate) -> Plan:
    assert isinstance(candidate.configuration, Plan)
    return candidate.configuration


class FewChannels(KernelSolver):
    """Runs kernels/few_channels.cuh. The workspace is the packed filter, or its gradient's partial sums."""

    ops: tuple[type[Operation], ...] = (Convolve, Contraction)
    sliceable, writes_strided = False, True

    def suits(self, problem: Problem, context: Context) -> bool:
        if not is_standard_in_16_bits(problem):
            return False
        volume, target = Volume.of(problem), self.target
        overlaps = volume.taps > math.prod(axis.step for axis in volume.axes)  # Or else a box serves only one tap.
        if not (overlaps and volume.taps <= MOST_TAPS and volume.phases <= MOST_PHASES):
            return False
        if not _has_few_channels(volume, by_data=problem.op.direction == "backward_data"):
            return False
        products = problem.core.operations / 2 / min(volume.taps, USUAL_TAPS)
        spans, inputs, outputs = spans_of(volume)
        # A library multiplies padding too. But with one group it loses too little to repay compiling for each size.
        if volume.groups > 1 or context.fixed_sizes:
            pairs = spans * outputs * (unit_of(volume)[0] if is_diagonal(volume) else inputs)
            products *= pairs / (volume.inputs * volume.outputs // volume.groups)
        if products < FEWEST_PRODUCTS * target.multiprocessors or not (found := plans(volume, target)):
            return False
        is_awkward = spans > 1 or (inputs, outputs) != (volume.inputs, volume.outputs)
        most_sums = MOST_WORKSPACE * (AWKWARD if is_awkward else 1) * sum(spec.nbytes for spec in problem.inputs)
        return not volume.by_filter or found[0].workspace_bytes(volume, target) <= most_sums

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if problem.op.output_strides and (Volume.of(problem).by_filter or not channel_pitch(problem.outputs[0])):
            return "it writes no such slice"
        return size_refusal(problem)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        volume, target = Volume.of(problem), self.target
        for plan in itertools.islice(plans(volume, target), OFFERED_PLANS):
            name = f"few channels {'x'.join(map(str, plan.tile))}, {'.'.join(map(str, plan[1:]))}"
            yield Candidate(name, plan.workspace_bytes(volume, target), plan)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_source(problem, _plan(candidate), self.target)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        volume, plan, runner = Volume.of(problem), _plan(candidate), self.runner
        source, grid = _source(problem, plan, runner.target), plan.blocks(volume, runner.target)
        job = job_of(volume, plan.tile, grid[1], inputs, outputs[0], workspace)
        threads = plan.all_warps(volume) * runner.target.warp_width
        main = runner.launcher(source, "convolve", grid, threads, job, shared_bytes=plan.shared_bytes(volume))
        if volume.by_filter:
            blocks = ceil_div(problem.outputs[0].size, MERGE_COLUMNS)
            return in_order([main, runner.launcher(source, "merge", (blocks, 1), MERGE_THREADS, job)])
        blocks = candidate.workspace_bytes // 4 // PACK_THREADS
        return in_order([runner.launcher(source, "pack", (blocks, 1), PACK_THREADS, job), main])
