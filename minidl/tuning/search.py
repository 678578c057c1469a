"""The search: time every candidate that fits, time the close ones again, and check each that some limit would pick."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from minidl.core.device import Device
from minidl.ir.operation import Problem
from minidl.support.errors import ArgumentError, DeviceMemoryError, LibraryError
from minidl.tuning.measure import Bench, keeps_nan
from minidl.tuning.records import Record, Trial
from minidl.tuning.solver import Binding, Context, Solver, plain

TOTAL_SECONDS = 300  # A device searches this long in one process, unless MINIDL_TUNING_SECONDS is set.
QUIET_SECONDS = 2  # Progress is shown after this much searching.
HOPELESS = 3.0  # A candidate whose first run is this many times slower than its rival is not run again.
WARM_UP_SECONDS = 1e-3  # That test allows this much for cold caches and pages.
LONG_SECONDS = 0.25  # A run this long is never repeated.
CLOSE = 1.1  # A candidate within this factor of its rival is a finalist.
ROUNDS, MOST_FINALISTS = 2, 12  # Finalists are timed again in turns, so that a slow spell cannot decide.
WORTHWHILE = 0.98  # More workspace must bring the time down to this share.
LOSES_NAN = "its ReLU turns NaN into 0"


class Effort(NamedTuple):
    """How thorough a search is."""

    runs: int = 3
    seconds: float = 1.5  # After this long with one solver, only candidates that would serve a lower limit are run.
    check_all: bool = False


class Budget:
    """The time that is left for searches, so that inputs of ever-changing size stay usable."""

    def __init__(self, bounded: bool = True) -> None:
        self.bounded, self.spent, self.searches = bounded, 0.0, 0

    def is_spent(self) -> bool:
        text = os.environ.get("MINIDL_TUNING_SECONDS", "").strip() or str(TOTAL_SECONDS)
        if not (text.isascii() and text.replace(".", "", 1).isdigit()):
            raise ArgumentError(f"MINIDL_TUNING_SECONDS is {text!r}. Unset it, or use a number of seconds.")
        return self.bounded and self.spent >= float(text)

    @contextmanager
    def spending(self, problem: Problem) -> Iterator[Callable[[], object]]:
        """Time a search, and give it a function to call after each run, which shows progress on a terminal."""
        from tqdm import tqdm

        start, self.searches = time.monotonic(), self.searches + 1
        title, delay = f"tuning {self.searches}: {problem}", max(QUIET_SECONDS - self.spent, 0)
        try:
            with tqdm(desc=title, unit=" runs", leave=False, disable=None, delay=delay) as bar:
                yield bar.update
        finally:
            self.spent += time.monotonic() - start


def trial_of(binding: Binding, seconds: float = 0.0) -> Trial:
    algorithm, workspace_bytes, configuration = binding.candidate
    return Trial(binding.solver.name, algorithm, plain(configuration), workspace_bytes, seconds)


class _Search:
    """The state of one search: the trial of each candidate, and how far each solver has been searched."""

    def __init__(self, device: Device, problem: Problem, effort: Effort, tick: Callable[[], object]) -> None:
        self.device, self.problem, self.effort, self.tick = device, problem, effort, tick
        self.bench = Bench(device, problem)
        self.trials: dict[Binding, Trial] = {}
        self.searched: dict[str, int | None] = {}
        self.offered: set[tuple[str, str, str]] = set()

    def leave_out(self, binding: Binding) -> None:
        """Note that a candidate was not run, so that a limit that admits it will need another search."""
        below, highest = max(binding.candidate.workspace_bytes - 1, 0), self.searched[binding.solver.name]
        self.searched[binding.solver.name] = below if highest is None else min(below, highest)
        self.trials.pop(binding, None)

    def reject(self, binding: Binding, fault: str) -> None:
        self.trials.setdefault(binding, trial_of(binding)).fault = fault
        name = f"{binding.solver.engine} {binding.candidate.algorithm}"
        warnings.warn(f"{name} is rejected for {self.problem}: {fault}.", stacklevel=1)

    @contextmanager
    def running(self, binding: Binding) -> Iterator[None]:
        """Return a context in which a failure counts against a candidate, and does not end the search."""
        try:
            yield
        except (DeviceMemoryError, MemoryError):
            self.leave_out(binding)
        except LibraryError:  # This is no fault of the candidate's, and must not be remembered as one.
            raise
        except Exception as error:  # A solver may be a user's own, and raise anything.
            self.reject(binding, f"it failed with {error!a:.200}")
        self.tick()

    def try_on_nan(self, binding: Binding) -> None:
        """Reject a candidate that loses NaN. That is common, so nobody is warned."""
        if not keeps_nan(self.device, self.problem, binding):
            self.trials[binding].fault = LOSES_NAN

    def sound(self) -> dict[Binding, Trial]:
        return {binding: trial for binding, trial in self.trials.items() if trial.fault is None}

    def rival(self, binding: Binding) -> float:
        """Return the time to beat: the best of the same engine, since a layer may require it, in no more workspace."""
        engine, workspace = binding.solver.engine, binding.candidate.workspace_bytes
        others = self.sound().items()
        times = (t.seconds for b, t in others if b.solver.engine == engine and t.workspace_bytes <= workspace)
        return min(times, default=math.inf)

    def untried(self, solver: Solver, context: Context, limit: int | None, known: Record) -> list[Binding]:
        """Return a solver's candidates that fit the limit and that `known` lacks. The others keep their trials."""
        self.searched.setdefault(solver.name, None)
        earlier, fresh = {trial.identity: trial for trial in known.candidates}, []
        for candidate in solver.candidates(self.problem, context):
            binding = Binding(solver, candidate, context)
            self.offered.add(identity := trial_of(binding).identity)
            if limit is not None and candidate.workspace_bytes > limit:
                self.leave_out(binding)
            elif trial := earlier.get(identity):
                self.trials[binding] = msgspec.structs.replace(trial, workspace_bytes=candidate.workspace_bytes)
                if trial.proven:  # The first release did not try its candidates on NaN.
                    self.try_on_nan(binding)
            else:
                fresh.append(binding)
        return fresh

    def survey(self, fresh: list[Binding]) -> None:
        """Time one solver's candidates."""
        deadline = time.monotonic() + self.effort.seconds
        for binding in fresh:
            rival = self.rival(binding)
            if binding is fresh[0] or rival == math.inf or time.monotonic() < deadline:
                hopeless = math.inf if self.effort.check_all else min(HOPELESS * rival + WARM_UP_SECONDS, LONG_SECONDS)
                with self.running(binding):
                    self.trials[binding] = trial_of(binding, self.bench.seconds(binding, self.effort.runs, hopeless))
                    self.try_on_nan(binding)

    def time_finalists(self) -> None:
        close = [binding for binding, trial in self.sound().items() if trial.seconds <= CLOSE * self.rival(binding)]
        close = [binding for binding in close if self.trials[binding].seconds < LONG_SECONDS]
        finalists = sorted(close, key=lambda binding: self.trials[binding].seconds)[:MOST_FINALISTS]
        deadline = time.monotonic() + self.effort.seconds
        for _ in range(ROUNDS if len(finalists) > 1 else 0):
            for binding in filter(self.sound().__contains__, finalists):
                with self.running(binding):
                    seconds = self.bench.seconds(binding, self.effort.runs, math.inf)
                    self.trials[binding].seconds = min(self.trials[binding].seconds, seconds)
            if time.monotonic() > deadline:
                break

    def check_winners(self) -> None:
        """Check each candidate that is faster than all the sound ones that need less workspace."""
        best: dict[str, float] = {}
        for binding, trial in sorted(self.sound().items(), key=lambda item: (item[1].workspace_bytes, item[1].seconds)):
            to_beat = best.get(binding.solver.engine, math.inf)
            if trial.error is None and (self.effort.check_all or trial.seconds < WORTHWHILE * to_beat):
                with self.running(binding):
                    trial.error, fault = self.bench.check(binding)
                    if fault:
                        self.reject(binding, fault)
            if trial.proven:
                best[binding.solver.engine] = min(to_beat, trial.seconds)


def search(
    device: Device,
    problem: Problem,
    context: Context,
    solvers: Sequence[Solver],
    limit: int | None,
    known: Record,
    effort: Effort = Effort(),  # noqa: B008 - immutable
    tick: Callable[[], object] = lambda: None,
) -> Record:
    """Return a record of what `known` lacks for this limit. A DeviceMemoryError means that the operands do not fit."""
    run = _Search(device, problem, effort, tick)
    with ThreadPoolExecutor(1) as meanwhile:
        if device.asynchronous:  # The host's work does not disturb such a device's times.
            with suppress(RuntimeError):  # Python refuses new work once the main thread has ended.
                meanwhile.submit(lambda: run.bench.expected)
        untried = [run.untried(solver, context, limit, known) for solver in solvers]
        device.compile([source for fresh in untried for binding in fresh for source in binding.sources(problem)])
        for fresh in untried:
            run.survey(fresh)
        run.time_finalists()
    run.check_winners()
    gone = [t for t in known.candidates if t.solver in run.searched and t.identity not in run.offered]
    trials = [*run.trials.values(), *(msgspec.structs.replace(t, fault="it no longer builds") for t in gone)]
    return msgspec.structs.replace(known, searched=run.searched, candidates=trials)
