"""Kernels take their sizes at launch, so that a new batch size or length compiles nothing and leaves little behind."""

import functools
import gc
import itertools
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.compiler.function import CACHED_PROGRAMS
from minidl.devices.base import sources_of
from minidl.devices.cpu import kernel_cache
from minidl.support.sizes import reciprocal
from minidl.tuning import selector
from tests.devices.cpu.test_generated import guarded
from tests.devices.gpu.emulator import TARGET, EmulatedGpu
from tests.support.arrays import assert_close, normal
from tests.support.watching import choices_of

pytestmark = pytest.mark.filterwarnings("ignore:.*is being traced for the")


def transformer():
    block = layers.TransformerBlock(layers.SelfAttention(2, causal=True), layers.MLP(32, "gelu"))
    return block, lambda length: normal(2, length, 16, seed=length)


def images():
    stem = [layers.Convolution(8, 3, padding=1, bias=False), layers.BatchNorm(), layers.ReLU(), layers.MaxPooling(2)]
    model = layers.Sequential(*stem, layers.Convolution(8, 2, padding=1), layers.Flatten(), layers.Dense(8))
    return model, lambda batch: normal(batch, 3, 12, 12, seed=batch)


def gradients(model, x):
    with md.Tape() as tape:
        loss = (model(tape.watch(x)) ** 2).mean()
    return loss, tape.gradients(loss, [x, *model.parameters()])[x]


def sources(choices):
    return {source for choice in choices for source in sources_of(choice)}


@pytest.mark.parametrize(
    ("make", "first", "later"),
    [
        (transformer, (40, 33), (17, 64, 100, 7)),
        pytest.param(images, (64, 40), (33, 50, 70), marks=pytest.mark.thorough),
    ],
)
def test_a_new_size_compiles_nothing_and_is_right(make, first, later, device, mode):
    model, data = make()
    model.setup(data(2).shape[1:])
    twin = make()[0].to_device("reference")
    twin.setup(data(2).shape[1:])
    twin.load_state_dict(model.state_dict())
    step = mode(functools.partial(gradients, model.to_device(device)))
    with choices_of(device) as choices:
        for size in first:
            step(md.tensor(data(size), device))
        known = sources(choices)
        for size in later:
            expected = gradients(twin, md.tensor(data(size), "reference"))
            for got, right in zip(step(md.tensor(data(size), device)), expected, strict=True):
                assert_close(got.numpy(), right.numpy(), 1e-4)
    assert len(known) > 10
    assert len(sources(choices) - known) == 0 or not device.on_host  # The next test counts a GPU's.


def test_a_gpu_has_kernels_only_for_each_alignment_of_a_length():
    device, (model, data) = EmulatedGpu(target=TARGET._replace(multiprocessors=132)), transformer()
    model.to_device(device).setup((8, 16))
    step = md.compile(functools.partial(gradients, model))

    def nests_for(*lengths):
        launches = [each for n in lengths for each in step._program_for(md.tensor(data(n), device)).schedule.launches]
        return sources(choice for _, choice in launches if not choice.problem.op.contraction)

    nests_for(38)
    known = nests_for(40, 41, 42)
    assert len(known) > 10
    assert len(nests_for(20, 47, 64, 102, 127) - known) == 0


def test_open_kernels_stay_in_their_buffers_at_every_length():
    def function(x, mask):
        pooled = ops.max_pool2d(x.reshape(1, 3, 2, -1), 2, 1)
        turned = x.transpose(1, 0).reshape(-1) + 1
        return ops.softmax(x), ops.var(x, 0), x[:, ::2].max(1), ops.concatenate([x, x * mask], 1), pooled, turned

    cpu = md.device("cpu")
    for length in (5, 15, 16, 17, 31, 33, 2049):
        arrays = normal(6, length), normal(length, seed=1) > 0
        with guarded(cpu):
            found = function(*(md.tensor(array, cpu) for array in arrays))
        for got, right in zip(found, function(*(md.tensor(array, "reference") for array in arrays)), strict=True):
            assert_close(got.numpy(), right.numpy(), 1e-5)


def test_only_the_first_shapes_of_a_compiled_function_are_fixed_unless_bits_must_repeat(device):
    def fixed(*lengths):
        function = md.compile(lambda x: x * 2)
        with choices_of(device) as choices:
            for length in lengths:
                function.explain(md.tensor(normal(length), device))
        return [choice.binding.context.fixed_sizes for choice in choices]

    assert fixed(8, 9, 10) == [True, False, False]
    with md.settings(deterministic=True):
        assert fixed(8, 9) == [False, False]


@pytest.mark.thorough
def test_a_thousand_shapes_leave_the_caches_bounded():
    def function(x):
        return (x * x).sum(1)

    def unbounded_entries():
        caches = [each for each in gc.get_objects() if type(each) is type(kernel_cache.load)]
        ours = [each.cache_info() for each in caches if str(each.__module__).startswith("minidl")]
        return sum(info.currsize for info in ours if info.maxsize is None)

    def counts():
        return kernel_cache.load.cache_info().misses, unbounded_entries()

    cpu, compiled, shapes = md.device("cpu"), md.compile(function), list(itertools.product(range(5, 30), range(5, 45)))
    for each, shape in itertools.product((function, compiled), shapes[:2]):
        each(md.tensor(np.ones(shape, np.float32)))
    before = counts()
    cpu.selector.forget()
    with mock.patch.object(selector, "REMEMBERED_PROBLEMS", 100):
        for number, shape in enumerate(shapes):
            x = md.tensor(np.ones(shape, np.float32))
            assert (function if number % 20 else compiled)(x).numpy()[-1] == shape[1]
    assert counts() == before  # Nothing was loaded, and so nothing was written to the disk either.
    assert len(cpu.selector._known) == 100
    assert len(compiled._entries) == CACHED_PROGRAMS >= len(compiled._arena._programs)


def test_a_reciprocal_divides_every_index_exactly():
    for divisor in (1, 2, 5, 7, 197, 2**20, 2**20 + 1, 2**31 - 1):
        factor, shift = reciprocal(divisor)
        last = (2**31 - 1) // divisor * divisor
        assert factor < 2**32
        assert all(n * factor >> shift == n // divisor for n in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1))
