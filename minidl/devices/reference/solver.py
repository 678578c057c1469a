"""The base of the NumPy solvers, which work on arrays and never on 16-bit floats."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from minidl.core.device import Buffer, Launch
from minidl.devices.base import as_array
from minidl.ir.dtypes import HALVES, UINT8, Array, widened
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Spec
from minidl.tuning.solver import Candidate, Context, Solver

Located = tuple[Buffer, Spec]  # Where a tensor lies, and how.


class NumpySolver(Solver):
    engine = "numpy"

    @abstractmethod
    def run(self, op: Operation, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> None: ...

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        sources, targets = zip(inputs, problem.inputs, strict=True), zip(outputs, problem.outputs, strict=True)
        return self.launch(problem.op, list(sources), list(targets), workspace)

    def launch(self, op: Operation, inputs: Sequence[Located], outputs: Sequence[Located], workspace: Buffer) -> Launch:
        sources, targets = ([as_array(*each) for each in operands] for operands in (inputs, outputs))
        scratch = as_array(workspace, Spec((workspace.nbytes,), UINT8))

        def launch() -> None:
            results = [np.empty_like(y, widened(y.dtype)) if y.dtype in HALVES else y for y in targets]
            with np.errstate(all="ignore"):  # infinities and NaNs are results, as on any other device
                self.run(op, [x.astype(widened(x.dtype), copy=False) for x in sources], results, scratch)
                for target, result in zip(targets, results, strict=True):
                    if result is not target:
                        target[...] = result

        return launch
