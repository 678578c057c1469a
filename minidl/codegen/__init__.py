"""Loop nests and their index arithmetic, from which each device generates its kernels."""
