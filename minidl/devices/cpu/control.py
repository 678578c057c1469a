"""Running the steps of a loop from machine code. Python would take several microseconds to start each.

One step's jobs are recorded, with placeholders for the rows. A kernel runs them, moves each address in a row on to the
next row, and repeats.
"""

import time
from array import array
from collections.abc import Sequence

from minidl.core.device import Buffer, Launch
from minidl.core.fusing import InPlace
from minidl.core.relocation import from_words, placeholders, places_in
from minidl.devices.control import ControlFlow, Rows
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.isa import ISAS, Isa
from minidl.devices.cpu.llvm.builder import Builder
from minidl.devices.cpu.llvm.values import I64
from minidl.ir.operation import Choice
from minidl.ops.control.scan_op import Scan
from minidl.ops.convolution import Convolve
from minidl.tuning.solver import Binding

FEWEST_STEPS = 5  # Fewer do not repay the recording.
LONGEST_TURN = 0.01  # Seconds that one call of the kernel aims at. Python sees Ctrl-C only between two calls.


def _is_only_jobs(choice: Choice) -> bool:
    """Return whether Python has no part in a launch. After a convolution, it may run another algorithm."""
    return Binding.of(choice).solver.takes_placeholders and not isinstance(choice.problem.core.op, Convolve)


def _source(isa: Isa) -> str:
    """Return the kernel that runs some steps. `moves` has pairs of a word's position and what a step adds to it."""
    b = Builder(isa)
    leader, state, steps, job_count, move_count = map(b.integer, range(5))
    words, starts, moves = (b.pointer(slot, I64) for slot in range(5, 8))
    with b.loop("steps", 0, steps):
        with b.loop("jobs", 0, job_count) as job:
            threads.call(b, leader, state, (words + b.load(starts + job.index)).as_integer())
        with b.loop("moves", 0, move_count * 2, 2) as move:
            word = words + b.load(moves + move.index)
            b.store(word, b.load(word) + b.load(moves + move.index + 1))
    return b.source()


def _run_steps(kernel: kernel_cache.LoadedKernel, op: Scan, step: InPlace, operands: Sequence[Buffer | Rows]) -> None:
    rows = [each for each in operands if isinstance(each, Rows)]
    sizes, first = [each.row_bytes for each in rows], (op.length - 1) * op.reverse
    stand_ins = iter(placeholders(sizes))
    with threads.recording() as jobs:
        step.routine([next(stand_ins) if isinstance(each, Rows) else each for each in operands])

    words, starts, moves = array("q"), array("q"), array("q")
    for job, _ in jobs:
        starts.append(len(words))
        words.extend(from_words(job))
    for position, number, offset in places_in(words.tolist(), sizes):
        words[position] = rows[number].row(first).address + offset
        moves.extend((position, -sizes[number] if op.reverse else sizes[number]))

    arguments = [len(starts), len(moves) // 2, *(table.buffer_info()[0] for table in (words, starts, moves))]
    left, turn = op.length, 1
    while left:
        began, turn = time.perf_counter(), min(turn, left)
        threads.launch(kernel, [*threads.leader(), turn, *arguments], 1)()
        left -= turn
        turn = max(1, int(turn * min(LONGEST_TURN / (time.perf_counter() - began + 1e-9), left)))


class NativeLoops(ControlFlow):
    """Runs a loop from machine code if its step is nothing but jobs for the pool of threads."""

    def loop(self, op: Scan, step: InPlace, operands: Sequence[Buffer | Rows], staging: Buffer) -> Launch:
        kernel = kernel_cache.kernel(_source, ISAS["generic"])  # For a short loop too, so a longer compiles nothing.
        if op.length < FEWEST_STEPS or not all(map(_is_only_jobs, step.choices)):
            return super().loop(op, step, operands, staging)
        return lambda: _run_steps(kernel, op, step, operands)
