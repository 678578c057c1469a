"""Draw the results that benchmarks.gpu saved: each row's speed, relative to its fastest peer."""

import argparse

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.schedule import ROOT
from benchmarks.workloads import ROWS

STYLES = {
    "minidl": ("minidl", "#0b6bcb"),
    "torch-compile": ("torch.compile", "#e8833a"),
    "torch-graph": ("PyTorch, CUDA graph", "#f2c18d"),
    "torch-eager": ("PyTorch, eager", "#b5b5b5"),
    "jax": ("JAX", "#6aa88b"),
}


def draw(results):
    rows = {key: row for key, row in ROWS.items() if report.best_peer(results.get(key, {}), "ms")}
    if not rows:
        raise SystemExit("these results hold no peer's time, so there is nothing to compare with.")
    figure = Figure(layout="constrained")
    axes, top, middles, legend = figure.subplots(), 0, [], {}
    for key in rows:
        times = {name: results[key][name]["ms"] for name in STYLES if "ms" in results[key].get(name, {})}
        fastest = times[report.best_peer(results[key], "ms")]
        for place, (name, ms) in enumerate(times.items(), top):
            legend[name] = axes.barh(place, fastest / ms, height=0.9, color=STYLES[name][1])
            label = f"{fastest / ms:.2f}×, {ms:.3g} ms" if name == "minidl" else f"{ms:.3g} ms"
            axes.bar_label(legend[name], [label], padding=4, fontsize=8, weight="bold" if name == "minidl" else None)
        middles.append(top + (len(times) - 1) / 2)
        top += len(times) + 1
    axes.set_yticks(middles, [f"{row.title}\nbatch {row.batch}" for row in rows.values()], fontsize=9)
    axes.set(xlabel="Speed relative to the fastest peer (longer is faster)", ylim=(top - 1, -1), xmargin=0.18)
    axes.axvline(1, color="#555555", linewidth=0.6, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in STYLES if name in legend]
    labels = [STYLES[name][0] for name in names]
    figure.legend([legend[name] for name in names], labels, loc="outside upper center", ncols=5, frameon=False)
    figure.set_size_inches(8, 1.1 + 0.19 * top)
    return figure


def save(figure, path):
    with mpl.rc_context({"svg.hashsalt": "minidl", "svg.fonttype": "none"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--out", default=ROOT / "docs" / "performance.svg")
    arguments = parser.parse_args(argv)
    save(draw(report.load(arguments.files)), arguments.out)


if __name__ == "__main__":
    main()
