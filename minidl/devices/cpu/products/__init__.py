"""Matrix products. The smallest are plain nests, and each module here has a solver for some of the others.

NumPy's BLAS is left alone: its threads spin for many milliseconds after each call, on the cores that ours need.
"""
