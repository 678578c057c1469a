"""`minidl conv`, `tune` and `cache`."""

import json
import os

import pytest

import minidl as md
from minidl.cli import main
from minidl.tuning import database
from tests.support.systems import needs_posix

LINE = "-n 4 -c 8 -H 9 -W 11 -k 16 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 2 -g 2"
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {LINE} --in_layout NHWC -m conv -F 1 -t 1"


@pytest.fixture
def cli(capsys):
    def cli(command, status=0):
        for name in md.available_devices():
            md.device(name).selector.forget()  # as in a new process
        assert main(command.split()) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return cli


@pytest.mark.parametrize(
    ("command", "dtype"), [("conv", "float32"), ("convfp16", "float16"), ("convbfp16", "bfloat16")]
)
def test_every_candidate_of_every_direction_is_timed_and_checked(cli, device, command, dtype, tuning_database):
    problems = json.loads(cli(f"{command} {LINE} --device {device} --json -i 1"))["problems"]
    assert [problem["direction"] for problem in problems] == ["forward", "backward_data", "backward_filter"]
    assert problems[0]["problem"] == (
        f"ConvForward {dtype}[4x8x9x11] {dtype}[16x4x3x2] stride=[2,1] padding=[[1,1],[0,0]] dilation=[1,2] groups=2"
    )
    for problem in problems:
        best = problem["candidates"][0]
        assert best["gflops"] * best["seconds"] * 1e9 == pytest.approx(2 * (4 * 16 * 5 * 9) * (4 * 3 * 2))
        assert all(each["fault"] is None and 0 < each["error"] < 0.03 for each in problem["candidates"])
    assert not tuning_database.path.exists()


def test_long_names_direction_bias_search_and_limit(cli, tuning_database):
    text = cli("conv --batchsize 2 --in_h=8 --forw 5 --bias 1 --search 1 --workspace-limit 0 --device reference")
    assert [line.split(":")[0] for line in text.splitlines() if ": Conv" in line] == [
        "forward",
        "fused_forward",
        "backward_filter",
    ]
    assert "im2col" not in text
    assert "More candidates need" in text
    assert len(tuning_database.records()) == 3


def test_a_convolution_of_volumes_is_tuned_from_a_log_and_timed_and_checked(cli, device, tmp_path, tuning_database):
    line = f"conv {LINE} --spatial_dim 3 --in_d 6 -@ 2 -$ 1 -# 2 -^ 3 --in_layout NCDHW"
    problems = json.loads(cli(f"{line} --device {device} --json -i 1"))["problems"]
    assert problems[0]["problem"] == (
        "ConvForward float32[4x8x6x9x11] float32[16x4x2x3x2] "
        "stride=[2,2,1] padding=[[1,1],[1,1],[0,0]] dilation=[3,1,2] groups=2"
    )
    for problem in problems:
        assert problem["candidates"]
        assert all(each["fault"] is None and 0 < each["error"] < 2e-4 for each in problem["candidates"])
    (tmp_path / "log").write_text(f"{line} -F 1 # -F 2")
    cli(f"tune {tmp_path / 'log'} --device reference")
    assert [record.problem for record in tuning_database.records()] == [problems[0]["problem"]]


def test_a_transposed_convolution_runs_as_backward_data(cli):
    text = cli("conv -m trans -n 1 -c 4 -k 6 -H 5 -W 5 -u 2 -v 2 -p 1 -q 1 -F 1 --device reference")
    assert "forward: ConvBackwardData float32[1x4x5x5] float32[4x6x3x3]" in text
    assert "input_shape=[1,6,9,9]" in text


def test_a_plot_is_written(cli, tmp_path):
    pytest.importorskip("matplotlib")
    cli(f"conv {LINE} --device reference --plot {tmp_path}/plot.SVG")
    assert "workspace (MiB)" in (tmp_path / "plot.SVG").read_text()


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("conv -S 3", 2, "-S"),
        ("conv --in_d 4", 1, "--spatial_dim 3"),
        ("conv --spatial_dim 4", 2, "--spatial_dim"),
        ("conv --in_layout CHWN", 2, "--in_layout"),
        ("conv -n 0", 2, "--batchsize"),
        ("conv -c 3 -g 2", 1, "must divide"),
        ("conv -y 40", 1, "larger than"),
        ("conv -n 2000000000", 1, "elements"),
        ("conv -p 1000000000 -u 2000000000", 1, "a stride, a padding"),
        ("conv --plot out.txt", 1, ".svg"),
        ("tune", 1, "either"),
        ("tune lines --model resnet18", 1, "either"),
        ("tune absent", 1, "absent"),
        ("cache import absent", 1, "absent"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(cli, command, status, cause):
    assert cause in cli(command, status)


@pytest.mark.exhaustive
def test_a_tuned_model_is_served_from_the_database(cli, device):
    flags = f"--model small_cnn --input 4x1x12x12 --device {device}"
    assert "searched 8 problems" in cli(f"tune {flags}")
    assert "searched 0 problems" in cli(f"tune {flags}")
    assert cli("cache list").count("Matmul float32") == cli("cache export").count('"problem": "Matmul') == 3


def test_a_log_as_people_save_it_tunes_like_clean_lines(cli, tmp_path):
    text = f'My shapes\r\n\r\n# conv -n 1\r\n{LOGGED}\r\n{LOGGED}\r\n  "CONVFP16 {LINE} -F 2",3\r\nbnorm -n 4\r\n'
    (tmp_path / "log").write_text(text, "utf-8-sig", newline="")
    output = cli(f"tune {tmp_path}/log --device reference")
    assert "passed over 2 lines" in output
    assert "searched 2 problems" in output


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\nconv -n 1 -S 4", "line 2"),
        (b"convint8 -n 1", "convint8"),
        (b"", "no line"),
        (b"conv \x81\xff", "UTF-8"),
    ],
)
def test_a_bad_file_of_lines_names_its_cause_before_any_search(cli, tmp_path, tuning_database, data, cause):
    (tmp_path / "log").write_bytes(data)
    assert cause in cli(f"tune {tmp_path}/log", 1)
    assert not tuning_database.path.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_records_survive_export_clear_and_import(cli, tmp_path, tuning_database, encoding):
    cli(f"conv {LINE} -s 1 --device reference")
    before, listing = tuning_database.records(), cli("cache list")
    assert "3 records" in listing
    (tmp_path / "shared.json").write_text(cli("cache export"), encoding)
    cli("cache clear")
    assert "0 records" in cli("cache list")
    cli(f"cache import {tmp_path}/shared.json")
    assert (tuning_database.records(), cli("cache list")) == (before, listing)


@needs_posix
def test_an_export_names_the_file_that_it_cannot_write_and_replaces_no_pipe(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "gone/a.json"):
        assert main(["cache", "export", str(tmp_path / name)]) == 1
        assert f"cannot save to {tmp_path / name}" in capsys.readouterr().err
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"minidl_tuning": 1', '"minidl_tuning": 2', "Upgrade"),
        ('"seconds": ', '"seconds": -', "seconds"),
        ('"workspace_bytes": 0', '"workspace_bytes": "0"', "workspace_bytes"),
        ('"tap_by_tap"', '"\\u001b[2J"', "algorithm"),
        ('"configuration": null', '"configuration": ' + "[" * 100_000, "not a file"),
        ('"records"', '"other"', "not a file"),
    ],
    ids=range(6),
)
def test_a_malformed_import_changes_nothing(cli, tmp_path, tuning_database, old, new, cause):
    cli(f"conv {LINE} -s 1 --device reference")
    text = database.to_json(tuning_database.records()).decode()
    (tmp_path / "bad.json").write_text(new.join(text.rsplit(old, 1)))
    cli("cache clear")
    assert cause in cli(f"cache import {tmp_path}/bad.json", 1)
    assert not tuning_database.path.exists()
