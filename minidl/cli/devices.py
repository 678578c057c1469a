"""List the devices that were found, say why any cannot be used, and check that they compute rightly."""

import argparse
import platform
from collections.abc import Sequence

from minidl import __version__
from minidl.acceptance import examine
from minidl.core.device import Device, device, survey
from minidl.devices.checkup import Finding
from minidl.support.errors import DeviceError, UnavailableError
from minidl.support.text import table

WORKS = ("forward", "backward data", "backward filter", "product", "other")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="run every engine against the reference, and time it")
    parser.epilog = "A * marks the device that is used when none is named."


def run(arguments: argparse.Namespace) -> None:
    found, default = survey(), _default()
    width = max(map(len, found))
    for name, each in found.items():
        description = each.describe() if isinstance(each, Device) else f"unusable: {each}"
        print(f"{'*' if each is default else ' '} {name:<{width}}  {description}")
    if not arguments.check:
        return
    print(f"\nminidl {__version__}, Python {platform.python_version()}, {platform.platform()}")
    failed = [name for name, each in found.items() if not isinstance(each, UnavailableError) and not _passes(each)]
    if failed:
        raise DeviceError(f"the check failed on {' and '.join(failed)}. Please report all of this output.")
    print("\nEvery check passed.")


def _default() -> Device | None:
    """Return the default device, or None if a broken GPU makes that an error, which the list shows."""
    try:
        return device()
    except DeviceError:
        return None


def _passes(target: Device | DeviceError) -> bool:
    """Check one device, and print what was found."""
    if isinstance(target, DeviceError):
        return False
    print(f"\n{target}")
    findings, step_error, faults = examine(target)
    if findings:
        print(_summary(findings))
    if step_error is not None:
        print(f"A compiled training step is within {step_error:.0e} of the reference.")
    for fault in faults:
        print(f"FAILED: {fault}")
    return not faults


def _work(finding: Finding) -> str:
    op = finding.problem.op
    return "product" if op.family == "matmul" else (op.direction or "other").replace("_", " ")


def _best_rate(findings: Sequence[Finding]) -> str:
    """Return the best rate in words: operations a second for contractions, and bytes a second for the rest."""
    if any(finding.fault for finding in findings):
        return "FAILED"
    rates = []
    for _, _, problem, seconds, _, _ in findings:
        amount = problem.operations or sum(spec.nbytes for spec in (*problem.inputs, *problem.outputs))
        rates.append((amount / max(seconds or 0, 1e-9) / 1e9, "GFLOP/s" if problem.operations else "GB/s"))
    rate, unit = max(rates, default=(0, ""))
    return f"{rate:,.{0 if rate >= 10 else 1}f} {unit}" if rates else "-"


def _summary(findings: Sequence[Finding]) -> str:
    """Return a row for each solver in each precision, with its best rate in each direction and its worst error."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.solver.name, finding.precision), []).append(finding)
    rows: list[Sequence[str]] = [("engine", "precision", *WORKS, "error")]
    for (name, precision), group in sorted(groups.items(), key=lambda item: item[0][0]):
        rates = [_best_rate([finding for finding in group if _work(finding) == work]) for work in WORKS]
        errors = [finding.error for finding in group if finding.error is not None]
        rows.append((name, precision, *rates, f"{max(errors):.0e}" if errors else "-"))
    return table(rows)
