import io
import zipfile

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl.data import sources
from minidl.support.errors import ArgumentError, FileError, ShapeError
from tests.data.files import stripes, write_pictures

IMAGES, LABELS = stripes(30)


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("X", "y", "Xtest", "Ytest"),
    ],
)
def test_the_usual_names_in_an_npz_file_are_recognised(tmp_path, names):
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(names, (IMAGES, LABELS, IMAGES[:4], LABELS[:4]), strict=True)))
    dataset = md.data.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(dataset.training.images, IMAGES[:, None], strict=True)
    assert dataset.held_out.labels.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (LABELS[:, None], ("0", "1", "2")),
        (np.eye(3)[LABELS], ("0", "1", "2")),
        (LABELS * 6.0 - 1, ("-1", "5", "11")),
        ([["a", "b", "c"][n] for n in LABELS], ("a", "b", "c")),
    ],
)
def test_labels_may_be_numbers_names_or_one_hot(labels, names):
    samples = sources.read((IMAGES, labels)).training
    assert (samples.labels.tolist(), samples.class_names) == (LABELS.tolist(), names)


def test_an_npz_file_with_a_pickle_a_false_header_or_other_names_is_refused(tmp_path):
    def refused(message):
        with pytest.raises(FileError, match=message):
            md.data.load(path)

    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS.astype(object))
    refused("is a pickle")
    np.savez(path, pictures=IMAGES, kinds=LABELS)
    refused("holds pictures, kinds. Name its arrays")
    path.write_bytes(path.read_bytes()[:-30])
    refused("is damaged")
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(claim := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, claim.getvalue() + b"abc")
    refused("claims 1,000,000,000,000 bytes, but holds 3")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((IMAGES, LABELS[1:]), r"30 samples, .* shape \(29,\)"),
        ((np.array([[1], [np.nan]]), [0, 1]), "NaN or infinity in row 1"),
        ((LABELS, LABELS), "should be numbers"),
        (list(IMAGES), r"item 0 of the list should be \(input, label\)"),
        ([], "is empty"),
        ({"x": IMAGES}, "the data is a folder"),
    ],
)
def test_arrays_that_make_no_data_set_are_refused(source, message):
    with pytest.raises(ArgumentError, match=message):
        md.data.load(source)


def test_an_object_is_read_when_needed_and_its_images_may_differ_in_size():
    class Own:
        def __len__(self):
            return 30

        def __getitem__(self, n):
            return Image.fromarray(IMAGES[n]).resize((24, 16)) if n == 7 else IMAGES[n], LABELS[n]

    dataset = md.data.load(Own(), held_out=(IMAGES[:3], LABELS[:3]))
    assert dataset.training.labels.tolist() == LABELS.tolist()
    np.testing.assert_array_equal(dataset.training.images[:7, 0], IMAGES[:7])
    assert np.abs(dataset.training.images[7, 0] - IMAGES[7].astype(int)).mean() < 25
    with pytest.raises(ShapeError, match=r"sample 2 is float32 of shape \(3,\)"):
        np.asarray(sources.read([([1, 2], 0), ([3, 4], 1), ([5, 6, 7], 0)]).training.inputs)


def test_inputs_may_be_the_paths_of_images(tmp_path):
    folder = sources.read(write_pictures(tmp_path)).training
    for source in ((list(folder.files), folder.labels), list(zip(folder.files, folder.labels, strict=True))):
        np.testing.assert_array_equal(sources.read(source).training.images, folder.images)


def test_a_part_of_a_data_set_is_a_source(tmp_path):
    part = md.data.load(write_pictures(tmp_path)).training
    dataset = md.data.load(part.take(slice(3, None)), held_out=part.take(slice(3)))
    assert [*dataset.held_out.files, *dataset.training.files] == list(part.files)


def test_a_memory_mapped_array_stays_on_disk_through_a_split(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    mapped, in_memory = (md.data.load((np.load(tmp_path / "x.npy", mode), LABELS)).training for mode in ("r", None))
    assert not isinstance(mapped.inputs, np.ndarray)
    np.testing.assert_array_equal(mapped.images, in_memory.images, strict=True)


def test_cifar_10s_batches_are_read_and_checked(tmp_path):
    records = np.random.default_rng(0).integers(0, 256, (3, 4, 3073), np.uint8)
    records[..., 0] %= 10
    for name, batch in zip(("data_batch_1", "data_batch_2", "test_batch"), records, strict=True):
        batch.tofile(tmp_path / f"{name}.bin")
    dataset = md.data.load(tmp_path)
    assert (len(dataset.training), dataset.training.class_names[9]) == (8, "truck")
    assert dataset.held_out.labels.tolist() == records[2, :, 0].tolist()
    assert dataset.training.images[5, 2, 1, 3] == records[1, 1, 1 + 2 * 1024 + 32 + 3]
    for content, message in ((records[0].tobytes()[1:], "12,291 bytes"), (b"\x0a" * 3073, "the label 10")):
        (tmp_path / "test_batch.bin").write_bytes(content)
        with pytest.raises(FileError, match=message):
            md.data.load(tmp_path)


@pytest.mark.parametrize("shape", [(6, 8, 12), (8, 12, 6)])
def test_images_may_have_many_bands_first_or_last(shape):
    images = np.random.default_rng(0).random((10, *shape))
    assert md.data.load((images, np.arange(10) % 2)).training.inputs.shape[1:] == (6, 8, 12)


def test_numbers_in_an_array_of_objects_are_numbers():
    values = (np.arange(120).reshape(40, 3) % 7 / 2).astype(object)
    samples = sources.read((values[:, :2], values[:, 2])).training
    assert samples.task == "regression"
    np.testing.assert_array_equal(np.c_[samples.inputs, samples.labels], values.astype("float32"), strict=True)
