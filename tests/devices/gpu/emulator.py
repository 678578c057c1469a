"""A device that runs the GPU's kernels on the host, compiled as C++, so that CI tests their logic."""

import ctypes
import functools
import mmap
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minidl.core.relocation import Relocatable
from minidl.devices.base import HostDevice
from minidl.devices.gpu.indexing.cumulative import RunningTotals
from minidl.devices.gpu.indexing.scatter import Scatters
from minidl.devices.gpu.indexing.sorting import Sorts
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.sources import headers
from minidl.devices.gpu.target import Target

COMPILER = shutil.which("g++")
# A misaligned access, which the GPU refuses and the host would forgive, traps.
CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FLAGS = ["-std=c++17", "-w", "-fPIC", "-fwrapv", "-fno-gnu-unique", "-fno-exceptions", "-pipe", *CHECKS]
# It has few multiprocessors, so that small tensors already take several tiles and splits.
TARGET = Target("host", 3, 32, 1024, 48 * 2**10, 2**16, 32764, intrinsics="", product_bytes=228 * 2**10)
STACKS = (ctypes.c_char * (1024 << 17)).from_buffer(mmap.mmap(-1, 1024 << 17))


def host_source(source, target):
    kernels = re.findall(r"__global__ .*?(\w+)\(const __grid_constant__ (\w+)", source)
    for name, text in headers(target).items():
        source = source.replace(f'#include "{name}"', text)
    return source + "".join(f"EMULATE({name}, {argument})\n" for name, argument in kernels)


@functools.cache
def workshop():
    """A folder with the header compiled, as reading it is most of the work for a kernel."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(Path(__file__).with_name("emulator.h"), folder.name)
    subprocess.run([COMPILER, *FLAGS, "-x", "c++-header", header], check=True)
    return folder


@functools.cache
def library(source, target, folder):
    descriptor, path = tempfile.mkstemp(".so", dir=folder)
    os.close(descriptor)
    inputs = ["-include", f"{folder}/emulator.h", "-x", "c++", "-", "-nodefaultlibs", "-lgcc", "-lm"]
    command = [COMPILER, *FLAGS, "-shared", *inputs, "-o", path]
    done = subprocess.run(command, input=host_source(source, target), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000] + source
    return ctypes.CDLL(path)


def has_barriers(source):
    """Whether a generated kernel needs fibres, which are slow."""
    return re.search(r"merge_block\(total|skewed\(THREADS|products.cuh", source) is not None


class Emulator:
    def __init__(self, target=TARGET):
        self.target, self.libraries = target, {}

    def compile(self, sources):
        missing = [source for source in dict.fromkeys(sources) if source not in self.libraries]
        build = functools.partial(library, target=self.target, folder=workshop().name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.libraries.update(zip(missing, pool.map(build, missing), strict=True))

    def launcher(self, source, name, grid, threads, argument, early=False, shared_bytes=0):
        self.compile([source])
        run = getattr(self.libraries[source], f"run_{name}")
        barriers = name != "nest" or has_barriers(source)
        return Relocatable(functools.partial(run, *grid, threads, barriers, STACKS), argument)


class EmulatedGpu(HostDevice):
    """`specialists` are functions from the runner to a solver that goes before the generated one."""

    alignment = 16

    def __init__(self, *specialists, target=TARGET):
        self.emulator = Emulator(target)
        solvers = [make(self.emulator) for make in (*specialists, Scatters, Sorts, RunningTotals, Generated)]
        super().__init__("emulated", "the host", "g++", solvers)
        for solver in self.selector.solvers:
            solver.takes_placeholders = True

    def compile(self, sources):
        self.emulator.compile(sources)
