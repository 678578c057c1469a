"""Matrix products through cuBLASLt, with a bias, a residual and ReLU.

A plain 1×1 convolution of channels-last images is such a product too. In exact float32 and float64, cuDNN takes about
twice as long over it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.codegen.matrices import Steps, WideMatmul, gemm_of, is_gemm
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.cuda.cublaslt import ALIGNMENT, Algorithm, Described, Library, Operand, Product
from minidl.devices.gpu.blas import call_offsets, leading_dimension, listing, listing_source, split_stack, table_bytes
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.nests.solver import SMALL_PRODUCT
from minidl.devices.gpu.solver import size_refusal
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.ops.products import Matmul
from minidl.tuning.solver import Candidate, Context, Solver, matching

WORKSPACES = (2**25, 2**20, 2**14, 0)  # The first is what NVIDIA advises for Hopper. Workspace lets it split long sums.
ALTERNATIVES = 12  # Of the heuristic's answers, for a search, and in case the first ones lose NaN.
REMEMBERED_ANSWERS = 4096
LISTED = "cuBLAS gemm on lists of matrices"


def _product(problem: Problem, context: Context) -> Product:
    """Return the transposed product, with `b` as its first operand, since cuBLAS reads by columns."""
    gemm, form, dtype = gemm_of(problem), standard_epilogue(problem), problem.inputs[0].dtype
    assert form is not None
    within_call, _ = split_stack(gemm)

    def operand(position: int, steps: Steps, rows: int, columns: int) -> Operand:
        alignment = math.gcd(ALIGNMENT, *(axis.strides[position] * dtype.itemsize for axis in gemm.stack))
        leading = leading_dimension(steps, rows, columns)
        return Operand(steps.across != 1, leading, within_call.strides[position], alignment)

    rows, inner, columns = gemm.rows, gemm.inner, gemm.columns
    operands = operand(1, gemm.b, inner, columns), operand(0, gemm.a, rows, inner), operand(2, gemm.y, rows, columns)
    tf32, bias = context.rounds_to_tf32(dtype), problem.inputs[2].dtype if form.bias else None
    product = Product(dtype, tf32, (columns, inner, rows), operands, within_call.size)
    return product._replace(bias=bias, addend=form.residual, relu=form.relu, wide=isinstance(problem.op, WideMatmul))


class _Offer(NamedTuple):
    candidate: Candidate
    product: Product
    algorithm: Algorithm


class Cublas(Solver):
    """Runs products through cuBLASLt.

    A configuration is a bound on the workspace, for the first algorithm within it, or an algorithm's settings.
    """

    engine = "cuda"
    ops = (Matmul, WideMatmul, Contraction, Convolve)
    sliceable = False

    def __init__(self, kernels: KernelCache) -> None:
        self._kernels = kernels
        self._algorithms = functools.lru_cache(REMEMBERED_ANSWERS)(self._ask_heuristic)

    @functools.cached_property
    def _library(self) -> Library:
        return Library(self._kernels.runtime)

    def _ask_heuristic(self, product: Product, most_workspace: int, count: int) -> list[Algorithm]:
        return Described(self._library, product).algorithms(most_workspace, count)

    def suits(self, problem: Problem, context: Context) -> bool:
        op, dtype = problem.op, problem.inputs[0].dtype
        if isinstance(op, WideMatmul):
            return True
        if isinstance(op, Convolve):
            is_large = problem.operations > 2 * SMALL_PRODUCT
            return context.is_exact(dtype) and is_gemm(problem) and is_large
        form = standard_epilogue(problem)
        if form is None or not isinstance(problem.core.op, Matmul):
            return False
        return not (form.bias and (gemm_of(problem).swapped or problem.inputs[2].dtype != dtype))

    def may_lose_nan(self, problem: Problem) -> bool:
        form = standard_epilogue(problem)
        return form is not None and form.relu

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _offers(self, problem: Problem, context: Context) -> Iterator[_Offer]:
        """Yield the library's algorithms. A stack of several axes is best one call on lists of addresses."""
        gemm, product = gemm_of(problem), _product(problem, context)
        if len(gemm.stack) > 1 and not isinstance(problem.op, Contraction):
            listed = product._replace(matrices=gemm.matrices, listed=True)
            for algorithm in self._algorithms(listed, WORKSPACES[0], 1):
                yield _Offer(Candidate(LISTED, table_bytes(gemm) + algorithm.workspace_bytes), listed, algorithm)
        for bound in WORKSPACES:
            for algorithm in self._algorithms(product, bound, 1):
                yield _Offer(Candidate("cuBLAS gemm", algorithm.workspace_bytes, bound), product, algorithm)
        for algorithm in self._algorithms(product, WORKSPACES[0], ALTERNATIVES):
            settings = self._library.settings_of(algorithm)
            name = f"cuBLAS gemm {'.'.join(map(str, settings))}"
            yield _Offer(Candidate(name, algorithm.workspace_bytes, settings), product, algorithm)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        seen = set()
        for candidate, product, algorithm in self._offers(problem, context):
            if (identity := (product.listed, self._library.settings_of(algorithm))) not in seen:
                seen.add(identity)
                yield candidate

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        return matching((offer.candidate for offer in self._offers(problem, context)), algorithm, configuration)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [listing_source(gemm_of(problem))] if candidate.algorithm == LISTED else []

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        _, product, algorithm = next(offer for offer in self._offers(problem, context) if offer.candidate == candidate)
        described, bias = Described(self._library, product), 0 if product.bias is None else inputs[2].address
        gemm, itemsize = gemm_of(problem), product.dtype.itemsize
        first, second, result = inputs[gemm.swapped], inputs[not gemm.swapped], outputs[0]
        if product.listed:
            fill, (a, b, y) = listing(self._kernels, gemm, itemsize, (first, second, result), workspace)
            return in_order([fill, described.launch(algorithm, b, a, y, y, workspace.address + table_bytes(gemm))])
        addend, launches = inputs[-1] if product.addend else result, []
        for a, b, y in call_offsets(gemm, itemsize):
            addresses = second.address + b, first.address + a, addend.address + y, result.address + y
            launches.append(described.launch(algorithm, *addresses, workspace.address, bias))
        return in_order(launches)
