"""The CPU device."""

from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from minidl.devices.base import HostDevice
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.attention.solver import TiledAttention
from minidl.devices.cpu.control import NativeLoops
from minidl.devices.cpu.convolution.solver import Convolutions
from minidl.devices.cpu.indexing.cumulative import RunningTotals
from minidl.devices.cpu.indexing.overwrite import RowWriter
from minidl.devices.cpu.indexing.scatter import Scatters
from minidl.devices.cpu.indexing.sorting import Sorts
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.memory import Recycler
from minidl.devices.cpu.nests.solver import Generated, SmallProducts
from minidl.devices.cpu.products.as_convolution import MatrixProducts
from minidl.devices.cpu.products.dot import DotProducts
from minidl.devices.cpu.products.tiled import TiledProducts
from minidl.devices.cpu.widened import Widened
from minidl.devices.reference import numpy_solvers

MOST_COMPILERS = 8


class CpuDevice(HostDevice):
    def __init__(self, isa: Isa) -> None:
        self.isa, self.recycler = isa, Recycler(super().allocate)
        self.allocate = self.recycler.allocate  # type: ignore[method-assign]
        hardware = f"{llvm.get_host_cpu_name()} processor, {isa.name}, {threads.count()} threads"
        libraries = f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, NumPy {np.__version__}"
        fallbacks = numpy_solvers()
        for solver in fallbacks:
            solver.last_resort = True
        machine = Machine(isa, threads.count())
        generated, convolutions = Generated(isa), Convolutions(machine)
        products = [convolutions, MatrixProducts(convolutions)]
        widened = [Widened(solver, generated) for solver in products]
        solvers = [generated, DotProducts(machine), SmallProducts(isa), *widened, *products, TiledProducts(machine)]
        solvers += [solver(machine) for solver in (TiledAttention, Scatters, Sorts, RunningTotals, RowWriter)]
        for solver in solvers:
            solver.takes_placeholders = True
        super().__init__("cpu", hardware, libraries, [*solvers, *fallbacks])
        self.control = NativeLoops(self)

    def release_unused_memory(self) -> None:
        self.recycler.release()

    def compile(self, sources: Sequence[str]) -> None:
        missing = {source for source in sources if not kernel_cache.is_loaded(source, self.isa)}
        if len(missing) > 2:  # Fewer are not worth any threads, and are compiled when they are bound.
            longest_first = sorted(missing, key=len, reverse=True)
            kernel_cache.load_all(longest_first, self.isa, min(threads.count(), MOST_COMPILERS))
