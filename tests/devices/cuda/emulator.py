"""A device that runs the GPU's kernels on the host, compiled as C++, so that CI tests their logic."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minidl.core.files import cache_folder
from minidl.devices.base import HostDevice
from minidl.devices.cuda.generate import kernel_files
from minidl.devices.cuda.generated import Generated

COMPILER = shutil.which("g++")
STACKS = ctypes.create_string_buffer(256 << 17)


def host_source(source):
    kernels = re.findall(r"__global__ .*?(\w+)\(const __grid_constant__ (\w+)", source)
    for name, text in (kernel_files() | {"hardware.cuh": ""}).items():
        source = source.replace(f'#include "{name}"', text)
    header = Path(__file__).with_name("emulator.h").read_text()
    return header + source + "".join(f"EMULATE({name}, {argument})\n" for name, argument in kernels)


class Emulator:
    multiprocessors = 3  # few, so that small tensors already take several turns and splits

    def __init__(self):
        self.libraries = {}

    def compile(self, sources):
        missing = [source for source in dict.fromkeys(sources) if source not in self.libraries]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.libraries.update(zip(missing, pool.map(self._build, missing), strict=True))

    @staticmethod
    def _build(source):
        text = host_source(source).encode()
        path = cache_folder() / "emulated" / f"{hashlib.sha256(text).hexdigest()}.so"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A misaligned access, which the GPU refuses and the host would forgive, traps.
            checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fwrapv", "-fno-gnu-unique"]
            command = [COMPILER, "-std=c++17", "-w", "-shared", "-fPIC", *checks, "-x", "c++", "-", "-o", path]
            done = subprocess.run(command, input=text, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()[:3000] + source
        return ctypes.CDLL(str(path))

    def launcher(self, source, name, grid, threads, argument):
        self.compile([source])
        run = getattr(self.libraries[source], f"run_{name}")
        barriers = name != "nest" or "finish(total" in source  # fibres are slow, and only a nest that reduces waits
        return lambda: run(*grid, threads, barriers, STACKS, argument)


class EmulatedGpu(HostDevice):
    """`specialists` are functions from the runner to a solver that goes before the generated one."""

    def __init__(self, *specialists):
        self.emulator = Emulator()
        super().__init__("emulated", "the host", "g++", [make(self.emulator) for make in (*specialists, Generated)])

    def compile(self, sources):
        self.emulator.compile(sources)
