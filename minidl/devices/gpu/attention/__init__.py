"""Attention on a GPU, without its matrices of scores."""
