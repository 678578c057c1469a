import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import minidl as md
from minidl.data import images
from minidl.data.images import decoders, deep
from minidl.support.errors import FileError

LEVELS = np.random.default_rng(0).permutation(256).reshape(16, 16)
COLOURS = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], 2)


def tiff(values, **options):
    return ".tif", lambda path: tifffile.imwrite(path, values, **options)


@pytest.mark.parametrize(
    ("suffix", "write", "expected"),
    [
        (*tiff((LEVELS * 16).astype("u2"), compression="lzw"), LEVELS[None]),
        (*tiff((LEVELS * 16).astype(">u2"), bigtiff=True), LEVELS[None]),
        (*tiff((LEVELS * 8 - 1000).astype("i2")), LEVELS[None]),
        (*tiff(1e6 + LEVELS / 1000), LEVELS[None]),
        (*tiff((COLOURS * 16).astype("u2"), photometric="rgb"), COLOURS.transpose(2, 0, 1)),
        (*tiff(np.stack([LEVELS, LEVELS.T]).astype("f4"), imagej=True), np.stack([LEVELS, LEVELS.T])),
        (*tiff(np.stack([LEVELS] * 4, 2).astype("u2"), photometric="rgb"), np.stack([LEVELS] * 4)),
        (".png", lambda path: Image.fromarray((LEVELS * 4).astype("u2")).save(path), LEVELS[None]),
        (".pgm", lambda path: Image.fromarray((LEVELS * 4).astype("u2")).save(path), LEVELS[None]),
        (
            ".png",
            lambda path: path.write_bytes(imagecodecs.png_encode(COLOURS.astype("u2"))),
            COLOURS.transpose(2, 0, 1),
        ),
    ],
)
def test_a_set_of_deep_images_shows_what_its_8_bit_copy_does(tmp_path, suffix, write, expected):
    for name in ("train/a", "train/b", "test/a"):
        (tmp_path / name).mkdir(parents=True)
        write(tmp_path / name / f"0{suffix}")
    with pytest.warns(UserWarning, match="copies of training samples"):
        dataset = md.data.load(tmp_path)
    np.testing.assert_array_equal(dataset.held_out.images[0], expected)


def test_the_range_comes_from_the_training_part_alone_and_reaches_the_workers(tmp_path, monkeypatch):
    for name, scale in (("train/a", 1), ("train/b", 2), ("test/a", 4)):
        (tmp_path / name).mkdir(parents=True)
        tifffile.imwrite(tmp_path / name / "0.tif", (LEVELS * scale).astype("f4"))
    dataset = md.data.load(tmp_path)
    monkeypatch.setattr(decoders, "FEWEST_FILES", 0)
    ((found, _),) = md.data.Loader(dataset.held_out, 1, device="cpu", workers=1)
    np.testing.assert_array_equal(found.numpy()[0, 0], np.minimum(2 * LEVELS, 255))


def test_a_hot_pixel_or_a_lack_of_data_leaves_the_contrast(tmp_path):
    values = np.kron(LEVELS, np.ones((2, 2), "f4"))
    values[0, 0], values[4:8], values[9, 9], values[12:14] = 65535, -9999, np.nan, -3e38
    tifffile.imwrite(tmp_path / "a.tif", values.astype("f4"), extratags=[(42113, "s", 0, "-9999")])
    low, high = deep.common_range([deep.extremes(images.bands_of(str(tmp_path / "a.tif")).values)])
    assert 0 <= low < 5 < 500 < high <= 510


@pytest.mark.parametrize("values", [100 + LEVELS / np.float32(255), (LEVELS * 4095 // 255).astype("u2")])
def test_an_image_on_its_own_is_neither_white_nor_black(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values)
    np.testing.assert_allclose(255 * md.data.read_image(tmp_path / "a.tif")[0], LEVELS, atol=0.01)
    wider = values.min(), 2.0 * values.max() - values.min()
    np.testing.assert_allclose(255 * md.data.read_image(tmp_path / "a.tif", value_range=wider)[0], LEVELS / 2, atol=0.6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_upright_as_a_photograph_is(tmp_path, orientation):
    photograph = Image.fromarray(LEVELS[:5].astype("u1"))
    photograph.getexif()[274] = orientation
    tifffile.imwrite(tmp_path / "a.tif", LEVELS[:5].astype("u2"), extratags=[(274, "H", 1, orientation)])
    found = images.bands_of(str(tmp_path / "a.tif")).values[0]
    np.testing.assert_array_equal(found, ImageOps.exif_transpose(photograph))


def test_a_volume_or_half_a_tiff_is_refused_by_name(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((40, 8, 8), "u2"))
    with pytest.raises(FileError, match=r"a\.tif holds uint16 of shape \(40, 8, 8\)"):
        md.data.read_image(path)
    tifffile.imwrite(path, LEVELS.astype("u2"))
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(FileError, match=r"cannot read the image .*a\.tif"):
        md.data.read_image(path)
