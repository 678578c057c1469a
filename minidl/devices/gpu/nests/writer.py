"""The statements of a generated kernel: its passes down the rows, and the merges between them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.dependence import dependence
from minidl.codegen.index import ZERO, Index, simplified
from minidl.codegen.nest import Result, reductions_among
from minidl.devices.gpu.nests import sizes
from minidl.devices.gpu.nests.coordinates import Coordinates
from minidl.devices.gpu.nests.emit import LANE, SHIFT, Block, c_index, first_lane, indented
from minidl.devices.gpu.nests.schedule import MOST_POINTS, WORDS_IN_FLIGHT, Demand, Schedule, schedule
from minidl.devices.gpu.nests.table import Table, most_lanes
from minidl.devices.gpu.nests.transposes import offset_in
from minidl.devices.gpu.sources import c_type
from minidl.devices.gpu.target import Target
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.sizes import ceil_div

FEW_POINTS = 4  # This many whole vectors keep enough bytes in flight, and each can have a predicate register.
LONE_THREADS = 512  # A block of so many threads that holds a row has a multiprocessor's registers to itself.
_COSTLY = {"power", "exp", "log", "sin", "cos", "tanh", "sigmoid", "philox", "gather", "result"}


class Accumulator(NamedTuple):
    """A reduction's variable in a kernel, and the results that add to it."""

    name: str
    terms: list[Result]

    @property
    def type(self) -> str:
        return f"{self.terms[0].kind.capitalize()}<{c_type(self.terms[0].value.dtype)}>"

    @property
    def nbytes(self) -> int:
        return (3 if self.terms[0].kind == "moments" else 1) * self.terms[0].value.dtype.itemsize


def _frontier(roots: Iterable[Expr], stops: Callable[[Expr], bool]) -> list[Expr]:
    """Return the nodes at which a walk down from the roots first stops."""
    found, seen, pending = [], set[Expr](), list(roots)[::-1]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if stops(node):
                found.append(node)
            else:
                pending += reversed(node.args)
    return found


def stored_value(result: Result, spec: Spec) -> Expr:
    """Return the value without a last rounding that storing it would repeat."""
    value = result.value
    return value.args[0] if expr.rounds(value) and value.value == spec.dtype else value


def store_statement(slot: int, spec: Spec, offset: Index, lanes: int, values: str, aligned: Index = ZERO) -> str:
    """Return the statement that writes an array with a value for each lane. `aligned` is as a Block has it."""
    base, is_shifted = first_lane(offset, lanes, aligned), aligned != ZERO
    if spec.bits:
        assert base is not None and lanes == 8
        return f"store_bits(out{slot} + ({c_index(simplified(base // 8))}), {values});"
    if base is not None:
        return f"store(out{slot} + ({c_index(base)}), {values}{', live' * is_shifted});"
    guard = f"if (live.has({LANE})) " * is_shifted
    return f"EACH({LANE}, {lanes}) {guard}store_one(out{slot} + ({c_index(offset)}), {values}[{LANE}]);"


class Writer:
    """Writes the statements of one kernel. Each stage is a pass down the rows, and then a merge of its reductions."""

    def __init__(self, problem: Problem, table: Table, target: Target, may_split: bool) -> None:
        self.problem, self.table, self.target = problem, table, target
        self.reductions = [Accumulator(f"total{n}", terms) for n, terms in enumerate(reductions_among(table.results))]
        self.lanes_along_columns = not table.dimensions[0].is_row
        self.own_lanes = table.lanes if self.lanes_along_columns else 1  # that have an accumulator each
        self.column_counters = frozenset(f"x{d}" for d in table.columns)
        self.point_counters = frozenset(f"x{d}" for d in range(len(table.dimensions))) | {LANE, SHIFT}
        of_totals = self.column_counters | ({LANE} if self.lanes_along_columns else frozenset())
        self.dependence = dependence((result.value for result in table.results), LANE, lambda total: of_totals)
        self.scope = Block(self.dependence, table.lanes, table.aligned)  # It names what the rest of the kernel can use.
        self.schedule = self._schedule(target, may_split)
        self.is_split = bool(self.reductions) and (self.schedule.splits > 1 or self.schedule.always_merges)
        self.holds_whole_rows = bool(self.reductions) and self.schedule.has_one_row_tile
        self.main = Coordinates(table, self.schedule.tiling, self.holds_whole_rows)
        self.spare_words = WORDS_IN_FLIGHT
        self.transposes = {
            transfer.source: (f"tile{n}", transfer, Coordinates(table, tiling, self.holds_whole_rows, suffix=f"_{n}"))
            for n, (transfer, tiling) in enumerate(self.schedule.transposes)
        }

    def _schedule(self, target: Target, may_split: bool) -> Schedule:
        return schedule(self.table, self._demand(), target, may_split)

    def _is_invariant(self, node: Expr) -> bool:
        """Return whether a value stays the same down a column."""
        return self.dependence[node] <= self.column_counters | {LANE}

    def _point_loads(self, roots: Iterable[Expr]) -> list[Expr]:
        """Return the loads beneath the roots that change down a column, are outside loops, and are not yet issued."""

        def stops(node: Expr) -> bool:
            is_point_load = node.op == "load" and self.dependence[node] <= self.point_counters
            return is_point_load or node in self.scope.names or self._is_invariant(node)

        return [node for node in _frontier(roots, stops) if not (node in self.scope.names or self._is_invariant(node))]

    def _early_loads(self, roots: Iterable[Expr]) -> list[Expr]:
        """Return the loads that are always issued for all of a thread's points before any is used.

        A staged kernel needs its registers for the row, so that leaves out its small operands.
        """
        large = {transfer.source for transfer in self.table.transfers}
        return [load for load in self._point_loads(roots) if load in large or not self.table.nest.staged]

    def _words(self, load: Expr) -> int:
        """Return the registers that a load takes for one point."""
        packs, count = self.scope.packs_of(load)
        itemsize: int = load.value.dtype.itemsize
        return packs * ceil_div(count * itemsize, 4)

    def _demand(self) -> Demand:
        words = loaded_bytes = 0
        for load in self._early_loads(result.value for result in self.table.results):
            words += self._words(load)
            loaded_bytes += math.prod(self.scope.packs_of(load)) * load.value.dtype.itemsize
        has_loop = any(node.op == "loop" for node in self.dependence)
        points_in_a_vector = 1 if has_loop else most_lanes(self.table.nest, self.problem) // self.table.lanes
        return Demand(words, loaded_bytes, min(FEW_POINTS * points_in_a_vector, MOST_POINTS))

    def _save(self, block: Block, nodes: Iterable[Expr], count: int, subscript: str) -> dict[Expr, str]:
        """Make a loop's body save values in arrays that outlive it, and return their names."""
        names = {}
        for node in nodes:
            name, value = block.fresh("kept"), block.value(node)
            lanes, lane = (self.table.lanes, LANE) if block.varies(node) else (1, "0")
            self.scope.lines.append(f"{c_type(node.dtype)} {name}[{count}][{lanes}];")
            names[node] = f"{name}[{subscript}][{lane}]"
            block.lines.append(f"EACH({LANE}, {lanes}) {names[node]} = {value};")
        return names

    def _hoist_invariants(self, roots: Sequence[Expr]) -> None:
        """Compute once for each column whatever does not change down the rows."""
        found = _frontier(roots, lambda node: node in self.scope.names or self._is_invariant(node))
        block, wanted = self.scope.inner(), [n for n in found if n not in self.scope.names and n.op != "const"]
        self.scope.names |= self._save(block, wanted, self.main.own_columns, "c")
        self.scope.lines += self.main.each_column(block.lines)

    def _fetch(self, loads: Sequence[Expr], body: Block) -> list[str]:
        """Return the statements that issue these loads for a whole tile, and name their values in `body`."""
        direct, lines, into_tiles = self.scope.inner(), list[str](), list[str]()
        for load in loads:
            pack = direct.fresh("p")
            if load not in self.transposes:
                lines.append(f"{direct.pack_declaration(load, f'{pack}[{self.main.points}]')};")
                body.names[load] = direct.fetch(load, f"{pack}[u]")
                continue
            tile, transfer, own = self.transposes[load]
            lanes, order = own.tiling.lanes, own.tiling.order
            base = first_lane(offset_in(own.tiling, self.table, transfer), lanes)
            assert base is not None
            # Where its condition fails a load may give anything, so staying inside the tensor is enough.
            elements = transfer.spec.nbytes // load.value.dtype.itemsize
            inside = f"u32({c_index(base)}) < {sizes.extent(elements)}" if load.args else "true"
            lines.append(f"Pack<{c_type(load.value.dtype)}, {lanes}> {pack}[{own.points}];")
            lines += own.each_point([f"{pack}[u].load_if({inside}, in{load.value.slot} + ({c_index(base)}));"])
            into_tiles += own.each_point(
                [f"EACH({LANE}, {lanes}) {tile}[{own.place_in_tile(order)}] = {pack}[u][{LANE}];"]
            )
            body.names[load] = f"{tile}[{self.main.place_in_tile(order, with_lane=body.varies(load))}]"
        lines += self.main.each_point(direct.lines)
        return [*lines, "__syncthreads();", *into_tiles, "__syncthreads();"] if into_tiles else lines

    def _prefetch(self, loads: Sequence[Expr]) -> list[str]:
        """Return the statements with which a block that runs alone prefetches the row of the block that follows it.

        Memory would otherwise stand idle while it computes.
        """
        last = len(self.table.dimensions) - 1
        is_alone = self.holds_whole_rows and self.schedule.threads >= LONE_THREADS and self.table.nest.staged
        if not is_alone or tuple(self.table.columns) != (last,) or not last or self.transposes:
            return []
        ahead = self.target.multiprocessors * self.schedule.tiling.span(last)
        if not (lines := [line for load in loads for line in self.scope.prefetch(load)]):
            return []
        later = indented(f"if (const int x{last} = later; x{last} < job.extent)", lines)
        return self.main.each_point([f"const int later = x{last} + {ahead};", *later])

    def _write(self, stores: Iterable[Result], body: Block) -> list[str]:
        """Add the stores to `body`, and return the statements that finish the transposed ones after it."""
        from_tiles = []
        for result in stores:
            slot, spec = result.outputs[0], self.problem.outputs[result.outputs[0]]
            values = body.array(stored_value(result, spec))
            if result not in self.transposes:
                offset = result.offset_in(self.problem.outputs)
                body.lines.append(store_statement(slot, spec, offset, body.lanes, values, body.aligned))
                continue
            tile, transfer, own = self.transposes[result]
            lanes, order = own.tiling.lanes, own.tiling.order
            body.lines.append(f"EACH({LANE}, LANES) {tile}[{self.main.place_in_tile(order)}] = {values}[{LANE}];")
            gather = f"EACH({LANE}, {lanes}) {values}[{LANE}] = {tile}[{own.place_in_tile(order)}];"
            store = store_statement(slot, spec, offset_in(own.tiling, self.table, transfer), lanes, values)
            from_tiles += own.each_point([f"{c_type(result.value.dtype)} {values}[{lanes}];", gather, store])
        return ["__syncthreads();", *from_tiles, "__syncthreads();"] if from_tiles else []

    def _accumulate(self, reductions: Sequence[Accumulator], body: Block) -> None:
        columns, lanes = self.main.own_columns, self.own_lanes
        for reduction in reductions:
            name, kind = reduction.name, reduction.type
            self.scope.lines.append(
                f"{kind} {name}[{columns * lanes}]; EACH(i, {columns * lanes}) {name}[i] = {kind}::empty();"
            )
            counts = reduction.terms[0].kind == "moments"
            if counts:
                self.scope.lines.append(f"int {name}_seen[{columns}] = {{}};")
            for term in reduction.terms:
                if lanes < self.table.lanes:
                    live = ", live" * (body.aligned != ZERO)
                    body.lines.append(f"add_lanes({name}[c], {body.array(term.value)}{live});")
                    continue
                value, seen = body.value(term.value), f", {name}_seen[c]" if counts else ""
                body.lines += [f"++{name}_seen[c];"] * counts
                body.lines.append(f"EACH({LANE}, LANES) {name}[c * LANES + {LANE}].add({value}{seen});")

    def _worth_saving(self, body: Block, later: Sequence[Expr]) -> list[Expr]:
        """Return the costly values of this stage that later ones use again, as far as registers are left for them."""
        kept = []
        for node in _frontier(later, lambda node: node in body.names):
            beneath = _frontier([node], lambda part: part in self.scope.names or part.op in _COSTLY)
            words = self.main.points * self.table.lanes * ceil_div(node.dtype.itemsize, 4)
            if node.op != "loop" and words <= self.spare_words and any(n not in self.scope.names for n in beneath):
                self.spare_words -= words
                kept.append(node)
        return kept

    def _pass(self, stage: int) -> None:
        """Write one pass down the rows, with a stage's stores and the terms of its reductions."""
        along = [result for result in self.table.results if result.kind != "row"]
        results, later = [each for each in along if each.stage == stage], [r.value for r in along if r.stage > stage]
        roots = [result.value for result in results]
        self._hoist_invariants(roots)
        body = self.scope.inner()
        loads = self._early_loads([*roots, *later] if self.holds_whole_rows else roots)
        small = [load for load in self._point_loads(roots) if load not in loads]
        # Exact division branches, and the compiler moves no load past a branch. Many scalars would wait one by one.
        is_room = self.main.points * sum(map(self._words, small)) <= WORDS_IN_FLIGHT
        fetching = self._fetch([*loads, *(small if is_room and self.table.lanes == 1 else ())], body)
        fetching += self._prefetch(loads)
        if self.holds_whole_rows:  # The tile holds whole rows, so what it has loaded serves every stage.
            self.scope.names |= {load: body.names[load] for load in loads}
        for root in roots:  # Every value comes before any store, as an output may be in an input's buffer.
            body.value(root)
        from_tiles = self._write((result for result in results if result.kind == "store"), body)
        self._accumulate([each for each in self.reductions if each.terms[0].stage == stage], body)
        if self.holds_whole_rows:
            self.scope.names |= self._save(body, self._worth_saving(body, later), self.main.points, "u")
        has_many_conditions = bool(self.reductions) and not self.holds_whole_rows and self.main.points > FEW_POINTS
        each_point = self.main.each_point_twice if has_many_conditions else self.main.each_point
        lines = [*fetching, *each_point(body.lines), *from_tiles]
        if not self.holds_whole_rows:
            backwards = bool(self.reductions) and stage % 2 == 0
            corners = [line for each in self._all_coordinates() for line in each.corner("row_tile", self.table.rows)]
            lines = indented(f"EACH_ROW_TILE({'BACKWARDS' if backwards else 'FORWARDS'})", [*corners, *lines])
        self.scope.lines += lines

    def _all_coordinates(self) -> list[Coordinates]:
        return [self.main, *(own for _, _, own in self.transposes.values())]

    def _own(self, reduction: Accumulator) -> str:
        return f"{reduction.name}[c * LANES + {LANE}]" if self.lanes_along_columns else f"{reduction.name}[c]"

    def _write_once(self, block: Block, result: Result, slot: int, value: str) -> None:
        """Add to `block` the store of a value that a whole row shares."""
        name = block.declare(result.value.dtype, block.fresh("v"), value, self.own_lanes)
        offset = result._replace(outputs=(slot,)).offset_in(self.problem.outputs)
        block.lines.append(store_statement(slot, self.problem.outputs[slot], offset, self.own_lanes, name))

    def _finish(self, stage: int) -> None:
        """Merge a stage's reductions across the block, and write what is then known of each row."""
        block = self.scope.inner()
        for reduction in (each for each in self.reductions if each.terms[0].stage == stage):
            result, own = reduction.terms[0], self._own(reduction)
            self.scope.lines.append(f"merge_block({reduction.name}, row, column);")
            self.scope.names |= {total: f"{own}.result({n})" for n, total in enumerate(result.totals)}
            if self.is_split:
                place = f"split * width + ({c_index(result.offset_in(self.problem.outputs))})"
                block.lines.append(f"EACH({LANE}, {self.own_lanes}) {reduction.name}_partials[{place}] = {own};")
            else:
                for n, slot in enumerate(result.outputs):
                    self._write_once(block, result, slot, f"{own}.result({n})")
        block.names |= self.scope.names
        for result in self.table.results:
            if result.kind == "row" and result.stage == stage + 1:
                self._write_once(block, result, result.outputs[0], block.value(result.value))
        if block.lines:
            self.scope.lines += indented("if (row == 0)", self.main.each_column(block.lines))

    def body(self) -> list[str]:
        """Return the kernel's statements."""
        table, main, lines = self.table, self.main, self.scope.lines
        for tile, transfer, _ in self.transposes.values():
            dtype = transfer.source.dtype if isinstance(transfer.source, Expr) else transfer.source.value.dtype
            lines.append(f"__shared__ {c_type(dtype)} {tile}[skewed(THREADS * {main.points} * LANES)];")
        if self.reductions:
            lines.append(
                f"const int row = {main.thread_among(table.rows)}, column = {main.thread_among(table.columns)};"
            )
        if self.is_split:
            width, outermost = math.prod(table.dimensions[d].extent for d in table.columns), table.dimensions[-1]
            at_launch = f"job.extent * {sizes.extent(width // outermost.extent)}"
            lines.append(f"const int width = {sizes.extent(width) if outermost.is_row else at_launch};")
        for each in self._all_coordinates():
            lines += each.corner("tile", table.columns)
            if self.holds_whole_rows:
                lines += each.corner("0", table.rows)
        self._finish(-1)
        for stage in sorted({result.stage for result in table.results if result.kind != "row"}):
            self._pass(stage)
            self._finish(stage)
        return lines

    def pointers(self) -> list[str]:
        """Return the declarations that name the job's pointers."""

        def stored(spec: Spec) -> str:
            return "u8" if spec.bits else c_type(spec.dtype)

        named = [(f"const {stored(spec)}", f"in{n}") for n, spec in enumerate(self.problem.inputs)]
        named += [(stored(spec), f"out{n}") for n, spec in enumerate(self.problem.outputs)]
        named += [(each.type, f"{each.name}_partials") for each in self.reductions if self.is_split]
        qualifier = "__restrict__" if self.table.nest.staged else "const"  # Others may write over their inputs.
        return [f"{ctype}* {qualifier} {name} = ({ctype}*)job.pointers[{n}];" for n, (ctype, name) in enumerate(named)]
