"""The Request: which candidates may run one problem under one set of settings, and which of them is best."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction
from minidl.core.device import Device
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import CONVOLUTION_LIBRARIES, Scope, Settings
from minidl.support.errors import UnavailableError
from minidl.support.sizes import format_bytes
from minidl.tuning.measure import keeps_nan
from minidl.tuning.proof import fault_on_first_use
from minidl.tuning.records import Record, Trial
from minidl.tuning.search import LOSES_NAN, trial_of
from minidl.tuning.slices import Sliced, is_sliceable
from minidl.tuning.solver import Binding, Context, Solver, plain


class Request:
    """One problem under one set of settings, with the solvers that may and can run it."""

    def __init__(
        self,
        device: Device,
        solvers: Sequence[Solver],
        problem: Problem,
        context: Context,
        scope: Scope,
        micro_batching: bool,
    ) -> None:
        self.device, self._offered, self.problem, self.context = device, solvers, problem, context
        self.scope, self.settings = scope, scope.settings
        self.limit = scope.settings.limit if problem.op.is_tuned or problem.op.family == "matmul" else None
        self.required = _engine_for(scope.engine, solvers) if scope.engine and problem.op.direction else None
        self.solvers: dict[Solver, str | None] = {}  # The best comes first, and one that is out has the reason why.
        for solver, reason in self._fast_solvers() if isinstance(problem.op, Contraction) else self._solvers(problem):
            self.solvers[solver] = reason
            if reason is None and micro_batching and solver.sliceable and is_sliceable(problem):
                self.solvers[Sliced(solver, device)] = None
        self.allowed = [solver for solver, reason in self.solvers.items() if reason is None]

    def _solvers(self, problem: Problem) -> Iterator[tuple[Solver, str | None]]:
        for solver in self._offered:
            if isinstance(problem.op, solver.ops) and solver.suits(problem, self.context):
                barred = _barred(solver, problem, self.settings, self.required)
                yield solver, barred or solver.refusal(problem, self.context)

    def _fast_solvers(self) -> list[tuple[Solver, str | None]]:
        """Return the solvers of a Contraction, which is not worth having at the price of a slower core.

        None is a last resort. Unless the problem is folded, the core's own first solver must be among them, or
        else only its rivals count.
        """
        assert isinstance(self.problem.op, Contraction)
        first = next((solver for solver, reason in self._solvers(self.problem.core) if reason is None), None)
        fast = [(solver, reason) for solver, reason in self._solvers(self.problem) if not solver.last_resort]
        if self.problem.op.folded or (first, None) in fast:
            return fast
        return [(solver, reason) for solver, reason in fast if solver.rivals_any_core]

    def like(self, other: Choice) -> Choice | None:
        """Return the choice of the algorithm that was measured for a related problem, if it serves this one."""
        if other.source == "heuristic":
            return None
        return self._restored(trial_of(Binding.of(other)), other.source, other.passed_over)

    def with_strides(self, dense: Choice) -> Choice:
        """Return the choice for outputs with gaps. They are not worth another algorithm than the `dense` problem's."""
        solver, (algorithm, _, configuration), _ = Binding.of(dense)
        if solver.writes_strided and solver in self.allowed:
            candidate = solver.restore(self.problem, self.context, algorithm, plain(configuration))
            if candidate is not None and self.fits(candidate.workspace_bytes):
                return self._choice(Binding(solver, candidate, self.context), dense.source, dense.passed_over)
        raise UnavailableError(f"{dense.engine} {dense.algorithm} cannot write {self.problem} into a slice.")

    def _restored(self, trial: Trial, source: str, reasons: Sequence[str]) -> Choice | None:
        """Return the choice that a trial names, if its solver still offers that and it fits."""
        for solver in self.allowed:
            if solver.name == trial.solver:
                candidate = solver.restore(self.problem, self.context, trial.algorithm, trial.configuration)
                if candidate is not None and self.fits(candidate.workspace_bytes):
                    binding = Binding(solver, candidate, self.context)
                    return None if self._fault(binding) else self._choice(binding, source, reasons)
        return None

    def _fault(self, binding: Binding) -> str | None:
        """Return why a candidate that is in doubt may not be used, once it has been tried on scratch buffers."""
        if not keeps_nan(self.device, self.problem, binding):
            return LOSES_NAN
        return fault_on_first_use(self.device, self.problem, binding)

    def fits(self, workspace_bytes: int) -> bool:
        return self.limit is None or workspace_bytes <= self.limit

    def fitting(self, reasons: list[str] | None = None, too_large: list[Binding] | None = None) -> Iterator[Binding]:
        """Yield the candidates that fit, in the heuristic's order. The lists receive what is passed over."""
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
        """Return the solvers that a search should run, which are last resorts only if nothing else fits."""
        first = next(self.fitting(), None)
        return [
            solver for solver in self.allowed if not solver.last_resort or first is None or first.solver.last_resort
        ]

    def is_covered(self, record: Record) -> bool:
        """Whether a search would have nothing new to run."""
        left = {solver for solver in self.allowed if not record.covers(solver.name, self.limit)}
        if not all(solver.last_resort for solver in left):
            return False
        better = {solver.name for solver in self.allowed if not solver.last_resort}
        served = any(t.proven and t.solver in better and self.fits(t.workspace_bytes) for t in record.candidates)
        return not left or served or left.isdisjoint(self.searchable())  # The last test comes last as it builds plans.

    def stored(self, record: Record, source: str, just_searched: bool = False) -> Choice | None:
        """Return the fastest proven candidate that fits, unless the search that found it left out the heuristic's own.

        A record is only a hint: what runs, and the workspace that it takes, come from the solver.
        """
        names = {solver.name for solver in self.allowed}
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
        """Return the heuristic's choice, which is never one that a search rejected or that fails its trial."""
        faults = {trial.identity: trial.fault for trial in record.candidates if trial.fault} if record else {}
        reasons: list[str] = []
        too_large: list[Binding] = []
        for binding in self.fitting(reasons, too_large):
            fault = faults.get(trial_of(binding).identity) if faults else None
            if fault := fault or self._fault(binding):
                reasons.append(f"{binding.solver.engine} {binding.candidate.algorithm}: {fault}")
                continue
            for solver, (algorithm, workspace_bytes, _), _ in too_large[:1]:
                reasons.append(_over_the_limit(f"{solver.engine} {algorithm}", workspace_bytes))
            return self._choice(binding, "heuristic", reasons)
        message = f"{self.device} cannot run {self.problem}"
        if too_large:
            least = min(binding.candidate.workspace_bytes for binding in too_large)
            message += f" within {self.limit} bytes of workspace; the smallest limit that would work is {least}"
        raise UnavailableError(f"{message} ({'; '.join(dict.fromkeys(reasons))})." if reasons else f"{message}.")

    def _choice(self, binding: Binding, source: str, reasons: Sequence[str]) -> Choice:
        algorithm, workspace_bytes, _ = binding.candidate
        passed_over = tuple(dict.fromkeys(reasons))
        return Choice(self.problem, binding.solver.engine, algorithm, workspace_bytes, source, passed_over, binding)


def _engine_for(asked: str, solvers: Sequence[Solver]) -> str | None:
    """Return the engine of a device's that a layer's requirement stands for, if it has one."""
    accepted = CONVOLUTION_LIBRARIES if asked in CONVOLUTION_LIBRARIES else (asked,)
    return next((solver.engine for solver in solvers if solver.engine in accepted), None)


def _over_the_limit(name: str, workspace_bytes: int) -> str:
    return f"{name} needs {format_bytes(workspace_bytes)}, over the limit"


def _barred(solver: Solver, problem: Problem, settings: Settings, required: str | None) -> str | None:
    if required not in (None, solver.engine):
        return f"this layer requires {required}, which a plain Convolution does not"
    if not settings.allows(solver.engine, problem.op.family):
        return f"the engines setting does not allow it for {problem.op.family}"
    return None
