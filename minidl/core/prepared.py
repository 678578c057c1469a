"""Plain calls of which nothing is left to do but to allocate and to launch."""

from __future__ import annotations

from collections.abc import Sequence

from minidl.core.device import Buffer, Device, Launch, Routine
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, new_tensor
from minidl.ir.operation import Choice
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError


class Prepared:
    """A function from tensors to new ones. Its routine takes the inputs' buffers, the outputs', and one of scratch."""

    def __init__(self, device: Device, outputs: Sequence[Spec], scratch_bytes: int, routine: Routine) -> None:
        self.device, self.scratch_bytes, self.routine = device, scratch_bytes, routine
        self._outputs = [(Tensor(spec)._spec, spec.nbytes) for spec in outputs]  # That refuses a size past the limit.
        self._no_scratch = device.allocate(0)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        device, buffers, outputs = self.device, [], []
        for x in inputs:
            buffers.append(x._buffer or x._storage)
        for spec, nbytes in self._outputs:
            buffers.append(buffer := device.allocate(nbytes))
            outputs.append(new_tensor(spec, device, buffer))
        try:
            buffers.append(device.allocate(self.scratch_bytes) if self.scratch_bytes else self._no_scratch)
        except DeviceMemoryError as error:
            self._without_scratch(buffers, error)
        else:
            self.routine(buffers)
        return tuple(outputs)

    def _without_scratch(self, buffers: list[Buffer], error: DeviceMemoryError) -> None:
        """Fill the outputs in another way, as there is no memory for the scratch buffer."""
        raise error


class PreparedChoice(Prepared):
    """One solver's way to run one problem."""

    def __init__(self, device: Device, choice: Choice, outputs: Sequence[Spec]) -> None:
        count, self.choice = len(choice.problem.inputs), choice

        def bind(buffers: Sequence[Buffer]) -> Launch:
            return device.bind(choice, buffers[:count], buffers[count:-1], buffers[-1])

        sizes = [*(spec.nbytes for spec in (*choice.problem.inputs, *outputs)), choice.workspace_bytes]
        super().__init__(device, outputs, choice.workspace_bytes, device.routine([choice], sizes, bind))


class PreparedContraction(PreparedChoice):
    """A convolution or a product. Its layer hears of the choice, which may be a leaner one when memory is short."""

    def __init__(self, device: Device, choice: Choice, outputs: Sequence[Spec]) -> None:
        super().__init__(device, choice, outputs)
        routine = self.routine

        def noting(buffers: Sequence[Buffer]) -> None:
            routine(buffers)
            if (scope := current_scope()).log is not None:
                scope.log.note(choice, scope, device)

        self.routine = noting

    def _without_scratch(self, buffers: list[Buffer], error: DeviceMemoryError) -> None:
        device, choice, count = self.device, self.choice, len(self.choice.problem.inputs)
        scope = leaner = current_scope()
        while choice.workspace_bytes and not scope.settings.deterministic:  # Another algorithm would give other bits.
            leaner = leaner.short_of_memory(choice.workspace_bytes)
            choice = device.choose(choice.problem, leaner)
            try:
                workspace = device.allocate(choice.workspace_bytes)
            except DeviceMemoryError:
                continue
            with device.exclusive:
                device.bind(choice, buffers[:count], buffers[count:], workspace)()
            if scope.log is not None:
                scope.log.note(choice, scope, device)
            return
        raise error
