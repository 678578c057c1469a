"""Kernels of our own for the tensor cores and the copy engine of Hopper GPUs, such as the H100."""
