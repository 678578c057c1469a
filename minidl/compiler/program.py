"""A Program: a trace's schedule, with the buffers of the Variables and tensors that it uses."""

from collections.abc import Hashable

from minidl.compiler.executor import Executor
from minidl.compiler.schedule import Schedule
from minidl.core import sharing
from minidl.core.device import Buffer
from minidl.core.tensor import Tensor


class Program:
    """A lowered trace. It has no memory of its own: an Arena fits its `schedule`, and gives it an `executor`."""

    def __init__(self, fastest: Schedule) -> None:
        self.fastest = self.schedule = fastest
        self.device = fastest.device
        self.room: int | None = None  # The least memory of its own that it has been asked to make do with.
        self.executor: Executor | None = None
        self.buffers: dict[Hashable, Buffer] = {variable: variable._storage for variable in fastest.variables}
        for value, constant in fastest.graph.constants.items():
            if isinstance(constant, Tensor):
                sharing.detach(constant)
                self.buffers[value] = constant._storage

    def is_stale(self) -> bool:
        """Return whether a Variable has left the buffer that this program would use, so that it can never run again."""
        return any(variable._buffer is not self.buffers[variable] for variable in self.fastest.variables)
