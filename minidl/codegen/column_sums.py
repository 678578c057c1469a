"""ColumnSums: a staged kernel that also sums values across its rows, as the gradient of a norm's weight does."""

from dataclasses import dataclass

from minidl.codegen.fused import Fused
from minidl.core.reductions import Reduce
from minidl.ir.operation import Operation
from minidl.ir.spec import Spec


@dataclass(frozen=True)
class ColumnSums(Operation):
    """The outputs of a staged subgraph, with each of the last few replaced by its sum over all the rows."""

    family = "fused"
    takes_views = True
    by_rows: Fused
    sums: tuple[Reduce, ...]

    @property
    def name(self) -> str:
        return f"{self.by_rows.name} and column sums"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        outputs, count = self.by_rows.infer(*inputs), len(self.sums)
        totals = (total.infer(terms)[0] for total, terms in zip(self.sums, outputs[-count:], strict=True))
        return (*outputs[:-count], *totals)
