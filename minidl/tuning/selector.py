"""The selector: from a problem, a preference and a limit to one solver's candidate."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Device
from minidl.core.errors import DeviceError
from minidl.core.op import Choice, Problem
from minidl.core.settings import Scope, Settings, format_bytes, refuse_timed_determinism
from minidl.tuning.measure import Binding, measure
from minidl.tuning.solver import Context, Solver

REMEMBERED_PROBLEMS = 4096


class _Known(NamedTuple):
    """What is remembered of one problem in one context."""

    choices: dict[Hashable, Choice]
    seconds: dict[Binding, float]


class Selector:
    """Chooses among a device's solvers, which are listed best first."""

    def __init__(self, device: Device, solvers: Sequence[Solver]) -> None:
        self.device = device
        self.solvers = list(solvers)
        self._known: OrderedDict[tuple[Problem, Context], _Known] = OrderedDict()

    def choose(self, problem: Problem, context: Context, scope: Scope) -> Choice:
        known = self._recall(problem, context)
        request = (scope.settings, scope.engine)
        if request not in known.choices:
            choice = self._choose(problem, context, scope, known)
            known.choices[request] = choice
        return known.choices[request]

    def _recall(self, problem: Problem, context: Context) -> _Known:
        key = (problem, context)
        known = self._known.pop(key, None) or _Known({}, {})
        self._known[key] = known
        if len(self._known) > REMEMBERED_PROBLEMS:
            self._known.popitem(last=False)
        return known

    def _choose(self, problem: Problem, context: Context, scope: Scope, known: _Known) -> Choice:
        settings, governed = scope.settings, problem.op.direction is not None
        limit = settings.limit if governed else None
        if governed:
            refuse_timed_determinism(settings)
        reasons: list[str] = []
        too_large: list[Binding] = []
        for _, solvers in itertools.groupby(self._solvers(problem, context, scope, reasons), lambda s: s.engine):
            fitting = _fitting(solvers, problem, context, limit, too_large, reasons)
            if (best := next(fitting, None)) is not None:
                break
        else:
            raise self._nothing_fits(problem, limit, too_large, reasons)
        if too_large:
            better = too_large[0]
            needs = format_bytes(better.candidate.workspace_bytes)
            reasons.append(f"{better.solver.engine} {better.candidate.algorithm} needs {needs}, over the limit")
        passed_over = tuple(reasons)
        if governed and settings.prefer == "autotune":
            untimed = [binding for binding in (best, *fitting) if binding not in known.seconds]
            if untimed:
                known.seconds.update(measure(self.device, problem, untimed))
                known.choices.clear()  # the other preferences use a measurement when there is one
        timed = [b for b in known.seconds if b.solver.engine == best.solver.engine and _fits(b, limit)]
        measured = best in timed and not settings.deterministic
        if measured:
            best = min(timed, key=known.seconds.__getitem__)
        algorithm, workspace_bytes, _ = best.candidate
        source = "measured" if measured else "heuristic"
        return Choice(problem, best.solver.engine, algorithm, workspace_bytes, source, passed_over, best)

    def _solvers(self, problem: Problem, context: Context, scope: Scope, reasons: list[str]) -> Iterator[Solver]:
        """The solvers that may and can run the problem. Why the others do not is added to `reasons`."""
        required = (
            scope.engine if problem.op.direction and any(s.engine == scope.engine for s in self.solvers) else None
        )
        for solver in self.solvers:
            if isinstance(problem.op, solver.ops) and solver.suits(problem, context):
                reason = _barred(solver, problem, scope.settings, required) or solver.refusal(problem, context)
                if reason is None:
                    yield solver
                elif f"{solver.engine}: {reason}" not in reasons:
                    reasons.append(f"{solver.engine}: {reason}")

    def _nothing_fits(
        self, problem: Problem, limit: int | None, too_large: Sequence[Binding], reasons: Sequence[str]
    ) -> DeviceError:
        message = f"{self.device} cannot run {problem}"
        if too_large:
            least = min(binding.candidate.workspace_bytes for binding in too_large)
            message += f" within {limit} bytes of workspace; the smallest limit that would work is {least}"
        return DeviceError(f"{message} ({'; '.join(reasons)})." if reasons else f"{message}.")


def _barred(solver: Solver, problem: Problem, settings: Settings, required: str | None) -> str | None:
    if required not in (None, solver.engine):
        return f"this layer requires {required}, which a plain Convolution does not"
    if not settings.allows(solver.engine, problem.op.family):
        return f"the engines setting does not allow it for {problem.op.family}"
    return None


def _fits(binding: Binding, limit: int | None) -> bool:
    return limit is None or binding.candidate.workspace_bytes <= limit


def _fitting(
    solvers: Iterator[Solver],
    problem: Problem,
    context: Context,
    limit: int | None,
    too_large: list[Binding],
    reasons: list[str],
) -> Iterator[Binding]:
    for solver in solvers:
        binding = None
        for candidate in solver.candidates(problem, context):
            binding = Binding(solver, candidate, context)
            if _fits(binding, limit):
                yield binding
            else:
                too_large.append(binding)
        if binding is None:
            reasons.append(f"{solver.engine}: it has no algorithm for this problem")
