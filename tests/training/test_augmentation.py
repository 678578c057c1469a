import itertools

import numpy as np
import pytest

import minidl as md
from minidl.training.preparations.augmentation import cropped, mirrored, moved, moved_masks, with_margin
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu

IMAGE = np.arange(1, 235, dtype=np.uint8).reshape(2, 9, 13)


@pytest.mark.parametrize(
    ("size", "padding", "steps"), [((9, 13), 2, (1, 1)), ((5, 5), 0, (1, 2))], ids=["shifted", "cropped"]
)
def test_fifty_draws_in_a_row_give_every_crop_and_mirror_image_once(device, mode, size, padding, steps):
    padded = np.pad(IMAGE, ((0, 0), (padding, padding), (padding, padding)))
    expected = [
        padded[:, top * steps[0] :, left * steps[1] :][:, : size[0], : size[1]][:, :, ::flip].tobytes()
        for top, left, flip in itertools.product(range(5), range(5), (1, -1))
    ]
    images, draws = np.stack([IMAGE] * 50), np.arange(2**31 - 50, 2**31).astype(np.int32)
    augmented = mode(lambda images, draws: mirrored(cropped(images, draws, size), draws))
    results = augmented(md.tensor(images, device), md.tensor(draws, device)).numpy()
    assert sorted(result.tobytes() for result in results) == sorted(expected)


def test_moving_keeps_every_corner_and_takes_the_mask_along(device, mode):
    mask = np.zeros((20, 64), np.uint8)
    mask[:3, :3], mask[:3, -3:], mask[-3:, :3], mask[-3:, -3:], mask[6:14, 20:31] = range(1, 6)
    given = np.stack([mask[None] * 50] * 150), np.stack([mask] * 150), np.arange(150, dtype=np.int32)
    both = mode(lambda images, masks, draws: (moved(images, draws), moved_masks(masks, draws)))
    images, masks = (x.numpy() for x in both(*(md.tensor(array, device) for array in given)))
    assert len({image.tobytes() for image in images}) == 1 + 25
    assert (masks == mask).all((1, 2)).sum() == 50
    for image, found in zip(images[:, 0], masks, strict=True):
        assert [image[found == n].max() for n in range(1, 6)] == [50, 100, 150, 200, 250]
        assert ((image > 200) <= (found == 5)).all()
        assert (image[found == 255] == round(50 * mask.mean())).all()


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
def test_the_gpus_fused_kernels_crop_and_scale_as_the_host_does():
    def prepared(images, draws):
        return mirrored(cropped(images, draws, (9, 5)), draws).astype("float32") / 255

    arrays, emulated = (np.stack([IMAGE] * 50), np.arange(50, dtype=np.int32)), EmulatedGpu()
    found = md.compile(prepared)(*(md.tensor(array, emulated) for array in arrays))
    np.testing.assert_allclose(found.numpy(), prepared(*map(md.tensor, arrays)).numpy(), rtol=1e-6)


def test_a_photograph_of_224_is_cropped_from_256():
    assert with_margin((3, 224, 224)) == (3, 256, 256)
