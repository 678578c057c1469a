"""The selector: from a problem, a preference and a limit to one solver's candidate."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from minidl.codegen.contraction import Contraction, standard_epilogue, standard_part
from minidl.core.device import Device
from minidl.core.settings import refuse_timed_determinism
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import LOW_PRECISION, Scope, Settings
from minidl.support.errors import DeviceError, DeviceMemoryError, UnavailableError
from minidl.support.files import warn_once
from minidl.support.sizes import format_bytes
from minidl.tuning import database
from minidl.tuning.measure import Binding, keeps_nan
from minidl.tuning.records import Record, Trial
from minidl.tuning.search import LOSES_NAN, Budget, search, trial_of
from minidl.tuning.slices import Sliced, is_sliceable
from minidl.tuning.solver import LARGE_OPERATIONS, Context, Solver

REMEMBERED_PROBLEMS = 4096


@dataclass
class _Known:
    """What this process has found out about one problem in one context."""

    choices: dict[Hashable, Choice] = field(default_factory=dict)
    measured: Record | None = None


class Selector:
    """Chooses among a device's solvers, which are listed best first."""

    def __init__(self, device: Device, solvers: Sequence[Solver]) -> None:
        self.device = device
        self.solvers = list(solvers)
        self.budget = Budget()
        self.micro_batching = True  # off only to measure what it gains
        self._known: OrderedDict[tuple[Problem, Context], _Known] = OrderedDict()

    def forget(self) -> None:
        self._known.clear()

    def choose(self, problem: Problem, context: Context, scope: Scope) -> Choice:
        known = self._recall(problem, context)
        request = (scope.settings, scope.engine)
        if request not in known.choices:
            self._require_precision(problem, context)
            choice = self._choose(_Request(self, problem, context, scope), known)
            self._warn_of_last_resort(choice, scope)
            known.choices[request] = choice
        return known.choices[request]

    def searchable(self, problem: Problem, context: Context, scope: Scope) -> list[Solver]:
        """The solvers whose candidates a search would run."""
        return _Request(self, problem, context, scope).searchable()

    def _require_precision(self, problem: Problem, context: Context) -> None:
        if not problem.op.contraction:
            return
        dtype, offered = problem.core.inputs[0].dtype, self.device.precisions
        needed = next((name for name, half in LOW_PRECISION.items() if half == dtype), "fp32")
        if dtype == FLOAT32 and context.precision == "tf32":
            needed = "tf32"
        if needed not in offered:
            raise DeviceError(
                f"{self.device} ({context.hardware}) has no {needed} arithmetic for {problem}. "
                f"Use the precision {' or '.join(map(repr, offered))}, with weights and inputs in float32."
            )

    def _warn_of_last_resort(self, choice: Choice, scope: Scope) -> None:
        assert isinstance(choice.binding, Binding)
        if choice.binding.solver.last_resort and choice.problem.operations >= LARGE_OPERATIONS:
            reasons = "; ".join(choice.passed_over) or "nothing faster fits"
            warn_once(
                (self.device.name, choice.problem),
                f"{scope.where + ': ' if scope.where else ''}{choice.problem} runs on {self.device}'s last resort, "
                f"{choice.engine} {choice.algorithm}, which may be many times slower ({reasons}).",
            )

    def _recall(self, problem: Problem, context: Context) -> _Known:
        key = (problem, context)
        known = self._known.pop(key, None) or _Known()
        self._known[key] = known
        if len(self._known) > REMEMBERED_PROBLEMS:
            self._known.popitem(last=False)
        return known

    def _choose(self, request: _Request, known: _Known) -> Choice:
        problem = request.problem
        if not problem.op.contraction:
            return request.ranked()
        refuse_timed_determinism(request.settings)
        if request.settings.deterministic or not any(reason is None for reason in request.solvers.values()):
            return request.ranked()
        if standard_epilogue(problem) is None:
            return self._as_standard_part(request)
        record, source = self._record(problem, request.context)
        if not record.candidates and (inherited := self._as_measured_core(request)):
            return inherited
        choice = request.stored(record, source)
        wanted = request.settings.prefer == "autotune" and not (choice and request.is_covered(record))
        if wanted and (found := self._search(request, record)):
            known.measured = record = record.merged(found)
            known.choices.clear()  # the other preferences use a measurement when there is one
            choice = request.stored(record, "measured", just_searched=True)
        return choice or request.ranked(record)

    def _record(self, problem: Problem, context: Context) -> tuple[Record, str]:
        """Return all that has been measured of a problem, and the source of a choice that rests on it."""
        empty, measured = Record.empty(problem, context), self._recall(problem, context).measured
        return database.recall(empty).merged(measured or empty), "measured" if measured else "database"

    def _as_standard_part(self, request: _Request) -> Choice:
        """Choose for a Contraction that only generated kernels take. What suits its standard part suits it too."""
        ranked = request.ranked()
        try:
            simpler = self.choose(standard_part(request.problem), request.context, request.scope)
        except UnavailableError:
            return ranked
        return request.like(simpler) or ranked

    def _as_measured_core(self, request: _Request) -> Choice | None:
        """Return the measured choice of a Contraction's core, if there is one, so that fusing does not discard it.

        A convolution whose measured algorithm takes no epilogue is not fused: its algorithms differ by more than that.
        """
        op, core = request.problem.op, request.problem.core
        if not isinstance(op, Contraction) or op.folded:
            return None
        record, source = self._record(core, request.context)
        plain = _Request(self, core, request.context, request.scope)
        measured = plain.stored(record, source)
        if measured is None or (request.settings.prefer == "autotune" and not plain.is_covered(record)):
            return None
        inherited = request.like(measured)
        if inherited is None and op.direction:
            raise UnavailableError(f"the fastest algorithm for {core}, {measured.algorithm}, takes no epilogue.")
        return inherited

    def _search(self, request: _Request, record: Record) -> Record | None:
        if self.budget.is_spent():
            warn_once(
                self.budget,
                f"autotune has searched for {self.budget.spent:.0f} s, so new problems now follow the heuristic. "
                "Raise MINIDL_TUNING_SECONDS, or run `minidl tune` beforehand.",
            )
            return None
        problem, solvers = request.problem, request.searchable()
        if next(request.fitting(), None) is None:
            return None
        try:
            with self.budget.spending(problem) as tick:
                found = search(self.device, problem, request.context, solvers, request.limit, record, tick=tick)
        except DeviceMemoryError:
            return None
        database.remember(found)
        return found


class _Request:
    """One problem under one set of settings, with the solvers that may and can run it."""

    def __init__(self, selector: Selector, problem: Problem, context: Context, scope: Scope) -> None:
        self.selector, self.problem, self.context = selector, problem, context
        self.scope, self.settings = scope, scope.settings
        self.limit = scope.settings.limit if problem.op.contraction else None
        has_engine = any(solver.engine == scope.engine for solver in selector.solvers)
        self.required = scope.engine if problem.op.direction and has_engine else None
        self.solvers: dict[Solver, str | None] = {}  # The best comes first, and one that is out has the reason why.
        for solver, reason in self._fast_solvers() if isinstance(problem.op, Contraction) else self._solvers(problem):
            self.solvers[solver] = reason
            if reason is None and selector.micro_batching and solver.sliceable and is_sliceable(problem):
                self.solvers[Sliced(solver, selector.device)] = None

    def _solvers(self, problem: Problem) -> Iterator[tuple[Solver, str | None]]:
        for solver in self.selector.solvers:
            if isinstance(problem.op, solver.ops) and solver.suits(problem, self.context):
                barred = _barred(solver, problem, self.settings, self.required)
                yield solver, barred or solver.refusal(problem, self.context)

    def _fast_solvers(self) -> list[tuple[Solver, str | None]]:
        """Return the solvers of a Contraction, which is not worth having at the price of a slower core.

        None is a last resort. Unless the problem is folded, the core's own first solver must be among them.
        """
        assert isinstance(self.problem.op, Contraction)
        first = next((solver for solver, reason in self._solvers(self.problem.core) if reason is None), None)
        fast = [(solver, reason) for solver, reason in self._solvers(self.problem) if not solver.last_resort]
        return fast if self.problem.op.folded or (first, None) in fast else []

    def like(self, other: Choice) -> Choice | None:
        """Return the choice of the algorithm that was measured for a related problem, if it serves this one."""
        assert isinstance(other.binding, Binding)
        if other.source == "heuristic":
            return None
        trial = trial_of(other.binding)
        return self._restored(trial, other.source, other.passed_over)

    def _restored(self, trial: Trial, source: str, reasons: Sequence[str]) -> Choice | None:
        for solver, reason in self.solvers.items():
            if reason is None and solver.name == trial.solver:
                candidate = solver.restore(self.problem, self.context, trial.algorithm, trial.configuration)
                if candidate is not None and self.fits(candidate.workspace_bytes):
                    binding = Binding(solver, candidate, self.context)
                    return self._choice(binding, source, reasons) if self._keeps_nan(binding) else None
        return None

    def _keeps_nan(self, binding: Binding) -> bool:
        return keeps_nan(self.selector.device, self.problem, binding)

    def fits(self, workspace_bytes: int) -> bool:
        return self.limit is None or workspace_bytes <= self.limit

    def fitting(self, reasons: list[str] | None = None, too_large: list[Binding] | None = None) -> Iterator[Binding]:
        """The candidates in the heuristic's order. What is passed over on the way is noted in the lists."""
        reasons, too_large = [] if reasons is None else reasons, [] if too_large is None else too_large
        for solver, reason in self.solvers.items():
            binding = None
            for candidate in () if reason else solver.candidates(self.problem, self.context):
                binding = Binding(solver, candidate, self.context)
                if self.fits(candidate.workspace_bytes):
                    yield binding
                else:
                    too_large.append(binding)
            if binding is None and not isinstance(solver, Sliced):
                reasons.append(f"{solver.engine}: {reason or solver.why_no_candidate(self.problem, self.context)}")

    def searchable(self) -> list[Solver]:
        allowed = [solver for solver, reason in self.solvers.items() if reason is None]
        first = next(self.fitting(), None)
        return [solver for solver in allowed if not solver.last_resort or first is None or first.solver.last_resort]

    def is_covered(self, record: Record) -> bool:
        """Whether a search would have nothing new to run."""
        allowed = [solver for solver, reason in self.solvers.items() if reason is None]
        left = {solver for solver in allowed if not record.covers(solver.name, self.limit)}
        if not all(solver.last_resort for solver in left):
            return False
        better = {solver.name for solver in allowed if not solver.last_resort}
        served = any(t.proven and t.solver in better and self.fits(t.workspace_bytes) for t in record.candidates)
        return not left or served or left.isdisjoint(self.searchable())  # the last of these builds plans

    def stored(self, record: Record, source: str, just_searched: bool = False) -> Choice | None:
        """The fastest proven candidate that fits, unless the search that found it left out the heuristic's own.

        A record is only a hint: what runs, and the workspace that it takes, come from the solver.
        """
        names = {solver.name for solver, reason in self.solvers.items() if reason is None}
        proven = sorted((t for t in record.candidates if t.proven and t.solver in names), key=lambda t: t.seconds)
        best = next((trial for trial in proven if self.fits(trial.workspace_bytes)), None)
        if best is None:
            return None
        if not (just_searched or self.is_covered(record)):
            first = next(self.fitting(), None)
            if first is None or trial_of(first).identity not in {trial.identity for trial in record.candidates}:
                return None
        reasons = [f"{solver.engine}: {reason}" for solver, reason in self.solvers.items() if reason]
        if best is not proven[0]:
            reasons.append(_over_the_limit(proven[0].algorithm, proven[0].workspace_bytes))
        return self._restored(best, source, reasons)

    def ranked(self, record: Record | None = None) -> Choice:
        """The heuristic's choice, which is never one that a search rejected."""
        faults = {trial.identity: trial.fault for trial in record.candidates if trial.fault} if record else {}
        reasons: list[str] = []
        too_large: list[Binding] = []
        for binding in self.fitting(reasons, too_large):
            fault = faults.get(trial_of(binding).identity) if faults else None
            if fault := fault or (None if self._keeps_nan(binding) else LOSES_NAN):
                reasons.append(f"{binding.solver.engine} {binding.candidate.algorithm}: {fault}")
                continue
            for solver, (algorithm, workspace_bytes, _), _ in too_large[:1]:
                reasons.append(_over_the_limit(f"{solver.engine} {algorithm}", workspace_bytes))
            return self._choice(binding, "heuristic", reasons)
        message = f"{self.selector.device} cannot run {self.problem}"
        if too_large:
            least = min(binding.candidate.workspace_bytes for binding in too_large)
            message += f" within {self.limit} bytes of workspace; the smallest limit that would work is {least}"
        raise UnavailableError(f"{message} ({'; '.join(dict.fromkeys(reasons))})." if reasons else f"{message}.")

    def _choice(self, binding: Binding, source: str, reasons: Sequence[str]) -> Choice:
        algorithm, workspace_bytes, _ = binding.candidate
        passed_over = tuple(dict.fromkeys(reasons))
        return Choice(self.problem, binding.solver.engine, algorithm, workspace_bytes, source, passed_over, binding)


def _over_the_limit(name: str, workspace_bytes: int) -> str:
    return f"{name} needs {format_bytes(workspace_bytes)}, over the limit"


def _barred(solver: Solver, problem: Problem, settings: Settings, required: str | None) -> str | None:
    if required not in (None, solver.engine):
        return f"this layer requires {required}, which a plain Convolution does not"
    if not settings.allows(solver.engine, problem.op.family):
        return f"the engines setting does not allow it for {problem.op.family}"
    return None
