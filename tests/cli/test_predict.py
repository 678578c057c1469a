import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidl import MinidlError, training
from minidl.cli import main
from tests.data.files import write_pictures, write_table

pytestmark = pytest.mark.filterwarnings("default")

NETWORKS = """
from minidl import layers
def linear(classes):
    return layers.Sequential(layers.Flatten(), layers.Dense(classes))
def pixelwise(classes):
    return layers.Convolution(classes, 1)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command with a small model. It must end with `status`, and gives what it printed on both streams."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NETWORKS)

    def run(line, status=0, model="linear"):
        found, printed = main([*line.split(), f"--model=net.py:{model}", "--device=reference"]), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_a_file_that_cannot_be_read_is_named_and_does_not_stop_the_rest(command, monkeypatch):
    monkeypatch.setattr("minidl.training.predicting.BATCH_SIZE", 2)
    monkeypatch.setattr("minidl.data.loader.BLOCK_BATCHES", 1)
    command(f"train {write_pictures(Path('all'))} --epochs 3 --out run")
    shutil.copytree("all/dog", "new")
    Path("new/0004.jpg").write_bytes(b"no image")
    Path("new/notes.pdf").touch()
    out, err = command("predict run new gone.png all/cat/0000.png --json --out out.csv", status=1)
    records = list(map(json.loads, out.splitlines()))
    expected = ["dog", None, *["dog"] * 9, None, "cat"]
    assert (
        [record.get("class") for record in records]
        == [row["prediction"] or None for row in rows("out.csv")]
        == expected
    )
    assert [row["file"] for row in rows("out.csv")] == [record["file"] for record in records]
    assert "no file gone.png" in records[-2]["error"] == rows("out.csv")[-2]["remark"]
    assert "1 × .pdf" in err
    assert "2 of 13 samples got no prediction" in err
    late = command("predict run all/cat gone.png all/dog/0001.jpg --json", status=1).out.splitlines()
    assert [json.loads(line).get("class") for line in late][-4:] == ["cat", "cat", None, "dog"]
    assert len(late) == len(list(Path("all/cat").iterdir())) + 2


def test_a_quantity_is_guessed_scored_and_written_back_beside_the_users_own_cells(command):
    areas = np.random.default_rng(0).uniform(30, 200, 150).round(1)
    houses = (f"H{n},{area},{n % 7},\x1b[2J{n % 2},{round(9e4 + 2e3 * area)}" for n, area in enumerate(areas))
    Path("a.csv").write_text("\n".join(["house id,area,agent,kind\x1b[2J,price", *houses]))
    out, _ = command("train a.csv --label price --ignore agent --epochs 15 --lr 0.1 --out run")
    for told in ("label   price", "task    regression", "number: area", "ignored: agent", "identifier: house id"):
        assert told in out
    assert r"category: kind\x1b[2J" in out
    assert "\x1b" not in out
    result = json.loads(command("evaluate run --json").out)
    assert result["interval"][1] >= result["r2"] > 0.95
    assert result["mae"] <= result["rmse"] < result["baseline"]["rmse"] / 4
    assert "(house id H" in Path("run/report.html").read_text("utf-8")
    Path("new.csv").write_text("note,kind\x1b[2J,area\n007,\x1b[2J0,100\nb,\x1b[2J1,\nc,\x1b[2J1,100000\n")
    assert "1 of 3 predictions may not be reliable" in command("predict run new.csv --out out.csv").err
    first, gap, absurd = rows("out.csv")
    assert (first["note"], first["area"], first["remark"]) == ("007", "100", "")
    assert float(first["prediction"]) == pytest.approx(290_000, rel=0.05)
    assert gap["prediction"]
    assert "outside the training range" in absurd["remark"]
    assert "is an input" in command("predict run new.csv --out new.csv", status=1).err
    assert "one table at a time" in command("predict run new.csv a.csv --out out.csv", status=1).err


def test_masks_are_written_at_each_images_own_size_and_replace_no_file(command):
    bright = np.random.default_rng(0).random((30, 8, 8)) > 0.5
    for folder, pixels in (("all/images", bright * 200 + 20), ("all/masks", bright * 255)):
        Path(folder).mkdir(parents=True)
        for number, image in enumerate(pixels.astype(np.uint8)):
            Image.fromarray(image).save(f"{folder}/{number}.png")
    command("train all --epochs 8 --lr 0.3 --no-augment --out run", model="pixelwise")
    Path("new").mkdir()
    halves = np.broadcast_to(np.arange(16) < 8, (12, 16))
    for name in ("a.png", "a.bmp"):
        Image.fromarray((halves * 200 + 20).astype(np.uint8)).save(f"new/{name}")
    command("predict run new --out masks", model="pixelwise")
    for name in ("a.png.png", "a.bmp.png"):
        with Image.open(f"masks/{name}") as mask:
            np.testing.assert_array_equal(mask, halves * 255)
    assert "is there already" in command("predict run all/images --out all/masks", 1, "pixelwise").err


def test_a_row_whose_image_is_missing_and_a_zip_of_images_get_their_answers(command):
    files = sorted(write_pictures(Path("all"), count=9).glob("*/*"))
    Path("a.csv").write_text("\n".join(["file,label", *(f"{file},{file.parent.name}" for file in files)]))
    command("train a.csv --epochs 1 --out run")
    files[1].unlink()
    assert "1 of 9 samples got no prediction" in command("predict run a.csv --out out.csv", status=1).err
    assert [bool(row["prediction"]) for row in rows("out.csv")] == [True, False, *[True] * 7]
    shutil.make_archive("new", "zip", "all")
    lines = command("predict run new.zip").out.splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        str(Path("new.zip", *file.parts[1:])) for file in files if file.exists()
    ]


@pytest.mark.parametrize("sample", [(3,), (2, 40), (1, 16, 16)], ids=["features", "signals", "float images"])
def test_a_row_of_an_array_that_is_not_finite_does_not_stop_the_rest(command, sample):
    x = np.random.default_rng(0).normal(size=(30, *sample))
    np.savez("a.npz", x=x, y=np.arange(30) % 2)
    command("train a.npz --epochs 1 --no-augment --out run")
    classifier = training.open_run("run", "net.py:linear", device="reference")
    new, expected = x[:4].copy(), classifier.predict(x[:4])
    new[0].flat[1], new[2].flat[2], expected[[0, 2]] = np.nan, np.inf, np.nan
    np.savez("new.npz", x=new)
    assert "2 of 4 samples got no prediction" in command("predict run new.npz --out out.csv", status=1).err
    assert [(row["row"], bool(row["prediction"]), "NaN" in row["remark"]) for row in rows("out.csv")] == [
        (str(n + 1), n % 2 == 1, n % 2 == 0) for n in range(4)
    ]
    np.save("new.npy", new)
    for given in (new, "new.npz", "new.npy"):
        with pytest.warns(UserWarning, match="2 of 4 samples get NaN .* index 0: it has NaN"):
            np.testing.assert_allclose(classifier.predict(given), expected, atol=1e-6)
    with pytest.raises(MinidlError, match="gets no prediction, as it has NaN"):
        classifier.predict(new[::2])
    np.save("new.npy", new.astype(object))
    assert "no array of numbers" in command("predict run new.npy", status=1).err


def test_a_tables_model_takes_nan_in_an_array_for_a_gap(command):
    Path("a.csv").write_text("\n".join(["a,b,label", *(f"{n % 7},{n / 9},{'xy'[n % 2]}" for n in range(30))]))
    command("train a.csv --epochs 1 --out run")
    classifier = training.open_run("run", "net.py:linear", device="reference")
    Path("new.csv").write_text("a,b\n,1.5\n")
    with pytest.warns(UserWarning, match="index 1: it has an infinity"):
        gap, infinite = classifier.predict(np.array([[np.nan, 1.5], [np.inf, 1.5]]))
    np.testing.assert_allclose(gap, classifier.predict("new.csv")[0])
    assert np.isnan(infinite).all()


def test_a_zipped_table_is_read_as_the_table(command, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", "cache")
    with zipfile.ZipFile("a.csv.zip", "w") as archive:
        archive.writestr("a.csv", "x,label\n" + "".join(f"{n / 8},{'aé'[n > 9]}\n" for n in range(20)))
        archive.writestr("README.txt", "Measured by us.")
    command("train a.csv.zip --epochs 1 --out run")
    assert f"20 predictions for {Path('a.csv.zip/a.csv')}" in command("predict run a.csv.zip --out out.csv").out
    assert [row["label"] for row in rows("out.csv")] == ["a"] * 10 + ["é"] * 10


@pytest.mark.parametrize("data", ["all", "all/labels.csv"])
def test_predictions_never_replace_the_table_that_was_trained_on(command, data):
    images = sorted(write_pictures(Path("all/images"), count=9).glob("*/*"))
    labels = "file,label\n" + "".join(f"{path.name},{path.parent.name}\n" for path in images)
    Path("all/labels.csv").write_text(labels)
    Path("all/~$labels.xlsx").touch()  # Excel keeps this beside a workbook that is open.
    command(f"train {data} --epochs 1 --out run")
    assert "the training data" in command("predict run all/images --out all/labels.csv", status=1).err
    assert Path("all/labels.csv").read_text() == labels


def test_weights_that_hold_nan_are_blamed_and_not_the_data(command):
    command(f"train {write_table(Path('a.csv'))} --epochs 1 --out run")
    for name, line in (("best", "predict run a.csv"), ("checkpoint", "train --resume run --epochs 2")):
        path = Path(f"run/{name}.safetensors")
        path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)
        assert f"{path} is damaged" in command(line, status=1).err
