"""Time and check every algorithm for one convolution, given in MIOpenDriver's flags."""

import argparse
import importlib
import io
import json
import math
from pathlib import Path
from typing import Any

from minidl.cli import driver_flags, options
from minidl.core.device import device as find_device
from minidl.core.settings import current_scope, settings
from minidl.core.tensor_file import save_file
from minidl.devices.base import SolverDevice
from minidl.ir.operation import Problem
from minidl.support.errors import ArgumentError, FileError, MissingExtraError, UnavailableError
from minidl.support.sizes import format_bytes
from minidl.support.text import table
from minidl.tuning import database
from minidl.tuning.records import Record, describe
from minidl.tuning.search import Effort, search

PLOT_FORMATS = ("png", "svg", "pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    driver_flags.add_to(parser)
    options.add_device_and_limit(parser.add_argument)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw time against workspace, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> None:
    precision = driver_flags.PRECISIONS[arguments.command]
    problems = driver_flags.problems(arguments, precision)
    figure = _blank_figure(arguments.plot) if arguments.plot else None
    device, results = find_device(arguments.device), []
    assert isinstance(device, SolverDevice)
    effort = Effort(arguments.iter, math.inf, check_all=bool(arguments.verify))
    with settings(precision=precision, prefer="limited_workspace", workspace_byte_limit=arguments.workspace_limit):
        if not arguments.json:
            print(f"device  {device} ({device.describe()})")
            print(f"limit   {format_bytes(current_scope().settings.limit or 0)} of workspace")
        for direction, problem in problems:
            results.append({"direction": direction} | _measure(device, problem, effort, keep=arguments.search))
            if not arguments.json:
                print(_listing(results[-1], arguments.time))
    if arguments.json:
        print(json.dumps({"device": device.name, "description": device.describe(), "problems": results}, indent=1))
    if figure is not None:
        _plot(figure, results, arguments.plot)


def _measure(device: SolverDevice, problem: Problem, effort: Effort, keep: bool) -> dict[str, Any]:
    """Time a problem's candidates, and return them as JSON, fastest first. With `keep`, they go in the database."""
    scope = current_scope()
    context, selector, limit = device.context(scope), device.selector, scope.settings.limit
    try:
        device.choose(problem, scope)
    except UnavailableError:
        if len(problem.inputs) == 2:  # Only the fused forward has more, and a model can do without that.
            raise
    solvers, empty = selector.searchable(problem, context, scope), Record.empty(problem, context)
    with selector.budget.spending(problem) as tick:
        record = search(device, problem, context, solvers, limit, empty, effort, tick)
    if keep:
        database.users_database().add([record])
    operations, candidates = problem.op.operations(*problem.inputs), []
    for trial in sorted(record.candidates, key=lambda trial: (trial.fault is not None, trial.seconds)):
        names = {"engine": trial.solver.partition(" ")[0], "algorithm": trial.algorithm}
        rate = operations / trial.seconds / 1e9 if trial.seconds else None
        measured = {"seconds": trial.seconds, "gflops": rate, "workspace_bytes": trial.workspace_bytes}
        candidates.append(names | measured | {"error": trial.error, "fault": trial.fault})
    left_out = [highest + 1 for highest in record.searched.values() if highest is not None]
    return {"problem": describe(problem), "candidates": candidates, "next_limit": min(left_out, default=None)}


def _listing(result: dict[str, Any], timed: bool) -> str:
    rows = [["engine", "algorithm", *(["ms", "GFLOP/s"] if timed else []), "workspace", "error", ""]]
    for each in result["candidates"]:
        times = [f"{1e3 * each['seconds']:.4f}", f"{each['gflops'] or 0:,.1f}"] if timed else []
        error = "unchecked" if each["error"] is None else f"{each['error']:.1e}"
        fault = f"REJECTED: {each['fault']}" if each["fault"] else ""
        rows.append([each["engine"], each["algorithm"], *times, format_bytes(each["workspace_bytes"]), error, fault])
    lines = ["", f"{result['direction']}: {result['problem']}", table(rows) if rows[1:] else "No candidates."]
    if result["next_limit"] is not None:
        lines.append(f"More candidates need a --workspace-limit of {result['next_limit']} or more.")
    return "\n".join(lines)


def _blank_figure(path: Path) -> Any:
    if path.suffix[1:].lower() not in PLOT_FORMATS:
        raise ArgumentError(f"--plot takes a file that ends in .png, .svg or .pdf, but got {path}.")
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {path.parent}.")
    try:
        return importlib.import_module("matplotlib.figure").Figure(figsize=(8, 5), layout="constrained")
    except ImportError:
        raise MissingExtraError("--plot needs minidl's `plot` extra: pip install '.[plot]'.") from None


def _plot(figure: Any, results: list[dict[str, Any]], path: Path) -> None:
    """Draw a dot for each candidate, and a line for the best time within each limit."""
    axes = figure.subplots()
    for result in results:
        points = sorted(
            (c["workspace_bytes"] / 2**20, 1e3 * c["seconds"]) for c in result["candidates"] if not c["fault"]
        )
        sizes, times = [size for size, _ in points], [time for _, time in points]
        best = [min(times[: count + 1]) for count in range(len(times))]
        (line,) = axes.step(sizes, best, where="post", label=result["direction"])
        axes.scatter(sizes, times, s=14, color=line.get_color(), clip_on=False)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set(xlabel="workspace (MiB)", ylabel="time (ms)", yscale="log", xlim=(0, None))
    axes.set_title(results[0]["problem"], fontsize=8, wrap=True)
    axes.legend()
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    save_file(path, image.getvalue())
