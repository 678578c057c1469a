"""The real HIP runtime and the real hiprtc, on a machine with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minidl.devices.gpu.sources import headers
from minidl.devices.hip.hiprtc import Hiprtc, amd_target
from minidl.support.errors import DeviceError
from tests.devices.hip.conftest import FOLDER

SHARES = 4  # The kernels of an architecture are compiled in this many tests, which run side by side.
TOGETHER = 24  # hiprtc takes longer to read its own header than to compile a kernel, so several share a program.
# The stood-in GPUs whose kernels each architecture gets. The op table runs on one GPU of each width.
ARCHITECTURES = {"gfx90a": ["gfx90a", "small-64"], "gfx942": ["gfx942", "small-64"], "gfx1100": ["gfx1100", "small-32"]}


def compiler(architecture):
    return Hiprtc(amd_target(architecture, 1), "")


def sources(gpu):
    found = [path.read_text(encoding="utf-8") for path in sorted(Path(FOLDER, "sources", gpu).iterdir())]
    assert found
    return found


def with_its_headers(source, architecture):
    """Paste in each header, once, as `#pragma once` would give it only to the first kernel of a program."""
    unused = headers(amd_target(architecture, 1))
    return re.sub(r'#include "(.*)"', lambda found: unused.pop(found[1], "").replace("#pragma once", ""), source)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_that_has_run_or_been_planned_compiles(architecture, share):
    own = sorted({source for gpu in ARCHITECTURES[architecture] for source in sources(gpu)})[share::SHARES]
    own = [with_its_headers(source, architecture) for source in own]
    apart = [f"namespace kernel{n} {{\n{source}\n}}\n".replace('extern "C" ', "") for n, source in enumerate(own)]
    for start in range(0, len(apart), TOGETHER):
        binary = compiler(architecture).compile("".join(apart[start : start + TOGETHER]))
        assert binary.startswith(b"\x7fELF") and architecture.encode() in binary


def test_each_kind_of_kernel_compiles_alone_under_the_runtimes_name_for_a_gpu():
    """Alone, a kernel's names share a scope with HIP's."""
    by_kernels = {
        tuple(re.findall(r"(\w+)\(const __grid_constant__", source)): source for source in sources("small-64")
    }
    for names, source in by_kernels.items():
        binary = compiler("gfx90a:sramecc+:xnack-").compile(source)
        assert any(f"\0{name}.kd\0".encode() in binary for name in names)


def test_a_kernel_for_another_width_of_wavefront_does_not_compile():
    with pytest.raises(DeviceError, match="another width of wavefront"):
        Hiprtc(amd_target("gfx90a", 1)._replace(warp_width=32), "").compile('#include "intrinsics.cuh"')


@pytest.mark.parametrize(
    ("unset", "told"), [((), "found no AMD GPU.*rocminfo"), (("ROCM_PATH", "LD_LIBRARY_PATH"), "ROCm was not found")]
)
def test_the_devices_command_says_why_there_is_no_gpu_and_the_cpu_is_taken(unset, told):
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-W", "error", "-m", "minidl", "devices"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert re.search(f"hip +unusable: .*{told}", done.stdout) and "* cpu" in done.stdout
    assert not done.stderr
