"""The `jit` engine's convolutions.

`solver` ranks the algorithms, each of which is a module that writes its kernels with `builder`. `plan`
has the values that pass between them. `packing`, `splits` and `windows` are parts that algorithms use.
"""
