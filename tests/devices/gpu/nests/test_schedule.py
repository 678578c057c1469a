"""Each way of laying a nest over threads gives the right values, and reads memory in long runs."""

import math

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.core.dispatch import apply
from minidl.core.reductions import Moments
from minidl.ir.dtypes import as_dtype
from minidl.ir.spec import Spec
from tests.devices.gpu.candidates import assert_compiles
from tests.devices.gpu.emulator import COMPILER, TARGET, EmulatedGpu
from tests.support.tiers import thorough_but
from tests.support.watching import poisoned

H100 = TARGET._replace(multiprocessors=132)


def moments(x, axes):
    return apply(Moments(axes), x)


def swapped(x):
    return x.transpose(0, 2, 1)


def in_two_orders(x, y):
    total = x + y
    return total.reshape(-1) * 2, swapped(total).reshape(-1) * 3


def masked_sums(x, y):
    kept = ops.where(x > 0, swapped(y), 0)
    return kept.sum(1), kept.max(1), *moments(kept, (1,))


def masked_across(x, y):
    mask = x > 0
    largest = ops.where(mask, x, 0).max(0).sum(0).max()
    return ops.where(swapped(mask), y, largest).reshape(-1) + 1


def odd_rows(x, weight):
    product = x[:, :, 1:] * weight[1:] + x[:, :, :-1]
    return product, product.max((0, 2)), *moments(product, (0, 2))


# Each has a function and its inputs' shapes. The first axis is made longer on a real GPU.
CASES = {
    "rows that one thread takes": (lambda x: moments(x, (1,)), (7001, 3)),
    "rows that part of a warp takes": (lambda x: moments(x, (1,)), (101, 197)),
    "rows that a block takes": (lambda x: x.max(1), (5, 4097)),
    "rows that several blocks split": (lambda x: moments(x, (1,)), (2, 50257)),
    "shifted rows, with other alignments beside them": (odd_rows, (7, 3, 1027), (1027,)),
    "everything of an odd size": (lambda x: moments(x, (0,)), (40003,)),
    "everything": (lambda x: x.sum(), (41, 1000)),
    "few columns": (lambda x: moments(x, (0,)), (9001, 3)),
    "short columns": (lambda x: moments(swapped(x), (2,)), (11, 2, 1000)),
    "a middle axis": (lambda x: x.min(1), (9, 300, 7)),
    "both sides of the columns": (lambda x: moments(x, (0, 2)), (30, 13, 49)),
    "short rows on both sides of few columns": (lambda x: moments(x, (0, 2)), (700, 10, 9)),
    "staged rows with weights": (lambda x, w: ops.layer_norm(x, 197, w, w), (101, 197), (197,)),
    "a slice": (lambda x: x[:, 1:, 3:].sum((0, 2)), (9, 8, 304)),
    "a reversed slice with a step": (lambda x: x[:, ::-2].sum(1), (70, 600)),
    "a flattened transpose": (lambda x: swapped(x).reshape(x.shape[0], -1) + 1, (3, 49, 136)),
    "a transpose of whole vectors": (lambda x, y: x + swapped(y), (2, 136, 72), (2, 72, 136)),
    "planes to pixels": (lambda x, y: x + swapped(y), (2, 3001, 3), (2, 3, 3001)),
    "three orders": (lambda x, y, z: x + swapped(y) * z.transpose(2, 1, 0), (35, 33, 40), (35, 40, 33), (40, 33, 35)),
    "outputs in two orders": (in_two_orders, (2, 100, 97), (2, 100, 97)),
    "a mask of bits in another order": (masked_across, (2, 136, 72), (2, 72, 136)),
    "joined transposes": (lambda x, y: ops.concatenate([x, swapped(y)], 2), (3, 70, 50), (3, 45, 70)),
    "two orders, along rows": (lambda x, y: (x * swapped(y)).sum(2), (2, 72, 197), (2, 197, 72)),
    "two orders, along both": (lambda x, y: (x * swapped(y)).sum(), (3, 100, 197), (3, 197, 100)),
    "two orders, along neither": (lambda x, y: (x * swapped(y)).sum(0), (5, 72, 67), (5, 67, 72)),
    "two orders, several results": (masked_sums, (2, 150, 72), (2, 72, 150)),
    "staged rows in part of a warp": (ops.softmax, (101, 197)),
    "staged rows in a block": (lambda x: ops.layer_norm(x, 4096), (5, 4096)),
    "staged rows read again": (ops.log_softmax, (2, 50257)),
    "staged rows that are shifted": (lambda x, w: ops.layer_norm(x, 2051, w, w), (9, 2051), (2051,)),
    "staged rows of three": (ops.softmax, (7001, 3)),
    "staged rows along an outer axis": (lambda x: ops.softmax(x, 1), (2, 300, 72)),
    "staged rows in two orders": (lambda x, y: ops.softmax(x + swapped(y)), (2, 72, 197), (2, 197, 72)),
}
QUICK = ["both sides of the columns", "two orders, along both", "staged rows along an outer axis"]


def assert_matches_the_reference(function, shapes, dtype, device, fixed_sizes):
    random = np.random.default_rng(0)  # These are eighths, whose sums and products bfloat16 holds exactly.
    arrays = [(random.integers(-8, 9, shape) / 8).astype(as_dtype(dtype)) for shape in shapes]
    with poisoned(device), md.settings(deterministic=not fixed_sizes):
        results = md.compile(function)(*(md.tensor(array, device) for array in arrays))
    expected = function(*(md.tensor(array.astype(np.float64), "reference") for array in arrays))
    for got, exact in zip(*([r] if isinstance(r, md.Tensor) else r for r in (results, expected)), strict=True):
        tolerance = (2**-7 if got.dtype == "bfloat16" else 2e-6) * np.abs(exact.numpy()).max()
        np.testing.assert_allclose(got.numpy().astype(np.float64), exact.numpy(), rtol=0, atol=tolerance)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize("name", thorough_but(QUICK, CASES))
@pytest.mark.parametrize("fixed_sizes", [True, False], ids=["fixed", "open"])
def test_emulated_kernels_match_the_reference(name, fixed_sizes):
    function, *shapes = CASES[name]
    turn = list(CASES).index(name)  # The cases take turns with the types and the widths of a warp.
    device = EmulatedGpu(target=TARGET._replace(warp_width=64 if turn % 3 == 0 else 32))
    assert_matches_the_reference(function, shapes, "bfloat16" if turn % 2 else "float32", device, fixed_sizes)
    if name in QUICK and device.emulator.target.warp_width == 32:
        assert_compiles(list(device.emulator.libraries))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fixed_sizes", [True, False], ids=["fixed", "open"])
def test_kernels_match_the_reference(name, dtype, fixed_sizes):
    function, *shapes = CASES[name]
    if name != "three orders":
        shapes = [(101 * shape[0], *shape[1:]) if len(shape) == len(shapes[0]) else shape for shape in shapes]
    assert_matches_the_reference(function, shapes, dtype, md.device("cuda"), fixed_sizes)


def schedules(function, *shapes):
    """Return the schedule of each launch on an H100."""
    device = EmulatedGpu(target=H100)
    inputs = [md.tensor(Spec(shape, as_dtype("bfloat16")).zeros(), device) for shape in shapes]
    choices = [choice for _, choice in md.compile(function)._program_for(*inputs).schedule.launches]
    return [each.binding.solver.kernel(each.problem, each.binding.context, True).schedule for each in choices]


@pytest.mark.parametrize("length", [2, 3, 7, 49, 197, 300, 1000])
def test_short_rows_leave_few_threads_idle_and_keep_loads_in_flight(length):
    (schedule,) = schedules(lambda x: x.sum(1), (2**22 // length, length))
    tiling = schedule.tiling
    assert tiling.span(0) * tiling.lanes * schedule.row_tiles < 1.3 * length
    assert math.prod(tiling.unroll) * tiling.lanes >= 12


@pytest.mark.parametrize("length", [7, 10, 49])
def test_many_short_rows_of_an_open_length_leave_less_than_half_of_the_threads_idle(length):
    with md.settings(deterministic=True):
        (schedule,) = schedules(lambda x: x.sum(1), (2**22 // length, length))
    assert schedule.tiling.span(0) * schedule.tiling.lanes * schedule.row_tiles < 2 * length


def test_a_reduction_through_a_transpose_is_scheduled_as_that_of_the_stored_tensor():
    through_a_view = schedules(lambda x: x.transpose(2, 0, 1).sum((1, 2)), (64, 197, 96))
    assert through_a_view == schedules(lambda x: x.sum((0, 1)), (64, 197, 96))
    assert through_a_view[0].tiling.lanes == 8


def test_tensors_in_two_orders_are_both_read_in_whole_vectors():
    (schedule,) = schedules(lambda x, y: x + swapped(y), (4, 256, 512), (4, 512, 256))
    ((_, transposing),) = schedule.transposes
    for tiling in (schedule.tiling, transposing):
        assert tiling.lanes == 8
        assert tiling.threads[tiling.order[0]] >= 4


def test_a_mask_of_bits_is_read_in_its_own_order():
    *_, last = schedules(masked_across, (202, 136, 72), (202, 72, 136))
    assert [transfer.spec.bits for transfer, _ in last.transposes] == [True]


def test_a_long_row_does_not_hide_that_another_operand_lies_across_it():
    (schedule,) = schedules(lambda x, y: (x * swapped(y)).sum(2), (32, 33, 4097), (32, 4097, 33))
    assert len(schedule.transposes) == 1


@pytest.mark.parametrize("function", [lambda x: x.sum(1), lambda x: x[:, 3:-2].max(), ops.softmax])
def test_long_rows_of_an_odd_length_are_read_in_vectors(function):
    (schedule,) = schedules(function, (256, 50257))
    assert schedule.tiling.lanes >= 4


def test_a_row_that_fits_is_read_once_for_all_stages():
    for width in (197, 300, 768, 16384):
        (schedule,) = schedules(ops.softmax, (256, width))
        assert schedule.row_tiles == 1
