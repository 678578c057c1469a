import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import minidl as md
from minidl.cli import main
from tests.data.files import write_pictures, write_table
from tests.support.hub import use_weights
from tests.support.systems import needs_posix

NAMES = ("<script>", "=1+1", 'a"\x1b[2Jb')
NETWORK = """
import pathlib
from minidl import layers
pathlib.Path("ran").touch()
class Net(layers.Sequential):
    def __init__(self, width=8, num_classes=10):
        super().__init__(layers.Dense(width), layers.Dense(num_classes))
def narrow():
    return layers.Dense(2)
def broken(n):
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs a command that must end with `status`, and gives what it printed."""

    def run(line, status=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def records(output):
    return [json.loads(line) for line in output.splitlines()]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.addresses = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@needs_posix
@pytest.mark.thorough
def test_pictures_of_many_sizes_are_learnt_evaluated_and_predicted_and_odd_names_stay_text(command):
    write_pictures(Path("all/train"), NAMES, sizes=((120, 80), (90, 70), (33, 21)))
    write_pictures(Path("all/val"), NAMES, count=6, sizes=((13, 9),), seed=1)
    mislabelled = shutil.copy(f"all/val/{NAMES[0]}/0000.png", f"all/val/{NAMES[1]}/wrong.png")
    assert "images of 3×28×28" in (trained := command("train all --image-size 28 --epochs 8 --out run"))
    assert "augmented" in trained
    (result,) = records(command("evaluate run all --json"))
    assert [tuple(result["classes"][name].values())[:2] for name in NAMES] == [(2, 2), (2, 3), (2, 2)]
    assert result["accuracy"] == 6 / 7
    first, *others = records(command(f"predict run {mislabelled} all/train --json"))
    assert first == {"file": mislabelled, "class": NAMES[0], "probability": pytest.approx(0.75, abs=0.25)}
    assert [each["class"] for each in others] == [Path(each["file"]).parent.name for each in others]
    assert len(others) == 30
    for shown in (command("evaluate run all"), command("predict run all/val")):
        assert "<script>" in shown and "=1+1" in shown and r'a"\x1b[2Jb' in shown and "\x1b" not in shown
    page = Page("run/report.html")
    assert "script" not in page.tags
    assert set(NAMES) <= set(page.texts)
    assert [address[:22] for address in page.addresses] == ["data:image/png;base64,"]
    assert {mislabelled, "convolution, backward filter", "waiting for data"} <= set(page.texts)
    assert page.tags.count("polyline") == 2


def test_a_files_name_in_a_message_cannot_command_the_terminal(command):
    assert r"cannot read a\x1b[2Jb" in command("train a\x1b[2Jb", status=1)


@pytest.mark.thorough
def test_a_table_gets_the_tabular_network_and_its_own_split_is_found_again(command):
    write_table(Path("a.csv"))
    assert "model   tabular" in command("train a.csv --epochs 8")
    assert "accuracy 100.00% on 9 samples: the held-out part" in command("evaluate runs/1 a.csv")
    assert "left out 81 samples" in command(f"evaluate runs/1 {write_table(Path('b.csv'), count=120)}")
    Path("new.csv").write_text("name;Legs;tilt;mass\nx;7;0;6800\ny;7;0,001;5000\n")
    found = records(command("predict runs/1 new.csv --json"))
    assert [(each["file"], each["row"], each["class"]) for each in found] == [
        ("new.csv", 1, "fox"),
        ("new.csv", 2, "cat"),
    ]
    np.savez("new.npz", x=[[5900, 0, 7]])
    assert command("predict runs/1 new.npz").startswith("new.npz, row 1: dog ")
    write_pictures(Path("pictures"))
    for line, message in (
        ("predict runs/1 pictures", "trained on floats of shape (3,)"),
        ("predict runs/1 pictures", "got image files. Give it a table with the columns 'mass', "),
        ("evaluate runs/1 --label mass", "one of the model's features"),
        ("evaluate runs/1 --json gone.csv", "cannot read gone.csv"),
        ("predict runs/1 gone.csv", "no file gone.csv"),
        (f"evaluate runs/1 {write_table(Path('c.csv'), ('cat', 'dog', 'owl'))}", "class 'owl'"),
        ("evaluate pictures a.csv", "holds no run"),
        ("evaluate runs/1/checkpoint.safetensors a.csv", "does not describe its task"),
        ("export runs/1 runs/1/best.safetensors", "must end in .onnx"),
        ("train a.csv --augment", "not for a table"),
    ):
        assert message in command(line, status=1)


def test_a_users_code_runs_only_when_it_is_named(command):
    Path("net.py").write_text(NETWORK)
    command(f"train {write_table(Path('a.csv'))} --model net.py:Net --epochs 1 --device reference")
    Path("ran").unlink()
    lines = ("evaluate runs/1 a.csv", "predict runs/1 a.csv", "train --resume runs/1 --epochs 2")
    for line in (*lines, "export runs/1 a.onnx"):
        assert "never runs code that you did not name" in command(line, status=1)
    assert not Path("ran").exists()
    for line in lines:
        command(f"{line} --model net.py:Net")
    for name, message in (("narrow", "has 3 classes"), ("broken", "line 11, raised ZeroDiv"), ("No", "no class")):
        assert message in command(f"train a.csv --model net.py:{name}", status=1)


def in_onnx_runtime(path, inputs):
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {session.get_inputs()[0].name: inputs})
    powers = np.exp(logits - logits.max(1, keepdims=True))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return [classes[n] for n in logits.argmax(1)], (powers / powers.sum(1, keepdims=True)).max(1)


@pytest.mark.exhaustive
def test_photographs_are_fine_tuned_from_resnet_18_and_onnx_runtime_agrees_with_predict(command, monkeypatch):
    use_weights("resnet18", monkeypatch)
    write_pictures(Path("all"), count=15, sizes=((120, 80), (90, 70)))
    flags = "--image-size 32 --epochs 1 --batch-size 12 --device reference"  # One step does not repay compiling.
    assert "resnet18, pretrained" in command(f"train --pretrained all {flags}")
    found = records(command("predict runs/1 all/dog --json --device reference"))
    images = np.stack([md.data.read_image(each["file"], 32) for each in found])
    md.load(model := md.models.resnet18(3).to_device("reference").eval(), "runs/1/best.safetensors")
    mean, std = np.float32([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])[:, :, None, None]
    expected = [each["probability"] for each in found]
    np.testing.assert_allclose(md.ops.softmax(model((images - mean) / std)).numpy().max(1), expected, atol=1e-4)
    command("export runs/1 out.onnx")
    classes, probabilities = in_onnx_runtime("out.onnx", images)
    assert classes == [each["class"] for each in found]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_an_onnx_model_is_trained_further_and_exported_with_its_normalisation(command):
    md.onnx.export(md.layers.Sequential(md.layers.Dense(8), md.layers.ReLU(), md.layers.Dense(3)), (3,), "start.onnx")
    command(f"train {write_table(Path('a.csv'))} --model start.onnx --epochs 10 --lr 0.1")
    assert "accuracy 100.00%" in command("evaluate runs/1 a.csv")
    with pytest.raises(md.MinidlError, match="the model that the run began with"):
        md.training.open_run("runs/1").export("start.onnx")
    command("export runs/1 out.onnx")
    _, probabilities = in_onnx_runtime(
        "out.onnx", np.loadtxt("a.csv", "f4", delimiter=",", skiprows=1, usecols=range(3))
    )
    expected = [each["probability"] for each in records(command("predict runs/1 a.csv --json"))]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_moved_data_other_columns_and_absurd_values_are_named(command):
    write_table(Path("a.csv"))
    command("train a.csv --model dense --epochs 1 --out run --device reference")
    Path("a.csv").rename("b.csv")
    assert "a.csv, which has gone" in command(f"train --resume run --out {Path('run').resolve()}", 1)
    Path("c.csv").write_text("x,y\n1,2\n")
    assert "--label" not in command("predict run c.csv", 1)
    Path("c.csv").write_text("mass,tilt,legs\n5000,0,7\n5000,1e38,7\n")
    assert "overflows on " in command("predict run c.csv --json", 1)
    with pytest.raises(md.MinidlError, match="differ in shape"):
        md.training.open_run("run").predict([[1, 2, 3], [1]])
