"""A schedule as tasks on numbered buffers, and the schedule that a list of those tasks stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from minidl.compiler.aliasing import storage_roots
from minidl.compiler.cost import estimated_time
from minidl.compiler.placement import Placed
from minidl.compiler.schedule import Schedule
from minidl.core.subgraph import Control
from minidl.ir.graph import Node, Value
from minidl.ir.operation import Choice
from minidl.support.sizes import aligned


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """One way to launch a node."""

    number: int  # The other ways to launch the same node have the same.
    node: Node
    choice: Choice | None  # An empty result needs none.
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    time: float
    workspace: int
    beside: int
    is_pinned: bool  # Whether it must run once, and in its place.
    replaces: tuple[int, ...]  # The old values of the Variables that it writes.
    donor: int | None  # The buffer that its result takes, if nothing reads that afterwards.


class Tasks:
    """A schedule's `plan`, the `sizes` of its buffers in the arena, and those that are its `results`."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, graph = schedule, schedule.graph
        self._roots, self._numbers = storage_roots(graph), dict[Value, int]()
        self._old_values = {value: graph.reads[variable] for variable, value in graph.writes.items()}
        self.plan: list[Task] = []
        self._views: dict[int, list[Node]] = {}  # By the number of the task that they follow, or -1.
        placed = zip(schedule.launches, schedule.beside, strict=True)
        ways = {node.outputs[0]: (choice, beside) for (node, choice), beside in placed}
        made_by: dict[Value, int] = {}
        for node in graph.nodes:
            if node.is_view:
                number = max(made_by.get(value, -1) for value in node.inputs)
                self._views.setdefault(number, []).append(node)
            else:
                number = len(self.plan)
                self.plan.append(self._task(number, node, *ways.get(node.outputs[0], (None, 0))))
            made_by.update(dict.fromkeys(node.outputs, number))
        self.results = self._buffers(graph.outputs)
        self.sizes = [0 if value in schedule.owners else aligned(value.spec.nbytes) for value in self._numbers]
        writers = Counter(buffer for task in self.plan for buffer in task.writes)
        self.joined = {buffer for buffer, count in writers.items() if count > 1}  # These are written part by part.

    def _buffers(self, values: Sequence[Value]) -> tuple[int, ...]:
        roots = dict.fromkeys(self._roots.get(value, value) for value in values)
        return tuple(self._numbers.setdefault(root, len(self._numbers)) for root in roots)

    def _task(self, number: int, node: Node, choice: Choice | None, beside: int) -> Task:
        replaces = self._buffers([self._old_values[y] for y in node.outputs if y in self._old_values])
        writes_a_part = any(y in self._roots for y in node.outputs)
        is_pinned = bool(replaces) or writes_a_part or node.op.collective or isinstance(node.op, Control)
        owners = set(map(self.schedule.root_of, node.outputs))
        donors = () if is_pinned else self._buffers([x for x in node.inputs if self.schedule.root_of(x) in owners])
        time = estimated_time(node, self.schedule.device) if choice else 0
        workspace = aligned(choice.workspace_bytes) if choice else 0
        reads, writes = self._buffers(node.inputs), self._buffers(node.outputs)
        donor = donors[0] if donors else None
        return Task(number, node, choice, reads, writes, time, workspace, beside, is_pinned, replaces, donor)

    def scheduled(self, plan: Sequence[Task]) -> Schedule:
        """Return the schedule of a plan. A task that runs again makes new values, and new views of them."""
        nodes, launches, beside = list(self._views.get(-1, ())), list[Placed](), list[int]()
        latest, done = dict[Value, Value](), set[int]()
        for task in plan:
            first = len(nodes)
            for node in (task.node, *self._views.get(task.number, ())):
                if task.number in done:
                    latest.update({value: Value(value.spec) for value in node.outputs})
                nodes.append(node.reading(latest)._replace(outputs=tuple(latest.get(y, y) for y in node.outputs)))
            done.add(task.number)
            if task.choice:
                launches.append(Placed(nodes[first], task.choice))
                beside.append(task.beside)
        graph = self.schedule.graph.with_nodes(nodes, latest)
        return Schedule(graph, self.schedule.device, launches, beside, self.schedule.filling, packing_bytes=0)
