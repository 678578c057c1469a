"""What is kept of a trace besides its graph: which calls it serves, and how their values reach the program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minidl.compiler.guards.check import Guards
from minidl.compiler.guards.locations import Location
from minidl.compiler.stand_ins.symbols import Step, with_results
from minidl.compiler.tracing.arguments import Flat, Key, constant_key
from minidl.compiler.tracing.results import Outcome
from minidl.core import random
from minidl.ir.dtypes import Array


class Replay(NamedTuple):
    """When a trace serves a call, how the call's values become its inputs, and how its outputs become the result.

    A *position* counts among a call's leaves: those of its arguments, then of its `state`, then its `steps`' results.
    """

    arguments: Flat
    fixed: list[tuple[int, Key]]  # The float arguments whose values it has taken as fixed, by position.
    carried: list[Location]  # The locations that the function changes.
    state: Flat | None  # What those held, which counts as further arguments.
    steps: tuple[Step, ...]  # The arithmetic on symbols.
    guards: Guards
    constants: frozenset[int]  # The numbers of the tensors that the function has from elsewhere.
    tensor_positions: list[int]
    aliases: list[int]  # What `aliases_among` said of the tensors at those positions.
    input_positions: list[int]  # One for each input of the graph.
    host_checks: list[tuple[int, Callable[[Array], None]]]  # These raise for a bad array, such as one of labels.
    exclusions: list[tuple[int, Callable[[Any], bool]]]  # Tests for the leaves whose values it does not serve.
    draws: int  # How many random ops it has.
    outcome: Outcome

    def leaves_for(self, arguments: Flat) -> Sequence[Any] | None:
        """The leaves of the arguments and of the carried state, or None if this trace does not serve the call."""
        leaves = arguments.leaves
        if not self.arguments.matches(arguments):
            return None
        if self.fixed and any(constant_key(leaves[position]) != key for position, key in self.fixed):
            return None
        if self.state is not None:
            state = Flat.of_state([location.read() for location in self.carried])
            if not self.state.matches(state):
                return None
            leaves = [*leaves, *state.leaves]
        if self.steps:
            if (extended := with_results(self.steps, leaves)) is None:
                return None
            leaves = extended
        positions = self.tensor_positions
        if (len(positions) > 1 or self.constants) and aliases_among(leaves, positions, self.constants) != self.aliases:
            return None
        for position, is_excluded in self.exclusions:
            if is_excluded(leaves[position]):
                return None
        return leaves if self.guards.hold() else None

    def inputs_from(self, leaves: Sequence[Any]) -> list[Any]:
        for position, check in self.host_checks:
            check(leaves[position])
        inputs = [leaves[position] for position in self.input_positions]
        return [*inputs, *random.state.advance(self.draws)] if self.draws else inputs


def aliases_among(leaves: Sequence[Any], positions: Sequence[int], constants: frozenset[int]) -> list[int]:
    """Which input tensors are one and the same, or are one of the constants. A gradient depends on that."""
    numbers = [leaves[position]._id for position in positions]
    if len(set(numbers)) == len(numbers) and constants.isdisjoint(numbers):
        return []
    firsts: dict[int, int] = {}
    return [n if n in constants else firsts.setdefault(n, -1 - position) for position, n in enumerate(numbers)]
