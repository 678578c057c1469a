"""Print the results that benchmarks.gpu saved. Where several files hold the same measurement, the last one counts."""

import argparse
import json
from pathlib import Path

from benchmarks.startup import ON_A_GPU, STATES
from benchmarks.workloads import ROWS
from minidl.support.files import write_atomically
from minidl.support.sizes import format_bytes

# Results are {row: {contestant: measurements}}; for a start-up, the state of the caches stands for the contestant.


def load(paths):
    results = {}
    for path in paths:
        for row, entries in json.loads(Path(path).read_text()).items():
            results.setdefault(row, {}).update(entries)
    return results


def save(results, path):
    write_atomically(Path(path), json.dumps(results, indent=1).encode() + b"\n")


def best_peer(entries, measure):
    """The peer with the least of a measure, or None."""
    peers = [name for name, entry in entries.items() if name != "minidl" and entry.get(measure)]
    return min(peers, key=lambda name: entries[name][measure], default=None)


def describe(entry):
    if "error" in entry:
        return f"FAILED: {entry['error']}"
    if "seconds" in entry:
        return (
            f"{entry['seconds']:9.2f} s   imported at {entry['imported_at']:.2f} s, built at {entry['built_at']:.2f} s"
        )
    text = f"{entry['ms']:9.3f} ms  ({min(entry['rounds_ms']):.3f} to {max(entry['rounds_ms']):.3f})"
    if entry["peak_bytes"]:
        text = f"{text:<35} peak {format_bytes(entry['peak_bytes'])}"
    if "planned_bytes" in entry:
        text += f" (planned {format_bytes(entry['planned_bytes'])}), {entry['launches']} launches"
    return text + (", NOT ALL IN CUDA GRAPHS" if entry.get("graphs_skipped") else "")


def verdict(row, entries):
    ours, fastest, leanest = entries.get("minidl", {}), best_peer(entries, "ms"), best_peer(entries, "peak_bytes")
    if "ms" not in ours or fastest is None:
        return "nothing to compare"
    ratio = entries[fastest]["ms"] / ours["ms"]
    outcome = f"target {row.target}×: {'met' if ratio >= row.target else 'MISSED'}" if row.target else "no target"
    if any("error" in entry for entry in entries.values()):
        outcome += ", but a peer failed"
    text = f"{ratio:.2f}× as fast as {fastest} ({outcome})"
    if leanest is not None:
        text += f", in {ours['peak_bytes'] / entries[leanest]['peak_bytes']:.2f}× the memory of {leanest}"
    return text + ("; from separate runs" if len({entry["run"] for entry in entries.values()}) > 1 else "")


def table(results):
    lines = []
    for key, row in ROWS.items():
        if key in results:
            lines.append(f"{row.title}, batch {row.batch}: {verdict(row, results[key])}")
            ranked = sorted(results[key].items(), key=lambda item: item[1].get("ms", float("inf")))
            lines += [f"  {name:<14}{describe(entry)}" for name, entry in ranked]
    for key, start in ON_A_GPU.items():
        if key in results:
            lines.append(f"Process start to the end of {start.network}'s first step")
            for state, entry in results[key].items():
                target = start.target_seconds[STATES.index(state)]
                outcome = "met" if entry.get("seconds", float("inf")) <= target else "MISSED"
                lines.append(f"  {state:<14}{describe(entry)} (target {target} s: {outcome})")
    versions = {entry.get("versions") for entries in results.values() for entry in entries.values()}
    return "\n".join([*lines, "", *sorted(filter(None, versions))])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--json", metavar="FILE", help="write the merged results here")
    arguments = parser.parse_args(argv)
    results = load(arguments.files)
    print(table(results))
    if arguments.json:
        save(results, arguments.json)


if __name__ == "__main__":
    main()
