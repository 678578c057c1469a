"""minidl beside PyTorch and JAX, on the same work. Run each module from the root of the repository."""
