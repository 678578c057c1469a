"""The two ops that make a tensor from nothing."""

from dataclasses import dataclass

from minidl.core.op import Op
from minidl.ir import expr
from minidl.ir.dtypes import INT64, DType
from minidl.ir.spec import Shape, Spec


@dataclass(frozen=True)
class Fill(Op):
    """One constant in every element."""

    family = "elementwise"
    shape: Shape
    constant: expr.Expr
    dtype: DType

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.shape, self.dtype),)


@dataclass(frozen=True)
class Arange(Op):
    """0, 1, 2 and so on, as int64."""

    family = "elementwise"
    count: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec((self.count,), INT64),)
