import subprocess
import sys
from pathlib import Path

import pytest

import minidl as md
from minidl.cli import devices, main
from minidl.support.errors import DeviceError


def test_devices_lists_each_with_its_versions_and_marks_the_default(capsys):
    assert main(["devices"]) == 0
    lines = {line[2:].split()[0]: line for line in capsys.readouterr().out.splitlines() if line[:2] in ("* ", "  ")}
    for name in md.available_devices():
        assert md.device(name).describe() in lines[name]
        assert lines[name].startswith("*") == (md.device() == name)


def test_devices_says_why_one_is_unusable(capsys, monkeypatch):
    monkeypatch.setattr(devices, "survey", lambda: {"cuda": DeviceError("the driver is too old.")})
    assert main(["devices"]) == 0
    assert capsys.readouterr().out == "  cuda  unusable: the driver is too old.\n"


@pytest.mark.parametrize("arguments", [[], ["trian"]])
def test_a_missing_or_unknown_command_lists_the_commands(capsys, arguments):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "train" in line and "devices" in line


@pytest.mark.parametrize(
    ("arguments", "text"), [(["--version"], md.__version__), (["train", "-h"], "--workspace-limit")]
)
def test_version_and_help_succeed(capsys, arguments, text):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert text in capsys.readouterr().out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_gets_one_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "minidl", "devices"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "No space left" in line
