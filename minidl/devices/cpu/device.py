"""The CPU device."""

import llvmlite.binding as llvm
import numpy as np

from minidl.devices.base import HostDevice
from minidl.devices.cpu import threads
from minidl.devices.cpu.generated import Generated
from minidl.devices.cpu.isa import Isa
from minidl.devices.reference import numpy_solvers


class CpuDevice(HostDevice):
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        hardware = f"{llvm.get_host_cpu_name()} processor, {isa.name}, {threads.count()} threads"
        libraries = f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, NumPy {np.__version__}"
        super().__init__("cpu", hardware, libraries, [Generated(isa), *numpy_solvers()])
