"""What a plan holds in memory at each moment."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from minidl.compiler.limit.tasks import Task, Tasks
from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.schedule import BESIDE_FILTER
from minidl.support.forks import cached_property


class Life:
    """One stay of a buffer in memory. `uses` has the time of its writing, or -1 for an argument, and of each read."""

    __slots__ = ("buffer", "last", "uses")

    def __init__(self, buffer: int, born: int) -> None:
        self.buffer, self.uses, self.last = buffer, [born], born


def _without_dead(plan: Sequence[Task], results: Sequence[int]) -> list[Task]:
    """Return the plan without the tasks whose results are computed again before anything reads them."""
    wanted, kept = set(results), []
    for task in reversed(plan):
        if task.is_pinned or not wanted.isdisjoint(task.writes):
            wanted.difference_update(task.writes)
            wanted.update(task.reads)
            kept.append(task)
    return kept[::-1]


class Timeline:
    """A plan with the `lives` of each buffer, and the bytes `held` during each task, not counting gaps."""

    def __init__(self, tasks: Tasks, plan: Sequence[Task]) -> None:
        self.tasks, self.plan = tasks, _without_dead(plan, tasks.results)
        self.lives: list[list[Life]] = [[] for _ in tasks.sizes]
        self.replaced_at: dict[int, int] = {}  # When the old value of each Variable is lost.
        end = len(self.plan)
        change = [0] * (end + 2)
        for time, task in enumerate(self.plan):
            until = min(time + task.beside, end) if task.beside else time
            self._read(task.reads, time, until)
            for buffer in task.writes:
                if buffer in tasks.joined and self.lives[buffer]:
                    self._read((buffer,), time, time)
                else:
                    self.lives[buffer].append(Life(buffer, time))
            for buffer in task.replaces:
                self.replaced_at[buffer] = time
            change[time] += task.workspace
            change[until + 1] -= task.workspace
        self._read(tasks.results, end, end)
        for size, lives in zip(tasks.sizes, self.lives, strict=True):
            for life in lives if size else ():
                change[max(life.uses[0], 0)] += size
                change[life.last + 1 - self._is_donated(life)] -= size
        self.held = list(itertools.accumulate(change))[: end + 1]
        self.heights = sorted(self.held, reverse=True)  # Of two plans, that with the lesser list is the leaner.
        self.peak = self.heights[0]

    def _read(self, buffers: Sequence[int], time: int, until: int) -> None:
        for buffer in buffers:
            if not (lives := self.lives[buffer]):
                lives.append(Life(buffer, -1))
            life = lives[-1]
            life.uses.append(time)
            if until > life.last:
                life.last = until

    @cached_property
    def arena_bytes(self) -> int:
        """A quick and low estimate of the arena with its gaps, from the large buffers alone."""
        lifetimes: dict[Hashable, Lifetime] = {}
        for size, lives in zip(self.tasks.sizes, self.lives, strict=True):
            for life in lives if size * 512 > self.peak else ():
                lifetimes[life] = Lifetime(life.uses[0], max(life.last - self._is_donated(life), life.uses[0]), size)
        for time, task in enumerate(self.plan):
            if task.workspace * 512 > self.peak:
                lifetimes[time] = Lifetime(time, time + min(task.beside, BESIDE_FILTER), task.workspace)
        return plan_memory(lifetimes).nbytes

    def _is_donated(self, life: Life) -> bool:
        return 0 <= life.last < len(self.plan) and self.plan[life.last].donor == life.buffer

    def life_before(self, buffer: int, time: int) -> Life | None:
        """Return the life that a task would read, if it were put in before the one at this time."""
        for life in reversed(self.lives[buffer]):
            if life.uses[0] < time:
                return life
        return None
