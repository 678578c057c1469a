import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl.support.errors import ArgumentError, FileError
from tests.data.files import write_pictures
from tests.support.systems import needs_posix

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def test_an_image_is_float32_channels_first_in_0_to_1(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    expected = NOISE.transpose(2, 0, 1).astype(np.float32) / 255
    np.testing.assert_array_equal(md.data.read_image(tmp_path / "a.png"), expected, strict=True)
    np.testing.assert_array_equal(md.data.read_image(tmp_path / "a.png", 40, crop=True), expected[:, :, 10:50])


def test_an_image_of_other_proportions_is_padded_with_its_mean_colour(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    found = 255 * md.data.read_image(tmp_path / "a.png", 60).transpose(1, 2, 0)
    np.testing.assert_allclose(found[10:50], NOISE, atol=0.01)
    np.testing.assert_allclose(found[[0, 9, 50, 59]] - NOISE.mean((0, 1)), 0, atol=1)


@pytest.mark.parametrize("size", [None, (16, 8)])
def test_exif_orientation_6_comes_out_upright(tmp_path, size):
    stored, exif = np.zeros((32, 64), np.uint8), Image.Exif()
    stored[:, :32], exif[0x0112] = 255, 6  # the stored left is the top
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    image = md.data.read_image(tmp_path / "a.jpg", size)
    assert image.shape == (3, *(size or (64, 32)))
    assert image[:, : image.shape[1] // 2].mean() > 0.95 > 0.05 > image[:, image.shape[1] // 2 :].mean()


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 90])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("palette.png", palette(), {}, (10, 200, 90)),
        ("clear palette.gif", palette(), {"transparency": 1}, (255, 255, 255)),
        ("grey.jpg", Image.new("L", (8, 8), 77), {}, (77, 77, 77)),
        ("16 bits.png", Image.new("I;16", (8, 8), 77 * 257), {}, (77, 77, 77)),
        ("half clear.png", Image.new("RGBA", (8, 8), (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("clear grey.png", Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
        ("a.avif", Image.new("RGB", (8, 8), (77, 77, 77)), {}, (77, 77, 77)),
        ("one bit.bmp", Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
    ],
)
def test_every_kind_of_pixel_has_the_colour_that_a_viewer_shows(tmp_path, name, image, options, shown):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(255 * md.data.read_image(tmp_path / name, 4)[:, 1, 1], shown, atol=1.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_a_header_that_claims_too_many_pixels_is_refused(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    data = path.read_bytes()
    header = data[12:16] + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(FileError, match="more than 80,000,000 pixels"):
        md.data.read_image(path)


def test_what_is_no_image_is_refused_by_name(tmp_path):
    (tmp_path / "text.jpg").write_text("<html>")
    for name, message in (("text.jpg", r"text\.jpg: it is none of JPEG"), ("gone.jpg", r"no file .*gone\.jpg")):
        with pytest.raises(FileError, match=message):
            md.data.read_image(tmp_path / name)
    with pytest.raises(ArgumentError, match="at most 4096"):
        md.data.read_image(tmp_path / "text.jpg", 5000)


@pytest.mark.filterwarnings("error")
def test_suffixes_of_any_case_are_samples_and_litter_is_neither_sample_nor_class(tmp_path):
    write_pictures(tmp_path)
    for name in ("cat/a.JPG", "cat/deeper/b.jpg", "cat/._a.jpg", ".ipynb_checkpoints/a.jpg", "cat/.hidden/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (12, 8)).save(tmp_path / name)
    for name in (".DS_Store", "cat/.DS_Store", "cat/Thumbs.db", "Thumbs.db"):
        (tmp_path / name).write_text("litter")
    dataset = md.data.load(tmp_path)
    assert dataset.training.class_names == ("cat", "dog", "fox")
    assert len(dataset.training) + len(dataset.held_out) == 32
    assert "held out (seed 0)" in dataset.origin
    for path, label in zip(dataset.training.files, dataset.training.labels, strict=True):
        assert f"{os.sep}{dataset.training.class_names[label]}{os.sep}" in path


def test_other_files_and_empty_folders_are_counted_in_a_warning(tmp_path):
    (write_pictures(tmp_path) / "cat/a.NEF").write_text("")
    (tmp_path / "owl").mkdir()
    with pytest.warns(UserWarning, match=r"1 × \.nef; 1 × owl/"):
        assert len(md.data.load(tmp_path).training.class_names) == 3


@pytest.mark.parametrize(("training", "held_out"), [("train", "val"), ("Train", "TEST"), ("training", "validation")])
def test_the_classes_are_those_of_the_training_part(tmp_path, training, held_out):
    write_pictures(tmp_path / training)
    write_pictures(tmp_path / held_out, names=("Dog", "fox", "fox"), count=6, sizes=((30, 30),), seed=1)
    dataset = md.data.load(tmp_path)
    assert (len(dataset.training), dataset.held_out.labels.tolist()) == (30, [1, 1, 2, 2, 2, 2])
    assert dataset.held_out.images.shape == (6, 3, 8, 12)
    write_pictures(tmp_path / held_out, names=("owl",), count=1, seed=2)
    with pytest.raises(FileError, match="class 'owl', but the training data has only 'cat', 'dog', 'fox'"):
        md.data.load(tmp_path)


def test_a_class_can_be_called_train_and_test_images_without_labels_are_passed_over(tmp_path):
    assert len(md.data.load(write_pictures(tmp_path / "a", names=("bus", "train", "test"))).training.class_names) == 3
    write_pictures(tmp_path / "b/train")
    write_pictures(tmp_path / "b", names=("test",), count=1)
    with pytest.warns(UserWarning, match="passed over the images in 'test'"):
        assert len(md.data.load(tmp_path / "b").held_out) == 3


def test_parts_by_other_names_are_not_taken_for_classes(tmp_path):
    for part in ("seg_train", "seg_test"):
        write_pictures(tmp_path / part, count=6)
    with pytest.raises(FileError, match="seem to be parts of the data, not classes"):
        md.data.load(tmp_path)


@needs_posix
def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write_pictures(tmp_path / "more", count=6)
    write_pictures(tmp_path / "all", count=6)
    for name, target in (("more", "more/cat"), ("itself", "all/cat"), ("up", "all")):
        (tmp_path / "all/cat" / name).symlink_to(tmp_path / target)
    dataset = md.data.load(tmp_path / "all")
    assert np.bincount([*dataset.training.labels, *dataset.held_out.labels]).tolist() == [4, 2, 2]


@needs_posix
def test_folders_that_differ_only_in_case_or_hold_only_other_files_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'Cat', 'cat' in .* are taken for one class"):
        md.data.load(write_pictures(tmp_path, names=("Cat", "cat", "dog"), count=6))
    for path in list(tmp_path.glob("*/*")):
        path.rename(path.with_suffix(".NEF"))
    with pytest.raises(FileError, match=r"its files end in '\.NEF'"):
        md.data.load(tmp_path)


def test_half_a_jpeg_is_an_error_naming_it_or_a_counted_skip(tmp_path):
    Image.fromarray(NOISE).save(half := write_pictures(tmp_path) / "dog/half.jpg")
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    with Image.open(half) as image:
        image.verify()
    with pytest.raises(FileError, match=r"half\.jpg: image file is truncated"):
        md.data.read_image(half)
    with pytest.warns(UserWarning, match=r"skipped 1 of 31 images as damaged: .*half\.jpg"):
        dataset = md.data.load(tmp_path, skip_damaged=True)
    assert len(dataset.training.images) + len(dataset.held_out.images) == 30
