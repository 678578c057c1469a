from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidl import training
from minidl.data import sources
from minidl.data.dataset import Reading
from minidl.support.errors import FileError

# Each patient has four images, so a table that is read without groups rightly brings this warning.
pytestmark = pytest.mark.filterwarnings("ignore:.*only 6 values of 'patient'")

COUNT = 24


def write(folder, cell="{:03}.png", images="images", table="labels.csv", label=lambda n: "ab"[n % 2]):
    (folder / images).mkdir(parents=True, exist_ok=True)
    rows = ["name,width,patient,label"]
    for n in range(COUNT):
        Image.new("L", (8, 8), 10 * n).save(folder / images / f"{n:03}.png")
        rows.append(f"{cell.format(n)},{100 + n * 7 % 11},p{n // 4},{label(n)}")
    (folder / table).write_text("\n".join(rows))
    return folder


def read(source, **options):
    return sources.read(source, Reading(**options))


@pytest.mark.parametrize("given", ["", "labels.csv"], ids=["the folder", "the table"])
@pytest.mark.parametrize("cell", ["images/{:03}.png", "images\\{:03}.png", "{:03}.png", "{:03}.JPG", "{:03}", "{}"])
def test_a_table_names_its_images_with_or_without_their_folder_and_suffix(tmp_path, cell, given):
    samples = read(write(tmp_path, cell) / given).training
    np.testing.assert_array_equal(samples.images[:, 0, 0, 0], 10 * np.arange(COUNT))
    assert samples.labels.tolist() == [0, 1] * (COUNT // 2)


def test_images_can_have_several_labels_and_groups(tmp_path):
    samples = read(write(tmp_path, label=lambda n: ("a", "a;b", "b;c")[n % 3]), group="patient").training
    assert (samples.task, samples.class_names, len(set(samples.groups))) == ("multilabel", ("a", "b", "c"), 6)


def test_a_quantity_is_learnt_from_images(tmp_path):
    folder = write(tmp_path / "data", "{:03}", label=lambda n: 1000 + 2.5 * n)
    model = training.fit(folder, "dense", out=tmp_path / "run", device="cpu", verbose=False)
    assert model.task == "regression"
    assert model.evaluate().metrics["r2"] > 0.9


@pytest.mark.parametrize("layout", [("{}", "{}.csv"), ("{}/images", "{}/labels.csv")], ids=["beside", "inside"])
def test_each_part_may_have_a_table_and_one_without_labels_is_pointed_out(tmp_path, layout):
    for part in ("train", "val", "test"):
        write(tmp_path, "{:03}", *(each.format(part) for each in layout))
    (tmp_path / layout[1].format("test")).write_text("name\n000")
    with pytest.warns(UserWarning, match="passed over the test part"):
        found = read(tmp_path)
    assert [Path(part.files[0]).relative_to(tmp_path).parts[0] for part in found[:2]] == ["train", "val"]


def test_a_row_without_an_image_is_an_error_and_an_image_without_a_row_is_counted(tmp_path):
    (write(tmp_path, "{:03}") / "images/005.png").rename(tmp_path / "images/x.png")
    with pytest.raises(FileError, match=r"row 7 of .* names the image '005'"):
        read(tmp_path)
    with pytest.warns(UserWarning, match=r"skipped 1 of 24|passed over 1 images .*x\.png") as caught:
        assert len(read(tmp_path, skip_damaged=True, group="patient").training) == COUNT - 1
    assert len(caught) == 2


def test_a_folder_never_trains_on_the_other_columns_of_a_table_that_names_no_images(tmp_path):
    with pytest.raises(FileError, match=r"no column of .* names the images"):
        read(write(tmp_path, "other{}"))


def test_a_large_folder_with_no_images_is_not_searched_to_its_end_for_a_guess(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (table := tmp_path / "a.csv").write_text("x,label\n1.5,a\n2.5,b\n")
    visited = []

    def many_files(folder):
        for number in range(100_000):
            visited.append(number)
            yield str(folder / f"{number}.js")

    monkeypatch.setattr("minidl.data.table.image_names.files_in", many_files)
    assert sources.read(table).training.files is None
    assert 0 < len(visited) <= 1000
