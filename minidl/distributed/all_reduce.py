"""The op that sums tensors over the ranks, and its solvers: NCCL between GPUs, and MPI for the rest."""

import functools
import importlib
import itertools
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core.device import Buffer, Device, OnHost
from minidl.core.dispatch import apply, common_device, untaped, untraced
from minidl.core.errors import DeviceError
from minidl.core.op import Launch, Op, Problem
from minidl.core.ranks import place
from minidl.core.spec import HALVES, INT32, UINT8, Spec, widened
from minidl.core.tensor import Tensor, Variable
from minidl.devices.base import HostDevice, SolverDevice, as_array
from minidl.distributed import world
from minidl.tuning.solver import Candidate, Context, Solver


@dataclass(frozen=True)
class AllReduce(Op):
    """From a token and tensors of one dtype, to the next token and their sums. They travel as one bucket.

    Every rank must run the same ones in the same order, though its graph may differ, as with an empty batch. Passing
    the token through a Variable keeps the compiler from dropping, merging or reordering any.
    """

    family = "reduce"
    collective = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs


def _bucket(problem: Problem) -> Spec:
    return Spec((sum(spec.size for spec in problem.inputs[1:]),), problem.inputs[1].dtype)


class _Bucketed(Solver):
    ops = (AllReduce,)

    def __init__(self, device: Device) -> None:
        self.device = device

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

    def __init__(self, device: Device, gpu: Any) -> None:
        super().__init__(device)
        self.gpu = gpu
        try:
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nccl")
            self.nccl = importlib.import_module("cupy.cuda.nccl")
            gpu.activate()
            name = world.from_first(np.frombuffer(self.nccl.get_unique_id(), UINT8)).tobytes()
            self.communicator = self.nccl.NcclCommunicator(place().size, name, place().rank)
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise DeviceError(f"NCCL does not start ({reason}). It comes with minidl's `cuda` extra.") from error

    def add_up(self, buffer: Buffer, spec: Spec) -> None:
        dtype, stream = getattr(self.nccl, f"NCCL_{spec.dtype.name.upper()}"), int(self.gpu.stream)
        self.gpu.activate()
        self.communicator.allReduce(buffer.address, buffer.address, spec.size, dtype, self.nccl.NCCL_SUM, stream)


@functools.cache
def connected(device: Device) -> Variable:
    """Give a device its solver, and return its token. Every rank must come here at the same point."""
    if not isinstance(device, SolverDevice):
        raise DeviceError(f"{device} cannot sum over ranks, as it takes no solvers. Derive it from SolverDevice.")
    gpu = getattr(device, "gpu", None)
    gpus = [row.tobytes() for row in world.from_each(np.frombuffer(gpu.uuid if gpu else bytes(16), UINT8))]
    direct = len(set(gpus)) == len(gpus) and bytes(16) not in gpus
    if not direct and any(map(any, gpus)) and place().rank == 0:
        warnings.warn("not every rank has a GPU of its own, so sums go through MPI, which is slower.", stacklevel=1)
    device.selector.solvers.insert(0, Nccl(device, gpu) if direct else Mpi(device))
    with untraced():
        token = Variable(np.zeros((), INT32), trainable=False, device=device)
        apply(AllReduce(), token, token)  # NCCL connects on first use, which is better not inside a capture
    return token


def all_reduce(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The sums over the ranks of some tensors, which have one dtype, the native layout and at least one element."""
    device = common_device(tensors)
    if device is None:
        raise DeviceError("only tensors on a device can be summed over ranks. Make them with md.tensor.")
    token = connected(device)
    with untaped():
        following, *sums = apply(AllReduce(), token, *tensors)
        token.assign(following)
    return sums
