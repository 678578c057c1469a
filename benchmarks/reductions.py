"""Times reductions, norms and copies on a GPU, along every axis and through views, against the speed of a plain copy.

python -m benchmarks.reductions [--megabytes 17 128] [--only softmax] [--json results.json]
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import minidl as md
from minidl import ops
from minidl.core.device import Device, Launch, OnHost, Step, in_order
from minidl.core.dispatch import apply
from minidl.core.reductions import Moments
from minidl.ir.dtypes import as_dtype
from minidl.ir.spec import Spec
from minidl.support.sizes import ceil_div, round_up
from minidl.support.text import table
from minidl.tuning.measure import scratch

LENGTHS = (2, 3, 7, 49, 197, 300, 1000, 4097, 50257, 2_000_003)
WIDTHS = (64, 197, 300, 768, 4096, 50257)
DTYPES = ("float32", "bfloat16")
POOL_BYTES, MOST_WORKERS = 2**30, 16
ROTATED_BYTES = 2**29  # Ten times an H100's L2 cache, so that no run finds what an earlier one left there.
ROUNDS = 5

Shape = tuple[int, ...]


class Case(NamedTuple):
    """A function of row-major tensors, which it may look at through views."""

    group: str
    name: str
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]
    dtype: str
    read_elements: int  # of the inputs


def moments(x: md.Tensor, axes: Shape) -> Any:
    return apply(Moments(axes), x)


REDUCTIONS = {"sum": ops.sum, "max": ops.max, "moments": moments}


def _two_factors(count: int) -> tuple[int, int]:
    first = max(math.isqrt(count), 1)
    return first, math.ceil(count / first)


def _placements(length: int, elements: int) -> dict[str, tuple[Shape, Shape]]:
    """Return a shape of at least `elements`, with the axes to reduce, for each place of an axis of `length`."""
    rest = math.ceil(elements / length)
    before, after = _two_factors(rest)
    return {
        "inner": ((before, after, length), (2,)),
        "outer": ((length, before, after), (0,)),
        "middle": ((before, length, after), (1,)),
        "several": ((before, after, length), (0, 2)),
        "all": ((before, after, length), (0, 1, 2)),
    }


def _layouts(shape: Shape) -> dict[str, tuple[Shape, Callable[[md.Tensor], md.Tensor]]]:
    """Return, for each layout, the shape of a row-major tensor and the view that gives it the wanted shape."""
    a, b, c = shape
    return {
        "row-major": (shape, lambda x: x),
        "channels-last": ((a, c, b), lambda x: x.transpose(0, 2, 1)),
        "transposed": ((c, b, a), lambda x: x.transpose(2, 1, 0)),
        "sliced": ((a, b + 1, c + 1), lambda x: x[:, 1:, 1:]),
    }


def _elements_read(shape: Shape, stored: Shape, layout: str) -> int:
    """Return how many elements must be read. A slice's gaps count if they are shorter than memory's sectors."""
    if layout != "sliced":
        return math.prod(shape)
    return math.prod(stored) if stored[2] < 8 else shape[0] * shape[1] * stored[2]


def reduction_cases(elements: int, dtype: str) -> Iterator[Case]:
    for length, (kind, reduce) in itertools.product(LENGTHS, REDUCTIONS.items()):
        for place, (shape, axes) in _placements(length, elements).items():
            for layout, (stored, view) in _layouts(shape).items():

                def function(x: md.Tensor, reduce: Any = reduce, view: Any = view, axes: Shape = axes) -> Any:
                    return reduce(view(x), axes)

                name = f"{kind}, {place}, {length}"
                yield Case(layout, name, function, (stored,), dtype, _elements_read(shape, stored, layout))


def two_order_cases(elements: int, dtype: str) -> Iterator[Case]:
    """Yield reductions and maps whose tensors lie in different orders."""
    for length in LENGTHS:
        placements = _placements(length, elements // 2)
        for place, (shape, axes) in placements.items():

            def dot(x: md.Tensor, y: md.Tensor, axes: Shape = axes) -> Any:
                return ops.sum(x * y.transpose(0, 2, 1), axes)

            shapes = (shape, _layouts(shape)["channels-last"][0])
            yield Case("two orders", f"sum, {place}, {length}", dot, shapes, dtype, 2 * math.prod(shape))
        shape = placements["inner"][0]
        for layout, (stored, view) in _layouts(shape).items():

            def copy(x: md.Tensor, view: Any = view) -> Any:
                return view(x).reshape(-1) + 1

            def add(x: md.Tensor, y: md.Tensor, view: Any = view) -> Any:
                return x + view(y)

            read = _elements_read(shape, stored, layout)
            yield Case("maps", f"copy, {layout}, {length}", copy, (stored,), dtype, read)
            yield Case("maps", f"add, {layout}, {length}", add, (shape, stored), dtype, math.prod(shape) + read)


def _backward(forward: Callable[..., md.Tensor]) -> Callable[..., Any]:
    """Return a function from an input, the output's gradient and any weights to the input's gradient."""

    def gradient(x: md.Tensor, dy: md.Tensor, *weights: md.Tensor) -> Any:
        with md.Tape() as tape:
            loss = (forward(tape.watch(x), *weights) * dy).sum()
        return tape.gradients(loss, [x])[x]

    return gradient


def staged_cases(elements: int, dtype: str) -> Iterator[Case]:
    """Yield softmax and the norms. Backward includes the part of forward that it needs."""
    for width in WIDTHS:
        rows = math.ceil(elements / width)
        shape, size = (rows, width), rows * width
        functions = {
            "softmax": (ops.softmax, ()),
            "layer norm": (lambda x, w, b: ops.layer_norm(x, x.shape[-1], w, b), ((width,), (width,))),
            "RMS norm": (lambda x, w: ops.rms_norm(x, x.shape[-1], w), ((width,),)),
        }
        for name, (forward, weights) in functions.items():
            yield Case(name, f"forward, {width}", forward, (shape, *weights), dtype, size)
            yield Case(name, f"backward, {width}", _backward(forward), (shape, shape, *weights), dtype, 2 * size)
        outer = (width, rows)
        yield Case("softmax, outer axis", f"forward, {width}", lambda x: ops.softmax(x, 0), (outer,), dtype, size)


def cases(megabytes: float) -> Iterator[Case]:
    for dtype in DTYPES:
        elements = int(megabytes * 1e6) // as_dtype(dtype).itemsize
        for family in (reduction_cases, two_order_cases, staged_cases):
            yield from family(elements, dtype)


class Prepared(NamedTuple):
    """A case that is ready to be timed."""

    replay: Launch  # It runs the case once on each of `runs` parts of the pool.
    runs: int
    launches: int
    moved_bytes: int  # What any way of doing it must move: each input element once, and each output element once.


class Bench:
    """Times launches that go round a pool of random numbers, which is much larger than the cache."""

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, device.allocate(POOL_BYTES)
        self.noise = {name: scratch(device, Spec((2**25,), as_dtype(name))) for name in DTYPES}

    def prepare(self, case: Case) -> Prepared:
        dtype = as_dtype(case.dtype)
        inputs = [md.tensor(Spec(shape, dtype).zeros(), self.device) for shape in case.shapes]
        function = md.compile(case.function)
        buffers = function._arena.executor_of(function._program_for(*inputs)).refreshed()
        program = buffers.schedule
        size = round_up(program.arena_bytes, 512)
        parts = [self.pool.part(n * size, size) for n in range(ceil_div(ROTATED_BYTES, size))]
        assert len(parts) * size <= POOL_BYTES, "the inputs are too large for the pool"
        launches = [step.launch for part in parts for step in buffers._replace(scratch=part).steps()]
        replay = self.device.capture([Step(in_order(launches), [], [])])
        written = sum(value.spec.size * value.spec.dtype.itemsize for value in program.graph.outputs)
        return Prepared(replay, len(parts), len(program.launches), case.read_elements * dtype.itemsize + written)

    def seconds(self, case: Case, prepared: Prepared) -> float:
        noise = self.noise[case.dtype]
        for start in range(0, POOL_BYTES, noise.nbytes):
            self.device.copy(self.pool.part(start, noise.nbytes), noise)
        return statistics.median(self.device.time_each([OnHost(prepared.replay)] * ROUNDS)) / prepared.runs

    def copy_bandwidth(self) -> float:
        """Return the bytes a second, read plus written, of a large copy."""
        source, target = self.pool.part(0, 2**28), self.device.allocate(2**28)
        return 2**29 / min(self.device.time_each([lambda: self.device.copy(target, source)] * ROUNDS))


def measure(options: argparse.Namespace, worker: int, workers: int, all_ready: Any, turn: Any) -> list[dict[str, Any]]:
    """Return the results of one worker's share. Workers compile side by side, and then take turns on the GPU."""
    chosen = [
        (megabytes, case)
        for megabytes in options.megabytes
        for case in cases(megabytes)
        if options.only in f"{case.group}, {case.name}, {case.dtype}"
    ][worker::workers]
    try:
        bench = Bench(md.device("cuda"))
        prepared = [bench.prepare(case) for _, case in chosen]
        bench.device.synchronize()
    except BaseException:
        all_ready.abort()
        raise
    all_ready.wait()
    with turn:
        times = [bench.seconds(case, ready) for (_, case), ready in zip(chosen, prepared, strict=True)]
        bandwidth = bench.copy_bandwidth()
    all_ready.wait()  # Freeing its memory would disturb the others' timing.
    return [
        {"megabytes": megabytes, "group": case.group, "name": case.name, "dtype": case.dtype, "seconds": seconds}
        | {"launches": ready.launches, "bandwidth": bandwidth, "ratio": seconds * bandwidth / ready.moved_bytes}
        for (megabytes, case), ready, seconds in zip(chosen, prepared, times, strict=True)
    ]


def summary(results: list[dict[str, Any]]) -> str:
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for result in results:
        groups[result["megabytes"], result["group"]].append(result)
    rows = [["MB", "group", "cases", "median", "worst", "over 2", "the worst case"]]
    for (megabytes, group), members in sorted(groups.items()):
        ratios, worst = [each["ratio"] for each in members], max(members, key=lambda each: each["ratio"])
        figures = [f"{statistics.median(ratios):.2f}", f"{worst['ratio']:.2f}", str(sum(r > 2 for r in ratios))]
        rows.append([f"{megabytes:g}", group, str(len(members)), *figures, f"{worst['name']}, {worst['dtype']}"])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[17, 128], help="the size of the inputs")
    parser.add_argument("--only", default="", help="run the cases whose group, name or type has this text")
    parser.add_argument("--json", help="a file for every case's result")
    options = parser.parse_args()
    workers, context = min(os.cpu_count() or 1, MOST_WORKERS), multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        shared = (workers, manager.Barrier(workers), manager.Lock())
        shares = pool.starmap(measure, [(options, worker, *shared) for worker in range(workers)], chunksize=1)
    results = [result for share in shares for result in share]
    if not results:
        parser.error(f"no case has {options.only!r} in its group, name or type")
    bandwidth = statistics.median(result["bandwidth"] for result in results)
    print(f"A copy moves {bandwidth / 1e12:.2f} TB/s. Each figure is a time over its floor.")
    print(summary(results))
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
