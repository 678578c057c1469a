"""Attention without its matrices of scores. `kernel` has the shared parts, and `solver` chooses among the rest."""
