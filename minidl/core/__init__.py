"""Tensor, Variable, dispatch, the Tape, settings and the Device interface, with the few ops that they need."""
