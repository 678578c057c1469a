"""Loops and branches inside a captured graph, by its conditional nodes and kernels/control.cu."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Device, Launch
from minidl.core.fusing import InPlace
from minidl.core.subgraph import Control
from minidl.devices.control import ControlFlow, Rows, row_sizes, with_staged_rows
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.runtime import Conditions
from minidl.devices.gpu.sources import filled
from minidl.ir.spec import Spec
from minidl.ops.control.scan_op import Scan
from minidl.support.sizes import aligned, ceil_div

THREADS = 256
MOST_BLOCKS = 128  # For one row.
MOST_UNROLLED = 128  # Steps. A graph that holds each is quicker than one that loops, but takes longer to capture.
# A turn of a graph's loop costs as much as a few small launches, so it has several steps if their rows fit the cache.
MOST_STEPS, MOST_STAGED_BYTES = 32, 2**23


class _Turn(NamedTuple):
    """The steps that one turn of a graph's loop runs. Each has a place for one row of every sequence."""

    steps: int
    step_bytes: int
    grid: tuple[int, int]  # Some blocks for each step, by the sequences.

    @classmethod
    def of(cls, op: Scan, alignment: int) -> "_Turn | None":
        """Return a loop's turn, or None if the graph should hold all its steps, each on the rows where they lie."""
        sizes, is_nested = row_sizes(op), any(isinstance(node.op, Control) for node in op.body.nodes)
        if op.length <= MOST_UNROLLED and not is_nested and not any(size % alignment for size in sizes):
            return None
        step_bytes = sum(map(aligned, sizes))
        steps = 1 if is_nested else max(min(MOST_STEPS, op.length, MOST_STAGED_BYTES // max(step_bytes, 1)), 1)
        blocks = min(ceil_div(max([1, *sizes]), 16 * THREADS), MOST_BLOCKS)
        return cls(steps, step_bytes, (steps * blocks, max(len(sizes), 1)))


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
        """After the rows of a turn come the blocks' counts of steps."""
        turn = _Turn.of(op, self.device.alignment)
        return turn.steps * turn.step_bytes + aligned(8 * math.prod(turn.grid)) if turn else 0

    def loop(self, op: Scan, step: InPlace, operands: Sequence[Buffer | Rows], staging: Buffer) -> Launch:
        step_by_step, conditions = super().loop(op, step, operands, staging), self._conditions
        if (turn := _Turn.of(op, self.device.alignment)) is None:
            return step_by_step
        places = (staging.part(n * turn.step_bytes, turn.step_bytes) for n in range(turn.steps))
        buffers = [with_staged_rows(operands, place, lambda row_bytes: True)[0] for place in places]
        pairs = [(x, first) for x, first in zip(operands, buffers[0], strict=True) if isinstance(x, Rows)]
        sequences = [(x.whole.address, first.address, x.row_bytes, x.is_written) for x, first in pairs]
        sequences = sequences or [(0, 0, 0, False)]  # The steps must still be counted.
        counts = staging.address + turn.steps * turn.step_bytes

        def advance(condition: int, is_first: bool = False) -> None:
            words = [counts, turn.grid[0], turn.steps, turn.step_bytes, op.length, op.reverse, is_first]
            words += [word for each in sequences for word in each]
            self._launcher("next_rows", turn.grid, struct.pack(f"Q{len(words)}q", condition, *words))()

        def launch() -> None:
            if not conditions.is_capturing():
                return step_by_step()
            condition = conditions.new()

            def run(steps: int) -> None:
                for each in buffers[:steps]:
                    step.routine(each)
                advance(condition)

            advance(condition, is_first=True)
            conditions.capture(condition, lambda: run(turn.steps), repeats=True)
            if rest := op.length % turn.steps:
                run(rest)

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
