"""Running one case of the op table on a device, and comparing it with the float64 reference."""

import numpy as np

import minidl as md
from minidl.core.subgraph import Control
from minidl.ir.dtypes import FLOAT64, FLOATS, HALVES
from tests.support.arrays import assert_within_rounding, without_noise
from tests.support.watching import choices_of, is_gpu, poisoned


def in_float64(arrays):
    return [array.astype(FLOAT64) if array.dtype in FLOATS else array for array in arrays]


def seed_for(shape):
    """A gradient for the result, in 64ths so that every float type holds it exactly."""
    return np.asarray(np.random.default_rng(1).integers(-127, 128, shape) / 64)


def forward_and_backward(row, case):
    """A function from tensors to the result, followed by the gradient of each input that is floats."""

    def function(*inputs):
        floats = [x for x in inputs if x.dtype in FLOATS]
        with md.Tape() as tape:
            for x in floats:
                tape.watch(x)
            y = row.call(*inputs, **case.options)
        if y.dtype not in FLOATS or not floats:
            return [y]
        gradients = tape.gradients(y, floats, seed=md.tensor(seed_for(y.shape), y.device, y.dtype))
        assert [(gradients[x].shape, gradients[x].dtype) for x in floats] == [(x.shape, x.dtype) for x in floats]
        return [y, *(gradients[x] for x in floats)]

    return function


def second_derivatives(row, case):
    """A function from a gradient for the result, and the inputs, to a number and its gradients by all that are floats.

    The number is a weighted sum of the first derivatives. A mask makes their rules guard against dropped values.
    """

    def function(seed, *inputs):
        floats = [x for x in inputs if x.dtype in FLOATS]
        with md.Tape() as outer:
            with md.Tape() as inner:
                for x in floats:
                    outer.watch(inner.watch(x))
                y = row.call(*inputs, **case.options)
                y = md.ops.where(np.ones(y.shape, bool), y, 0)
            first = inner.gradients(y, floats, seed=outer.watch(seed))
            total = sum((first[x] * seed_for(x.shape)).sum() for x in floats)
        return [total, *outer.gradients(total, [seed, *floats]).values()]

    return function


def evaluate(function, arrays, device):
    md.seed(0)
    results = function(*(md.tensor(array, device) for array in arrays))
    assert all(result.device == device for result in results)
    return [result.numpy() for result in results]


def on_the_reference(row, case):
    return evaluate(forward_and_backward(row, case), in_float64(case.arrays), "reference")


def assert_all_match(results, expected, case):
    largest = max(array.size for array in (*case.arrays, *expected))
    for number, (got, exact) in enumerate(zip(results, expected, strict=True)):
        label = f"{f'gradient {number}' if number else 'the result'} of {case}"
        assert_within_rounding(got, without_noise(exact), terms=largest / max(exact.size, 1), label=label)


def check(row, device, compiled, case):
    """Assert that a case, drawn from `row.cases()`, runs right on poisoned memory. Returns the Choices that ran."""
    expected, function = on_the_reference(row, case), forward_and_backward(row, case)
    with poisoned(device), choices_of(device) as choices:
        if compiled:
            function = md.compile(function)
            assert_all_match(evaluate(function, case.arrays, device), expected, case)
        assert_all_match(evaluate(function, case.arrays, device), expected, case)
    return choices


def assert_engines(choices, device):
    """Each op ran on the engine that the device is meant to use for it."""
    for choice in choices:
        op, inputs = choice.problem
        if isinstance(op, Control):
            expected = {"control"}
        elif not is_gpu(device):
            # The jit multiplies float32 copies of 16-bit operands, and those are workspace.
            copies_too_large = inputs and inputs[0].dtype in HALVES and "over the limit" in str(choice.passed_over)
            expected = {"jit", "numpy"} if copies_too_large else {"jit"}
        elif choice.algorithm.startswith("depthwise"):
            expected = {"cuda"}
        elif op.direction and inputs[0].dtype != FLOAT64:
            expected = {"cudnn"}
        else:
            expected = {"cudnn", "cuda"} if op.is_tuned else {"cuda"}
        assert choice.engine in expected, f"{choice}; passed over: {choice.passed_over}"
