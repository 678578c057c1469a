"""The solvers of a sum over ranks: NCCL between GPUs, and MPI for the rest."""

import atexit
import importlib
import itertools
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from minidl.core.device import Buffer, Device, Launch, OnHost
from minidl.core.op import Op
from minidl.devices.base import HostDevice, SolverDevice, as_array
from minidl.devices.gpu.device import GpuDevice
from minidl.distributed import world
from minidl.ir.dtypes import HALVES, UINT8, widened
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError, LibraryError
from minidl.support.ranks import place
from minidl.tuning.solver import Candidate, Context, Solver


def _bucket(problem: Problem) -> Spec:
    return Spec((sum(spec.size for spec in problem.inputs[1:]),), problem.inputs[1].dtype)


class _Bucketed(Solver):
    """A solver that copies the tensors into its workspace, sums that over the ranks, and copies them out."""

    def __init__(self, op: type[Op], device: Device) -> None:
        self.ops, self.device = (op,), device

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate(f"sum over {place().size} ranks", _bucket(problem).nbytes)

    @abstractmethod
    def add_up(self, buffer: Buffer, spec: Spec) -> None: ...

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        ends = itertools.accumulate((spec.nbytes for spec in problem.inputs[1:]), initial=0)
        parts, spec = [workspace.part(start, end - start) for start, end in itertools.pairwise(ends)], _bucket(problem)

        def launch() -> None:
            for part, source in zip((outputs[0], *parts), inputs, strict=True):
                self.device.copy(part, source)
            self.add_up(workspace, spec)
            for target, part in zip(outputs[1:], parts, strict=True):
                self.device.copy(target, part)

        return launch if self.engine == "nccl" else OnHost(launch)


class Mpi(_Bucketed):
    engine = "mpi"

    def add_up(self, buffer: Buffer, spec: Spec) -> None:
        if isinstance(self.device, HostDevice) and spec.dtype not in HALVES:
            world.add_up(as_array(buffer, spec))
        else:  # MPI has no 16-bit floats, and may not know of GPUs
            values = self.device.read(buffer, spec).astype(widened(spec.dtype), copy=False)
            world.add_up(values)
            self.device.write(buffer, spec, values)


class Nccl(_Bucketed):
    engine = "nccl"

    def __init__(self, op: type[Op], device: GpuDevice) -> None:
        super().__init__(op, device)
        self.gpu = gpu = device.runtime
        self.graphs = device.recorder.graphs
        try:
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nccl")
            self.nccl = importlib.import_module("cupy.cuda.nccl")
            gpu.activate()
            name = world.broadcast(np.frombuffer(self.nccl.get_unique_id(), UINT8)).tobytes()
            self.communicator = self.nccl.NcclCommunicator(place().size, name, place().rank)
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise LibraryError(
                f"NCCL does not start ({reason}). It comes with minidl's `cuda` or `cuda12` extra, and says more "
                "under NCCL_DEBUG=WARN."
            ) from error
        atexit.register(self.close)

    def close(self) -> None:
        """NCCL keeps a communicator until every graph that captured it is gone, and waits for that when told to end."""
        try:
            self.gpu.activate()
            self.gpu.synchronize()
        finally:
            for graph in list(self.graphs):
                graph.destroy()
            self.communicator.destroy()

    def add_up(self, buffer: Buffer, spec: Spec) -> None:
        dtype, stream = getattr(self.nccl, f"NCCL_{spec.dtype.name.upper()}"), int(self.gpu.stream)
        self.gpu.activate()
        self.communicator.allReduce(buffer.address, buffer.address, spec.size, dtype, self.nccl.NCCL_SUM, stream)


def install(op: type[Op], device: Device) -> None:
    """Give a device the solver for `op`: NCCL if every rank has a GPU of its own, and otherwise MPI."""
    if not isinstance(device, SolverDevice):
        raise DeviceError(f"{device} cannot sum over ranks, as it takes no solvers. Derive it from SolverDevice.")
    uuid = device.runtime.uuid if isinstance(device, GpuDevice) else bytes(16)
    gpus = [row.tobytes() for row in world.all_gather(np.frombuffer(uuid, UINT8))]
    direct = len(set(gpus)) == len(gpus) and bytes(16) not in gpus
    if not direct and any(map(any, gpus)) and place().rank == 0:
        warnings.warn("not every rank has a GPU of its own, so sums go through MPI, which is slower.", stacklevel=1)
    device.selector.solvers.insert(0, Nccl(op, device) if direct and isinstance(device, GpuDevice) else Mpi(op, device))
