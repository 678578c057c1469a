"""The ways to lower a plan's peak: compute a value again, run its last reader early, or launch a task more leanly."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from minidl.compiler.limit.tasks import Task
from minidl.compiler.limit.timeline import Life, Timeline
from minidl.compiler.schedule import BESIDE_FILTER
from minidl.core.device import offered_choice
from minidl.support.sizes import aligned
from minidl.tuning.solver import Binding

LONGEST_CHAIN = 32  # One move repeats at most so many tasks.
NEGLIGIBLE = 2**-12  # A buffer or a workspace under this share of the peak is left alone.
# These are guesses at how much longer a task takes, as a share of its time.
WITH_HALF_THE_WORKSPACE, AS_A_LAST_RESORT, WITH_NOTHING_BESIDE = 0.3, 20.0, 0.1


class Move(NamedTuple):
    """An edit of a plan: the tasks at the times `removed` go, and `added` come in before the one at the time `at`."""

    merit: float  # The memory that it saves, weighted by how scarce memory is meanwhile, for each unit of time.
    saved: int  # Bytes at the peak.
    at: int
    added: Sequence[Task]
    removed: Sequence[int] = ()


def edited(plan: Sequence[Task], moves: Sequence[Move]) -> list[Task]:
    """Return the plan after these moves."""
    slots: list[Sequence[Task]] = [*((task,) for task in plan), ()]
    for time in (time for move in moves for time in move.removed):
        slots[time] = ()
    for move in moves:
        slots[move.at] = (*move.added, *slots[move.at])
    return list(itertools.chain.from_iterable(slots))


class Moves:
    """The moves that lower a timeline's first peak. They come best first, and each is worked out only when due."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.plan, self.sizes = timeline, timeline.plan, timeline.tasks.sizes
        self.peak_time = timeline.held.index(timeline.peak)
        self._deadlines: dict[Task, int] = {}  # When a Variable that a task reads is first overwritten.
        self._scarcity = [0.0, *itertools.accumulate((held / timeline.peak) ** 4 for held in timeline.held)]

    def __iter__(self) -> Iterator[Move]:
        peak, ties = self.peak_time, itertools.count()
        # A function in the queue stands for the moves that it returns, under a merit that none of them passes.
        queue: list[tuple[float, int, Move | Callable[[], list[Move]]]] = []
        queue += [(-move.merit, next(ties), move) for move in self._overlapping_less()]
        if peak < len(self.plan) and (task := self.plan[peak]).workspace > NEGLIGIBLE * self.timeline.peak:
            queue.append((-task.workspace / (1 + WITH_HALF_THE_WORKSPACE * task.time), next(ties), self._leaner))
        for buffer, size in enumerate(self.sizes):
            life = self.timeline.life_before(buffer, peak) if size > NEGLIGIBLE * self.timeline.peak else None
            if life is None or life.uses[-1] <= peak or peak in life.uses:
                continue
            if move := self._reading_early(life):
                queue.append((-move.merit, next(ties), move))
            before, after = self._idle_span(life)
            if maker := self._maker(life, after):
                at_best = size * self._weight(before, after) / (1 + maker.time * self._is_read_before_peak(life))
                queue.append((-at_best, next(ties), partial(self._computing_again, life)))
        heapq.heapify(queue)
        while queue:
            _, _, best = heapq.heappop(queue)
            if isinstance(best, Move):
                yield best
                continue
            for move in best():
                heapq.heappush(queue, (-move.merit, next(ties), move))

    def _weight(self, before: int, after: int) -> float:
        """Return what it is worth to free a byte between two times."""
        return self._scarcity[after] - self._scarcity[before + 1] if before < after else 0

    def _idle_span(self, life: Life) -> tuple[int, int]:
        """Return the times of a buffer's uses on either side of the peak."""
        position = bisect.bisect(life.uses, self.peak_time)
        return life.uses[position - 1], life.uses[position]

    def _is_read_before_peak(self, life: Life) -> bool:
        """Return whether a buffer's maker must still run where it does. If not, to repeat it is only to delay it."""
        born = life.uses[0]
        siblings = [self.timeline.life_before(buffer, born + 1) for buffer in self.plan[born].writes]
        return any(len(each.uses) > 1 and each.uses[1] <= self.peak_time for each in siblings if each)

    def _maker(self, life: Life, time: int) -> Task | None:
        """Return the task that wrote a buffer, if it could run again at this time."""
        if life.uses[0] < 0 or (task := self.plan[life.uses[0]]).is_pinned:
            return None
        if task not in self._deadlines:
            losses = [self.timeline.replaced_at.get(buffer, len(self.plan)) for buffer in task.reads]
            self._deadlines[task] = min(losses, default=len(self.plan))
        return task if time <= self._deadlines[task] else None

    def _computing_again(self, life: Life) -> list[Move]:
        """Return the best ways to drop a buffer over the peak, and compute it again for its next reader.

        Operands that are gone by then are either held for longer or computed again too, the most burdensome first.
        Where the plan computes those again later anyway, one of the moves lets this run serve in place of that.
        """
        before, at = self._idle_span(life)
        saved = self.sizes[life.buffer]
        worth, time = saved * self._weight(before, at), 1.0
        shared_worth = shared_time = 0.0  # What it costs and saves to do without the later runs.
        chain, later_runs, seen = list[Task](), list[int](), set[int]()
        held: dict[Life, tuple[float, int]] = {}  # What each operand costs to hold, in worth and in bytes at the peak.
        best: dict[bool, Move] = {}
        source: Life | None = life
        while source and len(chain) < LONGEST_CHAIN:
            task = self.plan[source.uses[0]]
            chain.append(task)
            time += task.time if source is not life or self._is_read_before_peak(life) else 0
            later = next((each.uses[0] for each in self.timeline.lives[source.buffer] if each.uses[0] >= at), None)
            if later is not None and source is not life:
                later_runs.append(later)
                shared_worth += self.sizes[source.buffer] * self._weight(at - 1, later)
                shared_time += task.time
            seen.update(task.writes)
            held = {operand: cost for operand, cost in held.items() if operand.buffer not in task.writes}
            for buffer in task.reads:
                operand = self.timeline.life_before(buffer, at) if self.sizes[buffer] and buffer not in seen else None
                if operand and operand.last < at:
                    size = self.sizes[buffer]
                    held[operand] = size * self._weight(operand.last, at), size * (operand.last < self.peak_time)
                seen.add(buffer)
            net_worth = worth - sum(cost for cost, _ in held.values())
            if (net_saved := saved - sum(size for _, size in held.values())) > 0:
                merits = {False: net_worth / time}
                if later_runs:
                    merits[True] = (net_worth - shared_worth) / (time - shared_time)
                for shares, merit in merits.items():
                    if shares not in best or merit > best[shares].merit:
                        added = sorted(chain, key=lambda task: task.number)
                        best[shares] = Move(merit, net_saved, at, added, tuple(later_runs) if shares else ())
            if best and worth / (time - shared_time) <= max(move.merit for move in best.values()):
                break
            burdens = [each for each in held if self.sizes[each.buffer] * 64 > saved and self._maker(each, at)]
            source = max(burdens, key=held.__getitem__, default=None)
        return list(best.values())

    def _reading_early(self, life: Life) -> Move | None:
        """Return the move that runs a buffer's one remaining reader before the peak, if its results are smaller."""
        before, after = self._idle_span(life)
        if after != life.uses[-1] or after == len(self.plan) or (reader := self.plan[after]).is_pinned:
            return None
        if (saved := self.sizes[life.buffer] - sum(self.sizes[buffer] for buffer in reader.writes)) <= 0:
            return None
        if not self.timeline.tasks.joined.isdisjoint(reader.reads):
            return None
        operands = [self.timeline.life_before(buffer, after) for buffer in reader.reads]
        at = 1 + max(before, *(operand.uses[0] for operand in operands if operand))
        return Move(saved * self._weight(at, after + 1), saved, at, [reader], [after]) if at <= self.peak_time else None

    def _overlapping_less(self) -> Iterator[Move]:
        """Yield the moves that end a task before the peak, where it would run on beside later ones."""
        peak = self.peak_time
        for time in range(max(peak - BESIDE_FILTER, 0), peak):
            task = self.plan[time]
            if peak <= time + task.beside and not task.is_pinned:
                operands = [self.timeline.life_before(buffer, time) for buffer in task.reads]
                saved = task.workspace + sum(self.sizes[x.buffer] for x in operands if x and x.uses[-1] < peak)
                yield from self._swapping(time, replace(task, beside=0), saved, WITH_NOTHING_BESIDE)

    def _leaner(self) -> list[Move]:
        """Return the move that gives the task at the peak half its workspace or less, unless its bits must repeat."""
        task, device = self.plan[self.peak_time], self.timeline.tasks.schedule.device
        if not (task.choice and task.node.op.is_tuned) or task.node.scope.settings.deterministic:
            return []
        choice = offered_choice(
            device, task.choice.problem, task.node.scope.short_of_memory(task.choice.workspace_bytes)
        )
        if choice is None:
            return []
        is_last_resort = isinstance(choice.binding, Binding) and choice.binding.solver.last_resort
        lean = replace(task, choice=choice, workspace=aligned(choice.workspace_bytes))
        slowdown = AS_A_LAST_RESORT if is_last_resort else WITH_HALF_THE_WORKSPACE
        return self._swapping(self.peak_time, lean, task.workspace - lean.workspace, slowdown)

    def _swapping(self, time: int, task: Task, saved: int, slowdown: float) -> list[Move]:
        slower = replace(task, time=task.time * (1 + slowdown))
        return [Move(saved / (1 + slowdown * task.time), saved, time, [slower], [time])] if saved > 0 else []
