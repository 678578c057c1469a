"""Choosing, for each problem, the engine and the algorithm that run it."""
