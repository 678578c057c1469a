"""The `cudnn` engine: convolutions and matrix products as cuDNN's execution plans."""

import atexit
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cudnn
import msgspec

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.cuda.cudnn_engines import is_coarse, is_naive
from minidl.devices.cuda.cudnn_errors import decline_reason
from minidl.devices.cuda.cudnn_execution import execution, forgo_heuristics
from minidl.devices.cuda.libraries import blamed, broken
from minidl.devices.gpu.convolution.non_finite import repair, repair_source
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.solver import size_refusal
from minidl.ir.dtypes import FLOAT32, FLOAT64, HALVES, DType
from minidl.ir.layout import channels_last, dense_strides
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward, Convolve, Geometry
from minidl.ops.products import Matmul
from minidl.support.files import cached_kernel
from minidl.tuning.planar import channel_pitch, planar
from minidl.tuning.records import describe as describe_problem
from minidl.tuning.solver import LARGE_OPERATIONS, Candidate, Context, Solver, plain

LIVE_PROBLEMS = 512  # Further problems keep their plans only while a compiled function uses them.
LEADING_PLANS = 4  # Among this many of cuDNN's first plans, that of a newer engine is moved to the front.
# Any working cuDNN has a plan for this, on any GPU and under any settings.
_EASY_PROBLEM = Problem(ConvForward(Geometry()), (Spec((1, 8, 8, 8), FLOAT32), Spec((8, 8, 3, 3), FLOAT32))).as_taken()
_WORKSPACE_KNOB = int(cudnn.knob_type.WORKSPACE)

Name = tuple[int, tuple[tuple[int, int], ...]]  # A plan's engine and knobs, which mean the same in any process.


def data_type(dtype: DType) -> Any:
    return getattr(
        cudnn.data_type, {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}.get(dtype.name, "BFLOAT16")
    )


def _as_stacks(problem: Problem) -> list[tuple[list[int], list[int]]]:
    """Return the sizes and strides of a product's `a`, `b` and result. cuDNN's matrices always come in stacks."""
    gemm = Gemm.of(problem)
    shapes = (gemm.rows, gemm.inner), (gemm.inner, gemm.columns), (gemm.rows, gemm.columns)
    strides = gemm.stack[0].strides if gemm.stack else [spec.span for spec in (*problem.inputs, *problem.outputs)]
    layouts = zip(shapes, strides, (gemm.a, gemm.b, gemm.y), strict=True)
    return [([gemm.matrices, *shape], [stride, *steps]) for shape, stride, steps in layouts]


def _as_images(spec: Spec, pitch: int | None = None) -> tuple[list[int], list[int]]:
    """Return sizes and strides. cuDNN tells the layout from them, so axes of size 1 must look channels-last too."""
    batch, channels, *size = spec.shape
    return list(spec.shape), list(dense_strides((batch, pitch or channels, *size), channels_last(len(spec.shape))))


def _convolution_options(op: Convolve, inputs: Sequence[Spec]) -> dict[str, list[int]]:
    """Return cuDNN's options. Few engines take unequal padding, so it is made equal where that changes nothing."""
    (x, w, y), geometry = op.shapes(*inputs), op.geometry
    equal = geometry._replace(padding=tuple((before, before) for before in geometry.before))
    sizes = zip(equal.output_size(x[2:], w[2:]), y[2:], geometry.padding, strict=True)
    return {
        "pre_padding": list(geometry.before),
        "post_padding": [before if size == wanted else after for size, wanted, (before, after) in sizes],
        "stride": list(geometry.stride),
        "dilation": list(geometry.dilation),
    }


def _describe(graph: Any, problem: Problem) -> list[Any]:
    """Add the problem to an empty graph, and return the tensors of its inputs and its output."""
    form = standard_epilogue(problem)
    assert form is not None
    pitch = channel_pitch(problem.outputs[0]) if problem.op.output_strides else None
    if problem.op.direction:  # cuDNN has no 1-D convolutions, and its best kernels are for two axes.
        problem = form.attached_to(planar(problem.core), problem.inputs[2].dtype if form.bias else None)
    (op, operands), (result,) = problem.core, problem.outputs
    layouts = [*map(_as_images, problem.inputs), _as_images(result, pitch)] if op.direction else _as_stacks(problem)
    tensors = [
        graph.tensor(*layout, data_type(spec.dtype)) for layout, spec in zip(layouts, problem.inputs, strict=False)
    ]
    if isinstance(op, Convolve):
        nodes = {"forward": graph.conv_fprop, "backward_data": graph.conv_dgrad, "backward_filter": graph.conv_wgrad}
        output = nodes[str(op.direction)](*tensors[:2], **_convolution_options(op, operands))
        # cuDNN's ready-made kernels add the residual before the bias.
        output = graph.add(output, tensors[-1]) if form.residual else output
        output = graph.bias(output, tensors[2]) if form.bias else output
        output = graph.relu(output) if form.relu else output
    else:
        output = graph.matmul(*tensors)
        tensors = tensors[::-1] if Gemm.of(problem).swapped else tensors
    output.set_output(True).set_dim(layouts[-1][0]).set_stride(layouts[-1][1]).set_data_type(data_type(result.dtype))
    return [*tensors, output]


def _gains_from_transforms(problem: Problem, context: Context) -> bool:
    """Whether Winograd and FFT plans are worth repairing. Beside tensor cores they gain nothing, and are left out.

    A fused ReLU would turn a spoilt output into a finite one, which could not be found again.
    """
    op, dtype = problem.op, problem.inputs[0].dtype
    exact = dtype == FLOAT64 or (dtype == FLOAT32 and context.precision != "tf32")
    if not exact or not isinstance(op, Convolve):
        return False
    return max(op.shapes(*problem.inputs)[1][2:]) > 1


def _unwanted(dtype: DType, context: Context, transforms: bool) -> list[Any]:
    note = cudnn.numerical_note
    notes = [note.REDUCED_PRECISION_REDUCTION] + ([] if transforms else [note.WINOGRAD, note.FFT])
    if dtype == FLOAT32 and context.precision != "tf32":  # Tensor cores would round float32 to 10 bits.
        notes += [note.TENSOR_CORE, note.DOWN_CONVERT_INPUTS]
    return [*notes, note.NONDETERMINISTIC] if context.deterministic else notes


def _sums_in_16_bits(problem: Problem, knobs: dict[int, int]) -> bool:
    """Whether a plan adds up the parts of a filter's gradient in its 16-bit output, which no numerical note tells.

    Where the terms have one sign, as below a detector's head, that sum can be 5% off.
    """
    in_the_output = knobs.get(_WORKSPACE_KNOB) == 1
    return in_the_output and isinstance(problem.op, ConvBackwardFilter) and problem.outputs[0].dtype in HALVES


def _ranking_key(problem: Problem, context: Context) -> bytes:
    """Return all that the answer of cuDNN's heuristics depends on. They know nothing of precision or determinism."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("CUDNN_", "NVIDIA_TF32")))
    described = describe_problem(problem), problem.outputs
    return repr(("cuDNN's ranking", described, context.hardware, context.libraries, variables)).encode()


class Plans:
    """cuDNN's plans for one problem, in its own order of merit. Each is built when it is first asked for."""

    def __init__(self, handle: Any, problem: Problem, context: Context, transforms: bool) -> None:
        self.handle, dtype = handle, problem.inputs[0].dtype
        wide = data_type(FLOAT64 if dtype == FLOAT64 else FLOAT32)
        self.graph = cudnn.pygraph(
            handle=handle, io_data_type=data_type(dtype), intermediate_data_type=wide, compute_data_type=wide
        )
        self.tensors = self.describe(problem, context)
        self.names: list[Name] = []
        self._positions: dict[Name, int | None] = {}  # In the graph's list of plans.
        self._workspaces: dict[Name, int | None] = {}
        self.declined: str | None = None  # This is cuDNN's first reason for having no plan, or for not building one.
        _live.add(self)
        try:
            self.graph.validate()
            self.graph.build_operation_graph()
            ranked = self.ranking(problem, context)
        except Exception as error:
            self._note_decline(error)
            return
        self.graph.deselect_numeric_notes(_unwanted(dtype, context, transforms))
        self.names = [name for name in ranked if not _sums_in_16_bits(problem, dict(name[1]))]
        if dtype in HALVES and isinstance(problem.op, Convolve):
            # Now and then cuDNN puts an engine for older GPUs first, and loses up to tenfold. Hopper's have this knob.
            newer = [name for name in self.names[:LEADING_PLANS] if _WORKSPACE_KNOB in dict(name[1])]
            self.names = list(dict.fromkeys([*newer, *self.names]))

    def describe(self, problem: Problem, context: Context) -> list[Any]:
        """Add the problem to the empty graph, and return the tensors that a launch gives addresses to."""
        return _describe(self.graph, problem)

    def ranking(self, problem: Problem, context: Context) -> list[Name]:
        """Return what the heuristics answer. That takes longer than to build a plan, so it is kept with the kernels."""
        key = _ranking_key(problem, context)
        stored = cached_kernel("cuda", key, lambda: msgspec.json.encode(self.ask_heuristics()))
        forgo_heuristics(self)
        return msgspec.json.decode(stored, type=list[Name])

    def ask_heuristics(self) -> list[Name]:
        """Have cuDNN list its plans in the graph, and return their names. This can be done once."""
        self.graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        for position in range(self.graph.get_execution_plan_count()):
            engine, knobs = self.graph.get_engine_and_knobs_at_index(position)
            self._positions.setdefault((engine, tuple(sorted((int(k), v) for k, v in knobs.items()))), position)
        return list(self._positions)

    def _note_decline(self, error: Exception) -> None:
        reason = decline_reason(error, cudnn.cudnnGraphNotSupportedError)
        self.declined = self.declined or reason

    def position(self, name: Name) -> int | None:
        """Return a plan's place in the graph's list, to which one from a stored ranking is added first."""
        if name not in self._positions:
            try:
                self.graph.create_execution_plan(name[0], {cudnn.knob_type(knob): value for knob, value in name[1]})
                self._positions[name] = self.graph.get_execution_plan_count() - 1
            except Exception as error:
                self._note_decline(error)
                self._positions[name] = None
        return self._positions[name]

    def needs_compiling(self, name: Name) -> bool:
        position = self.position(name)
        notes = () if position is None else self.graph.get_behavior_notes_for_plan_at_index(position)
        return cudnn.behavior_note.RUNTIME_COMPILATION in notes

    def workspace_bytes(self, name: Name) -> int | None:
        """Build a plan, and return its workspace, or None if it is ruled out or does not build, which is common."""
        if name not in self._workspaces and (position := self.position(name)) is not None:
            try:
                self.graph.build_plan_at_index(position)
                self._workspaces[name] = self.graph.get_workspace_size_plan_at_index(position)
            except Exception as error:
                self._note_decline(error)
                self._workspaces[name] = None
        return self._workspaces.get(name)

    def candidate(self, name: Any) -> Candidate | None:
        size = self.workspace_bytes(name)
        return None if size is None else Candidate(self.graph.get_plan_name_at_index(self.position(name)), size, name)

    def launch(self, name: Any, addresses: Sequence[int], workspace: int) -> Launch:
        """Return a launch of a plan, with the address of each of the tensors."""
        position, uids = self.position(name), tuple(tensor.get_uid() for tensor in self.tensors)
        assert position is not None
        self.workspace_bytes(name)
        execute = execution(self, position)

        def start(argument: bytes) -> None:
            *pointers, scratch = from_words(argument)
            execute(dict(zip(uids, pointers, strict=True)), scratch)

        return Relocatable(start, as_words([*addresses, workspace]))


_live: weakref.WeakSet[Plans] = weakref.WeakSet()


@atexit.register
def _release_graphs() -> None:
    """Free the frontend's graphs, as its bindings print a page about any that outlive the interpreter."""
    for plans in list(_live):
        del plans.graph, plans.tensors


def _is_large(problem: Problem) -> bool:
    """Whether cuDNN's naive engine is left to `Naive`."""
    return isinstance(problem.op, Convolve) and problem.operations >= LARGE_OPERATIONS


class Planner:
    """cuDNN's handle on one GPU, and the plans of the problems that it has met lately."""

    def __init__(self, kernels: KernelCache) -> None:
        self.kernels = kernels
        self.gpu = gpu = kernels.runtime
        gpu.activate()
        with blamed("cuDNN"):
            self.handle = cudnn.create_handle()
            cudnn.set_stream(self.handle, int(gpu.stream))
        self._plans = functools.lru_cache(LIVE_PROBLEMS)(functools.partial(Plans, self.handle))

    def plans(self, problem: Problem, context: Context) -> Plans:
        self.gpu.activate()
        return self._plans(problem, context, _gains_from_transforms(problem, context))

    def is_transform(self, problem: Problem, context: Context, candidate: Candidate) -> bool:
        """Whether a plan is Winograd's or an FFT. The frontend tells only by refusing it where those are ruled out."""
        if not _gains_from_transforms(problem, context):
            return False
        self.gpu.activate()
        direct = self._plans(problem, context, False)
        return candidate.configuration not in direct.names or direct.candidate(candidate.configuration) is None

    def require_working(self, context: Context) -> None:
        """Raise unless cuDNN can plan an easy problem. The frontend reports some of its own failures as declines."""
        plans = self.plans(_EASY_PROBLEM, context._replace(precision="fp32", deterministic=False))
        if not any(map(plans.candidate, plans.names)):
            raise broken("cuDNN", RuntimeError(plans.declined or "it has no plan for a small convolution"))


class Cudnn(Solver):
    engine = "cudnn"
    ops = (ConvForward, ConvBackwardData, ConvBackwardFilter, Contraction, Matmul)
    writes_strided = True

    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def suits(self, problem: Problem, context: Context) -> bool:
        """Of epilogues, cuDNN has ready-made kernels only for a forward convolution's with a bias.

        Convolutions with groups or odd channels gain more from their own solvers than from an epilogue.
        """
        op, (_, weight) = problem.core
        if isinstance(problem.op, Contraction):
            form = standard_epilogue(problem)
            if not (isinstance(op, ConvForward) and form and form.bias):
                return False
            return op.geometry.groups == 1 and all(channels % 8 == 0 for channels in weight.shape[:2])
        return not isinstance(op, Matmul) or len(Gemm.of(problem).stack) <= 1

    def may_lose_nan(self, problem: Problem) -> bool:
        form = standard_epilogue(problem)
        return form is not None and form.relu

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if isinstance(problem.op, Matmul) and problem.inputs[0].dtype == FLOAT32 and context.precision != "tf32":
            return "its matrix product rounds float32 to TF32, though no plan carries that note"
        if problem.op.output_strides:
            is_images = problem.op.direction in ("forward", "backward_data") and channel_pitch(problem.outputs[0])
            if not is_images or _gains_from_transforms(problem, context):
                return "it writes no such slice"
        return size_refusal(problem)

    def _offers(self, problem: Problem, engine: int) -> bool:
        return not is_coarse(engine, problem) and not (is_naive(engine) and _is_large(problem))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        if isinstance(problem.op, Contraction) and self._prefers_transform(problem.core, context):
            return
        plans = self._planner.plans(problem, context)
        # A plan that cuDNN must compile takes most of a second in every process. Those are offered only where there is
        # no other, and not at all where the unfused convolution can serve.
        for compiled in (False,) if isinstance(problem.op, Contraction) else (False, True):
            offered = (name for name in plans.names if self._offers(problem, name[0]))
            wanted = (name for name in offered if plans.needs_compiling(name) == compiled)
            built = filter(None, map(plans.candidate, wanted))
            if first := next(built, None):
                yield first
                yield from built
                return
        self._planner.require_working(context)

    def _prefers_transform(self, problem: Problem, context: Context) -> bool:
        """Whether the first plan is Winograd's or an FFT, which gains more than fusing would."""
        first = next(self.candidates(problem, context), None) if _gains_from_transforms(problem, context) else None
        return first is not None and self._planner.is_transform(problem, context, first)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [repair_source(problem)] if self._planner.is_transform(problem, context, candidate) else []

    def why_no_candidate(self, problem: Problem, context: Context) -> str:
        plans = self._planner.plans(problem, context)
        if plans.names:
            return "none of its fast plans builds under these settings"
        return f"it declines this problem: {plans.declined}"

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        plans = self._planner.plans(problem, context)
        return next((plans.candidate(name) for name in plans.names if plain(name) == configuration), None)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        addresses = [buffer.address for buffer in (*inputs, *outputs)]
        launch = self._planner.plans(problem, context).launch(candidate.configuration, addresses, workspace.address)
        if self._planner.is_transform(problem, context, candidate):
            return in_order([launch, repair(self._planner.kernels, problem, inputs, outputs[0])])
        return launch


class Naive(Cudnn):
    """The one engine that never needs workspace. On a large problem it takes a thousand times as long as the others."""

    last_resort, sliceable = True, False

    def suits(self, problem: Problem, context: Context) -> bool:
        return _is_large(problem)

    def _offers(self, problem: Problem, engine: int) -> bool:
        return is_naive(engine)
