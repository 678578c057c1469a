"""The instruction sets that kernels are generated for, and which of them this processor runs."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from minidl.support.errors import DeviceError

LINE = 64  # The bytes in a cache line.
UNCACHED_BYTES = 2**23  # A larger result has left the caches by the time that it is read.
_HOST = llvm.get_process_triple()
_X86 = _HOST if _HOST.startswith("x86_64") else "x86_64-unknown-linux-gnu"
_ARM = _HOST if _HOST.startswith(("aarch64", "arm64")) else "aarch64-unknown-linux-gnu"


class Isa(NamedTuple):
    """An instruction set, as far as kernels and LLVM must know it."""

    name: str
    vector_bytes: int
    registers: int  # This counts vector registers.
    fma: bool
    triple: str
    features: tuple[str, ...]  # These are in LLVM's spelling.

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def system(self) -> str:
        """The operating system, such as "linux", "windows" or "darwin24.0.0"."""
        return self.triple.split("-")[2]


class Machine(NamedTuple):
    """What the blocking of a product or a convolution depends on."""

    isa: Isa
    threads: int

    @property
    def cache_bytes(self) -> int:
        """The second-level cache that processors with this instruction set commonly have for each core."""
        return 2**20 if self.isa.name == "avx512" else 2**19


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
ISAS = {  # The best is first.
    isa.name: isa
    for isa in (
        Isa("avx512", 64, 32, True, _X86, (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
        Isa("avx2", 32, 16, True, _X86, _AVX2),
        Isa("avx", 32, 16, False, _X86, ("avx",)),
        Isa("neon", 16, 32, True, _ARM, ("neon",)),
        Isa("generic", 16, 16, False, _HOST, ()),
    )
}


@functools.cache
def runnable() -> tuple[Isa, ...]:
    """Return the sets that this processor and its operating system support, best first."""
    try:
        present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    except RuntimeError:  # LLVM cannot ask on every system.
        present = set()
    present.add("neon")  # It is part of every 64-bit Arm.
    return tuple(isa for isa in ISAS.values() if isa.triple == _HOST and present.issuperset(isa.features))


def chosen() -> Isa:
    """Return the best set that runs here, or the one that MINIDL_ISA names."""
    name = os.environ.get("MINIDL_ISA", "").strip().lower().replace("-", "")
    if not name:
        return runnable()[0]
    if ISAS.get(name) not in runnable():
        why = "this processor does not have it" if name in ISAS else "there is no such instruction set"
        usable = ", ".join(isa.name for isa in runnable())
        raise DeviceError(f"MINIDL_ISA is {os.environ['MINIDL_ISA']!r}, but {why}. Unset it, or use one of: {usable}.")
    return ISAS[name]
