"""The whole check of a device, which `minidl devices --check` prints and an AMD GPU must pass before its first use."""

import contextvars
import sys
from typing import NamedTuple

import numpy as np

from minidl import __version__, layers, ops
from minidl.compiler.function import compile
from minidl.core.device import Device
from minidl.core.random import state as random_state
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor
from minidl.devices import hip
from minidl.devices.base import SolverDevice
from minidl.devices.checkup import Finding, checkup
from minidl.devices.hip.libraries import failure
from minidl.ir.dtypes import Array
from minidl.support.errors import MinidlError
from minidl.support.files import cached_kernel

STEP_TOLERANCE = 1e-3  # as a fraction of each gradient's largest value

_refusals: dict[str, str] = {}  # By the GPU and its libraries. A process does not repeat a check that has failed.


class Report(NamedTuple):
    findings: list[Finding]
    step_error: float | None
    faults: list[str]


def examine(target: Device) -> Report:
    """Run every solver of a device, and then a compiled training step, against the reference."""
    findings, error, faults = [], None, []
    try:
        if isinstance(target, SolverDevice):
            findings = checkup(target)
            firsts = {(f.solver, f.fault): f for f in reversed(findings) if f.fault}  # A broken library fails alike.
            faults += [f"{f.solver.name} in {f.precision} on {f.problem}: {f.fault}" for f in firsts.values()][::-1]
        error = _step_error(target)
        if not error <= STEP_TOLERANCE:
            faults.append("a compiled training step gives wrong gradients")
    except MinidlError as raised:
        faults.append(str(raised))
    return Report(findings, error, faults)


def _step_error(target: Device) -> float:
    """The worst error of a small network's compiled gradients, which tries fusion and the replay of a whole step."""
    random = np.random.default_rng(0)
    images, labels = random.standard_normal((8, 3, 16, 16), np.float32), random.integers(10, size=8)
    model = layers.Sequential(
        layers.Convolution(16, 3, bias=False), layers.BatchNorm(), layers.Tanh(), layers.Flatten(), layers.Dense(10)
    )
    model.to_device("reference").setup(images.shape[1:])

    def gradients(model: layers.Layer, images: Array, labels: Array) -> list[Tensor]:
        with Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        found = tape.gradients(loss)
        return [found[parameter] for parameter in model.parameters()]

    expected = [gradient.numpy() for gradient in gradients(model, images, labels)]
    model.to_device(target)
    step = compile(gradients)
    step(model, -images, labels)
    pairs = zip(step(model, images, labels), expected, strict=True)
    return float(np.max([np.abs(got.numpy() - right).max() / np.abs(right).max() for got, right in pairs]))


# `md.device` finds AMD's GPUs through the two functions below.


def count() -> int:
    return hip.count()


def open_device(index: int) -> Device:
    """Return an AMD GPU that has passed the check, now or before, with this driver, ROCm and release of minidl."""
    gpu = hip.open_device(index)
    identity = f"minidl {__version__} on {gpu.describe()}"

    def first_check() -> bytes:
        if identity not in _refusals:
            print(f"Checking {gpu} against the reference. This is done once, and may take minutes.", file=sys.stderr)
            if not (faults := _faults_in_isolation(gpu)):
                return b"passed"
            _refusals[identity] = "".join(f"\nFAILED: {fault}" for fault in faults)
        raise failure(f"{gpu} failed its check ({identity}).{_refusals[identity]}\nPlease report all of this.")

    cached_kernel("proofs", identity.encode(), first_check)
    return gpu


def _faults_in_isolation(gpu: Device) -> list[str]:
    """Check a GPU out of sight of the caller's settings, tapes and trace, and leave the random numbers as they were."""
    before = random_state.seed, random_state.initialisations
    try:
        random_state.seed = random_state.initialisations = 0
        return contextvars.Context().run(examine, gpu).faults
    finally:
        random_state.seed, random_state.initialisations = before
        gpu.release_unused_memory()
