"""The CPU device. Its `jit` engine generates LLVM IR for each problem, and runs it on a pool of threads."""

from minidl.devices.cpu import isa
from minidl.devices.cpu.device import CpuDevice


def open_device(index: int) -> CpuDevice:
    return CpuDevice(isa.chosen())
