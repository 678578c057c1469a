import itertools

import numpy as np

import minidl as md
from minidl.training.augmentation import augmented

IMAGE = np.arange(1, 61, dtype=np.float32).reshape(2, 5, 6)


def variants():
    padded = np.pad(IMAGE, ((0, 0), (2, 2), (2, 2)))
    for top, left, step in itertools.product(range(5), range(5), (1, -1)):
        yield padded[:, top : top + 5, left : left + 6][:, :, ::step].tobytes()


def test_every_shift_and_flip_is_about_equally_likely_and_nothing_else_happens(device, mode):
    results = mode(augmented)(md.tensor(np.stack([IMAGE] * 5000), device)).numpy()
    numbers = {variant: number for number, variant in enumerate(variants())}
    counts = np.bincount([numbers[result.tobytes()] for result in results], minlength=50)
    assert 60 < counts.min() <= counts.max() < 140


def test_each_call_draws_anew_and_the_seed_repeats_the_draws_compiled_or_not(device, mode):
    images, function = md.tensor(np.stack([IMAGE] * 16), device), mode(augmented)
    first, second = function(images).numpy(), function(images).numpy()
    assert not np.array_equal(first, second)
    md.seed(0)
    np.testing.assert_array_equal([augmented(images).numpy(), augmented(images).numpy()], [first, second])
