import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xlsxwriter

import minidl as md
from minidl import training
from minidl.cli import main
from minidl.training.checkpointer import Checkpointer
from minidl.training.preparations.table_encoding import Encoder, fitted_category, fitted_number

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

ON_THE_HOST = {"device": "reference", "verbose": False}
QUICKLY = {"epochs": 16, "batch_size": 128}


def write(path, **columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def birds(count, seed=0):
    """A bird is heavy if most of four things hold, each in a column of another kind."""
    draws = np.random.default_rng(seed)
    mass, day = draws.normal(4000, 500, count).round(), draws.integers(0, 700, count)
    island, ringed = draws.choice(["Dream", "11th", "Biscoe"], count), draws.random(count) < 0.5
    votes = np.sum([mass > 4000, island == "Dream", ringed, day > 350], 0)
    return {
        "mass": mass,
        "island": island,
        "ringed": np.where(ringed, "TRUE", "FALSE"),
        "seen": np.datetime64("2007-01-01") + day,
        "wing": np.where(draws.random(count) < 0.3, "NA", draws.normal(size=count).round(2).astype(str)),
        "label": np.where(votes >= 2, "heavy", "light"),
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("birds")
    return training.fit(write(folder / "a.csv", **birds(400)), out=folder / "run", **QUICKLY, **ON_THE_HOST)


def test_every_kind_of_column_is_learnt_from(model):
    assert model.evaluate(write("new.csv", **birds(300, seed=1))).accuracy > 0.93  # Any three columns give under 0.85.


def test_every_row_gets_an_answer_and_those_unlike_the_training_rows_are_marked(model):
    rows = ["4100,Dream,yes,2008-06-01,", ",Dream,yes,2008-06-01,1", "4.1,Dream,yes,1.6.2008,1", "4100,Mars,yes,soon,1"]
    Path("new.csv").write_text("\n".join(["mass,island,ringed,seen,wing", *rows]))
    with pytest.warns(UserWarning, match="2 of 4 predictions"):
        expected = model.predict("new.csv")
    assert main(["predict", str(model.run), "new.csv", "--out", "out.csv", "--device", "reference"]) == 0
    written = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    np.testing.assert_allclose([float(row["probability of heavy"]) for row in written], expected[:, 0], rtol=1e-5)
    assert [row["prediction"] for row in written[:3]] == ["heavy"] * 3
    assert [row["remark"] for row in written] == [
        "",
        "",
        "mass is far outside the training range",
        "seen: 'soon' is not clearly a date; island has a category that the model does not know",
    ]


@pytest.mark.filterwarnings("ignore:.*may not be reliable")
def test_the_exported_model_carries_the_encoding_and_describes_its_input(model):
    runtime = pytest.importorskip("onnxruntime")
    model.export("birds.onnx")
    session = runtime.InferenceSession("birds.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["roles"]) == ["number", "category", "boolean", "date", "number"]
    dream = json.loads(metadata["categories"])["island"]["dream"]
    rows = np.float32([[3900, dream, 0, 13900, np.nan], [np.nan, -1, 1, 13600, 0.5]])
    (logits,) = session.run(None, {session.get_inputs()[0].name: rows})
    cells = [[3900, None], ["Dream", "Mars"], [False, True], ["2008-01-22", "2007-03-28"], [None, 0.5]]
    expected = model.predict(pa.table(cells, json.loads(metadata["columns"])))
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*may not be reliable")
@pytest.mark.thorough
def test_the_encoding_knows_only_the_training_rows_and_takes_a_data_sets_arrays():
    kinds = np.array(["b", "c", "d", "a"])[[*[0, 1, 2] * 10, 3]]
    write("a.csv", kind=kinds, x=np.arange(31) / 2, label=["yes", "no", "no"] * 10 + ["no"])
    splits = (md.data.load("a.csv", seed=seed) for seed in range(100))
    dataset = next(each for each in splits if 15 in each.held_out.inputs[:, 1])
    model = training.fit(dataset, out="run", epochs=2, **ON_THE_HOST)
    kind, x = json.loads(Path("run/settings.json").read_text())["description"]["preparation"]["features"]
    assert (kind["categories"], x["range"][1]) == (["b", "c", "d"], dataset.training.inputs[:, 1].max())
    by_file = model.predict("a.csv")[(dataset.held_out.inputs[:, 1] * 2).astype(int)]
    np.testing.assert_allclose(model.predict(dataset.held_out.inputs), by_file, rtol=1e-5)
    other = md.data.load("a.csv", held_out=write("b.csv", kind=["d", "z"], x=[0.1, 0.2], label=["no", "yes"]))
    assert other.held_out.inputs[:, 0].tolist() == [3, -1]


def test_an_interrupted_run_resumes_to_the_same_bits(monkeypatch):
    options = {"epochs": 2, "batch_size": 32, "deterministic": True, "save_every": 0, **ON_THE_HOST}
    whole = training.fit(write("a.csv", **birds(100)), out="whole", **options)
    after_step = Checkpointer.after_step

    def interrupt(checkpointer):
        after_step(checkpointer)
        if (checkpointer.trainer.progress.epoch, checkpointer.trainer.progress.steps) == (2, 1):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "after_step", interrupt)
        training.fit("a.csv", out="broken", **options)
    resumed = training.fit(out="broken", resume=True, **ON_THE_HOST)
    for found, expected in zip(resumed.model.parameters(), whole.model.parameters(), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_noise_with_an_identifier_and_sorted_by_class_scores_as_chance():
    def table(path, seed):
        noise = {f"x{n}": column for n, column in enumerate(np.random.default_rng(seed).normal(size=(5, 300)))}
        return write(path, sample_id=range(300), entry=range(500, 800), **noise, label=["a"] * 150 + ["b"] * 150)

    model = training.fit(table("a.csv", 0), out="run", epochs=3, batch_size=128, **ON_THE_HOST)
    assert model.evaluate(table("b.csv", 1)).accuracy < 0.6


def test_a_skewed_price_is_learnt_among_many_idle_columns():
    def table(path, seed):
        x = np.random.default_rng(seed).normal(size=(20, 300))
        price = np.exp(12 + 0.5 * x[0] + 0.4 * (x[1] > 0)).round()
        return write(path, **{f"x{n}": column.round(3) for n, column in enumerate(x)}, price=price)

    model = training.fit(table("a.csv", 0), label="price", out="run", **QUICKLY, **ON_THE_HOST)
    assert model.task == "regression"
    assert model.evaluate(table("b.csv", 1)).metrics["r2"] > 0.9


def test_a_gap_and_an_unknown_category_are_encoded_as_the_average(device):
    features = [
        fitted_number("x", "number", np.float32([0, 2, 4, np.nan]), ramps=2),
        fitted_category("kind", np.float32([0, 2, 2, 2]), ["a", "b", "c"], most=9),
    ]
    rows = md.tensor(np.float32([[3, 2], [np.nan, -1]]), device=device)
    height = 2.4 / 2**0.5
    expected = [[(3 / 8) ** 0.5, height / 3, height / 6, -0.25, -0.25, 0.25], [0, 0, 0, 0.75, 0, 0]]
    np.testing.assert_allclose(md.compile(Encoder(features, bounded=False))(rows).numpy(), expected, atol=1e-4)


@pytest.mark.gpu
def test_a_table_trains_on_a_gpu():
    model = training.fit(write("a.csv", **birds(400)), out="run", device="cuda", deterministic=True, verbose=False)
    assert model.evaluate(write("new.csv", **birds(300, seed=1))).accuracy > 0.93


def percentages(name, values):
    """Write a feature and a label in percent, as a workbook stores them or as the CSV file saved from it has them."""
    if name.endswith(".csv"):
        return write(name, share=[f"{100 - x}%" for x in values], label=[f"{x}%" for x in values])
    with xlsxwriter.Workbook(name) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["share", *((100 - values) / 100)])
        sheet.write_column("B1", ["label", *(values / 100)])
    return name


@pytest.mark.parametrize(("own", "other"), [(".csv", ".xlsx"), (".xlsx", ".csv")])
def test_percentages_get_the_same_score_in_a_workbook_and_in_a_csv_file(own, other):
    values = np.random.default_rng(0).permutation(np.arange(5, 95))
    source, model = percentages(f"old{own}", values[:50]), md.layers.Dense(1)
    classifier = training.fit(source, model, task="regression", epochs=1, out="run", **ON_THE_HOST)
    expected = classifier.evaluate(percentages(f"new{own}", values[50:]))
    found = classifier.evaluate(path := percentages(f"new{other}", values[50:]))
    np.testing.assert_allclose([found.labels, found.predicted], [expected.labels, expected.predicted], rtol=1e-5)
    loaded = classifier.evaluate(md.data.load(path, task="regression"))
    assert set(loaded.labels.tolist()) < set(found.labels.tolist())
