"""What a compiled function launches, and how far each launch is from the device's limits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.arena import Arena
from minidl.compiler.cost import bytes_moved, estimated_time
from minidl.compiler.executor import copy_in
from minidl.compiler.placement import Placed
from minidl.compiler.program import Program
from minidl.core.device import Device
from minidl.core.tensor import upload
from minidl.ir.dtypes import FLOAT32, FLOATS, INT64
from minidl.ir.graph import Graph, Value
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.support.sizes import format_bytes
from minidl.support.text import table
from minidl.tuning.measure import scratch

PROFILE_RUNS = 5


class Launched(NamedTuple):
    op: str
    layers: tuple[str, ...]
    engine: str
    algorithm: str
    workspace_bytes: int
    passed_over: tuple[str, ...]
    bytes_moved: int  # What it reads of each input, once, and each output.
    operations: int  # Of floats, in convolutions and matrix products.
    seconds: float | None = None
    floor_seconds: float | None = None  # Bytes over bandwidth or operations over peak, whichever is more.
    recomputed: bool = False  # Whether it repeats an earlier launch, so that the result need not be held meanwhile.


@dataclass(frozen=True)
class Explanation:
    """A compiled step, launch by launch. Print it for a table."""

    device: str
    launches: tuple[Launched, ...]
    peak_bytes: int  # The arena, the Variables and constants that the step uses, and its arguments and results.
    arena_bytes: int
    graph: Graph = field(repr=False, compare=False)  # It prints as one node a line, the views among them.
    recompute_cost: float = 0  # The recomputed launches' time over that of the rest. Unless profiled, an estimate.

    def __str__(self) -> str:
        timed = any(launch.seconds is not None for launch in self.launches)
        rows = [["#", "op", "layers", "engine", "algorithm", "workspace", *(["µs", "floor µs"] if timed else []), ""]]
        for number, launch in enumerate(self.launches, 1):
            times = [f"{1e6 * (s or 0):.1f}" for s in (launch.seconds, launch.floor_seconds)] if timed else []
            layers = ", ".join(launch.layers[:4]) + (f" and {len(launch.layers) - 4} more" if launch.layers[4:] else "")
            choice = [launch.engine, launch.algorithm, format_bytes(launch.workspace_bytes)]
            notes = ["computed again"] if launch.recomputed else []
            notes += [f"passed over: {'; '.join(launch.passed_over)}"] if launch.passed_over else []
            rows.append([str(number), launch.op, layers, *choice, *times, "; ".join(notes)])
        lines = [table(rows)]
        summary = f"{len(self.launches)} launches on {self.device}. Planned peak memory {format_bytes(self.peak_bytes)}"
        lines.append(f"{summary}, of which the arena is {format_bytes(self.arena_bytes)}.")
        if repeats := sum(launch.recomputed for launch in self.launches):
            cost = f"{'' if timed else 'an estimated '}{self.recompute_cost:.1%}"
            lines.append(f"To save memory, {repeats} of them compute values again, which adds {cost} to the time.")
        if timed:
            total, floor = (sum(getattr(each, f) for each in self.launches) for f in ("seconds", "floor_seconds"))
            lines.append(f"One at a time they take {1e3 * total:.3f} ms, against a floor of {1e3 * floor:.3f} ms.")
        return "\n".join(lines)


def _recomputed(graph: Graph) -> set[Value]:
    """Return the results of the nodes that repeat an earlier one."""
    firsts: dict[object, tuple[Value, ...]] = {}
    originals: dict[Value, Value] = {}
    for node in graph.nodes:
        first = firsts.setdefault((node.op, node.reading(originals).inputs), node.outputs)
        if first is not node.outputs:
            originals.update(zip(node.outputs, first, strict=True))
    return set(originals)


def _described(placed: Placed, names: dict[int, dict[int, str]], recomputed: set[Value]) -> Launched:
    node, choice = placed
    scopes = {tuple(map(id, scope.layers)): scope for scope in node.scopes if scope.layers}
    layers = tuple(scope.path_using(names) for scope in scopes.values())
    largest = max((*node.inputs, *node.outputs), key=lambda value: value.spec.size).spec
    chosen = choice.engine, choice.algorithm, choice.workspace_bytes, choice.passed_over
    work = bytes_moved(node), choice.problem.operations
    return Launched(f"{node.op.name} {largest}", layers, *chosen, *work, recomputed=node.outputs[0] in recomputed)


def launch_seconds(program: Program, arena: Arena, given: Sequence[Any] = (), runs: int = PROFILE_RUNS) -> list[float]:
    """Return each launch's time within a run of them all. It takes no more memory than a call.

    Inputs are random, but for the integers and masks among the first ones, `given`, on which some times depend.
    The launches find a status word that is set, as after a failed check, so they leave every Variable as it was.
    """
    device, buffers = program.device, arena.executor_of(program).refreshed()
    graph, word = buffers.schedule.graph, upload(np.ones((), INT64), device)._storage
    words = [values[graph.status_word] for values in (graph.reads, graph.writes) if graph.status_word in values]
    buffers = buffers._replace(moved=dict.fromkeys(words, word))
    launches, timings = [step.launch for step in buffers.steps()], []
    for _ in range(runs):
        for x, value in itertools.zip_longest(graph.inputs, given):
            if x not in buffers.schedule.memory.offsets:
                continue
            if value is None or x.spec.dtype in FLOATS:
                device.copy(buffers.of(x), scratch(device, x.spec))
            else:
                copy_in(value, buffers.of(x), x.spec, device)
        timings.append(device.time_each(launches))
    return [sorted(times)[runs // 2] for times in zip(*timings, strict=True)]


def _bandwidth(device: Device, room: float) -> float:
    """Bytes a second, read plus written, of a copy far larger than any cache, or as large as `room` bytes allow."""
    spec = Spec((max(int(min(2**26, room / 8)), 1),), FLOAT32)
    source, target = scratch(device, spec), device.allocate(spec.nbytes)
    return 2 * spec.nbytes / min(device.time_each([lambda: device.copy(target, source)] * PROFILE_RUNS))


def _peak_rate(device: Device, placed: Placed, rates: dict[tuple[object, ...], float], room: float) -> float:
    """Operations a second of a large matrix product in this launch's precision, within `room` bytes."""
    scope, dtype = placed.node.scope, placed.node.problem.core.inputs[0].dtype
    key = (dtype, scope.settings.precision)
    if key not in rates:
        side = 8192 if device.asynchronous else 1024
        while True:
            square = Spec((side, side), dtype)
            problem = Problem(Matmul(), (square, square.transposed((1, 0))))
            if 3 * square.nbytes <= room or side == 1:  # Choosing may run the candidates.
                choice = device.choose(problem, scope._replace(settings=scope.settings._replace(engines=())))
                if 3 * square.nbytes + choice.workspace_bytes <= room or side == 1:
                    break
            side //= 2
        a, b, y = (scratch(device, problem.inputs[0]) for _ in range(3))
        launch = device.bind(choice, [a, b], [y], device.allocate(choice.workspace_bytes))
        rates[key] = problem.operations / min(device.time_each([launch] * PROFILE_RUNS))
    return rates[key]


def explain(program: Program, arena: Arena, profile: bool, given: Sequence[Any]) -> Explanation:
    """Return the Explanation of a program. The caller has the arena and the device to itself."""
    seconds = launch_seconds(program, arena, given) if profile else None  # Short memory changes the schedule here.
    schedule, device, names = program.schedule, program.device, dict[int, dict[int, str]]()
    recomputed = set() if schedule is program.fastest else _recomputed(schedule.graph)
    launches = [_described(placed, names, recomputed) for placed in schedule.launches]
    if seconds is not None:
        arena.make_way()
        room = arena.spare_bytes(schedule)
        bandwidth, rates = _bandwidth(device, room), dict[tuple[object, ...], float]()
        for number, (launch, placed) in enumerate(zip(launches, schedule.launches, strict=True)):
            computing = launch.operations and launch.operations / _peak_rate(device, placed, rates, room)
            floor = max(launch.bytes_moved / bandwidth, computing)
            launches[number] = launch._replace(seconds=seconds[number], floor_seconds=floor)
    times = seconds or [estimated_time(node, device) for node, _ in schedule.launches]
    again = sum(time for time, launch in zip(times, launches, strict=True) if launch.recomputed)
    cost = again and again / (sum(times) - again)
    return Explanation(device.name, tuple(launches), schedule.peak_bytes, schedule.arena_bytes, schedule.graph, cost)
