"""Draw the results that benchmarks.tuning saved, a panel for each file: the step's time against the workspace limit."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import chart
from benchmarks.schedule import ROOT
from minidl.support.sizes import format_bytes


def draw(runs):
    figure = Figure((4.2 * len(runs), 3.3), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        for sliced, label, style in ((False, "whole batches", "s--C1"), (True, "with micro-batching", "o-C0")):
            cases = [case for case in run["limits"] if case["micro_batching"] == sliced and not case["cudnn_alone"]]
            limits = [format_bytes(case["limit"]).replace(".0", "") for case in cases]
            axes.plot(limits, [case["ms"] for case in cases], style, label=label, markersize=7 - 3 * sliced)
        axes.set_title(f"{run['versions'].split(',')[0]}\n{run['title']}", fontsize=9)
        axes.set(xlabel="workspace limit", ylabel="step (ms)", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower left")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--out", default=ROOT / "docs" / "workspace.svg")
    arguments = parser.parse_args(argv)
    chart.save(draw([json.loads(path.read_text()) for path in arguments.files]), arguments.out)


if __name__ == "__main__":
    main()
