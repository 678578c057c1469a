"""Loops and branches inside a captured graph, by its conditional nodes and kernels/control.cu."""

import struct
from collections.abc import Sequence

from minidl.core.device import Buffer, Device, Launch, Routine
from minidl.core.subgraph import Control
from minidl.devices.control import ControlFlow, Rows, row_sizes, with_staged_rows
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.runtime import Conditions
from minidl.devices.gpu.sources import filled
from minidl.ir.spec import Spec
from minidl.ops.control.scan_op import Scan
from minidl.support.sizes import aligned, ceil_div

THREADS = 256
MOST_BLOCKS = 128  # For one sequence.
MOST_UNROLLED = 128  # Steps. A graph that holds each is quicker than one that loops, but takes longer to capture.


def _is_long(op: Scan) -> bool:
    return op.length > MOST_UNROLLED or any(isinstance(node.op, Control) for node in op.body.nodes)


class CapturedControlFlow(ControlFlow):
    """Outside a capture, the host still drives."""

    def __init__(self, device: Device, runner: Runner, conditions: Conditions) -> None:
        super().__init__(device)
        self._runner, self._conditions, self.skips_branches = runner, conditions, True
        self._loaded: dict[str, Launch] = {}  # By source. A graph itself keeps no kernel loaded.

    def _launcher(self, name: str, grid: tuple[int, int], job: bytes) -> Launch:
        constants = {"THREADS": THREADS, "SEQUENCES": grid[1]}
        source = filled("control.cu", constants, {"set_condition": [self._conditions.setter]})
        launch = self._loaded[source] = self._runner.launcher(source, name, grid, THREADS, job)
        return launch

    def staging_bytes(self, op: Scan) -> int:
        """A long loop has a place for one row of each sequence, and after those the blocks' counts of steps."""
        if not _is_long(op):
            return super().staging_bytes(op)
        return sum(map(aligned, row_sizes(op))) + aligned(8 * MOST_BLOCKS * max(len(row_sizes(op)), 1))

    def loop(self, op: Scan, step: Routine, operands: Sequence[Buffer | Rows], staging: Buffer) -> Launch:
        step_by_step, conditions = super().loop(op, step, operands, staging), self._conditions
        if not _is_long(op):
            return step_by_step
        buffers, staged = with_staged_rows(operands, staging, lambda row_bytes: True)
        sequences = [(x.whole.address, buffers[n].address, x.row_bytes, x.is_written) for n, x in staged.items()]
        sequences = sequences or [(0, 0, 0, False)]  # The steps must still be counted.
        counts = staging.address + sum(map(aligned, row_sizes(op)))
        grid = min(ceil_div(max([1, *row_sizes(op)]), 16 * THREADS), MOST_BLOCKS), len(sequences)

        def advance(condition: int, is_first: bool) -> None:
            words = [counts, grid[0], op.length, op.reverse, is_first, *(word for each in sequences for word in each)]
            self._launcher("next_rows", grid, struct.pack(f"Q{len(words)}q", condition, *words))()

        def launch() -> None:
            if not conditions.is_capturing():
                return step_by_step()
            condition = conditions.new()

            def one_step() -> None:
                step(buffers)
                advance(condition, is_first=False)

            advance(condition, is_first=True)
            conditions.capture(condition, one_step, repeats=True)

        return launch

    def branch(self, predicate: Buffer, spec: Spec, if_true: Launch, if_false: Launch) -> Launch:
        from_the_host, conditions = super().branch(predicate, spec, if_true, if_false), self._conditions

        def launch() -> None:
            if not conditions.is_capturing():
                return from_the_host()
            pair = conditions.new(), conditions.new()
            self._launcher("choose", (1, 1), struct.pack("3Q", *pair, predicate.address + spec.offset))()
            for condition, branch in zip(pair, (if_true, if_false), strict=True):
                conditions.capture(condition, branch, repeats=False)

        return launch
