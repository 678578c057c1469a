"""The Target: what kernels and their schedules must know of a GPU."""

from typing import NamedTuple

RESERVED_BYTES = 2**10  # Each block takes this much of `product_bytes` beyond its own.


class Target(NamedTuple):
    """One model of GPU, as the author of a kernel sees it."""

    architecture: str  # in the compiler's words, such as "sm_90"
    multiprocessors: int
    warp_width: int  # the threads that can exchange registers
    block_threads: int  # the most in a block
    shared_bytes: int  # the most shared memory that a block may declare
    registers: int  # of 32 bits, in a multiprocessor
    argument_bytes: int  # the most that a kernel's arguments may take
    intrinsics: str  # the source of "intrinsics.cuh", which gives kernels the GPU's own instructions under common names
    product_bytes: int = 0  # a multiprocessor's shared memory, if those include what kernels/products.cuh needs
