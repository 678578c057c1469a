"""Run folders of version 2. Beside each, expected.json has what the code that wrote it made of it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from minidl import layers, training
from minidl.support.errors import FileError
from tests.training.test_version_1 import FIXTURES, MODELS

pytestmark = [pytest.mark.usefixtures("in_an_empty_folder"), pytest.mark.filterwarnings("ignore:.*not be reliable")]


def unpacked(kind):
    shutil.copytree(FIXTURES / f"run-v2-{kind}", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text("utf-8"))


def test_a_tables_run_predicts_and_knows_its_split_its_rows_and_its_groups():
    expected = unpacked("table")
    classifier = training.open_run(".", device="reference")
    np.testing.assert_allclose(classifier.predict("table.csv"), expected["predictions"], rtol=1e-4)
    assert classifier.evaluate("table.csv").labels.tolist() == expected["held_out_labels"]
    text = "\n".join(Path("table.csv").read_text("utf-8").splitlines()[:-1])
    # In the first only the rows are known, and in the second only the groups.
    for other in (re.sub(r",s(\d)", r",t\1", text), text.replace("-15", "-16")):
        Path("other.csv").write_text(other, "utf-8")
        assert classifier.evaluate("other.csv").labels.tolist() == expected["held_out_labels"]
    shutil.copy("best.safetensors", "seen.safetensors")
    with pytest.raises(FileError, match=r"seen\.safetensors is damaged"):
        classifier.evaluate("other.csv")


def test_a_run_on_photographs_predicts_evaluates_and_resumes():
    expected, model = unpacked("photos"), MODELS["photos"]
    shutil.copytree(FIXTURES / "run-v1-photos" / "photos", "photos")
    classifier = training.open_run(".", model(), device="reference")
    np.testing.assert_allclose(classifier.predict(expected["inputs"]), expected["predictions"], atol=1e-4)
    assert classifier.evaluate("photos").labels.tolist() == expected["held_out_labels"]
    classifier = training.fit("photos", model(), out=".", resume=True, device="reference", verbose=False)
    np.testing.assert_allclose(classifier.predict(expected["inputs"]), expected["finished_predictions"], atol=1e-3)


def partly_frozen():
    return layers.Sequential(layers.Dense(2).freeze(), layers.Dense(1))


def test_a_run_on_percentages_with_a_frozen_layer_predicts_evaluates_and_resumes():
    expected = unpacked("percentages")
    classifier = training.open_run(".", partly_frozen(), device="reference")
    np.testing.assert_allclose(classifier.predict("table.csv"), expected["predictions"], rtol=1e-4)
    assert classifier.evaluate("table.csv").labels.tolist() == expected["held_out_labels"]
    classifier = training.fit("table.csv", partly_frozen(), out=".", resume=True, device="reference", verbose=False)
    np.testing.assert_allclose(classifier.predict("table.csv"), expected["finished_predictions"], rtol=1e-4)
