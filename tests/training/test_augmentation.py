import itertools

import numpy as np
import pytest

import minidl as md
from minidl.training.augmentation import augmented, with_margin
from tests.devices.cuda.emulator import COMPILER, EmulatedGpu

IMAGE = np.arange(1, 235, dtype=np.uint8).reshape(2, 9, 13)


@pytest.mark.parametrize(
    ("shape", "padding", "steps"), [((2, 9, 13), 2, (1, 1)), ((2, 5, 5), 0, (1, 2))], ids=["shifted", "cropped"]
)
def test_fifty_draws_in_a_row_give_every_place_and_flip_once(device, mode, shape, padding, steps):
    padded = np.pad(IMAGE, ((0, 0), (padding, padding), (padding, padding)))
    expected = [
        padded[:, top * steps[0] :, left * steps[1] :][:, : shape[1], : shape[2]][:, :, ::flip].tobytes()
        for top, left, flip in itertools.product(range(5), range(5), (1, -1))
    ]
    images, draws = np.stack([IMAGE] * 50), np.arange(2**31 - 50, 2**31).astype(np.int32)
    results = mode(augmented)(md.tensor(images, device), md.tensor(draws, device), shape).numpy()
    assert sorted(result.tobytes() for result in results) == sorted(expected)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_the_gpus_fused_kernels_crop_and_scale_as_the_host_does():
    def prepared(images, draws):
        return augmented(images, draws, (2, 9, 5)).astype("float32") / 255

    arrays, emulated = (np.stack([IMAGE] * 50), np.arange(50, dtype=np.int32)), EmulatedGpu()
    found = md.compile(prepared)(*(md.tensor(array, emulated) for array in arrays))
    np.testing.assert_allclose(found.numpy(), prepared(*map(md.tensor, arrays)).numpy(), rtol=1e-6)


def test_a_photograph_of_224_is_cropped_from_256():
    assert with_margin((3, 224, 224)) == (3, 256, 256)
