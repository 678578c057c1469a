"""What compiling on several threads relies on in llvmlite's private parts."""

import ctypes
from unittest import mock

from llvmlite.binding import ffi

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.llvm import unlocked
from tests.devices.cpu.test_kernel_cache import GENERIC, storing


def compiled_by(emit_object):
    """Return a kernel's code, and the most times that llvmlite's lock was held while LLVM generated it."""
    wrapper, held, seen = ffi.lib.LLVMPY_TargetMachineEmitToMemory, [], []
    callbacks, function = (lambda: held.append(True), held.pop), wrapper._cfn

    def watched(*arguments):
        seen.append(len(held))
        return function(*arguments)

    ffi.register_lock_callback(*callbacks)
    try:
        with mock.patch.object(unlocked, "emit_object", emit_object), mock.patch.object(wrapper, "_cfn", watched):
            return kernel_cache.machine_code(storing(3), GENERIC), max(seen)
    finally:
        ffi.unregister_lock_callback(*callbacks)


def test_it_gives_the_code_of_the_public_call_without_the_lock_that_this_still_takes():
    code, locks = compiled_by(lambda machine, module: machine.emit_object(module))
    assert locks == 1
    assert compiled_by(unlocked.emit_object) == (code, 0)


def test_the_private_function_has_the_signature_that_it_is_called_with():
    function = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
    expected = [ffi.LLVMTargetMachineRef, ffi.LLVMModuleRef, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p)]
    assert (list(function.argtypes), function.restype) == (expected, ffi.LLVMMemoryBufferRef)
