import re
import tracemalloc

import pytest

from minidl.cli import main


def explained(capsys, flags):
    assert main(["explain", *flags.split()]) == 0
    return capsys.readouterr().out


def launches(text):
    return int(re.search(r"(\d+) launches on", text)[1])


def test_it_names_each_launchs_layers_and_inference_has_fewer(capsys, device):
    flags = f"--model resnet18 --input 2x3x33x33 --device {device}"
    training, inference = explained(capsys, flags), explained(capsys, f"{flags} --inference")
    assert "model.layer2.0.downsample.0" in training
    assert f"launches on {device}" in training
    assert 0 < launches(inference) < launches(training) / 2


def test_a_step_of_many_gib_is_sized_without_being_allocated(capsys):
    tracemalloc.start()
    try:
        text = explained(capsys, "--input 80000x1x28x28 --device cpu")
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert re.search(r"peak memory \d{2,3}\.\d+ GiB", text)
    assert allocated < 2**26


def test_the_precision_reaches_the_step(capsys):
    flags = "--input 4x1x8x8 --device cpu"
    assert "bfloat16" not in explained(capsys, flags)
    assert "bfloat16" in explained(capsys, f"{flags} --precision bf16")


def test_a_profile_puts_times_beside_floors(capsys, device):
    text = explained(capsys, f"--input 4x1x8x8 --device {device} --profile")
    taken, floor = map(float, re.search(r"take ([\d.]+) ms, against a floor of ([\d.]+) ms", text).groups())
    assert taken > floor


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 2, "required: --input"),
        ("--input 3x224x224", 2, "such as 256x3x224x224"),
        ("--input 0x3x8x8", 2, "such as 256x3x224x224"),
        ("--input 99999999999x3x99999999999x8", 2, "no device can hold"),
        ("--input 2x1x1x1", 1, "images of 1×1×1 do not fit"),
        ("--input 2x1x8x8 --workspace-limit lots", 1, "64MiB"),
        ("--input 2x1x8x8 --device tpu", 1, "no device called"),
    ],
)
def test_a_mistake_gets_one_message(capsys, flags, status, message):
    assert main(["explain", *flags.split()]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
