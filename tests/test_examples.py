import importlib
import re
import runpy
from pathlib import Path

import pytest

from tests.models.published import publish
from tests.support.hub import use_weights

pytestmark = pytest.mark.thorough

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(device, capsys, monkeypatch):
    """Runs an example as if `device` were the best there is, and gives what it printed."""
    monkeypatch.setattr("minidl.device", lambda: device)

    registry = importlib.import_module("minidl.core.device")
    monkeypatch.setattr(registry, "_opened", dict(registry._opened))
    monkeypatch.setattr(registry, "_registered", [])

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(rf"^{label}: (\S+)$", output, re.MULTILINE)[1])


def test_the_model_from_layers_learns_and_is_loaded_back(run):
    output = run("model_from_layers.py")
    assert figure("trained accuracy", output) == figure("loaded accuracy", output) > 0.7


def test_forward_and_backward_by_hand_fit_the_curve(run):
    output = run("forward_and_backward.py")
    assert figure("loss at step 300", output) < figure("loss at step 0", output) / 5


def test_a_run_that_switches_devices_follows_one_that_stays(run, device):
    output = run("switch_devices.py")
    assert ("reference" if device == "cpu" else device.name) in output
    assert figure("largest difference", output) < 1e-3


def test_the_four_preferences_agree_and_keep_their_limits(run):
    output = run("workspace_preferences.py")
    rows = [line.split() for line in output.splitlines()[1:-1]]
    assert len(rows) == 12
    assert [int(row[2]) for row in rows if row[0] == "no_workspace"] == [0, 0, 0]
    assert max(int(row[2]) for row in rows if row[0] == "limited_workspace") <= 2**18
    assert {row[3] for row in rows if row[0] == "autotune"} == {"measured"}
    assert figure("largest difference", output) < 1e-4


def test_a_users_solver_on_a_users_device_is_checked_timed_and_used(run):
    output = run("own_solver.py")
    assert "heuristic: pointwise matmul" in output
    assert "measured" in output
    assert figure("largest difference", output) < 1e-5


def test_grad_cam_points_at_what_decides_the_class(run):
    output = run("grad_cam.py")
    assert figure("accuracy", output) > 0.9
    assert figure("share of peaks on the mark", output) > 0.8


def test_the_unet_finds_the_discs_and_leaves_the_squares(run):
    assert figure("intersection over union", run("unet.py")) > 0.7


def test_the_gans_averaged_generator_reaches_the_data(run):
    output = run("gan.py")
    assert figure("distance after", output) < figure("distance before", output) / 5


def test_the_physics_informed_network_solves_the_heat_equation(run):
    output = run("physics_informed.py")
    assert figure("largest error after", output) < 0.01 < figure("largest error before", output)


def test_the_character_lstm_learns_its_text(run):
    output = run("char_lstm.py")
    assert figure("loss", output) < 0.3
    assert "ops own the maths, solvers own the hardware" in output


def test_the_graph_network_learns_from_the_edges(run):
    output = run("graph_network.py")
    assert figure("accuracy from the features alone", output) < 0.7
    assert figure("accuracy", output) > 0.9


def test_the_ctc_reader_reads_whole_lines(run):
    assert figure("lines read right", run("ctc_reader.py")) > 0.9


def test_the_small_gpt_learns_its_text(run, monkeypatch):
    monkeypatch.setattr("sys.argv", ["small_gpt.py"])
    assert "ops own the maths, solvers own the hardware" in run("small_gpt.py")


def test_lora_lowers_the_loss_and_saves_less_than_the_model(run, monkeypatch, tmp_path):
    tokenizers = pytest.importorskip("tokenizers", minversion="1.0")
    words = "In minidl , ops own the maths solvers hardware and layers parameters ."
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words.split())}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    publish(tmp_path, "llama")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["lora.py", str(tmp_path)])
    output = run("lora.py")
    assert figure("last loss", output) < figure("first loss", output) * 0.9
    assert figure("saved bytes", output) < (tmp_path / "model.safetensors").stat().st_size / 3


def test_a_pretrained_resnet_names_the_cat(run, monkeypatch):
    use_weights("resnet18", monkeypatch)
    monkeypatch.setattr("sys.argv", ["classify_photograph.py"])
    assert run("classify_photograph.py").startswith("class 285: ")


def test_fine_tuning_teaches_the_head_and_leaves_the_body(run, monkeypatch):
    use_weights("resnet18", monkeypatch)
    output = run("fine_tune.py")
    assert figure("accuracy", output) > 0.9
    assert figure("largest change in the body", output) == 0


def test_every_example_has_a_test():
    tested = re.findall(r'run\("(\w+\.py)"\)', Path(__file__).read_text())
    assert sorted(tested) == sorted(path.name for path in EXAMPLES.glob("*.py"))
