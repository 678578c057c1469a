"""Writing kernels as LLVM IR: `values` and `builder` are the language, and the rest is arithmetic written in it."""
