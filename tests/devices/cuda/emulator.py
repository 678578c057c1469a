"""A device that runs the GPU's generated kernels on the host, compiled as C++, so that CI tests their logic."""

import ctypes
import hashlib
import os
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
    files = kernel_files() | {"hardware.cuh": Path(__file__).with_name("emulator.h").read_text()}
    for name, text in files.items():
        source = source.replace(f'#include "{name}"', text)
    return source + "EMULATE(nest) EMULATE(merge)\n"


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
        run, barriers = getattr(self.libraries[source], f"run_{name}"), "finish(total" in source
        return lambda: run(*grid, threads, barriers, STACKS, argument)


class EmulatedGpu(HostDevice):
    def __init__(self):
        self.emulator = Emulator()
        super().__init__("emulated", "the host", "g++", [Generated(self.emulator)])

    def compile(self, sources):
        self.emulator.compile(sources)
