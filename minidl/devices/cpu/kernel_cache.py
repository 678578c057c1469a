"""The kernel cache: from LLVM IR to callable machine code, compiled once and kept in memory and on disk.

A file is known by the IR itself, the target, the processor and LLVM's version, so a change to any generator is a miss.
LLVM kills the process on an object file that is damaged or meant for another processor, and never sees one.
LLVM has locks and global state of its own, so it is only called inside `undisturbed`.
"""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm

from minidl.devices.cpu.isa import ISAS, Isa
from minidl.devices.cpu.llvm import unlocked
from minidl.support.files import cached_kernel
from minidl.support.forks import Lock, undisturbed

KEPT_KERNELS = 1024  # A launch keeps its own kernel alive, so eviction never breaks one.
FORMAT = 2  # Raise this when the files change, or the way that `machine_code` compiles.

_numbers = itertools.count()
_unused_libraries: deque[Any] = deque()
_linking = Lock()
_loaded: "weakref.WeakValueDictionary[tuple[str, Isa], LoadedKernel]" = weakref.WeakValueDictionary()


class LoadedKernel:
    """Loaded machine code. Any thread may drop it at any moment, so it is left for the next `load` to unload."""

    def __init__(self, library: Any) -> None:
        self.address: int = library["kernel"]
        weakref.finalize(self, _unused_libraries.append, library).atexit = False


@functools.lru_cache(maxsize=KEPT_KERNELS)
def source(generate: Callable[..., str], isa: Isa, *key: Hashable) -> str:
    """Return the IR `generate(isa, *key)`, which is written only once."""
    return generate(isa, *key)


def kernel(generate: Callable[..., str], isa: Isa, *key: Hashable) -> LoadedKernel:
    """Return the kernel whose IR is `generate(isa, *key)`."""
    return load(source(generate, isa, *key), isa)


@functools.lru_cache(maxsize=KEPT_KERNELS)
@undisturbed()
def load(source: str, isa: Isa) -> LoadedKernel:
    """Return the function named `kernel` in `source`, loaded and ready to call."""
    identity = repr((FORMAT, isa, llvm.get_host_cpu_name(), llvm.llvm_version_info, source)).encode()
    code = cached_kernel("cpu", identity, lambda: machine_code(source, isa))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
    with _linking:
        while _unused_libraries:
            _unused_libraries.pop().close()
        kernel = _loaded[source, isa] = LoadedKernel(builder.link(_linker(), f"kernel{next(_numbers)}"))
    return kernel


def is_loaded(source: str, isa: Isa) -> bool:
    return (source, isa) in _loaded


def load_all(sources: Collection[str], isa: Isa, threads: int) -> None:
    """Load kernels side by side, ahead of their use."""
    loads: list[Future[LoadedKernel]] = []
    compilers = ThreadPoolExecutor(threads, "minidl-compiler")
    try:
        # Python refuses new work once the main thread has ended. Each kernel is then loaded when it is bound.
        with suppress(RuntimeError):
            loads.extend(compilers.submit(load, source, isa) for source in sources)
        for each in loads:
            each.result()
    finally:
        compilers.shutdown(cancel_futures=True)


def machine_code(source: str, isa: Isa) -> bytes:
    """Return `source` compiled to an object file. The instruction set need not be one that this processor runs."""
    machine = _machine(isa, "optnone" not in source, threading.get_ident())
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Generators write their own vectors, unrolling and hoisting, so more passes would only double the wait.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return unlocked.emit_object(machine, module)


@functools.lru_cache(maxsize=64)
def _machine(isa: Isa, optimising: bool, thread: int) -> Any:
    """Return a target machine. Each thread has its own, as one cannot generate code on two threads at once."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    # Naming a processor gives LLVM a model to schedule by. It also brings that processor's features.
    processor = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}.get(isa.name, "")
    target = llvm.Target.from_triple(isa.triple)
    # The linker on Windows may put code and constants any distance apart, so addresses there take all 64 bits.
    far = {"reloc": "static", "codemodel": "jitdefault", "jit": True}
    addressing = far if isa.system == "windows" else {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(processor, features, opt=2 * optimising, **addressing)


@functools.cache
def _linker() -> Any:
    """Return the linker: JITLink, which keeps a kernel's constants within its reach, or on Windows the older one.

    Neither has a page that is writable and executable at once, which macOS on Arm forbids.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=ISAS["generic"].system != "windows", suppress_errors=True)
