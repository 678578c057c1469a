"""Solver, the unit of hardware support, and the Context that its choices hold for."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from minidl.core.device import Buffer, Launch
from minidl.ir.dtypes import FLOAT32, HALVES, DType
from minidl.ir.operation import Choice, Operation, Problem

LARGE_OPERATIONS = 2**28  # From here on, a last resort takes so much longer than the rest that the user is told.


class Context(NamedTuple):
    """Everything but the problem that a timing or a result depends on."""

    hardware: str
    libraries: str
    precision: str
    deterministic: bool
    # Whether a kernel may have the problem's sizes in its code, as those of a compiled function's first shapes do.
    # Otherwise sizes are *open*: kernels take them at launch, so that another batch size or length compiles nothing.
    fixed_sizes: bool = False

    def rounds_to_tf32(self, dtype: DType) -> bool:
        """Whether products may round operands of this type to TF32."""
        return dtype == FLOAT32 and self.precision == "tf32"

    def is_exact(self, dtype: DType) -> bool:
        """Whether products of this type keep the precision of float32 or more, which tensor cores do not."""
        return dtype not in HALVES and not self.rounds_to_tf32(dtype)


class Candidate(NamedTuple):
    """One way in which a solver can run a problem."""

    algorithm: str
    workspace_bytes: int = 0
    configuration: Hashable = None  # It is stored as JSON, so it holds numbers, text and tuples of them.


def plain(configuration: Any) -> Any:
    """Return a configuration as it reads back from JSON."""
    return json.loads(json.dumps(configuration, default=repr))


def matching(candidates: Iterable[Candidate], algorithm: str, configuration: Any) -> Candidate | None:
    """Return the candidate that has a stored record's algorithm and configuration, if any does."""
    return next((c for c in candidates if c.algorithm == algorithm and plain(c.configuration) == configuration), None)


class Solver(ABC):
    """Runs some ops on one kind of hardware. It allocates nothing. The interface for writing one is provisional."""

    engine: str
    ops: tuple[type[Operation], ...]
    last_resort = False  # Whether it is too slow to be worth timing where anything else fits.
    # Whether it always beats a decomposition where sizes are open, as that takes longer to plan at each new size.
    whole_at_open_sizes = False
    sliceable = True  # Whether slices of the batch may be tried, to save workspace.
    writes_strided = False  # Whether it follows the strides of `problem.outputs`, which may then have gaps.
    # Whether `bind` only passes its buffers' addresses on, so that plain calls can bind once: see core/relocation.py.
    takes_placeholders = False
    needs_proof = False  # Whether each candidate is compared with the reference before its first use: see proof.py.
    rivals_any_core = False  # Whether it is worth taking for a Contraction even if another would be for its core.

    @property
    def name(self) -> str:
        """The name that the database files its candidates under."""
        return f"{self.engine} {type(self).__name__}"

    def refusal(self, problem: Problem, context: Context) -> str | None:
        """Return why it cannot run this problem, or None if it can."""
        return None

    def suits(self, problem: Problem, context: Context) -> bool:
        """Whether this is its kind of problem. If not, it is passed over without comment."""
        return True

    def beats_decomposition(self, problem: Problem) -> bool:
        """Whether a compiled function should leave an op whole for this solver, rather than fuse its decomposition."""
        return True

    def why_no_candidate(self, problem: Problem, context: Context) -> str:
        """Return the reason to give the user when `candidates` has yielded nothing."""
        return "it has no algorithm for this problem"

    @abstractmethod
    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        """Yield its candidates, the likely fastest first. Be lazy, as the selector stops at the first that fits."""

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        """Return the candidate that a stored record names, if it is still offered. The record may hold anything."""
        return matching(self.candidates(problem, context), algorithm, configuration)

    def may_lose_nan(self, problem: Problem) -> bool:
        """Whether a candidate could turn NaN into 0, as some of the libraries' ReLUs do. Each is then tried first."""
        return False

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        """Return the kernels that `bind` will need compiled, so that a whole program's can be compiled in parallel."""
        return []

    def packed_bytes(self, problem: Problem, context: Context, candidate: Candidate) -> int:
        """Return the size of a convolution's repacked filter, if that can be kept while the filter is unchanged.

        A caller that keeps it fills it with `bind_packing`, and gives it to `bind` after the problem's own inputs.
        """
        return 0

    def packed_layout(self, problem: Problem, context: Context, candidate: Candidate) -> Hashable:
        """Return a key that problems share only if they pack a filter alike, so that one packed copy can serve them."""
        return self, problem, context, candidate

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
        """Return a launch that reads the inputs as they are each time it is called, and writes every output element."""


class Binding(NamedTuple):
    """A solver's candidate in a context: all that it takes to run a problem. A `Choice` holds one."""

    solver: Solver
    candidate: Candidate
    context: Context

    @staticmethod
    def of(choice: Choice) -> "Binding":
        assert isinstance(choice.binding, Binding)
        return choice.binding

    def sources(self, problem: Problem) -> list[str]:
        return self.solver.sources(problem, self.context, self.candidate)

    def bind(self, problem: Problem, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer) -> Launch:
        return self.solver.bind(problem, self.context, self.candidate, inputs, outputs, workspace)

    def packed_bytes(self, problem: Problem) -> int:
        return self.solver.packed_bytes(problem, self.context, self.candidate)

    def packed_layout(self, problem: Problem) -> Hashable:
        return self.solver.packed_layout(problem, self.context, self.candidate)

    def bind_packing(self, problem: Problem, filter: Buffer, packed: Buffer) -> Launch:
        return self.solver.bind_packing(problem, self.context, self.candidate, filter, packed)
