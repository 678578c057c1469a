"""Synchronous data parallelism under mpiexec. In a process that mpiexec did not start, it all works as for one rank."""

from minidl.distributed.batch_norm import synchronise_batch_norm
from minidl.distributed.data_parallel import DataParallel, average, rank, share, size

__all__ = ["DataParallel", "average", "rank", "share", "size", "synchronise_batch_norm"]
