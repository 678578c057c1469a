"""Emitting machine code on several threads at once. This is the only use of llvmlite's private parts.

llvmlite takes one global lock around every call into LLVM, has no switch for that, and does not export LLVM's own C
interface. Nearly all of a kernel's compile time is spent in one call, which needs no lock between threads that each
have their own context and target machine. So that call goes to the C function beneath llvmlite's locking wrapper.
pyproject.toml pins llvmlite's minor version, and tests/devices/cpu/test_unlocked.py fails if that function changes.
"""

import ctypes
from typing import Any

from llvmlite.binding import ffi


def emit_object(machine: Any, module: Any) -> bytes:
    """Return what `machine.emit_object(module)` does, without holding llvmlite's lock while LLVM generates code."""
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
