import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from benchmarks import kills
from minidl.cli import main
from minidl.core.settings import current_scope
from minidl.data.formats import fashion_mnist
from minidl.training.trainer import Trainer
from tests.data.files import NAMES, stripes, write, write_folder
from tests.support.systems import needs_posix

SMALL = ["train", "stripes", "--device", "cpu", "--batch-size", "16", "--epochs", "2"]
FILES = "settings metrics best weights checkpoint report seen"
QUICK = [*SMALL, "--model", "dense", "--device", "reference"]  # This compiles no kernels.
COMMAND = [sys.executable, "-m", "minidl", *QUICK]


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("stripes"))


def metrics(run="runs/1"):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in Path(run, "metrics.jsonl").read_text().splitlines()
    ]


def only_message(stderr):
    (line,) = stderr.splitlines()
    assert line.startswith("minidl: ")
    return line


@pytest.mark.exhaustive
def test_with_no_arguments_it_passes_80_percent_and_leaves_weights_that_do_too(capsys):
    assert main(["train"]) == 0
    assert [list(line) for line in metrics()] == [["epoch", "loss", "accuracy", "seconds"]] * 2
    assert [line["epoch"] for line in metrics()] == [1, 2]
    assert metrics()[-1]["accuracy"] > 0.8
    md.load(model := md.models.small_cnn().eval(), "runs/1/weights.safetensors")
    held_out = md.data.load().held_out
    accuracy = np.mean(model(held_out.images / 255).numpy().argmax(1) == held_out.labels)
    assert accuracy == pytest.approx(metrics()[-1]["accuracy"], abs=0.003)
    out, err = capsys.readouterr()
    assert f"accuracy {metrics()[-1]['accuracy']:.2%}" in out
    assert err == ""
    assert main(["evaluate", "runs/1/weights.safetensors"]) == 0
    assert "Ankle boot" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_two_epochs_of_fashion_mnist_reach_90_and_a_half_percent():
    assert main(["train", "fashion-mnist", "--epochs", "2", "--device", "cuda"]) == 0
    assert metrics()[-1]["accuracy"] >= 0.905


def test_the_seed_rate_augmentation_and_precision_decide_the_weights():
    for flags in ([], [], ["--seed", "1"], ["--lr", "0.001"], ["--augment"], ["--precision", "bf16"]):
        assert main([*QUICK, "--epochs=1", *flags]) == 0
    first, again, *others = (Path(f"runs/{n}/weights.safetensors").read_bytes() for n in range(1, 7))
    assert first == again
    assert first not in others


def test_the_device_preference_and_limit_reach_the_step(monkeypatch):
    seen, run_epoch = [], Trainer.run_epoch

    def spy(trainer, *arguments):
        settings = current_scope().settings
        seen.append((trainer.classifier.model.parameters()[0].device.name, settings.prefer, settings.limit))
        return run_epoch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run_epoch", spy)
    assert main([*QUICK, "--prefer=autotune", "--workspace-limit=2MiB", "--epochs=1"]) == 0
    assert seen == [("reference", "autotune", 2**21)]


@pytest.mark.exhaustive
def test_another_model_trains_in_bf16_with_augmentation_and_its_weights_load(device):
    flags = f"--model resnet18_32px --precision bf16 --augment --epochs 1 --device {device}"
    assert main([*SMALL, *flags.split()]) == 0
    md.load(model := md.models.resnet18_32px(3), "runs/1/weights.safetensors")
    assert model.bn1.running_mean.numpy().any()
    assert model.conv1.weight.dtype == np.float32


def test_a_split_is_reported(capsys):
    write_folder(Path("unsplit"), NAMES[:2])
    assert main(["train", "unsplit", *QUICK[2:], "--seed", "5", "--epochs", "1"]) == 0
    assert "held out (seed 5)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--epochs two", 2, "invalid int value: 'two'. See `minidl train --help`"),
        ("--epoch 2", 2, "unrecognized arguments"),
        ("--prefer quickest", 2, "limited_workspace"),
        ("--model resnet19", 1, "resnet18_32px"),
        ("--precision fp8", 2, "bf16"),
        ("--epochs 0", 1, "epochs must be a whole number of at least 1"),
        ("--epochs 99999999999999999999", 1, "epochs must be at most"),
        ("--batch-size 1", 1, "batch size must be a whole number of at least 2"),
        ("--model small_cnn --pretrained", 1, "pretrained weights are for resnet18, resnet50, convnext_tiny"),
        ("--pretrained gone.safetensors", 1, "gone.safetensors, which does not exist"),
        ("--model gone.py:Net", 1, "there is no file"),
        ("--image-size 0", 1, "image size"),
        ("--workers -1", 1, "workers"),
        ("--resume", 1, "no run in runs/"),
        ("--resume elsewhere", 1, "takes the folder of a run"),
        ("--lr 0", 1, "learning rate"),
        ("--lr nan", 1, "learning rate"),
        ("--seed -1", 1, "seed"),
        ("--device tpu", 1, "no device called 'tpu'"),
        ("--workspace-limit lots", 1, "64MiB"),
        ("--memory-limit lots", 1, "a memory limit is"),
        ("--memory-limit 1kB", 1, "The least memory_limit that would do"),
        (f"--out stripes/{NAMES[0]}/run", 1, "a folder that you can write to"),
        (f"--out stripes/{NAMES[0]}", 1, "a folder that you can write to"),
        ("--lr 1e30", 1, "training diverged"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_mistake_gets_one_message_and_leaves_no_run(capsys, flags, status, message):
    assert main([*SMALL, *flags.split()]) == status
    assert message in only_message(capsys.readouterr().err)
    assert list(Path().glob("runs/*")) == []


def test_missing_data_and_images_too_small_get_one_message(capsys):
    assert main(["train", "missing"]) == 1
    assert "cannot read missing" in only_message(capsys.readouterr().err)
    write(write_folder(Path("tiny"), NAMES[:2]) / NAMES[0], stripes(48)[0][:, :2, :2])
    assert main(["train", "tiny"]) == 1
    assert "images of 1×2×2 do not fit" in only_message(capsys.readouterr().err)


def test_an_existing_run_is_never_overwritten(capsys):
    assert main([*SMALL, "--out", "a/b"]) == 0
    before = {path: path.read_bytes() for path in Path("a/b").iterdir()}
    assert main([*SMALL, "--out", "a/b", "--seed", "1"]) == 1
    assert "already holds a run" in only_message(capsys.readouterr().err)
    assert {path: path.read_bytes() for path in Path("a/b").iterdir()} == before


def test_resume_finds_the_run_and_its_data_however_it_is_written(capsys):
    assert main(SMALL) == 0
    for epochs, flags in enumerate(("--resume", "--resume runs/1", "--resume stripes --out runs/1"), 3):
        assert main(["train", *flags.split(), "--epochs", str(epochs), "--device", "cpu"]) == 0
        assert f"resumed after {epochs - 1} epochs" in capsys.readouterr().out
    assert [line["epoch"] for line in metrics()] == [1, 2, 3, 4, 5]


@pytest.mark.exhaustive
def test_a_run_killed_at_random_moments_ends_with_the_bits_of_an_unbroken_one(tmp_path):
    assert kills.trial(tmp_path / "trial", kills=3, device="cpu").differing == []


@needs_posix
@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda p: p.send_signal(signal.SIGINT), 130, "saved. To go on: minidl train --resume runs/1"),
        (lambda p: p.terminate(), 143, "saved"),
        (lambda p: p.stdout.close(), 141, "closed"),
    ],
    ids=["ctrl-c", "sigterm", "closed pipe"],
)
@pytest.mark.thorough
def test_a_stopped_run_gives_one_message_and_keeps_its_epochs(stop, status, message):
    # A test runner started in the background ignores SIGINT, and its children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [*COMMAND, "--epochs", "2000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    signal.signal(signal.SIGINT, previous)
    with process:
        assert any(line.startswith("epoch 1/") for line in process.stdout)
        stop(process)
        assert message in only_message(process.stderr.read())
    assert process.returncode == status
    assert metrics()[0]["epoch"] == 1
    assert {name.partition(".")[0] for name in os.listdir("runs/1")} - {""} == set(FILES.split())


def test_a_terminal_gets_a_progress_bar():
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(COMMAND, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    os.set_blocking(screen, False)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "epoch 1/2:   0%|" in shown
