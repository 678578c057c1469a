import pytest

from benchmarks import gpu, report

pytestmark = pytest.mark.thorough


def entry(ms, gib=1, run="first"):
    return {"ms": ms, "rounds_ms": [ms] * 5, "peak_bytes": gib * 2**30, "run": run}


RESULTS = {"resnet50": {"minidl": entry(40, 9), "torch-compile": entry(44, 12), "jax": entry(60, 10)}}


def test_speed_is_against_the_fastest_peer_and_memory_against_the_leanest():
    expected = "1.10× as fast as torch-compile (target 1.55×: MISSED), in 0.90× the memory of jax\n"
    assert expected in report.table(RESULTS)


def test_a_later_file_wins_and_the_verdict_admits_what_weakens_it(tmp_path):
    later = {"minidl": entry(20, run="second"), "torch-compile": {"error": "timed out", "run": "second"}}
    report.save(RESULTS, tmp_path / "first")
    report.save({"resnet50": later}, tmp_path / "second")
    text = report.table(report.load([tmp_path / "first", tmp_path / "second"]))
    assert "3.00× as fast as jax (target 1.55×: met, but a peer failed)" in text
    assert "from separate runs" in text


def test_the_chart_has_a_bar_for_each_time():
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    assert [bar.get_width() for bar in chart.draw(RESULTS).axes[0].patches] == pytest.approx([1.1, 1, 44 / 60])


@pytest.mark.exhaustive
def test_the_command_times_minidl_and_a_peer_on_the_same_work(tmp_path):
    pytest.importorskip("torch")
    flags = "--device cpu --tiny --only custom --contestants minidl torch-eager --json"
    assert gpu.main([*flags.split(), str(tmp_path / "results")]) == 0
    ours, theirs = (report.load([tmp_path / "results"])["custom"][name] for name in ("minidl", "torch-eager"))
    assert len(ours["rounds_ms"]) == len(theirs["rounds_ms"]) == 5
    assert ours["mean_output"] == pytest.approx(theirs["mean_output"], rel=0.01)  # the loss after eight steps
