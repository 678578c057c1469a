"""A nest seen as a table of rows and columns, arranged to follow the memory that it reads and writes.

Axes that are neighbours in memory are joined into *dimensions*. The column dimensions are those that a reduction keeps
or, without a reduction, the channels. All others are row dimensions. A thread stays in its columns and walks down the
rows, `lanes` neighbours along the innermost dimension at a time. A large tensor that lies in another order than the
table is *transposed*, and passes through shared memory. Long rows of an odd length are *shifted*: each starts a few
lanes early, so that its vectors are aligned, and the lanes beyond its two ends are idle.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from minidl.codegen.index import ZERO, At, Counter, Digit, Index, counters_of, unravel
from minidl.codegen.nest import Nest, Result
from minidl.devices.gpu.nests.emit import LANE, SHIFT, first_lane
from minidl.ir.dtypes import HALVES
from minidl.ir.expr import Expr, walk
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.sizes import ceil_div

LARGE_SHARE = 8  # A tensor is large if it has an element for every this many points of the nest.
BURST_BYTES = 64  # Memory is fetched in pieces of this size, so shorter runs waste bandwidth.
SHIFTED_ROW = 1024  # elements: in shorter rows, the two ends cost more than the vectors save
SMALL_NEST = 2**14  # points: up to here a kernel takes as long as its launch, in whatever order it reads
SMALL_OPEN_NEST = 2**10  # With open sizes, a nest that is any larger had better share the kernel of the largest.

Order = tuple[int, ...]  # Axes or dimensions, here always with the innermost first.


class Dimension(NamedTuple):
    axes: Order
    extent: int
    is_row: bool


class Transfer(NamedTuple):
    """A load from a large tensor, or a write to one."""

    source: Expr | Result
    offset: Index
    spec: Spec
    order: Order  # of the counters that move the offset
    nbytes: float

    @property
    def is_store(self) -> bool:
        return isinstance(self.source, Result) and self.source.kind == "store"


class Table(NamedTuple):
    """A nest's results at the point whose coordinate along dimension `d` is the counter `x{d}`."""

    nest: Nest
    dimensions: tuple[Dimension, ...]  # The innermost comes first.
    lanes: int
    results: list[Result]
    transfers: list[Transfer]
    transposed: list[Transfer]  # The largest comes first.
    row_start: Index | None = None  # If rows are shifted: the offset whose remainder by `lanes` is their shift.
    fixed_sizes: bool = True  # Whether its kernel may have the extents in its code.

    @property
    def counts(self) -> tuple[int, ...]:
        """The range of each dimension's counter. The innermost one counts groups of lanes."""
        inner, *outer = (dimension.extent for dimension in self.dimensions)
        return (_lane_groups(inner, self.lanes, self.row_start is not None), *outer)

    @property
    def aligned(self) -> Index:
        """An offset that is a multiple of `lanes`, though its terms may not show it."""
        return ZERO if self.row_start is None else self.row_start - Index.counting(SHIFT, self.lanes)

    @property
    def rows(self) -> Order:
        return tuple(d for d, dimension in enumerate(self.dimensions) if dimension.is_row)

    @property
    def columns(self) -> Order:
        return tuple(d for d, dimension in enumerate(self.dimensions) if not dimension.is_row)


def _lane_groups(extent: int, lanes: int, shifted: bool) -> int:
    return ceil_div(extent + (lanes - 1 if shifted else 0), lanes)


def most_lanes(nest: Nest, problem: Problem) -> int:
    """Return the lanes that fill 16 bytes of the problem's floats, or one byte of a mask.

    A staged nest that widens its rows goes by its output, as a store of 32 bytes takes two accesses of half a sector.
    """
    largest = max(problem.outputs, key=lambda spec: spec.nbytes)
    is_wide = largest.dtype.itemsize >= 4 and largest.size == math.prod(nest.shape)
    if nest.staged and is_wide and not any(spec.bits for spec in problem.outputs):
        return 4
    return 8 if any(spec.dtype in HALVES or spec.bits for spec in (*problem.inputs, *problem.outputs)) else 4


def _strides(index: Index) -> dict[str, float]:
    """Return about how far one step of each counter moves an index."""
    strides: dict[str, float] = defaultdict(float)
    for atom, factor in index.terms:
        if isinstance(atom, Counter):
            strides[atom.name] += abs(factor)
        else:
            for name, stride in _strides(atom.base).items():
                if step := stride / atom.divisor % (atom.modulus or math.inf):
                    strides[name] += abs(factor) * step
    return strides


def _digits(index: Index) -> list[Digit]:
    """Return the quotients and remainders in an index, at any depth."""
    return [digit for atom, _ in index.terms if isinstance(atom, Digit) for digit in (atom, *_digits(atom.base))]


def _transfers(
    results: Sequence[Result], problem: Problem, extents: Sequence[int], numbers: Mapping[str, int]
) -> list[Transfer]:
    """Return the transfers of large tensors, largest first. `numbers` gives each counter's place in `extents`."""
    loads = [node for node in walk(result.value for result in results) if node.op == "load"]
    accesses: list[tuple[Expr | Result, Index, Spec]] = [
        *((load, load.value.offset, problem.inputs[load.value.slot]) for load in loads),
        *(
            (each, each.offset_in(problem.outputs), problem.outputs[each.outputs[0]])
            for each in results
            if each.outputs
        ),
    ]
    found, points = [], math.prod(extents)
    for source, offset, spec in accesses:
        if spec.size * LARGE_SHARE >= points and offset.counters <= numbers.keys():
            strides = _strides(offset)
            order = tuple(dict.fromkeys(numbers[name] for name in sorted(strides, key=strides.__getitem__)))
            elements = min(math.prod(extents[number] for number in order), spec.size)
            if elements * LARGE_SHARE >= points:
                found.append(Transfer(source, offset, spec, order, elements * spec.dtype.itemsize / (8**spec.bits)))
    return sorted(found, key=lambda transfer: -transfer.nbytes)


def _burst(order: Iterable[int], extents: Sequence[int], spec: Spec) -> set[int]:
    """Return the innermost axes of an order that together fill a burst of memory."""
    found, nbytes = set[int](), spec.dtype.itemsize
    for axis in order:
        if nbytes >= BURST_BYTES:
            break
        found.add(axis)
        nbytes *= extents[axis]
    return found


def _transposed(transfers: Iterable[Transfer], order: Order, extents: Sequence[int]) -> list[Transfer]:
    """Return the loads and stores of which threads that follow `order` would touch only parts of bursts."""
    return [
        each
        for each in transfers
        if isinstance(each.source, Expr) or (each.is_store and not each.spec.bits)
        if not _burst(each.order, extents, each.spec)
        <= _burst((a for a in order if a in each.order), extents, each.spec)
    ]


def _cut_at_digits(nest: Nest, transfers: Iterable[Transfer]) -> Nest:
    """Return the nest with each axis cut into the pieces that a tensor strides over separately.

    A transpose that is then flattened has such an axis. Once it is cut, its pieces can be put in any order.
    """
    wanted: dict[str, set[int]] = defaultdict(set)
    for atom in (digit for transfer in transfers for digit in _digits(transfer.offset)):
        if len(atom.base.terms) == len(atom.base.counters) == 1:
            wanted[min(atom.base.counters)] |= {atom.divisor, atom.divisor * (atom.modulus or 1)}
    pieces: list[tuple[int, int, int]] = []  # each with its axis, its step along that axis and its size
    for axis, size in enumerate(nest.shape):
        steps = [1]
        for step in sorted(wanted[f"i{axis}"]):
            if steps[-1] < step < size and size % step == 0 and step % steps[-1] == 0:
                steps.append(step)
        pieces += [(axis, step, end // step) for step, end in itertools.pairwise([*steps, size])][::-1]
    if len(pieces) == len(nest.shape):
        return nest

    def pieces_of(axes: Iterable[int]) -> Order:
        return tuple(n for axis in axes for n, piece in enumerate(pieces) if piece[0] == axis)

    def body(at: At) -> list[Result]:
        whole = [ZERO] * len(nest.shape)
        for index, (axis, step, _) in zip(at, pieces, strict=True):
            whole[axis] += index * step
        return nest.body(tuple(whole))

    shape, reduced = tuple(size for _, _, size in pieces), nest.reduced and pieces_of(nest.reduced)
    return nest._replace(shape=shape, order=pieces_of(nest.order), reduced=reduced, body=body)


def _probe(nest: Nest, problem: Problem) -> list[Transfer]:
    """Return the transfers, with their orders in terms of the nest's axes."""
    numbers = {f"i{axis}": axis for axis in range(len(nest.shape))}
    return _transfers(nest.body(counters_of(nest.shape)), problem, nest.shape, numbers)


def _own_order(nest: Nest) -> Order:
    return tuple(axis for axis in reversed(nest.order) if nest.shape[axis] > 1)


def _leading_order(nest: Nest, transfers: Sequence[Transfer]) -> Order:
    """Return the order of axes for the table: that of the largest store, or else of the largest load."""
    own = _own_order(nest)
    stores = sorted((each for each in transfers if each.is_store), key=lambda each: not each.spec.bits)
    loads = [each for each in transfers if isinstance(each.source, Expr) and len(each.order) == len(own)]
    if stores or not loads:
        return tuple(dict.fromkeys((*stores[0].order, *own))) if stores else own
    order = loads[0].order
    for totals in (each for each in transfers if isinstance(each.source, Result)):
        # Rows are so short that their results are large too, and those decide the order of the columns.
        columns = iter(totals.order)
        return tuple(next(columns) if axis in totals.order else axis for axis in order)
    return order


def _gaps(nest: Nest, transfers: Sequence[Transfer]) -> set[int]:
    """Return the reduced axes after which the largest tensor has a gap, as a slice has.

    Joining such an axis with the next would cost a division for each element.
    """
    if not transfers or _digits(transfers[0].offset):
        return set()
    strides, pairs = _strides(transfers[0].offset), itertools.pairwise(transfers[0].order)
    gaps = {inner for inner, outer in pairs if strides[f"i{outer}"] != strides[f"i{inner}"] * nest.shape[inner]}
    return gaps.intersection(nest.reduced or ())


def _dimensions(
    nest: Nest, problem: Problem, order: Order, transposed: Sequence[Transfer] = (), gaps: Collection[int] = ()
) -> tuple[Dimension, ...]:
    """Return the axes in `order`, joined where they are of one kind, and neighbours in each transposed tensor."""
    if nest.reduced is not None:
        columns = set(order) - set(nest.reduced)
    else:
        channels = nest.shape[order[0]] if len(order) > 1 and not transposed else 1
        per_channel = channels % 4 == 0 and any(spec.size == channels for spec in problem.inputs)
        columns = set(order[:1] if per_channel else ())

    def joins(inner: int, outer: int) -> bool:
        orders = [each.order for each in transposed if {inner, outer} & set(each.order)]
        are_neighbours = inner not in gaps and all((inner, outer) in itertools.pairwise(each) for each in orders)
        return are_neighbours and (inner in columns) == (outer in columns)

    runs: list[list[int]] = []
    for axis in order:
        if runs and joins(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    found = [Dimension(tuple(run), math.prod(nest.shape[a] for a in run), run[0] not in columns) for run in runs]
    return tuple(found) if any(each.is_row for each in found) else (*found, Dimension((), 1, True))


def _table(
    nest: Nest,
    problem: Problem,
    dimensions: tuple[Dimension, ...],
    lanes: int,
    transposing: bool = False,
    row_start: Index | None = None,
) -> Table:
    coordinates: dict[int, Index] = {}
    for d, (axes, extent, _) in enumerate(dimensions):
        position = Index.counting(f"x{d}", extent)
        if d == 0:
            groups = Index.counting("x0", _lane_groups(extent, lanes, row_start is not None))
            shift = ZERO if row_start is None else Index.counting(SHIFT, lanes)
            position = groups * lanes + Index.counting(LANE, lanes) - shift
        coordinates |= unravel(position, nest.shape, axes[::-1])
    results = nest.body(tuple(coordinates.get(axis, ZERO) for axis in range(len(nest.shape))))
    numbers = {f"x{d}": d for d in range(len(dimensions))} | {LANE: 0, SHIFT: 0}
    extents = [dimension.extent for dimension in dimensions]
    transfers = _transfers(results, problem, extents, numbers)
    transposed = _transposed(transfers, tuple(range(len(dimensions))), extents) if transposing else []
    return Table(nest, dimensions, lanes, results, transfers, transposed, row_start)


def _deciding_lanes(table: Table) -> list[Transfer]:
    """Return the transfers that the number of lanes should suit: the stores or, without any, the loads."""
    direct = [each for each in table.transfers if each not in table.transposed and each.order[:1] == (0,)]
    return [each for each in direct if each.is_store] or [each for each in direct if isinstance(each.source, Expr)]


def _suits_its_lanes(table: Table) -> bool:
    """Return whether at least half of the deciding bytes are moved for all lanes in one access."""
    deciding = _deciding_lanes(table)
    whole = [each for each in deciding if first_lane(each.offset, table.lanes, table.aligned) is not None]
    return 2 * sum(each.nbytes for each in whole) >= sum(each.nbytes for each in deciding)


def _follows_memory(table: Table, transfer: Transfer) -> bool:
    """Return whether a tensor plainly lies in the table's order, or at least shares a long innermost dimension."""
    digits = _digits(transfer.offset)
    if not digits and transfer.order == tuple(sorted(transfer.order)):
        return True
    is_long = table.dimensions[0].extent * transfer.spec.dtype.itemsize >= 2 * BURST_BYTES
    is_contiguous = 0 < _strides(transfer.offset)["x0"] <= table.lanes
    return is_long and is_contiguous and not any({"x0", LANE} & digit.base.counters for digit in digits)


def _shifted(table: Table, problem: Problem, lanes: int) -> Table | None:
    """Return the table with its rows shifted to give this many lanes, if it reduces long rows that lie in one piece."""
    innermost, deciding = table.dimensions[0], _deciding_lanes(table)
    has_long_rows = bool(table.nest.reduced) and innermost.is_row and innermost.extent >= SHIFTED_ROW
    if not (has_long_rows and deciding) or table.transposed:
        return None
    position = Index.counting("x0", table.counts[0]) * table.lanes + Index.counting(LANE, table.lanes)
    row_start = deciding[0].offset - position
    if {"x0", LANE} & row_start.counters:
        return None
    shifted = _table(table.nest, problem, table.dimensions, lanes, row_start=row_start)
    return shifted if _suits_its_lanes(shifted) else None


def by_channels(nest: Nest, problem: Problem, lanes: int) -> Table | None:
    """Return the table whose columns are the innermost axis and whose rows are all others, if that suits the nest."""
    order = _own_order(nest)
    if len(order) < 2 or nest.staged or nest.shape[order[0]] % lanes:
        return None
    if nest.reduced is not None and set(order).difference(nest.reduced) != {order[0]}:
        return None
    rows = Dimension(order[1:], math.prod(nest.shape[axis] for axis in order[1:]), True)
    table = _table(nest, problem, (Dimension(order[:1], nest.shape[order[0]], False), rows), lanes, transposing=True)
    return table if _suits_its_lanes(table) and not table.transposed else None


def tabulate(nest: Nest, problem: Problem, fixed_sizes: bool = True) -> Table:
    """Return the table of a nest, with as many lanes as the alignment of its tensors allows.

    With open sizes that is all or one, so that there are only two kernels for the lengths that an axis may have.
    """
    writes_bits = any(spec.bits for spec in problem.outputs)
    is_small = math.prod(nest.shape) <= (SMALL_NEST if fixed_sizes else SMALL_OPEN_NEST)
    most, dimensions = most_lanes(nest, problem), _dimensions(nest, problem, _own_order(nest))

    def usable(lanes: int) -> int:
        return lanes if fixed_sizes or lanes == most else 1

    table = _table(nest, problem, dimensions, usable(math.gcd(most, dimensions[0].extent)))
    if not all(_follows_memory(table, transfer) for transfer in table.transfers):
        transfers = _probe(nest, problem)
        if not writes_bits and not is_small and (cut := _cut_at_digits(nest, transfers)) is not nest:
            nest, transfers = cut, _probe(cut, problem)
        order = _leading_order(nest, transfers)
        transposed, gaps = (
            ([], set()) if is_small else (_transposed(transfers, order, nest.shape), _gaps(nest, transfers))
        )
        if transposed or gaps or order != _own_order(nest):
            dimensions = _dimensions(nest, problem, order, transposed, gaps)
            table = _table(nest, problem, dimensions, usable(math.gcd(most, dimensions[0].extent)), bool(transposed))
    if not (writes_bits or is_small):
        while table.lanes > 1 and not _suits_its_lanes(table):
            table = _table(table.nest, problem, table.dimensions, usable(table.lanes // 2), bool(table.transposed))
        table = (4 * table.lanes <= most and _shifted(table, problem, most)) or table
    return table._replace(fixed_sizes=fixed_sizes)
