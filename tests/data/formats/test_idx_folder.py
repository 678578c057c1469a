import numpy as np
import pytest

import minidl as md
from minidl.support.errors import ArgumentError, FileError
from tests.data.files import NAMES, stripes, write, write_folder

SPELLINGS = {
    "plain": lambda name: name,
    "gzip": lambda name: f"{name}.gz",
    "dot": lambda name: name.replace("-idx", ".idx"),
    "upper case": lambda name: f"{name}.gz".upper(),
    "underscores": lambda name: name.replace("-", "_"),
    "short": lambda name: name.partition("-idx")[0] + ".idx.gz",
    "emnist": lambda name: f"emnist-digits-{name}.gz".replace("t10k", "test"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_usual_names_are_recognised(tmp_path, spelling):
    dataset = md.data.load(write_folder(tmp_path, map(SPELLINGS[spelling], NAMES)))
    for samples, (images, labels) in ((dataset.training, stripes(48)), (dataset.held_out, stripes(12, seed=1))):
        np.testing.assert_array_equal(samples.images, images[:, None], strict=True)
        np.testing.assert_array_equal(samples.labels, labels.astype(np.int64), strict=True)
    assert len(dataset.training.class_names) == 3


def test_hidden_files_folders_and_packed_twins_are_passed_over(tmp_path):
    write_folder(tmp_path)
    (tmp_path / f"._{NAMES[0]}").write_text("resource fork")
    (tmp_path / f"{NAMES[0]}.gz").write_text("never opened")
    (tmp_path / "test-images.idx3-ubyte").mkdir()
    assert len(md.data.load(tmp_path).training) == 48


def test_two_data_sets_in_one_folder_are_refused(tmp_path):
    write_folder(write_folder(tmp_path), [f"other-{name}" for name in NAMES])
    with pytest.raises(FileError, match="has both other-"):
        md.data.load(tmp_path)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels first", "channels last"])
def test_colour_images_come_out_channels_first(tmp_path, axes):
    images = np.random.default_rng(0).integers(0, 256, (48, 3, 8, 12), np.uint8)
    write(write_folder(tmp_path) / NAMES[0], images.transpose(axes))
    write(tmp_path / NAMES[2], images[:12].transpose(axes))
    np.testing.assert_array_equal(md.data.load(tmp_path).training.images, images)


def test_without_test_files_a_seeded_tenth_of_each_class_is_held_out_and_reported(tmp_path):
    write_folder(tmp_path, NAMES[:2], training=90)
    first, again, other = (md.data.load(tmp_path, seed=seed) for seed in (7, 7, 8))
    assert np.bincount(first.held_out.labels).tolist() == [3, 3, 3]
    assert "held out (seed 7)" in first.origin
    assert np.array_equal(first.held_out.images, again.held_out.images)
    assert not np.array_equal(first.held_out.images, other.held_out.images)
    both = [*first.training.images, *first.held_out.images]
    assert sorted(map(bytes, both)) == sorted(map(bytes, stripes(90)[0]))


def test_one_image_a_class_is_too_few_to_split(tmp_path):
    with pytest.raises(FileError, match="none to hold out"):
        md.data.load(write_folder(tmp_path, NAMES[:2], training=3))


@pytest.mark.parametrize(
    ("file", "array", "message"),
    [
        (1, stripes(47)[1], "48 images, but .* 47 labels"),
        (0, stripes(48)[1], "should hold images"),
        (0, stripes(48)[0].astype(np.float32), "It holds float32"),
        (2, stripes(0)[0], r"of shape \(0, 8, 12\)"),
        (2, stripes(12)[0][:, :, :8], r"\(1, 8, 8\), but the training images are \(1, 8, 12\)"),
        (1, stripes(48)[0], "one whole number for each image"),
        (1, stripes(48)[1].astype(np.float32), "one whole number for each image"),
        (1, stripes(48)[1].astype(np.int8) - 1, "sample 0 the label -1"),
        (1, stripes(48)[1].astype(np.int32) * 10**9, "sample 1 the label 1000000000"),
        (1, np.ones(48, np.uint8), "needs two classes"),
        (3, stripes(12)[1] + 1, "sample 2 the label 3, but the training labels run from 0 to 2"),
    ],
)
def test_files_that_do_not_make_a_data_set_are_refused_by_name(tmp_path, file, array, message):
    write(write_folder(tmp_path) / NAMES[file], array)
    with pytest.raises(FileError, match=message) as raised:
        md.data.load(tmp_path)
    assert NAMES[file] in str(raised.value)


@pytest.mark.parametrize("name", NAMES)
def test_half_of_a_pair_is_refused_naming_the_other_half(tmp_path, name):
    (write_folder(tmp_path) / name).unlink()
    with pytest.raises(FileError, match=f"Add {name.replace('t10k', 'test')}"):
        md.data.load(tmp_path)


def test_a_source_that_is_no_folder_of_idx_files_is_refused(tmp_path):
    with pytest.raises(FileError, match="holds no data that minidl can read"):
        md.data.load(tmp_path)
    with pytest.raises(FileError, match=r"missing: (No such file|.*not f(i|ou)nd)"):
        md.data.load(tmp_path / "missing")
    for source in ("", 3):
        with pytest.raises(ArgumentError, match="a folder of IDX or"):
            md.data.load(source)
