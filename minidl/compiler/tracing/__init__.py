"""Turning a call of a Python function into a graph, and into the conditions under which that serves another call.

The `tracer` chooses which `arguments` to leave open, and makes a `recording` of the function. If that changes Python's
objects, `mutations` decides whether a replay can do the same. `results` rebuilds what the function returned.
"""
