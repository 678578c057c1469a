"""ProductNest: a fused kernel that computes some of its operands itself, as matrix products or convolutions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minidl.codegen.fused import Fused, Member, specs_within
from minidl.core.elementwise import Elementwise
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Spec


@dataclass(frozen=True)
class ProductNest(Operation):
    """A fused op in which the inputs at `slots` are the results of `cores`, each a product or a convolution.

    A core's first operand stands in the place of its result, and the second operands are the last inputs. Unlike a
    Contraction it is made after fusion, so it has all that a fused kernel can: masks as bits, views, and many outputs.
    """

    family = "fused"
    takes_views = True
    nest: Fused
    slots: tuple[int, ...] = ()
    cores: tuple[Operation, ...] = ()
    stores_last: bool = False  # Whether the last output is the last core's result.

    @property
    def name(self) -> str:
        return "+".join([*(core.name for core in self.cores), self.nest.name])

    def products(self, *inputs: Spec) -> list[Problem]:
        seconds = inputs[len(inputs) - len(self.cores) :]
        return [Problem(core, (inputs[n], b)) for core, n, b in zip(self.cores, self.slots, seconds, strict=True)]

    def nest_problem(self, *inputs: Spec) -> Problem:
        """Return the fused op on the products' results."""
        results = {slot: each.outputs[0] for slot, each in zip(self.slots, self.products(*inputs), strict=True)}
        return Problem(self.nest, tuple(results.get(slot, spec) for slot, spec in enumerate(inputs)))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.nest_problem(*inputs).outputs

    def core_problem(self, *inputs: Spec) -> Problem:
        return self.products(*inputs)[0]

    def operations(self, *inputs: Spec) -> int:
        return sum(product.operations for product in self.products(*inputs))

    def computing(self, slot: int, core: Operation, inputs: tuple[Spec, ...], stored: bool) -> ProductNest:
        """Return this op with one more of its `inputs` made by a core. If that is `stored`, it is a last output."""
        _, specs = self.nest_problem(*inputs)

        def moved(numbers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(number + (number >= len(inputs)) for number in numbers)

        members, outputs = [Member(op, moved(own)) for op, own in self.nest.members], moved(self.nest.outputs)
        if stored:
            members.append(Member(Elementwise.copying(specs[slot].dtype, specs[slot].dtype), (slot,)))
            outputs += (len(specs_within(self.nest, specs)) + 1,)
        nest = replace(self.nest, members=(*members,), outputs=outputs, packed=frozenset(moved((*self.nest.packed,))))
        return ProductNest(nest, (*self.slots, slot), (*self.cores, core), stored)
