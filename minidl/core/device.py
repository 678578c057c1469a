"""The Device interface, and finding a device by name."""

from __future__ import annotations

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.ir.dtypes import UINT8, Array
from minidl.ir.operation import Choice, Operation, Problem
from minidl.ir.scope import PRECISIONS, Scope
from minidl.ir.spec import Spec
from minidl.support.errors import ArgumentError, DeviceError, UnavailableError, UnusedGpuError
from minidl.support.files import warn_once
from minidl.support.forks import Lock, cached_property, undisturbed
from minidl.support.ranks import place

Launch = Callable[[], None]


@dataclass(frozen=True, slots=True)
class InOrder:
    """Launches that run one after another."""

    launches: Sequence[Launch]

    def __call__(self) -> None:
        for each in self.launches:
            each()


def in_order(launches: Sequence[Launch]) -> Launch:
    """Return one launch that runs these one after another."""
    return launches[0] if len(launches) == 1 else InOrder(launches)


class Buffer(NamedTuple):
    """A run of bytes on a device. It keeps the allocation that it is part of alive."""

    memory: Any
    offset: int
    nbytes: int
    address: int

    def part(self, offset: int, nbytes: int) -> Buffer:
        memory, start, _, address = self
        return tuple.__new__(Buffer, (memory, start + offset, nbytes, address + offset))  # Calling the class is slower.


Routine = Callable[[Sequence[Buffer]], None]  # A launch that is given its buffers at each call.


class Step(NamedTuple):
    """One launch of a compiled function, with the memory that it touches."""

    launch: Launch
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    aside: bool = False  # Whether the steps after it are meant to run meanwhile.


@dataclass(frozen=True)
class OnHost:
    """A launch in which the host takes part each time, so that a device cannot record it."""

    launch: Launch

    def __call__(self) -> None:
        self.launch()


class Device(ABC):
    """Memory, and a way to run ops on it. Get one with `md.device`. It equals its `name`.

    `precisions` lists the values of the setting `precision` that it supports.
    """

    # All but `describe`, `precisions` and `synchronize` is for writing a device, and is as provisional as `extend`.

    name: str
    on_host = False  # Whether its memory is the host's, which can be read without waiting.
    overwrites_rows = False  # Whether the last stage of a kernel may write its result over an operand.
    precisions: tuple[str, ...] = PRECISIONS  # Those in which it can run convolutions and matrix products.
    asynchronous = False  # Whether launches return before they have run.
    # Held around each use of the device, if its launches must not come from two threads at once.
    exclusive: AbstractContextManager[None] = nullcontext()
    alignment = 1  # The addresses that its solvers take are multiples of this, and of an element's bytes.
    revision = 0  # It goes up whenever `choose` may answer otherwise than before, as plain calls keep the answers.

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a device cannot be pickled, nor what is on it. Use its name, state_dict() or md.save.")

    def __deepcopy__(self, memo: object) -> Device:
        return self

    @abstractmethod
    def describe(self) -> str:
        """The hardware and the versions of the libraries that drive it."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @cached_property
    def no_bytes(self) -> Buffer:
        """A buffer of no size, for all the launches that need no scratch."""
        return self.allocate(0)

    @abstractmethod
    def write(self, buffer: Buffer, spec: Spec, array: Array) -> None:
        """Copy in an array of the spec's shape, whatever its strides, byte order and dtype. The spec is dense."""

    @abstractmethod
    def read(self, buffer: Buffer, spec: Spec) -> Array:
        """A row-major copy on the host. The spec may have any strides and offset."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def view(self, buffer: Buffer, spec: Spec) -> Any:
        """The buffer as an array of the device's own library, sharing its memory."""

    @abstractmethod
    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        """Take in a DLPack exporter: shared if it is aligned as the solvers need, else copied."""

    @abstractmethod
    def choose(self, problem: Problem, scope: Scope) -> Choice: ...

    @abstractmethod
    def bind(
        self, choice: Choice, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer
    ) -> Launch: ...

    def routine(
        self, choices: Sequence[Choice], sizes: Sequence[int], bind: Callable[[Sequence[Buffer]], Launch]
    ) -> Routine:
        """Return a function that has the effect of `bind(buffers)()`, for any buffers of these sizes.

        `bind` binds these choices, and may be called only once, with placeholders. Any thread may call the routine.
        """

        def routine(buffers: Sequence[Buffer]) -> None:
            with self.exclusive:
                bind(buffers)()

        return routine

    def supports(self, op: type[Operation]) -> bool:
        """Whether any of its solvers lists this kind of op, which one with a decomposition or a fused one may lack."""
        return False

    def beats_decomposition(self, choice: Choice) -> bool:
        """Whether a choice for an op with a decomposition is better than that decomposition, compiled."""
        return True

    def anticipate(self, choice: Choice) -> None:  # noqa: B027 - optional
        """Told of a choice that will soon be bound, a device can begin to compile it in the background."""

    def prepare(self, choices: Sequence[Choice]) -> None:  # noqa: B027 - optional
        """Told of many choices before any is bound, a device can compile them together."""

    def compile(self, sources: Sequence[str]) -> None:  # noqa: B027 - optional
        """Compile many kernels at once, ahead of their being bound."""

    def pinned(self, nbytes: int) -> Array:
        """Bytes on the host that `send` can copy from without making the host wait."""
        return np.empty(nbytes, UINT8)

    def send(self, buffer: Buffer, pinned: Array) -> None:
        """Start copying bytes in, after the launches so far and beside later ones. Use neither until `await_sent`."""
        self.write(buffer, Spec(pinned.shape, UINT8), pinned)

    def await_sent(self) -> None:  # noqa: B027 - optional
        """Wait until everything sent has arrived."""

    def free_bytes(self) -> int | None:
        """Return how much more memory can be allocated, or None if the device cannot tell."""
        return None

    def release_unused_memory(self) -> None:  # noqa: B027 - optional
        """Give back any memory that is kept only for later allocations."""

    def synchronize(self) -> None:  # noqa: B027 - optional
        """Wait until every launch so far has run."""

    def capture(self, steps: Sequence[Step]) -> Launch:
        """One launch that has the effect of all the steps in order."""
        return in_order([step.launch for step in steps])

    @abstractmethod
    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        """Run the launches in order, and give the seconds that each took on the device."""


def offered_choice(device: Device, problem: Problem, scope: Scope) -> Choice | None:
    """Return a device's choice for a problem, or None if it cannot run that within the scope's settings."""
    try:
        return device.choose(problem, scope)
    except UnavailableError:
        return None


def strided(memory: Array, offset: int, spec: Spec) -> Array:
    """Host bytes seen as the array that a spec describes."""
    strides = [stride * spec.dtype.itemsize for stride in spec.strides]
    first = offset + spec.offset * spec.dtype.itemsize
    return np.ndarray(spec.shape, spec.dtype, memory, first, strides if spec.size else None)


# Each module has `open_device(index)` and `count()`. None is imported until it is asked for.
_GPUS = {"cuda": "minidl.devices.cuda", "hip": "minidl.acceptance"}  # The second opens devices/hip, and checks it.
_MODULES = {**_GPUS, "cpu": "minidl.devices.cpu", "reference": "minidl.devices.reference"}
_opened: dict[str, Device] = {}
_opening = Lock()
_registered: list[str] = []


def register_device(new: Device) -> None:
    """Make a device of your own answer to its name, wherever a device's name is taken."""
    name = getattr(new, "name", None)
    if not (isinstance(new, Device) and isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*(:[0-9]+)?", name)):
        raise DeviceError(f"register_device takes a Device with a lower-case name such as 'npu', but got {name!r}.")
    with _opening:
        if name in _opened or name.partition(":")[0] in _MODULES:
            raise DeviceError(f"there is already a device called {name!r}. Give yours another name.")
        _opened[name] = new
        _registered.append(name)


def device(name: str | Device | None = None) -> Device:
    """The device called "cpu", "cuda", "cuda:1", "hip" or "reference"; with no name, the best there is.

    "cuda" is NVIDIA's first GPU or, under mpiexec or srun, that of this process's rank on its host. "hip" is the same
    for AMD's. A GPU whose driver or libraries are broken is an error, and not a reason to take the CPU.
    """
    if isinstance(name, Device):
        return name
    if name is None:
        return _best_device()
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    pattern = r"(cpu|reference)|(cuda|hip)(?::([0-9]{1,4}))?"
    match = re.fullmatch(pattern, name.strip().lower()) if type(name) is str else None
    if not match:
        raise DeviceError(f"there is no device called {name!r}. Use 'cpu', 'cuda', 'cuda:1', 'hip' or 'reference'.")
    index = int(match[3] or 0)
    if match[2] and match[3] is None and place().local_rank:
        index = place().local_rank % max(importlib.import_module(_GPUS[match[2]]).count(), 1)
    canonical = match[1] or f"{match[2]}:{index}"
    with undisturbed(), _opening:  # A forked child could never finish an import that another thread had begun.
        if canonical not in _opened:
            _opened[canonical] = importlib.import_module(_MODULES[match[1] or match[2]]).open_device(index)
        return _opened.setdefault(name, _opened[canonical])


def _best_device() -> Device:
    unused = None
    for kind in _GPUS:
        try:
            return device(kind)
        except UnavailableError as error:
            unused = unused or (str(error) if isinstance(error, UnusedGpuError) else None)
    if unused:
        warn_once(UnusedGpuError, f"using the CPU, though there is a GPU: {unused}")
    return device("cpu")


def survey() -> dict[str, Device | DeviceError]:
    """Every device by name, best first, or why it cannot be used."""
    found: dict[str, Device | DeviceError] = {}
    names: list[str] = []
    for kind, module in _GPUS.items():
        try:
            names += [f"{kind}:{index}" for index in range(importlib.import_module(module).count())]
        except DeviceError as error:
            found[kind] = error
    for name in (*names, "cpu", "reference", *_registered):
        try:
            found[name] = device(name)
        except DeviceError as error:
            found[name] = error
    return found


def available_devices() -> list[str]:
    """The names of the devices that work here, best first."""
    return [name for name, found in survey().items() if isinstance(found, Device)]
