"""Running the steps of a loop from machine code. Python would take several microseconds to start each.

One step's jobs are recorded, with placeholders for its buffers. A kernel runs them, moves each address in a row on to
the next row, and repeats.
"""

import time
from array import array
from collections.abc import Sequence

from minidl.core.device import Buffer, Launch
from minidl.core.fusing import InPlace
from minidl.core.relocation import from_words, have_placeholders, placeholders, places_in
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


def _run_steps(
    kernel: kernel_cache.LoadedKernel, op: Scan, step: InPlace, firsts: Sequence[Buffer], strides: Sequence[int]
) -> None:
    """Run a loop, given the first step's buffers and how many bytes each of them moves at a step."""
    sizes = [buffer.nbytes for buffer in firsts]
    words, starts, moves, kept = array("q"), array("q"), array("q"), []

    def record(job: bytes, keep: object) -> bool:
        own = from_words(job)
        if not (places := [*places_in(own, sizes)]):  # The job is not the step's, but a signal handler's.
            return False
        for position, number, offset in places:
            own[position] = firsts[number].address + offset
            if strides[number]:
                moves.extend((len(words) + position, strides[number]))
        starts.append(len(words))
        words.extend(own)
        kept.append(keep)
        return True

    with threads.recording(record):
        step.routine(placeholders(sizes))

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
        number, direction = (op.length - 1, -1) if op.reverse else (0, 1)
        firsts = [each.row(number) if isinstance(each, Rows) else each for each in operands]
        can_record = all(map(_is_only_jobs, step.choices)) and have_placeholders([each.nbytes for each in firsts])
        if op.length < FEWEST_STEPS or not can_record:
            return super().loop(op, step, operands, staging)
        strides = [direction * each.row_bytes if isinstance(each, Rows) else 0 for each in operands]
        return lambda: _run_steps(kernel, op, step, firsts, strides)
