"""The source of product.cu for one Contraction, with the statements of its epilogue."""

import functools
import math
from typing import NamedTuple

from minidl.codegen.contraction_nests import epilogue_results
from minidl.codegen.dependence import dependence
from minidl.codegen.index import ZERO, Index, unravel
from minidl.codegen.matrices import Gemm
from minidl.codegen.nest import Result, reductions_among
from minidl.devices.cuda.hopper import frames
from minidl.devices.cuda.hopper.frames import LANES, SIDE
from minidl.devices.gpu.nests import sizes
from minidl.devices.gpu.nests.emit import LANE, Block
from minidl.devices.gpu.nests.kernel import Merge, merge_kernel
from minidl.devices.gpu.nests.writer import Accumulator, store_statement, stored_value
from minidl.devices.gpu.sources import c_type
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import FLOAT32
from minidl.ir.expr import Expr, rounds
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div

# product.cu explains these.
DOWN, ACROSS, CLUSTER, THREADS, SHARED_BYTES = 2, 4, 2, 384, 209 * 2**10
WORDS_IN_FLIGHT, FEWEST_POINTS, MOST_POINTS = 32, 2, 4  # of a thread that finishes

_PRODUCT = Expr("total", (), FLOAT32, 0)


class HopperKernel(NamedTuple):
    """Its pointers are the inputs, the outputs, and the partial results of each reduction."""

    source: str
    merge: Merge | None


def _results(problem: Problem, gemm: Gemm) -> list[Result]:
    """Return the epilogue at the row `x1`, and the lanes of the piece `x0` of the columns."""
    (spec,) = problem.core.outputs
    *outer, inner = (axis for axis in spec.order if spec.shape[axis] > 1)
    column = Index.counting("x0", gemm.columns // LANES) * LANES + Index.counting(LANE, LANES)
    at = unravel(Index.counting("x1", gemm.rows), spec.shape, outer) | {inner: column}
    return epilogue_results(problem, tuple(at.get(axis, ZERO) for axis in range(len(spec.shape))), _PRODUCT)


class _Epilogue:
    """Writes the sections of product.cu that depend on the epilogue."""

    def __init__(self, problem: Problem, gemm: Gemm) -> None:
        self.problem, self.results = problem, _results(problem, gemm)
        self.reductions = [Accumulator(f"total{n}", terms) for n, terms in enumerate(reductions_among(self.results))]
        roots = [result.value for result in self.results]
        counters = dependence(roots, LANE, lambda product: frozenset({"x0", "x1", LANE}))
        self.before = Block(counters, LANES, ZERO)
        for node in (node for node in counters if "x1" not in counters[node]):
            self.before.value(node)
        self.body = self.before.inner()
        for node in counters:
            if node is _PRODUCT or (
                rounds(node) and node.args == (_PRODUCT,) and node.value == problem.inputs[0].dtype
            ):
                self.body.names[node] = f"product[u][{LANE}]"
        self.loads = [node for node in counters if node.op == "load" and "x1" in counters[node]]
        self.words = sum(ceil_div(math.prod(self.body.packs_of(x)) * x.value.dtype.itemsize, 4) for x in self.loads)

    def loading(self) -> dict[str, list[str]]:
        block, packs = self.before.inner(), list[str]()
        for load in self.loads:
            pack = block.fresh("p")
            packs.append(f"{block.pack_declaration(load, f'{pack}[POINTS]')};")
            self.body.names[load] = block.fetch(load, f"operands.{pack}[u]")
        return {"packs": packs, "loads": block.lines}

    def computing(self) -> dict[str, list[str]]:
        before, body, after = self.before.lines, self.body, list[str]()
        for result in (result for result in self.results if result.kind == "store"):
            spec, offset = self.problem.outputs[result.outputs[0]], result.offset_in(self.problem.outputs)
            values = body.array(stored_value(result, spec))
            body.lines.append(store_statement(result.outputs[0], spec, offset, LANES, values))
        for reduction in self.reductions:
            name, kind, (term,) = reduction.name, reduction.type, reduction.terms
            before.append(f"{kind} {name}[LANES]; EACH(i, LANES) {name}[i] = {kind}::empty();")
            value, seen = body.value(term.value), ", step * POINTS + u + 1" * (term.kind == "moments")
            body.lines.append(f"EACH({LANE}, LANES) {name}[{LANE}].add({value}{seen});")
            partials = f"{name}_partials + top / SIDE * job.columns + column"
            after.append(f"leave_partials({name}, {partials}, own_row == 0 && top < end);")
        return {"before": before, "epilogue": body.lines, "after": after}

    def pointers(self) -> list[str]:
        named = [(f"const {c_type(spec.dtype)}", f"in{n}") for n, spec in enumerate(self.problem.inputs)]
        named += [(c_type(spec.dtype), f"out{n}") for n, spec in enumerate(self.problem.outputs)]
        named += [(each.type, f"{each.name}_partials") for each in self.reductions]
        return [f"{ctype}* __restrict__ {name} = ({ctype}*)job.pointers[{n}];" for n, (ctype, name) in enumerate(named)]


@functools.lru_cache(maxsize=512)
def hopper_kernel(problem: Problem, gemm: Gemm, target: Target) -> HopperKernel:
    """Return the kernel of a Contraction whose core is `gemm`. Its source does not depend on the number of rows."""
    epilogue, dtype = _Epilogue(problem, gemm), problem.inputs[0].dtype
    pointers = epilogue.pointers()
    constants = {
        "SHARED_BYTES": SHARED_BYTES,
        "A_TRANSPOSED": gemm.a.across != 1,
        "B_TRANSPOSED": gemm.b.down != 1,
        "POINTS": MOST_POINTS if MOST_POINTS * epilogue.words <= WORDS_IN_FLIGHT else FEWEST_POINTS,
        "POINTERS": len(pointers),
        "SPLIT": bool(epilogue.reductions),
    }
    sections = {"instruction": frames.instruction(dtype, ACROSS * SIDE), "pointers": pointers}
    sections |= {name: sizes.fixed(lines) for name, lines in (epilogue.loading() | epilogue.computing()).items()}
    sums, splits = epilogue.reductions, ceil_div(gemm.rows, SIDE)
    merge = merge_kernel(problem, sums, splits, target, fixed_sizes=True) if sums else None
    return HopperKernel(frames.source("product.cu", dtype, constants, sections), merge)
