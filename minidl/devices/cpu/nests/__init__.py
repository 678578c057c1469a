"""Kernels that are generated from nests: a nest becomes a `signature`, that a `plan`, and the `writer` writes its code.

The innermost loop runs over columns, which are neighbours in memory, a vector at a time; the last vector is as short
as what is left. The loops around it that a reduction sums over are rows, and the others are groups. Memory is thus
read in order, and whatever depends on the column alone (a channel's scale, or its running sum) lies in a table on the
stack, which a tile of columns keeps small enough for the first-level cache.

A staged nest passes over a group's rows and columns once for each stage, while they are still in the cache. A costly
value that a later pass needs again, such as an exponential, waits in a buffer.

A task's bounds are data. Unless sizes are fixed, so are the strides, and the last vector has a mask in place of a
length. A kernel's arguments are the address of the tasks, the inputs, the outputs, the sizes and, if tasks share a
reduction, an array for each word of its partial results.
"""
