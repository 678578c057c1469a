"""The selector: from a problem, a preference and a limit to one solver's candidate."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from minidl.codegen.contraction import Contraction, standard_epilogue, standard_part
from minidl.codegen.heads import attention_of
from minidl.core.device import Device
from minidl.core.settings import current_scope, refuse_timed_determinism
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import LOW_PRECISION, Scope
from minidl.support.errors import DeviceError, DeviceMemoryError, UnavailableError
from minidl.support.files import warn_once
from minidl.tuning import database
from minidl.tuning.records import Record
from minidl.tuning.request import Request
from minidl.tuning.search import Budget, search
from minidl.tuning.solver import LARGE_OPERATIONS, Binding, Context, Solver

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
        self.micro_batching = True  # Benchmarks turn this off, to measure what it gains.
        self._has_measured = False
        self._known: OrderedDict[tuple[Problem, Context], _Known] = OrderedDict()

    def forget(self) -> None:
        self._known.clear()
        self.device.revision += 1

    def choose(self, problem: Problem, context: Context, scope: Scope) -> Choice:
        """Return the choice for a problem under a scope's settings. It is remembered."""
        known = self._recall(problem, context)
        request = (scope.settings, scope.engine)
        if request not in known.choices:
            self._require_precision(problem, context)
            choice = self._choose(self._request(problem, context, scope), known)
            self._warn_of_last_resort(choice, scope)
            known.choices[request] = choice
        return known.choices[request]

    def searchable(self, problem: Problem, context: Context, scope: Scope) -> list[Solver]:
        """Return the solvers whose candidates a search would run."""
        return self._request(problem, context, scope).searchable()

    def _request(self, problem: Problem, context: Context, scope: Scope) -> Request:
        return Request(self.device, self.solvers, problem, context, scope, self.micro_batching)

    def _require_precision(self, problem: Problem, context: Context) -> None:
        if not problem.op.contraction:
            return
        dtype, offered = problem.core.inputs[0].dtype, self.device.precisions
        needed = next((name for name, half in LOW_PRECISION.items() if half == dtype), "fp32")
        if context.rounds_to_tf32(dtype):
            needed = "tf32"
        if needed not in offered:
            raise DeviceError(
                f"{self.device} ({context.hardware}) has no {needed} arithmetic for {problem}. "
                f"Use the precision {' or '.join(map(repr, offered))}, with weights and inputs in float32."
            )

    def _warn_of_last_resort(self, choice: Choice, scope: Scope) -> None:
        if Binding.of(choice).solver.last_resort and choice.problem.operations >= LARGE_OPERATIONS:
            reasons = "; ".join(choice.passed_over) or "nothing faster fits"
            where = scope.where or current_scope().where  # What plain mode lowers is shared between layers.
            warn_once(
                (self.device.name, choice.problem),
                f"{where + ': ' if where else ''}{choice.problem} runs on {self.device}'s last resort, "
                f"{choice.engine} {choice.algorithm}, which may be many times slower ({reasons}).",
            )

    def _recall(self, problem: Problem, context: Context) -> _Known:
        key = (problem, context)
        known = self._known.pop(key, None) or _Known()
        self._known[key] = known
        if len(self._known) > REMEMBERED_PROBLEMS:
            self._known.popitem(last=False)
        return known

    def _choose(self, request: Request, known: _Known) -> Choice:
        """Return a choice from a measurement, which autotune makes if need be, or else from the solvers' order."""
        problem = request.problem
        if problem.op.output_strides:
            dense = problem._replace(op=replace(problem.op, output_strides=()))
            return request.with_strides(self.choose(dense, request.context, request.scope))
        if not problem.op.is_tuned:
            return request.ranked()
        refuse_timed_determinism(request.settings)
        if request.settings.deterministic or not request.allowed:
            return request.ranked()
        if request.settings.prefer != "autotune" and not (self._has_measured or database.in_use()):
            return request.ranked()
        if (attention := attention_of(problem)) and attention.dropout_p:  # The search has no oracle for dropout.
            return request.ranked()
        if problem.op.contraction and standard_epilogue(problem) is None:
            return self._as_standard_part(request)
        record, source = self._record(problem, request.context)
        if not record.candidates and (inherited := self._as_measured_core(request)):
            return inherited
        choice = request.stored(record, source)
        wanted = request.settings.prefer == "autotune" and not (choice and request.is_covered(record))
        if wanted and (found := self._search(request, record)):
            self._has_measured = True
            known.measured = record = record.merged(found)
            known.choices.clear()  # The other preferences use a measurement when there is one.
            self.device.revision += 1
            choice = request.stored(record, "measured", just_searched=True)
        return choice or request.ranked(record)

    def _record(self, problem: Problem, context: Context) -> tuple[Record, str]:
        """Return all that has been measured of a problem, and the source of a choice that rests on it."""
        empty, measured = Record.empty(problem, context), self._recall(problem, context).measured
        return database.recall(empty).merged(measured or empty), "measured" if measured else "database"

    def _as_standard_part(self, request: Request) -> Choice:
        """Choose for a Contraction that only generated kernels take. What suits its standard part suits it too."""
        ranked = request.ranked()
        try:
            simpler = self.choose(standard_part(request.problem), request.context, request.scope)
        except UnavailableError:
            return ranked
        return request.like(simpler) or ranked

    def _as_measured_core(self, request: Request) -> Choice | None:
        """Return the measured choice of a Contraction's core, if there is one, so that fusing does not discard it.

        A convolution whose measured algorithm takes no epilogue is not fused: its algorithms differ by more than that.
        """
        op, core = request.problem.op, request.problem.core
        if not isinstance(op, Contraction) or op.folded:
            return None
        record, source = self._record(core, request.context)
        plain = self._request(core, request.context, request.scope)
        measured = plain.stored(record, source)
        if measured is None or (request.settings.prefer == "autotune" and not plain.is_covered(record)):
            return None
        inherited = request.like(measured)
        if inherited is None and op.direction:
            raise UnavailableError(f"the fastest algorithm for {core}, {measured.algorithm}, takes no epilogue.")
        return inherited

    def _search(self, request: Request, record: Record) -> Record | None:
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
