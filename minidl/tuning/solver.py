"""Solver, the unit of hardware support, and the Context that its choices hold for."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer
from minidl.core.op import Launch, Op, Problem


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
    configuration: Hashable = None


class Solver(ABC):
    """Runs some ops on one kind of hardware. It allocates nothing. The interface for writing one is provisional."""

    engine: str
    ops: tuple[type[Op], ...]

    def refusal(self, problem: Problem, context: Context) -> str | None:
        """Why it cannot run this problem, if it cannot."""
        return None

    def suits(self, problem: Problem, context: Context) -> bool:
        """False where a specialised solver has nothing to offer, so that it is passed over without comment."""
        return True

    @abstractmethod
    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        """The likely fastest first. The selector stops at the first that fits, so later ones should cost nothing."""

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        """The kernels that `bind` will need compiled, so that a whole program's can be compiled in parallel."""
        return []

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
