"""The `jit` engine's convolutions."""
