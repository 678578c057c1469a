"""DeepBench's 94 training convolutions in all three directions, on the CPU in float32, beside PyTorch.

Both are called eagerly, on channels-last operands and the same number of threads, and both allocate their result. They
take turns, and each one's best time counts, since noise only adds. minidl follows its heuristic: nothing is tuned.
"""

import argparse
import csv
import statistics
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np

import minidl as md
from minidl.core.dispatch import apply
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry

TARGET_MEAN, TARGET_LEAST = 1.2, 0.7
TURN_SECONDS = 0.02  # a turn repeats a short call for this long
REST_SECONDS = 0.01  # before a turn, for the other's threads to stop spinning


class Shape(NamedTuple):
    images: tuple[int, int, int, int]  # batch, channels, height, width
    filter: tuple[int, int, int, int]  # outputs, channels, height, width
    stride: tuple[int, int]
    padding: tuple[int, int]

    def __str__(self):
        images, filter, stride, padding = ("x".join(map(str, sizes)) for sizes in self)
        return f"{images} by {filter}, stride {stride}, padding {padding}"

    def problems(self, dtype=FLOAT32):
        """By direction."""
        op = ConvForward(Geometry(self.stride, tuple((n, n) for n in self.padding)))
        specs = Spec.channels_last(self.images, dtype), Spec.channels_last(self.filter, dtype)
        return {problem.op.direction: problem for problem in (Problem(op, specs), *op.backward_problems(*specs))}


def shapes():
    """The training set of Baidu's DeepBench (github.com/baidu-research/DeepBench, Apache-2.0), in its order."""
    _credit, _header, *rows = csv.reader(Path(__file__).with_suffix(".csv").read_text().splitlines())
    return [
        Shape((batch, channels, height, width), (outputs, channels, r, s), (down, across), (top, left))
        for width, height, channels, batch, outputs, s, r, left, top, across, down in (map(int, row) for row in rows)
    ]


def torch_calls(shape, x, w, dy):
    """PyTorch's functions for the forward convolution, the data's gradient and the filter's."""
    import torch

    options = shape.stride, shape.padding, (1, 1), False, (0, 0), 1

    def backward(which):
        return torch.ops.aten.convolution_backward(dy, x, w, None, *options, [n == which for n in range(3)])[which]

    return lambda: torch.convolution(x, w, None, *options), lambda: backward(0), lambda: backward(1)


def contests(shape):
    """Each direction's problem, with a function that solves it in minidl and one that does in PyTorch."""
    import torch

    problems, random = shape.problems(), np.random.default_rng(0)
    sizes = shape.images, shape.filter, problems["forward"].outputs[0].shape
    arrays = [random.random((n, h, w, c), np.float32).transpose(0, 3, 1, 2) - 0.5 for n, c, h, w in sizes]
    ours = [md.tensor(array) for array in arrays]
    x, w, dy = (torch.from_numpy(array).clone(memory_format=torch.channels_last) for array in arrays)
    theirs = torch_calls(shape, x, w, dy)
    for problem, positions, peer in zip(problems.values(), [(0, 1), (2, 1), (0, 2)], theirs, strict=True):
        yield problem, lambda op=problem.op, at=positions: apply(op, *(ours[n] for n in at))[0], peer


def best_seconds(calls, rounds):
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            time.sleep(REST_SECONDS)
            end = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < end:
                own.append(timeit.timeit(call, number=1))
    return [min(own) for own in times]


def summary(ratios):
    """`ratios` holds the speed-ups by direction."""
    every = [ratio for own in ratios.values() for ratio in own]
    mean, least = statistics.geometric_mean(every), min(every)
    lines = [f"{name:<16}{statistics.geometric_mean(own):.2f}×, least {min(own):.2f}×" for name, own in ratios.items()]
    lines.append(f"geometric mean  {mean:.2f}× (target {TARGET_MEAN}×: {'met' if mean >= TARGET_MEAN else 'MISSED'})")
    lines.append(
        f"least           {least:.2f}× (target {TARGET_LEAST}×: {'met' if least >= TARGET_LEAST else 'MISSED'})"
    )
    return "\n".join(lines)


def main(argv=None):
    import torch

    from minidl.devices.cpu import threads

    parser, every = argparse.ArgumentParser(description=__doc__), shapes()
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW", help=f"from 1 to {len(every)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1 or not all(1 <= row <= len(every) for row in arguments.rows):
        parser.error(f"rows are from 1 to {len(every)}, and there is at least one round")
    torch.set_num_threads(threads.count())
    device, ratios = md.device("cpu"), {}
    print(f"{device.describe()}; PyTorch {torch.__version__}\nrow, shape, direction, ms in minidl and in PyTorch")
    for row in arguments.rows or range(1, len(every) + 1):
        for problem, ours, theirs in contests(every[row - 1]):
            expected, direction = theirs(), problem.op.direction
            if not (torch.from_dlpack(ours()) - expected).abs().max() <= 1e-3 * expected.abs().max():
                raise SystemExit(f"minidl and PyTorch disagree on {problem}")
            mine, peer = best_seconds([ours, theirs], arguments.rounds)
            ratios.setdefault(direction, []).append(peer / mine)
            times = f"{1e3 * mine:8.2f} {1e3 * peer:8.2f} {peer / mine:6.2f}×"
            print(f"{row:2} {every[row - 1]!s:<56}{direction:<16}{times}", flush=True)
    print(summary(ratios))


if __name__ == "__main__":
    main()
