"""Kernels that are generated from nests: elementwise maths, reductions, and whatever is fused with them."""
