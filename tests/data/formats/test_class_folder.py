import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl.data import sources
from minidl.data.dataset import Reading
from minidl.data.formats import archives
from minidl.support.errors import FileError
from tests.data.files import write_pictures
from tests.support.systems import needs_posix


def read(folder, **options):
    return sources.read(folder, Reading(**options))


def test_sites_are_not_taken_for_classes(tmp_path):
    write_pictures(tmp_path, names=("site0/ants", "site1/ants", "site1/bees"))
    with pytest.raises(FileError, match="--label 1 for 'site0', 'site1', or --label 2 for 'ants', 'bees'"):
        md.data.load(tmp_path)
    samples = read(tmp_path, label="2", group="folder").training
    assert (samples.class_names, np.bincount(samples.labels).tolist()) == (("ants", "bees"), [20, 10])
    assert samples.groups.tolist() == ["site0"] * 10 + ["site1"] * 20
    assert read(tmp_path / "site1", label="2", classes=("ants", "bees")).training.class_names == ("ants", "bees")


@pytest.mark.parametrize("names", [("a/images", "b/images", "b/images"), ("a/p1", "a/p2", "b/p3")])
def test_subfolders_that_cannot_be_classes_raise_no_doubt(tmp_path, names):
    assert read(write_pictures(tmp_path, names, count=6)).training.class_names == ("a", "b")


@pytest.mark.parametrize("twin", ["ants ", " ants", "ants\u200b", "ants\xa0"])
@needs_posix
def test_folders_whose_names_look_alike_are_one_class(tmp_path, twin):
    with pytest.warns(UserWarning, match="are taken for one class"):
        samples = read(write_pictures(tmp_path, names=("ants", twin, "bees"), count=6)).training
    assert (samples.class_names, np.bincount(samples.labels).tolist()) == (("ants", "bees"), [4, 2])


def test_the_parts_may_lie_inside_the_classes(tmp_path):
    found = read(write_pictures(tmp_path, names=("a/train", "b/train", "b/test"), count=6))
    assert (found.training.labels.tolist(), found.held_out.class_names) == ([0, 0, 1, 1], ("b",))


def test_a_mask_beside_its_image_is_no_sample(tmp_path):
    (write_pictures(tmp_path) / "cat/0000_mask.png").write_bytes((tmp_path / "cat/0000.png").read_bytes())
    with pytest.warns(UserWarning, match="1 × masks beside their images"):
        assert len(read(tmp_path).training) == 30


def test_a_pattern_finds_groups_in_the_files_names(tmp_path):
    assert set(read(write_pictures(tmp_path), group="^00(.)").training.groups) == {"0", "1", "2"}
    with pytest.raises(FileError, match=r"0000\.png has no 'patient' in its name"):
        read(tmp_path, group="patient")


def test_a_zip_is_unpacked_only_into_its_own_folder_and_within_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path / "cache"))
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../../up.txt", bytes(10**6))
        archive.writestr("cat\\a.png", "")
    with monkeypatch.context() as patch, pytest.raises(FileError, match="claims to hold 2 files"):
        patch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
        archives.unpacked(path)
    with monkeypatch.context() as patch, pytest.raises(FileError, match=r"cannot unpack .* into .*MINIDL_CACHE_DIR"):
        patch.setenv("MINIDL_CACHE_DIR", str(path))
        archives.unpacked(path)
    folder = archives.unpacked(path)
    assert {file for file in tmp_path.rglob("*") if file.is_file()} == {path, folder / "up.txt", folder / "cat/a.png"}
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FileError, match=r"cannot unpack .*a\.zip"):
        md.data.load(path)


@pytest.mark.parametrize("layout", ["pets/{}", "pets/pets/{}", "{0}/{0}"])
def test_folders_round_the_data_are_looked_through(tmp_path, layout):
    for part, count in (("train", 9), ("test", 3)):
        write_pictures(tmp_path / "all" / layout.format(part), count=count, seed=count)
    (tmp_path / "all/README.txt").touch()
    for source in (tmp_path / "all", shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")):
        found = read(source)
        assert (found.training.class_names, len(found.training), len(found.held_out)) == (("cat", "dog", "fox"), 9, 3)


def test_the_only_folder_is_a_class_if_the_model_knows_it(tmp_path):
    write_pictures(tmp_path, names=("cat/a", "cat/b", "cat/c"), count=3)
    assert read(tmp_path, classes=("cat", "dog")).training.class_names == ("cat",)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_name_its_encoding_keeps_its_accents(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path / "cache"))
    name = "Bären".encode(encoding)
    write_pictures(tmp_path / "all", names=("@" * len(name), "dog"), count=2)
    path = Path(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "all"))
    path.write_bytes(path.read_bytes().replace(b"@" * len(name), name))
    found = read(path)
    assert (found.origin, found.training.class_names) == ("a.zip", ("Bären", "dog"))
    assert ("read as code page 437" in "".join(found.notes)) == (encoding == "cp437")


@pytest.mark.parametrize(("name", "advice"), [("a.png", "need labels"), ("x.npy", "savez"), ("a.csv", "give its file")])
def test_a_folder_that_is_no_data_set_is_told_what_it_lacks(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(FileError, match=advice):
        md.data.load(tmp_path)


def test_parts_whose_images_have_no_labels_are_not_learnt_as_classes(tmp_path):
    write_pictures(tmp_path, names=["Train", "test", "val"], count=9)
    with pytest.raises(FileError, match=r"seem to be parts.*--label 1"):
        read(tmp_path)
    assert read(tmp_path, label="1").training.class_names == ("Train", "test", "val")


def test_an_image_in_two_classes_is_named(tmp_path):
    write_pictures(tmp_path)
    shutil.copy(tmp_path / "cat/0000.png", tmp_path / "dog/copy.png")
    with pytest.warns(UserWarning, match=r"1 of the images repeat .*0000\.png \(cat\) and .*copy\.png \(dog\)"):
        md.data.load(tmp_path)
