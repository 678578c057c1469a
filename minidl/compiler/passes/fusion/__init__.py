"""Fusion: elementwise ops, with the reductions, pooling and indexing around them, become few kernels.

No rule here knows of any layer. The steps, each in a module of its own:

1. `storage` chooses the values to materialise, that is, to write to memory. Every other elementwise value is computed
   inside the kernels that use it. A materialised value, or a reduction, is a *root*.
2. `stages` joins a reduction with the roots that use its result along the same rows, as a softmax or a norm does.
3. `grouping` puts the remaining roots of one shape into one kernel, if they are ready together and share an operand.
4. `masks` stores the masks that kernels pass to each other as bits.
5. `batches` lets kernels that do the same to different tensors share a launch.

Two further passes enlarge those kernels on a GPU: `column_sums` and `products`.
"""

from minidl.compiler.passes.fusion.column_sums import join_column_sums
from minidl.compiler.passes.fusion.kernels import fuse
from minidl.compiler.passes.fusion.products import absorb_products

__all__ = ["absorb_products", "fuse", "join_column_sums"]
