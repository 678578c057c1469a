"""The kernel pool: from LLVM IR to callable machine code, compiled once and kept in memory and on disk.

A file is known by the IR itself, the target, the processor and LLVM's version, so a change to any generator is a miss.
LLVM kills the process on an object file that is damaged or meant for another processor, and never sees one.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from minidl.core.files import cached_kernel
from minidl.devices.cpu.isa import Isa

KEPT_KERNELS = 1024  # a launch keeps its own kernel alive, so eviction never breaks one
FORMAT = 2  # of the files, and of the way that `machine_code` compiles

_libraries = itertools.count()


class Kernel(NamedTuple):
    address: int
    library: Any  # the code is unloaded when this is dropped


@functools.lru_cache(maxsize=KEPT_KERNELS)
def kernel(generate: Callable[..., str], isa: Isa, *key: Hashable) -> Kernel:
    """The kernel whose IR is `generate(isa, *key)`."""
    return load(generate(isa, *key), isa)


@functools.lru_cache(maxsize=KEPT_KERNELS)
def load(source: str, isa: Isa) -> Kernel:
    """The function that `source` calls `kernel`."""
    identity = repr((FORMAT, isa, llvm.get_host_cpu_name(), llvm.llvm_version_info, source)).encode()
    code = cached_kernel("cpu", identity, lambda: machine_code(source, isa))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol("kernel").link(_linker(), f"kernel{next(_libraries)}")
    return Kernel(library["kernel"], library)


def load_all(sources: Collection[str], isa: Isa, threads: int) -> None:
    _linker()  # so that the threads share one
    with ThreadPoolExecutor(threads, "minidl-compiler") as compilers:
        list(compilers.map(lambda source: load(source, isa), sources))


def machine_code(source: str, isa: Isa) -> bytes:
    """An object file. The set need not be one that this processor runs."""
    machine = _machine(isa, "optnone" not in source, threading.get_ident())
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = isa.triple, str(machine.target_data)
        module.verify()
        # Generators write their own vectors, unrolling and hoisting, so more passes would only double the wait.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return _emit_object(machine, module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, without the lock by which llvmlite lets one thread into LLVM at a time.

    Most of the compiling happens here, and LLVM needs no lock between threads that have a context and a machine each.
    """
    with ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.lru_cache(maxsize=64)
def _machine(isa: Isa, optimising: bool, thread: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    # Naming a processor gives LLVM a model to schedule by. It also brings that processor's features.
    processor = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}.get(isa.name, "")
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(processor, features, opt=2 * optimising, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if it happens to put over 2 GiB between them.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
