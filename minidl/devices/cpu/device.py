"""The CPU device."""

from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from minidl.devices.base import HostDevice
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.attention.solver import TiledAttention
from minidl.devices.cpu.convolution.solver import Convolutions
from minidl.devices.cpu.cumulative import RunningTotals
from minidl.devices.cpu.dot_products import DotProducts
from minidl.devices.cpu.generated import Generated
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.memory import Recycler
from minidl.devices.cpu.overwrite import RowWriter
from minidl.devices.cpu.products import MatrixProducts, SmallProducts, Widened
from minidl.devices.cpu.scatter import Scatters
from minidl.devices.cpu.sorting import Sorts
from minidl.devices.cpu.tiled_products import TiledProducts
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
        solvers = [generated, DotProducts(isa), SmallProducts(isa), *widened, *products, TiledProducts(machine)]
        solvers += [TiledAttention(machine), Scatters(machine), Sorts(machine), RunningTotals(isa), RowWriter(isa)]
        for solver in solvers:
            solver.takes_placeholders = True
        super().__init__("cpu", hardware, libraries, [*solvers, *fallbacks])

    def release_unused_memory(self) -> None:
        self.recycler.release()

    def compile(self, sources: Sequence[str]) -> None:
        if (
            len(distinct := {source for source in sources if not kernel_cache.is_loaded(source, self.isa)}) > 2
        ):  # fewer are compiled when they are bound
            kernel_cache.load_all(
                sorted(distinct, key=len, reverse=True), self.isa, min(threads.count(), MOST_COMPILERS)
            )
