"""Sizes, strides, paddings and dilations near the ends of 32 bits: the right result or a refusal, and never a crash."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl import ops
from minidl.codegen.fused import Fused, Member
from minidl.codegen.limits import counts_in_32_bits
from minidl.core.elementwise import Elementwise
from minidl.core.reductions import Reduce
from minidl.devices.cpu.isa import runnable
from minidl.devices.gpu.convolution.depthwise import Depthwise
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.arguments import LONGEST_STEP
from minidl.support.errors import DeviceMemoryError
from tests.devices.cpu.test_convolution import CONTEXT, assert_right, solver_for
from tests.devices.gpu.candidates import assert_candidates_match, problems
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close, normal
from tests.support.sampling import for_examples

ROOM = 2**22  # bytes: the devices here have no more for one tensor, so that no drawn case is slow
SMALL = st.integers(1, 3)


def near(*powers):
    return st.builds(lambda power, off: 2**power + off, st.sampled_from(powers), st.integers(-2, 1))


HUGE = near(31, 31, 29, 30, 32, 33, 40, 63, 64)
FAR = near(16, 20, 22, 23) | st.just(LONGEST_STEP)  # within the limits, but times an image's width beyond 32 bits
ANY = SMALL | FAR | HUGE


class Call(NamedTuple):
    function: Any
    shapes: list[tuple[int, ...]]
    arguments: dict[str, Any]

    @property
    def size(self):
        return len(repr(self.arguments))


@st.composite
def windows(draw, size):
    """A kernel, stride, padding and dilation for one axis, which mostly leave few outputs and meet the image."""
    kernel, far = draw(SMALL), draw(FAR | FAR | FAR | HUGE)
    stride, dilation = draw(st.sampled_from([(far, 1), (far // 2, 2), (far, far // 2), (1, far // 2), (2, far // 2)]))
    if stride > 2:
        return kernel, stride, (far - draw(st.integers(0, size)), draw(st.sampled_from([0, far]))), dilation
    before = dilation * draw(st.integers(0, kernel - 1))
    return kernel, stride, (before, dilation * (kernel - 1) - before), dilation


@st.composite
def geometries(draw):
    size = draw(st.sampled_from([(3, 4), (2, 600), (300, 2)]))
    usual = st.just((min(size), 1, (1, 1), 1))
    kernel, stride, padding, dilation = zip(draw(windows(size[0])), draw(usual | windows(size[1])), strict=True)
    channels, groups = draw(st.sampled_from([(1, 1), (3, 1), (17, 1), (4, 2), (8, 8), (8, 8)]))
    shapes = [(2, channels, *size), (8, channels // groups, *kernel)]
    return shapes, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


@st.composite
def transposed_convolutions(draw):
    far, (cells, taps) = draw(FAR | HUGE), draw(st.sampled_from([(3, 1), (1, 3), (2, 2)]))
    crop = far * (cells + taps - 2) // 2 - draw(st.integers(0, 2))
    arguments = {"stride": (far, 1), "dilation": (far, 1), "padding": (crop, 0)}
    return Call(ops.conv_transpose2d, [(2, 3, cells, 600), (3, 2, taps, 2)], arguments)


@st.composite
def poolings(draw):
    kernel = draw(st.tuples(ANY | near(10, 14), SMALL | ANY))
    padding = tuple(draw(st.sampled_from([size // 2, size // 2, 0])) for size in kernel)
    arguments = {"kernel_size": kernel, "stride": draw(st.tuples(FAR | ANY, ANY)), "padding": padding}
    function = draw(st.sampled_from([ops.max_pool2d, ops.average_pool2d]))
    return Call(function, [(1, 2, 3, 600)], arguments | {"ceil_mode": draw(st.booleans())})


def padded(x, widths, mode, step):
    return ops.pad(x, widths, *mode)[::step, ::step]


def sliced(x, first, second):
    return x[first, second]


def repeated(x, copies, step):
    return ops.broadcast_to(x, (copies, *x.shape)).reshape(-1)[::step]


def calls(function, shape, **arguments):
    return st.builds(Call, st.just(function), st.just([shape]), st.fixed_dictionaries(arguments))


SIGNED = st.builds(int.__mul__, ANY, st.sampled_from([1, -1]))
SLICES = st.builds(slice, st.none() | SIGNED, st.none() | SIGNED, SIGNED)
MODES = st.sampled_from([("constant", 0), ("constant", 2), ("reflect",), ("edge",), ("wrap",)])
KINDS = {
    "convolution": geometries().map(lambda drawn: Call(ops.conv2d, *drawn)),
    "transposed": transposed_convolutions(),
    "pooling": poolings(),
    "padding": calls(padded, (3, 4), widths=st.tuples(ANY, ANY), mode=MODES, step=SIGNED),
    "slicing": calls(sliced, (5, 9), first=SLICES, second=SLICES),
    "broadcasting": calls(repeated, (3, 5), copies=ANY, step=SIGNED),
    "resampling": st.one_of(
        calls(ops.upsample, (1, 1, 5), size=HUGE, mode=st.sampled_from(["nearest", "linear"])),
        calls(ops.upsample, (1, 1, 5), scale_factor=HUGE | st.sampled_from([1e308, 1e-308])),
        calls(ops.adaptive_average_pool, (1, 1, 5), output_size=HUGE),
        calls(ops.local_response_norm, (1, 5, 3), size=ANY),
    ),
}


@contextlib.contextmanager
def with_little_room(device):
    def allocate(nbytes, allocate=device.allocate):
        if nbytes > ROOM:
            raise DeviceMemoryError("there is no room")
        return allocate(nbytes)

    with mock.patch.object(device, "allocate", allocate):
        yield


def outcome(call, device, mode):
    """The result and its gradients, or None for a refusal."""

    def run(*inputs):
        with md.Tape() as tape:
            y = call.function(*map(tape.watch, inputs), **call.arguments)
            loss = (y * y).sum()
        return [y, *tape.gradients(loss, list(inputs)).values()]

    with contextlib.suppress(md.MinidlError):
        return [y.numpy() for y in mode(run)(*(md.tensor(normal(*shape), device) for shape in call.shapes))]


@pytest.mark.parametrize("kind", KINDS)
def test_any_argument_gives_the_references_result_or_a_refusal(kind, device, mode):
    def check(call):
        with with_little_room(reference := md.device("reference")):
            expected = outcome(call, reference, lambda function: function)
        with contextlib.nullcontext() if expected else with_little_room(device):
            got = outcome(call, device, mode)
        for a, b in zip(got, expected, strict=True) if expected else ():
            assert_close(a / (scale := max(abs(b).max(initial=0), 1e-30)), b / scale, 1e-4)

    for_examples(KINDS[kind], check, f"{kind} {mode.__name__}", device, on_gpu=4)


def test_a_stride_beyond_the_limit_is_refused_and_one_at_it_is_right(device, mode):
    x, w = md.tensor(normal(1, 3, 4, 600), device), md.tensor(normal(5, 3, 1, 1), device)
    with pytest.raises(md.MinidlError, match="at most 16,777,216 cells"):
        mode(ops.conv2d)(x, w, None, 2**29, 2**29)
    expected = np.zeros((1, 5, 3, 3))
    expected[0, :, 1, 1] = w.numpy()[:, :, 0, 0] @ x.numpy()[0, :, 0, 0]
    assert_close(mode(ops.conv2d)(x, w, None, LONGEST_STEP, LONGEST_STEP), expected)


@pytest.mark.parametrize("power", [29, 31, 32])
@pytest.mark.parametrize("way", ["broadcast", "wrap", "constant"])
def test_an_index_into_a_value_that_is_never_stored_does_not_wrap_around(device, way, power):
    half, step = 15 * (2**power // 30), 2 ** (power - 2) + 1
    places = range(half + 7, -1, -step)

    def picked(x):
        long = ops.broadcast_to(x, (2 * half // 15, 15)).reshape(-1) if way == "broadcast" else ops.pad(x, half, way)
        return long[half + 7 :: -step]

    try:
        with with_little_room(device):
            got = md.compile(picked)(md.tensor(np.arange(15.0), device)).numpy().tolist()
    except md.MinidlError:
        assert power >= 31 or way == "wrap"
    else:
        assert got == [n % 15 * (way != "constant" or n >= half) for n in places]


def test_a_fused_value_may_have_more_elements_than_a_tensor():
    a, b = Spec((2**16, 1), FLOAT32), Spec((2**16,), FLOAT32)
    add, total = Elementwise(expr.arg(0, FLOAT32) + expr.arg(1, FLOAT32), FLOAT32), Reduce("sum", (1,), FLOAT32)
    assert counts_in_32_bits(Problem(Fused((Member(add, (0, 1)), Member(total, (2,))), (3,)), (a, b)), terms_too=True)


def directions(shapes, options):
    """The convolution's three problems, or none if it is refused or large."""
    with contextlib.suppress(md.MinidlError):
        three = problems(*shapes, FLOAT32, **options)
        if three[0].outputs[0].nbytes < ROOM // 16:
            return three
    return []


def test_every_cpu_algorithm_stays_inside_its_buffers():
    solver = solver_for(runnable()[0])

    def check(call):
        for problem in directions(call.shapes, call.arguments):
            each_algorithm = {each.configuration[0]: each for each in solver.candidates(problem, CONTEXT)}
            assert_right(solver, problem, each_algorithm.values())

    for_examples(KINDS["convolution"], check, "algorithms", md.device("cpu"), on_gpu=0)


def test_no_kernels_code_grows_with_the_stride_the_padding_or_the_dilation():
    solver = solver_for(runnable()[0])

    def code_size(shapes, far):
        options = {"stride": (far, far), "padding": ((far, far),) * 2, "dilation": (far // 2,) * 2}
        three = problems(*shapes, FLOAT32, groups=shapes[0][1] // shapes[1][1], **options)
        offers = [(problem, each) for problem in three for each in solver.candidates(problem, CONTEXT)]
        return sum(len(source) for problem, each in offers for source in solver.sources(problem, CONTEXT, each))

    for channels, in_group in [(1, 1), (17, 17), (8, 1)]:
        shapes = (2, channels, 5, 5), (8, in_group, 3, 3)
        assert code_size(shapes, 2**14) < 1.2 * code_size(shapes, 2**8)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_the_gpus_depthwise_kernel_reaches_an_image_from_far_into_its_padding():
    far = {"stride": (LONGEST_STEP, 1), "padding": ((LONGEST_STEP, 0), (0, 0)), "groups": 4}
    forward = problems((1, 4, 2, 600), (4, 1, 1, 1), FLOAT32, **far)[0]
    assert_candidates_match(EmulatedGpu(Depthwise), Depthwise, forward)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.reshape(0, 2**63),
        lambda x: x.reshape(0, 2**31, 1) + x.reshape(0, 1, 2**31),
        lambda x: ops.pad(x.reshape(0, 1), ((0, 0), (2**62, 0))),
    ],
)
def test_an_empty_tensor_may_not_have_other_axes_that_no_array_could(device, mode, use):
    empty = md.tensor(np.zeros(0), device)
    assert empty.reshape(0, 2**59).numpy().shape == (0, 2**59)
    with pytest.raises(md.MinidlError, match="too large"):
        mode(use)(empty)
