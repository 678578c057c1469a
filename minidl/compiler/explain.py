"""What a compiled function launches, and how far each launch is from the device's limits."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from minidl.compiler.bytes_moved import bytes_moved, estimated_time
from minidl.compiler.passes.place import Placed
from minidl.compiler.program import Program
from minidl.core.device import Buffer
from minidl.ir.dtypes import FLOAT32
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


def launch_seconds(program: Program, runs: int = PROFILE_RUNS) -> list[float]:
    """Each launch's time within a run of them all in order, on copies of the Variables and on random inputs."""
    device, copies = program.device, dict[int, Buffer]()

    def copied(buffer: Buffer) -> Buffer:
        if buffer.address not in copies:
            copies[buffer.address] = device.allocate(buffer.nbytes)
            device.copy(copies[buffer.address], buffer)
        return copies[buffer.address]

    arena = device.allocate(program.arena_bytes)
    locate = program.locator(arena, copied)
    program.refill(arena, copied)()
    inputs = [x for x in program.graph.inputs if x in program.memory.offsets]
    launches = [step.launch for step in program.steps(locate)]
    timings = []
    for _ in range(runs):
        for x in inputs:
            device.copy(locate(x), scratch(device, x.spec))
        timings.append(device.time_each(launches))
    return [sorted(times)[runs // 2] for times in zip(*timings, strict=True)]


def _bandwidth(program: Program) -> float:
    """Bytes a second, read plus written, of a copy far larger than any cache."""
    device, spec = program.device, Spec((2**26,), FLOAT32)
    source, target = scratch(device, spec), device.allocate(spec.nbytes)
    return 2 * spec.nbytes / min(device.time_each([lambda: device.copy(target, source)] * PROFILE_RUNS))


def _peak_rate(program: Program, placed: Placed, rates: dict[tuple[object, ...], float]) -> float:
    """Operations a second of a large matrix product in this launch's precision."""
    device, scope, dtype = program.device, placed.node.scope, placed.node.problem.core.inputs[0].dtype
    key = (dtype, scope.settings.precision)
    if key not in rates:
        side = 8192 if device.asynchronous else 1024
        square = Spec((side, side), dtype)
        problem = Problem(Matmul(), (square, square.transposed((1, 0))))
        choice = device.choose(problem, scope._replace(settings=scope.settings._replace(engines=())))
        a, b, y = (scratch(device, problem.inputs[0]) for _ in range(3))
        launch = device.bind(choice, [a, b], [y], device.allocate(choice.workspace_bytes))
        rates[key] = problem.operations / min(device.time_each([launch] * PROFILE_RUNS))
    return rates[key]


def explain(program: Program, profile: bool) -> Explanation:
    names: dict[int, dict[int, str]] = {}
    recomputed = _recomputed(program.graph)
    launches = [_described(placed, names, recomputed) for placed in program.launches]
    if profile:
        bandwidth, rates = _bandwidth(program), dict[tuple[object, ...], float]()
        for number, (placed, seconds) in enumerate(zip(program.launches, launch_seconds(program), strict=True)):
            launch = launches[number]
            computing = launch.operations and launch.operations / _peak_rate(program, placed, rates)
            launches[number] = launch._replace(
                seconds=seconds, floor_seconds=max(launch.bytes_moved / bandwidth, computing)
            )
    estimates = [estimated_time(node, program.device) for node, _ in program.launches]
    times = [launch.seconds or 0 for launch in launches] if profile else estimates
    again = sum(time for time, launch in zip(times, launches, strict=True) if launch.recomputed)
    cost = again and again / (sum(times) - again)
    memory = program.peak_bytes, program.arena_bytes
    return Explanation(program.device.name, tuple(launches), *memory, program.graph, cost)
