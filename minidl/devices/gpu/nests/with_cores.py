"""What all kernels of a ProductNest share. Its cores, which are products or convolutions, take the place of loads."""

import functools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence

from minidl.codegen.fused import ProductNest
from minidl.codegen.index import Index
from minidl.codegen.nest import by_patches, nest_of
from minidl.devices.gpu.nests.emit import LANE, Block
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.nests.table import Table, by_channels
from minidl.devices.gpu.nests.writer import Writer
from minidl.devices.gpu.solver import size_refusal
from minidl.devices.gpu.target import Target
from minidl.ir.expr import Expr, walk
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.tuning.solver import Candidate, Context


def cores_of(problem: Problem) -> list[Problem]:
    assert isinstance(problem.op, ProductNest)
    return problem.op.products(*problem.inputs)


def other_operands(problem: Problem) -> tuple[list[Spec], list[Spec]]:
    """Return what a nest with one core reads besides: the operands that change down the rows, and all the rest."""
    assert isinstance(problem.op, ProductNest)
    (result,) = problem.core.outputs
    others = [spec for slot, spec in enumerate(problem.inputs[:-1]) if slot not in problem.op.slots]
    channels = result.shape[result.order[-1]]
    return [spec for spec in others if spec.size > channels], [spec for spec in others if spec.size <= channels]


@functools.lru_cache(maxsize=512)
def table_with_products(problem: Problem, lanes: int) -> Table | None:
    """Return the table of a ProductNest, if it has one in which each product is read at the point itself."""
    assert isinstance(problem.op, ProductNest)
    inner, slots = problem.op.nest_problem(*problem.inputs), problem.op.slots
    nest = nest_of(inner)
    if by_patches(nest, inner) is not nest or (table := by_channels(nest, inner, lanes)) is None:
        return None
    (columns, rows), results = (each.extent for each in table.dimensions), [inner.inputs[slot] for slot in slots]
    if any((y.shape[y.order[-1]], y.size) != (columns, columns * rows) for y in results):
        return None
    across, down = (Index.counting(f"x{d}", count) for d, count in enumerate(table.counts))
    point = down * columns + across * lanes + Index.counting(LANE, lanes)
    nodes = walk(result.value for result in table.results)
    reads = [node for node in nodes if node.op in ("load", "gather") and node.value.slot in slots]
    return table if all(node.op == "load" and node.value.offset == point for node in reads) else None


class CoreWriter(Writer):
    """Writes a nest's statements, with the cores in the place of their loads. A subclass also makes the schedule."""

    product: str  # This is C for a core's result at the current point, with `{}` for its slot.

    def __init__(self, problem: Problem, table: Table, target: Target) -> None:
        assert isinstance(problem.op, ProductNest)
        self.slots = problem.op.slots
        super().__init__(problem.op.nest_problem(*problem.inputs), table, target, may_split=True)

    def _row_tile(self, step: str) -> str:
        """Return C for the tile that a step down the rows takes."""
        return f"job.row_tiles - 1 - ({step})" if self.reductions else step

    def _fetch(self, loads: Sequence[Expr], body: Block) -> list[str]:
        products = [load for load in loads if load.value.slot in self.slots]
        lines = super()._fetch([load for load in loads if load not in products], body)
        body.names |= {load: f"{self.product.format(load.value.slot)}[{LANE}]" for load in products}
        return lines


class NestsWithCores(Generated):
    """A solver of ProductNests, which has a kernel for each of its configurations."""

    ops = (ProductNest,)
    last_resort = False

    @abstractmethod
    def configurations(self, problem: Problem) -> Sequence[Hashable]:
        """Return the ways to run a problem, the likely fastest first. Each prints as the end of an algorithm's name."""

    def refusal(self, problem: Problem, context: Context) -> str | None:
        assert isinstance(problem.op, ProductNest)
        return size_refusal(problem) or size_refusal(problem.op.nest_problem(*problem.inputs))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        for each in self.configurations(problem):
            yield Candidate(f"generated with {each}", self.kernel(problem, context, each).workspace_bytes, each)
