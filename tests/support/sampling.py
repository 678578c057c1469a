"""Running a property on drawn examples, at a cost that suits the device."""

import functools
import zlib

import hypothesis

from tests.support.watching import is_gpu


def for_all(strategy, test, name):
    """Run `test` on drawn examples. The name seeds them, so that each property gets its own."""
    hypothesis.seed(zlib.crc32(name.encode()))(hypothesis.given(strategy)(lambda example: test(example)))()


@functools.lru_cache(maxsize=1024)
def _larger_first(strategy, name):
    """Several tests take their examples from the same draw, so none may change one."""
    drawn = []
    for_all(strategy, drawn.append, name)
    return sorted(drawn, key=lambda example: -example.size)


def sample(strategy, count, name):
    """A few examples from the larger half of a draw, as Hypothesis's first ones have every size at 1."""
    drawn = _larger_first(strategy, name)
    larger = drawn[: max(len(drawn) // 2, count)]
    return larger[:: max(len(larger) // count, 1)][:count]


def for_examples(strategy, test, name, device, on_gpu):
    """Every new shape costs a compilation, so only a few examples run unless --examples asks for more."""
    if device != "reference" and hypothesis.settings.get_current_profile_name() == "sample":
        for example in sample(strategy, on_gpu if is_gpu(device) else max(on_gpu, 3), name):
            test(example)
    else:
        for_all(strategy, test, name)
