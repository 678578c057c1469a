"""Attention without its matrices of scores. `builder` has the shared parts, and `solver` chooses among the rest."""
