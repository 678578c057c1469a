"""Solver, the unit of hardware support, and the Context that its choices hold for."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from minidl.core.device import Buffer, Launch
from minidl.ir.operation import Operation, Problem

LARGE_OPERATIONS = 2**28  # From here on, a last resort takes so much longer than the rest that the user is told.


class Context(NamedTuple):
    """Everything but the problem that a timing or a result depends on."""

    hardware: str
    libraries: str
    precision: str
    deterministic: bool


class Candidate(NamedTuple):
    """One way in which a solver can run a problem."""

    algorithm: str
    workspace_bytes: int = 0
    configuration: Hashable = None  # numbers, text and tuples of them, as it is stored


def plain(configuration: Any) -> Any:
    """A configuration as it reads back from JSON."""
    return json.loads(json.dumps(configuration, default=repr))


def matching(candidates: Iterable[Candidate], algorithm: str, configuration: Any) -> Candidate | None:
    return next((c for c in candidates if c.algorithm == algorithm and plain(c.configuration) == configuration), None)


class Solver(ABC):
    """Runs some ops on one kind of hardware. It allocates nothing. The interface for writing one is provisional."""

    engine: str
    ops: tuple[type[Operation], ...]
    last_resort = False  # too slow to be worth timing where anything else fits
    sliceable = True  # whether slices of the batch may be tried, to save workspace

    @property
    def name(self) -> str:
        """What the database files its candidates under."""
        return f"{self.engine} {type(self).__name__}"

    def refusal(self, problem: Problem, context: Context) -> str | None:
        """Why it cannot run this problem, if it cannot."""
        return None

    def suits(self, problem: Problem, context: Context) -> bool:
        """False where a specialised solver has nothing to offer, so that it is passed over without comment."""
        return True

    def why_no_candidate(self, problem: Problem, context: Context) -> str:
        """The reason to give the user when `candidates` has yielded nothing."""
        return "it has no algorithm for this problem"

    @abstractmethod
    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        """The likely fastest first. The selector stops at the first that fits, so later ones should cost nothing."""

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        """The candidate that a stored record names, if it is still offered. The record may hold anything at all."""
        return matching(self.candidates(problem, context), algorithm, configuration)

    def may_lose_nan(self, problem: Problem) -> bool:
        """Whether a candidate could turn NaN into 0, as some of the libraries' ReLUs do. Each is then tried first."""
        return False

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        """The kernels that `bind` will need compiled, so that a whole program's can be compiled in parallel."""
        return []

    def packed_bytes(self, problem: Problem, context: Context, candidate: Candidate) -> int:
        """The size of what a convolution makes of its filter alone, if that can be kept while the filter is unchanged.

        A caller that keeps it fills it with `bind_packing`, and gives it to `bind` after the problem's own inputs.
        """
        return 0

    def bind_packing(
        self, problem: Problem, context: Context, candidate: Candidate, filter: Buffer, packed: Buffer
    ) -> Launch:
        raise NotImplementedError

    @abstractmethod
    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        """A launch that reads the inputs as they are each time it is called, and writes every output element."""
