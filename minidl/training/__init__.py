"""Saving and loading, and the training loop behind `minidl train`."""
