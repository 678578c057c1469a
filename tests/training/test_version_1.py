"""Run folders as the first release wrote them. Beside each, expected.json has what that release made of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl import layers, training

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = {
    "table.csv": lambda: layers.Sequential(layers.Dense(4), layers.ReLU(), layers.Dense(2)),
    "photos": lambda: layers.Sequential(
        layers.Convolution(3, 4, stride=4), layers.BatchNorm(), layers.ReLU(), layers.Flatten(), layers.Dense(2)
    ),
}


@pytest.fixture(params=MODELS)
def run(request, in_an_empty_folder):
    """The data's path, a function that makes the model, and what is expected. The run is in the current folder."""
    shutil.copytree(FIXTURES / f"run-v1-{Path(request.param).stem}", ".", dirs_exist_ok=True)
    settings = json.loads(Path("settings.json").read_text("utf-8")) | {"data": str(Path(request.param).resolve())}
    Path("settings.json").write_text(json.dumps(settings), "utf-8")
    return request.param, MODELS[request.param], json.loads(Path("expected.json").read_text("utf-8"))


def test_it_predicts_and_evaluates_with_the_preprocessing_that_it_was_trained_with(run):
    data, model, expected = run
    classifier = training.open_run(".", model(), device="reference")
    errors = np.abs(classifier.predict(expected["inputs"]) - expected["probabilities"]).max(1)
    # Releases of Pillow decode a JPEG a grey level apart, for the first release of minidl too.
    allowed = [1e-4 if name.endswith(".jpg") else 1e-5 for name in expected["inputs"]] if data == "photos" else 1e-5
    assert (errors <= allowed).all(), errors
    for given in (None, data):
        result = classifier.evaluate(given)
        assert result.labels.tolist() == expected["held_out_labels"]
        assert result.predicted.tolist() == expected["held_out_predicted"]
        assert any("chosen on its held-out samples" in warning for warning in result._warnings())


@pytest.mark.parametrize("loaded", [False, True], ids=["from its path", "from a data set"])
def test_it_resumes_to_what_the_first_release_reached(run, loaded):
    data, model, expected = run
    data = md.data.load(data, label="grade" if data == "table.csv" else None) if loaded else None
    training.fit(data, model(), out=".", resume=True, device="reference", verbose=False)
    lines = list(map(json.loads, Path("metrics.jsonl").read_text("utf-8").splitlines()))
    for line, reached in zip(lines, expected["finished_metrics"], strict=True):
        assert {name: line[name] for name in reached} == pytest.approx(reached, rel=1e-4)
    classifier = training.open_run(".", model(), device="reference")
    np.testing.assert_allclose(classifier.predict(expected["inputs"]), expected["finished_probabilities"], atol=1e-4)
    assert classifier.evaluate().labels.tolist() == expected["held_out_labels"]


@pytest.mark.parametrize("run", ["table.csv"], indirect=True)
def test_its_training_samples_are_recognised_in_other_data(run):
    data, model, expected = run
    Path("fewer.csv").write_text("\n".join(Path(data).read_text("utf-8").splitlines()[:-1]), "utf-8")
    result = training.open_run(".", model(), device="reference").evaluate("fewer.csv")
    assert len(result.labels) + result.left_out == 24
    assert len(result.labels) <= len(expected["held_out_labels"])
