"""From a nest to the source of its kernel, by filling in kernels/nest.cu."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.index import Index, ravel, simplified
from minidl.codegen.nest import Nest, Result
from minidl.devices.gpu.emit import LANE, Block, Dependence, c_index, c_type, first_lane
from minidl.devices.gpu.schedule import Schedule, Table, schedule, tabulate
from minidl.devices.gpu.sources import kernel_files
from minidl.ir import expr
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec

MERGE_THREADS, MERGE_COLUMNS = 256, 4
RESIDENT_BLOCKS = 2  # at least, on a multiprocessor, which leaves each thread 128 registers


class Kernel(NamedTuple):
    """A kernel for one problem. Its pointers are the inputs, the outputs, and one partial result for each reduction."""

    sections: dict[str, list[str]]
    constants: dict[str, int]
    table: Table
    schedule: Schedule
    partial_bytes: tuple[int, ...]

    def source(self, jobs: int = 1) -> str:
        constants = [f"constexpr int {name} = {value:d};" for name, value in (self.constants | {"JOBS": jobs}).items()]
        sections = self.sections | {"constants": constants}

        def filled(match: re.Match[str]) -> str:
            return "".join(f"{match[1]}{line}\n" for line in sections[match[2]])

        return re.sub(r"^( *)\$(\w+)\n", filled, kernel_files()["nest.cu"], flags=re.MULTILINE)


def _accumulator(result: Result) -> str:
    return f"{result.kind.capitalize()}<{c_type(result.value.dtype)}>"


def _pointers(problem: Problem, reductions: Sequence[Result]) -> list[str]:
    def stored(spec: Spec) -> str:
        return "u8" if spec.bits else c_type(spec.dtype)

    named = [(f"const {stored(spec)}", f"in{n}") for n, spec in enumerate(problem.inputs)]
    named += [(stored(spec), f"out{n}") for n, spec in enumerate(problem.outputs)]
    named += [(_accumulator(result), f"partials{n}") for n, result in enumerate(reductions)]
    return [f"{ctype}* const {name} = ({ctype}*)job.pointers[{n}];" for n, (ctype, name) in enumerate(named)]


def _store(body: Block, result: Result, spec: Spec, offset: Index) -> None:
    value, out, base = result.value, f"out{result.outputs[0]}", first_lane(offset, body.lanes)
    if expr.rounds(value) and value.value == spec.dtype:  # storing rounds anyway
        value = value.args[0]
    array = body.array(value)
    if spec.bits:
        assert base is not None and body.lanes == 8
        body.lines.append(f"store_bits({out} + ({c_index(simplified(base // 8))}), {array});")
    elif base is not None:
        body.lines.append(f"store({out} + ({c_index(base)}), {array});")
    else:
        body.lines.append(f"EACH({LANE}, LANES) store_one({out} + ({c_index(offset)}), {array}[{LANE}]);")


def generate(problem: Problem, nest: Nest, multiprocessors: int, may_split: bool = True) -> Kernel:
    """`may_split` lets several blocks share a reduction, which takes workspace."""
    outputs, table = problem.outputs, tabulate(nest, problem)
    results = nest.body(table.point())
    reductions = list({result.outputs: result for result in results if result.kind != "store"}.values())
    dependence = Dependence(result.value for result in results)

    invariants = Block(dependence, table.lanes)
    for node in dependence.nodes:
        if dependence.of[node] <= {"k", LANE}:
            invariants.value(node)

    loads, body, packs, loaded_bytes = invariants.inner(), invariants.inner(), [], 0
    for node in dependence.nodes:
        if node.op == "load" and node not in invariants.names and dependence.of[node] <= {"k", "r", LANE}:
            loaded_bytes += node.value.dtype.itemsize * (table.lanes if loads.varies(node) else 1)
            if found := loads.pack_of(node):
                pack = loads.fresh("p")
                packs.append(f"Pack<{c_type(node.value.dtype)}, {found[0]}> {pack}[AHEAD];")
                body.names[node] = loads.fetch(node, f"{pack}[u]")

    for result in results:  # every value comes before any store, as an output may be in an input's buffer
        body.value(result.value)
    for result in results:
        if result.kind == "store":
            spec = outputs[result.outputs[0]]
            _store(body, result, spec, simplified(ravel(result.at, spec.strides)))
    accumulators, finish, merges = [], [], []
    for n, result in enumerate(reductions):
        kind, outs = _accumulator(result), ", ".join(f"out{slot}" for slot in result.outputs)
        accumulators.append(f"{kind} total{n}[LANES]; EACH({LANE}, LANES) total{n}[{LANE}] = {kind}::empty();")
        for term in (each.value for each in results if each.outputs == result.outputs):
            body.lines.append(f"EACH({LANE}, LANES) total{n}[{LANE}].add({body.value(term)}, seen);")
        finish.append(f"finish(total{n}, job, tile, split, column, row, partials{n}, {outs});")
        merges.append(f"if (blockIdx.y == {n}) merge_splits(partials{n}, job.splits, width, {outs});")

    plan = schedule(table, loaded_bytes, multiprocessors, may_split)
    split, pointers = bool(reductions) and plan.splits > 1, _pointers(problem, reductions)
    constants = {
        "LANES": table.lanes,
        "LANES_ALONG_COLUMNS": table.lanes_along_columns,
        "BLOCK_COLUMNS": plan.block_columns,
        "BLOCK_ROWS": plan.block_rows,
        "AHEAD": plan.ahead,
        "RESIDENT_BLOCKS": RESIDENT_BLOCKS,
        "BACKWARDS": bool(reductions),
        "SPLIT": split,
        "MERGE_THREADS": MERGE_THREADS,
        "MERGE_COLUMNS": MERGE_COLUMNS,
        "POINTERS": len(pointers),
        "QUICK": any(spec.dtype in HALVES for spec in (*problem.inputs, *outputs)),
    }
    sections = {
        "pointers": pointers,
        "accumulators": accumulators,
        "invariants": invariants.lines,
        "packs": packs,
        "loads": loads.lines,
        "body": body.lines,
        "finish": finish,
        "merges": merges if split else [],
    }
    each = [(3 if r.kind == "moments" else 1) * r.value.dtype.itemsize * outputs[r.outputs[0]].size for r in reductions]
    return Kernel(sections, constants, table, plan, tuple(-(-size * plan.splits // 16) * 16 * split for size in each))
